"""Detect frozen hosts and stalled jobs.

A silence is timed on our own clock, from when the workspace answers. So neither a node's wrong clock nor an outage is
mistaken for a frozen host.
"""

from airflow_tfsub.errors import JobStalled, ReplicaFailed
from airflow_tfsub.jobs.record import JobRecord
from airflow_tfsub.jobs.status import JobStatus
from airflow_tfsub.remote.protocol.report import ENDED, RENDEZVOUS, RUNNING
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS
from airflow_tfsub.storage.records import Failure


def silent(record: JobRecord, job_status: JobStatus, now: float) -> dict[str, tuple[float, float]]:
    """Return the new value of the record's `silent`: each stale heartbeat, and when it was first noticed."""
    stale = {}
    for replica in job_status.replicas:
        report, known = replica.report, record.silent.get(replica.name)
        # A report that the backend has made has no heartbeat.
        if report and report.stage in (RENDEZVOUS, RUNNING) and 0 < report.heartbeat < now - TIMEOUTS.old_heartbeat:
            stale[replica.name] = known if known and known[0] == report.heartbeat else (report.heartbeat, now)
    return stale


def failure(record: JobRecord, job_status: JobStatus, now: float) -> Failure | None:
    """Return the failure of a job with a silent replica, or without any output for `stall_timeout`."""
    reports = {replica.name: replica.report for replica in job_status.replicas if replica.report}
    for name, (heartbeat, since) in silent(record, job_status, now).items():
        if now - since > TIMEOUTS.silence:
            host = next(each.host for each in job_status.replicas if each.name == name)
            return Failure.of(
                ReplicaFailed,
                f"{name} on {host} has sent no heartbeat for {now - heartbeat:.0f} s. Its host is "
                "frozen, or cut off from the workspace.",
            )
    limit = record.work.spec.stall_timeout
    if not limit or len(reports) < len(job_status.replicas) or all(each.stage == ENDED for each in reports.values()):
        return None
    if all((now - (each.ended_at or now) if each.stage == ENDED else each.quiet) > limit for each in reports.values()):
        return Failure.of(
            JobStalled,
            f"No replica has written any output for {limit:g} s (stall_timeout), though they are alive. Raise it if "
            "the script can be quiet for that long.",
        )
    return None
