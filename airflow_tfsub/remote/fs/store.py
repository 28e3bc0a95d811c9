"""The Store interface, which every file system implements."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from typing import Any, Callable, Container, Iterable, Iterator, NamedTuple, TypeVar

THREADS = 6
# On a store without a rename, a folder holds one of these while it is being moved.
ARRIVING, LEAVING = ".tfsub-arriving", ".tfsub-leaving"
SUCCESS_MARKER = "_SUCCESS"
T = TypeVar("T")


class Entry(NamedTuple):
    """A file or a folder in a store."""

    name: str
    is_folder: bool
    size: int
    modified: float
    tag: str = ""  # changes when the file is replaced, where the store has such a thing


class Permissions(NamedTuple):
    """Who may use a file or a folder."""

    mode: int
    group: int | str
    acl: Any = None  # in the store's own form

    @property
    def mode_for_another_group(self) -> int:
        """The mode to use where `group` cannot be set. Another group gets no more than all users have."""
        return self.mode & (~0o070 | (self.mode & 0o007) << 3)


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def is_within(uri: str, folder: str) -> bool:
    return join(uri, "").startswith(join(folder, ""))


def is_moving(names: Container[str]) -> bool:
    """Tell whether a folder with these entries is in the middle of a move, and so incomplete."""
    return LEAVING in names or (ARRIVING in names and SUCCESS_MARKER not in names)


def random_id() -> str:
    return os.urandom(8).hex()


def in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `work` for each item, on several threads. The first error cancels the remaining items, and is raised."""
    items = list(items)
    waiting = iter(items)  # shared by the threads
    errors: list[BaseException] = []

    def worker() -> None:
        try:
            for item in waiting:
                if not errors:
                    work(item)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=worker, daemon=True) for _ in range(min(THREADS, len(items)) - 1)]
    for thread in threads:
        thread.start()
    worker()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


class ReadableStore(ABC):
    """Read access to files that are named by URI."""

    @abstractmethod
    def stat(self, uri: str) -> Entry | None:
        """Return a file's or folder's entry, or None if nothing is there. Any other fault raises OSError."""

    @abstractmethod
    def entries(self, uri: str) -> list[Entry]:
        """Return a folder's entries, sorted by name. A missing folder has none."""

    @abstractmethod
    def read(self, uri: str, offset: int = 0, size: int = -1) -> bytes:
        """Return a file's bytes from `offset` on, at most `size` of them. A missing file raises FileNotFoundError."""

    @abstractmethod
    def download(self, uri: str, path: str) -> None:
        """Copy a file to a local path. A missing file raises FileNotFoundError."""

    def is_file(self, uri: str) -> bool:
        """Tell whether a file is there. On a bucket this takes one request, where `stat` may take two."""
        entry = self.stat(uri)
        return entry is not None and not entry.is_folder

    def owns_uri(self, uri: str) -> bool:
        """Tell whether a URI of this store's scheme names this very file system, and not another cluster's."""
        return True

    def local_path(self, uri: str) -> str | None:
        """Return the path at which this process can open `uri` as an ordinary file, or None if it cannot."""
        return None

    @property
    def has_folders(self) -> bool:
        """Whether a folder exists by itself, and not only as the prefix of its files' names."""
        return True

    def permissions(self, uri: str) -> Permissions | None:
        """Return who may use a file or folder. None if it is missing, or if the store has no such thing."""
        return None

    def tail(self, uri: str, size: int) -> bytes:
        """Return a file's last bytes, or no bytes if it is missing."""
        entry = self.stat(uri)
        return self.read(uri, max(0, entry.size - size)) if entry else b""

    def read_json(self, uri: str) -> Any:
        """Parse a JSON file, or return None if it is missing."""
        try:
            return json.loads(self.read(uri))
        except FileNotFoundError:
            return None

    def walk(self, uri: str) -> Iterator[Entry]:
        """Yield every file below a folder, named by its relative path."""
        for entry in self.entries(uri):
            if entry.is_folder:
                for inner in self.walk(join(uri, entry.name)):
                    yield Entry(f"{entry.name}/{inner.name}", *inner[1:])
            else:
                yield entry

    def download_tree(self, uri: str, path: str, files: Iterable[Entry] | None = None) -> None:
        """Download a whole folder, or only these of its files."""
        os.makedirs(path, exist_ok=True)
        # The largest first, so that no thread is left alone with it at the end.
        chosen = sorted(self.walk(uri) if files is None else files, key=lambda file: -file.size)
        in_parallel(lambda file: self.download(join(uri, file.name), os.path.join(path, file.name)), chosen)


class Store(ReadableStore):
    """Read and write access. Writes make their parent folders, and only `append` ever shows a part of its data."""

    has_atomic_rename = True

    @abstractmethod
    def write(self, uri: str, data: bytes, private: bool = False) -> None:
        """Create or replace a file. With `private`, only its owner may read it."""

    @abstractmethod
    def create(self, uri: str, data: bytes, private: bool = False) -> bool:
        """Write unless the file exists. Of several racing callers exactly one gets True."""

    @abstractmethod
    def append(self, uri: str, data: bytes, at: int) -> None:
        """Append data that belongs at offset `at`. Any part of it that is there already is not added again."""

    @abstractmethod
    def upload(self, path: str, uri: str, replace: bool = True) -> bool:
        """Copy a local file in. Without `replace`, keep an existing file and return False, as `create` does."""

    @abstractmethod
    def make_folder(self, uri: str) -> None:
        """Create a folder and its parents, unless it exists."""

    @abstractmethod
    def rename(self, source: str, target: str) -> bool:
        """Move a folder into place. Return False, with nothing moved, if `target` holds anything."""

    @abstractmethod
    def delete(self, uri: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def move_file(self, source: str, target: str) -> None:
        """Give a file a name that is not taken."""
        if not self.rename(source, target):
            raise FileExistsError(errno.EEXIST, f"{source} cannot be moved to {target}, which exists")

    def make_private(self, uri: str) -> None:
        """Make or change a folder so that only its owner can enter it. A no-op on a store without owners, like S3."""

    def set_permissions(self, uri: str, permissions: Permissions) -> None:
        """Give a file or folder what `permissions` has returned for one in this store."""

    @property
    def has_folders(self) -> bool:
        return self.has_atomic_rename

    def without_retries(self) -> Store:
        """Return the same store, but one that does not retry transient faults."""
        return self

    def write_json(self, uri: str, value: Any, private: bool = False) -> None:
        self.write(uri, json.dumps(value, indent=1).encode(), private)


@contextlib.contextmanager
def local_file(source: ReadableStore, uri: str) -> Iterator[str]:
    """Yield a local path with the file's content: its own path, or that of a temporary download."""
    if path := source.local_path(uri):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        source.download(uri, os.path.join(scratch, "file"))
        yield os.path.join(scratch, "file")


def is_data(name: str) -> bool:
    """Tell whether a path names a data file. Hadoop's tools skip names such as _SUCCESS and .part-0.crc."""
    return not any(part.startswith((".", "_")) for part in name.split("/"))
