"""The TensorFlow tab and a task's links, in a browser."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from airflow_tfsub.models.metrics import format_metric
from tests.harness.browser import TIME_ZONE, fetch
from tests.harness.support import bearer, eventually, http

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.timeout(600)]
MARKUP = "<img src=x onerror=alert(1)>"


def test_a_scheduled_retraining_shows_its_job_after_it_is_gone_and_its_model_in_service(airflow, browser):
    run = airflow.first_run("retrain_digits")
    assert (set(run.end().values()), run.id.startswith("scheduled")) == ({("success", 1)}, True)
    browser.open_tab(run, "train")
    expect(browser.row("worker-1")).to_have_text(re.compile(r"succeeded\s+\S+\s+0\s+exited with code 0"))
    stages = browser.row("worker-1").locator("rect").evaluate_all("all => all.map(each => each.className.baseVal)")
    assert stages == ["queued", "staging", "training", "upload"]
    expect(browser.frame.get_by_role("img", name="loss").locator("circle")).to_have_count(12)
    expect(browser.frame.locator(".metrics")).to_contain_text(format_metric(run.result("train")["metrics"]["accuracy"]))
    browser.picture("job")

    browser.open(run.links("serve")["Endpoint"])
    expect(browser.page.locator(".evaluation")).to_contain_text("log_loss")
    browser.page.context.grant_permissions(["clipboard-read"])
    browser.page.locator("#services").get_by_role("button", name="Copy").click()
    command = browser.page.evaluate("navigator.clipboard.readText()")
    env = airflow.env | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    assert '"outputs"' in subprocess.check_output(["bash", "-c", command], env=env, text=True)

    browser.open_models("tfsub_default")
    expect(browser.row("served by digits")).to_contain_text("passed accuracy >= 0.95 and >= served - 0.01")
    browser.row("served by digits").get_by_role("link", name="retrain_digits").click()
    expect(browser.page).to_have_url(re.compile("/dags/retrain_digits/runs/scheduled"))


def test_the_tab_follows_a_job_to_its_diagnosis_and_is_only_for_its_dags_readers(airflow, browser, tmp_path):
    airflow.call("variables", {"key": "my_secret", "value": "planted-value"})
    run = airflow.trigger("private_job", tmp_path)
    browser.open_tab(run, "train")
    expect(browser.row("worker-1").locator(".badge")).to_have_text("training")
    expect(browser.frame.locator("figcaption")).to_contain_text(["loss", MARKUP])
    board = eventually(lambda: run.links("train").get("TensorBoard"), interval=0.5)
    assert run.task("train")["state"] == "deferred"
    with browser.page.context.expect_page() as opened:
        browser.frame.get_by_role("link", name="TensorBoard").click()
    expect(opened.value).to_have_title("TensorBoard")
    address = re.match(r"http://[\d.:]+/", opened.value.url)[0]
    assert ("ticket" in opened.value.url, http(address)[0]) == (False, 401)
    opened.value.close()
    assert board.startswith("/tfsub/tensorboard?dag_id=private_job")
    assert [fetch(airflow, user, board)[0] for user in (None, "guest")] == [401, 403]

    (tmp_path / "go").touch()
    expect(browser.frame.locator(".status")).to_have_text("failed")
    expect(browser.row("worker-1").last).to_have_text(re.compile(r"failed\s+\S+\s+1\s+exited with code 3"))
    expect(browser.frame.locator("details[open] pre").first).to_contain_text(f"| {MARKUP} ***")
    expect(browser.frame.locator("img")).to_have_count(0)
    browser.picture("failure")
    # On SQLite, a write through the API while the task stores its last XComs deadlocks Airflow's API server.
    assert run.end() == {"train": ("failed", 1)}
    assert airflow.tfsub("kill", browser.frame.locator("article").get_attribute("id")).returncode == 0
    expect(browser.frame.get_by_role("link", name="TensorBoard")).to_have_count(0)
    assert "TensorBoard has ended" in fetch(airflow, "admin", board)[1]

    task = {"dag_id": "private_job", "run_id": run.id, "task_id": "train"}
    answers = {user: fetch(airflow, user, "job", **task) for user in (None, "guest", "admin")}
    assert [(status, "worker-1" in text) for status, text in answers.values()] == [
        (401, False),
        (403, False),
        (200, True),
    ]
    # A note that leads to this job, in a DAG that the guest may read.
    other = airflow.first_run("sweep_jobs")
    other.end()
    note = airflow.call(f"{run.path}/taskInstances/train/xcomEntries/tfsub_job")["value"]
    airflow.call(f"{other.path}/taskInstances/sweep/xcomEntries", {"key": "tfsub_job", "value": note})
    task = {"dag_id": "sweep_jobs", "run_id": other.id, "task_id": "sweep"}
    assert [fetch(airflow, user, "job", **task)[0] for user in ("guest", "admin")] == [403, 200]


@pytest.mark.slow
def test_a_standing_tensorboard_takes_its_token_from_a_connection_and_opens_by_its_link(airflow, browser, tmp_path):
    first, second = "the-first-of-two-passwords", "the-second-of-two-passwords"
    connection = {"connection_id": "board_token", "conn_type": "generic"}
    airflow.call("connections", {**connection, "password": first})
    run = airflow.trigger("private_board", tmp_path)
    assert run.end() == {"board": ("success", 1)}
    browser.open(run.links("board")["TensorBoard"].lstrip("/"))
    expect(browser.page).to_have_title("TensorBoard")
    url = run.result("board")["endpoints"][0] + "/data/runs"
    assert airflow.tfsub("endpoints", "tensorboard", "--token").stdout == f"{first}\n"

    airflow.call("connections/board_token", {**connection, "password": second}, "PATCH")
    assert "has changed. `tfsub rotate-token" in airflow.tfsub("endpoints", "tensorboard", "--token").stderr
    assert airflow.tfsub("rotate-token", "tensorboard").returncode == 0
    assert [http(url, headers=bearer(each))[0] for each in (first, second, "third")] == [200, 200, 401]
    stored = [file.read_bytes() for file in airflow.workspaces[0].glob("services/**/*") if file.is_file()]
    assert not any(b"two-passwords" in each for each in [*stored, run.log("board").encode()])

    # A later run gives it another folder.
    (tmp_path / "later").mkdir()
    later = airflow.trigger("private_board", tmp_path / "later")
    assert later.end() == {"board": ("success", 1)}
    browser.open(run.links("board")["TensorBoard"])
    expect(browser.page.locator("main")).to_contain_text("no longer shows this task's runs")
    assert airflow.tfsub("stop", "tensorboard").returncode == 0
    browser.open(later.links("board")["TensorBoard"])
    expect(browser.page.locator("main")).to_contain_text("TensorBoard tensorboard is stopped")

    # An XCom that leads to this TensorBoard, in a DAG that the guest may read.
    other = airflow.first_run("sweep_jobs")
    other.end()
    note = airflow.call(f"{run.path}/taskInstances/board/xcomEntries/tfsub_service")["value"]
    airflow.call(f"{other.path}/taskInstances/sweep/xcomEntries", {"key": "tfsub_service", "value": note})
    assert fetch(airflow, "guest", "tensorboard", dag_id="sweep_jobs", run_id=other.id, task_id="sweep")[0] == 403


def test_the_tab_follows_a_retry_and_a_clear_and_keeps_every_tries_job(airflow, browser, tmp_path):
    run, frame = airflow.trigger("private_cleared", tmp_path), browser.frame
    browser.open_tab(run, "train")
    expect(browser.row("worker-0")).to_have_text(re.compile(r"training[\s\S]*\d+ of 1,024 MB\s+\d\.\d of 2 vcores"))
    expect(frame.locator(".hyperparameters")).to_have_text(re.compile(r"rate0.01\s*layers\[64, 32\]"))
    # A word that is selected neither stops the page nor is lost.
    frame.locator(".hyperparameters dt").first.dblclick()
    (tmp_path / "go").touch()
    expect(frame.locator("summary")).to_have_text(
        ["Try 2, attempt 2: ReplicaFailed", "Try 1, attempt 1: ReplicaFailed"]
    )
    expect(frame.locator(".status")).to_have_text("failed")
    assert frame.locator("html").evaluate("() => getSelection().toString()") == "rate"
    host = re.escape(socket.gethostname())
    expect(browser.row("worker-0")).to_have_text(
        re.compile(rf"stopped\s+{host}\s+1\s+was stopped because worker-1 failed")
    )
    expect(browser.row("worker-1").last).to_have_text(re.compile(rf"failed\s+{host}\s"))
    expect(frame.locator("pre").first).to_contain_text(re.compile(f"worker-1 on {host} "))

    assert run.end() == {"train": ("failed", 2)}
    (tmp_path / "well").touch()
    browser.page.get_by_role("button", name="shift+c to clear").click()
    browser.page.get_by_role("button", name="Confirm").click()
    expect(frame.locator("article h2")).to_have_text(["Try 3", "Tries 1, 2"])
    expect(frame.locator(".status")).to_have_text(["succeeded", "failed"])
    new, old = (frame.locator("article").nth(number) for number in range(2))
    expect(new).to_contain_text("this job started without the checkpoint of job")
    expect(old.locator("summary")).to_have_count(2)

    labels = {"tiny": ["8.396e-10", "9e-10"], "signed": ["-0.0001234", "0.5"], "one_epoch": ["0.99999", "0.99999"]}
    for name, (lowest, highest) in labels.items():
        chart = old.get_by_role("img", name=name)
        shown = chart.locator(".level").evaluate_all(
            "all => all.map(each => [each.textContent, each.getBBox().x >= 0])"
        )
        assert (shown[0], shown[-1]) == ([lowest, True], [highest, True])
    expect(new.get_by_role("img", name="one_epoch").locator("circle")).to_have_count(1)
    expect(new.locator(".metrics")).to_contain_text("0.99999")
    browser.picture("cleared")

    started = datetime.fromisoformat(new.locator("[data-time]").get_attribute("data-time"))
    expect(new.locator("[data-time]")).to_have_text(f"{started.astimezone(ZoneInfo(TIME_ZONE)):%Y-%m-%d %H:%M}")
    browser.page.evaluate("""localStorage.setItem("timezone", '"America/Lima"')""")
    expect(new.locator("[data-time]")).to_have_text(f"{started.astimezone(ZoneInfo('America/Lima')):%Y-%m-%d %H:%M}")
    assert run.end() == {"train": ("success", 3)}


def test_a_failure_before_the_launch_is_shown_with_its_cure(airflow, browser):
    run = airflow.trigger("unlaunched")
    assert set(run.end().values()) == {("failed", 1)}
    for task, text in {
        "connection": r'SpecError.*no connection "absent". Create it',
        "requirement": "absent-1.0",
        "serve": "no_such_model",
    }.items():
        browser.open_tab(run, task)
        expect(browser.frame.locator("#error")).to_contain_text(re.compile(f"Try 1 failed:.*{text}", re.DOTALL))


@pytest.mark.slow
def test_another_connection_of_the_dag_that_cannot_be_read_does_not_hide_the_error(airflow, browser):
    airflow.call("variables", {"key": "tfsub_dags_on.a_lost_one", "value": "unlaunched"})
    run = airflow.trigger("unlaunched")
    run.end()
    # Only a task with an earlier try looks on the DAG's other connections.
    run.clear("requirement")
    assert run.end()["requirement"] == ("failed", 2)
    browser.open_tab(run, "requirement")
    expect(browser.frame.locator("#error")).to_contain_text("absent-1.0")
    expect(browser.frame.locator("main")).to_contain_text("Connection a_lost_one cannot be read")


@pytest.mark.slow
def test_a_job_that_nobody_waits_for_shows_its_own_state_and_only_its_own_curves(airflow, browser, tmp_path):
    run = airflow.trigger("unwaited", tmp_path)
    assert set(run.end().values()) == {("success", 1)}
    name = run.result("train", 0)["job"]
    browser.open(f"dags/unwaited/runs/{run.id}/plugin/trials")
    expect(browser.frame.locator("tbody .badge")).to_have_text("failing")
    assert airflow.tfsub("kill", name).returncode == 0
    expect(browser.frame.locator("tbody .badge")).to_have_text("failed")
    browser.frame.get_by_role("link", name="0", exact=True).click()
    expect(browser.frame.locator("#task")).to_contain_text("did not wait for it")
    expect(browser.frame.locator("figcaption b")).to_have_text(["7"])

    # A later job writes to the same log_dir.
    (tmp_path / "logs" / "metrics.json").write_text('{"loss": [1]}')
    os.utime(tmp_path / "logs" / "metrics.json", (time.time() + 60,) * 2)
    expect(browser.frame.locator("figcaption b")).to_have_count(0)
    shutil.rmtree(airflow.workspaces[0] / "jobs" / name)
    expect(browser.frame.locator("#task")).to_contain_text(f"has no job {name}")
