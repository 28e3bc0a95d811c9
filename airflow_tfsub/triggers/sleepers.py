"""Let thousands of triggers sleep until their cluster reports a change, with one task that checks for them all."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable

from anyio.lowlevel import RunVar

CHECK_SECONDS = 1.0
# The event loop gets a turn after this many checks.
BATCH = 100


class Sleepers:
    """The triggers that sleep in one event loop."""

    def __init__(self) -> None:
        self._conditions: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._checker: asyncio.Task[None] | None = None

    @staticmethod
    def for_current_loop() -> Sleepers:
        sleepers = _SLEEPERS.get(None) or Sleepers()
        _SLEEPERS.set(sleepers)
        return sleepers

    async def sleep(self, seconds: float, until: Callable[[], bool]) -> None:
        """Sleep for `seconds`, or until `until` is true. That is called once a second, and must not block."""
        if seconds <= 0 or until():
            return
        # Not asyncio.wait, whose many objects for each sleeper make a garbage collection block the loop for longer.
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        timer = loop.call_later(seconds, _wake, woken)
        self._conditions[woken] = until
        if not self._checker or self._checker.done():
            self._checker = asyncio.create_task(self._check_all())
        try:
            await woken
        finally:
            timer.cancel()
            del self._conditions[woken]

    async def _check_all(self) -> None:
        while self._conditions:
            await asyncio.sleep(CHECK_SECONDS)
            sleeping = iter(list(self._conditions))
            while batch := list(itertools.islice(sleeping, BATCH)):
                for woken in batch:
                    if woken in self._conditions and self._conditions[woken]():
                        _wake(woken)
                await asyncio.sleep(0)


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


_SLEEPERS = RunVar[Sleepers]("airflow_tfsub.sleepers")
