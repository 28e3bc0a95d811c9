import ast
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_tfsub.errors import ModelError, ModelRejected, Unavailable
from airflow_tfsub.models import checksums
from airflow_tfsub.models.metrics import read_metrics
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.catalogue import Catalogue
from airflow_tfsub.release.export import export_model
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.protocol.checkpoints import tensor_bundle
from tests.harness.support import copy_of

DATA = "variables/variables.data-00000-of-00001"
COPY = """
    import shutil
    shutil.copytree(E["MODEL"], path("saved_model_path"), dirs_exist_ok=True)
    (path("log_dir") / "metrics.json").write_text('{"accuracy": 0.93, "loss": NaN}')
"""


def export(cluster, model, run_id="run", **more):
    model = model if isinstance(model, dict) else str(model)
    return export_model(cluster, {"model": model, "name": "m", **more}, "/", {"run_id": run_id})


@pytest.fixture
def trained(jobs, made):
    return jobs.run(COPY, env={"MODEL": str(made / "double")}, input_path=str(made)).result


def test_a_manifest_that_may_not_be_read_hides_no_other_version(cluster, made, monkeypatch):
    closed, _ = (export(cluster, made / "double", run_id)["uri"] for run_id in ("first", "second"))
    read = FileStore.read

    # No file's mode keeps root out, and CI runs as root.
    def read_unless_closed(store, uri, *more):
        if uri.startswith(closed):
            raise PermissionError(f"Permission denied: {uri}")
        return read(store, uri, *more)

    monkeypatch.setattr(FileStore, "read", read_unless_closed)
    found = [(each.version, each.damage) for each in Catalogue(cluster).entries("m")]
    assert found == [(2, None), (1, f"Permission denied: {closed}/manifest.json")]


def test_a_version_has_tensorflow_servings_layout_and_a_manifest(cluster, trained, made):
    result = export(cluster, trained, require={"accuracy": ">= 0.9"})
    metrics = {"accuracy": 0.93, "loss": None}
    assert result == {"name": "m", "version": 1, "uri": f"{cluster.workspace.models}/m/1", "metrics": metrics}
    assert Path(result["uri"], DATA).read_bytes() == (made / "double" / DATA).read_bytes()
    manifest = json.loads(Path(result["uri"], "manifest.json").read_text())
    assert {key: manifest[key] for key in ("format_version", "run", "job", "inputs", "metrics")} == {
        "format_version": 1,
        "run": {"run_id": "run"},
        "job": trained["job"],
        "inputs": [str(made)],
        "metrics": metrics,
    }
    assert Path(cluster.workspace.bundles, manifest["code_hash"] + ".zip").exists()
    assert manifest["signatures"]["serving_default"]["inputs"] == {"x": {"dtype": "DT_FLOAT", "shape": [-1, 2]}}


@pytest.mark.parametrize(
    ("require", "message"),
    [
        ({"accuracy": "> 0.93"}, "accuracy is 0.93 and must be > 0.93"),
        ({"loss": "< 1"}, "loss is not a number"),
        ({"acuracy": "> 0"}, '"acuracy" was not reported. Did you mean "accuracy"'),
    ],
)
def test_a_model_that_misses_a_requirement_is_not_published(cluster, trained, require, message):
    with pytest.raises(ModelRejected, match=message):
        export(cluster, trained, require=require)
    assert not Repository(cluster.workspace).versions("m")


def test_a_retry_publishes_once_and_another_run_gets_the_next_version(cluster, made):
    assert [export(cluster, made / "double", run)["version"] for run in ("a", "a", "b", "a")] == [1, 1, 2, 1]


def test_the_number_of_a_deleted_version_is_not_used_again(cluster, made):
    shutil.rmtree(export(cluster, made / "double", "a")["uri"])
    assert export(cluster, made / "triple", "b")["version"] == 2


def test_racing_exports_get_different_versions_and_none_is_ever_seen_in_part(cluster, made):
    repository = Repository(cluster.workspace)
    with ThreadPoolExecutor(8) as pool:
        exports = [pool.submit(export, cluster, made / "double", str(run)) for run in range(16)]
        while not all(each.done() for each in exports):
            for version in repository.versions("m"):
                assert repository.manifest("m", version).version == version
                assert Path(repository.uri("m", version), DATA).exists()
    assert sorted(each.result()["version"] for each in exports) == repository.versions("m")
    assert len(repository.versions("m")) == 16
    assert not list(Path(cluster.workspace.models, "m").glob(".draft*"))


def test_a_model_that_another_job_has_replaced_is_not_exported_under_the_first_ones_metrics(jobs, made):
    first = jobs.run(COPY, env={"MODEL": str(made / "double")}, saved_model_path="fixed").result
    second = jobs.run(COPY, env={"MODEL": str(made / "triple")}, saved_model_path="fixed").result
    with pytest.raises(ModelError, match=f"job {second['job']} has replaced"):
        export(jobs.cluster, first)
    assert "_SUCCESS" not in os.listdir(export(jobs.cluster, second)["uri"])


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
def test_a_model_that_would_not_load_is_refused(cluster, made, tmp_path, damage, message):
    damage(model := copy_of(made / "double", tmp_path))
    with pytest.raises(ModelError, match=message):
        export(cluster, model)
    assert not Repository(cluster.workspace).versions("m")


