"""Look at a job, or end it, from outside its task."""

from __future__ import annotations

import time

from airflow_tfsub.backends.site import Site
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.record import JobRecord, Phase
from airflow_tfsub.training.supervisor import Job
from airflow_tfsub.training.verdict import decide
from airflow_tfsub.training.view import look

UNPUBLISHED = "awaits publishing"


def status_of(site: Site, record: JobRecord) -> str:
    """A job that nobody waits for has a stale record, so it is judged afresh. Nothing is changed."""
    if record.phase in (Phase.SUBMITTING, Phase.STOPPING, Phase.FINISHING, Phase.ENDED):
        return record.status
    view = look(site, record)
    decision = decide(record, view, time.time())
    if decision.phase == Phase.STOPPING:
        gone = view.observation is not None and view.observation.gone
        return "awaits restart" if decision.restart else "failed" if gone else "failing"
    return UNPUBLISHED if decision.phase == Phase.FINISHING else decision.phase.value


def end(job: Job, failure: Failure, watcher: str | None = None) -> JobRecord:
    """Cancel it, unless it has finished its work. Then that is published. With `watcher`, as `Job.cancel` has it."""
    if status_of(job.site, job.load()) == UNPUBLISHED:
        job.advance()
        record = job.settle()
    else:
        record = job.cancel(failure, watcher)
    if record.phase == Phase.ENDED and (board := Board.of(job.site, record)):
        board.stop()
    return record
