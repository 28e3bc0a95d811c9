"""What the Trials tab shows of a DAG run: for each mapped training task, its trials side by side."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

from airflow_tfsub.integrations import xcoms
from airflow_tfsub.jobs.kinds.train import TRAIN
from airflow_tfsub.jobs.record import JobRecord, record_of
from airflow_tfsub.jobs.timeline import timeline_of
from airflow_tfsub.models.metrics import Metrics
from airflow_tfsub.ui.charts import MAX_CHARTS, Chart, Series, chart
from airflow_tfsub.ui.curves import curves_of, losses_first
from airflow_tfsub.ui.task_instances import TaskInstance, current_job, fingerprint, may_change
from airflow_tfsub.ui.viewer import Viewer

# The stylesheet has a colour for each curve.
MAX_TRIALS, MAX_CURVES = 200, 10
REFRESH_SECONDS = 5


@dataclass
class Trial:
    """One map index of a training task."""

    task: TaskInstance
    record: JobRecord | None  # None until it has a job
    state: str | None  # the task's, or the job's if the task does not wait for it
    exports: list[dict[str, Any]]  # what each export of its model in this DAG run has left in its XCom
    tone: str | None = None  # the colour of its curves, if they are drawn

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return self.record.work.spec.hyperparameters if self.record else {}

    @property
    def metrics(self) -> Metrics:
        return dict(self.record.result["metrics"]) if self.record and self.record.result else {}


@dataclass(frozen=True)
class Sweep:
    """The trials of one mapped task."""

    task_id: str
    count: int
    trials: list[Trial]
    hyperparameters: list[str]
    metrics: list[str]
    charts: list[Chart]


def trials_page(viewer: Viewer, tasks: list[TaskInstance]) -> dict[str, Any]:
    exports = [task.xcoms[xcoms.EXPORT_KEY] for task in tasks if xcoms.EXPORT_KEY in task.xcoms]
    mapped = itertools.groupby((task for task in tasks if task.map_index >= 0), lambda task: task.task_id)
    sweeps = list(filter(None, (_sweep(viewer, list(group), exports) for _, group in mapped)))
    is_live = any(trial.record and may_change(trial.record) for each in sweeps for trial in each.trials)
    return {"sweeps": sweeps, "refresh": REFRESH_SECONDS, "fingerprint": None if is_live else fingerprint(tasks)}


def _sweep(viewer: Viewer, tasks: list[TaskInstance], exports: list[dict[str, Any]]) -> Sweep | None:
    """Return a mapped task's trials, or None if it has started no training job."""

    def exports_of(task: TaskInstance) -> list[dict[str, Any]]:
        job = task.xcoms.get(xcoms.JOB_KEY, {}).get("job")
        return [each for each in exports if job and each.get("job") == job]

    # Of a large sweep, the exported trials are always among those that are shown and drawn.
    chosen = sorted(tasks, key=lambda task: not exports_of(task))[:MAX_TRIALS]
    trials = [_trial(viewer, task, exports_of(task)) for task in chosen]
    started = [trial for trial in trials if trial.record]
    if not started:
        return None
    drawn = sorted(started[:MAX_CURVES], key=lambda trial: trial.task.map_index)
    for number, trial in enumerate(drawn):
        trial.tone = f"line-{number}"
    return Sweep(
        tasks[0].task_id,
        len(tasks),
        sorted(trials, key=lambda trial: trial.task.map_index),
        list(dict.fromkeys(name for trial in trials for name in trial.hyperparameters)),
        sorted({name for trial in trials for name in trial.metrics}, key=losses_first),
        _charts(viewer, drawn),
    )


def _trial(viewer: Viewer, task: TaskInstance, exports: list[dict[str, Any]]) -> Trial:
    job = current_job(viewer, task)
    record = record_of(job[0].workspace, job[1]).load() if job else None
    if record:
        viewer.require_job(record)
    if not (job and record and record.work.kind is TRAIN):
        return Trial(task, None, task.state, exports)
    state = timeline_of(job[0], [record], time.time()).status if record.work.detached else task.state
    return Trial(task, record, state, exports)


def _charts(viewer: Viewer, trials: list[Trial]) -> list[Chart]:
    """Return one chart for each metric, with a line for each trial."""
    series: dict[str, list[Series]] = {}
    for trial in trials:
        job = current_job(viewer, trial.task)
        for name, points in curves_of(job[0], trial.record).items() if job and trial.record else ():
            label = f"{trial.task.map_index}{', exported' * any(each.get('version') for each in trial.exports)}"
            series.setdefault(name, []).append(Series(label, points, str(trial.tone)))
    return [chart(name, series[name]) for name in sorted(series, key=losses_first)[:MAX_CHARTS]]
