"""Read task instances and their XComs from Airflow's database, and find their jobs."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.integrations import airflow_internals, deployment, used_connections, xcoms
from airflow_tfsub.jobs.identity import TaskKey
from airflow_tfsub.jobs.record import JobRecord, Phase, record_of
from airflow_tfsub.spec import values
from airflow_tfsub.ui.viewer import Viewer

MAX_JOBS = 10
_KEYS = (xcoms.JOB_KEY, xcoms.SERVICE_KEY, xcoms.ERROR_KEY, xcoms.EXPORT_KEY)


@dataclass(frozen=True)
class TaskInstance:
    """A task instance as Airflow has it now."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    xcoms: dict[str, dict[str, Any]]  # ours, by key

    @property
    def address(self) -> dict[str, Any]:
        """The query parameters that name it."""
        return {name: getattr(self, name) for name in ("dag_id", "run_id", "task_id", "map_index")}


Job = tuple[ClusterContext, list[JobRecord]]  # with its record's history


class TaskJobs(NamedTuple):
    """What was found of a task's jobs."""

    jobs: list[Job]  # the newest first
    unreadable: list[str]  # the connections on which an earlier try may have had another


def instances_of(viewer: Viewer, dag_id: str, run_id: str, **columns: object) -> list[TaskInstance]:
    """Return a DAG run's task instances, or those with these values."""
    viewer.require_tasks_of(dag_id)
    rows = airflow_internals.query_task_instances(_KEYS, dag_id=dag_id, run_id=run_id, **columns)
    return [TaskInstance(dag_id, run_id, *row) for row in rows]


def fingerprint(tasks: list[TaskInstance]) -> str:
    """Return a text that changes with the state, the try or the XComs of any of these tasks."""
    return hashlib.sha256(repr(tasks).encode()).hexdigest()[:16]


def current_job(viewer: Viewer, task: TaskInstance) -> tuple[ClusterContext, str] | None:
    """Return the cluster and the name of the job that the task's last try has started or waited for."""
    note = task.xcoms.get(xcoms.JOB_KEY)
    name = str(note.get("job")) if note else ""
    return (viewer.cluster(str(note.get("conn_id"))), name) if note and values.is_name(name) else None


def all_jobs(viewer: Viewer, task: TaskInstance) -> TaskJobs:
    """Return the jobs of all of a task's tries."""
    found: dict[tuple[str, str], Job] = {}
    unreadable = []

    def add(cluster: ClusterContext, names: Iterable[str]) -> None:
        for name in names:
            key = (cluster.workspace.uri, name)
            if key not in found and (history := record_of(cluster.workspace, name).history()):
                found[key] = (cluster, history)

    if current := current_job(viewer, task):
        add(current[0], _with_earlier_names(current[1]))
    tries = {record.submitter.number for _, history in found.values() for record in history}
    # A try deletes the XComs of the one before, and may use another connection or fail before it has a job.
    if task.try_number > (1 if task.state else 0) and len(tries) < task.try_number:
        for conn_id in (each for each, dags in used_connections.dags_by_connection().items() if task.dag_id in dags):
            try:
                cluster = viewer.cluster(conn_id)
                origin = TaskKey(deployment.stored_name(cluster), **task.address)
                add(cluster, map(origin.job_name, range(task.try_number, 0, -1)[: 2 * MAX_JOBS]))
            except (TfsubError, OSError):
                unreadable.append(conn_id)
    return TaskJobs(sorted(found.values(), key=lambda each: each[1][0].created, reverse=True)[:MAX_JOBS], unreadable)


def may_change(record: JobRecord) -> bool:
    """Tell whether a job can change while its task does not. A sensor's retry runs a failed `wait=False` job again."""
    return record.phase != Phase.ENDED or bool(record.work.detached and record.failure)


def _with_earlier_names(name: str) -> list[str]:
    """Return a job's name, and those of the jobs that its task had before it was cleared."""
    prefix, _, serial = name.rpartition("-")
    earlier = range(int(serial) - 1, 0, -1)[: MAX_JOBS - 1] if serial.isdecimal() else ()
    return [name, *(f"{prefix}-{number}" for number in earlier)]
