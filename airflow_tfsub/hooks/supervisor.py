"""Ask Airflow's API server directly. The SDK's own lookups say "not found" also when it did not answer."""

from __future__ import annotations

from typing import Any

from airflow.sdk.execution_time import task_runner


def is_there() -> bool:
    """Outside a task or a triggerer it is not."""
    return getattr(task_runner, "SUPERVISOR_COMMS", None) is not None


def ask(message: Any) -> Any:
    """The answer, which may be an ErrorResponse, or None."""
    try:
        return task_runner.SUPERVISOR_COMMS.send(message)
    except Exception as error:
        return getattr(error, "error", None)


def task_state(asker: Any, dag_id: str, run_id: str, task_id: str, map_index: int) -> str | None:
    """`asker` is a task instance, or their class."""
    states = asker.get_task_states(dag_id=dag_id, task_ids=[task_id], run_ids=[run_id], map_index=map_index)
    state: str | None = states.get(run_id, {}).get(f"{task_id}_{map_index}" if map_index >= 0 else task_id)
    return state
