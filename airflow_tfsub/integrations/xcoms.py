"""The XComs that a task leaves for Airflow's UI: its links, and where its job and its model are."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_tfsub.integrations.airflow_internals import push_xcom_to_database
from airflow_tfsub.integrations.ui_urls import page_url

# {"format_version": 1, "conn_id": ..., "job": ...}
JOB_KEY = "tfsub_job"
# {"format_version": 1, "conn_id": ..., "service": ..., "model": ..., "version": ..., "runs": ...}
SERVICE_KEY = "tfsub_service"
# The id of the connection that an export of the first release has used.
MODELS_KEY = "tfsub_models"
# {"format_version": 1, "conn_id": ..., "name": ..., "job": ..., "version": ...}, without a version if it was rejected
EXPORT_KEY = "tfsub_export"
# {"format_version": 1, "kind": ..., "message": ...}, of a try that has failed before it had a job
ERROR_KEY = "tfsub_error"
# A rejected export's reasons and metrics, for a notifier.
REJECTION_KEY = "rejection"
# In place of a link's URL, these name our page that leads on to its target, or says that this has gone.
_PAGE = "tfsub:"
TO_TENSORBOARD, TO_ENDPOINT = f"{_PAGE}tensorboard", f"{_PAGE}endpoint"


class Link(BaseOperatorLink):
    """An extra link in Airflow's UI. `key` selects its URL from a waiter's `links`."""

    def __init__(self, title: str, key: str) -> None:
        self._title, self._key = title, key

    @property
    def name(self) -> str:
        return self._title

    @property
    def xcom_key(self) -> str:
        return _link_key(self._key)

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Return the URL. Airflow stores it whenever the task's process ends, and hides an empty one."""
        return _resolved(str(getattr(operator, "links", {}).get(self._key, "")), ti_key)


JOB_LINKS = (Link("YARN application", "cluster"), Link("TensorBoard", "tensorboard"))
SERVICE_LINKS = (Link("Endpoint", "endpoint"),)


def show_links(task: Any, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Store new links at once. Airflow itself would show them only after the task has ended or deferred."""
    for key, url in now.items() - before.items() if task else ():
        push_xcom_to_database(task, _link_key(key), _resolved(url, task))


def _resolved(url: str, task: Any) -> str:
    address = {name: getattr(task, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
    return page_url(url.removeprefix(_PAGE), **address) if url.startswith(_PAGE) else url


def _link_key(key: str) -> str:
    return f"_link_tfsub_{key}"
