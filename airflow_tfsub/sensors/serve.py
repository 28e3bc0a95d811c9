"""The sensor that waits for a service."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_tfsub.hooks.display import SERVICE_LINKS
from airflow_tfsub.operators.base import naming, template_fields
from airflow_tfsub.sensors.base import WatchSensor
from airflow_tfsub.spec.waits import ServiceWait

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.triggers.watches import Watch

_ARGUMENTS = ("service", "version")


class ModelServeSensor(WatchSensor):
    """Wait until every replica of a service serves, and return its version and endpoints.

    :param service: a ModelServeOperator's output, or a service's name.
    :param version: the version to wait for. It defaults to the one in that output, or else to any.
    """

    template_fields = template_fields(*_ARGUMENTS)
    operator_extra_links = SERVICE_LINKS

    def __init__(self, *, service: str | Any = None, version: int | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.service = service
        self.version = version
        with naming(self.task_id):
            ServiceWait.parse(self.early_arguments(_ARGUMENTS))

    def make_watch(self, context: Context) -> Watch:
        from airflow_tfsub.triggers.watches import ServiceWatch

        wait = ServiceWait.parse(self.arguments(_ARGUMENTS))
        self.follow_connection(self.service)
        started = self.service if isinstance(self.service, Mapping) and wait.version is None else {}
        self.log.info("Waiting for service %s", wait.service)
        return ServiceWatch(
            conn_id=self.conn_id,
            service=wait.service,
            version=wait.version or started.get("version"),
            rollout=started.get("rollout"),
        )
