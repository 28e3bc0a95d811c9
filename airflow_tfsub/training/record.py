"""What is stored about a job. It outlives every Airflow process."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from airflow_tfsub.agent.store import join
from airflow_tfsub.backends.contract import Receipt
from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.bundle.software import Bundles
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.storage.records import Failure, Revised, Revisions
from airflow_tfsub.storage.workspace import Workspace
from airflow_tfsub.training.identity import Origin, Try


class Phase(StrEnum):
    SUBMITTING = "submitting"  # the launch's name is stored first, so a crash cannot lose or repeat the submit
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    FAILING = "failing"  # something is wrong, and its cause may yet show
    STOPPING = "stopping"
    FINISHING = "finishing"  # it has succeeded, and its outputs are being published
    ENDED = "ended"


@dataclass(frozen=True)
class Work:
    """A job made ready to launch: its spec, with every default filled in, and its bundles."""

    spec: JobSpec
    bundles: Bundles
    queue_timeout: float
    startup_timeout: float
    timeout: float
    training: bool = True  # data preparation gets no TF_CONFIG, and no checkpoints are kept for it
    shared_folder: str | None = None  # where parameter servers save, if the workspace will not do
    conn_type: str = ""
    conn_id: str = ""
    detached: bool = False  # its task does not wait, so it belongs to the DAG run
    secrets: tuple[str, ...] = ()  # the parts of its variables and commands that logs must mask
    board_bundles: Bundles | None = None
    reporting: bool = True  # otherwise it has no agent or no workspace, and its verdict and its output are its pods'

    @property
    def foreign(self) -> bool:
        return self.spec.manifest is not None and self.spec.manifest.foreign


@dataclass(frozen=True)
class LastSeen:
    """What the cluster said of a replica whose own report does not tell. It will have forgotten that soon."""

    host: str | None
    exit_code: int | None
    reason: str | None
    restarts: int
    failed: bool


class JobRecord(Revised):
    name: str
    origin: Origin
    submitter: Try
    watcher: str  # the id of the try that waits for it now. No earlier one may cancel it.
    sensor: Origin | None = None  # one that has waited for it, perhaps from another DAG run
    work: Work
    created: float
    attempt: int = 0
    launch: str = ""
    receipt: Receipt | None = None
    restarts: int = 0  # of `max_restarts`
    evictions: int = 0  # restarts that were not counted there
    phase: Phase = Phase.SUBMITTING
    since: float = 0  # when the phase began
    spent: float = 0  # of `timeout`, before that
    silent: dict[str, tuple[float, float]] = {}  # by replica, an old heartbeat and when it was first found so
    last_seen: dict[str, LastSeen] = {}
    failure: Failure | None = None
    restart: bool = False  # once it has stopped
    previous_failure: Failure | None = None
    publisher: str | None = None  # the one supervisor that may publish its outputs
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
        return self.but(**{"phase": phase, "since": now, "spent": self.time_spent(now), **changes})

    def next_attempt(self, now: float, **changes: Any) -> JobRecord:
        fresh: dict[str, Any] = {"failure": None, "restart": False, "previous_failure": self.failure, "publisher": None}
        fresh |= {"receipt": None, "silent": {}, "last_seen": {}, **changes}
        return self.entering(
            Phase.SUBMITTING, now, attempt=self.attempt + 1, launch=launch_name(self.origin.prefix), **fresh
        )


def record_of(workspace: Workspace, job: str) -> Revisions[JobRecord]:
    return Revisions(workspace.store, join(workspace.jobs, job, "record"), JobRecord)
