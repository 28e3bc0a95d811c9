"""Run the triggers' blocking work in threads, so that it starves neither the event loop nor other jobs."""

from __future__ import annotations

import asyncio
import collections
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

# Each thread that computes takes its share of the interpreter from the event loop, so only a few begin at once.
PLACES = 4
# Work that is still not done then is taken to wait for a server and gives up its place, unless this process is busy.
SHORTEST_TURN, LONGEST_TURN = 0.05, 1.0
BUSY_SHARE = 0.3
# On a machine that is itself short of time, all work seems to wait. So only so much may be under way and not yet old.
MOST_YOUNG, OLD_SECONDS = 16, 0.5

T = TypeVar("T")


class Turns:
    """Each lane has its own places, so a cluster that hangs holds up no other's jobs."""

    def __init__(self) -> None:
        self._lanes: dict[str, asyncio.Semaphore] = collections.defaultdict(lambda: asyncio.Semaphore(PLACES))
        self._young: dict[str, asyncio.Semaphore] = collections.defaultdict(lambda: asyncio.Semaphore(MOST_YOUNG))
        self._threads = CapacityLimiter(math.inf)
        self._kept: set[asyncio.Future[Any]] = set()

    @staticmethod
    def of_this_loop() -> Turns:
        turns = _TURNS.get(None) or Turns()
        _TURNS.set(turns)
        return turns

    async def run(self, lane: str, work: Callable[[], T]) -> T:
        async with self._young[lane]:
            async with self._lanes[lane]:
                running = self._keep(to_thread.run_sync(work, limiter=self._threads))
                began, used = time.monotonic(), time.process_time()
                while not (await asyncio.wait([running], timeout=SHORTEST_TURN))[0]:
                    taken = time.monotonic() - began
                    if taken > LONGEST_TURN or time.process_time() - used < BUSY_SHARE * taken:
                        break
            await asyncio.wait([running], timeout=max(0, began + OLD_SECONDS - time.monotonic()))
        return await running

    async def run_to_its_end(self, lane: str, work: Callable[[], T]) -> T:
        """Also if the caller is cancelled before its turn has come."""
        return await asyncio.shield(self._keep(self.run(lane, work)))

    def _keep(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """The loop holds only a weak reference to a task."""
        task = asyncio.ensure_future(coroutine)
        self._kept.add(task)
        task.add_done_callback(self._kept.discard)
        return task


_TURNS = RunVar[Turns]("airflow_tfsub.turns")
