"""Find the ended jobs that are older than a given age and that nothing needs, and delete their folders."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from airflow_tfsub.backends import secret_values
from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.jobs import ended_index
from airflow_tfsub.jobs.identity import TaskKey
from airflow_tfsub.jobs.record import JobRecord, Phase
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.remote.fs.store import Store, join
from airflow_tfsub.serving.record import all_records

_JOB_NAME = re.compile(r"[a-z][a-z0-9-]*-[0-9a-f]{10}-\d+")


def deletable(
    candidates: Iterable[JobRecord],
    needed: Collection[str],
    before: float,
    run_is_over: Callable[[TaskKey], bool],
) -> Iterator[JobRecord]:
    """Yield those of the candidates that ended before that time. `needed` are the names that others refer to."""
    for record in candidates:
        if record.phase == Phase.ENDED and record.since < before and record.name not in needed:
            # A later task of its DAG run may yet read its outputs, and a retry may resume it.
            tasks = [each for each in (record.origin, record.sensor) if each and each.dag_id]
            if all(map(run_is_over, tasks)):
                yield record


def folders_of(cluster: ClusterContext, record: JobRecord) -> list[str]:
    """Return the folders that hold the job's files. Paths that its author chose are not among them."""
    return [join(root, record.name) for root in (record.work.shared_folder, cluster.workspace.jobs) if root]


def delete_job(cluster: ClusterContext, record: JobRecord) -> None:
    *others, job_folder = folders_of(cluster, record)
    for uri in secret_values.stored_in(cluster, job_folder):
        secret_values.delete(cluster, uri)
    if (private := cluster.workspace.private(job_folder)) != job_folder:
        cluster.workspace.private_store.delete(private)
    for folder in others:
        cluster.workspace.stores.store(folder, "shared_paths").delete(folder)
    cluster.workspace.store.delete(ended_index.entry_of(cluster.workspace, record))
    delete_record_last(cluster.workspace.store, job_folder)


def delete_record_last(store: Store, folder: str) -> None:
    """Delete a folder in such an order that the next sweep finds what is left if this one is cut short."""
    for entry in store.entries(folder):
        if entry.name != "record":
            store.delete(join(folder, entry.name))
    store.delete(folder)


def named_by_others(cluster: ClusterContext, records: Mapping[str, JobRecord]) -> set[str]:
    """Return the jobs that a model version, a live job or a running service names, as its origin or in a path."""
    repository = Repository(cluster.workspace)
    manifests = (repository.manifest(name, n) for name in repository.names() for n in repository.versions(name))
    services = (each for each in all_records(cluster.workspace) if each.live or each.rollout)
    jobs = (each for each in records.values() if each.phase != Phase.ENDED)
    users = (*filter(None, manifests), *services, *jobs)
    return {name for user in users for name in _JOB_NAME.findall(user.model_dump_json())}
