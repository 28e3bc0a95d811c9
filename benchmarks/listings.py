"""`tfsub jobs` and `tfsub models` with 1,000 ended jobs and versions, over the same with 100."""

import functools
import subprocess
import sys
from pathlib import Path

from airflow_tfsub.backends.cluster import LOCAL, open_cluster
from airflow_tfsub.jobs import ended_index
from airflow_tfsub.jobs.record import record_of
from airflow_tfsub.models.repository import MANIFEST, Repository
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.spec.settings import Settings
from benchmarks.measuring import environment, ratios
from tests.harness.serving import publish_factor
from tests.harness.support import Jobs

TARGETS = {"times as long for tfsub jobs": 1.2, "times as long for tfsub models": 1.2}


def measure(folder: Path) -> list[float]:
    for count in (100, 1000):
        _fill(folder / str(count), count)

    def list_all(command: str, count: int) -> None:
        env = {**environment(folder), "AIRFLOW__TFSUB__WORKSPACE": str(folder / str(count))}
        shown = subprocess.check_output([Path(sys.executable).with_name("tfsub"), command], env=env, text=True)
        if str(count) not in shown.splitlines()[1]:
            sys.exit(f"The newest entry is not the first:\n{shown}")

    sides = (
        {f"{name} of {n}": functools.partial(list_all, name, n) for n in (100, 1000)} for name in ("jobs", "models")
    )
    return [ratio for each in sides for ratio in ratios(15, **each)]


def _fill(root: Path, count: int) -> None:
    """Run one job and one export, and store copies of their records."""
    cluster = open_cluster(LOCAL, {}, Settings(workspace=str(root)))
    workspace, repository = cluster.workspace, Repository(cluster.workspace)
    record = Jobs(cluster, root.parent).run(command="true").job.load()
    manifest = repository.manifest("m", publish_factor(cluster, 2, metrics={"accuracy": 0.9, "loss": 0.3})["version"])
    for number in range(2, count + 1):
        copy = record.replace(name=f"train-{number}", created=record.created + number)
        record_of(workspace, copy.name).save(copy)
        ended_index.add(workspace, copy)
        workspace.store.write(join(repository.uri("m", number), MANIFEST), manifest.replace(version=number).to_bytes())
