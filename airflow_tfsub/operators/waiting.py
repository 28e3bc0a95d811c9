"""Wait for a watch, blocking or deferred, and give it up on every way out but its own outcome."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSensorTimeout, AirflowTaskTimeout, TaskDeferred

from airflow_tfsub import errors
from airflow_tfsub.errors import JobInterrupted, TfsubError, Unavailable
from airflow_tfsub.operators.base import TfsubOperator, no_useless_retries

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.triggers.watches import Watch

# When a trigger crashes, Airflow resumes its task with no word of what it waited for.
WATCH_KEY = "tfsub_watch"
# Airflow's own limit on a deferral is for when no triggerer runs, so it comes later than the trigger's.
BACKSTOP_SECONDS = 120
RETRY_SECONDS = 5
EXIT_SECONDS = 4
_STOPPED = "The task was stopped."

T = TypeVar("T")


class WaitingOperator(TfsubOperator):
    def __init__(self, *, deferrable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        default = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = default if deferrable is None else deferrable
        self._watch: Watch | None = None
        self._task: Any = None
        self._killed = False

    @property
    def links(self) -> dict[str, str]:
        return self._watch.links if self._watch else {}

    def limits(self) -> dict[str, float]:
        """Seconds from the task's start, by the argument that sets them."""
        return {"execution_timeout": self.execution_timeout.total_seconds()} if self.execution_timeout else {}

    def wait_for(self, watch: Watch, context: Context, began: float) -> dict[str, Any]:
        if watch.deadline is None and (limits := self.limits()):
            watch.limit = min(limits, key=limits.__getitem__)
            watch.deadline = began + limits[watch.limit]
        with self.watching(watch, context):
            while (result := self.look()) is None:
                if self.deferrable:
                    self._defer(watch, context)
                self._sleep(watch.interval or watch.pause)
            return result

    def patiently(self, begin: Callable[[], T]) -> T:
        """Take the first step, which must be safe to repeat, when the cluster and its storage answer."""
        from airflow_tfsub.training.outage import Outage

        outage = Outage(starting=True)
        while (begun := outage.ride_out(begin, self.emit)) is None:
            self._sleep(RETRY_SECONDS)
            if self._killed:
                raise JobInterrupted(_STOPPED)
        return begun

    def look(self) -> dict[str, Any] | None:
        assert self._watch is not None
        if self._killed:
            self._watch.give_up(_STOPPED)
            raise JobInterrupted(f"{_STOPPED} What it had started was cancelled.")
        result = self._watch.poll(self.emit, self._task)
        self._result = result or {}
        return result

    @contextlib.contextmanager
    def watching(self, watch: Watch, context: Context) -> Iterator[None]:
        self._watch, self._task = watch, context.get("ti")
        try:
            watch.introduce(self._task)
            yield
        except (TaskDeferred, AirflowRescheduleException):
            raise
        except BaseException as error:
            if isinstance(error, Unavailable) or not isinstance(error, TfsubError):
                try:
                    watch.give_up(f"The task gave up ({type(error).__name__}).")
                except (TfsubError, OSError) as second:
                    self.log.error("What the task started may still run; see `tfsub jobs`. %s", second)
            raise

    def on_kill(self) -> None:
        """This runs in a signal handler, perhaps twice, and Airflow does not stop `execute` after it."""
        if self._watch and not self._killed:
            # The main thread may be in the middle of a slow request, and SIGKILL follows within seconds.
            threading.Thread(target=self._watch.give_up, args=(_STOPPED,)).start()
        self._killed = True

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_tfsub.triggers.watches import Watch

        with no_useless_retries(), contextlib.ExitStack() as stack:
            task = context["ti"]
            stored = task.xcom_pull(task_ids=task.task_id, key=WATCH_KEY, map_indexes=task.map_index)
            if stored and next_method != "execute_complete":
                stack.enter_context(self.watching(Watch.from_json(stored), context))
            elif stored and next_kwargs and next_kwargs["event"]["watch"] != stored:
                # After a clear, the old try's last event can reach the new one: SQLite reuses a trigger's id.
                next_kwargs = {"event": {"watch": stored}}
            return super().resume_execution(next_method, next_kwargs, context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_tfsub.triggers.watches import Watch

        watch = Watch.from_json(event["watch"])
        with self.watching(watch, context):
            if event.get("unavailable"):
                raise getattr(errors, event.get("kind", ""), Unavailable)(event["unavailable"])
            if event.get("expired"):
                kind = AirflowSensorTimeout if watch.limit == "timeout" else AirflowTaskTimeout
                raise kind(f"The task reached its {watch.limit} while deferred. What it had started was cancelled.")
            while (result := self.look()) is None and watch.is_cut_off:
                self._sleep(RETRY_SECONDS)
            if result is not None:
                return result
            # Deferring again would only go round in circles.
            if event.get("error"):
                raise Unavailable(f"The triggerer cannot follow what this worker can: {event['error']}")
        return self.wait_for(watch, context, time.time())

    def _sleep(self, seconds: float) -> None:
        wake_at = time.monotonic() + seconds
        while not self._killed and (left := wake_at - time.monotonic()) > 0:
            time.sleep(min(left, 0.2))

    def _defer(self, watch: Watch, context: Context) -> None:
        from airflow_tfsub.triggers.watch import WatchTrigger

        # Airflow may take a heartbeat to notice that this process has ended, and fails a task that resumes before that.
        watch.not_before = time.time() + conf.getfloat("workers", "min_heartbeat_interval") + EXIT_SECONDS
        context["ti"].xcom_push(WATCH_KEY, watch.to_json())
        left = max(0, watch.deadline - time.time()) + BACKSTOP_SECONDS if watch.deadline else None
        timeout = timedelta(seconds=left) if left else None
        self.defer(trigger=WatchTrigger(watch.to_json()), method_name="execute_complete", timeout=timeout)
