"""`@task.tensorflow`: a Python function as the distributed job."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_tfsub.bundle import function
from airflow_tfsub.errors import JobFailed, ScriptCannotRun, SpecError
from airflow_tfsub.integrations.airflow_internals import is_being_expanded
from airflow_tfsub.operators.arguments import RENAMED
from airflow_tfsub.operators.base import with_task_id
from airflow_tfsub.operators.train import TFTrainOperator
from airflow_tfsub.spec.job import JobSpec

if TYPE_CHECKING:
    from airflow_tfsub.backends.cluster import ClusterContext

RESULT_KEY = "job_result"
_UNSUPPORTED = ("command", "job_file", "wait")


class FunctionOperator(DecoratedOperator, TFTrainOperator):
    """The operator behind `@task.tensorflow`."""

    custom_operator_name = "@task.tensorflow"
    template_fields = DecoratedOperator.template_fields

    def __init__(self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any) -> None:
        if is_being_expanded(self):
            # Airflow's own, from default_args.
            kwargs.pop("resources", None)
        elif "airflow_queue" in kwargs and kwargs.get("queue") == kwargs["airflow_queue"]:
            del kwargs["queue"]
        kwargs |= {"command": function.COMMAND, "job_file": None, "wait": True}
        super().__init__(python_callable=python_callable, op_args=op_args, op_kwargs=op_kwargs, **kwargs)
        self._package = ""

    def read_spec(self, context: Context, cluster: ClusterContext, folder: str) -> tuple[JobSpec, str]:
        spec, folder = super().read_spec(context, cluster, folder)
        cluster.workspace.require("conn_id", "a function's result needs")
        return spec.model_copy(update={"files": {**spec.files, function.PACKAGE: self._package}}), folder

    def execute(self, context: Context) -> Any:
        with self.showing_errors(context), tempfile.TemporaryDirectory() as self._package:
            # Pass only the context values that the function names, since most of them are not JSON.
            named = list(inspect.signature(self.python_callable).parameters)[len(self.op_args) :]
            kwargs = {name: value for name, value in context.items() if name in named} | dict(self.op_kwargs)
            function.write_package(Path(self._package), self.python_callable, list(self.op_args), kwargs)
            return self._return_value(context, TFTrainOperator.execute(self, context))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        return self._return_value(context, super().execute_complete(context, event))

    def _return_value(self, context: Context, result: dict[str, Any]) -> Any:
        from airflow_tfsub.jobs.paths import attempt_folder
        from airflow_tfsub.remote.protocol.layout import LaunchDir

        def read() -> dict[str, Any]:
            cluster = self.cluster()
            folder = LaunchDir(cluster.workspace.store, attempt_folder(cluster, result["job"], result["attempts"]))
            return folder.store.read_json(folder.returned) or {}

        context["ti"].xcom_push(RESULT_KEY, result)
        answer, name = self.with_retries(read), self.python_callable.__name__
        kept = f" Its model is in {result['saved_model_path']}." if result["saved_model_path"] else ""
        if "error" in answer:
            raise ScriptCannotRun(
                f"{name}() has run, but its result travels as JSON, and {answer['error']}. Return text, numbers, "
                f"arrays, lists and dicts.{kept}"
            )
        if not answer:
            raise JobFailed(f"{name}() ended its process, and did not return. Leave out its call to exit.{kept}")
        return answer["value"]


def tensorflow_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> TaskDecorator | Callable[[Callable[..., Any]], TaskDecorator]:
    """Run the function on every replica of a job, and return what it returns on the chief.

    It takes TFTrainOperator's arguments, less `command`, `job_file` and `wait`.
    """
    renamed = {RENAMED.get(name, name): value for name, value in kwargs.items()}
    if "airflow_queue" in renamed:
        # A mapped task is queued before its operator is created.
        renamed["queue"] = renamed["airflow_queue"]

    def decorate(callable_: Callable[..., Any]) -> TaskDecorator:
        with with_task_id(kwargs.get("task_id", callable_.__name__)):
            if other := next((name for name in _UNSUPPORTED if name in kwargs), None):
                raise SpecError(f'@task.tensorflow has no argument "{other}". Leave it out, or use TFTrainOperator.')
            function.source_of(callable_)
        return task_decorator_factory(
            callable_, multiple_outputs=multiple_outputs, decorated_operator_class=FunctionOperator, **renamed
        )

    return decorate(python_callable) if python_callable else decorate
