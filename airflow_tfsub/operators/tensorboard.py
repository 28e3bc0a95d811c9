"""The task that keeps a TensorBoard up."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_tfsub.hooks.display import Link
from airflow_tfsub.hooks.masking import secrets_in
from airflow_tfsub.operators.base import naming, no_useless_retries, template_fields
from airflow_tfsub.operators.hosting import COMMON_ARGUMENTS, HostingOperator, watch_of
from airflow_tfsub.spec.service import BoardSpec

if TYPE_CHECKING:
    from airflow.sdk import Context


class TensorBoardOperator(HostingOperator):
    """Start a TensorBoard that outlives the task and the DAG run, or give the running one more to show.

    `log_dir` is a folder, a dict of folders by label, or a training task's output, whose run joins the earlier ones.
    ServiceStopOperator ends it. docs/reference.md describes every argument.
    """

    ARGUMENTS = (*COMMON_ARGUMENTS, "log_dir")
    template_fields = template_fields(*ARGUMENTS)
    operator_extra_links = (Link("TensorBoard", "endpoint"),)

    def __init__(self, *, log_dir: str | Mapping[str, Any] | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log_dir = log_dir
        with naming(self.task_id):
            self.check(self.early_arguments(self.ARGUMENTS), self.dag_folder)

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> BoardSpec:
        return BoardSpec.parse(given)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.serving.rollouts import show
        from airflow_tfsub.serving.service import Service

        began, folder = time.time(), self.dag_folder or "."
        with no_useless_retries():
            spec = self.check(self.arguments(self.ARGUMENTS), folder)
            rollout = show(Service(self.site(), spec.name), spec, folder, secrets_in([spec]))
            return self.wait_for(watch_of(self.conn_id, spec.name, rollout, self.wait), context, began)
