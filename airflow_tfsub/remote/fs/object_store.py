"""Files and folders on a store of objects, which can neither append nor rename. S3 and GCS share this."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
from abc import abstractmethod
from typing import Callable, Iterable, Iterator

from airflow_tfsub.remote.fs.http_client import FileRange, Response
from airflow_tfsub.remote.fs.local import draft_of
from airflow_tfsub.remote.fs.retry import RemoteStore
from airflow_tfsub.remote.fs.store import ARRIVING, LEAVING, SUCCESS_MARKER, Entry, T, in_parallel, is_moving, join

# A file that is appended to is kept as objects of this size: `name`, then `name.~000001` and so on.
BLOCK_BYTES = 256 << 10
# A move that has copied no file for this long is taken for dead.
MOVE_SECONDS = 600
_BLOCK = re.compile(r"(.*)\.~[0-9]{6}")
# Readers take a folder that holds one of these for complete.
_COMPLETION_MARKERS = ("saved_model.pb", SUCCESS_MARKER)


def split(uri: str) -> tuple[str, str]:
    """Return a URI's bucket and key."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


class ObjectStore(RemoteStore):
    """A Store that emulates files and folders. In the abstract methods, a URI names exactly one object."""

    has_atomic_rename = False

    @abstractmethod
    def _head(self, uri: str) -> Entry | None:
        """Return an object's entry, or None if it is missing."""

    @abstractmethod
    def _list(self, prefix: str, deep: bool, page_size: int = 1000) -> Iterator[Entry]:
        """Yield the objects that start with `prefix`, each named by the rest of its key."""

    @abstractmethod
    def _open(self, uri: str, use: Callable[[Response], T], span: dict[str, str]) -> T:
        """Request an object's content with the headers in `span`, and return what `use` makes of the response."""

    @abstractmethod
    def _put(self, uri: str, body: bytes | FileRange, replace: bool = True) -> bool:
        """Write an object. Without `replace`, return False if somebody else has written it."""

    @abstractmethod
    def _copy(self, source: str, target: str, size: int) -> None:
        """Copy an object on the server."""

    @abstractmethod
    def _remove(self, uri: str) -> None:
        """Delete an object, if it is there."""

    @abstractmethod
    def _now(self) -> float:
        """Return the time by the server's clock, as of its last answer."""

    def stat(self, uri: str) -> Entry | None:
        uri = uri.rstrip("/")
        entry = self._head(uri) if split(uri)[1] else None
        if entry:
            later = self._list(f"{uri}.~", deep=False) if entry.size == BLOCK_BYTES else ()
            return entry._replace(size=entry.size + sum(block.size for block in later))
        holds_any = any(self._list(f"{uri}/", deep=True, page_size=1))
        return Entry(uri.rpartition("/")[2], True, 0, 0) if holds_any else None

    def is_file(self, uri: str) -> bool:
        return self._head(uri) is not None

    def entries(self, uri: str) -> list[Entry]:
        return _as_files(self._list(join(uri, ""), deep=False))

    def walk(self, uri: str) -> Iterator[Entry]:
        objects = list(self._list(join(uri, ""), deep=True))
        for invalid in (each.name for each in objects if each.size and not _is_path(each.name)):
            raise OSError(errno.EINVAL, f"{join(uri, invalid)} cannot be a file's path. Rename that key.")
        return iter(_as_files(objects))

    def read(self, uri: str, offset: int = 0, size: int = -1) -> bytes:
        data = self._get(uri, offset, size)
        if len(data) == size or offset + len(data) < BLOCK_BYTES or (data and offset + len(data) > BLOCK_BYTES):
            return data
        for block in self._blocks(uri, offset + len(data)):
            data += block
            if 0 <= size <= len(data):
                return data[:size]
        return data

    def download(self, uri: str, path: str) -> None:
        with draft_of(path) as draft:
            if self._open(uri, lambda response: response.save(draft), {}) == BLOCK_BYTES:
                with open(draft, "ab") as file:
                    file.writelines(self._blocks(uri, BLOCK_BYTES))
            os.replace(draft, path)

    def write(self, uri: str, data: bytes, private: bool = False) -> None:
        self._put(uri, data)

    def create(self, uri: str, data: bytes, private: bool = False) -> bool:
        return self._put(uri, data, replace=False)

    def upload(self, path: str, uri: str, replace: bool = True) -> bool:
        with open(path, "rb") as file:
            return self._put(uri, FileRange.whole(file), replace)

    def append(self, uri: str, data: bytes, at: int) -> None:
        first, kept = divmod(at, BLOCK_BYTES)
        data = (self._get(_block(uri, first), 0, kept) if kept else b"") + data
        for number, start in enumerate(range(0, len(data), BLOCK_BYTES), first):
            self._put(_block(uri, number), data[start : start + BLOCK_BYTES])

    def make_folder(self, uri: str) -> None:
        self._put(join(uri, ""), b"")

    def rename(self, source: str, target: str) -> bool:
        """Copy and then delete a folder. Each side is marked while incomplete, and a repeat resumes the move."""
        arriving = join(target, ARRIVING)
        copied = {file.name: file for file in self._list(join(target, ""), deep=True) if not file.name.endswith("/")}
        files = {file.name: file for file in self._list(join(source, ""), deep=True) if not file.name.endswith("/")}
        if not any(files) and not self.stat(source):
            raise FileNotFoundError(errno.ENOENT, f"{source} is not there to be moved")
        if not any(copied):
            if self._head(target.rstrip("/")):
                return False
            self.create(arriving, source.encode())
        elif ARRIVING not in copied:
            return False
        if self.read(arriving) != source.encode():
            if is_moving(copied) and self._now() - max(f.modified for f in copied.values()) < MOVE_SECONDS:
                raise BlockingIOError(errno.EAGAIN, f"Another folder is being moved to {target}")
            return False
        names = [name for name in files if name not in (*copied, "", ARRIVING, LEAVING)]
        markers = [name for name in names if name.rpartition("/")[2] in _COMPLETION_MARKERS]
        # The markers go last and one by one, with _SUCCESS at the very end.
        last = [[name] for name in sorted(markers, key=lambda name: name == SUCCESS_MARKER)]
        for group in ([name for name in names if name not in markers], *last):
            in_parallel(lambda name: self._copy(join(source, name), join(target, name), files[name].size), group)
        self.write(join(source, LEAVING), b"")
        self.delete(source)
        self._remove(arriving)
        return True

    def move_file(self, source: str, target: str) -> None:
        if not (entry := self._head(source)):
            raise FileNotFoundError(errno.ENOENT, f"{source} is not there to be moved")
        self._copy(source, target, entry.size)
        self._remove(source)

    def delete(self, uri: str) -> None:
        uri = uri.rstrip("/")
        suffixes = [each.name for each in self._list(uri, deep=True)]
        suffixes = [suffix for suffix in suffixes if suffix[:1] in ("", "/") or re.fullmatch(r"\.~[0-9]{6}", suffix)]

        def phase(suffix: str) -> int:
            name = suffix.rpartition("/")[2]
            return 0 if name in _COMPLETION_MARKERS else 2 if name == LEAVING else 3 if suffix.endswith("/") else 1

        for _, group in itertools.groupby(sorted(suffixes, key=phase), phase):
            in_parallel(lambda suffix: self._remove(uri + suffix), group)

    def _get(self, uri: str, offset: int = 0, size: int = -1) -> bytes:
        """Return a range of one object. It is empty past the object's end."""
        span = {"range": f"bytes={offset}-{offset + size - 1 if size > 0 else ''}"} if offset or size > 0 else {}
        try:
            return self._open(uri, lambda response: b"".join(response.chunks), span) if size else b""
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

    def _blocks(self, uri: str, offset: int) -> Iterator[bytes]:
        first, skipped = divmod(offset, BLOCK_BYTES)
        with contextlib.suppress(FileNotFoundError):
            for number in itertools.count(first):
                block = self._get(_block(uri, number))
                yield block[skipped if number == first else 0 :]
                if len(block) < BLOCK_BYTES:
                    return


def _block(uri: str, number: int) -> str:
    return f"{uri}.~{number:06d}" if number else uri


def _is_path(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def _as_files(objects: Iterable[Entry]) -> list[Entry]:
    """Return the objects as files: each file's blocks added up, and without keys that are no valid path."""
    files: dict[str, Entry] = {}
    for each in sorted(objects):
        block = _BLOCK.fullmatch(each.name)
        whole = files.get(block.group(1)) if block else None
        if whole and whole.size % BLOCK_BYTES == 0:
            files[whole.name] = each._replace(name=whole.name, size=whole.size + each.size)
        elif not block and _is_path(each.name):
            files[each.name] = each
    return list(files.values())
