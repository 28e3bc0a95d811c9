"""The things that a task can wait for. Workers and triggerers poll the same objects, so their outcomes agree."""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from airflow_tfsub.agent.plan import BUILTIN, TENSORFLOW_SERVING, from_fields
from airflow_tfsub.agent.staging import is_data
from airflow_tfsub.agent.store import is_moving, join
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import FormatError, JobInterrupted
from airflow_tfsub.hooks import display, masking
from airflow_tfsub.hooks.connections import shared_site_for, site_for
from airflow_tfsub.serving.service import Service
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.following import Follower
from airflow_tfsub.training.outage import Outage
from airflow_tfsub.training.record import Phase
from airflow_tfsub.training.supervisor import Job

FORMAT_VERSION = 1
UNCONNECTED_SECONDS = 5.0

Emit = Callable[[str], None]


@dataclass(kw_only=True)
class Watch(ABC):
    conn_id: str
    interval: float | None = None  # a sensor's own; otherwise the site's
    # For deferred tasks, whose time limits Airflow does not keep: when, and the name of the argument that set it.
    deadline: float | None = None
    limit: str | None = None
    not_before: float = 0  # when the task may be resumed
    links: dict[str, str] = field(default_factory=dict)  # URLs for Airflow's UI, as far as they are known

    def __post_init__(self) -> None:
        self._outage = Outage()
        self._site: Site | None = None
        self._one_of_many = False

    @property
    def site(self) -> Site:
        # Not a cached_property: until Python 3.12, all objects of a class would wait for one lock.
        self._site = self._site or (shared_site_for if self._one_of_many else site_for)(self.conn_id)
        return self._site

    @property
    def pause(self) -> float:
        """Until the next look. The connection itself may be what did not answer."""
        return self._site.poll_interval if self._site else UNCONNECTED_SECONDS

    @property
    def rest(self) -> float:
        """A longer pause, for a waiter that also asks `is_stirred`."""
        return 0

    @property
    def is_stirred(self) -> bool:
        """Whether the cluster has news. It never waits."""
        return False

    @property
    def is_cut_off(self) -> bool:
        """Whether the last poll got no answer."""
        return self._outage.lasts

    @abstractmethod
    def look(self, emit: Emit) -> dict[str, Any] | None: ...

    def give_up(self, why: str) -> None:  # noqa: B027 - a sensor that only looks has nothing to undo
        """Leave nothing running that only this task wanted."""

    def introduce(self, task: Any) -> None:  # noqa: B027
        """Tell Airflow's UI what this task instance waits for."""

    def poll(self, emit: Emit, task: Any = None) -> dict[str, Any] | None:
        """The result, or None if it is not there yet. A passing fault is no verdict. `task` gets any new links."""
        before = dict(self.links)
        result = self._outage.ride_out(lambda: self.look(emit), emit)
        display.show_links(task, before, self.links)
        return result

    def to_json(self) -> dict[str, Any]:
        kind = next(name for name, kind in _KINDS.items() if isinstance(self, kind))
        return {"format_version": FORMAT_VERSION, "kind": kind, **dataclasses.asdict(self)}

    @staticmethod
    def from_json(data: dict[str, Any], one_of_many: bool = False) -> Watch:
        if data["format_version"] > FORMAT_VERSION:
            raise FormatError("This task was deferred by a newer airflow-tfsub. Upgrade it on every Airflow machine.")
        watch = from_fields(_KINDS[data["kind"]], copy.deepcopy(data))
        watch._one_of_many = one_of_many
        return watch


@dataclass(kw_only=True)
class JobWatch(Watch):
    job: str
    watcher: str
    until_submitted: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._opened: Job | None = None
        self._follower: Follower | None = None

    @property
    def _job(self) -> Job:
        self._opened = self._opened or Job(self.site, self.job)
        return self._opened

    @property
    def pause(self) -> float:
        return self._opened.pause if self._opened else super().pause

    @property
    def rest(self) -> float:
        return self._follower.rest if self._follower else 0

    @property
    def is_stirred(self) -> bool:
        return self._opened is not None and self._opened.sighting.is_stirred

    def introduce(self, task: Any) -> None:
        display.leave(task, display.JOB_KEY, {"format_version": 1, "conn_id": self.conn_id, "job": self.job})

    def look(self, emit: Emit) -> dict[str, Any] | None:
        if not self._follower:
            masking.restore(self._job.load().work)
        if self.until_submitted:
            record = self._job.advance()
            if record.phase not in (Phase.SUBMITTING, Phase.STOPPING) and not record.failure:
                emit(f"Job {self.job} is submitted.")
                return {"job": self.job, "conn_id": self.conn_id}
        # A triggerer may close a trigger's log before its last lines are in it, so the resumed task relays those.
        self._follower = self._follower or Follower(self._job, emit, leaves_the_end=self._one_of_many)
        try:
            result = self._follower.poll()
        finally:
            self.links.update(self._follower.links)
        return result and {**result, "conn_id": self.conn_id}

    def give_up(self, why: str) -> None:
        # An object of its own, since this may run in a thread beside a poll.
        job = Job(self.site, self.job)
        job.revisions.last_seen = self._job.revisions.last_seen
        last = job.revisions.last_seen
        what = "The TFJob was left as it is." if last and last.work.foreign else "Its job was cancelled."
        job.cancel(Failure.of(JobInterrupted, f"{why} {what}"), self.watcher)


@dataclass(kw_only=True)
class ServiceWatch(Watch):
    service: str
    version: int | None = None
    rollout: str | None = None
    owns_rollout: bool = False
    until_submitted: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._told: str | None = None

    def look(self, emit: Emit) -> dict[str, Any] | None:
        service = Service(self.site, self.service)
        result = service.poll(self.rollout, self.version)
        record = service.revisions.last_seen
        if result or (record and record.live and "endpoint" not in self.links):
            self.links["endpoint"] = _page_of(result or service.status())
        if self.until_submitted and service.is_submitted(self.rollout):
            return {"name": self.service, "version": self.version, "rollout": self.rollout, "conn_id": self.conn_id}
        news = (
            f"answers at {', '.join(result['endpoints'])}"
            if result
            else service.waiting and f"waits: {service.waiting}"
        )
        if news and news != self._told:
            self._told = news
            emit(f"Service {self.service} {news}")
        return result and {**result, "conn_id": self.conn_id}

    def give_up(self, why: str) -> None:
        if self.rollout and self.owns_rollout:
            Service(self.site, self.service).abandon(self.rollout, why)


@dataclass(kw_only=True)
class PathWatch(Watch):
    uri: str
    marker: str | None = None

    def look(self, emit: Emit) -> dict[str, Any] | None:
        store = self.site.workspace.stores.store(self.uri, "path")
        found = store.stat(join(self.uri, self.marker) if self.marker else self.uri)
        if found and found.is_folder:
            names = [entry.name for entry in store.entries(self.uri)]
            # Writers make the folder first, and Hadoop's keep their drafts in it under such names.
            if not any(map(is_data, names)) or is_moving(names):
                return None
        return {"uri": self.uri} if found else None


def _page_of(service: dict[str, Any]) -> str:
    """A model server has none at its root."""
    path = f"/v1/models/{service['model']}" if service.get("server") in (BUILTIN, TENSORFLOW_SERVING) else "/"
    return f"{service['endpoints'][0]}{path}" if service["endpoints"] else ""


_KINDS: dict[str, type[Watch]] = {"job": JobWatch, "service": ServiceWatch, "path": PathWatch}
