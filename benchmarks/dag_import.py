"""Importing the example DAG, with its four tasks, over a DAG with one BashOperator. Each in a new process."""

import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import ROOT, environment, ratios

TARGETS = {"times a DAG with one BashOperator": 1.1}
BASH_DAG = """
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

with DAG("bash", schedule="@daily"):
    BashOperator(task_id="one", bash_command="true")
"""


def measure(folder: Path) -> list[float]:
    (folder / "bash_dag.py").write_text(BASH_DAG)

    def load(path: Path) -> None:
        subprocess.run([sys.executable, path], env=environment(folder), check=True, capture_output=True)

    return ratios(
        21, bash=lambda: load(folder / "bash_dag.py"), tfsub=lambda: load(ROOT / "dags" / "retrain_digits.py")
    )
