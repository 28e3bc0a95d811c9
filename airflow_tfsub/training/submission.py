"""One task, one live job: start a task's job, or take over the one that an earlier try started."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable

from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import JobInterrupted, JobKilled, Unavailable
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.identity import Origin, Try
from airflow_tfsub.training.planning import make_launch
from airflow_tfsub.training.record import JobRecord, Phase, Work
from airflow_tfsub.training.supervisor import Job

log = logging.getLogger(__name__)


def start(site: Site, origin: Origin, this_try: Try, prepare: Callable[[], Work]) -> Job:
    """Store the job's record. Its first `advance` submits it, so the caller can get ready to cancel it before."""
    while True:
        earlier = _newest(site, origin)
        if earlier and this_try.continues(earlier[1].submitter):
            log.info("Taking over job %s from an earlier try.", earlier[0].name)
            earlier[0].revisions.update(lambda record: record.but(submitter=this_try))
            take_over(earlier[0], this_try, prepare)
            return earlier[0]
        if earlier:
            _make_sure_gone(site, earlier[0].cancel(Failure.of(JobInterrupted, "The task was cleared.")))
        job = Job(site, origin.job_name(int(earlier[0].name.rpartition("-")[2]) + 1 if earlier else 1))
        record = new_record(job.name, origin, this_try, prepare())
        for note in site.backend.unhonoured(make_launch(site, record)):
            log.warning("%s", note)
        if job.revisions.save(record):
            return job


def new_record(name: str, origin: Origin, this_try: Try, work: Work) -> JobRecord:
    now = time.time()
    record = JobRecord(name=name, origin=origin, submitter=this_try, watcher=this_try.id, work=work, created=now)
    return record.next_attempt(now)


def take_over(job: Job, this_try: Try, prepare: Callable[[], Work] | None) -> None:
    """Become the try that waits for the job. With `prepare`, a job that has failed gets a new attempt."""
    before = job.load()
    # The watcher is stored with the verdict on a retry, so that this can be repeated after a fault.
    while job.load().watcher != this_try.id:
        if prepare:
            with contextlib.suppress(Unavailable):
                job.settle()
        record = job.load()
        if prepare and _deserves_retry(before, record, this_try):
            _make_sure_gone(job.site, record)
            record = record.next_attempt(time.time(), work=prepare(), restarts=0, evictions=0, spent=0)
        job.revisions.save(record.but(watcher=this_try.id))


def _deserves_retry(before: JobRecord, record: JobRecord, this_try: Try) -> bool:
    error = record.failure.error() if record.phase == Phase.ENDED and record.failure else None
    if error is None or isinstance(error, JobKilled):
        return False
    # No try has seen a failure that came while Airflow was down. It is retried only if that try would have been.
    unseen = before.phase != Phase.ENDED and not isinstance(error, JobInterrupted)
    return not (unseen and (error.permanent or this_try.number > this_try.max_tries + 1))


def _newest(site: Site, origin: Origin) -> tuple[Job, JobRecord] | None:
    """From a listing, because older jobs' folders may have been removed."""
    names = (name.rpartition("-") for name in site.workspace.folders(site.workspace.jobs))
    serials = [int(serial) for prefix, _, serial in names if prefix == origin.prefix and serial.isdecimal()]
    for job in (Job(site, origin.job_name(serial)) for serial in sorted(serials, reverse=True)):
        if record := job.revisions.load():
            return job, record
    return None


def _make_sure_gone(site: Site, record: JobRecord) -> None:
    work = record.work
    if not site.is_same(work.conn_type, work.conn_id) and record.launch in site.backend.launches():
        raise Unavailable(
            f'{record.launch}, from an earlier try, is still on the connection "{work.conn_id}". No second job starts '
            f"beside it. Run `tfsub sweep --delete --conn {work.conn_id}`."
        )
    if not site.backend.observe(record.launch).gone:
        site.backend.cancel(record.launch)
        raise Unavailable(f"{record.launch}, from an earlier try, has not stopped yet. No second job starts beside it.")
    site.backend.remove(record.launch)
