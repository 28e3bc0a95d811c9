"""One Airflow, with logins and OpenLineage, runs the example DAGs, the manual's and those in `more_examples/`."""

import json
import re
import secrets

import pytest

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.spec.settings import Settings
from tests.harness.airflow import Airflow
from tests.harness.browser import browsing
from tests.harness.manual import PAGES, blocks
from tests.harness.support import ROOT, eventually, take_down


class Examples(Airflow):
    def __init__(self, home):
        super().__init__(home)
        self.passwords = {user: secrets.token_hex(8) for user in ("admin", "guest")}
        self.login = {"username": "admin", "password": self.passwords["admin"]}
        (home / "simple_auth_manager_passwords.json.generated").write_text(json.dumps(self.passwords))
        (home / "dags").mkdir()
        for file in (*(ROOT / "dags").iterdir(), *(ROOT / "tests" / "e2e" / "more_examples").glob("*.py")):
            (home / "dags" / file.name).symlink_to(file)
        for number, example in enumerate(each for page in PAGES for each in blocks(page.read_text(), "python")):
            named = re.match(r"# (dags/\S+)", example)
            if named or "with DAG(" in example:
                file = home / (named[1] if named else f"dags/manual_{number}.py")
                file.parent.mkdir(exist_ok=True)
                # Some guides quote a file in dags/.
                if not file.exists():
                    file.write_text(example.replace('"~/', f'"{home}/'))
        lineage = {"type": "file", "log_file_path": str(home / "lineage.jsonl"), "append": True}
        settings = {
            "CORE__DAGS_FOLDER": home / "dags",
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": True,
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": False,
            "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,guest:viewer",
            "CORE__AUTH_MANAGER": "tests.harness.auth_manager.ByDag",
            "CORE__TEST_CONNECTION": "Enabled",
            "OPENLINEAGE__TRANSPORT": json.dumps(lineage),
        }
        self.env |= {f"AIRFLOW__{name}": str(value) for name, value in settings.items()} | {"PYTHONPATH": str(ROOT)}

    def switch_on(self, dag):
        self.call(f"dags/{dag}", {"is_paused": False}, "PATCH")

    def switch_all_off(self):
        """Or midnight would start the daily ones beside a later test."""
        for dag in self.call("dags?paused=false")["dags"]:
            self.call(f"dags/{dag['dag_id']}", {"is_paused": True}, "PATCH")

    def first_run(self, dag):
        """The one that its schedule makes."""
        self.switch_on(dag)
        return eventually(lambda: self.runs(dag), interval=0.5)[0]

    def trigger(self, dag, folder="", **conf):
        self.switch_on(dag)
        return super().trigger(dag, folder, **conf)

    def lineage_event(self, dag, task):
        """Its COMPLETE event."""

        def find():
            events = map(json.loads, (self.home / "lineage.jsonl").read_text().split("\n")[:-1])
            return [
                each for each in events if (each["job"]["name"], each["eventType"]) == (f"{dag}.{task}", "COMPLETE")
            ]

        return eventually(find, 60, 0.5)[-1]

    def lineage(self, dag, task):
        """The inputs and outputs in that event."""
        event = self.lineage_event(dag, task)
        return [[f"{each['namespace']}:{each['name']}" for each in event[side]] for side in ("inputs", "outputs")]


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    airflow = Examples(tmp_path_factory.mktemp("examples"))
    try:
        airflow.start()
        yield airflow
    finally:
        airflow.stop()


@pytest.fixture
def airflow(servers):
    yield servers
    servers.switch_all_off()
    for workspace in servers.workspaces:
        take_down(open_cluster(LOCAL, {}, Settings(workspace=str(workspace))))


@pytest.fixture
def browser(airflow):
    with browsing(airflow) as browser:
        yield browser
