"""`@task.tensorflow`: a Python function as the distributed job."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_tfsub.errors import JobFailed, ScriptCannotRun, SpecError
from airflow_tfsub.operators.base import RENAMED, naming, no_useless_retries
from airflow_tfsub.operators.train import TFTrainOperator
from airflow_tfsub.spec import function
from airflow_tfsub.spec.job import JobSpec

if TYPE_CHECKING:
    from airflow.sdk import Context

RESULT_KEY = "job_result"
_NOT_OURS = ("command", "job_file", "wait")


class FunctionOperator(DecoratedOperator, TFTrainOperator):
    custom_operator_name = "@task.tensorflow"
    template_fields = (*DecoratedOperator.template_fields, *TFTrainOperator.template_fields)

    def __init__(self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any) -> None:
        if self.from_mapping:
            # Airflow's own, from default_args.
            kwargs.pop("resources", None)
        elif "airflow_queue" in kwargs and kwargs.get("queue") == kwargs["airflow_queue"]:
            del kwargs["queue"]
        kwargs |= {"command": function.COMMAND, "job_file": None, "wait": True}
        super().__init__(python_callable=python_callable, op_args=op_args, op_kwargs=op_kwargs, **kwargs)
        self._package = ""

    def read_spec(self, folder: str) -> tuple[JobSpec, str]:
        spec, folder = super().read_spec(folder)
        self.site().workspace.require("conn_id", "a function's result needs")
        return spec.model_copy(update={"files": {**spec.files, function.PACKAGE: self._package}}), folder

    def execute(self, context: Context) -> Any:
        with no_useless_retries(), tempfile.TemporaryDirectory() as self._package:
            # Only what it names of Airflow's context, since most of that is no JSON.
            named = list(inspect.signature(self.python_callable).parameters)[len(self.op_args) :]
            kwargs = {name: value for name, value in context.items() if name in named} | dict(self.op_kwargs)
            function.write_package(Path(self._package), self.python_callable, list(self.op_args), kwargs)
            return self._returned(context, TFTrainOperator.execute(self, context))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        return self._returned(context, super().execute_complete(context, event))

    def _returned(self, context: Context, result: dict[str, Any]) -> Any:
        from airflow_tfsub.agent.plan import Folder
        from airflow_tfsub.training.paths import attempt_folder

        def read() -> dict[str, Any]:
            site = self.site()
            folder = Folder(site.workspace.store, attempt_folder(site, result["job"], result["attempts"]))
            return folder.store.read_json(folder.returned) or {}

        context["ti"].xcom_push(RESULT_KEY, result)
        answer, name = self.patiently(read), self.python_callable.__name__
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
    ours = {RENAMED.get(name, name): value for name, value in kwargs.items()}
    if "airflow_queue" in ours:
        # A mapped task is queued before any object of ours is made.
        ours["queue"] = ours["airflow_queue"]

    def decorate(given: Callable[..., Any]) -> TaskDecorator:
        with naming(kwargs.get("task_id", given.__name__)):
            if other := next((name for name in _NOT_OURS if name in kwargs), None):
                raise SpecError(f'@task.tensorflow has no argument "{other}". Leave it out, or use TFTrainOperator.')
            function.source_of(given)
        return task_decorator_factory(
            given, multiple_outputs=multiple_outputs, decorated_operator_class=FunctionOperator, **ours
        )

    return decorate(python_callable) if python_callable else decorate
