"""The task that serves a model."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_tfsub.hooks.display import SERVICE_LINKS
from airflow_tfsub.hooks.masking import secrets_in
from airflow_tfsub.operators.base import naming, no_useless_retries, template_fields
from airflow_tfsub.operators.hosting import COMMON_ARGUMENTS, HostingOperator, watch_of
from airflow_tfsub.spec.service import ServiceSpec

if TYPE_CHECKING:
    from airflow.sdk import Context


class ModelServeOperator(HostingOperator):
    """Start a service for a model, or move the running one to it, and wait until every replica has predicted with it.

    The service outlives the task. The result has its `version` and `endpoints`. With `wait=False` the task ends at
    once, and a ModelServeSensor takes its output. docs/reference.md describes every argument.
    """

    ARGUMENTS = (
        *COMMON_ARGUMENTS,
        *("model", "replicas", "server", "grpc_port", "sample", "code", "command", "health_path", "sample_path"),
    )
    template_fields = template_fields(*ARGUMENTS)
    operator_extra_links = SERVICE_LINKS

    def __init__(
        self,
        *,
        model: str | Any = None,
        replicas: int | Any = None,
        server: str | Any = None,
        grpc_port: int | Any = None,
        sample: Mapping[str, Any] | str | Any = None,
        code: str | Any = None,
        command: str | Sequence[Any] | Any = None,
        health_path: str | Any = None,
        sample_path: str | Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.replicas = replicas
        self.server = server
        self.grpc_port = grpc_port
        self.sample = sample
        self.code = code
        self.command = command
        self.health_path = health_path
        self.sample_path = sample_path
        with naming(self.task_id):
            self.check(self.early_arguments(self.ARGUMENTS), self.dag_folder)

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> ServiceSpec:
        return ServiceSpec.parse(given)

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        from airflow_tfsub.models.repository import Repository

        if model := self._result.get("model"):
            return [Repository(self.site().workspace).uri(model, self._result["version"])], ()
        return [self.model] if isinstance(self.model, Mapping) else [], ()

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.rollouts import serve
        from airflow_tfsub.serving.service import Service

        began, folder = time.time(), self.dag_folder or "."
        with no_useless_retries():
            spec = self.check(self.arguments(self.ARGUMENTS), folder)
            service = Service(self.site(), spec.name or spec.model.name)
            rollout = serve(service, spec, folder, self.origin(context, service.site).prefix, secrets_in([spec]))
            self.log.info("Bringing service %s to version %s of %s", service.name, rollout.version, spec.model.name)
            return self.wait_for(watch_of(self.conn_id, service.name, rollout, self.wait), context, began)
