"""What every backend must do. These tests know a backend only through `Backend` and the workspace."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_tfsub import errors
from airflow_tfsub.backends.cluster import BACKENDS
from airflow_tfsub.backends.launch import Launch, RoleLaunch
from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.backends.status import State
from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.jobs.cleanup import wait_for_deletions
from airflow_tfsub.release.export import export_model
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.plan import Plan, RolePlan
from airflow_tfsub.remote.protocol.programs import AGENT
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.spec.resources import Resources
from tests.clusters.contract.conftest import on
from tests.harness.serving import serve
from tests.harness.support import DIGITS, DIGITS_COMMAND, ailments, bearer, eventually, http


class Launched:
    def __init__(self, cluster, command, replicas=1, **more):
        self.cluster, self.name = cluster, launch_name("contract")
        self.folder = LaunchDir(cluster.workspace.store, join(cluster.workspace.uri, self.name))
        plan = Plan(
            self.folder.uri,
            {"worker": RolePlan(replicas, command, {}, 512)},
            cluster.backend.nodes.is_mounted(self.folder.uri),
        )
        self.folder.store.write_json(self.folder.plan, plan.to_json())
        roles = {"worker": RoleLaunch(replicas, Resources(512, 0.02))}
        agent = pack_program(BundleStore(cluster.workspace), AGENT)
        self.launch = Launch(self.name, roles, agent, self.folder.plan, labels={"job": "contract"}, **more)

    def submit(self):
        self.cluster.backend.submit(self.launch)
        return self

    def describe(self):
        return self.cluster.backend.describe(self.name)

    def end(self):
        eventually(lambda: self.describe().state == State.ENDED, interval=self.cluster.poll_interval)
        return self.describe()

    def output(self, replica="worker-0"):
        store, log = self.folder.store, self.folder.log(replica)
        lines = store.read(log).decode().splitlines(keepends=True) if store.stat(log) else []
        return "".join(line for line in lines if not line.startswith("tfsub: "))


def test_render_is_json_repeatable_and_starts_nothing(cluster):
    job = Launched(cluster, "echo a-secret-argument", 2)
    request = json.dumps(cluster.backend.render(job.launch))
    assert request == json.dumps(cluster.backend.render(job.launch))
    assert job.name in request
    assert "a-secret-argument" not in request
    assert job.describe().state == State.MISSING


def test_a_repeated_or_racing_submit_runs_once(cluster):
    job = Launched(cluster, "echo ran")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: job.submit(), range(4)))
    job.end()
    assert job.submit().end().replicas["worker-0"].exit_code == 0
    assert job.output() == "ran\n"
    assert "started before" not in cluster.backend.logs(job.name, "worker-0")


def test_a_replica_that_is_started_again_does_not_run_again(cluster):
    job = Launched(cluster, "echo ran").submit()
    job.end()
    again = dataclasses.replace(job.launch, name=launch_name("contract"))
    cluster.backend.submit(again)
    eventually(lambda: cluster.backend.describe(again.name).state == State.ENDED, interval=cluster.poll_interval)
    assert job.output() == "ran\n"


def test_each_replica_has_its_host_and_its_exit(cluster):
    seen = Launched(cluster, "exit %task_index%", 2).submit().end()
    assert {name: bool(each.exit_code) for name, each in seen.replicas.items()} == {"worker-0": False, "worker-1": True}
    assert all(each.host for each in seen.replicas.values())
    assert not seen.cancelled


def test_an_agent_that_cannot_start_leaves_its_words(cluster):
    job = Launched(cluster, "true")
    job.folder.store.delete(job.folder.plan)
    assert job.submit().end().replicas["worker-0"].exit_code
    assert "Traceback" in cluster.backend.logs(job.name, "worker-0")


def test_cancel_ends_what_ignores_sigterm_and_spares_its_neighbour(cluster):
    job, neighbour = (Launched(cluster, "trap '' TERM; echo up; sleep 600").submit() for _ in range(2))
    eventually(lambda: job.output() and neighbour.output(), interval=cluster.poll_interval)
    cluster.backend.cancel(job.name)
    cluster.backend.cancel(job.name)
    eventually(lambda: job.describe().gone)
    assert job.describe().cancelled or job.describe().state == State.MISSING
    assert neighbour.describe().state == State.RUNNING


def test_launches_are_listed_until_they_are_removed(cluster):
    job = Launched(cluster, "true").submit()
    job.end()
    assert cluster.backend.list()[job.name] == {"job": "contract"}
    for _ in range(2):
        cluster.backend.delete(job.name)
        cluster.backend.cancel(job.name)
    assert job.name not in cluster.backend.list()
    assert job.describe().state == State.MISSING


def test_the_probe_describes_the_python_that_replicas_get(cluster):
    base = Probe(cluster, RoleLaunch(1, Resources(512)), None, 200, 200).base_environment(
        pack_program(BundleStore(cluster.workspace), AGENT)
    )
    program = "import sys, numpy; print('%d.%d' % sys.version_info[:2], numpy.__version__)"
    job = Launched(cluster, ["python", "-c", program]).submit()
    job.end()
    assert job.output().split() == [base.python_version, base.packages["numpy"]]


def test_a_crashed_replica_fails_the_job_and_frees_the_cluster(jobs):
    run = jobs.start('if ME == "ps-0": sys.exit(3)\ntime.sleep(600)', workers=1, ps=1, staging="direct")
    with pytest.raises(errors.ReplicaFailed, match=r"^ps-0 .* code 3"):
        run.wait()
    assert not jobs.cluster.backend.list()


@pytest.mark.parametrize("cluster", on(*BACKENDS) + on("indexed-jobs", marks=[pytest.mark.slow]), indirect=True)
@pytest.mark.timeout(600)
def test_from_data_to_a_prediction_through_a_crash(jobs, cluster):
    data = jobs.run(code=DIGITS, command="python prepare.py --out %output_path%").result
    crash_once = '[ "$TFSUB_ATTEMPT%task_index%" != 11 ]'
    train = jobs.run(
        code=DIGITS,
        command=f"{DIGITS_COMMAND} --epochs $((6 * TFSUB_ATTEMPT)) && {crash_once}",
        input_path=data,
        workers=4 if os.environ.get("FULL") else 2,
        distribute=True,
        max_restarts=1,
    )
    # BackupAndRestore has resumed it, on every worker.
    for replica in ("worker-0", "worker-1"):
        epochs = [line for line in train.said(replica) if line.startswith("Epoch")]
        assert (epochs[-1], "Epoch 1/12" in epochs) == ("Epoch 12/12", False)
    given = {"model": train.result, "name": "digits", "require": {"accuracy": ">= 0.95"}}
    model = export_model(cluster, given, "/", {})
    endpoint = serve(cluster, model, name="digits")["endpoints"][0]
    status, answer = http(f"{endpoint}/v1/models/digits:predict", {"instances": [[0.5] * 64]}, bearer())
    assert (status, sum(answer["predictions"][0])) == (200, pytest.approx(1))
    ServiceController(cluster, "digits").stop()
    wait_for_deletions()
    assert not cluster.backend.list()


def test_the_doctor_finds_nothing_wrong_and_leaves_nothing(cluster):
    assert (ailments(cluster), cluster.backend.list()) == ({}, {})
    assert not [entry for entry in cluster.workspace.store.entries(cluster.workspace.uri) if entry.name.startswith(".")]
