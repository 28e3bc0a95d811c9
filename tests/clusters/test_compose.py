"""docker-compose.yaml, without a Docker engine: its services' commands and settings run on this machine's programs."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.harness import tools
from tests.harness.airflow import Airflow
from tests.harness.hadoop.settings import JVM_FLAGS
from tests.harness.postgres import postgres
from tests.harness.support import ROOT, eventually, http

pytestmark = pytest.mark.compose
# What Hadoop's launch scripts do, for its jars from Maven.
HADOOP = f"""#!/bin/bash
case $1 in
    namenode) class=hdfs.server.namenode.NameNode ;;
    datanode) class=hdfs.server.datanode.DataNode ;;
    dfs) class=fs.FsShell ;;
    resourcemanager) class=yarn.server.resourcemanager.ResourceManager HADOOP_OPTS=$YARN_RESOURCEMANAGER_OPTS ;;
    nodemanager) class=yarn.server.nodemanager.NodeManager ;;
esac
class=${{class:+org.apache.hadoop.$class}}
flags="{" ".join(JVM_FLAGS)}"
exec java $flags -Xmx$HADOOP_HEAPSIZE_MAX $HADOOP_OPTS -cp "$HADOOP_CONF_DIR:$JARS/*" ${{class:-$1}} "${{@:2}}"
"""


def services(*flags):
    argv = [tools.COMPOSE, *flags, "config", "--format", "json"]
    return json.loads(subprocess.check_output(argv, cwd=ROOT, text=True).replace("$$", "$"))["services"]


def test_it_is_valid_binds_loopback_and_holds_no_password():
    every = services("--profile", "hadoop")
    assert set(every) - set(services()) == {"hadoop"}
    assert {port["host_ip"] for each in every.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    names = [name for each in every.values() for name in each.get("environment", ())]
    assert [name for name in names if re.search("PASSWORD|SECRET|KEY", name)] == ["POSTGRES_PASSWORD_FILE"]
    copied = re.findall(r"^COPY \S+ (.*) \S+$", (ROOT / "compose" / "airflow.Dockerfile").read_text(), re.MULTILINE)
    assert set(" ".join(copied).split()) == set(
        re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    )


class Host(contextlib.ExitStack):
    """The containers' folders lie in `root`, and their names lead to loopback."""

    def __init__(self, root):
        super().__init__()
        self.root, self.services = root, services("--profile", "hadoop")
        self.env = {**os.environ, "NO_PROXY": "*", "JARS": str(tools.CACHE / "hadoop" / "jars")}
        self.env["PATH"] = os.pathsep.join([str(root / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env.setdefault("JAVA_HOME", str(Path(shutil.which("java")).resolve().parents[1]))
        for folder in ("bin", "run/tfsub", "opt/airflow", "opt/hadoop/share/hadoop"):
            (root / folder).mkdir(parents=True)
        (root / "opt/examples").symlink_to(ROOT / "dags")
        (root / "opt/hadoop/share/hadoop/common").symlink_to(self.env["JARS"])
        (root / "hosts").write_text("127.0.0.1 hadoop postgres localhost\n")
        for name in ("hadoop", "hdfs", "yarn"):
            (root / "bin" / name).write_text(HADOOP)
            (root / "bin" / name).chmod(0o755)
        # HDFS does not start without its pages' folders, and its jar lacks them.
        for pages in ("hdfs", "datanode", "static"):
            (root / "opt/cluster/webapps" / pages).mkdir(parents=True)
        for file in (ROOT / "compose" / "hadoop").iterdir():
            (root / "opt/cluster" / file.name).write_text(self.here(file.read_text()))

    def here(self, text):
        text = text.replace("/opt/tensorflow/bin/python", sys.executable).replace(
            "proxyuser.hadoop.", "proxyuser.root."
        )
        return re.sub(r"(/opt/|/run/tfsub|/data/)", rf"{self.root}\1", text)

    def argv(self, service, *command):
        given = self.services[service]
        env = [f"{name}={value}" for name, value in given.get("environment", {}).items()]
        script = f'hostname hadoop && mount --bind {self.root}/hosts /etc/hosts && exec "$@"'
        words = map(self.here, ["env", *env, *(command or given.get("entrypoint") or given["command"])])
        return ["unshare", "--uts", "--mount", "sh", "-c", script, "sh", *words]

    def run(self, service, *command):
        return subprocess.run(self.argv(service, *command), env=self.env, capture_output=True, text=True)

    def start(self, service):
        log = self.enter_context((self.root / f"{service}.log").open("w"))
        return psutil.Popen(self.argv(service), env=self.env, stdout=log, stderr=log)

    def until_healthy(self, service):
        eventually(lambda: not self.run(service, *self.services[service]["healthcheck"]["test"][1:]).returncode, 240, 2)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_its_commands_bring_up_an_airflow_that_trains_on_its_hadoop(tmp_path):
    airflow = Airflow(tmp_path / "opt/airflow", pace=1)
    with Host(tmp_path) as host:
        passwords = []
        for _ in range(2):
            host.run("password").check_returncode()
            passwords.append((tmp_path / "run/tfsub/password").read_text())
        assert (len(set(passwords)), len(passwords[0])) == (1, 48)
        host.enter_context(postgres(tmp_path / "database", 5432, tmp_path / "run/tfsub/password"))
        host.callback(airflow.stop)
        for name in ("hadoop", "airflow"):
            airflow.servers[name] = host.start(name)
        for name in ("hadoop", "airflow"):
            host.until_healthy(name)

        doctor = host.run("airflow", "tfsub", "doctor", "--conn", "hadoop")
        assert doctor.returncode == 0, doctor.stdout
        airflow.url = "http://127.0.0.1:8080"
        assert http(f"{airflow.url}/api/v2/dags")[0] == 401
        password = json.loads((airflow.home / "simple_auth_manager_passwords.json.generated").read_text())["admin"]
        airflow.headers = {"Authorization": f"Bearer {airflow.token({'username': 'admin', 'password': password})}"}
        eventually(lambda: "train_on_request" in str(airflow.call("dags")), interval=1)
        airflow.call("dags/train_on_request", {"is_paused": False}, "PATCH")
        run = airflow.trigger("train_on_request", "", cluster="hadoop", epochs=2)
        assert eventually(lambda: run.links("prepare"), interval=1)["YARN application"].startswith(
            "http://hadoop:8088/"
        )
        run.until("approve", "awaiting_input", "upstream_failed").approve("approve", tmp_path / "airflow.log")
        run.until("export", "success", "failed", "upstream_failed")
        assert run.result("export")["uri"] == "hdfs:///user/airflow/tfsub/models/requested_digits/1"
