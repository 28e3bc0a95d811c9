"""What the hooks of this provider's connection types share."""

from __future__ import annotations

from airflow.sdk import BaseHook

from airflow_tfsub.backends.site import DEFAULT_CONN_ID
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.hooks.connections import site_for
from airflow_tfsub.upkeep.doctor import FAILED, examine


class SiteHook(BaseHook):
    conn_name_attr = "conn_id"
    default_conn_name = DEFAULT_CONN_ID

    def __init__(self, conn_id: str = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Behind the form's Test button."""
        try:
            findings = list(examine(site_for(self.conn_id)))
        except TfsubError as error:
            return False, str(error)
        failed = [each for each in findings if each.outcome == FAILED]
        return not failed, "\n".join(f"{each.check}: {each.text}" for each in failed or findings)
