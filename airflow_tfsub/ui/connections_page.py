"""The page that runs `tfsub doctor` on a connection."""

from typing import Any

from airflow.sdk import conf
from fastapi import HTTPException

from airflow_tfsub.backends.cluster import BACKENDS, DEFAULT_CONN_ID
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.integrations import airflow_internals
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.maintenance.doctor import FAILED, CheckResult, run_checks
from airflow_tfsub.ui.viewer import Viewer

_SWITCHED_OFF = (
    "Airflow's setting [core] test_connection is not Enabled, so the API server tests no connection. Enable it, or run "
    "`tfsub doctor --conn ID` on a worker."
)


def connections_page(viewer: Viewer, conn_id: str | None) -> dict[str, Any]:
    """Return the connections that the viewer may test, and the results for `conn_id` if that is given."""
    if str(conf.get("core", "test_connection", fallback="")).strip().lower() != "enabled":
        raise HTTPException(403, _SWITCHED_OFF)
    known = {DEFAULT_CONN_ID, *airflow_internals.query_connection_ids(list(BACKENDS)), *viewer.connections()}
    allowed = sorted(filter(viewer.may_test_connection, known))
    if not (viewer.may_test_connection(conn_id) if conn_id else allowed):
        raise HTTPException(403, "This needs the right to read and to create connections, as Airflow's own test does.")
    results = _results(viewer, conn_id) if conn_id else []
    failed = [each.check for each in results if each.outcome == FAILED]
    return {"connections": allowed, "conn_id": conn_id, "results": results, "failed": failed}


def _results(viewer: Viewer, conn_id: str) -> list[CheckResult]:
    try:
        results = list(run_checks(viewer.cluster(conn_id)))
    except TfsubError as error:
        results = [CheckResult("settings", FAILED, str(error))]
    return [each._replace(text=masked(each.text)) for each in results]
