"""An index of the jobs that have ended, with which a listing need not read every record.

Each entry is an empty file, named by a job's creation time and its name. A job without one is simply read.
"""

import contextlib
from collections.abc import Iterable

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.jobs.record import JobRecord, Phase
from airflow_tfsub.remote.fs.store import in_parallel, join
from airflow_tfsub.storage.workspace import Workspace


def entry_of(workspace: Workspace, record: JobRecord) -> str:
    """Return the URI of a job's entry."""
    return join(workspace.ended_jobs, f"{record.created:014.3f}_{record.name}")


def add(workspace: Workspace, record: JobRecord) -> None:
    """Add a job that has ended. Without a workspace there is no index, which would take a Secret for each job."""
    if workspace.is_configured:
        with contextlib.suppress(OSError):
            workspace.store.write(entry_of(workspace, record), b"")


def complete(workspace: Workspace, records: Iterable[JobRecord]) -> None:
    """Add the ended jobs that have no entry, such as an earlier release's."""
    if workspace.is_configured:
        known = {join(workspace.ended_jobs, entry.name) for entry in workspace.store.entries(workspace.ended_jobs)}
        missing = (each for each in records if each.phase == Phase.ENDED and entry_of(workspace, each) not in known)
        in_parallel(lambda record: add(workspace, record), missing)


def recent_jobs(cluster: ClusterContext, ended: int) -> list[str]:
    """Return the names of all jobs that may be live, and of at least the `ended` newest among the others."""
    workspace = cluster.workspace
    names = workspace.folders(workspace.jobs)
    if not workspace.is_configured or len(names) <= ended:
        return names
    # A retry resumes a job that has ended, which then has a launch again.
    resumed = {labels.get("job") for labels in cluster.backend.list().values()}
    candidates = set(names) - resumed
    newest_first = (entry.name.partition("_")[2] for entry in reversed(workspace.store.entries(workspace.ended_jobs)))
    old = set([name for name in dict.fromkeys(newest_first) if name in candidates][ended:])
    return [name for name in names if name not in old]
