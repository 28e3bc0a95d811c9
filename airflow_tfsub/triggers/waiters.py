"""The things that a task can wait for. Workers and triggerers poll the same objects, so their outcomes agree."""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.secret_values import read_masks
from airflow_tfsub.errors import ConnectionNotFound, FormatError, JobInterrupted, Unavailable
from airflow_tfsub.integrations import masking, xcoms
from airflow_tfsub.integrations.airflow_internals import push_xcom_to_database
from airflow_tfsub.integrations.connections import cluster_for, shared_cluster_for
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.kinds.train import TRAIN
from airflow_tfsub.jobs.monitor import JobMonitor
from airflow_tfsub.jobs.record import Phase
from airflow_tfsub.jobs.retry import RetryWindow
from airflow_tfsub.remote.fs.store import is_data, is_moving, join
from airflow_tfsub.remote.protocol.plan import TENSORBOARD
from airflow_tfsub.remote.protocol.records import from_fields
from airflow_tfsub.serving.canary import described
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.spec.service import TOKEN_AUTH
from airflow_tfsub.storage.records import Failure

if TYPE_CHECKING:
    from airflow_tfsub.integrations.mlflow.tracker import MlflowTracker

FORMAT_VERSION = 1
UNCONNECTED_SECONDS = 5.0

Emit = Callable[[str], None]


@dataclass(kw_only=True)
class Waiter(ABC):
    """Something that a task polls until it has a result. It is serializable, so a trigger can take it over."""

    conn_id: str
    interval: float | None = None  # a sensor's own; otherwise the cluster's
    # Airflow does not enforce a deferred task's time limits, so these are the deadline and the argument that set it.
    deadline: float | None = None
    limit: str | None = None
    not_before: float = 0  # when the task may be resumed
    links: dict[str, str] = field(default_factory=dict)  # URLs for Airflow's UI, as far as they are known

    def __post_init__(self) -> None:
        self._retry_window = RetryWindow()
        self._cluster: ClusterContext | None = None
        self._shared_since: float | None = None
        self._stored: dict[str, Any] = {}  # with any keys that a later release has added

    @property
    def cluster(self) -> ClusterContext:
        # Not a cached_property: until Python 3.12, all objects of a class would wait for one lock.
        try:
            if not self._cluster and self._shared_since is not None:
                self._cluster = shared_cluster_for(self.conn_id, self._shared_since)
            self._cluster = self._cluster or cluster_for(self.conn_id)
        except ConnectionNotFound as error:
            # A task that has been deferred found the connection before, so this is an outage to retry.
            raise Unavailable(str(error)) if self.not_before else error from None
        return self._cluster

    @property
    def pause(self) -> float:
        """The seconds until the next poll. It also works if the connection could not be opened."""
        return self._cluster.poll_interval if self._cluster else UNCONNECTED_SECONDS

    @property
    def idle_interval(self) -> float:
        """A longer pause, for a caller that also checks `has_changed`."""
        return 0

    @property
    def has_changed(self) -> bool:
        """Whether the cluster reports a change since the last poll. This never blocks."""
        return False

    @property
    def is_retrying(self) -> bool:
        """Whether the last poll got no answer."""
        return self._retry_window.is_open

    @abstractmethod
    def poll_once(self, emit: Emit) -> dict[str, Any] | None:
        """Return the task's result, or None while there is none. A failure is raised."""

    def give_up(self, why: str) -> None:  # noqa: B027 - a sensor that only polls has nothing to undo
        """Cancel whatever runs only for this task."""

    def publish_xcom(self, task: Any) -> None:  # noqa: B027
        """Tell Airflow's UI what this task instance waits for."""

    def report(self, tracker: MlflowTracker, task: Any) -> dict[str, Any]:
        """Tell MLflow the outcome, and return what a downstream task needs to know about that."""
        return {}

    def poll(self, emit: Emit, task: Any = None) -> dict[str, Any] | None:
        """Return the result, or None if there is none yet or after a transient fault. `task` gets any new links."""
        before = dict(self.links)
        result = self._retry_window.call(lambda: self.poll_once(emit), emit)
        xcoms.show_links(task, before, self.links)
        return result

    def to_json(self) -> dict[str, Any]:
        kind = next(name for name, kind in _KINDS.items() if isinstance(self, kind))
        return {**self._stored, "format_version": FORMAT_VERSION, "kind": kind, **dataclasses.asdict(self)}

    @staticmethod
    def from_json(data: dict[str, Any], shared_since: float | None = None) -> Waiter:
        """Restore a waiter. A trigger's shares its clients, and `shared_since` is as for `shared_cluster_for`."""
        if data["format_version"] > FORMAT_VERSION or data["kind"] not in _KINDS:
            raise FormatError("This task was deferred by a newer airflow-tfsub. Upgrade it on every Airflow machine.")
        waiter = from_fields(_KINDS[data["kind"]], copy.deepcopy(data))
        waiter._shared_since, waiter._stored = shared_since, data
        return waiter


