"""What all of this provider's tasks share: their connection, early checks, and errors that Airflow understands."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.sdk.log import mask_secret

from airflow_tfsub.errors import ModelSuperseded, SpecError, TfsubError
from airflow_tfsub.hooks.masking import masked
from airflow_tfsub.spec.base import LATER
from airflow_tfsub.spec.values import suggestion

if TYPE_CHECKING:
    from airflow.sdk import DAG, Context

    from airflow_tfsub.backends.site import Site
    from airflow_tfsub.training.identity import Origin, Try

# A password, or a token in the user's place.
_URL_SECRET = re.compile(r"https?://(?:[^/@\s:]*:)?([^/@\s]+)@")


class TfsubOperator(BaseOperator):
    """The layers below are imported inside methods, which keeps parsing a DAG cheap."""

    def __init__(self, *, conn_id: str = "tfsub_default", **kwargs: Any) -> None:
        refuse_unknown_arguments(type(self), kwargs, kwargs.get("task_id"))
        if isinstance(kwargs["default_args"].get("resources"), str):
            raise SpecError(
                'default_args: Airflow hands "resources" to every task and reads it as its own. Write "job_resources".'
            )
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self._result: Mapping[str, Any] = {}

    @property
    def from_mapping(self) -> bool:
        """Whether Airflow is making this object from `partial` and `expand`, as the task runs."""
        return bool(getattr(self, "_BaseOperator__from_mapped", False))

    @property
    def dag_folder(self) -> str | None:
        return folder_of(self.get_dag())

    def render_template(self, content: Any, *arguments: Any, **more: Any) -> Any:
        """Airflow stores and shows what is rendered, and would not know a password in a package index's URL."""
        rendered = super().render_template(content, *arguments, **more)
        for secret in _URL_SECRET.findall(rendered) if isinstance(rendered, str) else ():
            mask_secret(secret)
        return rendered

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        """What it reads and what it has written so far: URIs, other tasks' outputs, or None."""
        return (), ()

    def get_openlineage_facets_on_start(self) -> Any:
        """OpenLineage asks this again when the task has ended."""
        from airflow_tfsub.hooks.lineage import lineage_of

        return lineage_of(*self.data_flow(), self.dag_folder or ".")

    def emit(self, line: str) -> None:
        self.log.info("%s", masked(line))

    def site(self) -> Site:
        from airflow_tfsub.hooks.connections import site_for

        return site_for(self.conn_id)

    def follow_connection(self, result: object) -> None:
        """What another task has started is found on that task's connection."""
        if isinstance(result, Mapping):
            self.conn_id = result.get("conn_id", self.conn_id)

    def origin(self, context: Context, site: Site) -> Origin:
        from airflow_tfsub.hooks.deployment import deployment_of
        from airflow_tfsub.training.identity import Origin

        task = context["ti"]
        index = -1 if task.map_index is None else task.map_index
        return Origin(deployment_of(site, task), task.dag_id, task.run_id, task.task_id, index)

    def this_try(self, context: Context) -> Try:
        from airflow_tfsub.training.identity import Try

        task = context["ti"]
        return Try(str(task.id), task.try_number, task.max_tries, self.retries or 0)

    def arguments(self, names: Iterable[str]) -> dict[str, Any]:
        """The values of these arguments. One that came from a task that returned nothing is an error."""
        given = {name: getattr(self, RENAMED.get(name, name)) for name in names}
        for name, value in given.items():
            if value is None and name in getattr(self, "_from_tasks", ()):
                raise SpecError(f"{name}: the task that it comes from returned nothing.")
        return given

    def early_arguments(self, names: Iterable[str]) -> dict[str, Any]:
        """The same, as the DAG is parsed."""
        given = self.arguments(names)
        self._from_tasks = [name for name, value in given.items() if isinstance(value, XComArg)]
        return {name: LATER if self.from_mapping else without_templates(value) for name, value in given.items()}


# BaseOperator has arguments of these names, and Airflow lets no template field share one.
RENAMED = {"resources": "job_resources", "queue": "job_queue"}


def folder_of(dag: DAG | None) -> str | None:
    return os.path.dirname(os.path.abspath(dag.fileloc)) if dag and dag.fileloc else None


def template_fields(*names: str) -> tuple[str, ...]:
    return ("conn_id", *(RENAMED.get(name, name) for name in names))


def without_templates(value: Any) -> Any:
    """LATER in place of each template, and of all else that Airflow resolves when the task runs."""
    if isinstance(value, str):
        return LATER if "{{" in value or "{%" in value else value
    if isinstance(value, Mapping):
        return {key: without_templates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_templates(item) for item in value]
    resolved_later = callable(value) or (hasattr(value, "resolve") and not isinstance(value, os.PathLike))
    return LATER if resolved_later else value


def refuse_unknown_arguments(operator: type, given: Iterable[str], task_id: object) -> None:
    known = _argument_names(operator)
    for name in given:
        if name not in known and not name.startswith("_"):
            own = known - _argument_names(BaseOperator)
            near = suggestion(name, known)
            cure = near if near.startswith("Did") else suggestion(name, own)
            raise SpecError(f'Task "{task_id}": {operator.__name__} has no argument "{name}". {cure}')


@functools.cache
def _argument_names(operator: type) -> frozenset[str]:
    makers = (vars(base)["__init__"] for base in operator.__mro__ if "__init__" in vars(base))
    return frozenset(name for maker in makers for name in inspect.signature(maker).parameters) - {
        "self",
        "args",
        "kwargs",
    }


@contextlib.contextmanager
def naming(task_id: str) -> Iterator[None]:
    """An error at parse time has no task log to tell whose it is."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f'Task "{task_id}": {error}') from None


@contextlib.contextmanager
def no_useless_retries() -> Iterator[None]:
    try:
        yield
    except ModelSuperseded as error:
        raise AirflowSkipException(str(error)) from None
    except TfsubError as error:
        # It may quote a script's last lines.
        error.args = (masked(str(error)),)
        if not error.permanent or isinstance(error, AirflowFailException):
            raise
        # Still its own kind, for callbacks, and also what tells Airflow not to retry.
        kind = type(error)
        final = type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__})
        raise final(str(error)) from None
