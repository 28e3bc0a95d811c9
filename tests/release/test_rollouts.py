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
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.serving import rollouts, status
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.service import ServiceSpec
from airflow_tfsub.training.supervisor import Job
from tests.release import support
from tests.release.support import OWN_COMMAND, factor, finish, publish_factor, roll_back
from tests.support import Jobs, eventually, processes, reserved_port


def begin(site, model, **more):
    return support.begin(site, model, **OWN_COMMAND, **more)


def serve(site, model, **more):
    return support.serve(site, model, **OWN_COMMAND, **more)


def day(number):
    return datetime(2026, 1, number, tzinfo=UTC)


def report(site):
    return json.loads(max(Path(site.workspace.services).rglob("server-0.json"), key=os.path.getmtime).read_text())


def kill_replica(site):
    [agent] = [each for each in processes(site.workspace.uri) if each.cmdline()[-2:] == ["server", "0"]]
    old = [agent, *agent.children(recursive=True)]
    agent.send_signal(signal.SIGKILL)
    eventually(lambda: not any(each.is_running() for each in old))


def test_an_older_run_that_finishes_late_does_not_replace_a_newer_model(site):
    newer, older = publish_factor(site, 3, run_at=day(2)), publish_factor(site, 2, run_at=day(1))
    overtaken, rollout = begin(site, older), begin(site, newer)
    with pytest.raises(ModelSuperseded, match="keeps version 1, which comes from a later run than version 2"):
        begin(site, older)
    with pytest.raises(ModelSuperseded, match="rollout of version 1 of service m has taken the place"):
        finish(site, overtaken)
    [endpoint] = finish(site, rollout)["endpoints"]
    with pytest.raises(ModelSuperseded):
        begin(site, older)
    assert (serve(site, "m")["version"], factor(endpoint)) == (1, 3)
    assert (serve(site, {"name": "m", "version": 2})["version"], factor(endpoint)) == (2, 2)


def test_a_rollback_goes_one_step_for_each_task_however_often_that_is_tried(site):
    [endpoint] = serve(site, publish_factor(site, 2))["endpoints"]
    with pytest.raises(ModelError, match="has served nothing before version 1"):
        roll_back(site)
    for number in (3, 4):
        serve(site, publish_factor(site, number))
    assert [roll_back(site, asker=task)["version"] for task in ("a", "a", "b")] == [2, 2, 1]
    assert (serve(site, "m")["version"], factor(endpoint)) == (1, 2)
    assert (roll_back(site, 3)["version"], factor(endpoint), roll_back(site)["version"]) == (3, 4, 1)
    with pytest.raises(ModelError, match="has no version 7"):
        roll_back(site, 7)
    Service(site, "m").stop()
    with pytest.raises(SpecError, match="serves nothing to go back from"):
        roll_back(site, 2)


def test_a_rollback_undoes_only_the_version_that_it_is_about_and_no_retry_brings_that_back(site):
    serve(site, publish_factor(site, 2))
    serve(site, second := publish_factor(site, 3), asker="task")
    with pytest.raises(ModelSuperseded, match="has left version 1 for 2"):
        rollouts.roll_back(Service(site, "m"), None, "late", undo=1)
    coming = support.begin(site, publish_factor(site, 4), **{**OWN_COMMAND, "sample": {"seconds": 600}})
    assert roll_back(site)["version"] == serve(site, "m")["version"] == 2
    with pytest.raises(ModelSuperseded, match="A rollback to version 2"):
        finish(site, coming)
    assert roll_back(site)["version"] == 1
    with pytest.raises(ModelSuperseded, match="rolled back since an earlier try"):
        begin(site, second, asker="task")
    assert serve(site, second, asker="another task")["version"] == 2


def test_each_task_that_asked_for_a_broken_version_fails(site):
    serve(site, publish_factor(site, 2))
    broken = publish_factor(site, -1)
    for rollout in [begin(site, broken), begin(site, broken)]:
        with pytest.raises(ServiceFailed, match="cannot predict"):
            finish(site, rollout)


def test_a_rollout_that_nobody_watched_is_not_failed_for_a_restart_long_after(site):
    rollout, service = begin(site, publish_factor(site, 2)), Service(site, "m")
    assert service.is_submitted(rollout.id)
    eventually(lambda: any(Path(site.workspace.services).rglob("server-0.json")) and report(site)["answered"])
    service.revisions.update(lambda record: record.but(deadline=0))
    kill_replica(site)
    assert service.advance().request == rollout.id


def test_new_replicas_that_do_not_serve_in_time_never_replace_those_that_do(site, monkeypatch):
    first = serve(site, publish_factor(site, 2))
    rollout, service = begin(site, publish_factor(site, 3), env={"NEW": "1"}), Service(site, "m")
    service.is_submitted(rollout.id)
    eventually(lambda: status.Status.look(site, "m", rollout.replicas).has_passed(rollout))
    service.revisions.update(lambda record: record.but(deadline=0))
    # As when a pod's sidecar never gets ready.
    monkeypatch.setattr(status.Status, "not_serving", lambda *_: ["server-0"])
    with pytest.raises(ServiceFailed, match="Version 1 stays in service"):
        finish(site, rollout)
    assert factor(first["endpoints"][0]) == 2


def test_a_submit_that_broke_off_is_repeated_and_its_refusal_fails_a_task_that_does_not_wait(site, monkeypatch):
    rollout, submit = begin(site, publish_factor(site, 2)), site.backend.submit
    faults = [SpecError("no Secret may be made"), Unavailable("no reply")]

    def in_part(launch):
        submit(launch)
        raise faults.pop()

    monkeypatch.setattr(site.backend, "submit", in_part)
    with pytest.raises(Unavailable):
        Service(site, "m").advance()
    with pytest.raises(ServiceFailed, match="no Secret may be made"):
        eventually(lambda: Service(site, "m").is_submitted(rollout.id))


