"""The storage contract."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import threading
from abc import ABC, abstractmethod
from typing import Any, Callable, Container, Iterable, Iterator, NamedTuple, TypeVar

THREADS = 6
# On a store without a rename, a folder holds one of these while it is being moved.
ARRIVING, LEAVING = ".tfsub-arriving", ".tfsub-leaving"
MARKER = "_SUCCESS"
T = TypeVar("T")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int
    modified: float
    tag: str = ""  # changes when the file is replaced, where the store has such a thing


def scheme_of(uri: str) -> str:
    match = _SCHEME.match(uri)
    return match.group(1).lower() if match else "file"


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def lies_in(uri: str, folder: str) -> bool:
    return join(uri, "").startswith(join(folder, ""))


def is_moving(names: Container[str]) -> bool:
    """Whether a folder that holds these is only a part of itself."""
    return LEAVING in names or (ARRIVING in names and MARKER not in names)


def unique() -> str:
    return os.urandom(8).hex()


def in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Copy several files at once. The first error ends the rest, and is raised."""
    waiting = collections.deque(items)
    errors: list[BaseException] = []

    def take_turns() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=take_turns, daemon=True) for _ in range(min(THREADS, len(waiting)) - 1)]
    for thread in threads:
        thread.start()
    take_turns()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


class Source(ABC):
    """Files named by URI, to be read."""

    @abstractmethod
    def stat(self, uri: str) -> Entry | None:
        """None means that nothing is there. Any other fault raises OSError."""

    @abstractmethod
    def entries(self, uri: str) -> list[Entry]:
        """A folder's entries by name; none if it is missing."""

    @abstractmethod
    def read(self, uri: str, offset: int = 0, size: int = -1) -> bytes: ...

    @abstractmethod
    def download(self, uri: str, path: str) -> None: ...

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

    def walk(self, uri: str) -> Iterator[Entry]:
        """Every file below a folder, named by its relative path."""
        for entry in self.entries(uri):
            if entry.is_folder:
                for inner in self.walk(join(uri, entry.name)):
                    yield inner._replace(name=f"{entry.name}/{inner.name}")
            else:
                yield entry

    def download_tree(self, uri: str, path: str, files: Iterable[Entry] | None = None) -> None:
        """All of it, or only these of its files."""
        os.makedirs(path, exist_ok=True)
        # The largest first, so that no thread is left alone with it at the end.
        chosen = sorted(self.walk(uri) if files is None else files, key=lambda file: -file.size)
        in_parallel(lambda file: self.download(join(uri, file.name), os.path.join(path, file.name)), chosen)


class Store(Source):
    """Writes make their parent folders, and only `append` ever shows a part of its data."""

    renames_at_once = True

    @abstractmethod
    def write(self, uri: str, data: bytes, private: bool = False) -> None: ...

    @abstractmethod
    def create(self, uri: str, data: bytes, private: bool = False) -> bool:
        """Write unless the file exists. Of several racing callers exactly one gets True."""

    @abstractmethod
    def append(self, uri: str, data: bytes, at: int) -> None:
        """Add data that belongs at this offset. What of it is there already is not added again."""

    @abstractmethod
    def upload(self, path: str, uri: str, replace: bool = True) -> bool:
        """Without `replace`, this is to a file what `create` is to bytes."""

    @abstractmethod
    def make_folder(self, uri: str) -> None: ...

    @abstractmethod
    def rename(self, source: str, target: str) -> bool:
        """Move a folder into place. False, with nothing moved, if `target` holds anything."""

    @abstractmethod
    def delete(self, uri: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def hasty(self) -> Store:
        """The same store, but one that does not wait for a fault to pass."""
        return self

    def write_json(self, uri: str, value: Any, private: bool = False) -> None:
        self.write(uri, json.dumps(value, indent=1).encode(), private)

    def copy_tree(self, source: Source, uri: str, target: str, leave_out: Container[str] = ()) -> None:
        """Copy a folder in, from this store or another."""

        def copy(file: Entry) -> None:
            with local_file(source, join(uri, file.name)) as path:
                self.upload(path, join(target, file.name))

        self.make_folder(target)
        in_parallel(copy, [file for file in source.walk(uri) if file.name not in leave_out])


@contextlib.contextmanager
def local_file(source: Source, uri: str) -> Iterator[str]:
    import tempfile

    path = source.local_path(uri)
    if path:
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        source.download(uri, os.path.join(scratch, "file"))
        yield os.path.join(scratch, "file")
