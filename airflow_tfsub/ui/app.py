"""The pages' routes. They read Airflow's database and the workspace, and change nothing."""

from pathlib import Path
from typing import Annotated, Any

import jinja2
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from airflow_tfsub.errors import TfsubError
from airflow_tfsub.integrations.airflow_internals import current_user_dependency
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.integrations.ui_urls import ROOT, page_url, task_url
from airflow_tfsub.models.metrics import format_metric
from airflow_tfsub.ui import formats, links
from airflow_tfsub.ui.connections_page import connections_page
from airflow_tfsub.ui.job_page import job_page
from airflow_tfsub.ui.models_page import models_page
from airflow_tfsub.ui.task_instances import TaskInstance, fingerprint, instances_of
from airflow_tfsub.ui.trials_page import trials_page
from airflow_tfsub.ui.version_page import version_page
from airflow_tfsub.ui.viewer import Viewer

_FOLDER = Path(__file__).parent
# Even if a user's text were ever rendered as markup, it could neither run nor load anything.
_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'self'", "Cache-Control": "no-store"}
_UNREADABLE = "Airflow's API server must be able to read the connection's workspace, as its workers do."

_templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_FOLDER / "templates"), autoescape=True)
_templates.filters.update(number=format_metric, duration=formats.duration, moment=formats.moment, value=formats.value)
_templates.globals.update(root=ROOT, page_url=page_url, task_url=task_url)


def _viewer(user: Annotated[object, current_user_dependency()]) -> Viewer:
    return Viewer(user)


CurrentViewer = Annotated[Viewer, Depends(_viewer)]


def _task(viewer: CurrentViewer, dag_id: str, run_id: str, task_id: str, map_index: str = "") -> TaskInstance:
    # For a task that is not mapped, Airflow may leave its placeholder in the URL.
    index = int(map_index) if map_index.isdecimal() else -1
    found = instances_of(viewer, dag_id, run_id, task_id=task_id, map_index=index)
    if not found:
        raise HTTPException(404, "Airflow has no such task instance. A mapped task's trials are in its DAG run's tab.")
    return found[0]


CurrentTask = Annotated[TaskInstance, Depends(_task)]

app = FastAPI(openapi_url=None)
app.mount("/static", StaticFiles(directory=_FOLDER / "static"))


@app.get("/job")
def job(viewer: CurrentViewer, task: CurrentTask, unless: str = "") -> Response:
    """Show a task's jobs. `unless` is the fingerprint of a page on which nothing moved, and which may still hold."""
    if unless == fingerprint([task]):
        return Response(status_code=204)
    return _page("job", **job_page(viewer, task))


@app.get("/trials")
def trials(viewer: CurrentViewer, dag_id: str, run_id: str, unless: str = "") -> Response:
    tasks = instances_of(viewer, dag_id, run_id)
    if unless == fingerprint(tasks):
        return Response(status_code=204)
    return _page("trials", **trials_page(viewer, tasks))


@app.get("/tensorboard")
def tensorboard(viewer: CurrentViewer, task: CurrentTask, job: str | None = None) -> Response:
    return RedirectResponse(links.tensorboard_url(viewer, task, job), 303, _HEADERS)


@app.get("/endpoint")
def endpoint(task: CurrentTask) -> Response:
    return RedirectResponse(links.served_version_url(task), 303, _HEADERS)


@app.get("/models")
def models(viewer: CurrentViewer, conn_id: str | None = None) -> Response:
    return _page("models", **models_page(viewer, conn_id))


@app.get("/version")
def version(viewer: CurrentViewer, conn_id: str, name: str, version: str) -> Response:
    return _page("version", **version_page(viewer, conn_id, name, version))


@app.get("/connections")
def connections(viewer: CurrentViewer) -> Response:
    return _page("connections", **connections_page(viewer, None))


@app.post("/connections")
async def check_connection(viewer: CurrentViewer, request: Request) -> Response:
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise HTTPException(403, "A check can only be started from Airflow's own pages.")
    conn_id = str((await request.form()).get("conn_id", "")).strip()
    return _page("connections", **await run_in_threadpool(connections_page, viewer, conn_id))


@app.exception_handler(HTTPException)
def _refused(_: Request, error: HTTPException) -> Response:
    return _page("notice", error.status_code, notice="Log in to Airflow." if error.status_code == 401 else error.detail)


@app.exception_handler(RequestValidationError)
def _incomplete(_: Request, __: Exception) -> Response:
    return _page("notice", 400, notice="This address is incomplete. Open the page from Airflow's own menus.")


@app.exception_handler(TfsubError)
@app.exception_handler(OSError)
def _unreadable(_: Request, error: Exception) -> Response:
    return _page("notice", 503, notice=f"{masked(str(error))}\n{_UNREADABLE}", refresh=10)


def _page(template: str, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(f"{template}.html").render(**values), status, _HEADERS)
