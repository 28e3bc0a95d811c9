"""The name that keeps this Airflow's jobs apart from those of another with the same DAGs and the same workspace."""

from __future__ import annotations

import secrets
import time
from typing import Any

from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time.comms import GetVariable, PutVariable

from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.hooks import supervisor

VARIABLE = "tfsub_deployment"
# Tasks that find none at the same moment each store one, and this long after all read the same.
AGREEING_SECONDS = 3.0
_DESCRIPTION = (
    "Marks this Airflow's airflow-tfsub jobs. Change it only in a copy of this database, and never while jobs run."
)


def deployment_of(site: Site, task: Any) -> str:
    """The setting, or else a Variable that the first task makes up."""
    if site.settings.deployment or not supervisor.is_there():
        return site.settings.deployment or ""
    if name := _read():
        made_at = name.rpartition("-")[2]
        if not made_at.isdecimal() or abs(time.time() - int(made_at)) > AGREEING_SECONDS + 1:
            return name
    else:
        # The API server says "not found" also when its database fails, which this call does not hide.
        task.get_dr_count(dag_id=task.dag_id, run_ids=[task.run_id])
        if not _read():
            value = f"{secrets.token_hex(4)}-{int(time.time())}"
            supervisor.ask(PutVariable(key=VARIABLE, value=value, description=_DESCRIPTION))
    time.sleep(AGREEING_SECONDS)
    if not (name := _read()):
        raise Unavailable(f"Airflow did not store the Variable {VARIABLE}. Set `deployment` in its [tfsub] section.")
    return name


def _read() -> str | None:
    answer = supervisor.ask(GetVariable(key=VARIABLE))
    name: str | None = getattr(answer, "value", None)
    if not name and getattr(answer, "error", None) != ErrorType.VARIABLE_NOT_FOUND:
        raise Unavailable(
            f"Airflow gave no value for the Variable {VARIABLE}. Set `deployment` in its [tfsub] section."
        )
    return name
