"""The trigger that polls a waiter. Deferred tasks store its class path and arguments, so neither may change."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from airflow.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_tfsub.errors import TfsubError, Unavailable
from airflow_tfsub.integrations.airflow_internals import get_task_state
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.remote.fs.retry import wait_until
from airflow_tfsub.triggers.executor import PollExecutor
from airflow_tfsub.triggers.freezing import counted_trigger, freeze_once
from airflow_tfsub.triggers.sleepers import Sleepers

if TYPE_CHECKING:
    from airflow_tfsub.triggers.waiters import Waiter

# Many triggers share one process.
SHORTEST_INTERVAL = 1.0
RETRY_SECONDS = 5.0
EXIT_SECONDS = 4


def resume_delay() -> float:
    """Return the seconds that Airflow may take to notice a deferred task's exit. It fails one that resumes sooner."""
    return float(conf.getfloat("workers", "min_heartbeat_interval")) + EXIT_SECONDS


class WatchTrigger(BaseTrigger):
    """Polls a waiter until it has an outcome. The resumed task reads that outcome from the stored record."""

    def __init__(self, watch: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self._opened: Waiter | None = None
        self._created_at = time.monotonic()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_tfsub.triggers.watch.WatchTrigger", {"watch": self.watch}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began, executor = time.time(), PollExecutor.for_current_loop()
        freeze_once("Airflow's modules")
        with counted_trigger() as load:
            while not isinstance(outcome := await executor.run(self.watch["conn_id"], self._poll), dict):
                # The first poll has imported our modules, and has made this trigger's objects.
                freeze_once(load)
                await self._sleep(*outcome)
        if self.watch.get("not_before"):
            # Timed from here, since on a busy machine the deferral itself takes seconds.
            await asyncio.sleep(began + resume_delay() - time.time())
        yield TriggerEvent({"watch": self.watch, **outcome})  # type: ignore[no-untyped-call]

    async def on_kill(self) -> None:
        # Airflow cancels this coroutine after about a second.
        await PollExecutor.for_current_loop().run_shielded(f"{self.watch['conn_id']} kills", self._give_up)

    async def _sleep(self, shortest: float, longest: float) -> None:
        """Sleep for `longest` seconds, or only `shortest` if the cluster reports a change."""
        await asyncio.sleep(min(shortest, longest))
        await Sleepers.for_current_loop().sleep(longest - shortest, until=self._has_changed)

    def _has_changed(self) -> bool:
        return self._open().has_changed

    def _open(self) -> Waiter:
        # Imported here, off the event loop.
        if not self._opened:
            from airflow_tfsub.triggers.waiters import Waiter

            self._opened = Waiter.from_json(self.watch, shared_since=self._created_at)
        return self._opened

    @property
    def _emit(self) -> Callable[[str], None]:
        # Not a bound method, which the waiter would keep. A reference cycle is never freed once it is frozen.
        return functools.partial(self.log.info, "%s")

    def _poll(self) -> dict[str, Any] | tuple[float, float]:
        """Poll once. Return the event's content, or the least and the most seconds until the next poll."""
        try:
            waiter = self._open()
            if waiter.poll(self._emit, self.task_instance) is not None:
                return {}
        except Unavailable as error:
            return {"unavailable": str(error), "kind": type(error).__name__}
        except TfsubError as error:
            return {"error": masked(str(error))}
        left = waiter.deadline - time.time() if waiter.deadline else float("inf")
        if left <= 0:
            # Cancel here and not only on resume, which may have to wait for a free worker.
            with contextlib.suppress(Unavailable, OSError):
                waiter.give_up(f"The task reached its {waiter.limit}.")
            return {"expired": True}
        pause = waiter.interval or max(waiter.pause, SHORTEST_INTERVAL)
        return pause, min(left, max(pause, waiter.idle_interval))

    def _give_up(self) -> None:
        from airflow_tfsub.jobs.retry import RetryWindow

        def unless_handed_over() -> bool:
            if not self._is_still_deferred():
                self._open().give_up("The task was cleared, or its state was set by hand.")
            return True

        retry_window = RetryWindow()
        wait_until(lambda: retry_window.call(unless_handed_over, self._emit), interval=RETRY_SECONDS)

    def _is_still_deferred(self) -> bool:
        """Tell whether the task is still deferred, as when Airflow calls on_kill because another triggerer takes over.

        After a clear it may be deferred again too. But then its new try has already dealt with the old job.
        """
        task = self.task_instance
        if task is None:
            return False
        index = -1 if task.map_index is None else task.map_index
        try:
            return get_task_state(task.dag_id, task.run_id, task.task_id, index) == "deferred"
        except Exception as error:
            raise Unavailable(f"Airflow did not say whether the task is still deferred: {error}") from None
