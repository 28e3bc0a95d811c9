"""One look at a job: what its backend says, joined with what its agents report."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
from dataclasses import dataclass, field

from airflow_tfsub.agent.plan import ENDED, RUNNING, STOPPED, Folder, Report
from airflow_tfsub.agent.store import Entry
from airflow_tfsub.backends.contract import Observation, ReplicaStatus, State
from airflow_tfsub.backends.output import last_lines
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.storage.records import read_report
from airflow_tfsub.training.paths import attempt_folder
from airflow_tfsub.training.record import JobRecord, LastSeen

# A shell turns its command's signal into 128 and up.
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
# Of so many replicas a record keeps what the cluster said.
MOST_SEEN = 200


@dataclass(frozen=True)
class Replica:
    name: str
    report: Report | None = None
    status: ReplicaStatus | None = None
    lines: list[str] = field(default_factory=list)  # its last ones, if it has failed

    @property
    def started(self) -> bool:
        return self.report is not None and self.report.stage in (RUNNING, ENDED)

    @property
    def succeeded(self) -> bool:
        """Only its own report is evidence. An agent that exits 0 without one has not done the work."""
        return self.report is not None and self.report.ended_well

    @property
    def awaits_explanation(self) -> bool:
        """It was told to stop or was killed, and the cluster may yet say why."""
        report = self.report or Report()
        stopped = report.reason == STOPPED or (report.reason is None and report.exit_code in KILLED)
        return stopped and self.status is not None and self.status.state not in (State.ENDED, State.MISSING)

    @property
    def failed(self) -> bool:
        state = self.status and self.status.state
        over = self.report is not None and (self.report.stage == ENDED or state == State.MISSING)
        return not self.succeeded and (over or state == State.ENDED)


@dataclass(frozen=True)
class View:
    observation: Observation | None  # None while the backend does not answer
    replicas: list[Replica]
    silence: str | None = None  # why there is no observation

    def last_seen(self, reporting: bool) -> dict[str, LastSeen]:
        """Of all replicas that have no reports, or else of those that have failed."""
        chosen = [(each, each.status) for each in self.replicas if each.status and (each.failed or not reporting)]
        return {
            each.name: LastSeen(status.host, status.exit_code, status.reason, status.restarts, each.failed)
            for each, status in chosen[:MOST_SEEN]
        }


# Reports by the state that their file was in.
Seen = dict[tuple[str, Entry], Report | None]


def look(site: Site, record: JobRecord, seen: Seen | None = None, observation: Observation | None = None) -> View:
    """With `seen` from the look before, only the reports that have changed are read."""
    silence = None
    # The backend first: a replica that it shows as ended has written its last report by then.
    try:
        observation = observation or site.backend.observe(record.launch)
    except Unavailable as error:
        silence = str(error)
    folder = Folder(site.workspace.store, attempt_folder(site, record.name, record.attempt))
    replicas = []
    reports = _reports(folder, {} if seen is None else seen) if record.work.reporting else {}
    for name in record.work.spec.replica_names():
        status = observation.replicas.get(name) if observation else None
        replica = Replica(name, reports.get(name) or (status.report if status else None), status)
        if replica.failed:
            with contextlib.suppress(Unavailable):
                replica = dataclasses.replace(replica, lines=last_lines(site.backend, record.launch, folder, name))
        replicas.append(replica)
    return View(observation, replicas, silence)


def _reports(folder: Folder, seen: Seen) -> dict[str, Report | None]:
    files = [entry for entry in folder.store.entries(folder.reports) if entry.name.endswith(".json")]
    keys = {file.name.removesuffix(".json"): (folder.uri, file) for file in files}
    # Without a tag, a file of the same size and time may be a new one.
    reports = {
        name: seen[key] if key[1].tag and key in seen else read_report(folder, name) for name, key in keys.items()
    }
    seen.clear()
    seen.update({keys[name]: report for name, report in reports.items()})
    return reports
