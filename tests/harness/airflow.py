"""A real Airflow (API server, scheduler, DAG processor and triggerer) on loopback, driven through its REST API."""

import json
import os
import re
import secrets
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.harness.support import DIGITS, ROOT, eventually, http, reserved_port

SERVERS = {
    "api-server": [],
    "scheduler": ["--skip-serve-logs"],
    "dag-processor": [],
    "triggerer": ["--skip-serve-logs"],
}


class Airflow:
    def __init__(self, home, pace=0.5):
        self.pace, port = pace, reserved_port()
        self.home, self.url, self.servers, self.headers = home, f"http://127.0.0.1:{port}", {}, {}
        self.login = None  # a user's name and password, where not all are admins
        self.workspaces = [home / "tfsub", home / "elsewhere"]
        settings = {
            "CORE__DAGS_FOLDER": ROOT / "tests" / "e2e" / "dags",
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__PARALLELISM": 3,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 120,
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            # On a busy machine, a process may hold the lock for longer than SQLite's own 5 s.
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db?timeout=60",
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
            "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": 180,
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.7,
            "WORKERS__MIN_HEARTBEAT_INTERVAL": 2,
        }
        self.env = {**os.environ, "AIRFLOW_HOME": str(home), "DIGITS": str(DIGITS), "NO_PROXY": "127.0.0.1"}
        self.env.update({f"AIRFLOW__{name}": str(value) for name, value in settings.items()})

    def start(self):
        subprocess.run(
            [sys.executable, "-m", "airflow", "db", "migrate"], env=self.env, check=True, capture_output=True
        )
        self.start_servers()
        extra = json.dumps({"workspace": str(self.workspaces[1]), "python": None, "enforce_memory": True})
        self.call("connections", {"connection_id": "elsewhere", "conn_type": "tfsub_local", "extra": extra})

        files = list(Path(self.env["AIRFLOW__CORE__DAGS_FOLDER"]).glob("*.py"))

        def parsed():
            assert not (errors := self.call("importErrors")["import_errors"]), errors
            return len({dag["fileloc"] for dag in self.call("dags")["dags"]}) >= len(files)

        eventually(parsed, 240, 0.5)

    def start_servers(self):
        for name in SERVERS.keys() - {"scheduler"}:
            self.start_server(name)
        self.headers = {"Authorization": f"Bearer {eventually(lambda: self.token(self.login), 240, 0.5)}"}
        # Only now, since a worker soon gives up on an API server that is still starting.
        self.start_server("scheduler")

    def start_server(self, name, kind=None):
        with (self.home / f"{name}.log").open("ab") as log:
            argv = [sys.executable, "-m", "airflow", kind or name, *SERVERS[kind or name]]
            self.servers[name] = psutil.Popen(argv, env=self.env, stdout=log, stderr=log, start_new_session=True)

    def kill_server(self, name):
        server = self.servers.pop(name)
        for each in [server, *server.children(recursive=True)]:
            try:
                each.kill()
            except psutil.NoSuchProcess:
                continue
        server.wait()

    def stop(self):
        for name in list(self.servers):
            self.kill_server(name)

    def tfsub(self, *arguments, **env):
        argv = [Path(sys.executable).with_name("tfsub"), *arguments]
        return subprocess.run(argv, env=self.env | env, capture_output=True, text=True)

    def token(self, login):
        try:
            return http(f"{self.url}/auth/token", login, {"Content-Type": "application/json"})[1]["access_token"]
        except OSError:
            return None

    def call(self, path, body=None, method=None):
        url = self.url + (path if path.startswith("/") else f"/api/v2/{path}")
        status, answer = http(url, body, {**self.headers, "Content-Type": "application/json"}, method)
        assert status < 300, answer
        return answer

    def runs(self, dag):
        return [DagRun(self, dag, run["dag_run_id"]) for run in self.call(f"dags/{dag}/dagRuns")["dag_runs"]]

    def trigger(self, dag, folder, run_id=None, **conf):
        run, conf = DagRun(self, dag, run_id or uuid.uuid4().hex), {**conf, "folder": str(folder)}
        self.call(f"dags/{dag}/dagRuns", {"dag_run_id": run.id, "logical_date": None, "conf": conf})
        return run


class DagRun:
    def __init__(self, airflow, dag, run_id):
        self.airflow, self.dag, self.id, self.path = airflow, dag, run_id, f"dags/{dag}/dagRuns/{run_id}"

    def task(self, name):
        return self.airflow.call(f"{self.path}/taskInstances/{name}")

    def until(self, name, *states):
        eventually(lambda: self.task(name)["state"] in states, 240, self.airflow.pace)
        return self

    def approve(self, name, scheduler_log):
        """Answer an ApprovalOperator that awaits input."""
        # Airflow fails a task that is resumed before its scheduler has heard of the pause. No person is that fast.
        eventually(lambda: re.search(f"executor event .*task_id='{name}'", scheduler_log.read_text()))
        answer = {"chosen_options": ["Approve"], "params_input": {}}
        self.airflow.call(f"{self.path}/taskInstances/{name}/-1/hitlDetails", answer, "PATCH")

    def end(self, seconds=280):
        """Each task's state and number of tries."""
        eventually(lambda: self.airflow.call(self.path)["state"] in ("success", "failed"), seconds, self.airflow.pace)
        tasks = self.airflow.call(f"{self.path}/taskInstances")["task_instances"]
        return {task["task_id"]: (task["state"], task["try_number"]) for task in tasks}

    def result(self, name, index=-1):
        path = f"{self.path}/taskInstances/{name}/xcomEntries/return_value?map_index={index}"
        return self.airflow.call(path)["value"]

    def links(self, name):
        return {
            title: url
            for title, url in self.airflow.call(f"{self.path}/taskInstances/{name}/links")["extra_links"].items()
            if url
        }

    def log(self, name):
        """All that the task's log files hold, the triggerer's included, with each error as `Class: message`."""
        files = self.airflow.home.glob(f"logs/dag_id={self.dag[-99:]}/run_id={self.id[-99:]}/task_id={name}/**/*.log")
        lines = []
        for entry in (json.loads(line) for file in sorted(files) for line in file.read_text().split("\n")[:-1]):
            lines += [entry["event"], *(f"{e['exc_type']}: {e['exc_value']}" for e in entry.get("error_detail", []))]
        return "\n".join(lines)

    def until_logged(self, name, text, times=1):
        eventually(lambda: self.log(name).count(text) >= times, 240, 0.2)
        return self

    def clear(self, name):
        body = {"dag_run_id": self.id, "task_ids": [name], "dry_run": False, "only_failed": False}
        self.airflow.call(f"dags/{self.dag}/clearTaskInstances", body)

    def mark(self, name, state):
        self.airflow.call(f"{self.path}/taskInstances/{name}", {"new_state": state}, "PATCH")
