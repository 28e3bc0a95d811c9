"""What every backend does. Backends start agents and report what they see; they decide nothing."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

from airflow_tfsub.agent.plan import Report
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.spec.kubernetes import KubernetesSpec, PodSettings
from airflow_tfsub.spec.resources import Resources
from airflow_tfsub.spec.service import Ingress
from airflow_tfsub.spec.tfjob import Manifest
from airflow_tfsub.spec.yarn import Placement, YarnSpec


@dataclass(frozen=True)
class Beside:
    """A server in an image of its own, which needs no Python. It gets the role's resources and `env`."""

    image: str
    command: list[str]  # empty for its entry point


@dataclass(frozen=True)
class Front:
    """How clients are to find a launch's replicas."""

    owner: str  # the same for every launch of one service
    name: str
    chosen: bool  # the user asked for that name
    port: int
    grpc_port: int = 0
    ingress: Ingress | None = None
    target_port: int = 0  # the replicas' own for `port`, if that is another


@dataclass(frozen=True)
class RoleLaunch:
    replicas: int
    resources: Resources
    image: str | None = None
    placement: Placement = field(default_factory=Placement)
    pod: PodSettings = field(default_factory=PodSettings)
    # For a manifest's role: whether it keeps its container's command, and without an agent its further variables.
    own_command: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    beside: Beside | None = None


@dataclass(frozen=True)
class Launch:
    """One attempt of a job, or one service. Each replica runs `PYTHON agent plan ROLE INDEX` in an empty folder.

    The user's command and variables are in the plan, out of reach of a cluster's quoting and of its users' eyes.
    """

    name: str  # at most 30 characters of [a-z0-9-], and never used again
    roles: Mapping[str, RoleLaunch]
    agent: str  # empty for a manifest that needs none
    plan: str
    bundles: tuple[str, ...] = ()  # what the agent will read, for a cluster that can cache files on its nodes
    mounted: Mapping[str, str] = field(default_factory=dict)  # bundles by their path in an image; a zip is a folder
    python: str | None = None
    service: bool = False  # a service's replicas are started again when they exit; a job's never are
    labels: Mapping[str, str] = field(default_factory=dict)
    lifetime: float | None = None
    direct: bool = False  # its script opens the cluster's storage itself
    again: bool = False  # an attempt before it was taken, so room that is lacking now may come back
    queue: str | None = None
    scheduler: str | None = None
    gang: bool = False
    yarn: YarnSpec = field(default_factory=YarnSpec)
    kubernetes: KubernetesSpec = field(default_factory=KubernetesSpec)
    manifest: Manifest | None = None
    reporting: bool = True  # agents report through the workspace; otherwise the backend has to speak for them
    startup_timeout: float | None = None
    front: Front | None = None
    unattended: bool = False  # nobody waits for its end, so the cluster should clear it away

    @property
    def replicas(self) -> list[str]:
        return [f"{name}-{index}" for name, role in self.roles.items() for index in range(role.replicas)]

    @property
    def has_pod_settings(self) -> bool:
        given = (self.kubernetes, *(role.pod for role in self.roles.values()))
        return any(each.model_dump(exclude_defaults=True) for each in given)


@dataclass(frozen=True)
class Receipt:
    """What the cluster calls a launch, and where a person can look at it."""

    id: str
    url: str


# The checks without which no later one can pass.
REACHABILITY, LOGIN = "reachability", "login"


class State(StrEnum):
    MISSING = "missing"
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"  # no process of it is left; whether it ended well is not for a backend to say


@dataclass(frozen=True)
class ReplicaStatus:
    state: State
    host: str | None = None
    exit_code: int | None = None  # the agent's; negative for a signal
    reason: str | None = None
    out_of_memory: bool = False
    evicted: bool = False  # the cluster took it away, through no fault of its own
    preempted: bool = False  # its queue holds it back, and has stopped it if it had started
    restarts: int = 0  # that the cluster has made in place
    ready: bool = True  # the cluster sends it a service's requests
    report: Report | None = None  # what the cluster knows of a replica that cannot report


@dataclass(frozen=True)
class Observation:
    state: State
    replicas: Mapping[str, ReplicaStatus] = field(default_factory=dict)  # by "worker-0"; may be incomplete
    reason: str | None = None  # why it waits, or what ended it
    cancelled: bool = False
    interrupted: bool = False  # cancelled, and known to be so by `cancel`
    expired: bool = False  # the cluster ended it at its lifetime
    failed: bool = False  # the cluster has a verdict of its own, and that is not success
    suspended: bool = False  # it is held back as a whole, and its replicas are stopped for that
    stuck: bool = False  # for `reason` a replica cannot start, and waiting will not help
    settled: bool = False  # time alone will not change it, so it holds for as long as the launch's `pulse` does

    @property
    def gone(self) -> bool:
        return self.state in (State.MISSING, State.ENDED)


