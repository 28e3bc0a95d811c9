"""One cell of the matrix. Its evidence is the cluster's word and what the script leaves in the case's folder."""

import contextlib
import json
import re
import time
import uuid

from tests.clusters.faults.testbeds import TESTBEDS
from tests.harness.support import eventually, processes_with

WAITING = {"blocking": "running", "deferred": "deferred"}
GONE_SECONDS = 30


class Case(contextlib.ExitStack):
    def __init__(self, matrix):
        super().__init__()
        self.matrix, self.airflow, self.name = matrix, matrix.airflow, f"case-{uuid.uuid4().hex[:8]}"
        self.testbed, self.seen, self.at_most, self.task = None, set(), 1, "train"

    def another(self):
        return self.enter_context(Case(self.matrix))

    def connect(self, *needs, password=None):
        folder = self.matrix.folder / self.name
        folder.mkdir()
        self.testbed = self.enter_context(TESTBEDS[self.matrix.backend](folder, needs))
        self.folder, self.store = self.testbed.folder, self.testbed.cluster.workspace.store
        self.connections = self.testbed.connections(self.name, password)
        self.add_connections(self.airflow)
        # A case that fails must not leave its script running beside the others.
        self.callback(self.finish)
        return self

    def add_connections(self, airflow):
        for name, fields in self.connections.items():
            airflow.call("connections", {**fields, "connection_id": name, "extra": json.dumps(fields.get("extra", {}))})

    def trigger(self, dag, run_id=None, **conf):
        if not self.testbed:
            self.connect()
        self.run = self.airflow.trigger(dag, self.folder, run_id, conn=self.name, **conf)
        return self

    def begin(self, dag, mode, **conf):
        return self.trigger(f"{dag}_{mode}", **conf).until_followed(mode)

    def until(self, check, seconds=280):
        """And meanwhile the cluster never has more jobs than it should."""

        def watched():
            assert len(self.jobs() - self.testbed.leaving()) <= self.at_most
            return check()

        return eventually(watched, seconds, 1)

    def until_followed(self, mode, starts=1):
        """By the task or by its trigger, which has relayed a line."""
        self.until(lambda: len(self.starts) >= starts)
        self.run.until("train", WAITING[mode])
        told = self.log.count("] tick")
        self.until(lambda: self.log.count("] tick") > told)
        return self

    def jobs(self):
        live = self.testbed.jobs()
        self.seen |= live
        return live

    def processes(self):
        return processes_with(f"CASE={self.folder}\0")

    @property
    def starts(self):
        file = self.folder / "starts"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def log(self):
        return self.run.log(self.task)

    def finish(self, exit_code=0):
        (self.folder / "go.draft").write_text(str(exit_code))
        (self.folder / "go.draft").replace(self.folder / "go")
        return self

    def assert_gone(self, seconds=GONE_SECONDS):
        self.until(lambda: not self.jobs() and not self.processes(), seconds)
        assert not (self.folder / "overlap").exists()

    def assert_ends(self, state, tries=1, starts=1):
        self.until(lambda: self.airflow.call(self.run.path)["state"] in ("success", "failed"))
        assert self.run.end() == {"train": (state, tries)}
        self.assert_gone()
        assert len(self.starts) == starts
        if state == "success":
            assert self.weights(self.run.result("train")).endswith(f" of start {starts}")

    def assert_each_line_once(self):
        ticks = sorted(map(int, re.findall(r"\[worker-0\] tick (\d+)\.", self.log)))
        assert (ticks, self.log.count("[worker-0] done")) == (list(range(len(ticks))), 1)

    def weights(self, result):
        return self.store.read(f"{result['saved_model_path']}/weights").decode()

    @contextlib.contextmanager
    def silenced(self):
        """The script says nothing, and all that it has said is relayed."""
        (self.folder / "hang").touch()
        time.sleep(6)
        yield
        (self.folder / "hang").unlink()

    @contextlib.contextmanager
    def resting(self):
        """Another case may use the machine meanwhile."""
        self.matrix.places.release()
        try:
            yield
        finally:
            self.matrix.places.acquire()
