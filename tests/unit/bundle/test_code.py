"""What of `code` is shipped, and under which names."""

import base64
import json
import logging
import os
import random
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.code import pack_code, pack_file
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.fs import archives
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.fs.store import ReadableStore
from airflow_tfsub.storage.stores import Stores

PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER
FORMATS = serialization.PrivateFormat


def private_key(encoding=PEM, form=FORMATS.PKCS8, key=None, password=None):
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return (key or ec.generate_private_key(ec.SECP256R1())).private_bytes(encoding, form, encryption)


def write(folder, files):
    for name, content in files.items() if isinstance(files, dict) else dict.fromkeys(files, "").items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True).stdout


def unpacked(bundle):
    with tempfile.TemporaryDirectory() as folder:
        archives.unpack(bundle, folder)
        return {file.name for file in FileStore().walk(folder)}


@pytest.fixture
def shipped(cluster, caplog):
    caplog.set_level(logging.INFO)
    return lambda code, *more, **named: unpacked(pack_code(BundleStore(cluster.workspace), str(code), *more, **named))


class Remote(FileStore):
    """A folder under the URIs of S3 and HDFS, which only `read` and `download` give access to."""

    def __init__(self, root):
        self.root, self.fetched = root, []

    def _path(self, uri):
        return f"{self.root}/{uri.partition('://')[2].partition('/')[2]}"

    local_path, download_tree = ReadableStore.local_path, ReadableStore.download_tree

    def stat(self, uri):
        return FileStore().stat(self._path(uri))

    def entries(self, uri):
        return FileStore().entries(self._path(uri))

    def read(self, uri, offset=0, size=-1):
        return FileStore().read(self._path(uri), offset, size)

    def download(self, uri, path):
        self.fetched.append(uri.rpartition("/")[2])
        FileStore().download(self._path(uri), path)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    store, local = Remote(tmp_path), Stores.store
    monkeypatch.setattr(Stores, "store", lambda self, uri, field: store if "://" in uri else local(self, uri, field))
    return store


SECRET = [".env", ".env.local", "conf/prod.env", ".aws/credentials", "a/.ssh/config", ".netrc", "me.keytab", "id_rsa"]
PLAIN = {"train.py", "env.py", "id_rsa.pub", ".docker/Dockerfile", ".gitignore", "a/.gitignore", "a/keep.log"}


@pytest.mark.parametrize("form", ["folder", "zip", "gztar", "s3://bucket/src", "hdfs:///src", "s3://bucket/src.zip"])
def test_credentials_and_what_git_ignores_are_left_out_and_named(shipped, remote, tmp_path, caplog, form):
    code = write(tmp_path / "src", [*SECRET, *PLAIN, "data/rows.csv", "a/run.log", ".git/config"])
    write(code, {".gitignore": "data/\r\n*.log\r\n", "a/.gitignore": "!keep.log", "deploy": private_key()})
    packed = shutil.make_archive(str(code), form if form == "gztar" else "zip", code)
    source = code if form == "folder" else form if "://" in form else packed
    for _ in range(2):
        caplog.clear()
        assert shipped(source) == PLAIN
        assert "(credentials): .aws/, .env, .env.local, .netrc, a/.ssh/, conf/prod.env, deploy, id_rsa" in caplog.text
        assert "(ignored by git): a/run.log, data/. To ship one, name it in `files`." in caplog.text
    assert not {"rows.csv", ".env", "config"} & set(remote.fetched)


