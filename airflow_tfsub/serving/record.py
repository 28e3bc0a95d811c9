"""The stored record of a service, and its transitions."""

from __future__ import annotations

import copy
import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.bundle.bundle_store import hash_of
from airflow_tfsub.bundle.runtime import Bundles
from airflow_tfsub.errors import ServiceFailed, TfsubError
from airflow_tfsub.remote.fs.store import join, random_id
from airflow_tfsub.remote.protocol.desired_state import ServingTarget
from airflow_tfsub.remote.protocol.plan import TENSORBOARD
from airflow_tfsub.spec.canary import CanarySpec
from airflow_tfsub.spec.service import NO_AUTH, DeploymentSpec
from airflow_tfsub.storage.records import Failure, Record, Revisions
from airflow_tfsub.storage.workspace import Workspace

# How many earlier versions, withdrawn versions, requests and failures a record keeps.
MAX_HISTORY = 20


@dataclass(frozen=True)
class ServiceLaunch:
    """One launch of a service. It can change what it serves, and nothing else, while it runs."""

    launch: str
    kind: str  # which server it runs
    spec: DeploymentSpec
    bundles: Bundles
    model: str = ""
    builtin: str = ""
    beside: bool = False  # the server is a sidecar
    pinned: int | None = None  # the only version that it can serve
    access: str = ""  # changes with the keys that it is given for the workspace
    # The parts of its variables and command that no failure may quote, or a reference to them once they are stored.
    secrets: tuple[str, ...] = ()
    former_ports: list[list[int]] = field(default_factory=list)  # of the launch that it brings back, by replica

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServiceLaunch) and other.launch == self.launch

    @property
    def auth(self) -> str:
        return self.spec.auth or NO_AUTH

    @property
    def role(self) -> str:
        return TENSORBOARD if self.kind == TENSORBOARD else "server"

    @property
    def names(self) -> list[str]:
        return [f"{self.role}-{index}" for index in range(self.spec.replicas)]

    def anew(self) -> ServiceLaunch:
        """Return a copy with a new launch name. Unlike `replace`, this keeps a later release's keys."""
        renamed = copy.copy(self)
        object.__setattr__(renamed, "launch", launch_name(self.launch.rpartition("-")[0]))
        return renamed

    def is_like(self, other: ServiceLaunch) -> bool:
        """Tell whether two launches have the same settings. An upgraded agent or built-in server forces no move."""

        def settings(each: ServiceLaunch) -> object:
            # Large code has the same hash whether it is stored whole or in parts.
            code = each.bundles.code and hash_of(each.bundles.code)
            bundles = dataclasses.replace(each.bundles, agent="", code=code, code_parts=())
            return each.kind, each.model, each.pinned, each.access, each.spec.model_dump(), bundles

        return settings(self) == settings(other)


@dataclass(frozen=True)
class Rollout:
    """A request to bring a service to one version."""

    id: str
    replicas: ServiceLaunch
    target: ServingTarget
    seconds: float  # its startup_timeout
    back: bool = False  # it is a rollback
    former_ids: tuple[str, ...] = ()  # of the rollouts of the same version that it has taken over
    displaced: ServiceLaunch | None = None  # a launch that had to stop first, and is started again if this fails
    canary: CanarySpec | None = None  # until the version has passed it

    @property
    def request(self) -> str:
        """The id of what the replicas are asked to do now."""
        return f"{self.id}-canary" if self.canary else self.id

    @property
    def version(self) -> int:
        return self.target.version


