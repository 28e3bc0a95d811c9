"""Drive a job's state machine. Any process may do so at any moment, and any step may be repeated."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.output import mask_text
from airflow_tfsub.backends.secret_values import read_masks
from airflow_tfsub.errors import FormatError, JobFailed, SpecError, TfsubError, Unavailable
from airflow_tfsub.jobs import cleanup, ended_index, job_secrets, liveness, results
from airflow_tfsub.jobs.channels import ReportCache, channel_of
from airflow_tfsub.jobs.checkpoint_claims import claim_checkpoints, repair_checkpoints
from airflow_tfsub.jobs.logs import PodLogRelay
from airflow_tfsub.jobs.paths import attempt_files
from airflow_tfsub.jobs.planning import make_launch, make_plan
from airflow_tfsub.jobs.record import JobRecord, Phase, record_of
from airflow_tfsub.jobs.status import JobStatus, read_status
from airflow_tfsub.jobs.status_cache import StatusCache
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.jobs.verdict import decide, grace_left, is_replica_fault, restart_counts
from airflow_tfsub.remote.fs.store import join, random_id
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import Failure

log = logging.getLogger(__name__)

STOP_SECONDS = 120.0
ENDING_SECONDS = 0.25
# A publisher that has not renewed its claim for this long is presumed dead.
PUBLISHER_SECONDS = 30.0


class JobController:
    """Moves one job through its phases, and stores each transition in its record."""

    def __init__(self, cluster: ClusterContext, name: str) -> None:
        self.cluster = cluster
        self.name = name
        self.revisions = record_of(cluster.workspace, name)
        self._id = random_id()
        self._reports: ReportCache = {}
        self.status_cache = StatusCache(cluster.backend)
        self._refused_since: float | None = None
        self._unavailable: str | None = None
        self.waiting: str | None = None  # the cluster's reason, while the job has not started
        position = join(cluster.workspace.jobs, name, "pod_positions.json")
        self.pod_logs = PodLogRelay(cluster, lambda line: log.info("%s", line), position)

    def load(self) -> JobRecord:
        record = self.revisions.load()
        if record is None:
            names = self.cluster.workspace.folders(self.cluster.workspace.jobs)
            hint = suggestion(self.name, names[:20]) if names else "Check the connection."
            raise SpecError(f'job: there is no "{self.name}" in {self.cluster.workspace.jobs}. {hint}')
        return record

    @property
    def pause(self) -> float:
        """The seconds until the next step. They are fewer near the job's end, since a DAG is waiting."""
        last = self.revisions.last_seen
        ending = last and last.phase in (Phase.STOPPING, Phase.FINISHING)
        return min(self.cluster.poll_interval, ENDING_SECONDS) if ending else self.cluster.poll_interval

    @property
    def queue_deadline(self) -> float | None:
        """When `queue_timeout` passes, if the job is queued and its change token will tell of any other news."""
        last = self.revisions.last_seen
        is_queued = last and last.phase == Phase.QUEUED and self.status_cache.is_queued
        return last.since + last.work.queue_timeout if last and is_queued else None

    def reconcile(self) -> JobRecord:
        """Take every step that needs no waiting, and return the job's record."""
        record = self._load_checked()
        while record.phase != Phase.ENDED:
            changed = self._step(record, time.time())
            if changed == record:
                break
            saved = self.revisions.save(changed)
            current = saved or self.load()
            if record.phase == Phase.SUBMITTING and not saved and not _needs_launch(current, record.launch):
                # Somebody cancelled the job while our submit was under way, and may have found nothing to stop.
                self.cluster.backend.cancel(record.launch)
                if tensorboard := TensorBoardLaunch.of(self.cluster, record):
                    tensorboard.stop()
            if saved and (saved.phase == Phase.ENDED or saved.launch != record.launch):
                self.relay_pod_logs(record)
                self._clean_up(saved, record.launch)
                if tensorboard := TensorBoardLaunch.of(self.cluster, record):
                    with contextlib.suppress(OSError):
                        tensorboard.stop_unless_kept(saved)
            record = current
        try:
            job_secrets.delete_unless_needed(self.cluster, record)
        except (Unavailable, OSError) as error:
            log.warning("The values of job %s's `env` stay until a sweep: %s", self.name, error)
        return record

    def cancel(self, failure: Failure, watcher: str | None = None) -> JobRecord:
        """Stop the job and wait until it is gone. With `watcher`, do so only if that try still owns the job."""

        def stop(record: JobRecord) -> JobRecord:
            if watcher not in (None, record.watcher) or record.phase in (Phase.ENDED, Phase.FINISHING):
                return record
            if record.phase == Phase.STOPPING:
                return record.replace(restart=False, failure=failure) if record.restart else record
            return record.entering(Phase.STOPPING, time.time(), failure=failure)

        try:
            self._load_checked()
            record = self.revisions.update(stop)
        except OSError:
            # The cluster may answer where the workspace does not.
            last = self.revisions.last_seen
            if last and stop(last) != last:
                self.cluster.backend.cancel(last.launch)
            raise
        return self.settle() if watcher in (None, record.watcher) else record

    def settle(self) -> JobRecord:
        """Wait while the job is stopping or finishing, and return its record."""
        while (record := self.reconcile()).phase in (Phase.STOPPING, Phase.FINISHING):
            time.sleep(self.pause)
        return record

    def relay_pod_logs(self, record: JobRecord, to_the_end: bool = True) -> None:
        """Relay the output that only the job's pods have. This must happen before they are deleted."""
        channel_of(record.work).relay_pod_logs(self.pod_logs, record, to_the_end)

    def _load_checked(self) -> JobRecord:
        """Load the record, and refuse a live job that runs on another connection."""
        record = self.load()
        if record.phase != Phase.ENDED:
            self.cluster.require_same(record.work.conn_type, record.work.conn_id, f"job {self.name}")
        return record

    def _step(self, record: JobRecord, now: float) -> JobRecord:
        if record.phase == Phase.SUBMITTING:
            return self._submit(record, now)
        if record.phase == Phase.STOPPING:
            return self._stop(record, now)
        if record.phase == Phase.FINISHING:
            return self._finish(record, now)
        # A cached status may confirm that nothing changed, but never causes a transition.
        cached = self.status_cache.get(record.launch)
        if (deadline := self.queue_deadline) and now <= deadline:
            # No agent runs, so the workspace has nothing new.
            return record
        if cached and self._next_state(record, read_status(self.cluster, record, self._reports, cached), now) == record:
            return record
        job_status = read_status(self.cluster, record, self._reports)
        self.status_cache.put(job_status.launch)
        return self._next_state(record, job_status, now)

    def _submit(self, record: JobRecord, now: float) -> JobRecord:
        store = self.cluster.workspace.store
        try:
            launch = job_secrets.with_manifest_secrets(self.cluster, record.work, make_launch(self.cluster, record))
            if launch.agent:
                plan = make_plan(self.cluster, record, claim_checkpoints(self.cluster, record))
                store.write_json(launch.plan, plan.to_json(), private=True)
            receipt = self.cluster.backend.submit(launch)
        except Unavailable as error:
            self._unavailable = str(error)
            replicas = read_status(self.cluster, record).replicas
            changed = self._next_state(record, JobStatus(None, replicas, self._unavailable), now)
            if changed == record:
                raise
            return changed
        except FormatError:
            # An unreadable record is not a verdict, and another controller may have submitted the launch.
            raise
        except TfsubError as error:
            return record.entering(Phase.STOPPING, now, failure=Failure.of(type(error), str(error)))
        if tensorboard := TensorBoardLaunch.of(self.cluster, record):
            tensorboard.start()
        return record.entering(Phase.QUEUED, time.time(), receipt=receipt)

    def _next_state(self, record: JobRecord, job_status: JobStatus, now: float) -> JobRecord:
        if job_status.unavailable and not self._unavailable:
            effect = channel_of(record.work).during_outage
            log.warning("The cluster does not answer, and job %s %s: %s", self.name, effect, job_status.unavailable)
        self._unavailable = job_status.unavailable
        record = record.replace(silent=liveness.silent(record, job_status, now))
        if record.grace_since is None and grace_left(record.work, job_status.replicas):
            record = record.replace(grace_since=now)
        decision = decide(record, job_status, now)
        is_pending = decision.phase in (Phase.QUEUED, Phase.STARTING)
        self.waiting = job_status.launch.reason if is_pending and job_status.launch else None
        last_seen = record.last_seen | job_status.last_seen()
        if decision.phase != record.phase or any(each.restarts for each in last_seen.values()):
            record = record.replace(last_seen=last_seen)
        if decision.phase == record.phase:
            return record
        failure = decision.failure
        if failure and not record.work.bundles.agent:
            # It quotes output that no agent has masked.
            failure = Failure(failure.kind, mask_text(read_masks(self.cluster, record.work.secrets), failure.message))
        return record.entering(decision.phase, now, failure=failure, restart=decision.restart)

    def _stop(self, record: JobRecord, now: float) -> JobRecord:
        gone = False
        self.relay_pod_logs(record)
        with contextlib.suppress(Unavailable):
            self.cluster.backend.cancel(record.launch, is_replica_fault(record.failure))
            gone = self.cluster.backend.describe(record.launch).gone
        if gone or now - record.since >= STOP_SECONDS:
            channel_of(record.work).stop_lost_replicas(attempt_files(self.cluster, record))
        if gone and record.restart:
            return record.next_attempt(now, **restart_counts(record))
        if gone:
            try:
                repair_checkpoints(self.cluster, record)
            except (Unavailable, OSError) as error:
                log.warning("The next job that uses this checkpoint_path will have to repair it: %s", error)
            return record.entering(Phase.ENDED, now)
        if now - record.since < STOP_SECONDS or not record.failure:
            return record
        # Do not restart while replicas may still be alive.
        warning = f"\nIts launch {record.launch} was told to stop and may still be running. Check the cluster."
        return record.entering(Phase.ENDED, now, failure=Failure(record.failure.kind, record.failure.message + warning))

    def _finish(self, record: JobRecord, now: float) -> JobRecord:
        linger = self.cluster.backend.timing.linger
        if record.publisher is None and linger:
            status = None
            with contextlib.suppress(Unavailable):
                status = self.cluster.backend.describe(record.launch)
            if status and status.failed:
                return self._next_state(record, read_status(self.cluster, record), now)
            if not (status and status.gone) and now - record.since < linger:
                return record
        if record.publisher != self._id:
            free = record.publisher is None or now - record.publisher_since > PUBLISHER_SECONDS
            return record.replace(publisher=self._id, publisher_since=now) if free else record
        if not linger or now - record.since >= linger:
            # Cancel only after success is on record, or this would look like a kill from outside.
            self.relay_pod_logs(record)
            # A server that only the controller stops would run for ever, so then the cancel has to succeed.
            must_stop = channel_of(record.work).grace_periods(record.work)
            with contextlib.nullcontext() if must_stop else contextlib.suppress(Unavailable):
                self.cluster.backend.cancel(record.launch)
        with self._renewing_claim():
            outcome = self._publish(record)
        # The claim's renewals are revisions too.
        current = self.load()
        if not outcome or (current.phase, current.publisher) != (Phase.FINISHING, self._id):
            return record
        return current.entering(Phase.ENDED, now, **outcome)

    def _publish(self, record: JobRecord) -> dict[str, Any] | None:
        """Publish the outputs. Return the record's `result` or `failure`, or None while the store refuses."""
        try:
            return {"result": results.publish(self.cluster, record)}
        except FormatError:
            raise
        except TfsubError as error:
            return {"failure": Failure.of(type(error), str(error))}
        except OSError as error:
            self._refused_since = self._refused_since or time.time()
            if time.time() - self._refused_since < TIMEOUTS.publishing:
                return None
            message = f"The job ended well, but its result could not be published: {error}"
            return {"failure": Failure.of(JobFailed, message)}

    @contextlib.contextmanager
    def _renewing_claim(self) -> Iterator[None]:
        """Keep renewing the publisher's claim. On S3 a rename is a copy, and may take long."""
        done, revisions = threading.Event(), record_of(self.cluster.workspace, self.name)

        def renew(record: JobRecord) -> JobRecord:
            ours = record.phase == Phase.FINISHING and record.publisher == self._id
            return record.replace(publisher_since=time.time()) if ours else record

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
        """Delete a finished launch and its leftovers. No fault here may change the stored verdict."""
        backend = self.cluster.backend
        if record.result and backend.timing.deletion:
            cleanup.delete_launch_later(backend, launch)
        else:
            # A launch that did not stop is kept, so that the next try does not start a second one.
            cleanup.delete_launch(backend, launch, only_if_gone=record.failure is not None)
        if record.phase == Phase.ENDED:
            ended_index.add(self.cluster.workspace, record)
            with contextlib.suppress(Unavailable, OSError):
                results.tidy(self.cluster, record)


def _needs_launch(record: JobRecord, launch: str) -> bool:
    return record.launch == launch and record.phase not in (Phase.STOPPING, Phase.ENDED)
