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
