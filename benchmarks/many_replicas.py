"""Calls to the workspace for each replica of a job with 200, over those of a job with 50 that lasts as long."""

import sys
import time
from pathlib import Path

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.spec.settings import Settings
from benchmarks.counting import count_calls
from tests.harness.support import Jobs, take_down

TARGETS = {"times the requests for each replica, with four times the replicas": 1.25}
SIZES = (50, 200)
# The last replica comes late, and then the job runs for a while.
MEETING_SECONDS, RUNNING_SECONDS = 60, 30
PYTHON = """#!/bin/sh
[ "$5" = {last} ] && while [ $(date +%s) -lt {late} ]; do sleep 0.2; done
exec {python} {counting} {folder} "$@"
"""


def measure(folder: Path) -> list[float]:
    ours = count_calls(FileStore, f"{folder}/workspace/jobs/")
    few, many = (_calls(folder, size, ours) / size for size in SIZES)
    return [many / few]


def _calls(folder: Path, size: int, ours: list[str]) -> int:
    python, counts = folder / "python", folder / "counts"
    values = {"last": size - 1, "late": int(time.time()) + MEETING_SECONDS, "python": sys.executable, "folder": folder}
    python.write_text(PYTHON.format(counting=Path(__file__).with_name("counting.py"), **values))
    python.chmod(0o755)
    counts.write_text("")
    ours.clear()
    cluster = open_cluster(LOCAL, {"enforce_memory": False}, Settings(workspace=f"{folder}/workspace", poll_interval=1))
    try:
        # With copies, agents treat the workspace as they do HDFS or S3.
        job = {"command": f"echo up; sleep {RUNNING_SECONDS}", "staging": "copy", "python": str(python)}
        began = time.monotonic()
        Jobs(cluster, folder).run(workers=size, **job)
    finally:
        take_down(cluster)
    agents = list(map(int, counts.read_text().split()))
    if len(agents) != size:
        sys.exit(f"{len(agents)} of {size} agents have told their count.")
    print(
        f"  {size} replicas, {time.monotonic() - began:.0f} s: {sum(agents)} by agents, {len(ours)} by the controller"
    )
    return sum(agents) + len(ours)
