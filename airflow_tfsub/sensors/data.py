"""The sensor that waits for data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from airflow_tfsub.operators.base import naming, template_fields
from airflow_tfsub.sensors.base import WatchSensor
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.spec.waits import DataWait

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.triggers.watches import Watch

_ARGUMENTS = ("path", "marker")


class DataSensor(WatchSensor):
    """Wait for a file, or for a folder to hold data. Its output can be a job's `input_path`.

    :param path: a path or URI.
    :param marker: a file in that folder, such as ``_SUCCESS``, that says the data is complete.
    """

    template_fields = template_fields(*_ARGUMENTS)

    def __init__(self, *, path: str | Any = None, marker: str | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = path
        self.marker = marker
        with naming(self.task_id):
            DataWait.parse(self.early_arguments(_ARGUMENTS))

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return [self.path], ()

    def make_watch(self, context: Context) -> Watch:
        from airflow_tfsub.triggers.watches import PathWatch

        wait = DataWait.parse(self.arguments(_ARGUMENTS))
        uri = absolute(wait.path, self.dag_folder or ".")
        self.log.info("Waiting for %s", f"{wait.marker} in {uri}" if wait.marker else uri)
        return PathWatch(conn_id=self.conn_id, uri=uri, marker=wait.marker)
