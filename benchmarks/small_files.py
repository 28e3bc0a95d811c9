"""The agent's staging of 50,000 small files from a mounted folder, over `cp -r`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import ratios

TARGETS = {"times cp -r": 2.0}
FOLDERS, FILES, BYTES = 100, 500, 2000
STAGE = """
import sys
from airflow_tfsub.remote.agent import node
from airflow_tfsub.remote.agent.job import staging
from airflow_tfsub.remote.protocol import plan
uri, work = sys.argv[1:]
job = plan.Plan(uri, {"worker": plan.RolePlan(1, "", {}, 0)}, False, paths={"input_path": plan.PathPlan(uri, True)})
paths = staging.StagedPaths(node.Node("here"), job, "worker-0", work)
paths.prepare()
paths.stage_in()
"""


def measure(folder: Path) -> list[float]:
    source, copies = folder / "source", []
    for number in range(FOLDERS):
        (source / f"class-{number}").mkdir(parents=True)
        for index in range(FILES):
            (source / f"class-{number}" / f"{index}.jpg").write_bytes(os.urandom(BYTES))

    def copy(*command: object) -> None:
        # Each copy stays until the end, since ext4 is slow to reuse the inodes of files that were just deleted.
        copies.append(folder / f"copy-{len(copies)}")
        subprocess.run([*map(str, command), source, copies[-1]], check=True)

    def settle() -> None:
        if sum(file.stat().st_size for file in copies[-1].rglob("*.jpg")) != FOLDERS * FILES * BYTES:
            sys.exit("The copy is not whole.")
        os.sync()

    found = ratios(5, settle, cp=lambda: copy("cp", "-r"), ours=lambda: copy(sys.executable, "-c", STAGE))
    for each in copies:
        shutil.rmtree(each)
    return found
