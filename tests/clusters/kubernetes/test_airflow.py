"""A real Airflow whose default connection is the cluster, and the command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from airflow_tfsub.backends.kubernetes.api import TFJOB
from airflow_tfsub.release.export import export_model
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.fs.trees import copy_tree
from tests.clusters.kubernetes.support import tfjob
from tests.harness.airflow import Airflow
from tests.harness.browser import browsing
from tests.harness.kube import documented_rules
from tests.harness.kubernetes import stores
from tests.harness.release_dags import check_release
from tests.harness.support import ROOT, bearer, http, token_of

pytestmark = pytest.mark.kubernetes

SENSORS = """
from airflow.sdk import DAG
from airflow_tfsub import TFTrainSensor

with DAG("others", default_args={"poke_interval": 1}):
    TFTrainSensor(task_id="good", tfjob="good", deferrable=True)
    TFTrainSensor(task_id="bad", tfjob="bad")
"""
MANIFEST = """
from airflow.sdk import DAG
from airflow_tfsub import TFTrainOperator

with DAG("manifest"):
    TFTrainOperator(task_id="train", job_file="job.json")
"""


@pytest.mark.alone
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_example_dag_and_sensors_on_other_peoples_tfjobs(kube, tmp_path):
    kube.grant(documented_rules("Services"))
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "others.py").write_text(SENSORS)
    for name in ("retrain_digits.py", "digits", ".airflowignore"):
        (tmp_path / "dags" / name).symlink_to(ROOT / "dags" / name)
    airflow = Airflow(tmp_path)
    airflow.env |= {
        "AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags"),
        "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE": "true",
    }
    airflow.env |= {"AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false", **kube.connections()}
    kube.callback(airflow.stop)
    airflow.start()
    run = airflow.trigger("retrain_digits", tmp_path)
    for name, line in {"good": "sleep 20; echo done", "bad": "exit 3"}.items():
        kube.admin.call("POST", TFJOB.path(kube.namespace), tfjob(kube, {"Worker": (1, line)}, name))
    others = airflow.trigger("others", tmp_path)
    assert run.end(480) == dict.fromkeys(["prepare", "train", "evaluate", "export", "serve"], ("success", 1))
    assert "[worker-1] Epoch 12/12" in run.log("train")
    assert run.result("evaluate")["metrics"]["accuracy"] == pytest.approx(run.result("train")["metrics"]["accuracy"])
    assert run.result("export")["uri"] == f"{kube.cluster.workspace.uri}/models/digits/1"
    [endpoint] = run.result("serve")["endpoints"]
    url, rows, token = (
        f"{endpoint}/v1/models/digits:predict",
        {"instances": [[0.5] * 64]},
        token_of(kube.cluster, "digits"),
    )
    assert (http(url, rows)[0], http(url, rows, bearer(token))[0]) == (401, 200)
    assert token not in run.log("serve") + json.dumps(run.result("serve"))
    assert others.end() == {"good": ("success", 1), "bad": ("failed", 1)}
    assert others.log("good").count("[worker-0] done") == 1
    assert "ReplicaFailed: worker-0 on node exited with code 3" in others.log("bad")
    assert sorted(each["metadata"]["name"] for each in kube.all(TFJOB.api_version, "TFJob")) == ["bad", "good"]


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_release_converts_gates_serves_rolls_back_and_stops(kube, tmp_path, made):
    kube.grant(documented_rules("Services"))
    airflow = Airflow(tmp_path)
    airflow.env |= kube.connections()
    kube.callback(airflow.stop)
    airflow.start()
    check_release(airflow, kube.cluster, made)


@pytest.mark.parametrize("kind", ["tfsub_yarn", "webhdfs"])
def test_a_model_on_another_connections_hdfs_is_exported_to_s3(kube, testbed, made, monkeypatch, kind):
    from airflow_tfsub.integrations.connections import stores_for

    url, user = stores.WEBHDFS["host"], stores.WEBHDFS["login"]
    given = {"host": "resourcemanager", "extra": {"webhdfs": url}} if kind == "tfsub_yarn" else {"host": url}
    monkeypatch.setenv("AIRFLOW_CONN_HADOOP", json.dumps({"conn_type": kind, "login": user, **given}))
    theirs, uri = stores_for("hadoop"), f"hdfs:///tmp/{kube.namespace}/model"
    copy_tree(FileStore(), str(made / "double"), theirs.hdfs, uri)
    result = export_model(kube.cluster, {"model": uri, "name": "m"}, "/", {}, stores=theirs)
    assert kube.store.read(f"{result['uri']}/saved_model.pb") == (made / "double" / "saved_model.pb").read_bytes()


def test_the_command_runs_a_manifest_without_a_workspace_and_lists_it(kube, tmp_path):
    kube.grant(documented_rules("No workspace"))
    del kube.extras["workspace"]
    (tmp_path / "job.json").write_text(json.dumps(tfjob(kube, {"Worker": (1, "echo ran")})))
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path), **kube.connections()}

    def tfsub(*arguments):
        return subprocess.check_output([Path(sys.executable).with_name("tfsub"), *arguments], env=env, text=True)

    assert "[worker-0] ran" in tfsub("run", tmp_path / "job.json")
    assert [job["status"] for job in json.loads(tfsub("jobs", "--json"))["jobs"]] == ["succeeded"]


@pytest.mark.alone
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_pages_name_the_rights_that_a_connection_lacks_and_invent_no_resources_for_a_manifest(kube, tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "manifest.py").write_text(MANIFEST)
    (tmp_path / "dags" / "job.json").write_text(json.dumps(tfjob(kube, {"Worker": (1, "true")})))
    airflow, saved = Airflow(tmp_path), json.loads(kube.connections()["AIRFLOW_CONN_TFSUB_DEFAULT"])
    airflow.env |= {"AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags"), "AIRFLOW__CORE__TEST_CONNECTION": "Enabled"}
    airflow.env |= kube.connections()
    kube.callback(airflow.stop)
    airflow.start()
    extra = json.dumps({**saved["extra"], "namespace": "default"})
    airflow.call("connections", {"connection_id": "no_rights", "conn_type": "kubernetes", "extra": extra})
    with browsing(airflow) as browser:
        browser.check_connection("no_rights")
        expect(browser.row("takes the credentials").locator(".badge")).to_have_text("ok")
        expect(browser.row("may not create secrets").locator(".badge")).to_have_text("failed")
        browser.check_connection("tfsub_default")
        expect(browser.frame.locator("#verdict")).to_have_text("Jobs can run on it")

        run = airflow.trigger("manifest", tmp_path)
        assert run.end() == {"train": ("success", 1)}
        browser.open_tab(run, "train")
        expect(browser.row("worker-0").locator("td.short")).to_have_text(["\N{EN DASH} MB", "\N{EN DASH} vcores"])
