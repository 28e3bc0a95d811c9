"""The name that keeps this Airflow's jobs apart from those of another with the same DAGs and the same workspace."""

import secrets
import time

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.integrations import airflow_internals

VARIABLE = "tfsub_deployment"
# Tasks that find no name at the same moment each store one. After this long, they all read the same.
SETTLE_SECONDS = 3.0
_DESCRIPTION = (
    "Marks this Airflow's airflow-tfsub jobs. Change it only in a copy of this database, and never while jobs run."
)


def deployment_of(cluster: ClusterContext) -> str:
    """Return this Airflow's name: the `deployment` setting, or else a Variable that the first task generates."""
    if cluster.settings.deployment or not airflow_internals.has_supervisor():
        return cluster.settings.deployment or ""
    if name := _read():
        made_at = name.rpartition("-")[2]
        if not made_at.isdecimal() or abs(time.time() - int(made_at)) > SETTLE_SECONDS + 1:
            return name
    else:
        airflow_internals.put_variable(VARIABLE, f"{secrets.token_hex(4)}-{int(time.time())}", _DESCRIPTION)
    time.sleep(SETTLE_SECONDS)
    if not (name := _read()):
        raise Unavailable(f"Airflow did not store the Variable {VARIABLE}. Set `deployment` in its [tfsub] section.")
    return name


def stored_name(cluster: ClusterContext) -> str:
    """Return this Airflow's name outside a task. It is empty if no task has generated one yet."""
    return cluster.settings.deployment or _read() or ""


def _read() -> str | None:
    try:
        return airflow_internals.get_variable(VARIABLE)
    except Unavailable as error:
        raise Unavailable(f"{error} If that lasts, set `deployment` in its [tfsub] section.") from None
