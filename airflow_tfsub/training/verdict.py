"""The one function that judges a job. Operators, triggers, sensors and the command all come here."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_tfsub.backends.contract import State
from airflow_tfsub.errors import (
    CannotStart,
    JobFailed,
    JobInterrupted,
    JobKilled,
    JobPreempted,
    JobTimeout,
    QueueTimeout,
    ReplicaEvicted,
    ReplicaFailed,
    StartupTimeout,
)
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training import liveness
from airflow_tfsub.training.awaiting import is_done
from airflow_tfsub.training.diagnosis import diagnose, is_echo
from airflow_tfsub.training.record import JobRecord, Phase
from airflow_tfsub.training.view import View

# How long a doubtful sign may last: a job that the cluster does not show, or replicas that blame one not yet seen dead.
PATIENCE_SECONDS = 15.0
# So many evictions restart a job without counting against `max_restarts`.
FREE_EVICTIONS = 10


@dataclass(frozen=True)
class Decision:
    """FINISHING is to succeed, STOPPING is to fail or to `restart`, and any other phase is to wait."""

    phase: Phase
    failure: Failure | None = None
    restart: bool = False


def decide(record: JobRecord, view: View, now: float) -> Decision:
    if is_done(record.work, view.replicas, now) and not (view.observation and view.observation.failed):
        return Decision(Phase.FINISHING)
    failure, certain = _trouble(view)
    if failure and not certain and not (record.phase == Phase.FAILING and now - record.since >= PATIENCE_SECONDS):
        return Decision(Phase.FAILING)
    phase = _phase(record, view)
    failure = failure or _overdue(record, view, phase, now) or liveness.failure(record, view, now)
    if failure is None:
        return Decision(phase)
    return Decision(Phase.STOPPING, failure, _may_restart(record, failure))


def counted(record: JobRecord) -> dict[str, int]:
    """The record's counts after a restart for its failure."""
    error = record.failure and record.failure.error()
    if isinstance(error, ReplicaEvicted) and record.evictions < FREE_EVICTIONS:
        return {"evictions": record.evictions + 1}
    return {} if isinstance(error, JobPreempted) else {"restarts": record.restarts + 1}


def _may_restart(record: JobRecord, failure: Failure) -> bool:
    error = failure.error()
    within = counted(record.but(failure=failure)).get("restarts", 0) <= record.work.spec.max_restarts
    return isinstance(error, JobFailed) and error.restartable and within and not record.work.foreign


def _trouble(view: View) -> tuple[Failure | None, bool]:
    """What is wrong, and whether waiting could not change the story."""
    seen = view.observation
    if seen and seen.interrupted:
        return Failure.of(JobInterrupted, "The job was cancelled by a task that could not reach the workspace."), True
    if seen and seen.cancelled:
        return Failure.of(JobKilled, f"The job was killed from outside. {seen.reason or ''}".strip()), True
    if seen and seen.expired:
        return Failure.of(JobTimeout, f"The cluster ended the job at the end of its lifetime. {seen.reason}."), True
    if any(replica.report and replica.status and replica.status.preempted for replica in view.replicas):
        return Failure.of(JobPreempted, f"The job was preempted. {(seen and seen.reason) or ''}".strip()), True
    if seen and seen.suspended:
        return None, True
    if seen and seen.stuck:
        return Failure.of(CannotStart, seen.reason or ""), True
    if failed := [replica for replica in view.replicas if replica.failed]:
        failure = diagnose(failed)
        if seen and (seen.gone or seen.failed) and seen.reason:
            failure = Failure(failure.kind, f"{failure.message}\nThe whole job has ended: {seen.reason}.")
        if any(replica.awaits_explanation for replica in failed):
            return failure, False
        return failure, not all(map(is_echo, failed)) or all(each.failed or each.succeeded for each in view.replicas)
    if seen and (seen.gone or seen.failed):
        unfinished = ", ".join([replica.name for replica in view.replicas if not replica.succeeded][:10])
        if not unfinished:
            return Failure.of(ReplicaFailed, f"Every replica ended well, but {seen.reason}."), True
        why = seen.reason or ("it is no longer there" if seen.state == State.MISSING else "no reason was given")
        return Failure.of(ReplicaFailed, f"The job ended before {unfinished} did: {why}."), seen.state != State.MISSING
    return None, True


def _phase(record: JobRecord, view: View) -> Phase:
    if view.observation is None:
        return Phase.RUNNING if all(replica.started for replica in view.replicas) else record.phase
    if view.observation.state == State.QUEUED:
        return Phase.QUEUED
    return Phase.RUNNING if all(replica.started for replica in view.replicas) else Phase.STARTING


def _overdue(record: JobRecord, view: View, phase: Phase, now: float) -> Failure | None:
    work = record.work
    waited = now - record.since if phase == record.phase else 0
    why = f" {view.observation.reason}" if view.observation and view.observation.reason else ""
    if record.time_spent(now) > work.timeout:
        return Failure.of(
            JobTimeout, f"The job was cancelled after {work.timeout:g} s. Raise `timeout` if it needs more."
        )
    if phase == Phase.QUEUED and waited > work.queue_timeout:
        return Failure.of(
            QueueTimeout, f"The job was still queued after {work.queue_timeout:g} s (queue_timeout).{why}"
        )
    if phase == Phase.SUBMITTING and waited > work.startup_timeout:
        message = f"The cluster did not take the job within {work.startup_timeout:g} s (startup_timeout)."
        return Failure.of(StartupTimeout, f"{message} {view.silence or ''}".strip())
    if phase == Phase.STARTING and waited > work.startup_timeout:
        late = [replica for replica in view.replicas if not replica.started]
        # Those that wait at the meeting are not the ones to blame.
        late = [each for each in late if not each.report or each.report.stage != "meeting"] or late
        stages = ", ".join(
            f"{each.name} ({each.report.stage if each.report else 'no sign of it'})" for each in late[:10]
        )
        return Failure.of(
            StartupTimeout, f"Not started after {work.startup_timeout:g} s (startup_timeout): {stages}.{why}"
        )
    return None
