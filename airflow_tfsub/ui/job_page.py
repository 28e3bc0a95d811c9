"""What the TensorFlow tab shows of a task: the job of each of its tries, and an error that came before any."""

import collections
import time
from dataclasses import dataclass
from typing import Any

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.output import mask_text
from airflow_tfsub.integrations import xcoms
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.integrations.ui_urls import page_url
from airflow_tfsub.jobs import results
from airflow_tfsub.jobs.record import JobRecord
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.jobs.timeline import STAGES, Timeline, timeline_of
from airflow_tfsub.ui.charts import MAX_CHARTS, Chart, Series, chart
from airflow_tfsub.ui.curves import curves_of, losses_first
from airflow_tfsub.ui.task_instances import TaskInstance, all_jobs, current_job, fingerprint, may_change
from airflow_tfsub.ui.viewer import Viewer

REFRESH_SECONDS = 3
_NO_LOGS = "Its text may quote the job's output, and needs the right to read task logs."
_BEFORE_A_TRY = (None, "scheduled", "queued", "up_for_retry", "restarting")


@dataclass(frozen=True)
class JobSection:
    """What the tab shows of one job."""

    timeline: Timeline
    failures: dict[int, tuple[str, str]]  # by attempt, the error's class and its message
    links: dict[str, str]
    charts: list[Chart]
    dropped_checkpoint: JobRecord | None  # the job before a clear, if this one did not get its checkpoint

    @property
    def may_change(self) -> bool:
        return may_change(self.timeline.record) or "TensorBoard" in self.links


def job_page(viewer: Viewer, task: TaskInstance) -> dict[str, Any]:
    jobs, unreadable = all_jobs(viewer, task)
    notes = [f"Connection {each} cannot be read, so an earlier try's job may be missing." for each in unreadable]
    if (current := current_job(viewer, task)) and all(history[-1].name != current[1] for _, history in jobs):
        hint = "Either it was removed, or Airflow's API server does not see that folder as its workers do."
        notes.append(f"{current[0].workspace.jobs} has no job {current[1]}. {hint}")
    earlier = [*((cluster, history[-1]) for cluster, history in jobs[1:]), None]
    sections = [_section(viewer, task, *job, before) for job, before in zip(jobs, earlier, strict=False)]
    error = task.xcoms.get(xcoms.ERROR_KEY)
    message = masked(str(error.get("message"))) if error and viewer.may_read_logs(task.dag_id) else _NO_LOGS
    return {
        "task": task,
        "sections": sections,
        "notes": notes,
        "error": error and (error.get("kind"), message),
        "awaits_try": task.state in _BEFORE_A_TRY,
        "stages": STAGES,
        "max_charts": MAX_CHARTS,
        "refresh": REFRESH_SECONDS,
        "fingerprint": None if notes or any(each.may_change for each in sections) else fingerprint([task]),
    }


def _section(
    viewer: Viewer,
    task: TaskInstance,
    cluster: ClusterContext,
    history: list[JobRecord],
    before: tuple[ClusterContext, JobRecord] | None,
) -> JobSection:
    record = history[-1]
    may_read_logs, timeline = (
        viewer.may_read_logs(viewer.require_job(record)),
        timeline_of(cluster, history, time.time()),
    )
    failures = {
        attempt: (failure.kind, masked(mask_text(record.work.secrets, failure.message)) if may_read_logs else _NO_LOGS)
        for attempt, failure in timeline.failures.items()
    }
    path = record.work.spec.checkpoint_path
    is_dropped = (
        before and not (path and path == before[1].work.spec.checkpoint_path) and results.has_checkpoint(*before)
    )
    dropped = before[1] if before and is_dropped else None
    return JobSection(timeline, failures, _links(cluster, record, task), _charts(cluster, record), dropped)


def _links(cluster: ClusterContext, record: JobRecord, task: TaskInstance) -> dict[str, str]:
    links, title, handle = {}, cluster.backend.link_title, record.receipt
    if title and handle and handle.url.startswith(("http://", "https://")):
        links[title] = handle.url
    if (tensorboard := TensorBoardLaunch.of(cluster, record)) and tensorboard.url():
        links["TensorBoard"] = page_url("tensorboard", **task.address, job=record.name)
    return links


def _charts(cluster: ClusterContext, record: JobRecord) -> list[Chart]:
    """Return the metrics' charts. `val_loss` shares a chart with `loss`."""
    curves, groups = curves_of(cluster, record), collections.defaultdict[str, list[Series]](list)
    for name in sorted(curves, key=losses_first):
        group = groups[name.removeprefix("val_")]
        group.append(Series(name, curves[name], f"line-{len(group)}", bold=curves[name][-1][1]))
    return [chart(name, series) for name, series in groups.items()]
