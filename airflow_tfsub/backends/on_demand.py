"""A thread that keeps itself informed for as long as somebody asks."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from airflow_tfsub.errors import TfsubError

IDLE_SECONDS = 60.0
# From one start to the next, so that a cluster that refuses is not asked at every look.
REST_SECONDS = 3.0


class OnDemand:
    """`work` goes on while `wanted` is true. A fault ends it, and a later `ask` starts it anew."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._free = threading.Lock()
        self._asked = self._started = float("-inf")

    @property
    def wanted(self) -> bool:
        return time.monotonic() - self._asked < IDLE_SECONDS

    def ask(self) -> None:
        self._asked = time.monotonic()
        if self._asked - self._started >= REST_SECONDS and self._free.acquire(blocking=False):
            self._started = self._asked
            threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            with contextlib.suppress(TfsubError, OSError, ValueError, LookupError):
                self._work()
        finally:
            self._free.release()
