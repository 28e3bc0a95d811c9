"""Poll a waiter, blocking or deferred, and cancel its work if the task ends for any other reason."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, conf
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSensorTimeout, AirflowTaskTimeout, TaskDeferred

from airflow_tfsub import errors
from airflow_tfsub.errors import JobInterrupted, TfsubError, Unavailable
from airflow_tfsub.integrations.airflow_internals import push_xcom_to_database
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.integrations.xcoms import ERROR_KEY
from airflow_tfsub.operators.base import RETRY_SECONDS, STOPPED, TfsubOperator, airflow_errors

if TYPE_CHECKING:
    from airflow_tfsub.triggers.waiters import Waiter

# The XCom that holds the waiter. When a trigger crashes, Airflow resumes its task without the trigger's arguments.
WATCH_KEY = "tfsub_watch"
# Airflow's own limit on a deferral is for when no triggerer runs, so it comes later than the trigger's.
BACKSTOP_SECONDS = 120


def _expired(waiter: Waiter) -> BaseException:
    kind = AirflowSensorTimeout if waiter.limit == "timeout" else AirflowTaskTimeout
    return kind(f"The task reached its {waiter.limit} while deferred. What it had started was cancelled.")


class WaitingOperator(TfsubOperator):
    """The base of the tasks that wait, on a worker or in the triggerer.

    :param deferrable: Wait in the triggerer. `execution_timeout` holds there too. Default: `[operators]
        default_deferrable`.
    """

    def __init__(self, *, deferrable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        default = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = default if deferrable is None else deferrable
        self._waiter: Waiter | None = None
        self._task: Any = None
        self._resumed = False  # after a deferral, Airflow no longer enforces the task's time limits

    @property
    def links(self) -> dict[str, str]:
        return self._waiter.links if self._waiter else {}

    def limits(self) -> dict[str, float]:
        """Return the task's time limits in seconds from its start, by the argument that sets each."""
        return {"execution_timeout": self.execution_timeout.total_seconds()} if self.execution_timeout else {}

    @contextlib.contextmanager
    def showing_errors(self, context: Context) -> Iterator[None]:
        """Translate errors for Airflow, and leave one that comes before any wait for the task's TensorFlow tab."""
        with airflow_errors():
            try:
                yield
            except (TfsubError, OSError) as error:
                if self._waiter is None:
                    note = {"format_version": 1, "kind": type(error).__name__, "message": masked(str(error))}
                    push_xcom_to_database(context.get("ti"), ERROR_KEY, note)
                raise

    def wait_for(self, waiter: Waiter, context: Context, began: float) -> dict[str, Any]:
        """Poll a waiter until it has a result. A deferrable task polls once, and then defers."""
        if waiter.deadline is None and (limits := self.limits()):
            waiter.limit = min(limits, key=limits.__getitem__)
            waiter.deadline = began + limits[waiter.limit]
        with self.waiting_for(waiter, context):
            while (result := self.poll_waiter()) is None:
                if self.deferrable:
                    self._defer(waiter, context)
                if self._resumed and waiter.deadline and time.time() > waiter.deadline:
                    raise _expired(waiter)
                self._sleep(waiter.interval or waiter.pause)
            return result

    def poll_waiter(self) -> dict[str, Any] | None:
        assert self._waiter is not None
        if self._killed:
            self._waiter.give_up(STOPPED)
            raise JobInterrupted(f"{STOPPED} What it had started was cancelled.")
        result = self._waiter.poll(self.emit, self._task)
        self._result = result or {}
        return result

    @contextlib.contextmanager
    def waiting_for(self, waiter: Waiter, context: Context) -> Iterator[None]:
        """Make `waiter` the current one, and cancel its work on any error that is not its own verdict."""
        self._waiter, self._task = waiter, context.get("ti")
        try:
            waiter.publish_xcom(self._task)
            yield
        except (TaskDeferred, AirflowRescheduleException):
            raise
        except BaseException as error:
            if isinstance(error, Unavailable) or not isinstance(error, TfsubError):
                try:
                    waiter.give_up(f"The task gave up ({type(error).__name__}).")
                except (TfsubError, OSError) as cancel_error:
                    self.log.error("What the task started may still run; see `tfsub jobs`. %s", cancel_error)
            if not isinstance(error, Unavailable):
                self._report_to_mlflow(waiter)
            raise
        self._report_to_mlflow(waiter)

    def _report_to_mlflow(self, waiter: Waiter) -> None:
        """Tell MLflow how the work has ended, and add a job's run to the task's result."""
        with contextlib.suppress(TfsubError):
            if run := waiter.report(self.tracker(waiter.cluster), self._task):
                self._result["mlflow"] = run

    def on_kill(self) -> None:
        """Cancel the work. It runs in a signal handler, perhaps twice, and Airflow does not stop `execute` after it."""
        if self._waiter and not self._killed:
            # The main thread may be in the middle of a slow request, and SIGKILL follows within seconds.
            threading.Thread(target=self._waiter.give_up, args=(STOPPED,)).start()
        self._killed = True

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_tfsub.triggers.waiters import Waiter

        with airflow_errors(), contextlib.ExitStack() as stack:
            task = context["ti"]
            stored = task.xcom_pull(task_ids=task.task_id, key=WATCH_KEY, map_indexes=task.map_index)
            if stored and next_method != "execute_complete":
                stack.enter_context(self.waiting_for(Waiter.from_json(stored), context))
            elif stored and next_kwargs and next_kwargs["event"]["watch"] != stored:
                # After a clear, the old try's last event can reach the new one: SQLite reuses a trigger's id.
                next_kwargs = {"event": {"watch": stored}}
            return super().resume_execution(next_method, next_kwargs, context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_tfsub.triggers.waiters import Waiter

        waiter, self._resumed = Waiter.from_json(event["watch"]), True
        with self.waiting_for(waiter, context):
            if event.get("unavailable"):
                raise getattr(errors, event.get("kind", ""), Unavailable)(event["unavailable"])
            if event.get("expired"):
                raise _expired(waiter)
            while (result := self.poll_waiter()) is None and waiter.is_retrying:
                self._sleep(RETRY_SECONDS)
            if result is not None:
                return result
        if event.get("error"):
            # The job is healthy, so it is not cancelled. Deferring again would only go round in circles.
            message = "The triggerer cannot follow what this worker can, so the worker waits: %s"
            self.log.warning(message, event["error"])
            self.deferrable = False
        return self.wait_for(waiter, context, time.time())

    def _defer(self, waiter: Waiter, context: Context) -> None:
        from airflow_tfsub.triggers.watch import WatchTrigger, resume_delay

        waiter.not_before = time.time() + resume_delay()
        context["ti"].xcom_push(WATCH_KEY, waiter.to_json())
        left = max(0, waiter.deadline - time.time()) + BACKSTOP_SECONDS if waiter.deadline else None
        timeout = timedelta(seconds=left) if left else None
        self.defer(trigger=WatchTrigger(waiter.to_json()), method_name="execute_complete", timeout=timeout)
