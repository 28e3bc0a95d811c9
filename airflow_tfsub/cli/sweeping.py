"""`tfsub sweep`, which asks Airflow's database."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import TypeVar

from airflow_tfsub.cli.connections import airflow_is_set_up, connect
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.spec.sweep import SweepSpec
from airflow_tfsub.training.identity import Origin
from airflow_tfsub.upkeep import sweep as upkeep

_CURE = "Nothing was removed. Run this where Airflow's configuration leads to its database, or use SweepOperator."

T = TypeVar("T")


def sweep(arguments: Namespace) -> None:
    spec = SweepSpec.parse({"delete": arguments.delete, "days": arguments.days})
    site = connect(arguments.conn)
    deployment = site.settings.deployment or _from_database(_deployment)
    with progress(f"Sweeping {site.workspace.uri}"):
        upkeep.sweep(site, deployment, spec, _ask, print)


def _ask(origin: Origin) -> upkeep.States:
    states = _from_database(lambda: _query(origin))
    if states is None:
        raise Unavailable(f"Airflow's database holds no DAG run at all. {_CURE}")
    return states


def _from_database(read: Callable[[], T]) -> T:
    if not airflow_is_set_up():
        raise Unavailable(f"No Airflow is set up here, so none can say which tasks are alive. {_CURE}")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return read()
    except Exception as error:
        raise Unavailable(f"Airflow's database did not answer ({str(error).splitlines()[0]}). {_CURE}") from None


def _deployment() -> str | None:
    from airflow.configuration import ensure_secrets_loaded

    from airflow_tfsub.hooks.deployment import VARIABLE

    return next(filter(None, (backend.get_variable(key=VARIABLE) for backend in ensure_secrets_loaded())), None)


def _query(origin: Origin) -> upkeep.States | None:
    """None for a database without any run, which is more likely the wrong one than one that was emptied."""
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session
    from sqlalchemy import select

    of_run = {"dag_id": origin.dag_id, "run_id": origin.run_id}
    of_task = {**of_run, "task_id": origin.task_id, "map_index": origin.map_index}
    with create_session() as session:
        if session.scalar(select(DagRun.id).limit(1)) is None:
            return None
        run = session.scalar(select(DagRun).filter_by(**of_run))
        return upkeep.States(
            session.scalar(select(TaskInstance.state).filter_by(**of_task)), run.state if run else None
        )
