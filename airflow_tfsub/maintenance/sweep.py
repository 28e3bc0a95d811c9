"""List this deployment's orphaned jobs and the workspace's expired staging files, and optionally remove them."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.filesize import decimal

from airflow_tfsub.backends import secret_values
from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.errors import JobInterrupted, TfsubError, Unavailable
from airflow_tfsub.jobs import ended_index
from airflow_tfsub.jobs.admin import end
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.identity import TaskKey
from airflow_tfsub.jobs.lease import Lease
from airflow_tfsub.jobs.record import JobRecord, Phase, record_of
from airflow_tfsub.maintenance import old_jobs, old_queries
from airflow_tfsub.maintenance.expired_files import discard, expired
from airflow_tfsub.maintenance.left_secrets import left_secrets
from airflow_tfsub.remote.fs.store import in_parallel, is_within, join
from airflow_tfsub.remote.protocol.plan import TENSORBOARD
from airflow_tfsub.spark.record import query_folder
from airflow_tfsub.spec.sweep import SweepSpec
from airflow_tfsub.storage.records import Failure

log = logging.getLogger(__name__)

_TASK_IS_OVER = (None, "success", "failed", "skipped", "upstream_failed", "removed")
_RUN_IS_OVER = (None, "success", "failed")
# A run that the database does not know was deleted, or began in the original after this copy was made.
_UNKNOWN_RUN, _UNKNOWN_RUN_SECONDS = "Airflow no longer has the run of", 3600


class States(NamedTuple):
    """The Airflow states of a task instance and its DAG run. None means missing, or for a task also cleared."""

    task: str | None
    run: str | None


# Looks up a task's states, and raises if Airflow does not answer.
GetStates = Callable[[TaskKey], States]


@dataclass(frozen=True)
class Finding:
    """Something that a sweep can remove, and the reason."""

    kind: str
    name: str
    why: str
    remove: Callable[[], None]
    size: int = 0  # the bytes that its removal frees


def sweep(
    cluster: ClusterContext, deployment: str | None, spec: SweepSpec, get_states: GetStates, emit: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Find leftovers, and remove them with `spec.delete`. All lookups come first, so a failed one removes nothing."""
    workspace = cluster.workspace
    # List launches before records, since each record is stored before its launch is submitted.
    launches = cluster.backend.list()
    loaded = (record_of(workspace, name).load() for name in workspace.folders(workspace.jobs))
    records = {record.name: record for record in loaded if record}
    on_connection = [record for record in records.values() if record.work.runs_on(cluster)]
    from_dags = [record for record in on_connection if record.origin.dag_id]
    ours = {record.name: record for record in from_dags if record.origin.deployment == deployment}
    before = time.time() - spec.days * 86_400
    from_cli = [record for record in on_connection if not record.origin.dag_id]
    orphans = [orphan for record in ours.values() if (orphan := _orphan(cluster, record, get_states))]
    findings = _without_lease(cluster, orphans, emit)
    for launch, labels in launches.items():
        if record := ours.get(labels.get("job") or labels.get(TENSORBOARD, "")):
            findings += _leftover(cluster, launch, TENSORBOARD in labels, record)

    def run_is_over(origin: TaskKey) -> bool:
        return get_states(origin).run in _RUN_IS_OVER

    def awaits_retry(record: JobRecord) -> bool:
        # A copy of the database does not know the original's newer runs.
        run = get_states(record.sensor).run if record.sensor else "failed"
        return run not in _RUN_IS_OVER or (run is None and record.since >= before)

    for uri in left_secrets(cluster, [*ours.values(), *from_cli], awaits_retry):
        remove = functools.partial(secret_values.delete, cluster, uri)
        findings.append(Finding("secrets", uri, "no replica will need them again", remove))
    old = []
    if spec.job_days:
        on_cluster = {labels.get("job") or labels.get(TENSORBOARD) for labels in launches.values()}
        candidates = [record for record in (*ours.values(), *from_cli) if record.name not in on_cluster]
        needed = old_jobs.named_by_others(cluster, records)
        old = list(_old_jobs(cluster, candidates, needed, spec.job_days, run_is_over))
        findings += _old_queries(cluster, deployment, needed, spec.job_days, run_is_over)
    old_folders = tuple(join(workspace.jobs, each.name, "") for each in old)
    for uri in (uri for uri in expired(workspace, records.values(), before) if not uri.startswith(old_folders)):
        remove = functools.partial(discard, workspace, uri, before)
        findings.append(Finding("files", uri, f"unused for {spec.days} days", remove, _size(cluster, uri)))
    findings += old
    for each in findings:
        emit(f"{each.kind} {each.name}: {each.why}{f' ({decimal(each.size)})' if each.size else ''}")
    if space := sum(each.size for each in findings):
        emit(f"Together they take {decimal(space)}.")
    if spec.delete:
        ended_index.complete(workspace, records.values())
    not_removed = [each.name for each in findings if spec.delete and not _try_to_remove(each)]
    if not_removed:
        raise Unavailable(
            f"{len(not_removed)} of {len(findings)} could not be removed, such as {not_removed[0]}. Sweep again."
        )
    emit(f"{len(findings)} {'removed' if spec.delete else 'found, and none removed'}.")
    return [{"kind": each.kind, "name": each.name, "why": each.why, "bytes": each.size} for each in findings]


