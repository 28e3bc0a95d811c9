"""The base of the hooks for this provider's connection types."""

from airflow.sdk import BaseHook

from airflow_tfsub.backends.cluster import DEFAULT_CONN_ID
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.integrations.connections import cluster_for
from airflow_tfsub.maintenance.doctor import FAILED, run_checks


class ClusterHook(BaseHook):
    """A hook that gives a connection type its form and its test in Airflow's UI."""

    conn_name_attr = "conn_id"
    default_conn_name = DEFAULT_CONN_ID

    def __init__(self, conn_id: str = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Run the health checks, for the Test button of the connection form."""
        try:
            results = list(run_checks(cluster_for(self.conn_id)))
        except TfsubError as error:
            # Airflow tests a copy of the connection, under an id that it makes up.
            return False, str(error).removeprefix(f'Connection "{self.conn_id}": ')
        failed = [each for each in results if each.outcome == FAILED]
        return not failed, "\n".join(f"{each.check}: {each.text}" for each in failed or results)
