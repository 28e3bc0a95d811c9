"""The one trigger. Deferred tasks store its class path and arguments, so neither may change."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_tfsub.errors import TfsubError, Unavailable
from airflow_tfsub.hooks.masking import masked
from airflow_tfsub.triggers.turns import Turns

if TYPE_CHECKING:
    from airflow_tfsub.triggers.watches import Watch

# Many triggers share one process.
SHORTEST_INTERVAL = 1.0
RETRY_SECONDS = 5.0
# Of an event until its watch's `not_before`, which is by another machine's clock.
LONGEST_HOLD = 30.0


class WatchTrigger(BaseTrigger):
    """Polls a watch until it has an outcome. The outcome itself is stored, and the resumed task reads it there."""

    def __init__(self, watch: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self._opened: Watch | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_tfsub.triggers.watch.WatchTrigger", {"watch": self.watch}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        _freeze_once("Airflow's modules")
        while not isinstance(outcome := await Turns.of_this_loop().run(self.watch["conn_id"], self._poll), dict):
            _freeze_once("those that the first look has imported")
            await self._rest(*outcome)
        await asyncio.sleep(min(self.watch.get("not_before", 0) - time.time(), LONGEST_HOLD))
        yield TriggerEvent({"watch": self.watch, **outcome})  # type: ignore[no-untyped-call]

    async def on_kill(self) -> None:
        # Airflow cancels this coroutine after about a second.
        await Turns.of_this_loop().run_to_its_end(f"{self.watch['conn_id']} kills", self._give_up)

    async def _rest(self, shortest: float, longest: float) -> None:
        began = time.monotonic()
        while (left := began + longest - time.monotonic()) > 0:
            await asyncio.sleep(min(left, SHORTEST_INTERVAL))
            if self._open().is_stirred and time.monotonic() - began >= shortest:
                return

    def _open(self) -> Watch:
        # Imported here, off the event loop.
        if not self._opened:
            from airflow_tfsub.triggers.watches import Watch

            self._opened = Watch.from_json(self.watch, one_of_many=True)
        return self._opened

    def _emit(self, line: str) -> None:
        self.log.info("%s", line)

    def _poll(self) -> dict[str, Any] | tuple[float, float]:
        """The event's content, or the least and the most seconds until the next look."""
        watch = self._open()
        try:
            if watch.poll(self._emit, self.task_instance) is not None:
                return {}
        except Unavailable as error:
            return {"unavailable": str(error), "kind": type(error).__name__}
        except TfsubError as error:
            return {"error": masked(str(error))}
        left = watch.deadline - time.time() if watch.deadline else float("inf")
        if left <= 0:
            # Here and not only at the resume, which may have to wait for a free worker.
            with contextlib.suppress(Unavailable, OSError):
                watch.give_up(f"The task reached its {watch.limit}.")
            return {"expired": True}
        pause = watch.interval or max(watch.pause, SHORTEST_INTERVAL)
        return pause, min(left, max(pause, watch.rest))

    def _give_up(self) -> None:
        from airflow_tfsub.training.outage import Outage

        def unless_handed_over() -> bool:
            if not self._is_still_deferred():
                self._open().give_up("The task was cleared, or its state was set by hand.")
            return True

        outage = Outage()
        while not outage.ride_out(unless_handed_over, self._emit):
            time.sleep(RETRY_SECONDS)

    def _is_still_deferred(self) -> bool:
        """Airflow also calls on_kill when another triggerer takes over, and then the task is still deferred.

        After a clear it may be deferred again too. But then its new try has already dealt with the old job.
        """
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        from airflow_tfsub.hooks.supervisor import task_state

        task = self.task_instance
        if task is None:
            return False
        index = -1 if task.map_index is None else task.map_index
        try:
            return task_state(RuntimeTaskInstance, task.dag_id, task.run_id, task.task_id, index) == "deferred"
        except Exception as error:
            raise Unavailable(f"Airflow did not say whether the task is still deferred: {error}") from None


@functools.cache
def _freeze_once(what: str) -> None:
    """Each full pass of the garbage collector over them would stop the event loop for a fifth of a second."""
    gc.freeze()
