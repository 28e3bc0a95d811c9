"""What every backend must do. These tests know a backend only through `Backend` and the workspace."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_tfsub import errors
from airflow_tfsub.agent.plan import Folder, Plan, RolePlan
from airflow_tfsub.agent.store import join
from airflow_tfsub.backends.contract import Launch, RoleLaunch, State
from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.backends.site import BACKENDS
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.release.export import export_model
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.resources import Resources
from tests.contract.conftest import on
from tests.release.support import serve
from tests.support import DIGITS, DIGITS_COMMAND, ailments, eventually, http

pytestmark = pytest.mark.backend


class Launched:
    def __init__(self, site, command, replicas=1, **more):
        self.site, self.name = site, launch_name("contract")
        self.folder = Folder(site.workspace.store, join(site.workspace.uri, self.name))
        plan = Plan(
            self.folder.uri, {"worker": RolePlan(replicas, command, {}, 512)}, site.backend.sees(self.folder.uri)
        )
        self.folder.store.write_json(self.folder.plan, plan.to_json())
        roles = {"worker": RoleLaunch(replicas, Resources(512, 0.02))}
        agent = pack_program(Shelf(site.workspace), "agent")
        self.launch = Launch(self.name, roles, agent, self.folder.plan, labels={"job": "contract"}, **more)

    def submit(self):
        self.site.backend.submit(self.launch)
        return self

    def observe(self):
        return self.site.backend.observe(self.name)

    def end(self):
        eventually(lambda: self.observe().state == State.ENDED, interval=self.site.poll_interval)
        return self.observe()

    def output(self, replica="worker-0"):
        store, log = self.folder.store, self.folder.log(replica)
        lines = store.read(log).decode().splitlines(keepends=True) if store.stat(log) else []
        return "".join(line for line in lines if not line.startswith("tfsub: "))


def test_render_is_json_repeatable_and_starts_nothing(site):
    job = Launched(site, "echo a-secret-argument", 2)
    request = json.dumps(site.backend.render(job.launch))
    assert request == json.dumps(site.backend.render(job.launch))
    assert job.name in request
    assert "a-secret-argument" not in request
    assert job.observe().state == State.MISSING


def test_a_repeated_or_racing_submit_runs_once(site):
    job = Launched(site, "echo ran")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: job.submit(), range(4)))
    job.end()
    assert job.submit().end().replicas["worker-0"].exit_code == 0
    assert job.output() == "ran\n"
    assert "started before" not in site.backend.logs(job.name, "worker-0")


def test_a_replica_that_is_started_again_does_not_run_again(site):
    job = Launched(site, "echo ran").submit()
    job.end()
    again = dataclasses.replace(job.launch, name=launch_name("contract"))
    site.backend.submit(again)
    eventually(lambda: site.backend.observe(again.name).state == State.ENDED, interval=site.poll_interval)
    assert job.output() == "ran\n"


def test_each_replica_has_its_host_and_its_exit(site):
    seen = Launched(site, "exit %task_index%", 2).submit().end()
    assert {name: bool(each.exit_code) for name, each in seen.replicas.items()} == {"worker-0": False, "worker-1": True}
    assert all(each.host for each in seen.replicas.values())
    assert not seen.cancelled


def test_an_agent_that_cannot_start_leaves_its_words(site):
    job = Launched(site, "true")
    job.folder.store.delete(job.folder.plan)
    assert job.submit().end().replicas["worker-0"].exit_code
    assert "Traceback" in site.backend.logs(job.name, "worker-0")


def test_cancel_ends_what_ignores_sigterm_and_spares_its_neighbour(site):
    job, neighbour = (Launched(site, "trap '' TERM; echo up; sleep 600").submit() for _ in range(2))
    eventually(lambda: job.output() and neighbour.output(), interval=site.poll_interval)
    site.backend.cancel(job.name)
    site.backend.cancel(job.name)
    eventually(lambda: job.observe().gone)
    assert job.observe().cancelled or job.observe().state == State.MISSING
    assert neighbour.observe().state == State.RUNNING


def test_launches_are_listed_until_they_are_removed(site):
    job = Launched(site, "true").submit()
    job.end()
    assert site.backend.launches()[job.name] == {"job": "contract"}
    for _ in range(2):
        site.backend.remove(job.name)
        site.backend.cancel(job.name)
    assert job.name not in site.backend.launches()
    assert job.observe().state == State.MISSING


def test_the_probe_describes_the_python_that_replicas_get(site):
    base = Probe(site, RoleLaunch(1, Resources(512)), None, 200, 200).base_environment(
        pack_program(Shelf(site.workspace), "agent")
    )
    program = "import sys, numpy; print('%d.%d' % sys.version_info[:2], numpy.__version__)"
    job = Launched(site, ["python", "-c", program]).submit()
    job.end()
    assert job.output().split() == [base.python_version, base.packages["numpy"]]


def test_a_crashed_replica_fails_the_job_and_frees_the_cluster(jobs):
    run = jobs.start('if ME == "ps-0": sys.exit(3)\ntime.sleep(600)', workers=1, ps=1, staging="direct")
    with pytest.raises(errors.ReplicaFailed, match=r"^ps-0 .* code 3"):
        run.wait()
    assert not jobs.site.backend.launches()


@pytest.mark.parametrize("site", on(*BACKENDS) + on("indexed-jobs", marks=[pytest.mark.slow]), indirect=True)
def test_from_data_to_a_prediction_through_a_crash(jobs, site):
    data = jobs.run(code=DIGITS, command="python prepare.py --out %output_path%").result
    crash_once = '[ "$TFSUB_ATTEMPT%task_index%" != 11 ]'
    train = jobs.run(
        code=DIGITS,
        command=f"{DIGITS_COMMAND} --epochs $((6 * TFSUB_ATTEMPT)) && {crash_once}",
        input_path=data,
        workers=4 if os.environ.get("FULL") else 2,
        max_restarts=1,
    )
    assert "Resuming after epoch" in train.log
    given = {"model": train.result, "name": "digits", "require": {"accuracy": ">= 0.95"}}
    model = export_model(site, given, "/", {})
    endpoint = serve(site, model, name="digits")["endpoints"][0]
    status, answer = http(f"{endpoint}/v1/models/digits:predict", {"instances": [[0.5] * 64]})
    assert (status, sum(answer["predictions"][0])) == (200, pytest.approx(1))
    Service(site, "digits").stop()
    assert not site.backend.launches()


def test_the_doctor_finds_nothing_wrong_and_leaves_nothing(site):
    assert (ailments(site), site.backend.launches()) == ({}, {})
    assert not [entry for entry in site.workspace.store.entries(site.workspace.uri) if entry.name.startswith(".")]
