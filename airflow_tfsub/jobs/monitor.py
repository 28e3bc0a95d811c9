"""Monitor a job: reconcile it, relay its output, and log its progress."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from airflow_tfsub.errors import Unavailable
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.lease import Lease
from airflow_tfsub.jobs.logs import LogRelay
from airflow_tfsub.jobs.paths import attempt_folders
from airflow_tfsub.jobs.record import JobRecord, Phase
from airflow_tfsub.jobs.results import unpublished
from airflow_tfsub.jobs.retry import RetryWindow
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.jobs.usage import describe_usage
from airflow_tfsub.remote.fs.store import join

# A quiet job's poll interval, as a fraction of the time for which it has been quiet.
IDLE_FRACTION = 0.2
# Between two polls of a queued job. Its cluster reports any change sooner.
QUEUED_SECONDS = 120.0
_ACTIVE = (Phase.QUEUED, Phase.STARTING, Phase.RUNNING)


class _Output:
    """Logs lines, and knows when the job was last heard of."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit, self.active_at = emit, time.monotonic()

    def __call__(self, line: str) -> None:
        self.active_at = time.monotonic()
        self._emit(line)


class JobMonitor:
    """Polls one job, and logs its output and progress.

    With `skip_final_output`, nothing is logged once the job has ended: the next monitor does that. `interval`
    overrides the connection's poll interval.
    """

    def __init__(
        self,
        job: JobController,
        emit: Callable[[str], None],
        skip_final_output: bool = False,
        interval: float | None = None,
    ) -> None:
        self._job, self._emit, self._skip_final_output = job, _Output(emit), skip_final_output
        self._lease, self._interval = Lease(job.cluster, job.name), interval or job.cluster.poll_interval
        workspace = job.cluster.workspace
        self._relay = LogRelay(workspace.store, emit, join(workspace.jobs, job.name, "log_position.json"))
        job.pod_logs.emit = self._emit
        self._announced: tuple[int, Phase | None] = (0, None)  # the attempt and the phase that were last logged
        self._announced_reason: str | None = None
        self._announced_tensorboard = 0  # the last attempt whose TensorBoard was logged
        self.cluster_url: str | None = None  # of the cluster's own page for the launch
        self.has_tensorboard: bool | None = None  # whether one runs, once that is known
        self._relay_at = 0.0

    @property
    def idle_interval(self) -> float:
        """The seconds for which a quiet job needs no poll, unless its change token changes."""
        if self._announced[1] not in _ACTIVE:
            return 0
        if deadline := self._job.queue_deadline:
            return min(QUEUED_SECONDS, deadline - time.time())
        quiet_for = time.monotonic() - self._emit.active_at
        return min(self._job.cluster.backend.timing.max_idle_interval, IDLE_FRACTION * quiet_for)

    def poll(self) -> dict[str, Any] | None:
        """Return the job's result, or None while it runs. Raise the error of a job that has failed."""
        record = self._job.reconcile()
        if record.phase != Phase.ENDED:
            self._lease.renew(max(self._interval, QUEUED_SECONDS if self._job.queue_deadline else 0))
        if self._skip_final_output and record.phase == Phase.ENDED:
            self._relay.save_position()
        else:
            self._log_progress(record)
        if record.phase == Phase.ENDED and record.failure:
            raise record.failure.error()
        return record.result

    def wait(self) -> dict[str, Any]:
        retry_window = RetryWindow()
        while (result := retry_window.call(self.poll, self._emit)) is None:
            time.sleep(self._job.pause)
        return result

    def _log_progress(self, record: JobRecord) -> None:
        folders = attempt_folders(self._job.cluster, record)
        if self._relay.attempt < record.attempt:
            self._relay.pump(folders[:-1], True, record)
            cause = f"\n{record.previous_failure.message}" if record.previous_failure else ""
            self._emit(f"Attempt {record.attempt - 1} failed, and all replicas start again.{cause}")
        if self._announced != (record.attempt, record.phase) or record.phase == Phase.ENDED:
            self._relay_at = 0
        self._announce(record)
        self._announce_tensorboard(record)
        if self._job.queue_deadline and self._relay_at:
            # It has written nothing since it was found queued.
            return
        if time.monotonic() >= self._relay_at:
            if self._relay.pump(folders, record.phase == Phase.ENDED, record):
                self._emit.active_at = time.monotonic()
            self._relay_at = time.monotonic() + self.idle_interval
        if record.phase not in (Phase.SUBMITTING, Phase.ENDED):
            self._job.relay_pod_logs(record, to_the_end=False)
        if record.phase == Phase.ENDED and (left := unpublished(self._job.cluster, record)):
            self._emit(f"What failed attempts wrote is not published, and is kept in {', '.join(left)}")
        if record.result:
            for line in describe_usage(record.work.spec, record.result.get("usage", {})):
                self._emit(line)

    def _announce_tensorboard(self, record: JobRecord) -> None:
        tensorboard = TensorBoardLaunch.of(self._job.cluster, record)
        if tensorboard and record.phase == Phase.ENDED:
            self.has_tensorboard = bool(tensorboard.url())
        is_expected = record.phase != Phase.SUBMITTING and not record.failure
        if tensorboard and is_expected and self._announced_tensorboard < record.attempt:
            with contextlib.suppress(Unavailable):
                if announcement := tensorboard.announcement():
                    self.has_tensorboard, self._announced_tensorboard = bool(tensorboard.url()), record.attempt
                    self._emit(announcement)

    def _announce(self, record: JobRecord) -> None:
        handle, (last_attempt, last_phase) = record.receipt, self._announced
        if handle and self._job.cluster.backend.link_title:
            self.cluster_url = handle.url
        if (record.attempt, record.phase) != self._announced and record.phase in (*_ACTIVE, Phase.STOPPING):
            is_new_launch = last_attempt != record.attempt or last_phase == Phase.SUBMITTING
            where = f", as {handle.id} ({handle.url})" if handle and is_new_launch else ""
            self._emit(f"Job {record.name}, attempt {record.attempt}: {record.phase}{where}")
        self._announced = (record.attempt, record.phase)
        if self._job.waiting not in (None, self._announced_reason):
            self._announced_reason = self._job.waiting
            self._emit(f"Job {record.name} waits: {self._announced_reason}")
