"""What DataPrepOperator and TFTrainOperator share: run one job."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_tfsub.hooks.display import JOB_LINKS
from airflow_tfsub.hooks.masking import secrets_in
from airflow_tfsub.operators.base import no_useless_retries
from airflow_tfsub.operators.launching import Duration, LaunchingOperator
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.spec.job_rules import parse_job

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.backends.site import Site
    from airflow_tfsub.training.record import Work

DEFAULT_RESOURCES = "memory=4G,vcores=1"
COMMON_ARGUMENTS = (
    *("code", "command", "requirements", "environment", "python", "image", "env", "resources"),
    *("input_path", "output_path", "staging", "max_restarts", "queue", "scheduler"),
    *("files", "shard_input", "yarn", "kubernetes"),
    *("queue_timeout", "startup_timeout", "stall_timeout", "timeout"),
)


class JobOperator(LaunchingOperator):
    TRAINING: ClassVar[bool]
    operator_extra_links = JOB_LINKS

    def __init__(
        self,
        *,
        code: str | Any = None,
        command: str | Sequence[Any] | Any = None,
        input_path: str | Any = None,
        output_path: str | Any = None,
        staging: str | Any = None,
        max_restarts: int | Any = None,
        scheduler: str | Any = None,
        files: Sequence[str] | Mapping[str, str] | Any = None,
        shard_input: bool | Any = None,
        yarn: Mapping[str, Any] | Any = None,
        kubernetes: Mapping[str, Any] | Any = None,
        queue_timeout: Duration = None,
        stall_timeout: Duration = None,
        timeout: Duration = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.code = code
        self.command = command
        self.input_path = input_path
        self.output_path = output_path
        self.staging = staging
        self.max_restarts = max_restarts
        self.scheduler = scheduler
        self.files = files
        self.shard_input = shard_input
        self.yarn = yarn
        self.kubernetes = kubernetes
        self.queue_timeout = queue_timeout
        self.stall_timeout = stall_timeout
        self.timeout = timeout

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> JobSpec:
        return parse_job(given, folder)

    def read_spec(self, folder: str) -> tuple[JobSpec, str]:
        """The job, and the folder at which its requirements' paths start."""
        return self.check(self.arguments(self.ARGUMENTS), folder), folder

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        inputs, outputs = flow_of(self._result)
        return [self.input_path, *inputs], [*outputs, self.output_path and self._result.get("output_path")]

    def execute(self, context: Context) -> dict[str, Any]:
        began = time.time()
        with no_useless_retries():
            return self.run_job(
                context, self.patiently(self.site), lambda: self.read_spec(self.dag_folder or "."), began
            )

    def run_job(
        self, context: Context, site: Site, read_spec: Callable[[], tuple[JobSpec, str]], began: float
    ) -> dict[str, Any]:
        """The spec is read only when it is needed: a retry adopts a live job even if the code has moved since."""
        from airflow_tfsub.training.planning import prepare_work
        from airflow_tfsub.training.submission import start
        from airflow_tfsub.triggers.watches import JobWatch

        this_try = self.this_try(context)

        def prepare() -> Work:
            work = prepare_work(site, *read_spec(), training=self.TRAINING)
            return dataclasses.replace(work, detached=not self.wait, secrets=secrets_in(work.spec.roles().values()))

        job = self.patiently(lambda: start(site, self.origin(context, site), this_try, prepare))
        watch = JobWatch(conn_id=self.conn_id, job=job.name, watcher=this_try.id, until_submitted=not self.wait)
        return self.wait_for(watch, context, began)


def flow_of(result: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """A job's inputs and its main output. Each has a folder for data, which one that saves a model seldom uses."""
    return result.get("inputs", []), [result.get("saved_model_path") or result.get("output_path")]
