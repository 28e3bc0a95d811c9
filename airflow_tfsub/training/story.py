"""What has happened to a job's replicas, from the workspace alone. So it reads the same once the cluster forgets."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from airflow_tfsub.agent import plan
from airflow_tfsub.agent.store import in_parallel
from airflow_tfsub.backends.site import Site
from airflow_tfsub.storage.records import Failure, read_report
from airflow_tfsub.training.diagnosis import exit_words
from airflow_tfsub.training.paths import attempt_folder
from airflow_tfsub.training.record import JobRecord, LastSeen, Phase
from airflow_tfsub.training.view import MOST_SEEN

STAGES = ("queued", "staging", "training", "upload")
MOST_ATTEMPTS = 10
_OVER = (Phase.STOPPING, Phase.FINISHING, Phase.ENDED)
_REASONS = {
    plan.RELEASED: "was no longer needed",
    plan.STOPPED: "was told to stop",
    plan.PEER_FAILED: "was stopped after another's failure",
    plan.OUT_OF_MEMORY: "ran out of memory",
    plan.EXPIRED: "ran out of time",
}


@dataclass(frozen=True)
class Span:
    stage: str
    start: float
    end: float


@dataclass(frozen=True)
class ReplicaStory:
    name: str
    state: str  # one of STAGES, or succeeded, stopped or failed
    host: str | None
    restarts: int
    exit: str
    spans: list[Span]  # of all attempts


@dataclass(frozen=True)
class Story:
    record: JobRecord
    replicas: list[ReplicaStory]
    failures: dict[int, Failure]  # by attempt

    @property
    def status(self) -> str:
        """The record of a job that nobody waits for lags behind its replicas."""
        states = {each.state for each in self.replicas}
        if self.record.phase in _OVER or states == {"queued"}:
            return self.record.status
        if "failed" in states:
            return "failing"
        return "finished" if states == {"succeeded"} else "starting" if states & {"queued", "staging"} else "running"


def story_of(site: Site, history: list[JobRecord], now: float) -> Story:
    """Of its last attempts, and of a large job's first replicas and those that have failed."""
    attempts = [list(group) for _, group in itertools.groupby(history, lambda each: each.attempt)][-MOST_ATTEMPTS:]
    record = history[-1]
    names = list(dict.fromkeys([*record.work.spec.replica_names()[:MOST_SEEN], *record.last_seen]))
    spans: dict[str, list[Span]] = {name: [] for name in names}
    for revisions in attempts:
        reports = _reports(site, revisions[-1], names)
        for name in names:
            spans[name] += _spans(revisions, reports.get(name), now)
    replicas = [_replica(name, record, reports.get(name), spans[name]) for name in names]
    failures = {each.attempt: each.failure for revisions in attempts for each in revisions if each.failure}
    return Story(record, replicas, failures)


def _reports(site: Site, record: JobRecord, names: list[str]) -> dict[str, plan.Report | None]:
    folder = plan.Folder(site.workspace.store, attempt_folder(site, record.name, record.attempt))
    reports: dict[str, plan.Report | None] = {}
    in_parallel(lambda name: reports.update({name: read_report(folder, name)}), names if record.work.reporting else ())
    return reports


def _spans(revisions: list[JobRecord], report: plan.Report | None, now: float) -> list[Span]:
    def entered(*phases: Phase) -> float | None:
        return next((each.since for each in revisions if each.phase in phases), None)

    starts, end = [revisions[0].since, None, None, None], entered(*_OVER) or now
    if report:
        starts[1:] = [report.began, report.started_at, report.started_at and report.ended_at]
        end = report.heartbeat if report.stage == plan.ENDED else end
    elif not revisions[-1].work.reporting:
        starts[1:3] = [entered(Phase.STARTING), entered(Phase.RUNNING)]
    reached = {stage: start for stage, start in zip(STAGES, starts, strict=True) if start}
    # A node's clock may be behind Airflow's.
    times = list(itertools.accumulate([*reached.values(), end], max))
    return [Span(stage, *pair) for stage, pair in zip(reached, itertools.pairwise(times), strict=True)]


def _replica(name: str, record: JobRecord, report: plan.Report | None, spans: list[Span]) -> ReplicaStory:
    seen = record.last_seen.get(name) or LastSeen(None, None, None, 0, False)
    state, words = spans[-1].stage, "" if seen.exit_code is None else exit_words(seen.exit_code)
    if report and report.stage == plan.ENDED:
        stopped = report.reason in (plan.STOPPED, plan.PEER_FAILED) and not seen.reason
        state = "succeeded" if report.ended_well else "stopped" if stopped else "failed"
        words = _REASONS.get(report.reason, report.message) if report.reason else exit_words(report.exit_code or 0)
    elif seen.failed:
        state = "failed"
    elif record.phase in _OVER:
        state = "succeeded" if seen.exit_code == 0 or not record.failure else "stopped"
    words = "; ".join(filter(None, [words, seen.reason if state == "failed" else None]))
    host = seen.host or (report.host if report else None)
    return ReplicaStory(name, state, host, record.attempt - 1 + seen.restarts, words, spans)
