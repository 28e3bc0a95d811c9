"""Move a job one step at a time. Any process may do so at any moment, and any step may be repeated."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from airflow_tfsub.agent.plan import Folder
from airflow_tfsub.agent.store import join, unique
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import (
    CannotStart,
    JobFailed,
    OutOfMemory,
    ReplicaFailed,
    ScriptCannotRun,
    SpecError,
    TfsubError,
    Unavailable,
)
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training import liveness, results
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.checkpoint_claims import claim_checkpoints
from airflow_tfsub.training.logs import ClusterRelay
from airflow_tfsub.training.paths import attempt_folder
from airflow_tfsub.training.planning import make_launch, make_plan
from airflow_tfsub.training.record import JobRecord, Phase, record_of
from airflow_tfsub.training.sighting import Sighting
from airflow_tfsub.training.verdict import counted, decide
from airflow_tfsub.training.view import Seen, View, look

log = logging.getLogger(__name__)

STOP_SECONDS = 120.0
ENDING_SECONDS = 0.25
# A job that has succeeded is given this long to go by itself, since a cancel would spoil a cluster's history of it.
LINGER_SECONDS = 60.0
# A publisher that has not renewed its claim for this long is taken for dead.
PUBLISHER_SECONDS = 30.0
# How long a store may refuse a result.
PUBLISH_SECONDS = 120.0
_REPLICA_FAULTS = (ReplicaFailed, OutOfMemory, ScriptCannotRun, CannotStart)


class Job:
    def __init__(self, site: Site, name: str) -> None:
        self.site = site
        self.name = name
        self.revisions = record_of(site.workspace, name)
        self._id = unique()
        self._reports: Seen = {}
        self.sighting = Sighting(site.backend)
        self._refused_since: float | None = None
        self._silence: str | None = None
        self.waiting: str | None = None  # the cluster's reason, while the job has not started
        position = join(site.workspace.jobs, name, "pod_positions.json")
        self.output = ClusterRelay(site, lambda line: log.info("%s", line), position)

    def load(self) -> JobRecord:
        record = self.revisions.load()
        if record is None:
            names = self.site.workspace.folders(self.site.workspace.jobs)
            cure = suggestion(self.name, names[:20]) if names else "Check the connection."
            raise SpecError(f'job: there is no "{self.name}" in {self.site.workspace.jobs}. {cure}')
        return record

    @property
    def pause(self) -> float:
        """Until the next step. Near the end it is short, since a DAG waits."""
        last = self.revisions.last_seen
        ending = last and last.phase in (Phase.STOPPING, Phase.FINISHING)
        return min(self.site.poll_interval, ENDING_SECONDS) if ending else self.site.poll_interval

    def advance(self) -> JobRecord:
        """Do all that can be done without waiting."""
        record = self._load_own()
        while record.phase != Phase.ENDED:
            changed = self._step(record, time.time())
            if changed == record:
                break
            saved = self.revisions.save(changed)
            current = saved or self.load()
            if record.phase == Phase.SUBMITTING and not saved and not _wants(current, record.launch):
                # Somebody cancelled the job while our submit was under way, and may have found nothing to stop.
                self.site.backend.cancel(record.launch)
                if board := Board.of(self.site, record):
                    board.stop()
            if saved and (saved.phase == Phase.ENDED or saved.launch != record.launch):
                self.output.drain(record)
                self._clean_up(saved, record.launch)
                if board := Board.of(self.site, record):
                    with contextlib.suppress(OSError):
                        board.after_the_attempt(saved)
            record = current
        return record

    def cancel(self, failure: Failure, watcher: str | None = None) -> JobRecord:
        """Stop the job and wait until it is gone. With `watcher`, only if that try is still the one that waits."""

        def stop(record: JobRecord) -> JobRecord:
            if watcher not in (None, record.watcher) or record.phase in (Phase.ENDED, Phase.FINISHING):
                return record
            if record.phase == Phase.STOPPING:
                return record.but(restart=False, failure=failure) if record.restart else record
            return record.entering(Phase.STOPPING, time.time(), failure=failure)

        try:
            self._load_own()
            record = self.revisions.update(stop)
        except OSError:
            # The cluster may answer where the workspace does not.
            last = self.revisions.last_seen
            if last and stop(last) != last:
                self.site.backend.cancel(last.launch)
            raise
        return self.settle() if watcher in (None, record.watcher) else record

    def settle(self) -> JobRecord:
        """Wait while the job is on its way to an end."""
        while (record := self.advance()).phase in (Phase.STOPPING, Phase.FINISHING):
            time.sleep(self.pause)
        return record

    def _load_own(self) -> JobRecord:
        record = self.load()
        if record.phase != Phase.ENDED:
            self.site.require_same(record.work.conn_type, record.work.conn_id, f"job {self.name}")
        return record

    def _step(self, record: JobRecord, now: float) -> JobRecord:
        if record.phase == Phase.SUBMITTING:
            return self._submit(record, now)
        if record.phase == Phase.STOPPING:
            return self._stop(record, now)
        if record.phase == Phase.FINISHING:
            return self._finish(record, now)
        # Nothing is changed on the word of an earlier observation.
        recalled = self.sighting.recall(record.launch)
        if recalled and self._judge(record, look(self.site, record, self._reports, recalled), now) == record:
            return record
        view = look(self.site, record, self._reports)
        self.sighting.note(view.observation)
        return self._judge(record, view, now)

    def _submit(self, record: JobRecord, now: float) -> JobRecord:
        store = self.site.workspace.store
        try:
            launch = make_launch(self.site, record)
            if launch.agent:
                plan = make_plan(self.site, record, claim_checkpoints(self.site, record))
                store.write_json(launch.plan, plan.to_json(), private=True)
            receipt = self.site.backend.submit(launch)
        except Unavailable as error:
            self._silence = str(error)
            judged = self._judge(record, View(None, look(self.site, record).replicas, self._silence), now)
            if judged == record:
                raise
            return judged
        except TfsubError as error:
            return record.entering(Phase.STOPPING, now, failure=Failure.of(type(error), str(error)))
        if board := Board.of(self.site, record):
            board.start()
        return record.entering(Phase.QUEUED, time.time(), receipt=receipt)

    def _judge(self, record: JobRecord, view: View, now: float) -> JobRecord:
        if view.silence and not self._silence:
            meanwhile = "is followed by its reports" if record.work.reporting else "is left as it is"
            log.warning("The cluster does not answer, and job %s %s: %s", self.name, meanwhile, view.silence)
        self._silence = view.silence
        record = record.but(silent=liveness.silent(record, view, now))
        decision = decide(record, view, now)
        waits = decision.phase in (Phase.QUEUED, Phase.STARTING)
        self.waiting = view.observation.reason if waits and view.observation else None
        seen = record.last_seen | view.last_seen(record.work.reporting)
        if decision.phase != record.phase or any(each.restarts for each in seen.values()):
            record = record.but(last_seen=seen)
        if decision.phase == record.phase:
            return record
        return record.entering(decision.phase, now, failure=decision.failure, restart=decision.restart)

    def _stop(self, record: JobRecord, now: float) -> JobRecord:
        gone = False
        failed = isinstance(record.failure and record.failure.error(), _REPLICA_FAULTS)
        self.output.drain(record)
        with contextlib.suppress(Unavailable):
            self.site.backend.cancel(record.launch, failed)
            gone = self.site.backend.observe(record.launch).gone
        if record.work.reporting and (gone or now - record.since >= STOP_SECONDS):
            # Replicas on a node that the cluster has lost may live on. This makes them stop by themselves.
            folder = Folder(self.site.workspace.store, attempt_folder(self.site, record.name, record.attempt))
            with contextlib.suppress(OSError):
                folder.store.write(folder.failed, b"")
        if gone and record.restart:
            return record.next_attempt(now, **counted(record))
        if gone:
            return record.entering(Phase.ENDED, now)
        if now - record.since < STOP_SECONDS or not record.failure:
            return record
        # No restart beside replicas that may be alive.
        doubt = f"\nIts launch {record.launch} was told to stop and may still be running. Check the cluster."
        return record.entering(Phase.ENDED, now, failure=Failure(record.failure.kind, record.failure.message + doubt))

    def _finish(self, record: JobRecord, now: float) -> JobRecord:
        lingers = self.site.backend.keeps_history
        if record.publisher is None and lingers:
            seen = None
            with contextlib.suppress(Unavailable):
                seen = self.site.backend.observe(record.launch)
            if seen and seen.failed:
                return self._judge(record, look(self.site, record), now)
            if not (seen and seen.gone) and now - record.since < LINGER_SECONDS:
                return record
        if record.publisher != self._id:
            free = record.publisher is None or now - record.publisher_since > PUBLISHER_SECONDS
            return record.but(publisher=self._id, publisher_since=now) if free else record
        if not lingers or now - record.since >= LINGER_SECONDS:
            # Only now that success is on record, or this would pass for a kill from outside.
            self.output.drain(record)
            # Servers that no agent releases would stay.
            with contextlib.suppress(Unavailable) if record.work.reporting else contextlib.nullcontext():
                self.site.backend.cancel(record.launch)
        with self._staying_publisher():
            outcome = self._publish(record)
        # The claim's renewals are revisions too.
        current = self.load()
        if not outcome or (current.phase, current.publisher) != (Phase.FINISHING, self._id):
            return record
        return current.entering(Phase.ENDED, now, **outcome)

    def _publish(self, record: JobRecord) -> dict[str, Any] | None:
        """The record's result or its failure. None while the store refuses."""
        try:
            return {"result": results.publish(self.site, record)}
        except TfsubError as error:
            return {"failure": Failure.of(type(error), str(error))}
        except OSError as error:
            self._refused_since = self._refused_since or time.time()
            if time.time() - self._refused_since < PUBLISH_SECONDS:
                return None
            message = f"The job ended well, but its result could not be published: {error}"
            return {"failure": Failure.of(JobFailed, message)}

    @contextlib.contextmanager
    def _staying_publisher(self) -> Iterator[None]:
        """On S3 a rename is a copy, and may take long."""
        done, revisions = threading.Event(), record_of(self.site.workspace, self.name)

        def renew(record: JobRecord) -> JobRecord:
            ours = record.phase == Phase.FINISHING and record.publisher == self._id
            return record.but(publisher_since=time.time()) if ours else record

        def keep_renewing() -> None:
            while not done.wait(PUBLISHER_SECONDS / 3):
                with contextlib.suppress(OSError):
                    revisions.update(renew)

        thread = threading.Thread(target=keep_renewing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _clean_up(self, record: JobRecord, launch: str) -> None:
        """The verdict is stored, and nothing here may change it."""
        try:
            # One that did not stop stays known, so that the next try starts no second beside it.
            if not record.failure or self.site.backend.observe(launch).gone:
                self.site.backend.remove(launch)
        except (Unavailable, OSError) as error:
            log.warning("%s could not be cleared away from the cluster: %s", launch, error)
        with contextlib.suppress(Unavailable, OSError):
            if record.phase == Phase.ENDED:
                results.tidy(self.site, record)


def _wants(record: JobRecord, launch: str) -> bool:
    return record.launch == launch and record.phase not in (Phase.STOPPING, Phase.ENDED)
