"""MLflow, against a real server, and the example DAG that evaluates and scores."""

import json
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from airflow_tfsub.errors import ReplicaFailed
from airflow_tfsub.integrations.mlflow import tracker
from airflow_tfsub.release.export import export_model
from tests.harness.mlflow import mlflow_server
from tests.harness.support import reserved_port

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.timeout(600)]
WELL = ("success", 1)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")
def connection(servers, mlflow):
    fields = {"conn_type": "http", "host": "127.0.0.1", "port": mlflow.port}
    servers.call("connections", {"connection_id": "tracking", **fields})


@pytest.mark.usefixtures("connection")
def test_runs_versions_and_the_alias_follow_the_tasks(airflow, mlflow):
    run = airflow.trigger("tracked")
    states = run.end()
    assert (states.pop("retried"), states.pop("worse"), set(states.values())) == (("success", 2), ("failed", 1), {WELL})
    runs = {each["tags"]["airflow.task_id"]: each for each in mlflow.runs("tracked")}
    assert [each["status"] for each in mlflow.runs("tracked")] == ["FINISHED"] * 2
    retried = runs["retried"]
    assert (retried["params"], retried["tags"]["tfsub.attempts"]) == ({"loss": "1.5", "layers": "[8, 4]"}, "2")
    assert mlflow.history(retried, "loss") == [(1, 3), (2, 2), (3, 1.5)]
    assert (retried["metrics"]["final/loss"], retried["metrics"]["final/top/_/k_"]) == (1.5, 1)
    assert retried["metrics"]["usage/worker-0/seconds"] == run.result("retried")["usage"]["worker-0"]["seconds"]
    assert f"/dags/tracked/runs/{run.id}/tasks/retried" in retried["tags"]["airflow.url"]
    assert [(each["run_id"], each["tags"]["tfsub.uri"]) for each in mlflow.versions("tracked")] == [
        (retried["run_id"], run.result("first")["uri"]),
        (runs["submit"]["run_id"], run.result("second")["uri"]),
    ]
    rejection = run.result("rejection")
    assert (rejection["metrics"]["loss"], rejection["served_version"]) == (1.5, 1)
    assert f"Notified of {rejection['reasons']} at 1.5" in run.log("worse")

    assert mlflow.served("tracked") == 2
    assert airflow.trigger("tracked_rollback").end() == {"back": WELL}
    assert mlflow.served("tracked") == 1
    assert airflow.tfsub("rollback", "tracked", "--version", "2").returncode == 0
    assert mlflow.served("tracked") == 2
    assert airflow.tfsub("stop", "tracked").returncode == 0
    assert (mlflow.served("tracked"), len(mlflow.versions("tracked"))) == (None, 2)


@pytest.mark.slow
def test_an_outage_only_warns_and_the_export_makes_up_for_it(cluster, jobs, mlflow, monkeypatch):
    lines, job = [], jobs.run(command="echo 1 > %saved_model_path%/model", hyperparameters={"rate": 1}).result

    def tracking(port, conn_id="tracking"):
        fields = {"host": f"http://127.0.0.1:{port}", "extra_dejson": {"experiment": "outage"}}
        found = SimpleNamespace(**dict.fromkeys(["schema", "conn_type", "port", "login", "password"]), **fields)
        return tracker.MlflowTracker(cluster, conn_id, lines.append, {"tracking": found}.get)

    missed = {"conn_id": "tracking", "run_id": None}
    assert tracking(reserved_port()).log_job(job["job"], None) == missed
    with mlflow.frozen(), monkeypatch.context() as impatient:
        impatient.setattr(tracker, "REQUEST_SECONDS", 1)
        assert tracking(mlflow.port).log_job(job["job"], None) == missed
    tracking(mlflow.port, "absent").log_job(job["job"], None)
    for line, cause in zip(lines, ["Connection refused", "timeout", 'no connection "absent"'], strict=True):
        assert line.startswith("MLflow is not up to date")
        assert cause in line

    for number in range(2):
        given = {"model": job, "name": "late", "format": "files", "keep": 1}
        export_model(cluster, given, "/", {"number": number}, mlflow=missed)
        tracking(mlflow.port).log_export("late", number + 1)
    [run] = mlflow.runs("outage")
    found = [(each["run_id"], each["tags"].get("tfsub.removed")) for each in mlflow.versions("late")]
    assert (run["params"], found) == ({"rate": "1"}, [(run["run_id"], "true"), (run["run_id"], None)])

    failed = jobs.start(command="false")
    with pytest.raises(ReplicaFailed):
        failed.wait()
    tracking(mlflow.port).log_job(failed.job.name, None)
    assert mlflow.runs("outage")[0]["status"] == "FAILED"


@pytest.mark.usefixtures("connection")
def test_a_model_that_has_dropped_is_retrained_evaluated_released_and_used(airflow, mlflow, tmp_path):
    if not airflow.runs("retrain_digits"):
        assert set(airflow.first_run("retrain_digits").end().values()) == {WELL}
    local = {"connection_id": "tfsub_default", "conn_type": "tfsub_local"}
    airflow.call("connections", {**local, "extra": json.dumps({"mlflow_conn_id": "tracking"})})
    airflow.call("variables", {"key": "digits_scores", "value": str(tmp_path)})
    try:
        run = airflow.first_run("refresh_digits")
        assert set(run.end(480).values()) == {WELL}
    finally:
        airflow.call("connections/tfsub_default", {**local, "extra": "{}"}, "PATCH")
    check, scores, scored = (run.result(task) for task in ("check", "evaluate", "score"))
    assert (check["version"], scores["served_metrics"], scores["rows"]) == (1, check["metrics"], 360)
    assert "Starting from the weights in" in run.log("train")
    assert (scored["version"], scored["rows"], mlflow.served("digits")) == (2, 360, 2)
    rows = pq.read_table(scored["output_path"]).to_pylist()
    right = sum(row["output_0"].index(max(row["output_0"])) == row["y_test"] for row in rows)
    assert right / 360 == scores["metrics"]["accuracy"]
    [tracked] = mlflow.runs("refresh_digits")
    assert len(mlflow.history(tracked, "loss")) == 12

    inputs = [f"file:{run.result('day')['output_path']}", f"file:{scored['model_uri']}"]
    assert airflow.lineage("refresh_digits", "score") == [inputs, [f"file:{scored['output_path']}"]]
    event = airflow.lineage_event("refresh_digits", "score")
    assert event["inputs"][1]["facets"]["version"]["datasetVersion"] == "2"
    assert event["outputs"][0]["outputFacets"]["outputStatistics"]["rowCount"] == 360
