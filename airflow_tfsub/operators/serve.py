"""The task that serves a model."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_tfsub.integrations import used_connections
from airflow_tfsub.integrations.masking import secrets_in
from airflow_tfsub.integrations.xcoms import SERVICE_LINKS
from airflow_tfsub.operators.arguments import Command, Location, Options, Templated
from airflow_tfsub.operators.service import ServiceOperator, connection_token, waiter_of
from airflow_tfsub.spec.service import ServiceSpec


class ModelServeOperator(ServiceOperator):
    """Start a service for a model, or move the running one to it, and wait until every replica has predicted with it.

    The service outlives the task. The result has its `version` and `endpoints`. With `wait=False` the task ends at
    once, and a ModelServeSensor takes its output.

    :param model: An export's output, `{"name": ..., "version": ...}`, or a name for its newest version that has not
        been rolled back. Required.
    :param replicas: How many servers run. Default: 1.
    :param server: `auto`, `builtin` or `tensorflow_serving`. See docs/serving.md#servers. Default: `auto`.
    :param batching: Let the built-in server join requests into batches. See docs/server.md#batching. Default: true.
    :param canary: Try the version on a share of real requests first: true, or a dict. See docs/serving.md#canary.
    :param grpc_port: The gRPC port. Default: as for `port`, with 8500.
    :param sample: The request that a version must answer first: a dict, JSON, or a file's path. Default: made from the
        signature.
    :param command: The command of a server of your own. See docs/serving.md#a-server-of-your-own.
    :param code: That server's code.
    :param health_path: The path at which that server answers once it is ready.
    :param sample_path: The path to which `sample` is posted on that server.
    """

    SPEC = ServiceSpec
    model: Templated[Options]
    operator_extra_links = SERVICE_LINKS

    def __init__(
        self,
        *,
        model: Templated[Options] = None,
        replicas: Templated[int] = None,
        server: Templated[str] = None,
        batching: Templated[bool] = None,
        canary: Templated[bool | Options] = None,
        grpc_port: Templated[int] = None,
        sample: Templated[Options | Sequence[object] | Location] = None,
        command: Templated[Command] = None,
        code: Templated[Location] = None,
        health_path: Templated[str] = None,
        sample_path: Templated[str] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())
        self.check_arguments()

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        from airflow_tfsub.models.repository import Repository

        if model := self._result.get("model"):
            return [Repository(self.cluster().workspace).uri(model, self._result["version"])], ()
        return [self.model] if isinstance(self.model, Mapping) else [], ()

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.controller import ServiceController
        from airflow_tfsub.serving.rollouts import serve

        began, folder = time.time(), self.dag_folder or "."
        with self.showing_errors(context):
            spec = ServiceSpec.parse(self.arguments())
            used_connections.remember(self.conn_id, self.dag_id)
            service = ServiceController(self.with_retries(self.cluster), spec.name or spec.model.name)
            requester = self.with_retries(lambda: self.origin(context, service.cluster)).prefix
            rollout = self.with_retries(
                lambda: serve(service, spec, folder, requester, secrets_in([spec]), connection_token(spec))
            )
            self.log.info("Bringing service %s to version %s of %s", service.name, rollout.version, spec.model.name)
            return self.wait_for(waiter_of(self.conn_id, service.name, rollout, self.wait), context, began)
