"""Build the history of a job's replicas from the workspace alone, so that it outlasts the cluster's own."""

import itertools
from dataclasses import dataclass

from airflow_tfsub import errors
from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.jobs.channels import channel_of
from airflow_tfsub.jobs.diagnosis import describe_exit
from airflow_tfsub.jobs.paths import attempt_files
from airflow_tfsub.jobs.record import JobRecord, LastSeen, Phase
from airflow_tfsub.jobs.status import MAX_LAST_SEEN
from airflow_tfsub.remote.protocol.report import ENDED, EXPIRED, OUT_OF_MEMORY, PEER_FAILED, RELEASED, STOPPED, Report
from airflow_tfsub.spec.resources import Resources
from airflow_tfsub.storage.records import Failure

STAGES = ("queued", "staging", "training", "upload")
MAX_ATTEMPTS = 10
_OVER = (Phase.STOPPING, Phase.FINISHING, Phase.ENDED)
_REASONS = {
    RELEASED: "was no longer needed",
    OUT_OF_MEMORY: "ran out of memory",
    EXPIRED: "ran out of time",
}
_STOPPED_BY = {
    errors.JobKilled: "the job was killed",
    errors.JobInterrupted: "its task was cleared or stopped",
    errors.JobStalled: "no replica wrote any output",
    errors.JobPreempted: "the job was preempted",
    errors.StartupTimeout: "not all replicas started in time",
    errors.JobTimeout: "the job ran out of time",
}


@dataclass(frozen=True)
class Interval:
    """The time that a replica spent in one stage."""

    stage: str
    start: float
    end: float


@dataclass(frozen=True)
class ReplicaTimeline:
    """One replica's current state and its stages so far."""

    name: str
    state: str  # one of STAGES, or succeeded, stopped or failed
    host: str | None
    restarts: int
    exit: str
    spans: list[Interval]  # of all attempts
    resources: Resources
    usage: dict[str, float] | None  # so far, in the last attempt


@dataclass(frozen=True)
class Timeline:
    """A job's latest record, with the history of its replicas and its failures."""

    record: JobRecord
    replicas: list[ReplicaTimeline]
    failures: dict[int, Failure]  # by attempt
    try_of: dict[int, int]  # by attempt, the number of the task's try that began it
    tries: list[int]  # all that have had this job

    @property
    def start(self) -> float:
        return min(span.start for replica in self.replicas for span in replica.spans)

    @property
    def length(self) -> float:
        return max(max(span.end for replica in self.replicas for span in replica.spans) - self.start, 0.001)

    @property
    def status(self) -> str:
        """The job's status as its replicas show it, since the record lags behind if nobody waits for the job."""
        states = {each.state for each in self.replicas}
        if self.record.phase in _OVER or states == {"queued"}:
            return self.record.status
        if "failed" in states:
            return "failing"
        return "finished" if states == {"succeeded"} else "starting" if states & {"queued", "staging"} else "running"


def timeline_of(cluster: ClusterContext, history: list[JobRecord], now: float) -> Timeline:
    """Return the timeline of a job's last attempts. Of a large job it has the first replicas and the failed ones."""
    attempts = [list(group) for _, group in itertools.groupby(history, lambda each: each.attempt)][-MAX_ATTEMPTS:]
    record = history[-1]
    names = list(dict.fromkeys([*record.work.spec.replica_names()[:MAX_LAST_SEEN], *record.last_seen]))
    spans: dict[str, list[Interval]] = {name: [] for name in names}
    for revisions in attempts:
        reports = channel_of(revisions[-1].work).read_reports(attempt_files(cluster, revisions[-1]), {}, names)
        for name in names:
            spans[name] += _spans(revisions, reports.get(name), now)
    replicas = [_replica(name, record, reports.get(name), spans[name]) for name in names]
    failures = {each.attempt: each.failure for revisions in attempts for each in revisions if each.failure}
    try_of = {revisions[0].attempt: revisions[0].submitter.number for revisions in attempts}
    return Timeline(record, replicas, failures, try_of, sorted({each.submitter.number for each in history}))


def _spans(revisions: list[JobRecord], report: Report | None, now: float) -> list[Interval]:
    def entered(*phases: Phase) -> float | None:
        return next((each.since for each in revisions if each.phase in phases), None)

    starts, end = [revisions[0].since, None, None, None], entered(*_OVER) or now
    if report:
        starts[1:] = [report.began, report.started_at, report.started_at and report.ended_at]
        end = report.heartbeat if report.stage == ENDED else end
    else:
        starts[1:3] = channel_of(revisions[-1].work).phase_times(entered)
    reached = {stage: start for stage, start in zip(STAGES, starts, strict=True) if start}
    # A node's clock may be behind Airflow's.
    times = list(itertools.accumulate([*reached.values(), end], max))
    return [Interval(stage, *pair) for stage, pair in zip(reached, itertools.pairwise(times), strict=True)]


def _replica(name: str, record: JobRecord, report: Report | None, spans: list[Interval]) -> ReplicaTimeline:
    last = record.last_seen.get(name) or LastSeen(None, None, None, 0, False)
    state, exit_text = spans[-1].stage, "" if last.exit_code is None else describe_exit(last.exit_code)
    if report and report.stage == ENDED:
        stopped = report.reason in (STOPPED, PEER_FAILED) and not last.reason
        state = "succeeded" if report.succeeded else "stopped" if stopped else "failed"
        reasons = _REASONS | dict.fromkeys((STOPPED, PEER_FAILED), _why_stopped(name, record))
        exit_text = (
            reasons.get(report.reason, report.message) if report.reason else describe_exit(report.exit_code or 0)
        )
    elif last.failed:
        state = "failed"
    elif record.phase in _OVER:
        state = "succeeded" if last.exit_code == 0 or not record.failure else "stopped"
    exit_text = "; ".join(filter(None, [exit_text, last.reason if state == "failed" else None]))
    host = last.host or (report.host if report else None)
    resources, usage = record.work.spec.roles()[name.rpartition("-")[0]].resources, report.usage if report else None
    return ReplicaTimeline(name, state, host, record.attempt - 1 + last.restarts, exit_text, spans, resources, usage)


def _why_stopped(name: str, record: JobRecord) -> str:
    """Return why a replica that had not failed by itself was stopped."""
    error = record.failure and record.failure.error()
    if why := next((text for kind, text in _STOPPED_BY.items() if isinstance(error, kind)), None):
        return f"was stopped because {why}"
    # The diagnosis begins with the replica that failed first.
    first = record.failure and record.failure.message.partition(" ")[0]
    if first in record.work.spec.replica_names():
        return "was stopped from outside" if first == name else f"was stopped because {first} failed"
    return "was stopped because the job had failed" if error else "was stopped"
