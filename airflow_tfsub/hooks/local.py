"""The `tfsub_local` connection type."""

from __future__ import annotations

from airflow.sdk import BaseHook

from airflow_tfsub.agent.store import join, unique
from airflow_tfsub.backends.site import DEFAULT_CONN_ID, LOCAL
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.hooks.connections import site_for


class LocalHook(BaseHook):
    conn_name_attr = "conn_id"
    default_conn_name = DEFAULT_CONN_ID
    conn_type = LOCAL
    hook_name = "TensorFlow on this machine"

    def __init__(self, conn_id: str = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Behind the form's Test button."""
        try:
            site = site_for(self.conn_id)
            trial = join(site.workspace.uri, f".{unique()}")
            site.workspace.store.write(trial, b"")
            site.workspace.store.delete(trial)
            base = site.backend.probe(None, None)
        except (TfsubError, OSError) as error:
            return False, str(error)
        return True, f"{site.workspace.uri} is writable, and replicas get Python {base.python_version}."
