"""The task that takes a service back to an earlier version."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from airflow_tfsub.hooks.display import SERVICE_LINKS
from airflow_tfsub.operators.base import naming, no_useless_retries, template_fields
from airflow_tfsub.operators.hosting import watch_of
from airflow_tfsub.operators.launching import Duration
from airflow_tfsub.operators.waiting import WaitingOperator
from airflow_tfsub.spec.waits import ServiceChoice

if TYPE_CHECKING:
    from airflow.sdk import Context

_ARGUMENTS = ("name", "version", "startup_timeout")


class ModelRollbackOperator(WaitingOperator):
    """Move a running service to the version that it served before, without dropping a request.

    :param name: the service's name, or a ModelServeOperator's output. Then the task is skipped if the service has
        left that output's version already.
    :param version: the version to go to instead.
    :param startup_timeout: until every replica serves it.
    """

    template_fields = template_fields(*_ARGUMENTS)
    operator_extra_links = SERVICE_LINKS
    ui_color = "#dae8fc"

    def __init__(
        self, *, name: str | Any = None, version: int | Any = None, startup_timeout: Duration = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.version = version
        self.startup_timeout = startup_timeout
        with naming(self.task_id):
            ServiceChoice.parse(self.early_arguments(_ARGUMENTS))

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.rollouts import roll_back
        from airflow_tfsub.serving.service import Service

        began = time.time()
        with no_useless_retries():
            spec = ServiceChoice.parse(self.arguments(_ARGUMENTS))
            self.follow_connection(self.name)
            service = Service(self.site(), spec.name)
            asker = self.origin(context, service.site).prefix
            undo = self.name.get("version") if isinstance(self.name, dict) else None
            rollout = roll_back(service, spec.version, asker, spec.startup_timeout, undo)
            self.log.info("Taking service %s back to version %s", spec.name, rollout.version)
            return self.wait_for(watch_of(self.conn_id, spec.name, rollout), context, began)
