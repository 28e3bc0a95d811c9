"""The task that takes a service back to an earlier version."""

from __future__ import annotations

import time
from typing import Any

from airflow.sdk import Context

from airflow_tfsub.integrations import used_connections
from airflow_tfsub.integrations.xcoms import SERVICE_LINKS
from airflow_tfsub.operators.arguments import Duration, Options, Templated
from airflow_tfsub.operators.service import waiter_of
from airflow_tfsub.operators.waiting import WaitingOperator
from airflow_tfsub.spec.sensors import ServiceChoice


class ModelRollbackOperator(WaitingOperator):
    """Move a running service to the version that it served before, without dropping a request.

    :param name: The service's name, or a ModelServeOperator's output. With that, the task is skipped once the service
        has left the output's version. Required.
    :param version: The version to go to. Default: the one before.
    :param startup_timeout: The longest time until every replica serves it. Default: `[tfsub] startup_timeout`.
    """

    SPEC = ServiceChoice
    name: Templated[Options]
    operator_extra_links = SERVICE_LINKS
    ui_color = "#dae8fc"

    def __init__(
        self,
        *,
        name: Templated[Options] = None,
        version: Templated[int] = None,
        startup_timeout: Templated[Duration] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())
        self.check_arguments()

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.controller import ServiceController
        from airflow_tfsub.serving.rollouts import roll_back

        began = time.time()
        with self.showing_errors(context):
            spec = ServiceChoice.parse(self.arguments())
            self.follow_connection(self.name)
            used_connections.remember(self.conn_id, self.dag_id)
            service = ServiceController(self.with_retries(self.cluster), spec.name)
            requester = self.with_retries(lambda: self.origin(context, service.cluster)).prefix
            undo = self.name.get("version") if isinstance(self.name, dict) else None
            rollout = self.with_retries(lambda: roll_back(service, spec.version, requester, spec.startup_timeout, undo))
            self.log.info("Taking service %s back to version %s", spec.name, rollout.version)
            return self.wait_for(waiter_of(self.conn_id, spec.name, rollout), context, began)
