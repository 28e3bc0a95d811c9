"""Keep a job's secrets masked in every process that relays its output."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.log import mask_secret

if TYPE_CHECKING:
    from airflow_tfsub.spec.job import JobSpec
    from airflow_tfsub.training.record import Work


def masked(text: str) -> str:
    """Airflow masks a task's log file, but not the copy of it that an executor writes to its own output."""
    return str(redact(text))


def secret_variables(spec: JobSpec) -> tuple[str, ...]:
    """Those that hold what Airflow masks in this process, because a template took it from a secret."""
    return tuple(sorted({name for name, value in _variables(spec) if redact(value) != value}))


def restore(work: Work) -> None:
    """A triggerer or a sensor has rendered no template, and would show what a script prints of these."""
    for value in secrets_of(work):
        mask_secret(value)


def secrets_of(work: Work) -> set[str]:
    return {value for name, value in _variables(work.spec) if name in work.secret_variables}


def _variables(spec: JobSpec) -> list[tuple[str, str]]:
    return [each for role in spec.roles().values() for each in role.env.items()]
