"""The task that clears away what no other will."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_tfsub.errors import Unavailable
from airflow_tfsub.operators.base import TfsubOperator, naming, no_useless_retries, template_fields
from airflow_tfsub.spec.sweep import SweepSpec

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.training.identity import Origin
    from airflow_tfsub.upkeep.sweep import States

_ARGUMENTS = ("delete", "days")


class SweepOperator(TfsubOperator):
    """List this deployment's jobs whose tasks are no longer alive, and expired staging files, as `tfsub sweep` does.

    :param delete: cancel and delete them too.
    :param days: for which an unused staging file is kept.
    """

    template_fields = template_fields(*_ARGUMENTS)

    def __init__(self, *, delete: bool | Any = None, days: int | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.delete = delete
        self.days = days
        with naming(self.task_id):
            SweepSpec.parse(self.early_arguments(_ARGUMENTS))

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.upkeep.sweep import sweep

        with no_useless_retries():
            spec = SweepSpec.parse(self.arguments(_ARGUMENTS))
            site = self.site()
            found = sweep(
                site,
                self.origin(context, site).deployment,
                spec,
                lambda origin: _ask(context, origin),
                self.emit,
            )
        return {"found": found, "deleted": spec.delete}


def _ask(context: Context, origin: Origin) -> States:
    from airflow_tfsub.hooks.supervisor import task_state
    from airflow_tfsub.upkeep.sweep import States

    task, dag, run = context["ti"], str(origin.dag_id), origin.run_id
    try:
        if not task.get_dr_count(dag_id=dag, run_ids=[run]):
            return States(None, None)
        state = task_state(task, dag, run, origin.task_id, origin.map_index)
        return States(state, task.get_dagrun_state(dag_id=dag, run_id=run))
    except Exception as error:
        raise Unavailable(f"Airflow did not say whether {dag}.{origin.task_id} is alive: {error}") from None
