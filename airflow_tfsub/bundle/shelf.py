"""The workspace's folder of bundles. A bundle's name is the hash of its content, so it is never overwritten."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import shutil
import stat
import tempfile
import time
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping

from airflow_tfsub.agent import s3, webhdfs
from airflow_tfsub.agent.files import FileStore
from airflow_tfsub.agent.store import Entry, Source, join, scheme_of
from airflow_tfsub.errors import SpecError
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# By the name inside the archive: the path of a file, or the content itself.
Files = Mapping[str, str | bytes]
_NEW_SECONDS = 3600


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


def reuse_mark(uri: str) -> str:
    folder, _, name = uri.rpartition("/")
    return join(folder, "reused", name)


class Shelf:
    """With `dry`, names are worked out and nothing is stored."""

    def __init__(self, workspace: Workspace, dry: bool = False) -> None:
        self.store = workspace.store
        self.stores = workspace.stores
        self.dry = dry
        self._uri = workspace.bundles

    def uri(self, name: str) -> str:
        return join(self._uri, name)

    def lacks(self, uri: str) -> bool:
        if self.dry:
            return False
        found = self.store.stat(uri)
        if found and 0 < found.modified < time.time() - _NEW_SECONDS:
            # The job's record comes later, and until then a sweep would take the bundle for unused.
            self.store.write(reuse_mark(uri), b"")
        return found is None

    @contextlib.contextmanager
    def local_copy(self, uri: str, field: str, files: list[Entry] | None = None) -> Iterator[str]:
        source, found = self._find(uri, field)
        if path := source.local_path(uri):
            yield path
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = join(scratch, found.name or "root")
            if found.is_folder:
                source.download_tree(uri, path, files)
            else:
                source.download(uri, path)
            # A remote file has no such mark, and YARN's own localization gives it to all.
            for file in FileStore().walk(scratch):
                os.chmod(join(scratch, file.name), 0o755)
            yield path

    def bring(
        self, uri: str, field: str, purpose: object, pack: Callable[[str], str], leave_out: Collection[str] = ()
    ) -> str:
        """The bundle that `pack` makes of a local copy. What is remote is fetched again only when it has changed."""
        if scheme_of(uri) == "file":
            with self.local_copy(uri, field) as path:
                return pack(path)
        if self.dry:
            if scheme_of(uri) not in (*webhdfs.SCHEMES, *s3.SCHEMES):
                log.warning("%s: %s:// cannot be read, so this job would be refused.", field, scheme_of(uri))
            return self.uri(f"{hashlib.sha256(uri.encode()).hexdigest()[:8]}-fetched-at-submit.zip")
        source, found = self._find(uri, field)
        listing = list(source.walk(uri)) if found.is_folder else [found]
        if scheme_of(uri) in webhdfs.SCHEMES:
            root = join(webhdfs.path_of(uri), "")
            others = (join(webhdfs.path_of(each), "") for each in leave_out if scheme_of(each) in webhdfs.SCHEMES)
            inner = tuple(each.removeprefix(root) for each in others if each.startswith(root) and each != root)
            listing = [file for file in listing if not file.name.startswith(inner)]
        key = hashlib.sha256(json.dumps([uri, field, purpose, listing]).encode()).hexdigest()
        note = self.uri(f"sources/{key}.json")
        known = self.store.read_json(note)
        if known is None or self.lacks(self.uri(known["bundle"])):
            with self.local_copy(uri, field, listing) as path:
                known = {"format_version": 1, "bundle": pack(path).rpartition("/")[2]}
            self.store.write_json(note, known)
        return self.uri(known["bundle"])

    def keep(self, path: str, suffix: str) -> str:
        """Store a file as it is."""
        uri = self.uri(hash_file(path) + suffix)
        if self.lacks(uri):
            self.put(path, uri)
        return uri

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
        # YARN refuses to localize a file that was replaced after the submit, even by the same bytes.
        self.store.upload(path, uri, replace=False)

    def _find(self, uri: str, field: str) -> tuple[Source, Entry]:
        source = self.stores.store(uri, field)
        found = source.stat(uri)
        if found is None:
            raise SpecError(f"{field}: {uri} does not exist.")
        return source, found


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
