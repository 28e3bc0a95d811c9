"""The agent's staging of 1 GB in 200 files, over `hdfs dfs -get -t 4`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from airflow_tfsub.remote.fs.store import in_parallel
from benchmarks.measuring import ratios
from tests.harness.yarn import Yarn, own_testbed

TARGETS = {"times dfs -get": 1.0, "times the memory for a tenth of the data": 1.25}
FILES, BYTES = 200, 1 << 30
STAGE = """
import json, os, sys
from airflow_tfsub.remote.agent import node, process
from airflow_tfsub.remote.agent.job import staging
from airflow_tfsub.remote.fs.hdfs.client import AgentHdfs
from airflow_tfsub.remote.fs.registry import HDFS
from airflow_tfsub.remote.protocol import plan
access, uri, work = sys.argv[1:]
here = node.Node("here", stores={HDFS: AgentHdfs(json.loads(access), 0)})
job = plan.Plan(uri, {"worker": plan.RolePlan(1, "", {}, 0)}, False, paths={"input_path": plan.PathPlan(uri, True)})
paths = staging.StagedPaths(here, job, "worker-0", work)
paths.prepare()
paths.stage_in()
print(process.memory_mb(os.getpid(), "status", "VmHWM"))
"""


def measure(folder: Path) -> list[float]:
    target, size = folder / "target", -(-BYTES // FILES)
    with Yarn() as yarn:
        for name, length in {"large": size, "small": size // 3}.items():
            content, count = os.urandom(length), FILES if name == "large" else FILES * 3 // 10
            in_parallel(lambda n, name=name, content=content: yarn.put(f"{name}/part-{n}", content), range(count))

        def stage(name: str = "large") -> float:
            access = json.dumps(yarn.cluster.backend._agents_access())
            return float(subprocess.check_output([sys.executable, "-c", STAGE, access, f"{yarn.root}/{name}", target]))

        def get() -> None:
            own_testbed().hadoop("edge", "dfs", "-get", "-t", "4", f"{yarn.root}/large", target)

        def settle() -> None:
            copied = sum(file.stat().st_size for file in target.rglob("part-*"))
            if copied != size * FILES:
                sys.exit(f"{copied:,} bytes were copied.")
            shutil.rmtree(target)

        [ratio] = ratios(7, settle, dfs_get=get, ours=stage)
        small, large = stage("small"), stage()
    print(f"  peak memory: {small:.1f} MB for 0.1 GB, {large:.1f} MB for 1 GB")
    return [ratio, large / small]
