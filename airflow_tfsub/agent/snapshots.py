"""Copy whole checkpoints out while the script trains, and bring them back for the next attempt.

A snapshot is `<attempt>/<number>.json`, which lists files and is written after them. Files are copied once and
shared between an attempt's snapshots.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Callable

from .checkpoint_files import SET_ASIDE, Contents, Stamp, portable_state, sort_out, stamps_of
from .plan import FORMAT_VERSION
from .process import files_being_written
from .store import FileStore, Store, join, unique

# A script that crashes in mid-write closes the file too. So a file whose format we cannot check counts only
# once the script has lived on for this long.
OUTLIVE_SECONDS = 2.0
# Such a file must also rest between two looks, unless it never does. One that is open for longer is a log.
RESTLESS_SECONDS, ALWAYS_OPEN_SECONDS = 10.0, 60.0


def newest(store: Store, root: str, attempts: range) -> str | None:
    for attempt in reversed(attempts):
        names = [entry.name for entry in store.entries(join(root, str(attempt))) if entry.name.endswith(".json")]
        if names:
            return join(root, str(attempt), names[-1])
    return None


def restore(store: Store, snapshot: str | None, folder: str, since: float) -> None:
    """Leave only trusted files in `folder`, which may be empty or may be the one that a dead attempt wrote to."""
    files = store.read_json(snapshot)["files"] if snapshot else {}
    found = sort_out(folder, stamps_of(folder), since)
    doubtful = [name for name in found.opaque if list(found.stamps[name]) != files.get(name, {}).get("stamp")]
    aside = os.path.join(folder, SET_ASIDE, unique())
    for name in doubtful + found.broken:
        if found.stamps[name].modified >= since:
            os.makedirs(os.path.dirname(os.path.join(aside, name)), exist_ok=True)
            os.replace(os.path.join(folder, name), os.path.join(aside, name))
    missing = {name: file for name, file in files.items() if not os.path.exists(os.path.join(folder, name))}
    _download(store, missing, folder)

    found = sort_out(folder, stamps_of(folder), since)
    for name in found.states:
        text = portable_state(folder, name, found.whole) or files.get(name, {}).get("text")
        if text:
            FileStore().write(os.path.join(folder, name), text.encode())
        elif found.stamps[name].modified >= since:
            os.unlink(os.path.join(folder, name))


def follow(store: Store, snapshot: str, folder: str) -> None:
    """Bring an evaluator's own folder up to the leader's snapshot."""
    have = stamps_of(folder)
    files = store.read_json(snapshot)["files"]
    _download(store, {n: f for n, f in files.items() if n not in have or list(have[n]) != f.get("stamp")}, folder)


def _download(store: Store, files: dict[str, Any], folder: str) -> None:
    # Data, then indexes, then the state files that name them: a reader never finds a name without its files.
    for name in sorted(files, key=lambda name: ("text" in files[name], name.endswith(".index"))):
        path, file = os.path.join(folder, name), files[name]
        if "text" in file:
            FileStore().write(path, file["text"].encode())
        else:
            store.download(file["uri"], path)
            os.utime(path, (file["stamp"][1], file["stamp"][1]))


class Snapshots:
    """The leader's side. Call `take` now and then, and once more when the script has ended."""

    def __init__(self, store: Store, uri: str, folder: str, since: float) -> None:
        self._store, self._uri, self._folder, self._since = store, uri, folder, since
        self._taken = self._last_look = stamps_of(folder)
        self._had_checkpoint = bool(sort_out(folder, self._taken, since).whole)
        self._copies: dict[tuple[str, Stamp], str] = {}
        self._kept: list[tuple[str, set[str]]] = []
        self._count = 0
        self._waiting_since: float | None = None

    def take(self, lives_on: Callable[[float], bool], exited_well: bool = False) -> None:
        """`lives_on(seconds)` waits that long and tells whether the script has not failed meanwhile."""
        stamps, before = stamps_of(self._folder), self._last_look
        self._last_look = stamps
        if stamps == self._taken:
            return
        contents = sort_out(self._folder, stamps, self._since)
        changed = [name for name in contents.opaque if stamps[name] != self._taken.get(name)]
        if not changed and all(stamps[name] == self._taken.get(name) for name in contents.whole + contents.states):
            return
        # BackupAndRestore deletes its checkpoint when training ends; a failed export must still find it.
        if (self._had_checkpoint and not contents.whole) or (contents.broken and not contents.whole):
            return
        if changed and not exited_well and not self._at_rest(contents, changed, before):
            return
        files = self._copy(contents)
        if files and (not changed or exited_well or lives_on(OUTLIVE_SECONDS)):
            self._commit(files)
            self._taken, self._had_checkpoint, self._waiting_since = stamps, bool(contents.whole), None

    def _at_rest(self, contents: Contents, changed: list[str], before: dict[str, Stamp]) -> bool:
        self._waiting_since = self._waiting_since or time.monotonic()
        waited = time.monotonic() - self._waiting_since
        if waited < RESTLESS_SECONDS and any(contents.stamps[name] != before.get(name) for name in changed):
            return False
        writing = files_being_written()
        still_open = [name for name in changed if os.path.realpath(os.path.join(self._folder, name)) in writing]
        # Go on without them only where a checkpoint that we can verify would otherwise never be copied.
        if still_open and not (contents.whole and waited > ALWAYS_OPEN_SECONDS):
            return False
        for name in still_open:
            contents.opaque.remove(name)
        return True

    def _copy(self, contents: Contents) -> dict[str, Any] | None:
        files: dict[str, Any] = {}
        for name in contents.states:
            text = portable_state(self._folder, name, contents.whole)
            if text:
                files[name] = {"text": text}
        # Newest first, so that the one that matters is safe before the script prunes the others.
        for name in sorted(contents.whole + contents.opaque + contents.growing, key=lambda n: -contents.stamps[n][1]):
            stamp, path = contents.stamps[name], os.path.join(self._folder, name)
            if (name, stamp) not in self._copies:
                uri = join(self._uri, "files", unique())
                now = None
                with contextlib.suppress(FileNotFoundError):
                    self._store.upload(path, uri)
                    now = FileStore().stat(path)
                if now is None or (name not in contents.growing and (now.size, now.modified) != stamp):
                    self._store.delete(uri)
                    return None
                self._copies[name, stamp] = uri
            files[name] = {"uri": self._copies[name, stamp], "stamp": list(stamp)}
        return files

    def _commit(self, files: dict[str, Any]) -> None:
        self._count += 1
        uri = join(self._uri, f"{self._count:09d}.json")
        self._store.write_json(uri, {"format_version": FORMAT_VERSION, "files": files})
        self._kept.append((uri, {file["uri"] for file in files.values() if "uri" in file}))
        # The one before stays for an evaluator that is still reading it.
        while len(self._kept) > 2:
            self._store.delete(self._kept.pop(0)[0])
        needed = {copy for _, copies in self._kept for copy in copies}
        for key, copy in list(self._copies.items()):
            if copy not in needed:
                self._store.delete(self._copies.pop(key))
