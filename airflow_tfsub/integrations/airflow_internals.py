"""All that this provider uses of Airflow's private API. A new release of Airflow may move any of it.

DAG files import this module, so each function imports what it needs.
"""

import collections
import contextlib
import functools
import json
from collections.abc import Collection
from typing import Any

from airflow_tfsub.errors import Unavailable


def redact(text: str) -> str:
    """Return the text with the secrets masked that Airflow knows in this process."""
    from airflow.sdk._shared import secrets_masker

    return str(secrets_masker.redact(text))


def is_being_expanded(operator: object) -> bool:
    """Tell whether Airflow is making this operator from `partial` and `expand`, as its task runs."""
    return bool(getattr(operator, "_BaseOperator__from_mapped", False))


# In a task or a triggerer, through the supervisor process. The SDK's own lookups report "not found" also when the
# API server did not answer.


def has_supervisor() -> bool:
    """Tell whether this is a task or a triggerer, which can send messages to Airflow's API server."""
    from airflow.sdk.execution_time import task_runner

    return getattr(task_runner, "SUPERVISOR_COMMS", None) is not None


def get_variable(key: str) -> str | None:
    """Return a Variable's value, or None if it is certain that there is none."""
    from airflow.sdk.exceptions import ErrorType
    from airflow.sdk.execution_time.comms import GetVariable

    def read() -> str | None:
        answer = _send(GetVariable(key=key))
        value: str | None = getattr(answer, "value", None)
        if not value and getattr(answer, "error", None) != ErrorType.VARIABLE_NOT_FOUND:
            raise Unavailable(f"Airflow gave no value for the Variable {key}.")
        return value

    if not has_supervisor():
        return _get_variable_from_database(key)
    if value := read():
        return value
    _require_database()
    return read()


def put_variable(key: str, value: str, description: str) -> None:
    """Store a Variable, and ignore any fault."""
    if has_supervisor():
        from airflow.sdk.execution_time.comms import PutVariable

        _send(PutVariable(key=key, value=value, description=description))
        return
    from airflow.models.variable import Variable

    with contextlib.suppress(Exception):
        Variable.set(key, value, description)


def require_missing_connection(conn_id: str) -> None:
    """Raise Unavailable unless Airflow's API server and its database confirm that there is no such connection."""
    from airflow.sdk.exceptions import ErrorType
    from airflow.sdk.execution_time.comms import GetConnection

    if has_supervisor():
        _require_database()
        if getattr(_send(GetConnection(conn_id=conn_id)), "error", None) != ErrorType.CONNECTION_NOT_FOUND:
            raise Unavailable(f'Airflow\'s API server did not say whether there is a connection "{conn_id}".')


