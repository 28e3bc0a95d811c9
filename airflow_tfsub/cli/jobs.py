"""`tfsub jobs`, `tfsub logs` and `tfsub kill`."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from datetime import UTC, datetime

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.output import mask_text
from airflow_tfsub.backends.secret_values import read_masks
from airflow_tfsub.cli.connections import connect, needs_airflow
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.cli.tables import Row, print_table
from airflow_tfsub.errors import FormatError, JobKilled, SpecError
from airflow_tfsub.jobs.admin import UNPUBLISHED, end, status_of
from airflow_tfsub.jobs.channels import channel_of
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.ended_index import recent_jobs
from airflow_tfsub.jobs.logs import LogRelay, PodLogRelay
from airflow_tfsub.jobs.paths import attempt_folders
from airflow_tfsub.jobs.record import Phase
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.plan import Plan
from airflow_tfsub.serving.controller import NOT_ANSWERING, ServiceController, start_hint
from airflow_tfsub.serving.planning import launch_folder
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import Failure

ENDED_JOBS_SHOWN = 20
_ENDED = ("succeeded", "failed", UNPUBLISHED)


def jobs(arguments: Namespace) -> None:
    cluster = connect(arguments.conn)
    workspace = cluster.workspace
    with progress(f"Reading {workspace.uri}"):
        names = workspace.folders(workspace.jobs) if arguments.all else recent_jobs(cluster, ENDED_JOBS_SHOWN)
        job_rows = _rows(cluster, names, _job_row)
        service_rows = _rows(cluster, workspace.folders(workspace.services), _service_row)
    job_rows.sort(key=lambda job: job["created"], reverse=True)
    old = set([] if arguments.all else [job["name"] for job in job_rows if job["status"] in _ENDED][ENDED_JOBS_SHOWN:])
    listed = {"jobs": [job for job in job_rows if job["name"] not in old], "services": service_rows}
    if arguments.json:
        print(json.dumps(listed, indent=2))
    elif not any(listed.values()):
        print(f"There are no jobs or services in {cluster.workspace.uri}.")
    else:
        for kind, rows in listed.items():
            print_table(kind.removesuffix("s"), rows)
    for row in filter(lambda row: row["status"] == NOT_ANSWERING, service_rows):
        print(f"Service {row['name']} is {NOT_ANSWERING}. {start_hint(row['name'])}", file=sys.stderr)


def logs(arguments: Namespace) -> None:
    target = _find(connect(arguments.conn), arguments.name)
    mask = _masker(target, arguments.conn)

    def emit(line: str) -> None:
        print(mask(line), flush=True)

    relay = LogRelay(target.cluster.workspace.store, emit, only=arguments.replica)
    from_cluster = PodLogRelay(target.cluster, emit, only=arguments.replica)
    while True:
        folders, replicas, ended = _job_logs(target) if isinstance(target, JobController) else _service_logs(target)
        if arguments.replica not in (None, *replicas):
            raise SpecError(f'--replica: there is no "{arguments.replica}". {suggestion(arguments.replica, replicas)}')
        done = ended or not arguments.follow
        if isinstance(target, ServiceController) and folders:
            relay.rewind_rotated(folders)
        relay.pump(folders, done)
        if isinstance(target, JobController):
            channel = channel_of((record := target.load()).work)
            channel.relay_pod_logs(from_cluster, record, done)
            if record.phase == Phase.ENDED and channel.about_ended_logs:
                print(channel.about_ended_logs, file=sys.stderr)
        if done:
            return
        time.sleep(max(target.cluster.poll_interval, 0.5))


def kill(arguments: Namespace) -> None:
    target = _find(connect(arguments.conn), arguments.name)
    if isinstance(target, ServiceController):
        with progress(f"Stopping {target.name}"):
            target.stop()
        print(f"Service {target.name} is stopped.")
        return
    killed = Failure.of(JobKilled, "The job was killed with `tfsub kill`.")
    with progress(f"Stopping {target.name}"):
        record = end(target, killed)
    if not target.cluster.backend.describe(record.launch).gone:
        target.cluster.backend.cancel(record.launch)
        print(f"Job {target.name} was told to stop, and has not yet.")
    elif record.work.foreign:
        print(f"Job {target.name} is no longer watched. Its TFJob is somebody else's, and was left as it is.")
    else:
        outcome = "is killed" if record.failure == killed else f"had {record.status}"
        print(f"Job {target.name} {outcome}.")


def _masker(target: JobController | ServiceController, conn_id: str) -> Callable[[str], str]:
    """Return a function that masks what the task's log masks: the job's own secrets, and its connection's."""
    if isinstance(target, JobController):
        stored = [target.load().work.secrets]
    else:
        history = target.revisions.history()
        stored = list({record.rollout.replicas.secrets for record in history if record.rollout})
    secrets = {mask for each in stored for mask in read_masks(target.cluster, each)}
    if not needs_airflow(conn_id):
        return lambda line: mask_text(secrets, line)
    from airflow_tfsub.integrations.masking import masked

    return lambda line: masked(mask_text(secrets, line))


