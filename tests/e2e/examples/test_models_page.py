"""The Models page and a version's page, in a browser."""

import json
import re
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.errors import ServiceFailed
from airflow_tfsub.models.metrics import format_metric
from airflow_tfsub.release.export import export_model
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.spec.settings import Settings
from tests.harness import serving
from tests.harness.browser import fetch
from tests.harness.scoring import clicks, evaluate, parquet
from tests.harness.support import Jobs, eventually, http, processes

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.timeout(600)]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def elsewhere(airflow):
    return open_cluster(LOCAL, {}, Settings(workspace=str(airflow.workspaces[1])))


def export(cluster, model, name, **more):
    """As a task of the DAG private_models would."""
    run = {"dag_id": "private_models", "run_id": uuid.uuid4().hex, "task_id": "export"}
    return export_model(cluster, {"model": model, "name": name, **more}, "/", run)


def http_delete(airflow, path):
    return requests.delete(f"{airflow.url}/api/v2/{path}", headers=airflow.headers, timeout=60).status_code


def test_the_page_agrees_with_the_command_through_a_services_life(airflow, browser, elsewhere, tmp_path, made):
    shutil.copytree(made / "double", tmp_path / "model")
    run = airflow.trigger("private_models", tmp_path)
    assert run.end()["serve"] == ("success", 1)
    browser.open_models("elsewhere")
    model = browser.frame.locator("#model-ranker")
    expect(model.locator("tr", has_text="rejected")).to_contain_text("accuracy is 0.94996 and must be >= 0.95.")
    expect(model.locator("tr", has_text="rejected").locator(".figure").first).to_have_text("0.94996")
    expect(model.locator("tr", has_text="served by ranker")).to_contain_text("0.97")
    expect(model.locator("thead")).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*val_accuracy.*val_loss"))
    assert fetch(airflow, None, "models")[0] == 401
    for page, query in {"models": {}, "version": {"name": "ranker", "version": 1}}.items():
        texts = [fetch(airflow, user, page, conn_id="elsewhere", **query)[1] for user in ("guest", "admin")]
        assert ["0.97" in text for text in texts] == [False, True]
    assert fetch(airflow, "admin", "models", conn_id="unused")[0] == 403
    events = airflow.call("assets/events?source_dag_id=private_models")["asset_events"]
    told = {(each["name"], each["extra"]["version"], each["extra"]["metrics"]["accuracy"]) for each in events}
    assert (len(events), told) == (2, {("own", 1, 0.97), ("tfsub://models/ranker", 1, 0.97)})

    # From here on the page is never loaded again.
    def add(factor):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "factor").write_text(str(factor))
        return export(elsewhere, {"uri": str(folder), "metrics": {"score": len(str(factor)) / 10}}, "m", format="files")

    def assert_shows(status, *badges):
        expect(browser.frame.locator("#model-m td:nth-child(2)")).to_have_text(list(badges))
        assert ServiceController(elsewhere, "m").status()["status"] == status

    first = serving.serve(elsewhere, add(2), **serving.OWN_COMMAND)
    # As with wait=False, nobody sees this rollout end.
    rollout = serving.begin(elsewhere, add(30), **serving.OWN_COMMAND)
    ServiceController(elsewhere, "m").is_submitted(rollout.id)
    eventually(lambda: serving.factor(first["endpoints"][0]) == 30)
    assert_shows("serving", "served by m", "previous of m")
    serving.roll_back(elsewhere)
    with pytest.raises(ServiceFailed):
        serving.serve(elsewhere, add("spoilt"), **serving.OWN_COMMAND)
    assert_shows("serving", "failed in m", "rolled back in m", "served by m")
    expect(browser.frame.locator("#model-m figcaption b")).to_have_text(["0.1"])
    browser.picture("models")
    for each in processes(elsewhere.workspace.uri):
        each.kill()
    ServiceController(elsewhere, "ranker").stop()
    assert_shows("not answering", "failed in m", "rolled back in m", "not answering in m")
    expect(model).to_contain_text("stopped in ranker")
    listed = json.loads(airflow.tfsub("models", "m", "--conn=elsewhere", "--json").stdout)
    assert [each["services"]["m"] for each in listed] == ["failed", "rolled_back", "not_answering"]

    assert http_delete(airflow, run.path) == 204
    Path(elsewhere.workspace.models, "m", "2", "manifest.json").write_text("{")
    expect(browser.frame.locator("#model-m tr", has_text="damaged")).to_contain_text("Restore it, or move it away")
    expect(model).to_contain_text("stopped in ranker")