def test_a_private_key_is_told_by_its_content_and_a_mention_of_one_is_not(shipped, tmp_path):
    large, pem = rsa.generate_private_key(65537, 1024), private_key()
    keys = [
        private_key(PEM, FORMATS.TraditionalOpenSSL, large, b"password"),
        private_key(PEM, FORMATS.OpenSSH, ed25519.Ed25519PrivateKey.generate()),
        *(private_key(DER, form, key) for form in (FORMATS.PKCS8, FORMATS.TraditionalOpenSSL) for key in (large, None)),
        pem.replace(b"\n", b"\r\n"),
        json.dumps({"type": "service_account", "private_key": pem.decode()}),
        b"users:\n- user:\n    client-key-data: " + base64.b64encode(pem),
        "[default]\naws_secret_access_key = " + "x" * 40 + "\n",
        *(form % ("x" * 40) for form in ('export AWS_SECRET_ACCESS_KEY="%s"', '{"SecretAccessKey": "%s"}')),
        "aws_secret_access_key: " + "x" * 40,
    ]
    plain = {
        "parse.py": 'if line == "-----BEGIN PRIVATE KEY-----":\n    pass',
        "public.pem": large.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo),
        "words.key": "a b c",
        "client.py": 'client(aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"])',
    }
    assert shipped(write(tmp_path / "src", {**plain, **{f"{n}.txt": key for n, key in enumerate(keys)}})) == set(plain)


def test_a_link_does_not_bring_credentials_under_another_name(shipped, tmp_path):
    home, code = write(tmp_path / "home", [".aws/config", "words.txt"]), write(tmp_path / "src", ["train.py", ".env"])
    for name, target in {"conf": home / ".aws", "one": home / ".aws/config", "words": home / "words.txt"}.items():
        (code / name).symlink_to(target)
    os.link(code / ".env", code / "same")
    assert shipped(code) == {"train.py", "words", "same"}
    subprocess.run(["tar", "cf", "../src.tar", "train.py", ".env", "same"], cwd=code, check=True)
    assert shipped(tmp_path / "src.tar") == {"train.py"}


def test_files_brings_what_code_leaves_out(cluster, tmp_path):
    code = write(tmp_path / "src", {".env": "A=1", "keys/a": private_key(), ".gitignore": "keys"})
    bundle_store = BundleStore(cluster.workspace)
    assert unpacked(pack_file(bundle_store, ".env", str(code / ".env"))) == {".env"}
    assert unpacked(pack_file(bundle_store, "keys", str(code / "keys"))) == {"keys/a"}


def test_the_repository_above_counts_and_what_it_tracks_is_not_ignored(shipped, tmp_path):
    repository = write(tmp_path / "repository", {".gitignore": "/dags/job/out\nlib/\n*.csv"})
    code = write(repository / "dags/job", ["train.py", "out/a", "lib/mine.py", "lib/built.so", "a.csv", "notes"])
    git(repository, "init")
    write(repository, {".git/info/exclude": "notes"})
    git(code, "add", "-f", "lib/mine.py", "train.py")
    assert shipped(code) == {"train.py", "lib/mine.py"}
    git(repository, "add", ".gitignore")
    git(repository, "commit", "-m", "first")
    for name in ("all.zip", "all.tar"):
        git(repository, "archive", "-o", tmp_path / name, "HEAD")
        assert "dags/job/lib/mine.py" in shipped(tmp_path / name)


@pytest.mark.parametrize("rule", ["build/", "build/job", "build/job/*", "build/**", "*"])
def test_a_folder_that_is_itself_ignored_is_shipped_under_the_other_rules(shipped, tmp_path, rule):
    git(write(tmp_path / "repository", {".gitignore": f"{rule}\nsecrets/"}), "init")
    code = write(tmp_path / "repository/build/job", ["train.py", "lib/a.py", "secrets/a", ".env"])
    assert shipped(code, ["train.py"]) == shipped(code) == {"train.py", "lib/a.py"}


def test_a_gitignore_that_lists_what_it_allows_ships_only_that(shipped, tmp_path):
    files = {".gitignore": "*\n!.gitignore\n!*.py", "train.py": "", "secrets.yaml": "", "data/rows": ""}
    assert shipped(write(tmp_path / "src", files), ["train.py"]) == {".gitignore", "train.py"}


