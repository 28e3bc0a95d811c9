"""What no real cluster here can be made to show: queues, passing silence, and reports in an unlucky order."""

import pytest

from airflow_tfsub.agent.plan import ENDED, RELEASED, RUNNING, STOPPED, Report
from airflow_tfsub.backends.contract import Observation, ReplicaStatus, State
from airflow_tfsub.bundle.software import Bundles
from airflow_tfsub.spec.job_rules import parse_job
from airflow_tfsub.training import liveness
from airflow_tfsub.training.identity import Origin, Try
from airflow_tfsub.training.record import Phase, Work
from airflow_tfsub.training.submission import new_record
from airflow_tfsub.training.verdict import PATIENCE_SECONDS, decide
from airflow_tfsub.training.view import Replica, View

LIVE = Observation(State.RUNNING)
TRACEBACK = "Traceback (most recent call last):"
ECHO = [TRACEBACK, "tensorflow.python.framework.errors_impl.UnavailableError: a peer has gone"]


def record(phase=Phase.RUNNING, **changes):
    spec = parse_job({"command": "true", "resources": "memory=1G", "workers": 2, "max_restarts": 1}, "/")
    work = Work(spec, Bundles("agent"), queue_timeout=1000, startup_timeout=50, timeout=100)
    return new_record("job", Origin("d", "dag", "run", "task"), Try("a"), work).but(phase=phase, since=0, **changes)


def running(name):
    return Replica(name, Report(stage=RUNNING))


def ended(name, code, at=1, lines=(), reason=None):
    return Replica(name, Report(stage=ENDED, exit_code=code, ended_at=at, reason=reason), lines=list(lines))


@pytest.mark.parametrize(
    "other",
    [
        ended("worker-1", 1),
        ended("worker-1", 0, reason=STOPPED),
        Replica("worker-1", None, ReplicaStatus(State.ENDED, exit_code=0)),
        Replica("worker-1", Report(stage=RUNNING), ReplicaStatus(State.ENDED, exit_code=0)),
        running("worker-1"),
    ],
)
def test_a_leader_that_ended_well_is_not_enough(other):
    decision = decide(record(), View(Observation(State.ENDED), [ended("worker-0", 0), other]), 1)
    assert decision.phase == Phase.STOPPING
    assert "worker-1" in decision.failure.message


def test_success_stands_even_when_it_is_seen_late_or_the_cluster_has_forgotten_it():
    replicas = [ended("worker-0", 0), ended("ps-0", -15, reason=RELEASED)]
    assert decide(record(), View(Observation(State.MISSING), replicas), 10**6).phase == Phase.FINISHING


def test_a_replica_that_blames_a_peer_is_not_named_while_that_peer_may_yet_show():
    view = View(LIVE, [ended("worker-0", 1, at=1, lines=ECHO), running("worker-1")])
    assert decide(record(), view, 1).phase == Phase.FAILING
    assert decide(record(Phase.FAILING), view, PATIENCE_SECONDS).failure.message.startswith("worker-0")
    both = View(LIVE, [ended("worker-0", 1, at=1, lines=ECHO), ended("worker-1", 3, at=2)])
    assert decide(record(Phase.FAILING), both, 2).failure.message.startswith("worker-1 exited with code 3")


def test_an_error_that_the_script_survived_is_not_taken_for_the_cause():
    lines = [TRACEBACK, "ModuleNotFoundError: No module named 'optional'", TRACEBACK, "KeyError: 'x'"]
    assert decide(record(), View(LIVE, [ended("worker-0", 1, lines=lines)]), 1).failure.kind == "ReplicaFailed"


def test_a_job_that_is_missing_for_a_moment_has_not_failed():
    replicas = [running("worker-0"), running("worker-1")]
    missing = View(Observation(State.MISSING), replicas)
    assert decide(record(), missing, 1).phase == Phase.FAILING
    assert decide(record(Phase.FAILING), View(LIVE, replicas), 2).phase == Phase.RUNNING
    assert decide(record(Phase.FAILING), missing, PATIENCE_SECONDS).phase == Phase.STOPPING


