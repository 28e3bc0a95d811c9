"""The tutorial's and the guides' examples, as the manual has them."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.manual import blocks, text_of

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.timeout(600)]
WELL = ("success", 1)


def succeeded(run):
    assert set(run.end().values()) == {WELL}
    return run


def shell(airflow, page, word):
    """The arguments of a process that runs the page's block of commands that has this word."""
    [commands] = [each for each in blocks(text_of(page), "sh") if word in each]
    env = airflow.env | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    return {"args": ["bash", "-ec", commands], "env": env, "text": True}


def assert_predicts_seven(airflow, page, word):
    said = subprocess.run(**shell(airflow, page, word), check=True, stdout=subprocess.PIPE).stdout
    assert float(re.search(r'"predictions": ?\[\s*\[\s*([\d.]+)', said)[1]) == pytest.approx(7, abs=0.1)


def test_the_tutorials_dag_and_the_commands_after_it(airflow):
    succeeded(airflow.trigger("first"))
    assert_predicts_seven(airflow, "tutorial", "curl")


@pytest.mark.slow
def test_the_tutorials_scripts_run_by_hand(airflow, tmp_path):
    for words in (["rows.py", "data"], ["train.py"]):
        subprocess.run(
            [sys.executable, airflow.home / "dags" / "line" / words[0], *words[1:]], cwd=tmp_path, check=True
        )
    assert (tmp_path / "model" / "saved_model.pb").exists()


@pytest.mark.slow
def test_the_second_night_starts_from_the_first_ones_model(airflow):
    first = succeeded(airflow.first_run("nightly"))
    second = succeeded(airflow.trigger("nightly"))
    starts = [run.result("train")["warm_start"] for run in (first, second)]
    assert (starts, second.result("serve")["version"]) == ([None, {"name": "nightly_line", "version": 1}], 2)


@pytest.mark.slow
def test_tuning_exports_the_best_trial(airflow):
    run = succeeded(airflow.trigger("tune"))
    assert run.result("best")["hyperparameters"] == {"rate": 0.1}
    assert run.result("export")["metrics"] == run.result("train", 2)["metrics"]


@pytest.mark.slow
def test_the_second_evaluation_scores_the_served_version_too(airflow):
    results = [succeeded(airflow.trigger("evaluated")).result("evaluate") for _ in range(2)]
    assert [(each["rows"], each["served_version"]) for each in results] == [(512, None), (512, 1)]


@pytest.mark.slow
def test_a_release_answers_and_the_next_passes_its_canary(airflow):
    assert len(succeeded(airflow.trigger("release")).result("serve")["replicas"]) == 2
    assert_predicts_seven(airflow, "guides/release-safely", "tfsub predict")
    with subprocess.Popen(**shell(airflow, "guides/release-safely", "while"), stdout=subprocess.DEVNULL) as client:
        try:
            assert succeeded(airflow.trigger("release")).result("serve")["canary"]["candidate"]["requests"] >= 10
        finally:
            client.kill()


@pytest.mark.slow
def test_bulk_scores_have_each_row_once(airflow):
    folder = Path(succeeded(airflow.trigger("scores")).result("score")["output_path"])
    rows = [row for file in folder.glob("part-*.csv") for row in list(csv.reader(file.read_text().splitlines()))[1:]]
    assert {file.read_text().partition("\n")[0] for file in folder.glob("part-*")} == {'"x","output_0"'}
    assert len({x for x, _ in rows}) == len(rows) == 512
    assert [float(y) for _, y in rows] == pytest.approx([3 * float(x) + 1 for x, _ in rows], abs=0.05)


@pytest.mark.slow
def test_the_function_exports_a_model(airflow):
    run = airflow.trigger("from_a_function")
    assert (run.end(), run.result("fit")) == ({"fit": WELL, "export": WELL}, {"workers": 2})
