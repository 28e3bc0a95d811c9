"""The task that keeps a TensorBoard up."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context

from airflow_tfsub.integrations.masking import secrets_in
from airflow_tfsub.integrations.xcoms import Link
from airflow_tfsub.operators.arguments import Location, Options, Templated
from airflow_tfsub.operators.service import ServiceOperator, connection_token, waiter_of
from airflow_tfsub.spec.service import TensorBoardSpec


class TensorBoardOperator(ServiceOperator):
    """Start a TensorBoard that outlives the task and the DAG run, or give the running one more to show.

    ServiceStopOperator ends it.

    :param log_dir: A folder, a dict of folders by label, or a training task's output, whose run joins the earlier ones.
        See docs/serving.md#tensorboard. Required.
    """

    SPEC = TensorBoardSpec
    operator_extra_links = (Link("TensorBoard", "endpoint"),)

    def __init__(self, *, log_dir: Templated[Location | Options | Sequence[object]] = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())
        self.check_arguments()

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.controller import ServiceController
        from airflow_tfsub.serving.rollouts import add_tensorboard_runs
        from airflow_tfsub.serving.targets import tensorboard_runs

        began, folder = time.time(), self.dag_folder or "."
        with self.showing_errors(context):
            spec = TensorBoardSpec.parse(self.arguments())
            service, token = ServiceController(self.with_retries(self.cluster), spec.name), connection_token(spec)
            rollout = self.with_retries(
                lambda: add_tensorboard_runs(service, spec, folder, secrets_in([spec]), token, self.dag_id)
            )
            runs = tensorboard_runs(service.cluster, spec, folder)
            return self.wait_for(waiter_of(self.conn_id, spec.name, rollout, self.wait, runs), context, began)
