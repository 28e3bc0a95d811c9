"""Read a job's status: the backend's description of its launch, joined with its agents' reports."""

import contextlib
import dataclasses
import signal
from dataclasses import dataclass, field

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.output import last_lines
from airflow_tfsub.backends.status import LaunchStatus, ReplicaStatus, State
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.jobs.channels import ReportCache, channel_of
from airflow_tfsub.jobs.paths import attempt_files
from airflow_tfsub.jobs.record import JobRecord, LastSeen
from airflow_tfsub.remote.protocol.report import ENDED, RUNNING, STOPPED, Report

# A shell turns its command's signal into 128 and up.
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
# A record keeps the cluster's last status of at most this many replicas.
MAX_LAST_SEEN = 200


@dataclass(frozen=True)
class ReplicaInfo:
    """One replica's own report and its status from the backend."""

    name: str
    report: Report | None = None
    status: ReplicaStatus | None = None
    lines: list[str] = field(default_factory=list)  # the end of its output, if it has failed

    @property
    def host(self) -> str | None:
        """Its machine by the cluster's name for that, or else the address at which its peers reach it."""
        return (self.status and self.status.host) or (self.report and self.report.host) or None

    @property
    def started(self) -> bool:
        return self.report is not None and self.report.stage in (RUNNING, ENDED)

    @property
    def succeeded(self) -> bool:
        """Whether its own report shows success. An agent that exits 0 without one has not done the work."""
        return self.report is not None and self.report.succeeded

    @property
    def awaits_explanation(self) -> bool:
        """Whether it was stopped or killed, and the cluster may still report why."""
        report = self.report or Report()
        stopped = report.reason == STOPPED or (report.reason is None and report.exit_code in KILLED)
        return stopped and self.status is not None and self.status.state not in (State.ENDED, State.MISSING)

    @property
    def failed(self) -> bool:
        state = self.status and self.status.state
        over = self.report is not None and (self.report.stage == ENDED or state == State.MISSING)
        return not self.succeeded and (over or state == State.ENDED)


@dataclass(frozen=True)
class JobStatus:
    """The result of one poll of a job."""

    launch: LaunchStatus | None  # None while the backend does not answer
    replicas: list[ReplicaInfo]
    unavailable: str | None = None  # why `launch` is None

    def last_seen(self) -> dict[str, LastSeen]:
        """Return the replicas' statuses for the record to keep. Of a large job, those that have failed come first."""
        kept = [
            (each.name, LastSeen(status.host, status.exit_code, status.reason, status.restarts, each.failed))
            for each in sorted(self.replicas, key=lambda each: not each.failed)
            if (status := each.status)
        ]
        return dict(kept[:MAX_LAST_SEEN])


def read_status(
    cluster: ClusterContext, record: JobRecord, cache: ReportCache | None = None, launch: LaunchStatus | None = None
) -> JobStatus:
    """Poll a job. With `cache` only changed reports are read, and with `launch` the backend is not asked."""
    unavailable = None
    # The backend first: a replica that it shows as ended has written its last report by then.
    try:
        launch = launch or cluster.backend.describe(record.launch)
    except Unavailable as error:
        unavailable = str(error)
    folder = attempt_files(cluster, record)
    replicas = []
    reports = channel_of(record.work).read_reports(folder, {} if cache is None else cache)
    for name in record.work.spec.replica_names():
        status = launch.replicas.get(name) if launch else None
        replica = ReplicaInfo(name, reports.get(name) or (status.report if status else None), status)
        if replica.failed:
            with contextlib.suppress(Unavailable):
                replica = dataclasses.replace(replica, lines=last_lines(cluster.backend, record.launch, folder, name))
        replicas.append(replica)
    return JobStatus(launch, replicas, unavailable)
