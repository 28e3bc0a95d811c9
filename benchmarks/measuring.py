"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def ratios(rounds: int, settle: Callable[[], object] = str, **sides: Callable[[], object]) -> list[float]:
    """The median over the rounds of the last side's time over each other's, which drift does not move.

    They take turns to go first, after one round that warms caches. `settle` runs after each, outside its time.
    """
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            began = time.perf_counter()
            sides[name]()
            times[name].append(time.perf_counter() - began)
            settle()
    for name, (_, *taken) in times.items():
        print(
            f"  {name}: median {statistics.median(taken):.2f} s of {rounds}, from {min(taken):.2f} to {max(taken):.2f}"
        )
    *others, ours = (taken[1:] for taken in times.values())
    return [statistics.median(a / b for a, b in zip(ours, other, strict=True)) for other in others]


def environment(home: Path) -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    return {**others, "AIRFLOW_HOME": str(home)}


def tfsub_run(job: dict[str, Any], home: Path, env: dict[str, str] | None = None) -> dict[str, Any]:
    (home / "job.json").write_text(json.dumps(job))
    argv = [Path(sys.executable).with_name("tfsub"), "run", "--json", home / "job.json"]
    done = subprocess.run(argv, env=environment(home) | (env or {}), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"The benchmark's job failed: {done.stdout.decode()}")
    return dict(json.loads(done.stdout))
