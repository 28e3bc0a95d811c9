"""The workspace's folder of bundles. A bundle's name is the hash of its content, so it is never overwritten."""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Mapping

from airflow_tfsub.agent.store import join
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# By the name inside the archive: the path of a file, or the content itself.
Files = Mapping[str, str | bytes]


def hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(files: Files) -> str:
    """Names, contents and the right to execute count. Times and owners do not."""
    digest = hashlib.sha256()
    for name, source in sorted(files.items()):
        content = hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else hash_file(source)
        digest.update(f"{name}\0{_mode(source)}\0{content}\0".encode(errors="surrogateescape"))
    return digest.hexdigest()


def hash_of(uri: str) -> str:
    return uri.rpartition("/")[2].partition(".")[0]


class Shelf:
    """With `dry`, names are worked out and nothing is stored."""

    def __init__(self, workspace: Workspace, dry: bool = False) -> None:
        self.store = workspace.store
        self.dry = dry
        self._uri = workspace.bundles

    def uri(self, name: str) -> str:
        return join(self._uri, name)

    def lacks(self, uri: str) -> bool:
        return not self.dry and self.store.stat(uri) is None

    def pack(self, files: Files) -> str:
        uri = self.uri(hash_files(files) + ".zip")
        if self.lacks(uri):
            self.put_files(files, uri)
        return uri

    def put_files(self, files: Files, uri: str) -> None:
        with tempfile.NamedTemporaryFile() as draft:
            _write_zip(draft.name, files)
            self.put(draft.name, uri)

    def put(self, path: str, uri: str) -> None:
        log.info("Storing bundle %s (%s kB)", uri, f"{os.path.getsize(path) >> 10:,}")
        self.store.upload(path, uri)


def _mode(source: str | bytes) -> int:
    return 0o755 if isinstance(source, str) and os.stat(source).st_mode & stat.S_IXUSR else 0o644


def _write_zip(path: str, files: Files) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, source in sorted(files.items()):
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFREG | _mode(source)) << 16
            info.compress_type = zipfile.ZIP_DEFLATED
            info._compresslevel = 1  # type: ignore[attr-defined]  # public only from Python 3.13
            if isinstance(source, bytes):
                archive.writestr(info, source)
                continue
            info.file_size = os.path.getsize(source)
            with open(source, "rb") as file, archive.open(info, "w") as member:
                shutil.copyfileobj(file, member, 1 << 20)
