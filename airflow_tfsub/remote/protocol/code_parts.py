"""Large code is stored in several archives, so that an edit changes only one. Its bundle is then a list of those."""

from __future__ import annotations

import json

from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.records import FORMAT_VERSION

LIST_SUFFIX = ".parts.json"
# The archives' folder, beside the list.
FOLDER = "parts"


def encode_list(uris: list[str]) -> bytes:
    """Return the content of a list of these archives."""
    return json.dumps({"format_version": FORMAT_VERSION, "parts": [uri.rpartition("/")[2] for uri in uris]}).encode()


def decode_list(uri: str, content: bytes) -> list[str]:
    """Return the URIs of the archives in the list that is stored at `uri`."""
    return [join(uri.rpartition("/")[0], FOLDER, name) for name in json.loads(content)["parts"]]
