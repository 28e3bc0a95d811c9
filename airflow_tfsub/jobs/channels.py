"""The two ways in which a job's replicas report: through the workspace, or through their pods.

`prepare_job` chooses once. All other code calls `channel_of(job)`, and does not ask which it is.
"""

from __future__ import annotations

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.jobs import paths
from airflow_tfsub.jobs.record import JobRecord, Phase, PreparedJob
from airflow_tfsub.jobs.success_policy import awaited_roles
from airflow_tfsub.remote.fs.store import Entry, in_parallel, join
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.placeholders import PATHS
from airflow_tfsub.remote.protocol.plan import PathPlan, Plan, RolePlan
from airflow_tfsub.remote.protocol.pod_layout import ATTEMPT_FOLDER
from airflow_tfsub.remote.protocol.report import Report
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.storage.records import read_report

if TYPE_CHECKING:
    from airflow_tfsub.jobs.logs import PodLogRelay

# Reports by their launch's folder and their file's listing entry.
ReportCache = dict[tuple[str, Entry], Report | None]
Reports = dict[str, Report | None]  # by replica


class Channel(ABC):
    """How a job's reports, output and results get from its replicas to Airflow."""

    uses_workspace: bool
    during_outage: str  # what becomes of the job while its cluster does not answer
    about_ended_logs = ""  # where to find the output of a job that has ended, if not in the workspace

    @abstractmethod
    def check(self, cluster: ClusterContext, spec: JobSpec) -> None:
        """Refuse a job that needs what this channel cannot do."""

    @abstractmethod
    def base_plan(self, cluster: ClusterContext, record: JobRecord, roles: dict[str, RolePlan]) -> Plan:
        """Return the part of the agents' plan that says where they report and where the job's paths lead."""

    @abstractmethod
    def kept_path(self, cluster: ClusterContext, record: JobRecord, field: str, attempt: int) -> str | None:
        """Return where an attempt's files for one of the job's paths remain, or None if they go with the replicas."""

    def read_reports(self, folder: LaunchDir, cache: ReportCache, only: Collection[str] = ()) -> Reports:
        """Return the stored reports by replica. A replica without one is described by the backend alone."""
        return {}

    def grace_periods(self, job: PreparedJob) -> dict[str, float]:
        """Return the roles that the controller has to stop, and the seconds that each gets after the others' end."""
        return {}

    def phase_times(self, entered: Callable[[Phase], float | None]) -> list[float | None]:
        """Return when a replica without a report began to stage and to train, as far as the job's phases show."""
        return [None, None]

    def relay_pod_logs(self, relay: PodLogRelay, record: JobRecord, to_the_end: bool) -> None:  # noqa: B027
        """Relay the output that is not in the workspace."""

    def stop_lost_replicas(self, folder: LaunchDir) -> None:  # noqa: B027
        """Stop replicas that still run on a node that the cluster has lost."""


class WorkspaceChannel(Channel):
    """Agents write reports, logs and results to the workspace, find each other there, and stop servers themselves."""

    uses_workspace = True
    during_outage = "is followed by its reports"

    def check(self, cluster: ClusterContext, spec: JobSpec) -> None:
        paths.check_paths(cluster, spec)

    def base_plan(self, cluster: ClusterContext, record: JobRecord, roles: dict[str, RolePlan]) -> Plan:
        job, folder = record.work, paths.attempt_folder(cluster, record.name, record.attempt)
        for name, (awaits, grace) in awaited_roles(job.spec).items():
            if name in roles:
                roles = {**roles, name: dataclasses.replace(roles[name], awaits=awaits, grace=grace)}
        return Plan(
            folder,
            roles,
            shared=job.spec.staging != "copy" and cluster.backend.nodes.is_mounted(folder),
            paths=paths.plan_paths(cluster, record),
            snapshots=paths.snapshots_folder(cluster, record.name) if job.kind.keeps_checkpoints else None,
        )

    def kept_path(self, cluster: ClusterContext, record: JobRecord, field: str, attempt: int) -> str | None:
        return paths.attempt_uri(cluster, record, field, attempt)

    def read_reports(self, folder: LaunchDir, cache: ReportCache, only: Collection[str] = ()) -> Reports:
        """Read the reports that have changed since `cache` was filled, or with `only` those of some replicas."""
        reports: Reports = {}
        if only:
            in_parallel(lambda name: reports.update({name: read_report(folder, name)}), only)
            return reports
        files = [entry for entry in folder.store.entries(folder.reports) if entry.name.endswith(".json")]
        keys = {file.name.removesuffix(".json"): (folder.uri, file) for file in files}
        for name, key in keys.items():
            # Without a tag, a file of the same size and time may be a new one.
            reports[name] = cache[key] if key[1].tag and key in cache else read_report(folder, name, key[1].modified)
        cache.clear()
        cache.update({keys[name]: report for name, report in reports.items()})
        return reports

    def stop_lost_replicas(self, folder: LaunchDir) -> None:
        with contextlib.suppress(OSError):
            folder.store.write(folder.failed, b"")


class PodChannel(Channel):
    """The channel of a job without an agent or a workspace. The backend derives reports from its pods' status."""

    uses_workspace = False
    during_outage = "is left as it is"
    about_ended_logs = "This job's output was kept only by its pods, and is in its task's log."

    def check(self, cluster: ClusterContext, spec: JobSpec) -> None:
        paths.check_without_workspace(cluster, spec)

    def base_plan(self, cluster: ClusterContext, record: JobRecord, roles: dict[str, RolePlan]) -> Plan:
        written = (field for field in PATHS if field != "input_path")
        defaults = {field: join(ATTEMPT_FOLDER, field.removesuffix("_path")) for field in written}
        uris = {field: getattr(record.work.spec, field) or defaults.get(field) for field in PATHS}
        uris |= record.work.spec.input_uris()
        in_place = {field: PathPlan(uri, staged=False) for field, uri in uris.items() if uri}
        return Plan(ATTEMPT_FOLDER, roles, shared=True, paths=in_place)

    def kept_path(self, cluster: ClusterContext, record: JobRecord, field: str, attempt: int) -> str | None:
        uri: str | None = getattr(record.work.spec, field)
        return uri

    def grace_periods(self, job: PreparedJob) -> dict[str, float]:
        grace_periods, manifest = (
            {role: grace for role, (_, grace) in awaited_roles(job.spec).items()},
            job.spec.manifest,
        )
        ends_with_leader = manifest and ("chief" in job.spec.roles() or not manifest.job["spec"].get("successPolicy"))
        return (
            {"worker": TIMEOUTS.stragglers, **grace_periods}
            if ends_with_leader and not job.bundles.agent
            else grace_periods
        )

    def phase_times(self, entered: Callable[[Phase], float | None]) -> list[float | None]:
        return [entered(Phase.STARTING), entered(Phase.RUNNING)]

    def relay_pod_logs(self, relay: PodLogRelay, record: JobRecord, to_the_end: bool) -> None:
        (relay.drain if to_the_end else relay.pump)(record)


def channel_of(job: PreparedJob) -> Channel:
    """Return the channel that was chosen for a job."""
    return WorkspaceChannel() if job.reporting else PodChannel()
