"""Keep a job's secrets masked in every process that relays its output."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.log import mask_secret

if TYPE_CHECKING:
    from airflow_tfsub.spec.job import Role
    from airflow_tfsub.spec.service import Hosting
    from airflow_tfsub.training.record import Work

_SHORTEST_LINE = 8


def masked(text: str) -> str:
    """Airflow masks a task's log file, but not the copy of it that an executor writes to its own output."""
    return str(redact(text))


def secrets_in(roles: Iterable[Role | Hosting]) -> tuple[str, ...]:
    """What Airflow masks of their variables and commands in this process, because a template took it from a secret."""
    found: set[str] = set()
    for role in roles:
        for text in (*role.env.values(), *([role.command] if isinstance(role.command, str) else role.command or ())):
            found.update(_hidden_parts(text))
    # Output is relayed line by line.
    lines = (line.strip() for secret in found for line in secret.splitlines())
    return tuple(sorted(found.union(line for line in lines if len(line) >= _SHORTEST_LINE)))


def restore(work: Work) -> None:
    """A triggerer or a sensor has rendered no template, and would show what a script prints of these."""
    for secret in work.secrets:
        mask_secret(secret)


def _hidden_parts(text: str) -> Sequence[str]:
    shown = masked(text)
    if shown == text:
        return []
    parts = re.fullmatch("(.+?)".join(map(re.escape, shown.split("***"))), text, re.DOTALL)
    return [part for part in parts.groups() if part != "***"] if parts else [text]