def test_a_deleted_connection_is_named_and_hides_no_other(airflow, browser, tmp_path):
    extra = json.dumps({"workspace": str(tmp_path)})
    airflow.call("connections", {"connection_id": "a_passing_one", "conn_type": "tfsub_local", "extra": extra})
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "weights").touch()
    assert airflow.trigger("passing_export", tmp_path).end() == {"export": ("success", 1)}
    browser.open_models("a_passing_one")
    expect(browser.frame.locator("#model-passing")).to_contain_text("no condition on its metrics")
    assert http_delete(airflow, "connections/a_passing_one") == 204
    browser.open("plugin/models")
    expect(browser.frame.locator("header")).to_contain_text("Airflow no longer has: a_passing_one")
    expect(browser.frame.locator("[aria-current]")).not_to_have_text("a_passing_one")
    expect(browser.frame.locator("main .failure")).to_have_count(0)


@pytest.mark.slow
def test_a_deleted_default_connection_that_was_a_cluster_is_not_taken_for_this_machine(airflow, browser, tmp_path):
    for dag in ("unlaunched", "private_models"):
        airflow.trigger(dag, tmp_path).end()
    airflow.call("variables", {"key": "tfsub_default_is_cluster", "value": "tfsub_yarn"})
    try:
        browser.open("plugin/models")
        expect(browser.frame.locator("header")).to_contain_text(re.compile("Airflow no longer has: .*tfsub_default"))
        expect(browser.frame.locator("[aria-current]")).not_to_have_text("tfsub_default")
        expect(browser.frame.locator("main")).not_to_contain_text("Airflow did not find the connection")
    finally:
        assert http_delete(airflow, "variables/tfsub_default_is_cluster") == 204


@pytest.mark.slow
def test_a_versions_page_has_its_origin_its_evaluation_and_its_canary(airflow, browser, scoring_models, tmp_path):
    cluster = open_cluster(LOCAL, {}, Settings(workspace=str(airflow.workspaces[0])))
    jobs, data = Jobs(cluster, tmp_path), parquet(clicks(600).drop_columns("id"), tmp_path / "rows.parquet")
    first = serving.serve(cluster, export(cluster, str(scoring_models / "worse"), "clicks"), name="clicks")
    line = f"cp -r {scoring_models / 'sigmoid'}/. %saved_model_path%"
    trained = jobs.run(command=line, hyperparameters={"rate": 0.25}, inputs={"rows": data}, warm_start="clicks").result
    scores = evaluate(jobs, trained, name="clicks", data=data, label="clicked", metrics=["auc"], slices=["country"])
    browser.open("tfsub/version?conn_id=tfsub_default&name=clicks&version=1")
    request = json.loads(browser.page.locator(".copyable pre").last.text_content())
    canary = {"percent": 50, "duration": 5, "min_requests": 1, "max_latency_ratio": 1000}
    rollout = serving.begin(cluster, export(cluster, scores, "clicks"), name="clicks", canary=canary)

    def has_passed():
        for _ in range(5):
            http(f"{first['endpoints'][0]}/v1/models/clicks:predict", request)
        return ServiceController(cluster, "clicks").poll(rollout.id, rollout.version)

    figures = eventually(has_passed, 240)["canary"]
    browser.open_models("tfsub_default")
    browser.row("served by clicks").get_by_role("link", name="2", exact=True).click()
    frame, german = browser.frame, scores["slices"]["country"]["DE"]
    expect(frame.locator("#origin")).to_contain_text(re.compile(f"{trained['job']}.*Input rows{data}", re.DOTALL))
    expect(frame.locator(".hyperparameters")).to_have_text("rate0.25")
    cells = [str(german["rows"]), *(format_metric(german[side]["auc"]) for side in ("metrics", "served_metrics"))]
    expect(browser.row("auc[country=DE]").locator("td")).to_contain_text(cells)
    expect(browser.row("This version").locator("td").nth(1)).to_have_text(f"{figures['candidate']['requests']:,}")
    expect(frame.locator("#signatures")).to_contain_text("DT_FLOAT")
    browser.picture("version")
    frame.get_by_role("link", name="clicks, version 1").click()
    expect(frame.locator("#services")).to_contain_text(
        re.compile(r"previous of clicks\s+The service answers with version 2")
    )


@pytest.mark.slow
def test_the_endpoint_link_of_a_version_that_was_put_there_by_hand_leads_to_a_request(airflow, browser, tmp_path, made):
    extra = json.dumps({"workspace": str(tmp_path)})
    airflow.call("connections", {"connection_id": "a_serving_one", "conn_type": "tfsub_local", "extra": extra})
    airflow.workspaces.append(tmp_path)
    shutil.copytree(made / "double", tmp_path / "models" / "by_hand" / "1")
    run = airflow.trigger("served_by_hand")
    assert run.end() == {"serve": ("success", 1)}
    browser.open(run.links("serve")["Endpoint"])
    expect(browser.page.locator("#services")).to_contain_text("/v1/models/by_hand:predict")
