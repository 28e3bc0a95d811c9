"""Follow a task's links to what they stand for just now, or say that it has gone."""

import re
from urllib.parse import urlencode

from fastapi import HTTPException

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.integrations import xcoms
from airflow_tfsub.integrations.connections import cluster_for, find_outside_task
from airflow_tfsub.integrations.ui_urls import page_url
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.remote.protocol.tokens import TICKET_PARAMETER, digest_of, make_ticket
from airflow_tfsub.serving.controller import ServiceController, start_hint
from airflow_tfsub.serving.planning import token_file
from airflow_tfsub.serving.record import record_of
from airflow_tfsub.spec import values
from airflow_tfsub.storage.tokens import TokenFile
from airflow_tfsub.ui.task_instances import TaskInstance, all_jobs
from airflow_tfsub.ui.viewer import Viewer

# Long enough for a node whose clock is some minutes ahead.
TICKET_SECONDS = 600


def tensorboard_url(viewer: Viewer, task: TaskInstance, job: str | None) -> str:
    """Return the URL that opens the TensorBoard of `job`, of the task's newest job, or that the task started."""
    if xcoms.SERVICE_KEY in task.xcoms:
        return _standing_tensorboard_url(task)
    for cluster, (*_, record) in all_jobs(viewer, task).jobs:
        if job in (None, record.name):
            viewer.require_job(record)
            # Its own report is asked, since a later job's TensorBoard may have the same address by now.
            tensorboard = TensorBoardLaunch.of(cluster, record)
            if tensorboard and (url := tensorboard.url()):
                return _with_ticket(url, tensorboard.token_file)
            break
    raise HTTPException(404, "This job's TensorBoard has ended, or has yet to start. Its task's tab has the curves.")


def served_version_url(task: TaskInstance) -> str:
    """Return the page of the version that the task has rolled out, which says where and whether that is served."""
    cluster, name = _service_of(task)
    record, note = record_of(cluster.workspace, name).load(), task.xcoms[xcoms.SERVICE_KEY]
    launch = record and (record.rollout.replicas if record.rollout else record.live)
    target = record and (record.rollout.target if record.rollout else record.target)
    if not (record and target):
        raise HTTPException(404, f"Service {name} has served nothing.")
    model = note.get("model") or (launch.model if launch else record.model)
    return page_url("version", conn_id=cluster.conn_id, name=model, version=note.get("version") or target.version)


def _service_of(task: TaskInstance) -> tuple[ClusterContext, str]:
    note = task.xcoms.get(xcoms.SERVICE_KEY)
    if not (note and values.is_name(name := str(note.get("service")))):
        raise HTTPException(404, "This task has no service.")
    return cluster_for(str(note.get("conn_id")), find_outside_task), name


def _standing_tensorboard_url(task: TaskInstance) -> str:
    cluster, name = _service_of(task)
    service = ServiceController(cluster, name)
    record = service.revisions.load()
    # An XCom can be edited, so the service's record has to name the DAG too.
    if not record or task.dag_id not in record.dag_ids:
        raise HTTPException(403, "This DAG has not started that TensorBoard.")
    status = service.status()
    if status.get("model") or not status["endpoints"]:
        raise HTTPException(404, f"TensorBoard {name} is {status['status']}. {start_hint(name, status['status'])}")
    target = record.rollout.target if record.rollout else record.target
    runs = dict(task.xcoms[xcoms.SERVICE_KEY].get("runs") or {})
    if not (target and runs.items() <= target.runs.items()):
        hint = "A later task has given it other folders. Clear this task to see its own again."
        raise HTTPException(404, f"TensorBoard {name} no longer shows this task's runs. {hint}")
    # It may show other tasks' runs beside them.
    query = {"runFilter": f"^({'|'.join(map(re.escape, runs))})(/|$)"} if runs and runs != target.runs else {}
    # The last is the Ingress, where there is one.
    return _with_ticket(f"{status['endpoints'][-1]}/", token_file(cluster.workspace, name), **query)


def _with_ticket(url: str, file: TokenFile, **query: str) -> str:
    if tokens := file.load():
        query[TICKET_PARAMETER] = make_ticket(digest_of(tokens.token), TICKET_SECONDS)
    return f"{url}?{urlencode(query)}" if query else url
