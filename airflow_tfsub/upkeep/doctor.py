"""Try all that a job needs of a connection, and say how to mend what fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from airflow_tfsub.agent.store import join, unique
from airflow_tfsub.backends.contract import LOGIN, REACHABILITY
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import TfsubError, Unavailable

OK, FAILED, SKIPPED = "ok", "FAILED", "skipped"


class Result(NamedTuple):
    check: str
    outcome: str
    text: str


def examine(site: Site, begin: Callable[[str], object] = str) -> Iterator[Result]:
    """`begin` hears of each check before it is made."""
    blocked = None
    for name, check in site.backend.checks().items():
        finding = Result(name, SKIPPED, f"It needs {blocked}.") if blocked else _try(name, check, begin)
        if finding.outcome == FAILED and name in (REACHABILITY, LOGIN):
            blocked = name
        yield finding
    yield _try("workspace", lambda: _write(site), begin)


def _try(name: str, check: Callable[[], str], begin: Callable[[str], object]) -> Result:
    begin(name)
    try:
        return Result(name, OK, check())
    except (TfsubError, OSError) as error:
        return Result(name, FAILED, str(error))


def _write(site: Site) -> str:
    """As a job's record is written."""
    workspace = site.workspace
    trial = join(workspace.uri, f".doctor-{unique()}")
    try:
        workspace.store.create(trial, b"trial")
        try:
            workspace.store.read(trial)
        finally:
            workspace.store.delete(trial)
    except OSError as error:
        denied = isinstance(error, PermissionError)
        cure = "Let the connection's user write there" if denied else "Check its address and its space"
        raise Unavailable(
            f"{workspace.uri} cannot be written: {str(error).rstrip('.')}. {cure}, or set another `workspace`."
        ) from None
    if not workspace.is_real:
        return "There is none, and records can be kept in the namespace. Results and models need one."
    return f"{workspace.uri} is writable."