def test_the_script_that_the_command_runs_is_shipped_though_it_is_ignored(shipped, tmp_path, caplog):
    code = write(tmp_path / "src", {".gitignore": "made/", "made/train.py": "", "made/data": "", "lib.py": ""})
    assert shipped(code, ["./made/train.py"]) == {".gitignore", "made/train.py", "lib.py"}
    assert "(ignored by git): made/data." in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_the_same_files_are_ignored_as_by_git(shipped, tmp_path, seed):
    seeded, names, code = random.Random(seed), ["a", "b", "a.x", "c d", "#e", "!f"], tmp_path / "src"
    globs = ["a", "b", "*", "**", "*.x", "?", "[ab]", "[!a]*", "c d", r"c\ d", r"\#e", r"\!f", "#e", "a ", "a\\"]

    def rule():
        path = "/".join(seeded.choices(globs, k=seeded.choice([1, 1, 2, 3])))
        return seeded.choice(["", "", "!"]) + seeded.choice(["", "", "/"]) + path + seeded.choice(["", "", "/"])

    for case in range(25):
        for folder in ("", "a/", "b/", "a/b/", "a/b/a/"):
            write(code / str(case), [folder + name for name in names[2:]])
            write(code / str(case), {f"{folder}.gitignore": "\n".join(rule() for _ in range(seeded.randrange(4)))})
    git(write(code, ["train.py"]), "init")
    assert shipped(code) == set(git(code, "ls-files", "-zo", "--exclude-standard").decode().split("\0")[:-1])


@pytest.mark.parametrize(
    ("code", "inner"), [("s3://b/src", "s3a://b/src"), ("s3n://b/src/", "s3://b/src"), ("hdfs:///src", "hdfs://nn/src")]
)
def test_the_workspace_and_outputs_under_remote_code_are_left_out(shipped, remote, tmp_path, code, inner):
    write(tmp_path / "src", ["train.py", "work/jobs/record", "out/model", "outer.py"])
    others = [f"{inner}/work/", f"{inner}/out", inner, "s3://other/src/train.py"]
    assert shipped(code, leave_out=others) == {"train.py", "outer.py"}


@pytest.mark.parametrize("alphabet", ["a\\:*?\"<>| \n\t\r'%#~-.é漢\u0301\x7f", os.fsdecode(b"a\\\xff\xe9\xc3 \n")])
def test_any_file_name_arrives_as_it_is(shipped, tmp_path, alphabet):
    seeded = random.Random(0)
    names = {"".join(seeded.choices(alphabet, k=seeded.randint(3, 8))) for _ in range(100)} | {"n" * 255}
    paths = {f"{name}/{name}" if seeded.random() < 0.5 else name for name in sorted(names)}
    code = write(tmp_path / "src", paths)
    assert shipped(code) == paths
    assert shipped(shutil.make_archive(str(code), "tar", write(code, [".env"]))) == paths


def test_a_name_that_cannot_be_mounted_is_refused(cluster, tmp_path):
    folder = write(tmp_path / "src", [os.fsdecode(b"caf\xe9")])
    with pytest.raises(SpecError, match=r"files: .*caf\\xe9 cannot be mounted"):
        pack_file(BundleStore(cluster.workspace), "/etc/mine", str(folder))


@pytest.mark.parametrize(
    ("system", "written", "name"),
    [(3, "é".encode(), "é"), (0, b"\x82x", "éx"), (0, b"a\\b", "a/b"), (3, b"a\\b", "a\\b")],
)
def test_a_zips_names_are_read_as_the_system_that_made_it_wrote_them(shipped, tmp_path, system, written, name):
    with zipfile.ZipFile(path := tmp_path / "src.zip", "w") as archive:
        info = zipfile.ZipInfo("Q" * len(written))
        info.create_system = system
        archive.writestr(info, "")
    path.write_bytes(path.read_bytes().replace(b"Q" * len(written), written))
    assert shipped(path) == {name}


def test_what_is_no_file_is_named(shipped, tmp_path, caplog):
    code = write(tmp_path / "src", ["train.py"])
    os.mkfifo(code / "pipe")
    (code / "gone").symlink_to("nowhere")
    (code / "circle").symlink_to("circle")
    assert shipped(code) == {"train.py"}
    assert "(broken links, pipes or sockets): circle, gone, pipe." in caplog.text


def test_only_their_owner_can_reach_the_bundles(cluster, shipped, tmp_path):
    shipped(write(tmp_path / "src", ["train.py"]))
    assert Path(cluster.workspace.bundles).stat().st_mode & 0o077 == 0
