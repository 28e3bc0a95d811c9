"""A job that stages 1 GB of input from HDFS, over the same job with one small file."""

from pathlib import Path

from benchmarks import large_input
from tests.harness.support import Jobs
from tests.harness.yarn import Yarn

TARGETS = large_input.TARGETS


def measure(folder: Path) -> list[float]:
    with Yarn() as yarn:
        return large_input.compare(Jobs(yarn.cluster, folder), yarn.root, 5)
