"""The task that serves a model."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_tfsub.operators.base import naming, no_useless_retries, template_fields
from airflow_tfsub.operators.launching import LaunchingOperator
from airflow_tfsub.spec.release import ServiceSpec
from airflow_tfsub.spec.software import absolute

if TYPE_CHECKING:
    from airflow.sdk import Context


class ModelServeOperator(LaunchingOperator):
    """Start a service for a model, or move the running one to it, and wait until every replica serves it.

    The service outlives the task. The result has its `version` and `endpoints`. With `wait=False` the task ends at
    once, and a ModelServeSensor takes its output. docs/reference.md describes every argument.
    """

    ARGUMENTS = (
        *("model", "name", "replicas", "server", "host", "port"),
        *("resources", "requirements", "environment", "python", "image", "env", "startup_timeout"),
    )
    template_fields = template_fields(*ARGUMENTS)
    ui_color = "#dae8fc"

    def __init__(
        self,
        *,
        model: str | Any = None,
        name: str | Any = None,
        replicas: int | Any = None,
        server: str | Any = None,
        host: str | Any = None,
        port: int | Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.name = name
        self.replicas = replicas
        self.server = server
        self.host = host
        self.port = port
        with naming(self.task_id):
            self.check(self.early_arguments(self.ARGUMENTS), self.dag_folder)

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> ServiceSpec:
        spec = ServiceSpec.parse(given)
        return (
            spec.model_copy(update={"environment": absolute(spec.environment, folder)})
            if spec.environment and folder
            else spec
        )

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.service import Service
        from airflow_tfsub.triggers.watches import ServiceWatch

        began, folder = time.time(), self.dag_folder or "."
        with no_useless_retries():
            spec = self.check(self.arguments(self.ARGUMENTS), folder)
            service = Service(self.site(), spec.name or spec.model.name)
            rollout = service.begin(spec, folder)
            self.log.info("Bringing service %s to version %s of %s", service.name, rollout.version, spec.model.name)
            watch = ServiceWatch(
                conn_id=self.conn_id,
                service=service.name,
                version=rollout.version,
                rollout=rollout.id,
                owns_rollout=True,
                until_submitted=not self.wait,
            )
            return self.wait_for(watch, context, began)