def push_xcom_to_database(task: Any, key: str, value: Any) -> None:
    """Store an XCom in the database whatever the XCom backend is, since the API server reads only that.

    Without a task instance, and after a fault, nothing is stored.
    """
    from airflow.sdk.execution_time.comms import SetXCom

    if task and has_supervisor():
        where = {name: getattr(task, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        _send(SetXCom(key=key, value=value, **where))


def get_task_state(dag_id: str, run_id: str, task_id: str, map_index: int) -> str | None:
    """Return the state of any task instance."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    states = RuntimeTaskInstance.get_task_states(
        dag_id=dag_id, task_ids=[task_id], run_ids=[run_id], map_index=map_index
    )
    state: str | None = states.get(run_id, {}).get(f"{task_id}_{map_index}" if map_index >= 0 else task_id)
    return state


def _send(message: Any) -> Any:
    """Return the supervisor's answer, which may be an ErrorResponse, or None."""
    from airflow.sdk.execution_time import task_runner

    try:
        return task_runner.SUPERVISOR_COMMS.send(message)
    except Exception as error:
        return getattr(error, "error", None)


def _require_database() -> None:
    """Raise unless Airflow's database answers. Unlike a lookup, a count does not pass a fault off as "not found"."""
    from airflow.sdk.execution_time.comms import GetDRCount

    if not hasattr(_send(GetDRCount(dag_id="airflow-tfsub")), "count"):
        raise Unavailable("Airflow's database did not answer.")


# In the `tfsub` command and in the API server, from Airflow's database.


def secrets_backends() -> list[Any]:
    """Return the secrets backends with the database among them, which the SDK's lookups skip outside a task."""
    from airflow.configuration import ensure_secrets_loaded

    return list(ensure_secrets_loaded())


def query_states(dag_id: str | None, run_id: str, task_id: str, map_index: int) -> tuple[str | None, str | None] | None:
    """Return the states of a task instance and of its DAG run, or None if the database has no DAG run at all."""
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session
    from sqlalchemy import select

    of_run = {"dag_id": dag_id, "run_id": run_id}
    with create_session() as session:
        if session.scalar(select(DagRun.id).limit(1)) is None:
            return None
        run = session.scalar(select(DagRun).filter_by(**of_run))
        task = session.scalar(select(TaskInstance.state).filter_by(**of_run, task_id=task_id, map_index=map_index))
        return task, run.state if run else None


def query_xcoms(**columns: object) -> list[tuple[str, Any]]:
    """Return the DAG and the value of each distinct XCom that matches. Values stay plain JSON, and never objects."""
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session
    from sqlalchemy import Text, cast, select

    query = select(XComModel.dag_id, cast(XComModel.value, Text)).filter_by(**columns).distinct()
    with create_session() as session:
        return [(dag_id, _parsed(value)) for dag_id, value in session.execute(query)]


def query_task_instances(
    xcom_keys: Collection[str], **columns: object
) -> list[tuple[str, int, str | None, int, dict[str, dict[str, Any]]]]:
    """Return the id, map index, state and try number of each matching task instance, and its XComs that are dicts."""
    from airflow.models.taskinstance import TaskInstance
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session
    from sqlalchemy import Text, cast, select

    tasks = select(TaskInstance.task_id, TaskInstance.map_index, TaskInstance.state, TaskInstance.try_number)
    notes = select(XComModel.task_id, XComModel.map_index, XComModel.key, cast(XComModel.value, Text))
    found: dict[tuple[str, int], dict[str, Any]] = collections.defaultdict(dict)
    with create_session() as session:
        rows = sorted(session.execute(tasks.filter_by(**columns)), key=lambda row: row[:2])
        notes = notes.filter_by(**columns).where(XComModel.key.in_(xcom_keys)).order_by(XComModel.key)
        for task_id, index, key, text in session.execute(notes):
            if isinstance(value := _parsed(text), dict):
                found[task_id, index][key] = value
    return [(task_id, index, state, number, found[task_id, index]) for task_id, index, state, number in rows]


def query_variables(prefix: str) -> dict[str, str]:
    """Return the Variables in Airflow's database whose keys start with `prefix`."""
    from airflow.models.variable import Variable
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with create_session() as session:
        found = session.scalars(select(Variable).where(Variable.key.startswith(prefix, autoescape=True)))
        return {each.key: each.val or "" for each in found}


def query_connection_ids(conn_types: Collection[str]) -> list[str]:
    """Return the ids of the connections of these types in Airflow's database."""
    from airflow.models.connection import Connection
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with create_session() as session:
        return list(session.scalars(select(Connection.conn_id).where(Connection.conn_type.in_(conn_types))))


def current_user_dependency() -> Any:
    """Return the FastAPI dependency that gives a route the user who is logged in, or answers 401."""
    from airflow.api_fastapi.core_api.security import get_user
    from fastapi import Depends

    return Depends(get_user)


def may_read_dag(user: Any, dag_id: str, part: str | None) -> bool:
    """Ask the auth manager whether a user may read a DAG, or a `part` of it such as "TASK_LOGS"."""
    from airflow.api_fastapi.app import get_auth_manager
    from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
    from airflow.models.dag import DagModel

    details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
    entity = DagAccessEntity[part] if part else None
    return get_auth_manager().is_authorized_dag(method="GET", access_entity=entity, details=details, user=user)


def may_test_connection(user: Any, conn_id: str) -> bool:
    """Ask the auth manager whether a user may read a connection, and create one, as Airflow's own test demands."""
    from airflow.api_fastapi.app import get_auth_manager
    from airflow.api_fastapi.auth.managers.models.resource_details import ConnectionDetails
    from airflow.models.connection import Connection

    details = ConnectionDetails(conn_id=conn_id, team_name=Connection.get_team_name(conn_id))
    is_authorized = functools.partial(get_auth_manager().is_authorized_connection, details=details, user=user)
    return is_authorized(method="GET") and is_authorized(method="POST")


def _get_variable_from_database(key: str) -> str | None:
    from airflow.secrets.metastore import MetastoreBackend

    try:
        return MetastoreBackend().get_variable(key=key)
    except Exception as error:
        if "no such table" in str(error):
            return None
        raise Unavailable(f"Airflow's database did not answer: {str(error).splitlines()[0]}") from None


def _parsed(value: Any) -> Any:
    """Decode an XCom's value, which Airflow stores as JSON that may be encoded twice."""
    try:
        return _parsed(json.loads(value)) if isinstance(value, str) and value[:1] in '"{' else value
    except ValueError:
        return value
