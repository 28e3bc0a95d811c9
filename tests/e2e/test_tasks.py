"""The tasks under a real scheduler and triggerer, which `airflow dags test` is not."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.spec.settings import Settings
from tests.harness.airflow import Airflow
from tests.harness.release_dags import check_release
from tests.harness.support import eventually, http, processes, take_down

pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(600)]
SLOW_MODES = [pytest.param(mode, marks=pytest.mark.slow) for mode in ("blocking", "rescheduled")]
ALL = pytest.mark.parametrize("mode", ["deferred", *SLOW_MODES])
WAITING = {"blocking": "running", "deferred": "deferred", "rescheduled": "up_for_reschedule"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    airflow = Airflow(tmp_path_factory.mktemp("airflow"))
    try:
        airflow.start()
        yield airflow
    finally:
        airflow.stop()


@pytest.fixture
def airflow(servers):
    yield servers
    for workspace in servers.workspaces:
        take_down(open_cluster(LOCAL, {}, Settings(workspace=str(workspace))))


def starts(folder):
    return len((folder / "starts").read_text().split())


def nothing_runs(airflow):
    return eventually(lambda: not processes(airflow.workspaces[0]), 30)


def test_airflow_knows_the_provider_its_connection_form_and_its_settings(airflow):
    assert "airflow-tfsub" in [each["package_name"] for each in airflow.call("providers")["providers"]]
    form = next(hook for hook in airflow.call("/ui/connections/hook_meta") if hook["connection_type"] == LOCAL)
    assert set(form["extra_fields"]) == {"workspace", "python", "enforce_memory", "mlflow_conn_id"}
    argv = [sys.executable, "-m", "airflow", "config", "get-value", "tfsub", "startup_timeout"]
    assert subprocess.check_output(argv, env=airflow.env, text=True).split()[-1] == "1800"


@pytest.mark.slow
def test_a_killed_worker_is_resumed_by_an_airflow_retry_and_the_model_is_served(airflow, tmp_path):
    run = airflow.trigger("retrain_deferred", tmp_path).until_logged("train", "[worker-1] Epoch 7/")
    job = re.search(r"Job (\S+),", run.log("train"))[1]
    report = airflow.workspaces[0] / "jobs" / job / "attempts/1/replicas/worker-1.json"
    os.kill(json.loads(report.read_text())["pid"], signal.SIGKILL)
    assert run.end() == {**dict.fromkeys(["prepare", "export", "serve"], ("success", 1)), "train": ("success", 2)}
    assert re.search(r"ReplicaFailed: worker-1 on \S+ was killed by SIGKILL", run.log("train"))
    assert [run.log("train").count(f"[worker-{index}] Epoch 2/") for index in (0, 1)] == [1, 1]
    # The task's process is long gone.
    endpoint = run.result("serve")["endpoints"][0]
    assert http(f"{endpoint}/v1/models/digits:predict", {"instances": [[0] * 64]})[0] == 200


def test_a_release_converts_gates_serves_rolls_back_and_stops(airflow, made):
    check_release(airflow, open_cluster(LOCAL, {}, Settings(workspace=str(airflow.workspaces[0]))), made)


@pytest.mark.slow
def test_a_deferred_evaluation_reads_its_model_through_another_connection(airflow, tmp_path, scoring_models):
    shutil.copytree(scoring_models / "sigmoid", tmp_path / "model")
    (tmp_path / "rows.csv").write_text("a,b,clicked\n1,0,1\n-1,0,0\n0,-1,1\n0,1,1\n")
    run = airflow.trigger("judged", tmp_path)
    assert set(run.end().values()) == {("success", 1)}
    assert ("DEFERRED" in run.log("evaluate"), run.result("export")["metrics"]) == (True, {"accuracy": 0.75})


@pytest.mark.slow
def test_a_deferred_canary_that_is_withdrawn_is_not_retried_and_a_good_one_is_promoted(airflow, made):
    run = airflow.trigger("canary", made).until("serve", "success")
    url, answers = run.result("serve")["endpoints"][0] + "/v1/models/tried:predict", set()
    while run.task("try_triple")["state"] not in ("success", "failed", "upstream_failed"):
        answers |= {str(http(url, {"instances": [[100, 1]]})) for _ in range(10)}
    states = run.end()
    assert (states["try_picky"], states["try_triple"]) == (("failed", 1), ("success", 1))
    assert re.search(r"CanaryFailed: .*\n.*x is too large.*\n  candidate: \d+ requests", run.log("try_picky"))
    assert run.result("try_triple")["canary"]["candidate"]["errors"] == 0
    assert answers == {str((200, {"predictions": [[100.0 * each, float(each)]]})) for each in (2, 3)}


@ALL
def test_sensors_see_detached_work_through(airflow, tmp_path, made, mode):
    shutil.copytree(made / "double", tmp_path / "in" / "model")
    run = airflow.trigger(f"detached_{mode}", tmp_path).until("source", WAITING[mode])
    (tmp_path / "in" / "_SUCCESS").touch()
    run.until_logged("train", "[worker-0] before").until("train", WAITING[mode])
    assert run.task("start")["state"] == "success"
    (tmp_path / "go").touch()
    assert set(run.end().values()) == {("success", 1)}
    assert [run.log("train").count(f"[worker-0] {word}") for word in ("before", "after")] == [1, 1]
    service = run.result("serve")
    assert (service["version"], starts(tmp_path)) == (1, 1)
    assert http(f"{service['endpoints'][0]}/v1/models/{mode}:predict", {"inputs": [[1, 2]]})[1] == {"outputs": [[2, 4]]}


@ALL
def test_a_sensor_that_times_out_cancels_its_job(airflow, tmp_path, mode):
    run = airflow.trigger(f"impatient_{mode}", tmp_path)
    assert run.end() == {"start": ("success", 1), "train": ("failed", 1), "soft": ("skipped", 1)}
    assert "AirflowSensorTimeout" in run.log("train")
    nothing_runs(airflow)


@pytest.mark.parametrize("mode", ["blocking", "deferred"])
def test_failures_name_their_cause_and_only_transient_ones_are_retried(airflow, tmp_path, made, mode):
    shutil.copytree(made / "double", tmp_path / "model")
    run = airflow.trigger(f"failing_{mode}", tmp_path)
    once = dict.fromkeys(["hopeless", "slow", "rendered", "unconnected", "serve"], ("failed", 1))
    assert run.end() == {"crash": ("failed", 2), "export": ("success", 1), **once}
    assert re.search(r"ServiceFailed: .*Nothing is served.\nserver-0: .*the server exited", run.log("serve"))
    assert re.search(r"ReplicaFailed: worker-0 .* code 3.\nIts last lines:\n  \| last words", run.log("crash"))
    assert "ScriptCannotRun: worker-0" in run.log("hopeless")
    assert "AirflowTaskTimeout" in run.log("slow")
    assert 'SpecError: workers: needs a number, not "two"' in run.log("rendered")
    assert 'Airflow has no connection "absent"' in run.log("unconnected")
    nothing_runs(airflow)


def test_a_sweep_removes_the_job_of_a_run_that_is_over_and_spares_one_that_is_awaited(airflow, tmp_path):
    awaited, forgotten = airflow.trigger("held_deferred", tmp_path), airflow.trigger("forgotten", tmp_path)
    assert forgotten.end() == {"start": ("success", 1)}
    job = forgotten.result("start")["job"]
    awaited.until_logged("train", "] before")
    blind = airflow.tfsub("sweep", "--delete", AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=f"sqlite:///{tmp_path}/other.db")
    assert (blind.returncode, "Nothing was removed" in blind.stderr) == (1, True)
    assert re.findall(r"^job (\S+): (.*)", airflow.tfsub("sweep").stdout, re.MULTILINE) == [
        (job, f"forgotten.start of {forgotten.id} is success, and its DAG run is success")
    ]
    run = airflow.trigger("sweeping", tmp_path)
    assert run.end() == {"sweep": ("success", 1)}
    assert [each["name"] for each in run.result("sweep")["found"] if each["kind"] == "job"] == [job]
    (tmp_path / "go").touch()
    assert (awaited.end(), starts(tmp_path)) == ({"train": ("success", 1)}, 1)
    nothing_runs(airflow)


def test_a_sensors_retry_still_has_the_jobs_env_and_its_last_try_deletes_it(airflow, tmp_path):
    run = airflow.trigger("resumed_by_its_sensor", tmp_path)
    assert run.end() == {"start": ("success", 1), "train": ("failed", 2)}
    assert run.log("train").count("[worker-0] 13 letters") == 2
    files = [file for file in airflow.workspaces[0].rglob("*") if file.is_file()]
    assert [file for file in files if b"planted-value" in file.read_bytes()] == []


def test_templates_xcom_arguments_mapping_and_a_stored_connection(airflow, tmp_path):
    run = airflow.trigger("sweep", tmp_path)
    assert set(run.end().values()) == {("success", 1)}
    assert run.result("collect") == [0.1, 0.2]
    assert run.result("from_file")["metrics"] == {"rate": 0.5}
    assert "queue has no effect" in run.log("train")
    assert run.task("train/0")["queue"] == "default"
    jobs = {job for task in ("train", "sized", "from_file") for job in re.findall(r"Job (\S+), attempt", run.log(task))}
    plans = (json.loads((airflow.workspaces[1] / "jobs" / job / "attempts/1/plan.json").read_text()) for job in jobs)
    assert sorted(plan["roles"]["worker"]["memory_mb"] for plan in plans) == [1024, 1024, 1024, 2048, 3072]

    listed = json.loads(airflow.tfsub("jobs", "--conn", "elsewhere", "--json").stdout)["jobs"]
    assert {job["task"] for job in listed} >= {"sweep.train[0]", "sweep.train[1]"}
