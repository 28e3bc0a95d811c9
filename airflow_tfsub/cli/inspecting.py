"""`tfsub jobs`, `tfsub logs` and `tfsub kill`."""

from __future__ import annotations

import functools
import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from airflow_tfsub.agent.plan import Plan
from airflow_tfsub.agent.store import join
from airflow_tfsub.backends.site import Site
from airflow_tfsub.cli.connections import connect
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.cli.tables import print_table
from airflow_tfsub.errors import FormatError, JobKilled, SpecError
from airflow_tfsub.serving.planning import launch_folder
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.logs import ClusterRelay, LogRelay
from airflow_tfsub.training.paths import attempt_folder
from airflow_tfsub.training.record import Phase
from airflow_tfsub.training.supervisor import Job
from airflow_tfsub.training.unattended import UNPUBLISHED, end, status_of

ENDED_JOBS_SHOWN = 20
_ENDED = ("succeeded", "failed", UNPUBLISHED)


def jobs(arguments: Namespace) -> None:
    site = connect(arguments.conn)
    workspace = site.workspace
    listed = {"jobs": _rows(site, workspace.jobs, _job_row), "services": _rows(site, workspace.services, _service_row)}
    listed["jobs"].sort(key=lambda job: job["created"], reverse=True)
    if not arguments.all:
        old = [job for job in listed["jobs"] if job["status"] in _ENDED][ENDED_JOBS_SHOWN:]
        listed["jobs"] = [job for job in listed["jobs"] if job not in old]
    if arguments.json:
        print(json.dumps(listed, indent=2))
    elif not any(listed.values()):
        print(f"There are no jobs or services in {site.workspace.uri}.")
    else:
        for kind, rows in listed.items():
            print_table(kind.removesuffix("s"), rows)


def logs(arguments: Namespace) -> None:
    found = _find(connect(arguments.conn), arguments.name)
    emit = functools.partial(print, flush=True)
    relay = LogRelay(found.site.workspace.store, emit, only=arguments.replica)
    from_cluster = ClusterRelay(found.site, emit, only=arguments.replica)
    while True:
        folders, replicas, ended = _job_logs(found) if isinstance(found, Job) else _service_logs(found)
        if arguments.replica not in (None, *replicas):
            raise SpecError(f'--replica: there is no "{arguments.replica}". {suggestion(arguments.replica, replicas)}')
        done = ended or not arguments.follow
        relay.pump(folders, done)
        if isinstance(found, Job) and not (record := found.load()).work.reporting:
            (from_cluster.drain if done else from_cluster.pump)(record)
            if record.phase == Phase.ENDED:
                print("This job's output was kept only by its pods, and is in its task's log.", file=sys.stderr)
        if done:
            return
        time.sleep(max(found.site.poll_interval, 0.5))


def kill(arguments: Namespace) -> None:
    found = _find(connect(arguments.conn), arguments.name)
    if isinstance(found, Service):
        with progress(f"Stopping {found.name}"):
            found.stop()
        print(f"Service {found.name} is stopped.")
        return
    killed = Failure.of(JobKilled, "The job was killed with `tfsub kill`.")
    with progress(f"Stopping {found.name}"):
        record = end(found, killed)
    if not found.site.backend.observe(record.launch).gone:
        found.site.backend.cancel(record.launch)
        print(f"Job {found.name} was told to stop, and has not yet.")
    elif record.work.foreign:
        print(f"Job {found.name} is no longer watched. Its TFJob is somebody else's, and was left as it is.")
    else:
        print(f"Job {found.name} is killed." if record.failure == killed else f"Job {found.name} had {record.status}.")


def _find(site: Site, name: str) -> Job | Service:
    known: dict[str, Job | Service] = {
        **{each: Service(site, each) for each in site.workspace.folders(site.workspace.services)},
        **{each: Job(site, each) for each in site.workspace.folders(site.workspace.jobs)},
    }
    if name not in known:
        near = suggestion(name, known)
        cure = near if near.startswith("Did") else "`tfsub jobs` lists them."
        raise SpecError(f'There is no job or service "{name}" in {site.workspace.uri}. {cure}')
    return known[name]


def _rows(site: Site, folder: str, row: Callable[[Site, str], dict[str, Any] | None]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    with progress(f"Listing {folder}") as show:
        names = site.workspace.folders(folder)
        for number, name in enumerate(names, 1):
            show(f"Reading {number} of {len(names)} in {folder}")
            try:
                rows += filter(None, [row(site, name)])
            except FormatError as error:
                print(f"tfsub: {error}", file=sys.stderr)
    return rows


def _job_row(site: Site, name: str) -> dict[str, Any] | None:
    record = Job(site, name).revisions.load()
    if record is None:
        return None
    origin = record.origin
    index = f"[{origin.map_index}]" if origin.map_index >= 0 else ""
    return {
        "name": name,
        "status": status_of(site, record),
        "attempt": record.attempt,
        "created": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="seconds"),
        "task": f"{origin.dag_id}.{origin.task_id}{index}" if origin.dag_id else None,
        "run_id": origin.run_id if origin.dag_id else None,
        "tensorboard": board.url() if (board := Board.of(site, record)) else None,
    }


def _service_row(site: Site, name: str) -> dict[str, Any] | None:
    service = Service(site, name)
    status = service.status() if service.revisions.load() else None
    return status and {key: status[key] for key in ("name", "status", "version", "endpoints")}


def _job_logs(job: Job) -> tuple[list[str], list[str], bool]:
    record = job.load()
    folders = [attempt_folder(job.site, job.name, attempt) for attempt in range(1, record.attempt + 1)]
    return folders, record.work.spec.replica_names(), status_of(job.site, record) in _ENDED


def _service_logs(service: Service) -> tuple[list[str], list[str], bool]:
    store, record = service.site.workspace.store, service.revisions.load()
    names = service.site.workspace.folders(join(service.site.workspace.services, service.name, "launches"))
    launches = [launch_folder(service.site.workspace, service.name, name) for name in names]
    planned = {folder.uri: (plan.modified, folder) for folder in launches if (plan := store.stat(folder.plan))}
    folders = sorted(planned, key=lambda uri: planned[uri][0])
    replicas = Plan.from_json(store.read_json(planned[folders[-1]][1].plan)).replicas if folders else []
    return folders, replicas, not (record and (record.live or record.rollout))
