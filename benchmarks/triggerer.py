"""A real triggerer. Its tasks are deferred by writing to its database, since workers would need half an hour."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys
from pathlib import Path
from typing import Any

from airflow_tfsub.triggers.waiters import JobWaiter
from tests.harness.airflow import Airflow
from tests.harness.support import Run, eventually

Trigger = tuple[str, dict[str, Any]]
# About what the 32 workers of a default Airflow can submit.
DEFERRALS_A_SECOND = 10
DAG = """
from airflow.sdk import DAG
from airflow_tfsub import TFTrainOperator

with DAG("many", is_paused_upon_creation=True):
    TFTrainOperator.partial(task_id="train").expand(command=["true"] * {tasks})
"""
DEFER = """
import json, sys, time
from airflow.models import TaskInstance, Trigger
from airflow.utils.session import create_session

began = time.monotonic()
for second, batch in enumerate(json.load(sys.stdin)):
    time.sleep(max(0, began + second - time.monotonic()))
    with create_session() as session:
        tasks = session.query(TaskInstance).filter(TaskInstance.map_index.in_([index for index, _ in batch]))
        for task, (_, (path, arguments)) in zip(tasks.order_by(TaskInstance.map_index).all(), batch):
            session.add(trigger := Trigger(path, arguments))
            session.flush()
            task.state, task.trigger_id, task.next_method = "deferred", trigger.id, "execute_complete"
"""


def trigger_of(run: Run) -> Trigger:
    watch = JobWaiter(conn_id="tfsub_default", job=run.job.name, watcher="try")
    return "airflow_tfsub.triggers.watch.WatchTrigger", {"watch": watch.to_json()}


class Triggerer(contextlib.ExitStack):
    def __init__(self, home: Path, tasks: int, env: dict[str, str]) -> None:
        super().__init__()
        (home / "dags").mkdir(parents=True)
        (home / "dags" / "many.py").write_text(DAG.format(tasks=tasks))
        self.airflow, self._count = Airflow(home), 0
        self.airflow.env |= {"AIRFLOW__CORE__DAGS_FOLDER": str(home / "dags"), **env}
        self.airflow.env["AIRFLOW__TRIGGERER__BLOCKED_MAIN_THREAD_WARNING_THRESHOLD"] = "0.11"
        for limit in ("TRIGGERER__CAPACITY", "CORE__MAX_MAP_LENGTH"):
            self.airflow.env[f"AIRFLOW__{limit}"] = str(max(tasks, 1000))
        self.callback(self.airflow.stop)
        self.airflow.start()
        self.airflow.trigger("many", home)
        self.restart()

    def restart(self) -> None:
        """Stop all of Airflow, and start a triggerer alone, without the earlier logs."""
        self.airflow.stop()
        for log in (self.airflow.home / "triggerer.log", *self.logs()):
            log.unlink()
        self.airflow.start_server("triggerer")

    def wait_for(self, text: str) -> None:
        """Wait until each deferred task has logged this."""
        found: set[Path] = set()

        def have_all() -> bool:
            found.update([file for file in self.logs() if file not in found and text in file.read_text()])
            return len(found) == self._count

        eventually(have_all, 1800, 15)

    def defer(self, triggers: list[Trigger]) -> None:
        """And wait until they all run."""
        numbered = list(enumerate(triggers, self._count))
        batches = [numbered[at : at + DEFERRALS_A_SECOND] for at in range(0, len(numbered), DEFERRALS_A_SECOND)]
        given = json.dumps(batches).encode()
        subprocess.run([sys.executable, "-c", DEFER], input=given, env=self.airflow.env, check=True)
        self._count += len(triggers)
        self.wait_for("starting")

    def logs(self) -> list[Path]:
        return list(self.airflow.home.glob("logs/dag_id=many/**/*.log"))

    def deferred(self) -> int:
        with contextlib.closing(sqlite3.connect(self.airflow.home / "airflow.db", timeout=60)) as database:
            return int(database.execute("select count(*) from task_instance where state = 'deferred'").fetchone()[0])

    def megabytes(self) -> float:
        server = self.airflow.servers["triggerer"]
        return sum(each.memory_info().rss for each in (server, *server.children(recursive=True))) / 2**20

    def blocks(self) -> list[float]:
        """For how long its event loop was blocked. Airflow's watchdog counts its own sleep of 0.1 s too."""
        log = (self.airflow.home / "triggerer.log").read_text()
        return [float(each) - 0.1 for each in re.findall(r"blocked for ([\d.]+) seconds", log)]
