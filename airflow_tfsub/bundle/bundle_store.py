"""The workspace's folder of bundles. A bundle's name is the hash of its content, so it is never overwritten."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import logging
import os
import shutil
import stat
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from airflow_tfsub.bundle.parts import split_into_parts
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.fs import archives
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.fs.registry import canonical, file_system_of, is_local, scheme_of
from airflow_tfsub.remote.fs.store import Entry, ReadableStore, in_parallel, join
from airflow_tfsub.remote.protocol import code_parts
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# By the name inside the archive: the path of a file, or the content itself.
Files = Mapping[str, str | bytes]
_NEW_SECONDS = 3600


def hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(files: Files) -> str:
    """Hash the files' names, contents and executable bits. Times and owners do not count."""
    return _hash_of_all(_fingerprints(files), files)


def _fingerprints(files: Files) -> dict[str, bytes]:
    """Return each file's name, mode and content's hash as one string."""
    fingerprints = {}

    def add(name: str) -> None:
        source = files[name]
        content = hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else hash_file(source)
        fingerprints[name] = f"{name}\0{_mode(source)}\0{content}\0".encode(errors="surrogateescape")

    in_parallel(add, files)
    return fingerprints


def _hash_of_all(fingerprints: Mapping[str, bytes], names: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(fingerprints[name] for name in sorted(names))).hexdigest()


def _archive_suffix(names: Iterable[str]) -> str:
    """Return zip's suffix, or tar's if a name is not the UTF-8 that zip needs."""
    return ".zip" if all(map(is_utf8, names)) else ".tar.gz"


def is_utf8(name: str) -> bool:
    return os.fsencode(name).decode(errors="ignore").encode() == os.fsencode(name)


