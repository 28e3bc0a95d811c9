"""How much of a replica's output goes into a task's log, so that a flood drowns neither the log nor a triggerer."""

from __future__ import annotations

import time

# For all of a job's replicas together: at once, and for each second after that. One replica gets at least a fiftieth.
LINES, LINES_A_SECOND, SHARES = 50_000, 100, 50
# So many bytes count as one more line.
LINE_BYTES = 500
# Once a ration is spent, it has this long to grow before more is read.
REST_SECONDS = 10


class Ration:
    def __init__(self, replicas: int) -> None:
        shares = min(replicas, SHARES)
        self._most, self._rate = LINES / shares, LINES_A_SECOND / shares
        self._left, self._counted = self._most, time.monotonic()

    @property
    def lines(self) -> int:
        return int(self._left)

    def grow(self) -> bool:
        """Add what has come due, and tell whether that is worth a read."""
        now = time.monotonic()
        self._left, self._counted = min(self._most, self._left + (now - self._counted) * self._rate), now
        return self._left >= self._rate * REST_SECONDS

    def spend(self, lines: int, size: int) -> None:
        self._left = max(0, self._left - lines - size / LINE_BYTES)