@dataclass(frozen=True)
class BaseEnvironment:
    """The Python that replicas start from."""

    python_version: str  # as in "3.11"
    platform: str  # as uv names it: "x86_64-manylinux_2_28"
    packages: Mapping[str, str]  # version by normalized name


class Backend(ABC):
    """A call that cannot reach the cluster raises Unavailable. Every call may safely be repeated."""

    poll_interval: ClassVar[float]
    # Between two looks at a job that has long been quiet.
    longest_rest: ClassVar[float] = 30.0
    # Replicas share one machine, so they need different ports and nothing else holds them to their memory.
    one_machine: ClassVar[bool] = False
    service_host: ClassVar[str] = "0.0.0.0"
    # A cancel would spoil the cluster's history of a job that is about to end well.
    keeps_history: ClassVar[bool] = True
    # A receipt's URL is a page for people.
    has_pages: ClassVar[bool] = False
    runs_manifests: ClassVar[bool] = False
    # Each replica has an address of its own and may have a server `beside` it, and `expose` puts one name before all.
    runs_pods: ClassVar[bool] = False
    # From `expose` until clients get there, and from then until the launch before may go.
    front_seconds: ClassVar[float] = 0
    drain_seconds: ClassVar[float] = 0
    enforce_memory: bool = False
    image: str | None = None  # unless a launch names one
    scratch: str = ""  # a folder of each replica's own, for a launch that is not `reporting`
    python: str  # the replicas' interpreter, unless a launch names one
    shared_folder: str | None = None  # one that all replicas can open, where they cannot open the workspace

    @abstractmethod
    def render(self, launch: Launch) -> dict[str, Any]:
        """The exact request that `submit` sends, as JSON. It touches nothing."""

    @abstractmethod
    def submit(self, launch: Launch) -> Receipt | None:
        """Start it, unless one of that name is there already."""

    @abstractmethod
    def observe(self, name: str) -> Observation: ...

    @abstractmethod
    def logs(self, name: str, replica: str) -> str:
        """The end of the agent's own output, which tells why one never reported."""

    @abstractmethod
    def cancel(self, name: str, failed: bool = False) -> None:
        """Begin to stop it. `observe` tells when it is gone.

        `failed` asks that the cluster's history say so, and the call must then be repeated until the launch is gone.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """Drop what is left of one that is gone."""

    @abstractmethod
    def launches(self) -> dict[str, Mapping[str, str]]:
        """The labels of everything submitted and not removed, by name."""

    @abstractmethod
    def probe(self, python: str | None, image: str | None) -> BaseEnvironment | None:
        """None if only a launch can tell."""

    @abstractmethod
    def sees(self, uri: str) -> bool:
        """Whether every replica can open this as an ordinary path, the same one."""

    @abstractmethod
    def stages(self, uri: str) -> bool:
        """Whether agents can copy from and to it."""

    @abstractmethod
    def checks(self) -> dict[str, Callable[[], str]]:
        """By what they try, in order. Each returns a sentence, or raises an error with its cure. None starts a job."""

    def one_of_many(self) -> Backend:
        """One for a single waiter in a triggerer. All that are made so share their connections and their pulses."""
        return self

    def pulse(self, name: str) -> object:
        """A value that changes when a launch that has been observed does, or None if unknown. It never waits."""
        return None

    def unhonoured(self, launch: Launch) -> list[str]:
        """A sentence for each setting that has no effect here."""
        return []

    def expose(self, launch: Launch) -> None:  # noqa: B027
        """Lead the name in its `front` to this launch, and away from any earlier one. It goes with the launch."""

    def addresses(self, launch: Launch) -> tuple[list[str], list[str]]:
        """What `expose` makes: base URLs, and gRPC's host:port."""
        return [], []

    def relay(self, name: str, places: dict[str, Any], emit: Callable[[str, bytes], None], to_the_end: bool) -> None:  # noqa: B027
        """Pass on each replica's new lines, for a launch that is not `reporting`. `places` keeps how far each is."""

    def find_manifest(self, reference: str) -> Manifest:
        """That of a TFJob which something else has submitted. A launch with it only watches."""
        raise SpecError("tfjob: only a `kubernetes` connection has TFJobs. Name one in conn_id.")


@contextlib.contextmanager
def as_unavailable() -> Iterator[None]:
    """For a backend that keeps files of its own in the workspace."""
    try:
        yield
    except OSError as error:
        raise Unavailable(str(error)) from error
