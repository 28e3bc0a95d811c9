"""Pass every replica's output on: line by line, prefixed, once, and with progress bars kept short."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from airflow_tfsub.agent.store import Entry, Store, join
from airflow_tfsub.backends.output import visible
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.training.ration import Ration
from airflow_tfsub.training.record import JobRecord

READ_BYTES = 1 << 20
LONGEST_LINE = 16_384
BAR_SECONDS = 10.0
DRAIN_SECONDS = 8.0
# Of what a ration leaves out, this much of the end is shown.
TAIL_BYTES, TAIL_LINES = 8192, 30
# After a longer gap, another process may have relayed meanwhile.
GAP_SECONDS = 10.0


class LogRelay:
    """With `position`, its place is kept in that file, so that the next process to relay goes on from there."""

    def __init__(
        self, store: Store, emit: Callable[[str], None], position: str | None = None, only: str | None = None
    ) -> None:
        self._store, self._emit, self._position, self._only = store, emit, position, only
        self.attempt = 1
        self._offsets: dict[str, int] = {}
        self._bar_shown: dict[str, float] = {}
        self._rations: dict[str, Ration] = {}
        self._unsaved = False
        self._catch_up()

    def pump(self, attempts: Sequence[str], ended: bool, job: JobRecord | None = None) -> bool:
        """`attempts` are the folders of all attempts so far, and `ended` is about the last. True if there was more.

        With `job`, each replica's output is rationed.
        """
        before = (self.attempt, dict(self._offsets))
        try:
            while (attempt := self.attempt) <= len(attempts):
                is_last = attempt == len(attempts)
                folder = join(attempts[attempt - 1], "logs")
                if files := list(filter(self._has_more, self._store.entries(folder))):
                    self._catch_up()
                for file in files if self.attempt == attempt else ():
                    self._pump_file(folder, file, ended or not is_last, job)
                if is_last:
                    break
                if self.attempt == attempt:
                    self.attempt, self._offsets = attempt + 1, {}
        finally:
            moved = before != (self.attempt, self._offsets)
            self._unsaved |= moved
            if self._position and self._unsaved:
                place = {"format_version": 1, "attempt": self.attempt, "offsets": self._offsets}
                self._store.write_json(self._position, place)
                self._unsaved = False
        return moved

    def _catch_up(self) -> None:
        """With another process, such as the triggerer that took over while this one was stalled."""
        stored = self._store.read_json(self._position) if self._position else None
        if stored and stored["attempt"] >= self.attempt:
            own = self._offsets if stored["attempt"] == self.attempt else {}
            further = {name: offset for name, offset in stored["offsets"].items() if offset > own.get(name, 0)}
            self.attempt, self._offsets = stored["attempt"], own | further

    def _has_more(self, file: Entry) -> bool:
        replica = file.name.removesuffix(".log")
        return self._only in (None, replica) and self._offsets.get(replica, 0) < file.size

    def _pump_file(self, folder: str, file: Entry, to_the_end: bool, job: JobRecord | None) -> None:
        replica, uri = file.name.removesuffix(".log"), join(folder, file.name)
        ration = job and self._rations.setdefault(replica, Ration(len(job.work.spec.replica_names())))
        if ration and not ration.grow() and not to_the_end:
            return
        while (offset := self._offsets.get(replica, 0)) < file.size:
            if job and ration and not ration.lines and file.size - offset > TAIL_BYTES:
                tail = self._store.read(uri, file.size - TAIL_BYTES, TAIL_BYTES)
                # Its first line is only the end of one.
                data = b"\n".join(tail.split(b"\n")[1:][-TAIL_LINES:] or [tail])
                self._emit(
                    f"{file.size - len(data) - offset:,} bytes of {replica}'s output are left out here. "
                    f"`tfsub logs {job.name} --replica {replica}` shows all."
                )
                offset = file.size - len(data)
            else:
                data = self._store.read(uri, offset, READ_BYTES)
                data = _first_lines(data, ration.lines) if ration and ration.lines else data
            done = self._pass_on(replica, data, to_the_end and offset + len(data) >= file.size)
            self._offsets[replica] = offset + done
            if ration:
                ration.spend(data.count(b"\n"), done)
            if not done or offset + len(data) >= file.size:
                break

    def _pass_on(self, replica: str, data: bytes, last: bool) -> int:
        """Return how many bytes are dealt with."""
        *lines, rest = data.split(b"\n")
        if last or (not lines and len(rest) - rest.rfind(b"\r") > LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        for line in lines:
            self._bar_shown.pop(replica, None)
            _emit_line(self._emit, replica, line)
        # An unfinished line with carriage returns is a progress bar. Its last frame waits for the rest of the line.
        frames = rest[: max(0, rest.rstrip(b"\r\x08").rfind(b"\r"))]
        if text := visible(frames):
            now = time.monotonic()
            if now - self._bar_shown.setdefault(replica, now) >= BAR_SECONDS:
                self._bar_shown[replica] = now
                self._emit(f"[{replica}] {text[:LONGEST_LINE]}")
        return len(data) - len(rest) + (len(frames) or (len(rest) if len(rest) == READ_BYTES else 0))


class ClusterRelay:
    """The same for a job whose output only the cluster has. Nothing is left out, since its pods will go."""

    def __init__(
        self, site: Site, emit: Callable[[str], None], position: str | None = None, only: str | None = None
    ) -> None:
        self._site, self.emit, self._position, self._only = site, emit, position, only
        self._kept: dict[str, Any] | None = None
        self._unreadable: str | None = None
        self._pumped = 0.0

    def pump(self, record: JobRecord) -> None:
        with contextlib.suppress(Unavailable):
            self._pump(record, to_the_end=False)

    def drain(self, record: JobRecord) -> None:
        """All that is written so far, before anything is deleted. No fault here keeps a job from being stopped."""
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._unreadable != record.launch:
            try:
                self._pump(record, to_the_end=True)
                return
            except Unavailable as error:
                if time.monotonic() > deadline:
                    self._unreadable = record.launch
                    self.emit(f"The last of the job's output could not be read: {error}")
                time.sleep(0.5)
            except OSError:
                return

    def _pump(self, record: JobRecord, to_the_end: bool) -> None:
        def emit(replica: str, line: bytes) -> None:
            if self._only in (None, replica):
                _emit_line(self.emit, replica, line)

        if record.work.reporting:
            return
        store = self._site.workspace.store
        if self._kept is None or (self._position and time.monotonic() - self._pumped > GAP_SECONDS):
            self._kept = (store.read_json(self._position) if self._position else None) or {}
        self._pumped = time.monotonic()
        before = self._kept["places"] if self._kept.get("launch") == record.launch else {}
        places = dict(before)
        try:
            self._site.backend.relay(record.launch, places, emit, to_the_end)
        finally:
            self._kept = {"format_version": 1, "launch": record.launch, "places": places}
            if self._position and places != before:
                store.write_json(self._position, self._kept)


def _first_lines(data: bytes, count: int) -> bytes:
    rest = data.split(b"\n", count)[-1]
    return data[: -len(rest)] if b"\n" in rest else data


def _emit_line(emit: Callable[[str], None], replica: str, line: bytes) -> None:
    text = visible(line)
    for start in range(0, len(text), LONGEST_LINE):
        emit(f"[{replica}] {text[start : start + LONGEST_LINE]}")
