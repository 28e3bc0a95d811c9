"""Tell a job that has frozen or hangs from one that is at work."""

from __future__ import annotations

from airflow_tfsub.agent.plan import ENDED, MEETING, RUNNING
from airflow_tfsub.errors import JobStalled, ReplicaFailed
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.record import JobRecord
from airflow_tfsub.training.view import View

# A heartbeat this old is noted, and has to stay the same for so much longer. The second is by our own clock, and begins
# only when the workspace answers. So neither a node's wrong clock nor an outage passes for a frozen host.
OLD_SECONDS, SILENT_SECONDS = 60.0, 90.0


def silent(record: JobRecord, view: View, now: float) -> dict[str, tuple[float, float]]:
    """The record's `silent` after this look."""
    found = {}
    for replica in view.replicas if record.work.reporting else ():
        report, noted = replica.report, record.silent.get(replica.name)
        if report and report.stage in (MEETING, RUNNING) and now - report.heartbeat > OLD_SECONDS:
            found[replica.name] = noted if noted and noted[0] == report.heartbeat else (report.heartbeat, now)
    return found


def failure(record: JobRecord, view: View, now: float) -> Failure | None:
    reports = {replica.name: replica.report for replica in view.replicas if replica.report}
    for name, (heartbeat, since) in silent(record, view, now).items():
        if now - since > SILENT_SECONDS:
            return Failure.of(
                ReplicaFailed,
                f"{name} on {reports[name].host} has sent no heartbeat for {now - heartbeat:.0f} s. Its host is "
                "frozen, or cut off from the workspace.",
            )
    limit = record.work.spec.stall_timeout
    if not limit or len(reports) < len(view.replicas) or all(each.stage == ENDED for each in reports.values()):
        return None
    if all((now - (each.ended_at or now) if each.stage == ENDED else each.quiet) > limit for each in reports.values()):
        return Failure.of(
            JobStalled,
            f"No replica has written any output for {limit:g} s (stall_timeout), though they are alive. Raise it if "
            "the script can be quiet for that long.",
        )
    return None
