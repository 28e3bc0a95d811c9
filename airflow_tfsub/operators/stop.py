"""The task that ends a service."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_tfsub.operators.base import TfsubOperator, naming, no_useless_retries, template_fields
from airflow_tfsub.spec.waits import ServiceChoice

if TYPE_CHECKING:
    from airflow.sdk import Context


class ServiceStopOperator(TfsubOperator):
    """Stop a model's service or a TensorBoard, and wait until its replicas are gone. Its versions stay.

    :param name: the service's name, or the output of the task that started it.
    """

    template_fields = template_fields("name")
    ui_color = "#dae8fc"

    def __init__(self, *, name: str | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name
        with naming(self.task_id):
            ServiceChoice.parse(self.early_arguments(["name"]))

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.service import Service

        with no_useless_retries():
            name = ServiceChoice.parse(self.arguments(["name"])).name
            self.follow_connection(self.name)
            Service(self.site(), name).stop()
        self.log.info("Service %s is stopped.", name)
        return {"name": name}