def flip(path, position, bits=0x10):
    data = bytearray(path.read_bytes())
    data[position] ^= bits
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "near", "message"),
    [
        (DATA, b"\0\0\0@", 'the checksum of "factor/.ATTRIBUTES/VARIABLE_VALUE" differs'),
        ("variables/variables.index", b"factor", "variables.index is damaged"),
        ("saved_model.pb", b"the weights are spoilt", "does not match fingerprint.pb"),
    ],
)
def test_a_model_with_a_flipped_bit_is_not_published_and_evicts_nothing(cluster, made, tmp_path, file, near, message):
    export(cluster, made / "triple", "good", keep=1)
    model = copy_of(made / "double", tmp_path)
    flip(model / file, (model / file).read_bytes().index(near))
    with pytest.raises(ModelError, match=message) as raised:
        export(cluster, model, keep=1)
    assert str(model) in str(raised.value)
    assert Repository(cluster.workspace).versions("m") == [1]


def test_a_copy_that_was_damaged_on_its_way_is_not_published_and_may_be_tried_again(cluster, made, monkeypatch):
    upload = FileStore.upload

    def faulty(store, path, uri, *more):
        upload(store, path, uri, *more)
        if uri.endswith(DATA):
            flip(Path(uri), 0)

    monkeypatch.setattr(FileStore, "upload", faulty)
    with pytest.raises(Unavailable, match="is whole, but its copy is not"):
        export(cluster, made / "double")
    assert not Repository(cluster.workspace).versions("m")


def test_a_graph_without_a_fingerprint_may_have_been_edited(cluster, made, tmp_path):
    model = copy_of(made / "double", tmp_path)
    graph = model / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(b"are spoilt", b"are broken"))
    (model / "fingerprint.pb").unlink()
    assert export(cluster, model)["version"] == 1


def test_a_flipped_bit_is_found_in_every_kind_of_tensor_and_in_the_index(made, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "CHUNK_BYTES", 97)
    folder, seeded = copy_of(made / "kinds", tmp_path), random.Random(0)
    index = folder / "weights.index"
    tensors = [each for each in tensor_bundle.tensors(index.read_bytes()) if each.size]
    assert {each.dtype for each in tensors} == {1, 7, 21}  # float, string and variant
    assert sum(b"sliced" in each.key for each in tensors) > 1
    places = [(index, seeded.randrange(index.stat().st_size - 48)) for _ in range(150)]
    for each in tensors:
        within = {0, min(1, each.size - 1), each.size - 1, *(seeded.randrange(each.size) for _ in range(10))}
        places += [(folder / f"weights{each.file}", each.offset + position) for position in within]
    checksums.verify_variables(FileStore(), str(folder / "weights"))
    for path, position in places:
        flip(path, position, bits := 1 << seeded.randrange(8))
        with pytest.raises(ModelError, match="is damaged"):
            checksums.verify_variables(FileStore(), str(folder / "weights"))
        flip(path, position, bits)
    checksums.verify_variables(FileStore(), str(made / "large" / "weights"))


def test_an_export_reads_the_weights_once_to_verify_them(cluster, made, monkeypatch):
    read, uris = FileStore.read, []
    monkeypatch.setattr(FileStore, "read", lambda store, uri, *more: uris.append(uri) or read(store, uri, *more))
    export(cluster, made / "double")
    assert [".draft-" in uri for uri in uris if uri.endswith(DATA)] == [True]


def test_a_model_without_a_signature_is_refused(cluster, made):
    with pytest.raises(ModelError, match="has no signature"):
        export(cluster, made / "no_signature")


def test_of_numbered_exports_the_highest_is_taken(cluster, made, tmp_path):
    shutil.copytree(made / "double", tmp_path / "out" / "9")
    shutil.copytree(made / "triple", tmp_path / "out" / "10")
    assert Path(export(cluster, tmp_path / "out")["uri"], DATA).read_bytes() == (made / "triple" / DATA).read_bytes()


def test_events_give_each_scalars_last_value_under_kerass_names(made):
    metrics = read_metrics(FileStore(), str(made / "events"))
    history = ast.literal_eval((made / "history.txt").read_text())
    assert set(history) == {"accuracy", "loss", "val_accuracy", "val_loss"}
    assert {name: metrics[name] for name in history} == pytest.approx(history)
    assert (metrics["own"], metrics["diverged"]) == (0.25, None)


def test_a_float32_in_metrics_json_is_the_decimal_that_it_stands_for(tmp_path):
    (tmp_path / "metrics.json").write_text('{"accuracy": 0.949999988079071, "close": 0.9499999, "rows": 1073741824}')
    assert read_metrics(FileStore(), str(tmp_path)) == {"accuracy": 0.95, "close": 0.9499999, "rows": 2**30}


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
from airflow_tfsub.backends.cluster import LOCAL, Settings, open_cluster
cluster = open_cluster(LOCAL, {{}}, Settings(workspace={str(tmp_path)!r}))
print(export_model(cluster, {{"model": "double", "name": "m"}}, {str(made)!r}, {{}})["version"])
print(read_metrics(cluster.workspace.store, {str(made / "events")!r})["own"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "0.25"]
