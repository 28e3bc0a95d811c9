"""Recognize files that hold credentials, by their names and by their content."""

import fnmatch
import re
from typing import IO

# Larger files are data, and are not searched.
MAX_BYTES = 1 << 20

# A pattern matches the end of a path.
_PATTERNS = (
    *(".env*", "*.env", ".secrets*", ".streamlit/secrets.toml", "*.tfstate", "*.tfstate.backup"),
    *(".aws", ".azure", ".oci", ".config/gcloud", ".gsutil", ".boto", ".s3cfg", ".passwd-s3fs", "rclone.conf"),
    *("application_default_credentials.json", "client_secret*.json", ".kube", "kubeconfig", "*.kubeconfig"),
    *(".ssh", ".gnupg", "id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    *("*.p12", "*.pfx", "*.ppk", "*.jks", "*.jceks", "*.keystore", "*.keytab", "krb5cc_*"),
    *(".netrc", "_netrc", ".git-credentials", ".config/gh", ".pypirc", ".npmrc", ".docker/config.json", ".dockercfg"),
    *(".pgpass", ".my.cnf", ".htpasswd", ".vault-token", ".databrickscfg", ".mlflow/credentials", "kaggle.json"),
    *(".huggingface/token", "huggingface/token", "huggingface/stored_tokens"),
)
_NAME = re.compile("|".join(f"(?:.*/)?{fnmatch.translate(pattern)}" for pattern in _PATTERNS), re.I | re.S)
_CONTENT = re.compile(
    # A key must follow the header, since a program that handles keys has that too. JSON escapes the line breaks.
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn]|[\"'+#]|[\w-]+: [^\n\\]*+)*+[A-Za-z0-9+/]{40}"
    rb"|PuTTY-User-Key-File-\d: \S+\r?\nEncryption|AGE-SECRET-KEY-1[0-9A-Z]{58}"
    rb"|client-key-data\"?: *\"?LS0t[A-Za-z0-9+/]{40}"
    rb"|(?i:(aws_)?secret_?access_?key)[\"']? *[=:] *[\"']?[A-Za-z0-9+/]{40}(?![\w+/])"
)
# One of these is in every match of that, in lower case. Looking for them first is much quicker.
_WORDS = (b"private key", b"-key-", b"accesskey", b"access_key")
# DER: a sequence that starts with version 0 or 1, and goes on as PKCS #1, PKCS #8 or SEC 1 does.
_DER_KEY = re.compile(rb"\x30([\x00-\x7f]|\x81.|\x82..)\x02\x01(\x00\x02[\x41\x81\x82]|\x00\x30.\x06|\x01\x04)", re.S)


def is_credential_name(path: str) -> bool:
    """Tell whether a relative path is one of the files or folders in which programs keep credentials."""
    return bool(_NAME.match(path))


def holds_key(file: IO[bytes]) -> bool:
    """Tell whether a file holds a private key, or an AWS secret access key next to its name."""
    content = file.read(MAX_BYTES)
    lower = content.lower()
    is_suspect = b"key" in lower and any(word in lower for word in _WORDS)
    return bool((is_suspect and _CONTENT.search(content)) or (len(content) < 10_000 and _DER_KEY.match(content)))
