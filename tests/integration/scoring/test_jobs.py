"""Evaluations and predictions as jobs, and the gate after an evaluation."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import pyarrow.parquet as pq
import pytest

from airflow_tfsub.errors import ModelError, ModelRejected, ModelSuperseded, ReplicaFailed, ScoringFailed, SpecError
from airflow_tfsub.models.metrics import format_metric
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.export import export_model
from airflow_tfsub.release.prediction import prediction_result
from tests.harness.scoring import clicks, evaluate, parquet, predict, sigmoid, start_predicting
from tests.harness.serving import begin, publish, serve
from tests.harness.support import copy_of, eventually, make_wheel

ROWS = clicks(600)
# A server that starts at once, for tests in which it matters only which version is served.
ANY_SERVER = {"command": "python -m http.server --bind 127.0.0.1 %port%", "health_path": "/"}


def export(cluster, model, lines=None, **more):
    emit = print if lines is None else lines.append
    return export_model(cluster, {"model": model, "name": "m", **more}, "/", {"run": os.urandom(4).hex()}, emit=emit)


def test_the_gate_compares_numbers_from_the_same_rows_and_only_with_the_version_that_was_scored(
    cluster, jobs, scoring_models, tmp_path
):
    # By what the scripts report, the worse model would stay for ever.
    serve(cluster, publish(cluster, scoring_models / "worse", metrics={"auc": 0.99, "loss": 1}), **ANY_SERVER)
    data, candidate = (
        parquet(ROWS.drop_columns("id"), tmp_path / "a.parquet"),
        copy_of(scoring_models / "sigmoid", tmp_path),
    )
    trained = {"uri": str(candidate), "metrics": {"auc": 0.5, "loss": 0.3}}
    scores = evaluate(jobs, trained, name="m", data=data, label="clicked", metrics=["auc"], slices=["country"])
    assert (scores["rows"], scores["served_version"], scores["reported_metrics"]) == (600, 1, trained["metrics"])
    assert 0 < scores["intervals"]["auc"][0] < scores["metrics"]["auc"] - scores["served_metrics"]["auc"]

    lines, require = [], {"auc": "> served", "auc[country=*]": "> served + 0.05", "loss": "< served"}
    second = export(cluster, scores, lines, require=require)
    table = {cells[0]: cells for cells in (re.split("  +", line) for line in lines)}
    german = scores["slices"]["country"]["DE"]
    assert table["auc"][2] == format_metric(scores["served_metrics"]["auc"])
    assert table["auc[country=DE]"][4:] == ["> served + 0.05", f"{german['rows']} rows of {data}"]
    assert table["loss"][-1] == "new: its script's own data; version 1: its script's own data"
    manifest = Repository(cluster.workspace).manifest("m", 2)
    assert manifest.metrics == second["metrics"] == {"auc": scores["metrics"]["auc"], "loss": 0.3}
    assert (manifest.evaluation.description, manifest.evaluation.features) == (f"600 rows of {data}", ["a", "b"])

    with pytest.raises(ModelRejected) as rejected:
        export(cluster, scores, require={"auc[country=DE]": ">= 0.999", "auc[country=IT]": "> 0", "auc[*]": "> 0"})
    first, absent = rejected.value.reasons
    assert first == f"auc[country=DE] is {german['metrics']['auc']:.10g} and must be >= 0.999."
    assert absent.startswith('"auc[country=IT]" was not measured')
    assert rejected.value.metrics == manifest.metrics
    assert rejected.value.details["served_metrics"] == {**scores["served_metrics"], "loss": 1}

    third = export(cluster, scores, require={"auc": ">= served"})
    serve(cluster, second, **ANY_SERVER)
    stale = "Version 2 is served, and the evaluation has not scored it on the same rows"
    with pytest.raises(ModelRejected, match=stale):
        export(cluster, scores, require={"auc": ">= served"})
    with pytest.raises(ModelSuperseded, match=stale):
        begin(cluster, third, **ANY_SERVER)
    shutil.copytree(scoring_models / "worse", candidate, dirs_exist_ok=True)
    with pytest.raises(ModelError, match="is not the model that was evaluated"):
        export(cluster, scores)

    # The name stands for version 2, though 3 is newer and a folder has that name. Its features keep their order.
    (tmp_path / "m").mkdir()
    turned = parquet(ROWS.select(["b", "a", "clicked"]), tmp_path / "b.parquet")
    check = evaluate(jobs, "m", data=turned, label="clicked", metrics=["auc"])
    assert (check["version"], check["metrics"], check["reported_metrics"]) == (2, scores["metrics"], manifest.metrics)


def test_a_keras_file_is_converted_once_and_scored_by_a_function_in_the_users_code(
    cluster, jobs, scoring_models, tmp_path
):
    (tmp_path / "own.py").write_text("def mean(labels, output): return output.mean()")
    data = parquet(ROWS.drop_columns(["id", "country"]), tmp_path / "a.parquet")
    scores = evaluate(
        jobs, scoring_models / "sigmoid.keras", data=data, label="clicked", metrics=["own:mean"], code="own.py"
    )
    expected = sigmoid(2 * ROWS["a"].to_numpy() - ROWS["b"].to_numpy()).mean()
    assert (scores["metrics"]["mean"], scores["served_version"]) == (pytest.approx(expected), None)
    assert "sigmoid.keras" in os.listdir(export(cluster, scores, require={"mean": "> served"})["uri"])


@pytest.mark.slow
def test_a_model_is_converted_by_a_command_and_compared_with_each_served_version(
    cluster, jobs, scoring_models, tmp_path
):
    for service, model in {"a": "worse", "b": "sigmoid"}.items():
        serve(cluster, publish(cluster, scoring_models / model), name=service, **ANY_SERVER)
    data = parquet(ROWS.drop_columns(["id", "country"]), tmp_path / "a.parquet")
    given = {"name": "m", "data": data, "label": "clicked", "metrics": ["auc"]}
    scores = evaluate(jobs, scoring_models, command="cp -r %input_path%/sigmoid/. %saved_model_path%", **given)
    served = {each["served_version"]: each["served_metrics"]["auc"] for each in scores["evaluation"]["comparisons"]}
    assert served[1] < served[2] == scores["metrics"]["auc"]
    with pytest.raises(ModelRejected) as rejected:
        export(cluster, scores, require={"auc": "> served"})
    assert len(rejected.value.reasons) == 1
    assert export(cluster, scores, require={"auc": ">= served"})["version"] == 3


def test_shards_that_are_restarted_write_each_row_once(cluster, jobs, scoring_models, tmp_path):
    for number in range(4):
        parquet(ROWS[number * 150 : number * 150 + 150], tmp_path / "data" / f"{number}.parquet")
    model, out = publish(cluster, scoring_models / "linear"), tmp_path / "scores"
    given = {"data": "data", "features": ["a", "b"], "keep_columns": ["id"], "output_path": "scores"}
    run = start_predicting(jobs, model, shards=2, max_restarts=1, **given).until("running")
    held = eventually(lambda: run.report("worker-1") and run.report("worker-1").pid)
    os.kill(held, signal.SIGSTOP)
    run.until(lambda: run.report("worker-0").succeeded)
    assert not out.exists()
    os.kill(held, signal.SIGKILL)
    result = prediction_result(cluster, run.wait().result)
    assert (result["version"], result["rows"], result["attempts"]) == (1, 600, 2)
    assert sorted(os.listdir(out)) == ["_SUCCESS", "part-00000.parquet", "part-00001.parquet"]
    assert sorted(pq.read_table(out)["id"].to_pylist()) == ROWS["id"].to_pylist()


def test_a_bad_row_or_a_change_of_the_data_publishes_nothing(cluster, jobs, scoring_models, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.csv").write_text("a,b\n1,2\n3,x\n")
    model, given = publish(cluster, scoring_models / "linear"), {"data": "data", "output_path": "scores"}
    with pytest.raises(ScoringFailed, match=rf'\ndata: in {tmp_path}/data/a.csv, row 3, the column "b" holds "x"'):
        predict(jobs, model, max_restarts=3, **given)
    run = start_predicting(jobs, model, submit=False, **given)
    (tmp_path / "data" / "a.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ReplicaFailed, match="has changed since the task began"):
        run.wait()
    assert not (tmp_path / "scores").exists()


def test_what_can_be_seen_beforehand_starts_no_job(cluster, jobs, scoring_models, tmp_path):
    data, model = parquet(ROWS, tmp_path / "data" / "a.parquet"), publish(cluster, scoring_models / "linear")
    (tmp_path / "empty").mkdir()
    for change, message in [
        ({"model": "m"}, 'no version of "m" has been served'),
        ({"model": "n"}, 'there is no "n"'),
        ({"model": {**model, "uri": "/elsewhere/m/1"}}, "is in another workspace"),
        ({"data": "absent"}, "data: .*absent does not exist"),
        ({"data": "data/*.parquet"}, "Pass the folder, and not a pattern"),
        ({"data": "empty"}, "data: .*empty holds no data files"),
        ({"data": "data", "output_path": "data/scores"}, "lie one within the other"),
        ({"keep_columns": ["id", "id"]}, 'keep_columns: "id" is there twice'),
        ({"features": [f"feature_{n}" for n in range(9000)]}, "features: the names .* may have 65 kB"),
    ]:
        with pytest.raises((SpecError, ModelError), match=message):
            start_predicting(jobs, **{"model": model, "data": data, "output_path": "scores", **change})
    for change, message in [
        ({"metrics": ["acuracy"]}, 'metrics: "acuracy" is unknown. Did you mean "accuracy"'),
        ({"metrics": ["auc", "own:auc"]}, 'metrics: "auc" is there twice'),
        ({"label": None}, "label: it is missing"),
        ({"model": "data"}, 'there is no "data"'),
        ({"model": {"uri": model["uri"], "evaluation": {}}}, "it has been evaluated already"),
        ({"model": "./data"}, "is not a SavedModel"),
    ]:
        with pytest.raises((SpecError, ModelError), match=message):
            evaluate(jobs, **{"model": model, "data": data, "label": "clicked", "metrics": ["auc"], **change})
    assert not cluster.workspace.folders(cluster.workspace.jobs)


def test_pyarrow_is_shipped_to_replicas_that_lack_it(cluster, jobs, scoring_models, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    make_wheel(tmp_path / "wheels", "pyarrow", "16.0")
    software = {"python": str(tmp_path / "bare/bin/python"), "requirements": ["--no-index", "--find-links wheels"]}
    paths = {"data": parquet(ROWS, tmp_path / "a.parquet"), "output_path": "scores"}
    run = start_predicting(jobs, publish(cluster, scoring_models / "linear"), submit=False, **paths, **software)
    assert "pyarrow/__init__.py" in zipfile.ZipFile(run.job.load().work.bundles.packages).namelist()
