"""Packing a code folder of 200 MB after a one-line edit, over packing it for the first time."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.spec.settings import Settings
from tests.harness.support import Jobs

TARGETS = {
    "of the first time, with 4 large files": 0.1,
    "of the first bytes, with 4 large files": 0.1,
    "of the first time, with 2,000 small files": 0.1,
    "of the first bytes, with 2,000 small files": 0.1,
}
BYTES, ROUNDS = 200_000_000, 5


def measure(folder: Path) -> list[float]:
    return [figure for count in (4, 2000) for figure in _after_an_edit(folder / str(count), count)]


def _after_an_edit(code: Path, count: int) -> list[float]:
    (code / "data").mkdir(parents=True)
    for number in range(count):
        (code / "data" / f"{number}.bin").write_bytes(os.urandom(BYTES // count))

    def pack(workspace: str, line: str) -> tuple[float, int]:
        """Return the seconds, and the bytes that are in the workspace afterwards."""
        (code / "train.py").write_text(line)
        jobs, began = Jobs(open_cluster(LOCAL, {}, Settings(workspace=workspace)), code), time.perf_counter()
        jobs.prepare(code=str(code), command="python train.py")
        return time.perf_counter() - began, sum(file.stat().st_size for file in Path(workspace).rglob("*.*"))

    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as workspace:
            (first, first_bytes), (second, all_bytes) = (pack(workspace, f"rate = {rate}") for rate in (0.1, 0.2))
        rounds.append((first, second, second / first, all_bytes / first_bytes - 1))
    first, second, *figures = map(statistics.median, zip(*rounds, strict=True))
    print(f"  {count} files: {first:.2f} s at first, {second:.2f} s after the edit")
    return figures
