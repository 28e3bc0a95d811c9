"""The manual says what the code does. Its whole DAGs are in the Airflow of tests/e2e/examples."""

import ast
import inspect
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from airflow.sdk import DAG, task

from airflow_tfsub import ModelPredictHook, cli, errors
from airflow_tfsub.provider_info import get_provider_info
from benchmarks import figures
from tests.harness.manual import PAGES, blocks, text_of
from tests.harness.reference import TASKS
from tests.harness.support import ROOT

EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(program):
    text = "\n".join(block for page in PAGES for block in blocks(page.read_text(), "sh")).replace("\\\n", " ")
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith(f"{program} ")]


@EACH_PAGE
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("example", blocks(text_of("serving"), "python"), ids=["hook", "own server"])
def test_a_part_of_a_dag_makes_its_tasks(example):
    with DAG("example") as dag:
        train = TASKS["TFTrainOperator"](task_id="train", command="true", resources="memory=1G")
        exec(example, {**TASKS, "task": task, "ModelPredictHook": ModelPredictHook, "train": train, "fit": train})
    assert dag.get_task("serve").upstream_task_ids == {"export"}


@pytest.mark.parametrize(
    ("guide", "file"), [("feed-from-spark", "dags/spark_clicks.py"), ("operate", "dags/sweep_jobs.py")]
)
def test_a_guide_quotes_its_example_as_it_is(guide, file):
    assert blocks(text_of(f"guides/{guide}"), "python")[0] == f"# {file}\n{(ROOT / file).read_text()}"


def test_the_benchmarks_table_and_chart_have_the_stored_figures():
    assert {path: path.read_text() for path in figures.generated()} == figures.generated()


def test_the_job_file_and_submarines_flags_render(tmp_path, capsys):
    (tmp_path / "digits").symlink_to(ROOT / "dags" / "digits")
    (tmp_path / "job.yaml").write_text(blocks(text_of("reference"), "yaml")[0])
    [flags] = [words[3:] for words in commands("tfsub") if "--num_workers" in words]
    for job in ([str(tmp_path / "job.yaml")], flags):
        assert cli.main(["render", "--backend", "yarn", *job]) == 0
        assert json.loads(capsys.readouterr().out)["components"]


def test_the_commands_exist():
    for words in commands("tfsub"):
        assert not cli._parser().parse_known_args(words)[1] or words[0] == "run"
    assert {words[0] for words in commands("make")} <= set(
        re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    )


@pytest.mark.parametrize("words", [each for each in commands("airflow") if "tfsub_default" in each], ids=lambda w: w[4])
def test_a_connection_is_taken_as_it_is_written(words):
    fields = {flag.removeprefix("--conn-"): value for flag, value in zip(words[3::2], words[4::2], strict=True)}
    given = {"conn_type": fields.pop("type"), **fields}
    storage = {"conn_type": "aws", "login": "KEY", "password": "SECRET"}
    env = os.environ | {"AIRFLOW_CONN_TFSUB_DEFAULT": json.dumps(given), "AIRFLOW_CONN_STORAGE": json.dumps(storage)}
    env["AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT"] = "google-cloud-platform://"
    script = "from airflow_tfsub.cli.connections import connect; print(connect('tfsub_default').workspace.uri)"
    workspace = json.loads(given["extra"]).get("workspace", "hdfs:///user/airflow/tfsub")
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()[-1] == workspace


def test_the_reference_has_every_argument_setting_error_and_flag():
    ours = {each for task in TASKS.values() for each in task.__mro__ if each.__module__.startswith("airflow_tfsub")}
    signatures = [inspect.signature(each.__init__) for each in ours if "__init__" in vars(each)]
    names = {
        each.name
        for signature in signatures
        for each in signature.parameters.values()
        if each.kind == each.KEYWORD_ONLY
    }
    names |= {*TASKS, *get_provider_info()["config"]["tfsub"]["options"]}
    names |= {
        name for name, each in vars(errors).items() if inspect.isclass(each) and issubclass(each, errors.TfsubError)
    }
    for name, command in cli._parser()._subparsers._group_actions[0].choices.items():
        names |= {*name.split("-"), *re.findall(r"--(?!help)(\w+)", command.format_help())}
    assert names - set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`|\n## .*", text_of("reference"))))) == set()


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = set(re.findall(r"[\w/]+/\w+\.py\b", (ROOT / page).read_text()))
    assert len(named) > 5
    assert [name for name in named if not (ROOT / name).exists() and not (ROOT / "airflow_tfsub" / name).exists()] == []


def test_each_message_in_troubleshooting_is_in_the_source():
    nodes = (node for file in (ROOT / "airflow_tfsub").rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    # A docstring is a statement of its own.
    used = (child for node in nodes if not isinstance(node, ast.Expr) for child in ast.iter_child_nodes(node))
    source = "\n".join(node.value for node in used if isinstance(node, ast.Constant) and isinstance(node.value, str))
    messages = re.findall(r"(?m)^\| `([^`]+)`", text_of("troubleshooting"))
    assert len(messages) > 30
    assert [part for message in messages for part in message.split("…") if part not in source] == []
