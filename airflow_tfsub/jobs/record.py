"""The stored record of a job, which outlives every Airflow process."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.launch import LaunchHandle
from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.bundle.runtime import Bundles
from airflow_tfsub.jobs.identity import TaskKey, TaskTry
from airflow_tfsub.jobs.kinds import KINDS
from airflow_tfsub.jobs.kinds.base import JobKind
from airflow_tfsub.jobs.kinds.prepare import PREPARE
from airflow_tfsub.jobs.kinds.train import TRAIN
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.storage.records import Failure, Record, Revisions
from airflow_tfsub.storage.workspace import Workspace


class Phase(StrEnum):
    """A state of a job's state machine."""

    SUBMITTING = "submitting"  # the launch's name is stored first, so a crash cannot lose or repeat the submit
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    FAILING = "failing"  # something is wrong, and its cause may still be reported
    STOPPING = "stopping"
    FINISHING = "finishing"  # it has succeeded, and its outputs are being published
    ENDED = "ended"


@dataclass(frozen=True)
class WarmStart:
    """The version of a model that a job starts from."""

    name: str
    version: int
    uri: str


@dataclass(frozen=True)
class PreparedJob:
    """A job that is ready to launch: its spec, its resolved time limits and its bundles."""

    spec: JobSpec
    bundles: Bundles
    queue_timeout: float
    startup_timeout: float
    timeout: float
    training: bool = True  # the fallback for a release that does not know `kind_name`
    shared_folder: str | None = None  # where parameter servers save, if they cannot open the workspace
    conn_type: str = ""
    conn_id: str = ""
    detached: bool = False  # its task does not wait, so it belongs to the DAG run
    # The parts of its variables and commands that logs must mask, or a reference to them once they are stored.
    secrets: tuple[str, ...] = ()
    board_bundles: Bundles | None = None
    reporting: bool = True  # through the workspace, and not through its pods. Only `channel_of` reads this.
    kind_name: str = ""
    warm_start: WarmStart | None = None

    @property
    def kind(self) -> JobKind:
        """The job's kind. An unknown kind, as from a later release, is run like the one that it resembles."""
        return KINDS.get(self.kind_name, TRAIN if self.training else PREPARE)

    @property
    def foreign(self) -> bool:
        return self.spec.manifest is not None and self.spec.manifest.foreign

    def runs_on(self, cluster: ClusterContext) -> bool:
        return cluster.is_same(self.conn_type, self.conn_id)


@dataclass(frozen=True)
class LastSeen:
    """A replica's last status from the cluster, which soon forgets it."""

    host: str | None
    exit_code: int | None
    reason: str | None
    restarts: int
    failed: bool


class JobRecord(Record):
    """One revision of a job's stored state."""

    name: str
    origin: TaskKey
    submitter: TaskTry
    watcher: str  # the id of the try that waits for it now. No earlier one may cancel it.
    sensor: TaskKey | None = None  # a sensor that has waited for it, perhaps from another DAG run
    sensor_retries: bool = False  # that sensor has a retry left, which would resume the job
    work: PreparedJob
    created: float
    attempt: int = 0
    launch: str = ""
    receipt: LaunchHandle | None = None
    restarts: int = 0  # counted against `max_restarts`
    evictions: int = 0  # restarts after evictions, which are not counted there
    phase: Phase = Phase.SUBMITTING
    since: float = 0  # when the phase began
    spent: float = 0  # the seconds of `timeout` used before this phase
    silent: dict[str, tuple[float, float]] = {}  # by replica: a stale heartbeat, and when it was first noticed
    last_seen: dict[str, LastSeen] = {}
    grace_since: float | None = None  # since when only replicas that the controller has to stop are left
    failure: Failure | None = None
    restart: bool = False  # start a new attempt once it has stopped
    previous_failure: Failure | None = None
    publisher: str | None = None  # the one controller that may publish its outputs
    publisher_since: float = 0
    result: dict[str, Any] | None = None

    @property
    def status(self) -> str:
        if self.phase != Phase.ENDED:
            return self.phase.value
        return "failed" if self.failure else "succeeded"

    def time_spent(self, now: float) -> float:
        counts = self.phase in (Phase.STARTING, Phase.RUNNING, Phase.FAILING)
        return self.spent + (now - self.since if counts else 0)

    def entering(self, phase: Phase, now: float, **changes: Any) -> JobRecord:
        return self.replace(**{"phase": phase, "since": now, "spent": self.time_spent(now), **changes})

    @property
    def seed(self) -> int:
        """A random number that is the same in all of the job's attempts."""
        return zlib.crc32(f"{self.name} {self.created}".encode()) >> 1

    def next_attempt(self, now: float, **changes: Any) -> JobRecord:
        fresh: dict[str, Any] = {"failure": None, "restart": False, "previous_failure": self.failure, "publisher": None}
        fresh |= {"receipt": None, "silent": {}, "last_seen": {}, "grace_since": None, **changes}
        return self.entering(
            Phase.SUBMITTING, now, attempt=self.attempt + 1, launch=launch_name(self.origin.prefix), **fresh
        )


def record_of(workspace: Workspace, job: str) -> Revisions[JobRecord]:
    return Revisions(workspace.store, join(workspace.jobs, job, "record"), JobRecord)
