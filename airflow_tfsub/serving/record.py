"""What is stored about a service, and each way in which that changes."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

from airflow_tfsub.agent.plan import BOARD, Target
from airflow_tfsub.agent.store import join, unique
from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.backends.output import without
from airflow_tfsub.bundle.software import Bundles
from airflow_tfsub.errors import ServiceFailed, TfsubError
from airflow_tfsub.spec.service import Hosting
from airflow_tfsub.storage.records import Failure, Revised, Revisions
from airflow_tfsub.storage.workspace import Workspace

# Of earlier versions, of those rolled back and of failures.
REMEMBERED = 20


@dataclass(frozen=True)
class Replicas:
    """One launch of a service. It can change what it serves, and nothing else, while it runs."""

    launch: str
    kind: str  # of its server
    spec: Hosting
    bundles: Bundles
    model: str = ""
    builtin: str = ""
    beside: bool = False
    pinned: int | None = None  # the only version that it can serve
    access: str = ""  # changes with the keys that it is given for the workspace
    secrets: tuple[str, ...] = ()  # the parts of its variables and its command that no failure may quote

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replicas) and other.launch == self.launch

    @property
    def role(self) -> str:
        return BOARD if self.kind == BOARD else "server"

    @property
    def names(self) -> list[str]:
        return [f"{self.role}-{index}" for index in range(self.spec.replicas)]

    def anew(self) -> Replicas:
        return dataclasses.replace(self, launch=launch_name(self.launch.rpartition("-")[0]))

    def is_like(self, other: Replicas) -> bool:
        """A newer agent or built-in server, after an upgrade, is no reason to move a service."""

        def essence(each: Replicas) -> object:
            bundles = dataclasses.replace(each.bundles, agent="")
            return each.kind, each.model, each.pinned, each.access, each.spec.model_dump(), bundles

        return essence(self) == essence(other)


@dataclass(frozen=True)
class Rollout:
    id: str
    replicas: Replicas
    target: Target
    seconds: float  # its startup_timeout
    back: bool = False  # it is a rollback
    former_ids: tuple[str, ...] = ()  # of those for the same version that it has taken over
    displaced: Replicas | None = None  # they had to go first, and are started again if it fails

    @property
    def version(self) -> int:
        return self.target.version


class ServiceRecord(Revised):
    name: str
    conn_type: str = ""
    conn_id: str = ""
    model: str = ""
    live: Replicas | None = None
    target: Target | None = None  # what `live` serves, or did before it was stopped
    request: str = ""  # the rollout that brought that
    earlier: list[Target] = []  # what a rollback goes back to, from the last
    withdrawn: list[int] = []  # versions that were rolled back
    asked: dict[str, int] = {}  # the version that each task has asked for, by which its retry is known
    rollout: Rollout | None = None  # under way
    submitted: str = ""  # the last launch whose submit has gone all the way
    deadline: float = 0  # of the newest rollout
    failures: dict[str, Failure] = {}  # by rollout
    exposed: bool = True  # the cluster's name for the service leads to `live`
    settled_at: float = 0  # and from then on, clients get there
    retired: list[str] = []  # launches that have yet to be stopped

    def retiring(self, replicas: Replicas | None) -> ServiceRecord:
        return self.but(retired=[*self.retired, replicas.launch]) if replicas else self

    def asking(self, asker: str, version: int) -> ServiceRecord:
        return self.but(asked=dict([*self.asked.items(), (asker, version)][-REMEMBERED:]))

    def succeeded(self) -> ServiceRecord:
        rollout = self.rollout
        assert rollout is not None
        same = self.model == rollout.replicas.model
        earlier, withdrawn = (self.earlier, self.withdrawn) if same else ([], [])
        if same and self.target and self.target.version != rollout.version:
            if rollout.back and rollout.target.precedes(self.target):
                withdrawn = [*withdrawn, *(e.version for e in (*earlier, self.target) if rollout.target.precedes(e))]
                earlier = [each for each in earlier if each.precedes(rollout.target)]
            else:
                earlier = [*earlier, self.target]
        return (self if self.live == rollout.replicas else self.retiring(self.live)).but(
            model=rollout.replicas.model,
            live=rollout.replicas,
            target=rollout.target,
            request=rollout.id,
            earlier=[each for each in earlier if each.version != rollout.version][-REMEMBERED:],
            withdrawn=[each for each in withdrawn if each != rollout.version][-REMEMBERED:],
            rollout=None,
            exposed=False,
        )

    def failed(self, problem: str, seconds: float) -> ServiceRecord:
        """`seconds` are for the replicas that have to be started again, if there are any."""
        rollout, target = self.rollout, self.target
        assert rollout is not None
        # A triggerer or a sensor has rendered no template, so Airflow would not mask these there.
        problem = without(rollout.replicas.secrets, problem)
        what, after = f"take version {rollout.version}", "Nothing is served."
        if rollout.replicas.kind == BOARD:
            what, after = "show these runs", ""
        elif target and (self.live or rollout.displaced):
            after = f"Version {target.version} {'stays in service' if self.live else 'is started again'}."
        record = self.given_up(ServiceFailed, f"Service {self.name} did not {what}. {after}".strip() + f"\n{problem}")
        if rollout.displaced and target:
            restore = Rollout(unique(), rollout.displaced.anew(), target, seconds)
            return record.but(rollout=restore, deadline=time.time() + seconds)
        return record

    def given_up(self, kind: type[TfsubError], message: str) -> ServiceRecord:
        assert self.rollout is not None
        own = dict.fromkeys([*self.rollout.former_ids, self.rollout.id], Failure.of(kind, message))
        failures = [*self.failures.items(), *own.items()][-REMEMBERED:]
        record = self if self.rollout.replicas == self.live else self.retiring(self.rollout.replicas)
        return record.but(rollout=None, failures=dict(failures))

    def stopped(self) -> ServiceRecord:
        record = self.given_up(ServiceFailed, f"Service {self.name} was stopped.") if self.rollout else self
        return record.retiring(record.live).but(live=None, exposed=True, settled_at=0)


def record_of(workspace: Workspace, service: str) -> Revisions[ServiceRecord]:
    return Revisions(workspace.store, join(workspace.services, service, "record"), ServiceRecord)


def all_records(workspace: Workspace) -> list[ServiceRecord]:
    return list(filter(None, (record_of(workspace, name).load() for name in workspace.folders(workspace.services))))
