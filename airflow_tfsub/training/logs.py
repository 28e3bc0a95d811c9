"""Pass every replica's output on: line by line, prefixed, once, and with progress bars kept short."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from airflow_tfsub.agent.store import Store, join
from airflow_tfsub.backends.output import visible

READ_BYTES = 1 << 20
LONGEST_LINE = 16_384
BAR_SECONDS = 10.0


class LogRelay:
    """With `position`, its place is kept in that file, so that the next process to relay goes on from there."""

    def __init__(
        self, store: Store, emit: Callable[[str], None], position: str | None = None, only: str | None = None
    ) -> None:
        self._store, self._emit, self._position, self._only = store, emit, position, only
        stored = (store.read_json(position) if position else None) or {}
        self.attempt: int = stored.get("attempt", 1)
        self._offsets: dict[str, int] = stored.get("offsets", {})
        self._bar_shown: dict[str, float] = {}

    def pump(self, attempts: Sequence[str], ended: bool) -> None:
        """`attempts` are the folders of all attempts so far, and `ended` is about the last."""
        before = (self.attempt, dict(self._offsets))
        try:
            while self.attempt < len(attempts):
                self._pump_folder(attempts[self.attempt - 1], to_the_end=True)
                self.attempt, self._offsets = self.attempt + 1, {}
            if self.attempt == len(attempts):
                self._pump_folder(attempts[-1], to_the_end=ended)
        finally:
            if self._position and before != (self.attempt, self._offsets):
                place = {"format_version": 1, "attempt": self.attempt, "offsets": self._offsets}
                self._store.write_json(self._position, place)

    def _pump_folder(self, attempt: str, to_the_end: bool) -> None:
        folder = join(attempt, "logs")
        for file in self._store.entries(folder):
            replica = file.name.removesuffix(".log")
            while self._only in (None, replica) and (offset := self._offsets.get(replica, 0)) < file.size:
                data = self._store.read(join(folder, file.name), offset, READ_BYTES)
                last = to_the_end and offset + len(data) >= file.size
                self._offsets[replica] = offset + self._pass_on(replica, data, last)
                if not to_the_end or self._offsets[replica] == offset:
                    break

    def _pass_on(self, replica: str, data: bytes, last: bool) -> int:
        """Return how many bytes are dealt with."""
        *lines, rest = data.split(b"\n")
        if last or (not lines and len(rest) - rest.rfind(b"\r") > LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        for line in lines:
            self._bar_shown.pop(replica, None)
            text = visible(line)
            for start in range(0, len(text), LONGEST_LINE):
                self._emit(f"[{replica}] {text[start : start + LONGEST_LINE]}")
        # An unfinished line with carriage returns is a progress bar. Its last frame waits for the rest of the line.
        frames = rest[: max(0, rest.rstrip(b"\r\x08").rfind(b"\r"))]
        if text := visible(frames):
            now = time.monotonic()
            if now - self._bar_shown.setdefault(replica, now) >= BAR_SECONDS:
                self._bar_shown[replica] = now
                self._emit(f"[{replica}] {text[:LONGEST_LINE]}")
        return len(data) - len(rest) + (len(frames) or (len(rest) if len(rest) == READ_BYTES else 0))