class ServiceRecord(Record):
    """One revision of a service's stored state."""

    name: str
    conn_type: str = ""
    conn_id: str = ""
    model: str = ""
    live: ServiceLaunch | None = None
    target: ServingTarget | None = None  # what `live` serves, or did before it was stopped
    request: str = ""  # the id of the rollout that set `target`
    earlier: list[ServingTarget] = []  # what rollbacks return to, the most recent last
    withdrawn: list[int] = []  # versions that were rolled back
    asked: dict[str, int] = {}  # the version that each task has asked for, to recognize its retry
    rollout: Rollout | None = None  # under way
    submitted: str = ""  # the last launch whose submit has completed
    deadline: float = 0  # of the newest rollout
    failures: dict[str, Failure] = {}  # by rollout
    failed_versions: list[tuple[str, int]] = []  # each model and version whose last rollout has failed
    exposed: bool = True  # the cluster's name for the service leads to `live`
    settled_at: float = 0  # when that change has reached the clients
    retired: list[str] = []  # launches that have yet to be stopped
    canaries: dict[str, dict[str, Any]] = {}  # the figures of each version's last canary, with its `rollout`
    dag_ids: list[str] = []  # of the DAGs whose users may open it from Airflow, if it is a TensorBoard

    def retiring(self, replicas: ServiceLaunch | None) -> ServiceRecord:
        return self.replace(retired=[*self.retired, replicas.launch]) if replicas else self

    def asking(self, requester: str, version: int) -> ServiceRecord:
        return self.replace(asked=dict([*self.asked.items(), (requester, version)][-MAX_HISTORY:]))

    def with_canary_figures(self, figures: dict[str, Any]) -> ServiceRecord:
        assert self.rollout is not None
        added = str(self.rollout.version), {**figures, "rollout": self.rollout.id}
        return self.replace(canaries=dict([*self.canaries.items(), added][-MAX_HISTORY:]))

    def promoted(self, now: float) -> ServiceRecord:
        """Return the record after its rollout's canary has passed. The rest is an ordinary rollout."""
        assert self.rollout is not None
        return self.replace(rollout=dataclasses.replace(self.rollout, canary=None), deadline=now + self.rollout.seconds)

    def succeeded(self) -> ServiceRecord:
        rollout = self.rollout
        assert rollout is not None
        same_model = self.model == rollout.replicas.model
        earlier, withdrawn = (self.earlier, self.withdrawn) if same_model else ([], [])
        if same_model and self.target and self.target.version != rollout.version:
            if rollout.back and rollout.target.precedes(self.target):
                withdrawn = [*withdrawn, *(e.version for e in (*earlier, self.target) if rollout.target.precedes(e))]
                earlier = [each for each in earlier if each.precedes(rollout.target)]
            else:
                earlier = [*earlier, self.target]
        return (self if self.live == rollout.replicas else self.retiring(self.live)).replace(
            model=rollout.replicas.model,
            live=rollout.replicas,
            target=rollout.target,
            request=rollout.id,
            earlier=[each for each in earlier if each.version != rollout.version][-MAX_HISTORY:],
            withdrawn=[each for each in withdrawn if each != rollout.version][-MAX_HISTORY:],
            failed_versions=self._other_failed_versions(rollout),
            canaries={key: each for key, each in self.canaries.items() if same_model or each["rollout"] == rollout.id},
            rollout=None,
            exposed=False,
        )

    def failed(self, problem: str, seconds: float, kind: type[ServiceFailed] = ServiceFailed) -> ServiceRecord:
        """Return the record after its rollout has failed. `seconds` is the startup timeout for a displaced launch."""
        rollout, target = self.rollout, self.target
        assert rollout is not None
        what, after = f"take version {rollout.version}", "Nothing is served."
        if rollout.replicas.kind == TENSORBOARD:
            what, after = "show these runs", ""
        elif target and (self.live or rollout.displaced):
            after = f"Version {target.version} {'stays in service' if self.live else 'is started again'}."
        record = self.given_up(kind, f"Service {self.name} did not {what}. {after}".strip() + f"\n{problem}")
        failed_versions = [*self._other_failed_versions(rollout), (rollout.replicas.model, rollout.version)]
        record = record.replace(failed_versions=failed_versions[-MAX_HISTORY:])
        if rollout.displaced and target:
            restore = Rollout(random_id(), rollout.displaced.anew(), target, seconds)
            return record.replace(rollout=restore, deadline=time.time() + seconds)
        return record

    def _other_failed_versions(self, rollout: Rollout) -> list[tuple[str, int]]:
        return [each for each in self.failed_versions if each != (rollout.replicas.model, rollout.version)]

    def given_up(self, kind: type[TfsubError], message: str) -> ServiceRecord:
        assert self.rollout is not None
        added = dict.fromkeys([*self.rollout.former_ids, self.rollout.id], Failure.of(kind, message))
        failures = [*self.failures.items(), *added.items()][-MAX_HISTORY:]
        record = self if self.rollout.replicas == self.live else self.retiring(self.rollout.replicas)
        return record.replace(rollout=None, failures=dict(failures))

    def stopped(self) -> ServiceRecord:
        record = self.given_up(ServiceFailed, f"Service {self.name} was stopped.") if self.rollout else self
        return record.retiring(record.live).replace(live=None, exposed=True, settled_at=0)


def record_of(workspace: Workspace, service: str) -> Revisions[ServiceRecord]:
    return Revisions(workspace.store, join(workspace.services, service, "record"), ServiceRecord)


def all_records(workspace: Workspace) -> list[ServiceRecord]:
    return list(filter(None, (record_of(workspace, name).load() for name in workspace.folders(workspace.services))))
