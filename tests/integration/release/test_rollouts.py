"""Which version a service ends up with, when runs overlap, tasks are retried and replicas die."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from airflow_tfsub.errors import ModelError, ModelSuperseded, ServiceFailed, SpecError, Unavailable
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.serving import rollouts, status
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.status import read_service_status
from airflow_tfsub.spec.service import ServiceSpec
from tests.harness import serving
from tests.harness.serving import OWN_COMMAND, factor, finish, publish_factor, roll_back
from tests.harness.support import Jobs, eventually, processes, reserved_port


def begin(cluster, model, **more):
    return serving.begin(cluster, model, **OWN_COMMAND, **more)


def serve(cluster, model, **more):
    return serving.serve(cluster, model, **OWN_COMMAND, **more)


def day(number):
    return datetime(2026, 1, number, tzinfo=UTC)


def report(cluster):
    return json.loads(max(Path(cluster.workspace.services).rglob("server-0.json"), key=os.path.getmtime).read_text())


def kill_replica(cluster):
    # A child that the agent has just forked has the same command line until its exec.
    found = (each for each in processes(cluster.workspace.uri) if each.cmdline()[-2:] == ["server", "0"])
    agent = min(found, key=lambda each: each.create_time())
    old = [agent, *agent.children(recursive=True)]
    agent.send_signal(signal.SIGKILL)
    eventually(lambda: not any(each.is_running() for each in old))


def test_an_older_run_that_finishes_late_does_not_replace_a_newer_model(cluster):
    newer, older = publish_factor(cluster, 3, run_at=day(2)), publish_factor(cluster, 2, run_at=day(1))
    overtaken, rollout = begin(cluster, older), begin(cluster, newer)
    with pytest.raises(ModelSuperseded, match="keeps version 1, which comes from a later run than version 2"):
        begin(cluster, older)
    with pytest.raises(ModelSuperseded, match="rollout of version 1 of service m has taken the place"):
        finish(cluster, overtaken)
    [endpoint] = finish(cluster, rollout)["endpoints"]
    with pytest.raises(ModelSuperseded):
        begin(cluster, older)
    assert (serve(cluster, "m")["version"], factor(endpoint)) == (1, 3)
    assert (serve(cluster, {"name": "m", "version": 2})["version"], factor(endpoint)) == (2, 2)


def test_a_rollback_goes_one_step_for_each_task_however_often_that_is_tried(cluster):
    [endpoint] = serve(cluster, publish_factor(cluster, 2))["endpoints"]
    with pytest.raises(ModelError, match="has served nothing before version 1"):
        roll_back(cluster)
    for number in (3, 4):
        serve(cluster, publish_factor(cluster, number))
    assert [roll_back(cluster, asker=task)["version"] for task in ("a", "a", "b")] == [2, 2, 1]
    assert (serve(cluster, "m")["version"], factor(endpoint)) == (1, 2)
    assert (roll_back(cluster, 3)["version"], factor(endpoint), roll_back(cluster)["version"]) == (3, 4, 1)
    with pytest.raises(ModelError, match="has no version 7"):
        roll_back(cluster, 7)
    ServiceController(cluster, "m").stop()
    with pytest.raises(SpecError, match="serves nothing to go back from"):
        roll_back(cluster, 2)


def test_a_rollback_undoes_only_the_version_that_it_is_about_and_no_retry_brings_that_back(cluster):
    serve(cluster, publish_factor(cluster, 2))
    serve(cluster, second := publish_factor(cluster, 3), asker="task")
    with pytest.raises(ModelSuperseded, match="has left version 1 for 2"):
        rollouts.roll_back(ServiceController(cluster, "m"), None, "late", undo=1)
    coming = serving.begin(cluster, publish_factor(cluster, 4), **{**OWN_COMMAND, "sample": {"seconds": 600}})
    assert roll_back(cluster)["version"] == serve(cluster, "m")["version"] == 2
    with pytest.raises(ModelSuperseded, match="A rollback to version 2"):
        finish(cluster, coming)
    assert roll_back(cluster)["version"] == 1
    with pytest.raises(ModelSuperseded, match="rolled back since an earlier try"):
        begin(cluster, second, asker="task")
    assert serve(cluster, second, asker="another task")["version"] == 2


def test_each_task_that_asked_for_a_broken_version_fails(cluster):
    serve(cluster, publish_factor(cluster, 2))
    broken = publish_factor(cluster, -1)
    for rollout in [begin(cluster, broken), begin(cluster, broken)]:
        with pytest.raises(ServiceFailed, match="cannot predict"):
            finish(cluster, rollout)


def test_a_rollout_that_nobody_watched_is_not_failed_for_a_restart_long_after(cluster):
    rollout, service = begin(cluster, publish_factor(cluster, 2)), ServiceController(cluster, "m")
    assert service.is_submitted(rollout.id)
    eventually(lambda: any(Path(cluster.workspace.services).rglob("server-0.json")) and report(cluster)["answered"])
    service.revisions.update(lambda record: record.replace(deadline=0))
    kill_replica(cluster)
    assert service.reconcile().request == rollout.id


def test_new_replicas_that_do_not_serve_in_time_never_replace_those_that_do(cluster, monkeypatch):
    first = serve(cluster, publish_factor(cluster, 2))
    rollout, service = begin(cluster, publish_factor(cluster, 3), env={"NEW": "1"}), ServiceController(cluster, "m")
    service.is_submitted(rollout.id)
    eventually(lambda: read_service_status(cluster, "m", rollout.replicas).has_passed(rollout))
    service.revisions.update(lambda record: record.replace(deadline=0))
    # As when a pod's sidecar never gets ready.
    monkeypatch.setattr(status.ServiceStatus, "not_serving", lambda *_: ["server-0"])
    with pytest.raises(ServiceFailed, match="Version 1 stays in service"):
        finish(cluster, rollout)
    assert factor(first["endpoints"][0]) == 2


def test_a_submit_that_broke_off_is_repeated_and_its_refusal_fails_a_task_that_does_not_wait(cluster, monkeypatch):
    rollout, submit = begin(cluster, publish_factor(cluster, 2)), cluster.backend.submit
    faults = [SpecError("no Secret may be made"), Unavailable("no reply")]

    def in_part(launch):
        submit(launch)
        raise faults.pop()

    monkeypatch.setattr(cluster.backend, "submit", in_part)
    with pytest.raises(Unavailable):
        ServiceController(cluster, "m").reconcile()
    with pytest.raises(ServiceFailed, match="no Secret may be made"):
        eventually(lambda: ServiceController(cluster, "m").is_submitted(rollout.id))


def test_a_task_that_does_not_wait_fails_only_once_the_replicas_that_it_displaced_are_started_again(
    cluster, monkeypatch
):
    [endpoint] = serve(cluster, model := publish_factor(cluster, 2), port=(port := reserved_port()))["endpoints"]
    rollout, submit = begin(cluster, model, port=port, env={"NEW": "1"}), cluster.backend.submit

    def refusing(launch):
        submit(launch)
        if launch.name == rollout.replicas.launch:
            raise SpecError("the queue is too small")

    monkeypatch.setattr(cluster.backend, "submit", refusing)
    with pytest.raises(ServiceFailed, match="Version 1 is started again"):
        eventually(lambda: ServiceController(cluster, "m").is_submitted(rollout.id))
    eventually(lambda: factor(endpoint) == 2)


def test_a_failure_does_not_quote_a_secret_that_the_server_has_printed(cluster):
    spec = {**serving.SMALL, "command": "echo it is $TOKEN; exit 3", "health_path": "/", "env": {"TOKEN": "a-secret"}}
    spec = ServiceSpec.parse({"model": publish_factor(cluster, 2), **spec})
    with pytest.raises(ServiceFailed, match=r"\| it is \*\*\*"):
        finish(cluster, rollouts.serve(ServiceController(cluster, "m"), spec, "/", secrets=("a-secret",)))


@pytest.mark.parametrize("other", [{"conn_type": "kubernetes"}, {"conn_id": "far"}], ids=str)
def test_another_connection_to_the_workspace_leaves_a_service_and_a_job_alone(cluster, jobs, other):
    near = dataclasses.replace(cluster, conn_id="near")
    far, run = dataclasses.replace(near, **other), Jobs(near, jobs.folder).start(command="sleep 600")
    serve(near, publish_factor(cluster, 2))
    for act in (ServiceController(far, "m").stop, lambda: begin(far, "m"), JobController(far, run.job.name).reconcile):
        with pytest.raises(SpecError, match='runs on the connection "near", of type tfsub_local'):
            act()


def test_retention_spares_what_is_served_what_comes_and_what_a_rollback_needs(cluster):
    versions = Repository(cluster.workspace).versions
    for number in (1, 2, 3):
        serve(cluster, publish_factor(cluster, number))
    publish_factor(cluster, 4)
    coming = publish_factor(cluster, 5)
    begin(cluster, coming)
    Path(cluster.workspace.models, "m", ".removed-by-an-export-that-was-killed", "x").mkdir(parents=True)
    for number in (6, 7):
        publish_factor(cluster, number, keep=1)
    assert {2, 3, 5, 7} >= set(versions("m")) >= {3, 5, 7}
    eventually(lambda: ServiceController(cluster, "m").poll(None, 5))
    publish_factor(cluster, 8, keep=1)
    assert sorted(os.listdir(Path(cluster.workspace.models, "m"))) == [".issued", "3", "5", "8"]
    assert factor(roll_back(cluster)["endpoints"][0]) == 3


def test_a_replica_that_is_killed_after_a_rollout_that_nobody_watched_comes_back_with_the_right_version(cluster):
    [endpoint] = serve(cluster, publish_factor(cluster, 2))["endpoints"]
    for number, served in ((-1, 2), (3, 3)):
        rollout = begin(cluster, publish_factor(cluster, number))
        assert ServiceController(cluster, "m").is_submitted(None)
        eventually(lambda rollout=rollout: rollout.id in (report(cluster)["answered"], report(cluster)["refused"]))
        kill_replica(cluster)
        assert eventually(lambda: isinstance(answer := factor(endpoint), int) and answer) == served
    assert finish(cluster, rollout)["version"] == 3


def test_a_replica_that_dies_of_its_candidate_does_not_try_it_again(cluster):
    slow = {"seconds": 600}
    [endpoint] = serve(cluster, publish_factor(cluster, 2))["endpoints"]
    rollout = serving.begin(cluster, publish_factor(cluster, 3), **{**OWN_COMMAND, "sample": slow})
    ServiceController(cluster, "m").reconcile()
    eventually(lambda: report(cluster)["trying"] == rollout.id)
    kill_replica(cluster)
    eventually(lambda: factor(endpoint) == 2)
    with pytest.raises(ServiceFailed, match="It ended while it tried version 2"):
        finish(cluster, rollout)


def test_replicas_that_no_longer_report_are_replaced(cluster, monkeypatch):
    first = serve(cluster, publish_factor(cluster, 2))
    monkeypatch.setattr(status, "SILENT_SECONDS", 0)
    second = serve(cluster, "m")
    assert (factor(second["endpoints"][0]), len(cluster.backend.list())) == (2, 1)
    assert second["endpoints"] != first["endpoints"]


def test_the_late_kill_of_a_cleared_try_spares_the_next_ones_rollout(cluster):
    model = publish_factor(cluster, 2)
    old, new = begin(cluster, model), begin(cluster, model)
    ServiceController(cluster, "m").abandon(old.id, "cleared")
    assert finish(cluster, new)["version"] == 1
    ServiceController(cluster, "m").stop()
    with pytest.raises(ServiceFailed, match="has been stopped"):
        finish(cluster, new)


def test_the_command_lists_looks_up_rolls_back_and_stops(cluster):
    def tfsub(*words, code=0):
        env = {
            "PATH": os.environ["PATH"],
            "AIRFLOW_HOME": cluster.workspace.uri,
            "AIRFLOW__TFSUB__WORKSPACE": cluster.workspace.uri,
        }
        done = subprocess.run(
            [Path(sys.executable).with_name("tfsub"), *words], env=env, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    assert "There are no models" in tfsub("models")
    for number in (2, 3):
        [endpoint] = serve(cluster, publish_factor(cluster, number, metrics={"accuracy": number / 4}))["endpoints"]
    with pytest.raises(ModelError):
        publish_factor(cluster, 4, metrics={"accuracy": None}, require={"accuracy": "> 0"})
    table = [" ".join(line.split()) for line in tfsub("models").splitlines()]
    assert [line.partition(" 20")[0] for line in table[1:4]] == ["m 2 served by m", "m 1 previous of m", "m - rejected"]
    assert ("accuracy=0.75" in table[1], table[-1]) == (True, "accuracy is not a number and must be > 0.")
    assert tfsub("endpoints", "m") == f"{endpoint}\n"
    assert ("serves version 1" in tfsub("rollback", "m"), factor(endpoint)) == (True, 2)
    assert [row["served_by"] for row in json.loads(tfsub("models", "m", "--json"))] == [[], ["m"], []]
    tfsub("rollback", "m", "--version", "2")
    assert json.loads(tfsub("endpoints", "m", "--json"))["version"] == 2
    for words in (["stop", "../m"], ["stop", "mm"], ["models", "mm"], ["rollback", "m", "--version", "last"]):
        tfsub(*words, code=2)
    tfsub("stop", "m")
    assert "is stopped" in tfsub("endpoints", "m", code=1)
    eventually(lambda: not processes(cluster.workspace.uri), 10)
