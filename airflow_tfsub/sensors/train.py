"""The sensor that sees a job through."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from airflow_tfsub.hooks.display import JOB_LINKS
from airflow_tfsub.operators.base import naming, template_fields
from airflow_tfsub.operators.job import flow_of
from airflow_tfsub.sensors.base import WatchSensor
from airflow_tfsub.spec.waits import JobWait

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.triggers.watches import Watch

_ARGUMENTS = ("job", "tfjob")


class TFTrainSensor(WatchSensor):
    """Supervise a job that was started with ``wait=False``, and return what its operator would have.

    It relays the logs and makes the restarts. Its time-out cancels the job, and its retry resumes one that failed.

    :param job: that operator's output, or a job's name.
    :param tfjob: instead of `job`, a TFJob that something else has submitted, as "name" or "namespace/name". It is
        only watched: never restarted, stopped or deleted.
    """

    template_fields = template_fields(*_ARGUMENTS)
    operator_extra_links = JOB_LINKS

    def __init__(self, *, job: str | Any = None, tfjob: str | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.tfjob = tfjob
        with naming(self.task_id):
            JobWait.parse(self.early_arguments(_ARGUMENTS))

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return flow_of(self._result)

    def make_watch(self, context: Context) -> Watch:
        from airflow_tfsub.training.planning import watch_only
        from airflow_tfsub.training.submission import start, take_over
        from airflow_tfsub.training.supervisor import Job
        from airflow_tfsub.triggers.watches import JobWatch

        wait, task = JobWait.parse(self.arguments(_ARGUMENTS)), context["ti"]
        name = wait.job
        if reference := wait.tfjob:
            site = self.site()
            job = start(site, self.origin(context, site), self.this_try(context), lambda: watch_only(site, reference))
            return JobWatch(conn_id=self.conn_id, job=job.name, watcher=str(task.id))
        self.follow_connection(self.job)
        watch = JobWatch(conn_id=self.conn_id, job=name, watcher=str(task.id))
        job = Job(watch.site, name)
        origin = self.origin(context, watch.site)
        job.load()
        job.revisions.update(lambda record: record.but(sensor=origin))
        take_over(job, self.this_try(context), (lambda: job.load().work) if task.try_number > 1 else None)
        return watch