def _find(cluster: ClusterContext, name: str) -> JobController | ServiceController:
    jobs, services = (cluster.workspace.folders(each) for each in (cluster.workspace.jobs, cluster.workspace.services))
    if name not in (*jobs, *services):
        near = suggestion(name, [*services, *jobs])
        hint = near if near.startswith("Did") else "`tfsub jobs` lists them."
        raise SpecError(f'There is no job or service "{name}" in {cluster.workspace.uri}. {hint}')
    return JobController(cluster, name) if name in jobs else ServiceController(cluster, name)


def _rows(cluster: ClusterContext, names: list[str], row: Callable[[ClusterContext, str], Row | None]) -> list[Row]:
    rows: list[Row] = []
    for name in names:
        try:
            rows += filter(None, [row(cluster, name)])
        except FormatError as error:
            print(f"tfsub: {error}", file=sys.stderr)
    return rows


def _job_row(cluster: ClusterContext, name: str) -> Row | None:
    record = JobController(cluster, name).revisions.load()
    if record is None:
        return None
    origin = record.origin
    index = f"[{origin.map_index}]" if origin.map_index >= 0 else ""
    return {
        "name": name,
        "status": status_of(cluster, record),
        "attempt": record.attempt,
        "created": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="seconds"),
        "task": f"{origin.dag_id}.{origin.task_id}{index}" if origin.dag_id else None,
        "run_id": origin.run_id if origin.dag_id else None,
        "tensorboard": tensorboard.url() if (tensorboard := TensorBoardLaunch.of(cluster, record)) else None,
    }


def _service_row(cluster: ClusterContext, name: str) -> Row | None:
    service = ServiceController(cluster, name)
    status = service.status() if service.revisions.load() else None
    return status and {key: status[key] for key in ("name", "status", "version", "endpoints")}


def _job_logs(job: JobController) -> tuple[list[str], list[str], bool]:
    """Return the folders that hold the logs, the replicas' names, and whether the job has ended."""
    record = job.load()
    has_ended = status_of(job.cluster, record) in _ENDED
    return attempt_folders(job.cluster, record), record.work.spec.replica_names(), has_ended


def _service_logs(service: ServiceController) -> tuple[list[str], list[str], bool]:
    store, record = service.cluster.workspace.store, service.revisions.load()
    names = service.cluster.workspace.folders(join(service.cluster.workspace.services, service.name, "launches"))
    launches = [launch_folder(service.cluster.workspace, service.name, name) for name in names]
    planned = {folder.uri: (plan.modified, folder) for folder in launches if (plan := store.stat(folder.plan))}
    folders = sorted(planned, key=lambda uri: planned[uri][0])
    replicas = Plan.from_json(store.read_json(planned[folders[-1]][1].plan)).replicas if folders else []
    return folders, replicas, not (record and (record.live or record.rollout))
