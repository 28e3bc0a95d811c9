"""The base of the operators that run one job."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Context

from airflow_tfsub.errors import SpecError
from airflow_tfsub.integrations import used_connections
from airflow_tfsub.integrations.masking import masked, secrets_in
from airflow_tfsub.integrations.xcoms import JOB_LINKS
from airflow_tfsub.jobs.kinds.base import JobKind
from airflow_tfsub.jobs.kinds.train import TRAIN
from airflow_tfsub.operators.arguments import Command, Duration, Location, Templated
from airflow_tfsub.operators.launching import LaunchingOperator
from airflow_tfsub.spec.job import JobSpec

if TYPE_CHECKING:
    from airflow_tfsub.backends.cluster import ClusterContext
    from airflow_tfsub.jobs.record import PreparedJob


class JobOperator(LaunchingOperator):
    """The base of the tasks that run one job.

    :param command: A shell line or a list, with placeholders. See docs/jobs.md#commands-and-placeholders. Required.
    :param code: A folder, a file, or a zip or tar archive.
    :param files: Further files to put beside the code.
    :param input_path: A path, or the output of a `DataPrepOperator` or a `DataSensor`.
    :param inputs: Further paths or tasks' outputs, by name. Each is staged as `input_path` is, and is `%inputs.NAME%`.
    :param shard_input: Give each worker its own share of the input. See docs/jobs.md#shares-and-shards. Default: false,
        but true with `shards`.
    :param output_path: Where the job writes its data. See docs/jobs.md#paths. Default: in the workspace.
    :param staging: Whether paths are copied to the replicas: `auto`, `copy` or `direct`. Default: `auto`.
    :param max_restarts: Restarts within one try of the task. Default: 0.
    :param scheduler: The Kubernetes scheduler. See docs/kubernetes.md#queues-and-gangs. Default: the connection's.
    :param queue_timeout: The longest wait in a queue. Default: `[tfsub] queue_timeout`.
    :param stall_timeout: The longest time without any output. See docs/guarantees.md#under-faults.
    :param timeout: The longest run in one try of the task, with restarts and without time in a queue. Default: `[tfsub]
        timeout`.
    """

    KIND: ClassVar[JobKind]
    input_path: Templated[Location]
    output_path: Templated[Location]
    operator_extra_links = JOB_LINKS

    def __init__(
        self,
        *,
        command: Templated[Command] = None,
        code: Templated[Location] = None,
        files: Templated[Sequence[str] | Mapping[str, str]] = None,
        input_path: Templated[Location] = None,
        inputs: Templated[Mapping[str, object]] = None,
        shard_input: Templated[bool] = None,
        output_path: Templated[Location] = None,
        staging: Templated[str] = None,
        max_restarts: Templated[int] = None,
        scheduler: Templated[str] = None,
        queue_timeout: Templated[Duration] = None,
        stall_timeout: Templated[Duration] = None,
        timeout: Templated[Duration] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())

    @classmethod
    def parse_arguments(cls, given: Mapping[str, Any], folder: str | None) -> JobSpec:
        return cls.KIND.parse(given, folder)

    def read_spec(self, context: Context, cluster: ClusterContext, folder: str) -> tuple[JobSpec, str]:
        """Return the job's spec, and the base folder of its requirements' paths."""
        return self.parse_arguments(self.arguments(), folder), folder

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        inputs, outputs = flow_of(self._result)
        return [self.input_path, *inputs], [*outputs, self.output_path and self._result.get("output_path")]

    def execute(self, context: Context) -> dict[str, Any]:
        began, folder = time.time(), self.dag_folder or "."
        with self.showing_errors(context):
            cluster = self.with_retries(self.cluster)
            return self.run_job(context, cluster, self.KIND, lambda: self.read_spec(context, cluster, folder), began)

    def run_job(
        self,
        context: Context,
        cluster: ClusterContext,
        kind: JobKind,
        read_spec: Callable[[], tuple[JobSpec, str]],
        began: float,
    ) -> dict[str, Any]:
        """Start or adopt a job and wait. The spec is read lazily, so a retry adopts it even if the code has moved."""
        from airflow_tfsub.jobs.planning import prepare_job
        from airflow_tfsub.jobs.submission import start
        from airflow_tfsub.release.warm_start import with_warm_start
        from airflow_tfsub.triggers.waiters import JobWaiter

        this_try = self.this_try(context)
        used_connections.remember(self.conn_id, self.dag_id)

        def prepare() -> PreparedJob:
            work = with_warm_start(cluster.workspace, prepare_job(cluster, *read_spec(), kind))
            if kind is TRAIN and _holds_secret(work.spec.hyperparameters):
                raise SpecError(
                    "hyperparameters: one holds a secret, and they are stored with the model. Pass it in `env`."
                )
            return dataclasses.replace(work, detached=not self.wait, secrets=secrets_in(work.spec.roles().values()))

        job = self.with_retries(lambda: start(cluster, self.origin(context, cluster), this_try, prepare))
        waiter = JobWaiter(conn_id=self.conn_id, job=job.name, watcher=this_try.id, until_submitted=not self.wait)
        return self.wait_for(waiter, context, began)


def _holds_secret(value: object) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_holds_secret, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and masked(value) != value


def flow_of(result: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return a job's inputs and its main output: its model, or else its data folder, which training seldom uses."""
    return result.get("inputs", []), [result.get("saved_model_path") or result.get("output_path")]