def test_a_task_that_does_not_wait_fails_only_once_the_replicas_that_it_displaced_are_started_again(site, monkeypatch):
    [endpoint] = serve(site, model := publish_factor(site, 2), port=(port := reserved_port()))["endpoints"]
    rollout, submit = begin(site, model, port=port, env={"NEW": "1"}), site.backend.submit

    def refusing(launch):
        submit(launch)
        if launch.name == rollout.replicas.launch:
            raise SpecError("the queue is too small")

    monkeypatch.setattr(site.backend, "submit", refusing)
    with pytest.raises(ServiceFailed, match="Version 1 is started again"):
        eventually(lambda: Service(site, "m").is_submitted(rollout.id))
    eventually(lambda: factor(endpoint) == 2)


def test_a_failure_does_not_quote_a_secret_that_the_server_has_printed(site):
    spec = {**support.SMALL, "command": "echo it is $TOKEN; exit 3", "health_path": "/", "env": {"TOKEN": "a-secret"}}
    spec = ServiceSpec.parse({"model": publish_factor(site, 2), **spec})
    with pytest.raises(ServiceFailed, match=r"\| it is \*\*\*"):
        finish(site, rollouts.serve(Service(site, "m"), spec, "/", secrets=("a-secret",)))


@pytest.mark.parametrize("other", [{"conn_type": "kubernetes"}, {"conn_id": "far"}], ids=str)
def test_another_connection_to_the_workspace_leaves_a_service_and_a_job_alone(site, jobs, other):
    near = dataclasses.replace(site, conn_id="near")
    far, run = dataclasses.replace(near, **other), Jobs(near, jobs.folder).start(command="sleep 600")
    serve(near, publish_factor(site, 2))
    for act in (Service(far, "m").stop, lambda: begin(far, "m"), Job(far, run.job.name).advance):
        with pytest.raises(SpecError, match='runs on the connection "near", of type tfsub_local'):
            act()


def test_retention_spares_what_is_served_what_comes_and_what_a_rollback_needs(site):
    versions = Repository(site.workspace).versions
    for number in (1, 2, 3):
        serve(site, publish_factor(site, number))
    publish_factor(site, 4)
    coming = publish_factor(site, 5)
    begin(site, coming)
    Path(site.workspace.models, "m", ".removed-by-an-export-that-was-killed", "x").mkdir(parents=True)
    for number in (6, 7):
        publish_factor(site, number, keep=1)
    assert {2, 3, 5, 7} >= set(versions("m")) >= {3, 5, 7}
    eventually(lambda: Service(site, "m").poll(None, 5))
    publish_factor(site, 8, keep=1)
    assert sorted(os.listdir(Path(site.workspace.models, "m"))) == [".issued", "3", "5", "8"]
    assert factor(roll_back(site)["endpoints"][0]) == 3


def test_a_replica_that_is_killed_after_a_rollout_that_nobody_watched_comes_back_with_the_right_version(site):
    [endpoint] = serve(site, publish_factor(site, 2))["endpoints"]
    for number, served in ((-1, 2), (3, 3)):
        rollout = begin(site, publish_factor(site, number))
        assert Service(site, "m").is_submitted(None)
        eventually(lambda rollout=rollout: rollout.id in (report(site)["answered"], report(site)["refused"]))
        kill_replica(site)
        assert eventually(lambda: isinstance(answer := factor(endpoint), int) and answer) == served
    assert finish(site, rollout)["version"] == 3


def test_a_replica_that_dies_of_its_candidate_does_not_try_it_again(site):
    slow = {"seconds": 600}
    [endpoint] = serve(site, publish_factor(site, 2))["endpoints"]
    rollout = support.begin(site, publish_factor(site, 3), **{**OWN_COMMAND, "sample": slow})
    Service(site, "m").advance()
    eventually(lambda: report(site)["trying"] == rollout.id)
    kill_replica(site)
    eventually(lambda: factor(endpoint) == 2)
    with pytest.raises(ServiceFailed, match="It ended while it tried version 2"):
        finish(site, rollout)


def test_replicas_that_no_longer_report_are_replaced(site, monkeypatch):
    first = serve(site, publish_factor(site, 2))
    monkeypatch.setattr(status, "MUTE_SECONDS", 0)
    second = serve(site, "m")
    assert (factor(second["endpoints"][0]), len(site.backend.launches())) == (2, 1)
    assert second["endpoints"] != first["endpoints"]


def test_the_late_kill_of_a_cleared_try_spares_the_next_ones_rollout(site):
    model = publish_factor(site, 2)
    old, new = begin(site, model), begin(site, model)
    Service(site, "m").abandon(old.id, "cleared")
    assert finish(site, new)["version"] == 1
    Service(site, "m").stop()
    with pytest.raises(ServiceFailed, match="has been stopped"):
        finish(site, new)


def test_the_command_lists_looks_up_rolls_back_and_stops(site):
    def tfsub(*words, code=0):
        env = {
            "PATH": os.environ["PATH"],
            "AIRFLOW_HOME": site.workspace.uri,
            "AIRFLOW__TFSUB__WORKSPACE": site.workspace.uri,
        }
        done = subprocess.run(
            [Path(sys.executable).with_name("tfsub"), *words], env=env, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    assert "There are no models" in tfsub("models")
    for number in (2, 3):
        [endpoint] = serve(site, publish_factor(site, number, metrics={"accuracy": number / 4}))["endpoints"]
    with pytest.raises(ModelError):
        publish_factor(site, 4, metrics={"accuracy": None}, require={"accuracy": "> 0"})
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
    eventually(lambda: not processes(site.workspace.uri), 10)
