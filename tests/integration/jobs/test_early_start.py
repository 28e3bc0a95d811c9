"""A script's first imports run while its input is staged and its peers come, and nothing else of it does."""

import ast
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from airflow_tfsub.errors import JobFailed
from airflow_tfsub.remote.agent.job.early_start import can_start_early
from airflow_tfsub.remote.programs.training.early_start import first_statements
from tests.harness.support import eventually

# It stands for TensorFlow, and notes what it finds at its import.
LIBRARY = """
import os, pathlib
pathlib.Path(os.environ["NOTE"]).write_text(f"{os.environ.get('TF_CONFIG')} {os.environ.get('LEVEL')}")
"""
SCRIPT = """
'''A docstring.'''
import gc, json, os, sys
os.environ["LEVEL"] = "2"
import tqdm
print(open(sys.argv[1] + "/rows").read(), json.loads(os.environ["TF_CONFIG"])["task"]["type"])
print(__name__, sys.path.count(sys.path[0]), gc.isenabled(), "TFSUB_EARLY_START" in os.environ)
"""


@pytest.fixture
def job(tmp_path):
    """The arguments of a job whose input is a pipe, so that its staging lasts until the test feeds that."""
    for name, text in {"site/tqdm.py": LIBRARY, "code/train.py": SCRIPT}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (tmp_path / "input").mkdir()
    os.mkfifo(tmp_path / "input" / "rows")
    paths = {"code": str(tmp_path / "code"), "input_path": str(tmp_path / "input"), "staging": "copy"}
    env = {"PYTHONPATH": str(tmp_path / "site"), "NOTE": str(tmp_path / "note")}
    return {**paths, "env": env, "command": "python train.py %input_path%"}


def feed(tmp_path):
    threading.Thread(target=(tmp_path / "input" / "rows").write_text, args=("all rows",), daemon=True).start()


def test_imports_come_before_the_input_and_the_script_after_it(jobs, job, tmp_path):
    run, note = jobs.start(**job), tmp_path / "note"
    assert eventually(lambda: note.exists() and note.read_text()) == "None 2"
    feed(tmp_path)
    assert run.wait().said("worker-0") == ["all rows worker", "__main__ 1 True False"]


def test_the_wait_for_the_input_is_not_part_of_the_usage(jobs, job, tmp_path):
    run = jobs.start(**job)
    eventually((tmp_path / "note").exists)
    time.sleep(1)
    feed(tmp_path)
    report = run.wait().report("worker-0")
    assert report.usage["seconds"] < report.heartbeat - report.started_at + 0.5


def test_an_environment_with_an_old_python_starts_after_its_input(jobs, job, tmp_path):
    python = tmp_path / "old" / "bin" / "python"
    python.parent.mkdir(parents=True)
    # It passes over sitecustomize, and so waits no more than Python 3.7 does.
    python.write_text(f'#!/bin/sh\ncase "$*" in *version_info*) exit 1;; esac\nexec {sys.executable} -I "$@"\n')
    python.chmod(0o755)
    (tmp_path / "code" / "train.py").write_text("import sys; print(open(sys.argv[1] + '/rows').read())")
    feed(tmp_path)
    run = jobs.run(**job, environment=shutil.make_archive(tmp_path / "old", "gztar", tmp_path / "old"))
    assert run.said("worker-0") == ["all rows"]


def test_a_file_that_only_a_librarys_reference_cycle_holds_is_flushed_at_the_exit(jobs, job, tmp_path):
    (tmp_path / "site" / "tqdm.py").write_text("class Bar:\n    def __del__(self): print('flushed')\nBar.last = Bar()")
    feed(tmp_path)
    assert jobs.run(**job).said("worker-0")[-1] == "flushed"


def test_an_import_that_fails_reads_as_the_scripts_own_traceback(jobs, job, tmp_path):
    (tmp_path / "site" / "tqdm.py").write_text("import absent")
    feed(tmp_path)
    with pytest.raises(JobFailed, match=r"(?s)train.py\", line 5.*No module named 'absent'") as error:
        jobs.run(**job)
    assert "early_start" not in str(error.value)


def test_a_script_never_runs_if_its_staging_fails(jobs, job, tmp_path):
    (tmp_path / "input" / "rows").unlink()
    (tmp_path / "input" / ".tfsub-leaving").touch()
    run = jobs.start(**job)
    with pytest.raises(JobFailed, match="is being replaced"):
        run.wait()
    assert [line for line in run.said("worker-0") if not line.startswith("tfsub:")] == []
    jobs.assert_nothing_runs()


def test_a_python_that_does_not_wait_is_no_success(jobs, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [site] = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "own.pth").write_text("import sys; sys.modules['sitecustomize'] = sys")
    python = str(tmp_path / "venv" / "bin" / "python")
    with pytest.raises(JobFailed, match=r"passes over sitecustomize.*`exec python train.py`"):
        jobs.run("", python=python)
    assert jobs.run("print(1)", python=python, command="exec python script.py").said("worker-0") == ["1"]


@pytest.mark.parametrize(
    ("command", "is_early"),
    [
        ("python train.py --data '%input_path%' \\\n  --rate 0.1", True),
        (["python3", "-u", "src/train.py", "a; b"], True),
        *((f"python train.py {rest}", False) for rest in ("%input_path%/*", "$(ls x)", "< x", "&& ls", "\nls x")),
        *((f"python {flag} train.py", False) for flag in ("-I", "-S", "-E", "-m")),
        ("python train.py --ps %ps_hosts%", False),
        ("ls x; python train.py", False),
        ("/usr/bin/python train.py", False),
    ],
)
def test_only_a_plain_command_starts_early(command, is_early):
    assert can_start_early(command, {}) == is_early
    assert not can_start_early(command, {"PATH": "/bin"})
    for name in ("worker_hosts", "input_path", "inputs.lib", "checkpoint_path"):
        assert not can_start_early(command, {"PYTHONPATH": f"%{name}%/src"})
    assert can_start_early(command, {"LOGS": "%log_dir%"}) == is_early


@pytest.mark.parametrize(
    ("source", "early"),
    [
        ("import os, tensorflow as tf\nprint(1)\nimport keras", ["import os, tensorflow as tf"]),
        ("from model import build\nimport numpy", ["import keras"]),
        ("import os\nimport company\nimport keras", ["import os"]),
        ("import os\nos.environ['A'] = os.listdir()[0]\nimport keras", ["import os"]),
        ("import os\nos.environ[input()] = 'b'\nimport keras", ["import os"]),
        ("import os\nos.environ['A'] += 'b'\nimport keras", ["import os"]),
        ("import random\nimport keras", []),
        ("from . import keras", []),
        ("import train", []),
        ("import keras\n(", []),
    ],
)
def test_only_known_libraries_and_constant_variables_come_early(tmp_path, source, early):
    for name, text in {"train": source, "model": "import keras\nROWS = open('x')", "random": "open('x')"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert [ast.unparse(each) for _, each in first_statements(f"{tmp_path}/train.py", str(tmp_path))] == early
