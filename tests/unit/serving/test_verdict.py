"""The next step of a rollout, for each thing that its launch's status can show."""

import pytest

from airflow_tfsub.backends.status import LaunchStatus, ReplicaStatus, State
from airflow_tfsub.bundle.runtime import Bundles
from airflow_tfsub.remote.protocol.desired_state import ServingTarget
from airflow_tfsub.remote.protocol.report import ENDED, RUNNING, Report
from airflow_tfsub.serving.record import Rollout, ServiceLaunch, ServiceRecord
from airflow_tfsub.serving.status import STALE_SECONDS, ServiceStatus
from airflow_tfsub.serving.verdict import RolloutStep, decide_rollout
from airflow_tfsub.spec.service import ServiceSpec

SPEC = ServiceSpec.parse({"model": "m", "replicas": 2})
OLD, NEW = (ServiceLaunch(name, "builtin", SPEC, Bundles("agent")) for name in ("m-old", "m-new"))
ROLLOUT = Rollout("request", NEW, ServingTarget(version=2), seconds=100)
NOW = 1000
UP, QUEUED = LaunchStatus(State.RUNNING), LaunchStatus(State.QUEUED, reason="The queue is full.")
MISSING = LaunchStatus(State.MISSING)


def report(**changes):
    return Report(**{"stage": RUNNING, "heartbeat": NOW, "version": 2, "answered": "request", **changes})


def with_replica(**status):
    return LaunchStatus(State.RUNNING, {"server-1": ReplicaStatus(**status)})


def decide(launch=UP, second=None, late=False, live=None, submitted=NEW.launch):
    """The first replica serves the version, and `second` is the other's report."""
    record = ServiceRecord(
        name="m", live=live, rollout=ROLLOUT, submitted=submitted, deadline=NOW + (-1 if late else 1)
    )
    return decide_rollout(
        record, ROLLOUT, ServiceStatus(NEW, launch, {"server-0": report(), "server-1": second}, NOW), NOW
    )


@pytest.mark.parametrize(
    ("given", "step"),
    [
        pytest.param({"submitted": ""}, RolloutStep.SUBMIT, id="its submit has not completed"),
        pytest.param({"launch": MISSING}, RolloutStep.SUBMIT, id="the cluster does not have it"),
        pytest.param({"submitted": "", "live": NEW}, RolloutStep.WAIT, id="in place there is nothing to submit"),
        pytest.param({"launch": QUEUED}, RolloutStep.WAIT, id="queued"),
        pytest.param({}, RolloutStep.WAIT, id="one replica has not reported"),
        pytest.param({"second": report(version=1)}, RolloutStep.WAIT, id="one serves the old version"),
        pytest.param({"second": report(answered="earlier")}, RolloutStep.WAIT, id="one answered another request"),
        pytest.param({"second": report(heartbeat=NOW - STALE_SECONDS)}, RolloutStep.WAIT, id="one report is stale"),
        pytest.param({"second": report(version=1, refused="earlier")}, RolloutStep.WAIT, id="an old refusal"),
        pytest.param(
            {"second": report(), "launch": with_replica(state=State.RUNNING, ready=False)},
            RolloutStep.WAIT,
            id="one gets no requests yet",
        ),
        pytest.param(
            {"second": report(), "launch": with_replica(state=State.ENDED)},
            RolloutStep.WAIT,
            id="one that had passed is restarting",
        ),
        pytest.param({"second": report()}, RolloutStep.SUCCEED, id="all serve"),
        pytest.param({"second": report(), "late": True}, RolloutStep.SUCCEED, id="all serve, seen late"),
        pytest.param({"second": report(stage=ENDED), "late": True}, RolloutStep.SUCCEED, id="late, and all had passed"),
        pytest.param(
            {"second": report(stage=ENDED), "late": True, "live": OLD},
            RolloutStep.FAIL,
            id="the same, but it would replace a launch that serves",
        ),
    ],
)
def test_the_next_step(given, step):
    assert decide(**given).step == step


@pytest.mark.parametrize(
    ("given", "problem", "replica"),
    [
        (
            {"second": report(version=1, refused="request", refusal="It predicts NaN.")},
            "server-1: It predicts NaN.",
            "server-1",
        ),
        ({"launch": with_replica(state=State.ENDED, exit_code=3)}, "server-1 did not start: exit code 3.", "server-1"),
        ({"launch": LaunchStatus(State.QUEUED, reason="No such image.", stuck=True)}, "No such image.", None),
        ({"launch": LaunchStatus(State.ENDED), "second": report()}, "Its replicas were stopped.", None),
        (
            {"launch": QUEUED, "late": True},
            "server-1 did not serve it within startup_timeout. The queue is full.",
            "server-1",
        ),
        (
            {"launch": MISSING, "late": True, "second": report()},
            "server-0 did not serve it within startup_timeout.",
            "server-0",
        ),
    ],
)
def test_a_failure_names_its_cause(given, problem, replica):
    assert decide(**given) == (RolloutStep.FAIL, problem, replica)


def test_code_in_parts_is_like_the_same_code_in_one_archive():
    whole, parts, other = (
        ServiceLaunch("m", "command", SPEC, Bundles("agent", code, code_parts=listed))
        for code, listed in [("/b/1f.zip", ()), ("/b/1f.parts.json", ("/b/aa.zip",)), ("/b/2e.zip", ())]
    )
    assert (whole.is_like(parts), whole.is_like(other)) == (True, False)
