"""Each DAG in dags/, as it stands there."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from airflow_tfsub.models.metrics import format_metric
from tests.harness.airflow import DagRun
from tests.harness.support import http

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.timeout(600)]
WELL = ("success", 1)


def test_a_value_from_the_form_stays_text_and_the_export_waits_for_approval(airflow, tmp_path):
    label = f'it\'s "$(touch {tmp_path}/run)"; `touch {tmp_path}/run` * {{{{ 1 + 1 }}}} %log_dir% %logdir% 5%'
    form = {"cluster": "elsewhere", "workers": 1, "resources": "memory = 2 GB, cpu = 1", "epochs": 2, "label": label}
    run = airflow.trigger("train_on_request", **form).until("approve", "awaiting_input", "upstream_failed")
    assert f"[worker-0] Label: {label}\n" in run.log("train")
    assert ("Epoch 2/2" in run.log("train"), (tmp_path / "run").exists()) == (True, False)
    request = f"{run.path}/taskInstances/approve/-1/hitlDetails"
    assert re.fullmatch(r"It has an accuracy of 0\.\d+\.", airflow.call(request)["body"])
    assert (run.task("export")["state"], (airflow.workspaces[1] / "models" / "requested_digits").exists()) == (
        None,
        False,
    )
    run.approve("approve", airflow.home / "scheduler.log")
    assert set(run.end().values()) == {WELL}
    assert run.result("export")["uri"].startswith(str(airflow.workspaces[1]))
    assert (
        http(run.result("serve")["endpoints"][0] + "/v1/models/requested_digits")[1]["model_version_status"][0]["state"]
        == "AVAILABLE"
    )


@pytest.mark.slow
def test_etl_waits_for_its_partition_and_skips_a_day_without_rows(airflow, tmp_path, digits):
    airflow.call("variables", {"key": "digits_source", "value": str(tmp_path)})
    run = airflow.first_run("etl_digits").until("partition", "deferred")
    day = tmp_path / airflow.call(run.path)["logical_date"][:10]
    day.mkdir()
    with np.load(digits / "digits.npz") as data:
        np.savetxt(day / "a.csv", np.c_[data["x_train"] * 16, data["y_train"]], "%d", ",")
    (tmp_path / "2026-01-02").mkdir()
    for folder in (day, tmp_path / "2026-01-02"):
        (folder / "_SUCCESS").touch()
    airflow.call("dags/etl_digits/dagRuns", {"dag_run_id": "empty", "logical_date": "2026-01-02T00:00:00Z"})
    states = {task: state for task, (state, _) in DagRun(airflow, "etl_digits", "empty").end().items()}
    assert (states["prepare"], states["train"], states["export"]) == ("success", "skipped", "skipped")
    assert set(run.end().values()) == {WELL}

    prepared, model = run.result("prepare")["output_path"], run.result("train")["saved_model_path"]
    flow = [[str(day)], [prepared], [model], [run.result("export")["uri"]]]
    for task, inputs, outputs in zip(["prepare", "train", "export"], flow, flow[1:], strict=False):
        assert airflow.lineage("etl_digits", task) == [[f"file:{each}" for each in side] for side in (inputs, outputs)]


def test_a_sweep_exports_its_best_model_and_its_asset_event_starts_another_dag(airflow, browser):
    airflow.switch_on("serve_tuned_digits")
    run = airflow.trigger("tune_digits")
    assert set(run.end().values()) == {WELL}
    scores, exported = [run.result("train", index)["metrics"]["accuracy"] for index in range(3)], run.result("export")
    assert (len(set(scores)), exported["metrics"]["accuracy"]) == (3, max(scores))
    browser.open_tab(run, "train/mapped/0")
    browser.frame.get_by_role("link", name="Compare the trials").click()
    expect(browser.frame.locator("tbody td:nth-child(3)")).to_have_text(["0.0002", "0.005", "0.3"])
    winner, best = browser.row("exported as tuned_digits, version 1"), scores.index(max(scores))
    expect(winner).to_have_text(re.compile(rf"^\s*{best}\s+success.*{format_metric(max(scores))}", re.DOTALL))
    expect(browser.frame.get_by_role("img", name="loss", exact=True).locator("polyline")).to_have_count(3)
    browser.picture("trials")
    winner.get_by_role("link", name="exported as").click()
    expect(browser.frame.locator("#origin")).to_contain_text(f"{best} of train")
    served = airflow.first_run("serve_tuned_digits")
    assert (served.end(), served.result("serve")["version"]) == ({"serve": WELL}, 1)
    # Only now: Airflow answers this with a 500 while the run is queued, since it has no start date yet.
    [event] = airflow.call(f"{served.path}/upstreamAssetEvents")["asset_events"]
    assert (event["uri"], event["extra"]) == ("tfsub://models/tuned_digits", {**exported, "conn_id": "tfsub_default"})
    assert airflow.lineage("serve_tuned_digits", "serve") == [[f"file:{exported['uri']}"], []]


def test_a_function_runs_on_two_workers(airflow):
    run = airflow.trigger("fit_a_line")
    assert run.end() == {"fit": WELL, "report": WELL}
    assert "2 workers have found a slope of 3.000." in run.log("report")


def test_functions_are_mapped_deferred_and_chained(airflow):
    run = airflow.trigger("functions")
    assert run.end() == {**dict.fromkeys(["scaled", "single", "total", "export"], WELL), "odd": ("failed", 1)}
    assert (run.result("total"), run.result("single")) == ({"sum": 6, "role": "chief"}, 10)
    assert [run.task(name)["queue"] for name in ("scaled/0", "single")] == ["light", "light"]
    assert all("queue has no effect" in run.log(name) for name in ("scaled", "single"))
    assert run.result("export")["version"] == 1
    assert "ScriptCannotRun: odd() has run, but its result travels as JSON, and it holds a object" in run.log("odd")


def test_the_maintenance_dag_only_lists(airflow):
    run = airflow.first_run("sweep_jobs")
    assert (run.end(), run.result("sweep")["deleted"]) == ({"sweep": WELL}, False)
