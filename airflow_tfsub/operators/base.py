"""The base of all tasks: their connection, parse-time checks, and errors that Airflow understands."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from airflow.sdk import DAG, BaseOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.sdk.log import mask_secret

from airflow_tfsub.errors import JobInterrupted, ModelSuperseded, SpecError, TfsubError
from airflow_tfsub.integrations.airflow_internals import is_being_expanded
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.operators.arguments import (
    RENAMED,
    Resolvable,
    refuse_unknown_arguments,
    templated_arguments,
    with_inherited_arguments,
    without_templates,
)
from airflow_tfsub.remote.fs.retry import wait_until
from airflow_tfsub.spec.base import LATER, Spec

if TYPE_CHECKING:
    from airflow_tfsub.backends.cluster import ClusterContext
    from airflow_tfsub.integrations.mlflow.tracker import MlflowTracker
    from airflow_tfsub.jobs.identity import TaskKey, TaskTry

RETRY_SECONDS = 5
STOPPED = "The task was stopped."
T = TypeVar("T")
# A password, or a token in the user's place.
_URL_SECRET = re.compile(r"https?://(?:[^/@\s:]*:)?([^/@\s]+)@")


class TfsubOperator(BaseOperator):
    """The base of this provider's tasks. They import the layers below inside methods, which keeps parsing cheap.

    :param conn_id: The connection, which picks the cluster. See docs/local.md, docs/yarn.md and docs/kubernetes.md.
        Default: `tfsub_default`.
    :param mlflow_conn_id: The connection to an MLflow server, for training, exports and rollouts. See docs/mlflow.md.
        Default: the upstream task's, or the one that `conn_id`'s extras name.
    """

    ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # the `Templated` arguments in its signature and in those of its bases
    EXCLUDED: ClassVar[tuple[str, ...]] = ()  # its bases' arguments that it does not take
    SPEC: ClassVar[type[Spec]]  # validates the arguments, unless it overrides `parse_arguments`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A user's subclass inherits all of this as any class does.
        if cls.__module__.startswith("airflow_tfsub."):
            cls.ARGUMENTS = tuple(name for name in templated_arguments(cls) if name not in cls.EXCLUDED)
            fields = ("conn_id", "mlflow_conn_id", *(RENAMED.get(name, name) for name in cls.ARGUMENTS))
            cls.template_fields = (*vars(cls).get("template_fields", ()), *fields)
            cls.__doc__ = with_inherited_arguments(cls, cls.EXCLUDED)

    def __init__(
        self,
        *,
        conn_id: str | Resolvable = "tfsub_default",
        mlflow_conn_id: str | Resolvable | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unknown_arguments(type(self), kwargs, kwargs.get("task_id"))
        if isinstance(kwargs["default_args"].get("resources"), str):
            raise SpecError(
                'default_args: Airflow hands "resources" to every task and reads it as its own. Write "job_resources".'
            )
        super().__init__(**kwargs)
        self.conn_id = cast(str, conn_id)  # once it is rendered
        self.mlflow_conn_id = cast(str | None, mlflow_conn_id)
        self._result: dict[str, Any] = {}
        self._killed = False

    @property
    def dag_folder(self) -> str | None:
        return folder_of(self.get_dag())

    def render_template(self, content: Any, *arguments: Any, **more: Any) -> Any:
        """Render a template, and mask passwords in URLs, such as a package index's, before Airflow stores them."""
        rendered = super().render_template(content, *arguments, **more)
        for secret in _URL_SECRET.findall(rendered) if isinstance(rendered, str) else ():
            mask_secret(secret)
        return rendered

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        """Return the task's inputs and its outputs so far, each as a URI, another task's output or None."""
        return (), ()

    def get_openlineage_facets_on_start(self) -> Any:
        """Return the task's lineage. OpenLineage calls this again when the task has ended."""
        from airflow_tfsub.integrations.lineage import lineage_of

        return lineage_of(*self.data_flow(), self.dag_folder or ".")

    def emit(self, line: str) -> None:
        self.log.info("%s", masked(line))

    def with_retries(self, begin: Callable[[], T]) -> T:
        """Call `begin`, which must be safe to repeat, and retry it while the cluster or its storage does not answer."""
        from airflow_tfsub.jobs.retry import with_retries

        def pause() -> None:
            self._sleep(RETRY_SECONDS)
            if self._killed:
                raise JobInterrupted(STOPPED)

        return with_retries(begin, self.emit, pause)

    def _sleep(self, seconds: float) -> None:
        """Sleep, but no longer than until the task is killed."""
        wait_until(lambda: self._killed, seconds, min(seconds, 0.1))

    def cluster(self) -> ClusterContext:
        from airflow_tfsub.integrations.connections import cluster_for

        return cluster_for(self.conn_id)

    def follow_connection(self, result: object) -> None:
        """Switch to the connection in another task's result, where the job or service that it started runs."""
        if isinstance(result, Mapping):
            self.conn_id = result.get("conn_id", self.conn_id)
            self.mlflow_conn_id = self.mlflow_conn_id or result.get("mlflow", {}).get("conn_id")

    def tracker(self, cluster: ClusterContext) -> MlflowTracker:
        from airflow_tfsub.integrations.mlflow.tracker import MlflowTracker

        return MlflowTracker(cluster, self.mlflow_conn_id, self.emit)

    def origin(self, context: Context, cluster: ClusterContext) -> TaskKey:
        from airflow_tfsub.integrations.deployment import deployment_of
        from airflow_tfsub.jobs.identity import TaskKey

        task = context["ti"]
        index = -1 if task.map_index is None else task.map_index
        return TaskKey(deployment_of(cluster), task.dag_id, task.run_id, task.task_id, index)

    def this_try(self, context: Context) -> TaskTry:
        from airflow_tfsub.jobs.identity import TaskTry

        task = context["ti"]
        return TaskTry(str(task.id), task.try_number, task.max_tries, self.retries or 0)

    @classmethod
    def parse_arguments(cls, given: Mapping[str, Any], folder: str | None) -> object:
        """Raise SpecError for what is wrong among the values that are known. Relative paths start at `folder`."""
        return cls.SPEC.parse(given)

    def store_arguments(self, values: Mapping[str, object]) -> None:
        """Set an attribute for each template field among a constructor's `locals()`."""
        for name in values.keys() & self.template_fields:
            setattr(self, name, values[name])

    def check_arguments(self) -> None:
        """Check the arguments as the DAG is parsed, except those that are known only when the task runs."""
        given = self.arguments()
        self._from_tasks = [name for name, value in given.items() if isinstance(value, XComArg)]
        known = {name: LATER if is_being_expanded(self) else without_templates(value) for name, value in given.items()}
        with with_task_id(self.task_id):
            self.parse_arguments(known, self.dag_folder)

    def arguments(self) -> dict[str, Any]:
        """Return the values of the template fields. One that came from a task that returned nothing is an error."""
        given = {name: getattr(self, RENAMED.get(name, name)) for name in self.ARGUMENTS}
        for name in getattr(self, "_from_tasks", ()):
            if given[name] is None:
                raise SpecError(f"{name}: the task that it comes from returned nothing.")
        return given


def folder_of(dag: DAG | None) -> str | None:
    return os.path.dirname(os.path.abspath(dag.fileloc)) if dag and dag.fileloc else None


@contextlib.contextmanager
def with_task_id(task_id: str) -> Iterator[None]:
    """Add the task's id to a SpecError, since at parse time no task log shows whose it is."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f'Task "{task_id}": {error}') from None


@contextlib.contextmanager
def airflow_errors() -> Iterator[None]:
    """Translate errors for Airflow: skip a superseded model's task, and do not retry a permanent error."""
    try:
        yield
    except ModelSuperseded as error:
        raise AirflowSkipException(str(error)) from None
    except TfsubError as error:
        # It may quote a script's last lines.
        error.args = (masked(str(error)),)
        if not error.permanent or isinstance(error, AirflowFailException):
            raise
        # Keep its class for callbacks, and add the base class that tells Airflow not to retry.
        kind = type(error)
        final = type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__})
        translated = final(str(error))
        vars(translated).update(vars(error))
        raise translated from None
