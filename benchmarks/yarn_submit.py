"""The two-worker example on YARN: ours, over a bare service and over skein."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

from airflow_tfsub.backends.cluster import YARN, open_cluster
from airflow_tfsub.jobs.cleanup import wait_for_deletions
from airflow_tfsub.remote.fs.registry import hdfs_path
from airflow_tfsub.spec.settings import Settings
from benchmarks.measuring import ratios
from tests.harness.support import CUSTOM_LOOP, DIGITS, DIGITS_COMMAND, Jobs
from tests.harness.tools import SKEIN
from tests.harness.yarn import Yarn, own_testbed

TARGETS = {"times a bare service": 0.9, "times skein": 0.85}
# One worker on each node, so that fixed ports will do and no name has to be looked up.
RUN = """
index=$([ "$NM_HOST" = node1.yarn.test ] && echo 0 || echo 1)
export HOME=$PWD TF_CONFIG='{"cluster": {"worker": ["node1.yarn.test:2222", "node2.yarn.test:2222"]},
    "task": {"type": "worker", "index": '$index'}}'
exec PYTHON train.py --data . --checkpoints checkpoints --logs logs --export model
"""
THROUGH_SKEIN = """
import json, sys, time, skein
files = json.loads(sys.argv[1])
resources = skein.Resources(2048, 1)
services = {n: skein.Service(script="sh run.sh", resources=resources, files=files, nodes=[f"{n}.yarn.test"])
            for n in ("node1", "node2")}
with skein.Client(log_level="off") as client:
    application = client.submit(skein.ApplicationSpec(services=services))
    while (status := client.application_report(application).final_status) == "UNDEFINED":
        time.sleep(1)
sys.exit(status != "SUCCEEDED")
"""


def measure(folder: Path) -> list[float]:
    subprocess.run([sys.executable, DIGITS / "prepare.py", "--out", folder], check=True, capture_output=True)
    with Yarn() as yarn:
        files = {
            "digits.npz": yarn.put("data/digits.npz", (folder / "digits.npz").read_bytes()),
            "train.py": yarn.put("train.py", (CUSTOM_LOOP / "train.py").read_bytes()),
            "run.sh": yarn.put("run.sh", RUN.replace("PYTHON", yarn.cluster.backend.nodes.python)),
        }
        left: list[tuple[str, str]] = []

        def bare() -> None:
            name = f"bare-{uuid.uuid4().hex[:8]}"
            local = [{"type": "STATIC", "src_file": hdfs_path(uri), "dest_file": file} for file, uri in files.items()]
            apart = {"type": "ANTI_AFFINITY", "scope": "NODE", "target_tags": ["worker"]}
            worker = {
                "name": "worker",
                "number_of_containers": 2,
                "restart_policy": "NEVER",
                "resource": {"cpus": 1, "memory": "2048"},
                "launch_command": "sh run.sh",
                "configuration": {"files": local},
                "placement_policy": {"constraints": [apart]},
            }
            request = {"name": name, "version": "1", "components": [worker]}
            created = yarn.manager.request("POST", "/app/v1/services", json=request)
            left.append((name, re.findall(r"application_\d+_\d+", created.text)[0]))
            while not (status := yarn.manager.application(left[-1][1]).final_status):
                time.sleep(1)
            if status != "SUCCEEDED":
                sys.exit(f"The bare service ended as {status}.")

        def skein() -> None:
            argv = [SKEIN / "bin" / "python", "-c", THROUGH_SKEIN, json.dumps(files)]
            done = subprocess.run(argv, env=_skein_variables(folder, yarn.user), capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"The job through skein failed: {done.stderr[-2000:]}")

        def ours() -> None:
            jobs = Jobs(open_cluster(YARN, yarn.options, Settings()), folder)
            given = {"workers": 2, "input_path": f"{yarn.root}/data", "yarn": {"anti_affinity": True}}
            jobs.run(code=CUSTOM_LOOP, command=DIGITS_COMMAND, **given)

        def settle() -> None:
            wait_for_deletions()
            while left:
                name, application = left.pop()
                yarn.manager.signal(yarn.manager.application(application).master[0], "FORCEFUL_SHUTDOWN")
                yarn.manager.request("DELETE", f"/app/v1/services/{name}")
            # For the aggregation of logs.
            time.sleep(3)

        return ratios(8, settle, bare_service=bare, skein=skein, ours=ours)


def _skein_variables(folder: Path, user: str) -> dict[str, str]:
    """It asks a `yarn` command for the classpath."""
    (folder / "yarn").write_text(f'#!/bin/sh\necho "$HADOOP_CONF_DIR:{own_testbed().options.jars}/*"\n')
    (folder / "yarn").chmod(0o755)
    own = {"HADOOP_USER_NAME": user, "SKEIN_CONFIG": str(folder / "skein")}
    return {**os.environ, **own, "PATH": f"{folder}:{os.environ['PATH']}"}
