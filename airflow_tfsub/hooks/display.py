"""What a task leaves in its XComs for Airflow's UI: its links, and where its job and its model are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseOperatorLink

# {"format_version": 1, "conn_id": ..., "job": ...}
JOB_KEY = "tfsub_job"
# The id of the connection that an export has used.
MODELS_KEY = "tfsub_models"


class Link(BaseOperatorLink):
    """`key` is one of those in a watch's `links`."""

    def __init__(self, title: str, key: str) -> None:
        self._title, self._key = title, key

    @property
    def name(self) -> str:
        return self._title

    @property
    def xcom_key(self) -> str:
        return _link_key(self._key)

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Airflow stores this whenever the task's process ends, and shows no link that is empty."""
        return str(getattr(operator, "links", {}).get(self._key, ""))


JOB_LINKS = (Link("YARN application", "cluster"), Link("TensorBoard", "tensorboard"))
SERVICE_LINKS = (Link("Endpoint", "endpoint"),)


def show_links(task: Any, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Airflow itself would show them only once the task has ended or is deferred."""
    for key, url in now.items() - before.items():
        leave(task, _link_key(key), url)


def leave(task: Any, key: str, value: Any) -> None:
    """In the database, whatever the XCom backend is, since the API server reads only that. A fault is passed over."""
    from airflow.sdk.execution_time.comms import SetXCom

    from airflow_tfsub.hooks import supervisor

    if task and supervisor.is_there():
        where = {name: getattr(task, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        supervisor.ask(SetXCom(key=key, value=value, **where))


def _link_key(key: str) -> str:
    return f"_link_tfsub_{key}"
