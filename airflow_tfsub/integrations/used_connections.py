"""Remember which DAGs have used which connection, so that the pages can find their jobs and models.

It is kept in one Variable for each connection. XComs would not do: they go with a DAG run, and with each new try.
"""

import contextlib

from airflow_tfsub.errors import Unavailable
from airflow_tfsub.integrations import airflow_internals

_PREFIX = "tfsub_dags_on."
_DESCRIPTION = "The DAGs that have used this connection, for airflow-tfsub's pages."


def remember(conn_id: str, dag_id: str) -> None:
    """Add a DAG to a connection's Variable. If a fault or another task's write loses that, the next task mends it."""
    if not airflow_internals.has_supervisor():
        return
    with contextlib.suppress(Unavailable):
        dag_ids = (airflow_internals.get_variable(_PREFIX + conn_id) or "").split()
        if dag_id not in dag_ids:
            airflow_internals.put_variable(_PREFIX + conn_id, " ".join(sorted([*dag_ids, dag_id])), _DESCRIPTION)


def dags_by_connection() -> dict[str, list[str]]:
    """Return what has been remembered. This reads Airflow's database, so it is for the API server."""
    variables = airflow_internals.query_variables(_PREFIX)
    return {key.removeprefix(_PREFIX): value.split() for key, value in variables.items()}
