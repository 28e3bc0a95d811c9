import ast
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_tfsub.agent.files import FileStore
from airflow_tfsub.errors import ModelError, ModelRejected
from airflow_tfsub.models.metrics import read_metrics
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.export import export_model
from tests.support import copy_of

DATA = "variables/variables.data-00000-of-00001"
COPY = """
    import shutil
    shutil.copytree(E["MODEL"], path("saved_model_path"), dirs_exist_ok=True)
    (path("log_dir") / "metrics.json").write_text('{"accuracy": 0.93, "loss": NaN}')
"""


def export(site, model, run_id="run", **more):
    model = model if isinstance(model, dict) else str(model)
    return export_model(site, {"model": model, "name": "m", **more}, "/", {"run_id": run_id})


@pytest.fixture
def trained(jobs, made):
    return jobs.run(COPY, env={"MODEL": str(made / "double")}, input_path=str(made)).result


def test_a_version_has_tensorflow_servings_layout_and_a_manifest(site, trained, made):
    result = export(site, trained, require={"accuracy": ">= 0.9"})
    metrics = {"accuracy": 0.93, "loss": None}
    assert result == {"name": "m", "version": 1, "uri": f"{site.workspace.models}/m/1", "metrics": metrics}
    assert Path(result["uri"], DATA).read_bytes() == (made / "double" / DATA).read_bytes()
    manifest = json.loads(Path(result["uri"], "manifest.json").read_text())
    assert {key: manifest[key] for key in ("format_version", "run", "job", "inputs", "metrics")} == {
        "format_version": 1,
        "run": {"run_id": "run"},
        "job": trained["job"],
        "inputs": [str(made)],
        "metrics": metrics,
    }
    assert Path(site.workspace.bundles, manifest["code_hash"] + ".zip").exists()
    assert manifest["signatures"]["serving_default"]["inputs"] == {"x": {"dtype": "DT_FLOAT", "shape": [-1, 2]}}


@pytest.mark.parametrize(
    ("require", "message"),
    [
        ({"accuracy": "> 0.93"}, "accuracy is 0.93 and must be > 0.93"),
        ({"loss": "< 1"}, "loss is not a number"),
        ({"acuracy": "> 0"}, '"acuracy" was not reported. Did you mean "accuracy"'),
    ],
)
def test_a_model_that_misses_a_requirement_is_not_published(site, trained, require, message):
    with pytest.raises(ModelRejected, match=message):
        export(site, trained, require=require)
    assert not Repository(site.workspace).versions("m")


def test_a_retry_publishes_once_and_another_run_gets_the_next_version(site, made):
    assert [export(site, made / "double", run)["version"] for run in ("a", "a", "b", "a")] == [1, 1, 2, 1]


def test_the_number_of_a_deleted_version_is_not_used_again(site, made):
    shutil.rmtree(export(site, made / "double", "a")["uri"])
    assert export(site, made / "triple", "b")["version"] == 2


def test_racing_exports_get_different_versions_and_none_is_ever_seen_in_part(site, made):
    repository = Repository(site.workspace)
    with ThreadPoolExecutor(8) as pool:
        exports = [pool.submit(export, site, made / "double", str(run)) for run in range(16)]
        while not all(each.done() for each in exports):
            for version in repository.versions("m"):
                assert repository.manifest("m", version).version == version
                assert Path(repository.uri("m", version), DATA).exists()
    assert sorted(each.result()["version"] for each in exports) == repository.versions("m")
    assert len(repository.versions("m")) == 16
    assert not list(Path(site.workspace.models, "m").glob(".draft*"))


def test_a_model_that_another_job_has_replaced_is_not_exported_under_the_first_ones_metrics(jobs, made):
    first = jobs.run(COPY, env={"MODEL": str(made / "double")}, saved_model_path="fixed").result
    second = jobs.run(COPY, env={"MODEL": str(made / "triple")}, saved_model_path="fixed").result
    with pytest.raises(ModelError, match=f"job {second['job']} has replaced"):
        export(jobs.site, first)
    assert "_SUCCESS" not in os.listdir(export(jobs.site, second)["uri"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: shutil.rmtree(model / "variables"), "variables.index is missing"),
        (lambda model: (model / DATA).unlink(), "data-00000-of-00001 is missing"),
        (lambda model: os.truncate(model / DATA, 10), "has 10 of"),
        (lambda model: os.truncate(model / "variables/variables.index", 60), "the index is cut short"),
        (lambda model: os.truncate(model / "saved_model.pb", 500), "damaged or cut short"),
        (lambda model: os.truncate(model / "saved_model.pb", 0), "damaged or cut short"),
        (lambda model: (model / "saved_model.pb").unlink(), "is not a SavedModel"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_model_that_would_not_load_is_refused(site, made, tmp_path, damage, message):
    damage(model := copy_of(made / "double", tmp_path))
    with pytest.raises(ModelError, match=message):
        export(site, model)
    assert not Repository(site.workspace).versions("m")


def test_a_model_without_a_signature_is_refused(site, made):
    with pytest.raises(ModelError, match="has no signature"):
        export(site, made / "no_signature")


def test_of_numbered_exports_the_highest_is_taken(site, made, tmp_path):
    shutil.copytree(made / "double", tmp_path / "out" / "9")
    shutil.copytree(made / "triple", tmp_path / "out" / "10")
    assert Path(export(site, tmp_path / "out")["uri"], DATA).read_bytes() == (made / "triple" / DATA).read_bytes()


def test_events_give_each_scalars_last_value_under_kerass_names(made):
    metrics = read_metrics(FileStore(), str(made / "events"))
    history = ast.literal_eval((made / "history.txt").read_text())
    assert set(history) == {"accuracy", "loss", "val_accuracy", "val_loss"}
    assert {name: metrics[name] for name in history} == pytest.approx(history)
    assert (metrics["own"], metrics["diverged"]) == (0.25, None)


def test_metrics_json_wins_and_an_event_file_may_be_cut_short(made, tmp_path):
    logs = copy_of(made / "events", tmp_path)
    own = next(logs.glob("events*"))
    os.truncate(own, own.stat().st_size // 2)
    (logs / "metrics.json").write_text('{"loss": [3, 2.5], "test": {"auc": "0.75"}, "note": "text", "done": true}')
    metrics = read_metrics(FileStore(), str(logs))
    assert (metrics["own"], metrics["loss"], metrics["test/auc"]) == (1, 2.5, 0.75)
    assert not {"note", "done"} & set(metrics)


def test_another_jobs_metrics_in_a_shared_log_dir_do_not_count(jobs, made, tmp_path):
    assert jobs.run("", log_dir=copy_of(made / "events", tmp_path)).result["metrics"] == {}


def test_export_and_metrics_need_no_tensorflow(made, tmp_path):
    program = f"""
import sys
sys.modules["tensorflow"] = None
from airflow_tfsub.release.export import export_model, read_metrics
from airflow_tfsub.backends.site import LOCAL, Settings, open_site
site = open_site(LOCAL, {{}}, Settings(workspace={str(tmp_path)!r}))
print(export_model(site, {{"model": "double", "name": "m"}}, {str(made)!r}, {{}})["version"])
print(read_metrics(site.workspace.store, {str(made / "events")!r})["own"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "0.25"]