def test_a_silent_cluster_is_no_verdict_but_time_limits_hold():
    view = View(None, [running("worker-0")])
    assert decide(record(), view, 99).phase == Phase.RUNNING
    assert decide(record(), view, 101).failure.kind == "JobTimeout"
    assert decide(record(Phase.SUBMITTING), View(None, [Replica("worker-0")]), 51).failure.kind == "StartupTimeout"


def test_time_in_a_queue_counts_against_queue_timeout_only():
    view = View(Observation(State.QUEUED, reason="The queue is full."), [Replica("worker-0")])
    assert decide(record(Phase.QUEUED), view, 999).phase == Phase.QUEUED
    late = decide(record(Phase.QUEUED), view, 1001)
    assert (late.failure.kind, late.restart) == ("QueueTimeout", False)
    assert "The queue is full." in late.failure.message
    started = record(Phase.QUEUED).entering(Phase.STARTING, 999)
    assert decide(started, View(LIVE, [running("worker-0")]), 1000).phase == Phase.RUNNING


def test_restarts_are_counted_and_share_the_timeout():
    view = View(LIVE, [ended("worker-0", 1)])
    assert decide(record(), view, 1).restart
    assert not decide(record(restarts=1), view, 1).restart
    assert decide(record(spent=90), View(LIVE, [running("worker-0")]), 11).failure.kind == "JobTimeout"


def test_the_clusters_own_verdict_counts_too():
    failed = Observation(State.ENDED, reason="YARN's final status is FAILED", failed=True)
    decision = decide(record(), View(failed, [ended("worker-0", 0), ended("worker-1", 0)]), 1)
    assert (decision.phase, decision.restart) == (Phase.STOPPING, True)
    assert "final status is FAILED" in decision.failure.message


def test_a_job_whose_replicas_all_run_is_not_late_while_the_cluster_is_silent():
    assert (
        decide(record(Phase.STARTING), View(None, [running("worker-0"), running("worker-1")]), 60).phase
        == Phase.RUNNING
    )


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (ReplicaStatus(State.ENDED, reason="YARN preempted it"), "ReplicaFailed", "preempted"),
        (ReplicaStatus(State.ENDED, reason="YARN killed it", out_of_memory=True), "OutOfMemory", "Raise memory"),
        (ReplicaStatus(State.ENDED, exit_code=143), "ReplicaFailed", "probably killed for that memory"),
    ],
)
def test_a_stopped_replica_over_its_memory_waits_for_the_cluster_to_say_why(status, kind, words):
    report = Report(stage=ENDED, reason=STOPPED, message="It held 1,100 MB.")
    waiting = View(LIVE, [running("worker-0"), Replica("worker-1", report, ReplicaStatus(State.RUNNING))])
    assert decide(record(), waiting, 1).phase == Phase.FAILING
    failure = decide(record(), View(LIVE, [running("worker-0"), Replica("worker-1", report, status)]), 1).failure
    assert (failure.kind, words in failure.message) == (kind, True)


def test_only_a_heartbeat_that_stays_the_same_while_we_watch_is_a_frozen_host():
    def look(before, heartbeat, now):
        view = View(LIVE, [Replica("worker-0", Report(stage=RUNNING, host="node", heartbeat=heartbeat))])
        after = before.but(silent=liveness.silent(before, view, now), since=now)
        return after, decide(after, view, now)

    # Its clock is an hour behind, or the workspace was away for that long.
    noted, first = look(record(), 0, 3600)
    assert (first.phase, look(noted, 100, 3700)[1].phase) == (Phase.RUNNING, Phase.RUNNING)
    frozen = look(noted, 0, 3700)[1]
    assert (frozen.restart, frozen.failure.message.split(" for ")[0]) == (
        True,
        "worker-0 on node has sent no heartbeat",
    )