def _size(cluster: ClusterContext, *uris: str) -> int:
    """Return the bytes in these files and folders."""
    workspace, total = cluster.workspace, 0
    for uri in uris:
        store = workspace.store if is_within(uri, workspace.uri) else workspace.stores.store(uri, "path")
        entry = store.stat(uri)
        total += entry.size if entry and not entry.is_folder else sum(file.size for file in store.walk(uri))
    return total


def _without_lease(cluster: ClusterContext, orphans: list[Finding], emit: Callable[[str], None]) -> list[Finding]:
    """Return the orphans whose lease nobody holds. If this database is a copy, the original's task may hold it."""
    held: dict[str, bool] = {}

    def check_lease(orphan: Finding) -> None:
        # Nobody renews the lease between two tries, or while a triggerer restarts.
        margin = _UNKNOWN_RUN_SECONDS if orphan.why.startswith(_UNKNOWN_RUN) else 0
        held[orphan.name] = Lease(cluster, orphan.name).is_held(margin)

    in_parallel(check_lease, orphans)
    awaited = {name for name, is_held in held.items() if is_held}
    for name in sorted(awaited):
        emit(f"Job {name} stays, since somebody waits for it or lately did. Is this database a copy of another?")
    return [each for each in orphans if each.name not in awaited]


def _old_jobs(
    cluster: ClusterContext,
    candidates: list[JobRecord],
    needed: set[str],
    days: int,
    run_is_over: Callable[[TaskKey], bool],
) -> Iterator[Finding]:
    def remove(record: JobRecord) -> None:
        # A retry may have resumed it since.
        if record_of(cluster.workspace, record.name).load() == record:
            old_jobs.delete_job(cluster, record)

    for record in old_jobs.deletable(candidates, needed, time.time() - days * 86_400, run_is_over):
        why, size = f"it ended more than {days} days ago", _size(cluster, *old_jobs.folders_of(cluster, record))
        yield Finding("ended job", record.name, why, functools.partial(remove, record), size)


def _old_queries(
    cluster: ClusterContext, deployment: str | None, needed: set[str], days: int, run_is_over: Callable[[TaskKey], bool]
) -> Iterator[Finding]:
    workspace = cluster.workspace
    for record in old_queries.deletable(workspace, deployment, needed, time.time() - days * 86_400, run_is_over):
        remove = functools.partial(old_queries.delete_query, workspace, record)
        size = _size(cluster, query_folder(workspace, record.origin))
        yield Finding("Spark query", record.name, f"it ran more than {days} days ago", remove, size)


def _why_orphaned(record: JobRecord, get_states: GetStates) -> str | None:
    origin, (task, run) = record.origin, get_states(record.origin)
    what = f"{origin.dag_id}.{origin.task_id} of {origin.run_id}"
    if record.sensor and get_states(record.sensor).task not in _TASK_IS_OVER:
        return None
    if run is None and record.work.detached and not record.sensor:
        # Until its sensor starts it has no lease, and this may be a copy of the database from before its run.
        return None
    if run is None:
        return f"{_UNKNOWN_RUN} {what}"
    if task not in _TASK_IS_OVER or (record.work.detached and task == "success" and run not in _RUN_IS_OVER):
        return None
    return f"{what} {f'is {task}' if task else 'was cleared'}, and its DAG run is {run}"


def _orphan(cluster: ClusterContext, record: JobRecord, get_states: GetStates) -> Finding | None:
    why = _why_orphaned(record, get_states) if record.phase != Phase.ENDED else None

    def remove() -> None:
        # A try may have taken it over since.
        if _why_orphaned(record, get_states):
            failure = Failure.of(JobInterrupted, f"A sweep cancelled the job: {why}.")
            end(JobController(cluster, record.name), failure, record.watcher)

    return Finding("job", record.name, why, remove) if why else None


def _leftover(cluster: ClusterContext, launch: str, is_tensorboard: bool, record: JobRecord) -> Iterator[Finding]:
    """Yield a launch that its job no longer needs. Launch names are never reused, so that cannot change."""
    backend = cluster.backend

    def remove() -> None:
        if not cluster.stop_launch(launch, 60):
            raise Unavailable(f"{launch} was told to stop, and has not.")

    if is_tensorboard and record.phase == Phase.ENDED and backend.describe(launch).gone:
        yield Finding("launch", launch, f"the TensorBoard of job {record.name} has ended", remove)
    elif not is_tensorboard and (record.phase == Phase.ENDED or record.launch != launch):
        yield Finding("launch", launch, f"its attempt of job {record.name} is over", remove)


def _try_to_remove(finding: Finding) -> bool:
    try:
        finding.remove()
    except (TfsubError, OSError) as error:
        log.warning("%s stays: %s", finding.name, error)
        return False
    return True