def printable(name: str) -> str:
    """Return a file's name as one line of valid text."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def hash_of(uri: str) -> str:
    return uri.rpartition("/")[2].partition(".")[0]


def reuse_mark(uri: str) -> str:
    folder, _, name = uri.rpartition("/")
    return join(folder, "reused", name)


def parts_of(store: ReadableStore, uri: str) -> list[str]:
    """Return the archives that a bundle lists, if it is such a list."""
    return code_parts.decode_list(uri, store.read(uri)) if uri.endswith(code_parts.LIST_SUFFIX) else []


class BundleStore:
    """The content-addressed store of bundles. With `dry`, names are computed and nothing is stored."""

    def __init__(self, workspace: Workspace, dry: bool = False) -> None:
        self.store, self.stores = workspace.store, workspace.stores
        self.dry = dry
        self._uri, self._replicas_can_read = workspace.bundles, workspace.is_configured
        if not dry:
            self.store.make_private(self._uri)

    def uri(self, name: str) -> str:
        return join(self._uri, name)

    def is_missing(self, uri: str) -> bool:
        """Tell whether a bundle has yet to be stored. An old one that exists is marked as reused."""
        if self.dry:
            return False
        entry = self.store.stat(uri)
        if entry and 0 < entry.modified < time.time() - _NEW_SECONDS:
            # The job's record comes later, and until then a sweep would take the bundle for unused.
            self.store.write(reuse_mark(uri), b"")
        return entry is None or any(map(self.is_missing, parts_of(self.store, uri)))

    def parts(self, uri: str | None) -> tuple[str, ...]:
        """Return the archives that a bundle of this store lists."""
        return tuple(parts_of(self.store, uri)) if uri and not self.dry else ()

    @contextlib.contextmanager
    def local_copy(self, uri: str, field: str, files: list[Entry] | None = None) -> Iterator[str]:
        source, entry = self._find(uri, field)
        if path := source.local_path(uri):
            yield path
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = join(scratch, entry.name or "root")
            if entry.is_folder:
                source.download_tree(uri, path, files)
            else:
                source.download(uri, path)
            # A remote file has no executable bit, and YARN's own localization gives it to all.
            for file in FileStore().walk(scratch):
                os.chmod(join(scratch, file.name), 0o755)
            yield path

    def import_source(
        self,
        uri: str,
        field: str,
        purpose: object,
        pack: Callable[[str], str],
        leave_out: Collection[str] = (),
        choose: Callable[[ReadableStore, list[Entry]], list[Entry]] = lambda _, listing: listing,
        remarks: dict[str, str] | None = None,
    ) -> str:
        """Return the bundle that `pack` makes of a local copy. A remote source is fetched again only if it changed.

        Of a remote folder, what lies outside `leave_out` is offered to `choose`, which returns the files to fetch.
        What `pack` adds to `remarks` is stored, and is added again when its bundle is reused.
        """
        if is_local(uri):
            with self.local_copy(uri, field) as path:
                return pack(path)
        if self.dry:
            if not file_system_of(uri).has_store:
                log.warning("%s: %s:// cannot be read, so this job would be refused.", field, scheme_of(uri))
            return self.uri(f"{hashlib.sha256(uri.encode()).hexdigest()[:8]}-fetched-at-submit.zip")
        source, entry = self._find(uri, field)
        listing = [entry]
        if entry.is_folder:
            root, folders = join(canonical(uri), ""), (join(canonical(each), "") for each in leave_out)
            inner = tuple(each for each in folders if each.startswith(root) and each != root)
            listing = choose(source, [file for file in source.walk(uri) if not f"{root}{file.name}/".startswith(inner)])
        key = hashlib.sha256(json.dumps([uri, field, purpose, listing]).encode()).hexdigest()
        cache_file = self.uri(f"sources/{key}.json")
        cached = self.store.read_json(cache_file)
        if cached is None or self.is_missing(self.uri(cached["bundle"])):
            before = set(remarks or ())
            with self.local_copy(uri, field, listing) as path:
                cached = {"format_version": 1, "bundle": pack(path).rpartition("/")[2]}
            cached["remarks"] = {name: text for name, text in (remarks or {}).items() if name not in before}
            self.store.write_json(cache_file, cached)
        if remarks is not None:
            remarks.update(cached.get("remarks", {}))
        return self.uri(cached["bundle"])

    def add_file(self, path: str, suffix: str) -> str:
        """Store a file as it is."""
        uri = self.uri(hash_file(path) + suffix)
        if self.is_missing(uri):
            self.put(path, uri)
        return uri

    def pack(self, files: Files) -> str:
        """Store files as one archive."""
        uri = self.uri(hash_files(files) + _archive_suffix(files))
        if self.is_missing(uri):
            self.put_files(files, uri)
        return uri

    def pack_in_parts(self, files: Mapping[str, str]) -> str:
        """Store files as one archive, or if they are large as a list of several, of which an edit changes one."""
        parts = split_into_parts({name: os.path.getsize(path) for name, path in files.items()})
        # Without a workspace, pods have only the bundles that their launch names.
        if len(parts) == 1 or not self._replicas_can_read:
            return self.pack(files)
        fingerprints = _fingerprints(files)
        archives_by_uri = {
            self.uri(join(code_parts.FOLDER, _hash_of_all(fingerprints, names) + _archive_suffix(names))): names
            for names in parts
        }

        def store(uri: str) -> None:
            if self.is_missing(uri):
                self.put_files({name: files[name] for name in archives_by_uri[uri]}, uri)

        in_parallel(store, archives_by_uri)
        uri = self.uri(_hash_of_all(fingerprints, files) + code_parts.LIST_SUFFIX)
        if self.is_missing(uri):
            self.store.create(uri, code_parts.encode_list(list(archives_by_uri)))
        return uri

    def put_files(self, files: Files, uri: str) -> None:
        with tempfile.NamedTemporaryFile() as draft:
            if uri.endswith(".tar.gz"):
                write_tar(draft.name, (_as_member(name, source) for name, source in sorted(files.items())))
            else:
                _write_zip(draft.name, files)
            self.put(draft.name, uri)

    def put(self, path: str, uri: str) -> None:
        log.info("Storing bundle %s (%s kB)", uri, f"{os.path.getsize(path) >> 10:,}")
        # YARN refuses to localize a file that was replaced after the submit, even by the same bytes.
        self.store.upload(path, uri, replace=False)

    def _find(self, uri: str, field: str) -> tuple[ReadableStore, Entry]:
        source = self.stores.store(uri, field)
        entry = source.stat(uri)
        if entry is None:
            raise SpecError(f"{field}: {uri} does not exist.")
        return source, entry


def _as_member(name: str, source: str | bytes) -> archives.Member:
    if isinstance(source, bytes):
        return archives.Member(name, archives.FILE, len(source), False, "", lambda: io.BytesIO(source))
    size, executable = os.path.getsize(source), _mode(source) == 0o755
    return archives.Member(name, archives.FILE, size, executable, "", functools.partial(io.FileIO, source))


def write_tar(path: str, members: Iterable[archives.Member]) -> None:
    """Write a compressed tar archive, whose bytes depend on nothing but the members."""
    kinds = {archives.FOLDER: tarfile.DIRTYPE, archives.SYMLINK: tarfile.SYMTYPE, archives.HARDLINK: tarfile.LNKTYPE}
    with (
        open(path, "wb") as file,
        gzip.GzipFile("", "wb", 1, file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for member in members:
            info = tarfile.TarInfo(member.name)
            info.mode = 0o755 if member.executable else 0o644
            if member.kind in kinds:
                info.type, info.linkname = kinds[member.kind], member.target
                archive.addfile(info)
                continue
            info.size = member.size
            with member.open() as content:
                archive.addfile(info, content)


def _mode(source: str | bytes) -> int:
    return 0o755 if isinstance(source, str) and os.stat(source).st_mode & stat.S_IXUSR else 0o644


def _write_zip(path: str, files: Files) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, source in sorted(files.items()):
            info = zipfile.ZipInfo(os.fsencode(name).decode())
            info.external_attr = (stat.S_IFREG | _mode(source)) << 16
            info.compress_type = zipfile.ZIP_DEFLATED
            info._compresslevel = 1  # type: ignore[attr-defined]  # public only from Python 3.13
            if isinstance(source, bytes):
                archive.writestr(info, source)
                continue
            info.file_size = os.path.getsize(source)
            with open(source, "rb") as file, archive.open(info, "w") as member:
                shutil.copyfileobj(file, member, 1 << 20)
