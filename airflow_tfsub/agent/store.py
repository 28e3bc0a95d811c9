"""The storage contract, and its implementation for local files."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from typing import Any, Iterator, NamedTuple

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int
    modified: float


def scheme_of(uri: str) -> str:
    match = _SCHEME.match(uri)
    return match.group(1).lower() if match else "file"


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def unique() -> str:
    return os.urandom(8).hex()


class Store(ABC):
    """Files named by URI. Writes make their parent folders, and only `append` ever shows a part of its data."""

    @abstractmethod
    def stat(self, uri: str) -> Entry | None:
        """None means that nothing is there. Any other fault raises OSError."""

    @abstractmethod
    def entries(self, uri: str) -> list[Entry]:
        """A folder's entries by name; none if it is missing."""

    @abstractmethod
    def read(self, uri: str, offset: int = 0, size: int = -1) -> bytes: ...

    @abstractmethod
    def write(self, uri: str, data: bytes, private: bool = False) -> None: ...

    @abstractmethod
    def create(self, uri: str, data: bytes, private: bool = False) -> bool:
        """Write unless the file exists. Of several racing callers exactly one gets True."""

    @abstractmethod
    def append(self, uri: str, data: bytes) -> None: ...

    @abstractmethod
    def upload(self, path: str, uri: str) -> None: ...

    @abstractmethod
    def download(self, uri: str, path: str) -> None: ...

    @abstractmethod
    def copy(self, source: str, target: str) -> None: ...

    @abstractmethod
    def make_folder(self, uri: str) -> None: ...

    @abstractmethod
    def rename(self, source: str, target: str) -> bool:
        """Move a folder into place. False, with nothing moved, if `target` holds anything."""

    @abstractmethod
    def delete(self, uri: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def local_path(self, uri: str) -> str | None:
        """Where this process can open `uri` as an ordinary file, if it can."""
        return None

    def tail(self, uri: str, size: int) -> bytes:
        """A file's last bytes; none if it is missing."""
        found = self.stat(uri)
        return self.read(uri, max(0, found.size - size)) if found else b""

    def read_json(self, uri: str) -> Any:
        """None if the file is missing."""
        try:
            return json.loads(self.read(uri))
        except FileNotFoundError:
            return None

    def write_json(self, uri: str, value: Any, private: bool = False) -> None:
        self.write(uri, json.dumps(value, indent=1).encode(), private)

    def walk(self, uri: str) -> Iterator[Entry]:
        """Every file below a folder, named by its relative path."""
        for entry in self.entries(uri):
            if entry.is_folder:
                for inner in self.walk(join(uri, entry.name)):
                    yield inner._replace(name=f"{entry.name}/{inner.name}")
            else:
                yield entry

    def download_tree(self, uri: str, path: str) -> None:
        os.makedirs(path, exist_ok=True)
        for entry in self.walk(uri):
            self.download(join(uri, entry.name), os.path.join(path, entry.name))

    def copy_tree(self, source: str, target: str) -> None:
        self.make_folder(target)
        for entry in self.walk(source):
            self.copy(join(source, entry.name), join(target, entry.name))


class FileStore(Store):
    """Plain paths and file:// URIs."""

    def local_path(self, uri: str) -> str:
        return uri[len("file://") :] if uri.lower().startswith("file://") else uri

    def stat(self, uri: str) -> Entry | None:
        path = self.local_path(uri)
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(os.path.basename(path.rstrip("/")), stat.S_ISDIR(found.st_mode), found.st_size, found.st_mtime)

    def entries(self, uri: str) -> list[Entry]:
        try:
            names = sorted(os.listdir(self.local_path(uri)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [entry for entry in (self.stat(join(uri, name)) for name in names) if entry]

    def read(self, uri: str, offset: int = 0, size: int = -1) -> bytes:
        with open(self.local_path(uri), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def write(self, uri: str, data: bytes, private: bool = False) -> None:
        with self._draft(uri) as draft:
            _write_through(draft, data, private)
            os.replace(draft, self.local_path(uri))

    def create(self, uri: str, data: bytes, private: bool = False) -> bool:
        with self._draft(uri) as draft:
            _write_through(draft, data, private)
            try:
                # Unlike O_EXCL, a link shows the file with its content already in it.
                os.link(draft, self.local_path(uri))
            except FileExistsError:
                return False
            return True

    def append(self, uri: str, data: bytes) -> None:
        path = self.local_path(uri)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def copy(self, source: str, target: str) -> None:
        with self._draft(target) as draft:
            shutil.copyfile(self.local_path(source), draft)
            os.replace(draft, self.local_path(target))

    def upload(self, path: str, uri: str) -> None:
        self.copy(path, uri)

    def download(self, uri: str, path: str) -> None:
        self.copy(uri, path)

    def make_folder(self, uri: str) -> None:
        os.makedirs(self.local_path(uri), exist_ok=True)

    def rename(self, source: str, target: str) -> bool:
        path = self.local_path(target).rstrip("/")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            os.rename(self.local_path(source), path)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                return False
            raise
        return True

    def delete(self, uri: str) -> None:
        path = self.local_path(uri)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    @contextlib.contextmanager
    def _draft(self, uri: str) -> Iterator[str]:
        folder = os.path.dirname(self.local_path(uri))
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{unique()}.tmp")
        try:
            yield draft
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


def _write_through(path: str, data: bytes, private: bool) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666), "wb") as file:
        file.write(data)
        file.flush()
        # Without this a power cut can leave an empty file under the final name.
        os.fsync(file.fileno())


STORES: dict[str, type[Store]] = {"file": FileStore}


def open_store(uri: str) -> Store:
    return STORES[scheme_of(uri)]()
