"""The Store for local files."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from typing import Callable, Iterable, Iterator

from airflow_tfsub.remote.fs.registry import local_path
from airflow_tfsub.remote.fs.store import Entry, Permissions, Store, in_parallel, random_id

_SMALL_BYTES = 1 << 16
_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


@contextlib.contextmanager
def draft_of(path: str) -> Iterator[str]:
    """Yield a hidden temporary name beside a local file, and remove that draft afterwards."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{random_id()}.tmp")
    try:
        yield draft
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


class FileStore(Store):
    """The Store for plain paths and file:// URIs."""

    def local_path(self, uri: str) -> str:
        return local_path(uri)

    def stat(self, uri: str) -> Entry | None:
        path = self.local_path(uri)
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(os.path.basename(path.rstrip("/")), stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)

    def entries(self, uri: str) -> list[Entry]:
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.local_path(uri)) as listing:
            for each in listing:
                try:
                    status = each.stat()
                except (FileNotFoundError, NotADirectoryError):
                    continue
                found.append(Entry(each.name, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime))
        return sorted(found)

    def read(self, uri: str, offset: int = 0, size: int = -1) -> bytes:
        with open(self.local_path(uri), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def write(self, uri: str, data: bytes, private: bool = False) -> None:
        self._publish(uri, lambda draft: _write_and_sync(draft, data, private), replace=True)

    def create(self, uri: str, data: bytes, private: bool = False) -> bool:
        return self._publish(uri, lambda draft: _write_and_sync(draft, data, private), replace=False)

    def append(self, uri: str, data: bytes, at: int) -> None:
        path = self.local_path(uri)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data[max(0, file.tell() - at) :])

    def upload(self, path: str, uri: str, replace: bool = True) -> bool:
        return self._publish(uri, lambda draft: shutil.copyfile(path, draft), replace)

    def download(self, uri: str, path: str) -> None:
        self.upload(self.local_path(uri), path)

    def download_tree(self, uri: str, path: str, files: Iterable[Entry] | None = None) -> None:
        """Download a folder. Small files go in one batch for each folder, without the cost of a draft for each."""
        root, large = self.local_path(uri), []
        small: dict[str, list[str]] = {}
        for file in self.walk(uri) if files is None else files:
            if file.size > _SMALL_BYTES:
                large.append(file)
            else:
                small.setdefault(file.name.rpartition("/")[0], []).append(file.name)

        def copy_folder(folder: str) -> None:
            os.makedirs(os.path.join(path, folder), exist_ok=True)
            for name in small[folder]:
                try:
                    _copy_to_new_file(f"{root}/{name}", f"{path}/{name}")
                except FileExistsError:
                    self.download(f"{root}/{name}", f"{path}/{name}")

        in_parallel(copy_folder, small)
        super().download_tree(uri, path, large)

    def make_folder(self, uri: str) -> None:
        os.makedirs(self.local_path(uri), exist_ok=True)

    def make_private(self, uri: str) -> None:
        path = self.local_path(uri)
        os.makedirs(path, mode=0o700, exist_ok=True)
        mode = stat.S_IMODE(os.stat(path).st_mode)
        if mode & 0o077:
            os.chmod(path, mode & ~0o077)

    def permissions(self, uri: str) -> Permissions | None:
        path, acls = self.local_path(uri), {}
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        for name in _ACLS if hasattr(os, "getxattr") else ():
            with contextlib.suppress(OSError):
                acls[name] = os.getxattr(path, name)
        return Permissions(stat.S_IMODE(status.st_mode), status.st_gid, acls)

    def set_permissions(self, uri: str, permissions: Permissions) -> None:
        path, mode = self.local_path(uri), permissions.mode
        try:
            os.chown(path, -1, int(permissions.group))
        except OSError:
            mode = permissions.mode_for_another_group
        for name, acl in permissions.acl.items():
            os.setxattr(path, name, acl)
        os.chmod(path, mode)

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

    def _publish(self, uri: str, fill: Callable[[str], object], replace: bool) -> bool:
        """Fill a draft, and rename or link it into place. Unlike O_EXCL, a link shows the file with its content."""
        with draft_of(self.local_path(uri)) as draft:
            fill(draft)
            if replace:
                os.replace(draft, self.local_path(uri))
                return True
            try:
                os.link(draft, self.local_path(uri))
            except FileExistsError:
                return False
        return True


def _copy_to_new_file(source: str, target: str) -> None:
    """Copy a small file with the fewest system calls. File objects would double them."""
    original = os.open(source, os.O_RDONLY)
    try:
        copy = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            while data := os.read(original, _SMALL_BYTES):
                while data:
                    data = data[os.write(copy, data) :]
        finally:
            os.close(copy)
    finally:
        os.close(original)


def _write_and_sync(path: str, data: bytes, private: bool) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666), "wb") as file:
        file.write(data)
        file.flush()
        # Without this a power cut can leave an empty file under the final name.
        os.fsync(file.fileno())
