"""Pack the user's code, which is a folder, one file or an archive, and the `files` that go with it."""

import contextlib
import functools
import io
import os
import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from airflow_tfsub.bundle.bundle_store import BundleStore, is_utf8, printable, write_tar
from airflow_tfsub.bundle.gitignore import IGNORE_FILE, GitIgnore, Reader, read_file
from airflow_tfsub.bundle.selection import UNREADABLE, VERSION_CONTROL, Selection, log_left_out
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.fs import archives
from airflow_tfsub.remote.fs.store import Entry, ReadableStore, join
from airflow_tfsub.spec.values import suggestion

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CLUTTER = {*VERSION_CONTROL, "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
T = TypeVar("T")


def pack_code(bundles: BundleStore, uri: str, scripts: Collection[str] = (), leave_out: Collection[str] = ()) -> str:
    """Store the code without its credentials and what git ignores, and return the bundle's URI.

    `scripts` must be in it. The folders in `leave_out` hold the job's own data, even if they lie among the code.
    """
    packer = _Packer(bundles, uri, scripts, leave_out)
    with _named_errors("code"):
        # The purpose keeps a bundle that was made with everything in it from being used again.
        purpose = ["without credentials", sorted(scripts)]
        packed = bundles.import_source(uri, "code", purpose, packer.pack, leave_out, packer.choose, packer.left_out)
    log_left_out(uri, packer.left_out)
    return packed


def pack_file(bundles: BundleStore, place: str, uri: str) -> str:
    """Store one of `files`: as an archive to unpack next to the code, or for an absolute `place` to mount there."""

    def pack(path: str) -> str:
        if os.path.isfile(path):
            return bundles.add_file(path, ".file") if place.startswith("/") else bundles.pack({place: path})
        prefix = "" if place.startswith("/") else f"{place}/"
        files = {prefix + name: file for name, file in files_under(path).items()}
        if not files:
            raise SpecError(f"files: {uri} is empty. Leave it out.")
        if not prefix and (bad := [file for name, file in files.items() if not is_utf8(name)]):
            raise SpecError(f"files: {printable(bad[0])} cannot be mounted, since its name is not UTF-8. Rename it.")
        return bundles.pack(files)

    with _named_errors("files"):
        return bundles.import_source(uri, "files", place, pack)


def archive_suffix(path: str) -> str | None:
    return next((suffix for suffix in ARCHIVES if path.lower().endswith(suffix)), None)


def files_under(folder: str, leave_out: Collection[str] = (), selection: Selection | None = None) -> dict[str, str]:
    """Return each file's path by its relative name. Links are followed, since other machines lack their targets."""
    top = os.path.realpath(folder)
    skipped = {os.path.realpath(path) for path in leave_out} - {top}
    files: dict[str, str] = {}

    def visit(path: str, prefix: str, above: frozenset[str]) -> None:
        for entry in os.scandir(path):
            real, name = os.path.realpath(entry.path), prefix + entry.name
            is_folder = os.path.isdir(real)
            if entry.name in _CLUTTER or real in above or real in skipped or os.path.exists(join(real, "pyvenv.cfg")):
                continue
            target = "" if real == join(top, name) else os.path.relpath(real, top)
            if selection and not selection.admits(name, is_folder, target):
                continue
            if is_folder:
                visit(entry.path, f"{name}/", above | {real})
            elif os.path.isfile(real):
                files[name] = entry.path
            elif selection:
                selection.left_out[name] = UNREADABLE

    visit(folder, "", frozenset([top]))
    return files


class _Packer:
    def __init__(self, bundles: BundleStore, uri: str, scripts: Collection[str], leave_out: Collection[str]) -> None:
        self.left_out: dict[str, str] = {}
        self._bundles, self._uri, self._scripts, self._leave_out = bundles, uri, scripts, leave_out
        self._is_copy = False

    def choose(self, source: ReadableStore, listing: list[Entry]) -> list[Entry]:
        """Return the files of a remote folder to fetch. What is left out by its name is not even read."""
        self._is_copy = True
        entries = {entry.name: entry for entry in listing if _CLUTTER.isdisjoint(entry.name.split("/"))}

        def read(name: str) -> bytes | None:
            return source.read(join(self._uri, name)) if name in entries else None

        return list(self._select(read, functools.partial(_admitted, entries), None).values())

    def pack(self, path: str) -> str:
        if os.path.isdir(path):
            return self._pack_folder(path)
        if suffix := archive_suffix(path):
            try:
                return self._pack_archive(path, suffix)
            except archives.ArchiveError as error:
                raise SpecError(f"code: {self._uri} is refused: {printable(str(error))}.") from None
        self._require([os.path.basename(path)])
        return self._bundles.pack({os.path.basename(path): path})

    def _pack_folder(self, folder: str) -> str:
        if self._is_copy:
            files = files_under(folder)
        else:
            walk = functools.partial(files_under, folder, self._leave_out)
            files = self._select(lambda name: read_file(join(folder, name)), walk, folder)
        selection = Selection(self._scripts, None)
        files = {
            name: path
            for name, path in files.items()
            if selection.admits_content(name, os.path.getsize(path), functools.partial(io.FileIO, path))
        }
        self.left_out.update(selection.left_out)
        self._require(files)
        return self._bundles.pack_in_parts(files)

    def _pack_archive(self, path: str, suffix: str) -> str:
        """Store an archive as it is, or repack it if something must be left out."""
        by_content, ignore_files, members = Selection(self._scripts, None), {}, {}
        for member in archives.members(path):
            members[member.name] = member
            if member.kind == archives.FILE:
                by_content.admits_content(member.name, member.size, member.open)
                if posixpath.basename(member.name) == IGNORE_FILE:
                    with member.open() as file:
                        ignore_files[member.name] = file.read(1 << 20)
        if archives.is_from_git(path):
            # All that `git archive` packs is tracked.
            ignore_files.clear()
        files = {name: member for name, member in members.items() if member.kind != archives.FOLDER}
        kept = self._select(ignore_files.get, functools.partial(_admitted, files), None)
        self.left_out.update({name: reason for name, reason in by_content.left_out.items() if name in kept})
        kept = {name: member for name, member in kept.items() if name not in by_content.left_out}
        for name, member in list(kept.items()):
            # Its content is the other file's.
            if member.kind == archives.HARDLINK and (target := posixpath.normpath(member.target)) not in kept:
                self.left_out[name] = f"a hard link to {printable(target)}"
                del kept[name]
        self._require(kept)
        if len(kept) == len(files):
            return self._bundles.add_file(path, suffix)
        folders = Selection((), None)

        def is_kept(member: archives.Member) -> bool:
            return member.name in kept or (member.kind == archives.FOLDER and folders.admits(member.name, True))

        with tempfile.NamedTemporaryFile() as draft:
            write_tar(draft.name, filter(is_kept, archives.members(path)))
            return self._bundles.add_file(draft.name, ".tar.gz")

    def _select(self, read: Reader, choose: Callable[[Selection], dict[str, T]], top: str | None) -> dict[str, T]:
        """Return what `choose` admits. A folder of which git ignores everything is meant to be shipped all the same."""
        selection = Selection(self._scripts, GitIgnore(read, top))
        if selection.ignored_everything(chosen := choose(selection)):
            selection = Selection(self._scripts, GitIgnore(read, top, lenient=True))
            chosen = choose(selection)
        self.left_out.update(selection.left_out)
        return chosen

    def _require(self, names: Collection[str]) -> None:
        if not names:
            log_left_out(self._uri, self.left_out)
            problem = "holds only files that are left out, which the log names" if self.left_out else "is empty"
            raise SpecError(f"code: {self._uri} {problem}. Pass the folder that holds your script.")
        for script in map(posixpath.normpath, self._scripts):
            if script not in names:
                others = sorted(printable(name) for name in names if name.endswith(".py"))
                moved = [name for name in others if posixpath.basename(name) == posixpath.basename(script)]
                hint = suggestion(script, moved[:1] or others[:30]) if others else "It holds no Python file at all."
                raise SpecError(f"code: the command runs {script}, which is not in {self._uri}. {hint}")


def _admitted(files: dict[str, T], selection: Selection) -> dict[str, T]:
    return {name: file for name, file in files.items() if selection.admits(name)}


@contextlib.contextmanager
def _named_errors(field: str) -> Iterator[None]:
    """Turn a local file that cannot be read into a SpecError. A store's own refusals name no such file."""
    try:
        yield
    except PermissionError as error:
        if not error.filename or not os.path.lexists(error.filename) or os.access(error.filename, os.R_OK):
            raise
        path = printable(os.fsdecode(error.filename))
        raise SpecError(f"{field}: {path} cannot be read. Let Airflow's user read it, or move it away.") from None
