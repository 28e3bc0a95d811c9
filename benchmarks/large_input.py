"""A job that stages 1 GB of input from a mounted folder, over the same job with one small file."""

import os
import sys
from pathlib import Path

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.jobs.cleanup import wait_for_deletions
from airflow_tfsub.remote.fs.store import in_parallel, join
from airflow_tfsub.spec.settings import Settings
from benchmarks.measuring import ratios
from tests.harness.support import Jobs

TARGETS = {"times the same job without its 1 GB of input": 1.15}
FILES, BYTES = 200, 1 << 30
SCRIPT = """
import pathlib, sys
import tensorflow as tf
print("bytes:", int(tf.reduce_sum(tf.constant([file.stat().st_size for file in pathlib.Path(sys.argv[1]).iterdir()]))))
"""


def measure(folder: Path) -> list[float]:
    jobs = Jobs(open_cluster(LOCAL, {}, Settings(workspace=str(folder / "workspace"))), folder)
    return compare(jobs, str(folder), 9)


def compare(jobs: Jobs, root: str, rounds: int) -> list[float]:
    """Put both inputs below `root`, and return the ratio of their jobs."""
    store, content = jobs.cluster.workspace.store, os.urandom(BYTES // FILES)
    store.write(join(root, "small", "part"), b"0")
    in_parallel(lambda number: store.write(join(root, "large", f"part-{number}"), content), range(FILES))
    (jobs.folder / "train.py").write_text(SCRIPT)

    def run(name: str, size: int) -> None:
        job = {"code": "train.py", "command": "python train.py %input_path%", "staging": "copy"}
        if f"bytes: {size}" not in jobs.run(**job, input_path=join(root, name)).said("worker-0"):
            sys.exit("The script has not found its whole input.")

    sides = {"small": lambda: run("small", 1), "large": lambda: run("large", FILES * len(content))}
    return ratios(rounds, wait_for_deletions, **sides)
