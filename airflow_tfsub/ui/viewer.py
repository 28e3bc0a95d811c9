"""What the user who has asked for a page may see."""

import functools

from fastapi import HTTPException

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.integrations import airflow_internals, used_connections
from airflow_tfsub.integrations.connections import cluster_for, find_outside_task
from airflow_tfsub.integrations.xcoms import MODELS_KEY
from airflow_tfsub.jobs.record import JobRecord


class Viewer:
    """The user who has asked for a page. It lasts for one request, and so do the answers that it keeps."""

    def __init__(self, user: object) -> None:
        self._user = user
        self._may_read = functools.cache(functools.partial(airflow_internals.may_read_dag, user))
        self._clusters: dict[str, ClusterContext] = {}

    def may_read(self, dag_id: str) -> bool:
        return self._may_read(dag_id, None)

    def may_read_logs(self, dag_id: str) -> bool:
        return self._may_read(dag_id, "TASK_LOGS")

    def may_read_tasks(self, dag_id: str) -> bool:
        return bool(dag_id and self.may_read(dag_id) and self._may_read(dag_id, "TASK_INSTANCE"))

    def may_test_connection(self, conn_id: str) -> bool:
        return airflow_internals.may_test_connection(self._user, conn_id)

    def require_tasks_of(self, dag_id: str) -> None:
        """Answer 403 unless the user may read this DAG's task instances."""
        if not self.may_read_tasks(dag_id):
            raise HTTPException(403, "This needs the right to read the DAG and its task instances.")

    def require_job(self, record: JobRecord) -> str:
        """Answer 403 unless the user may read the tasks of the DAG that owns a job. Return that DAG's id."""
        # A sensor may wait for another DAG's job, and an XCom can be edited.
        owner = record.origin.dag_id or (record.sensor and record.sensor.dag_id) or ""
        self.require_tasks_of(owner)
        return owner

    def connections(self) -> list[str]:
        """Return the connections that a DAG has used which the user may read."""
        used = [(dag, conn_id) for conn_id, dags in used_connections.dags_by_connection().items() for dag in dags]
        used += airflow_internals.query_xcoms(key=MODELS_KEY)
        return sorted({str(conn_id) for dag_id, conn_id in used if self.may_read(dag_id)})

    def cluster(self, conn_id: str) -> ClusterContext:
        """Open a connection, once for the whole page."""
        if conn_id not in self._clusters:
            self._clusters[conn_id] = cluster_for(conn_id, find_outside_task)
        return self._clusters[conn_id]