@dataclass(kw_only=True)
class JobWaiter(Waiter):
    """Waits for a job's verdict, or with `until_submitted` only until the cluster has the job."""

    job: str
    watcher: str
    until_submitted: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._opened: JobController | None = None
        self._monitor: JobMonitor | None = None

    @property
    def _job(self) -> JobController:
        self._opened = self._opened or JobController(self.cluster, self.job)
        return self._opened

    @property
    def pause(self) -> float:
        return self._opened.pause if self._opened else super().pause

    @property
    def idle_interval(self) -> float:
        return self._monitor.idle_interval if self._monitor else 0

    @property
    def has_changed(self) -> bool:
        return self._opened is not None and self._opened.status_cache.has_changed

    def publish_xcom(self, task: Any) -> None:
        push_xcom_to_database(task, xcoms.JOB_KEY, {"format_version": 1, "conn_id": self.conn_id, "job": self.job})

    def report(self, tracker: MlflowTracker, task: Any) -> dict[str, Any]:
        last = self._job.revisions.last_seen
        return tracker.log_job(self.job, getattr(task, "log_url", None)) if last and last.work.kind is TRAIN else {}

    def poll_once(self, emit: Emit) -> dict[str, Any] | None:
        if not self._monitor:
            masking.restore(read_masks(self.cluster, self._job.load().work.secrets))
        if self.until_submitted:
            record = self._job.reconcile()
            if record.phase not in (Phase.SUBMITTING, Phase.STOPPING) and not record.failure:
                emit(f"Job {self.job} is submitted.")
                return {"job": self.job, "conn_id": self.conn_id}
        # A triggerer may close a trigger's log before its last lines are in it, so the resumed task relays those.
        in_triggerer = self._shared_since is not None
        self._monitor = self._monitor or JobMonitor(self._job, emit, in_triggerer, self.interval)
        try:
            result = self._monitor.poll()
        finally:
            if self._monitor.cluster_url:
                self.links["cluster"] = self._monitor.cluster_url
            if self._monitor.has_tensorboard is not None:
                self.links["tensorboard"] = xcoms.TO_TENSORBOARD if self._monitor.has_tensorboard else ""
        return result and {**result, "conn_id": self.conn_id}

    def give_up(self, why: str) -> None:
        # Use a separate controller, since this may run in a thread during a poll.
        job = JobController(self.cluster, self.job)
        job.revisions.last_seen = self._job.revisions.last_seen
        last = job.revisions.last_seen
        what = "The TFJob was left as it is." if last and last.work.foreign else "Its job was cancelled."
        job.cancel(Failure.of(JobInterrupted, f"{why} {what}"), self.watcher)


@dataclass(kw_only=True)
class ServiceWaiter(Waiter):
    """Waits until all replicas of a service serve, or with `until_submitted` only until they are submitted."""

    service: str
    version: int | None = None
    rollout: str | None = None
    owns_rollout: bool = False
    until_submitted: bool = False
    model: str | None = None
    runs: dict[str, str] = field(default_factory=dict)  # the folders that its task has given a TensorBoard, by label

    def __post_init__(self) -> None:
        super().__post_init__()
        self._announced: str | None = None

    def publish_xcom(self, task: Any) -> None:
        value: dict[str, Any] = {"format_version": 1, "conn_id": self.conn_id, "service": self.service}
        value |= {"model": self.model, "version": self.version, "runs": self.runs}
        push_xcom_to_database(task, xcoms.SERVICE_KEY, value)

    def poll_once(self, emit: Emit) -> dict[str, Any] | None:
        service = ServiceController(self.cluster, self.service)
        result = service.poll(self.rollout, self.version)
        record = service.revisions.last_seen
        if record and (launch := record.rollout.replicas if record.rollout else record.live):
            self.links["endpoint"] = xcoms.TO_TENSORBOARD if launch.kind == TENSORBOARD else xcoms.TO_ENDPOINT
        if self.until_submitted and service.is_submitted(self.rollout):
            return {"name": self.service, "version": self.version, "rollout": self.rollout, "conn_id": self.conn_id}
        announcement = service.waiting and f"waits: {service.waiting}"
        if result:
            announcement = f"answers at {', '.join(result['endpoints'])}"
            if result["auth"] == TOKEN_AUTH:
                announcement += f" with the token that `tfsub endpoints {self.service} --token` prints"
            if "canary" in result:
                announcement += f"\nIts canary has passed:\n{described(result['canary'])}"
        if announcement and announcement != self._announced:
            self._announced = announcement
            emit(f"Service {self.service} {announcement}")
        return result and {**result, "conn_id": self.conn_id}

    def report(self, tracker: MlflowTracker, task: Any) -> dict[str, Any]:
        tracker.log_service(self.service)
        return {}

    def give_up(self, why: str) -> None:
        if self.rollout and self.owns_rollout:
            ServiceController(self.cluster, self.service).abandon(self.rollout, why)


@dataclass(kw_only=True)
class PathWaiter(Waiter):
    """Waits for a file, or for a folder to hold data."""

    uri: str
    marker: str | None = None

    def poll_once(self, emit: Emit) -> dict[str, Any] | None:
        store = self.cluster.workspace.stores.store(self.uri, "path")
        target = store.stat(join(self.uri, self.marker) if self.marker else self.uri)
        if target and target.is_folder:
            names = [entry.name for entry in store.entries(self.uri)]
            # Writers make the folder first, and Hadoop's keep their drafts in it under such names.
            if not any(map(is_data, names)) or is_moving(names):
                return None
        return {"uri": self.uri} if target else None


_KINDS: dict[str, type[Waiter]] = {"job": JobWaiter, "service": ServiceWaiter, "path": PathWaiter}
