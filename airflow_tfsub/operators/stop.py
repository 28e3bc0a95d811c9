"""The task that ends a service."""

from __future__ import annotations

from typing import Any

from airflow.sdk import Context

from airflow_tfsub.operators.arguments import Options, Templated
from airflow_tfsub.operators.base import TfsubOperator, airflow_errors
from airflow_tfsub.spec.sensors import ServiceChoice


class ServiceStopOperator(TfsubOperator):
    """Stop a model's service or a TensorBoard, and wait until its replicas are gone. Its versions stay.

    :param name: The service's name, or the output of the task that started it. Required.
    """

    SPEC = ServiceChoice
    name: Templated[Options]
    ui_color = "#dae8fc"

    def __init__(self, *, name: Templated[Options] = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())
        self.check_arguments()

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.controller import ServiceController

        with airflow_errors():
            name = ServiceChoice.parse(self.arguments()).name
            self.follow_connection(self.name)
            cluster = self.with_retries(self.cluster)
            self.with_retries(ServiceController(cluster, name).stop)
        self.tracker(cluster).log_service(name)
        self.log.info("Service %s is stopped.", name)
        return {"name": name}
