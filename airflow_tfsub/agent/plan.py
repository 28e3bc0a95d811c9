"""What the supervisor and the agents tell each other: the plan going in, and a report per replica coming out."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .store import Store, join

FORMAT_VERSION = 1

T = TypeVar("T")

# A report's `stage`.
PREPARING, MEETING, RUNNING, ENDED = "preparing", "meeting", "running", "ended"

# A report's `reason`, when the agent and not the command ended the replica.
RELEASED = "released"  # its work was done once the replicas that it awaits had ended well
STOPPED = "stopped"  # the agent was told to stop
PEER_FAILED = "peer_failed"
OUT_OF_MEMORY = "out_of_memory"
EXPIRED = "expired"
UNFIT = "unfit"  # the job cannot run on this cluster as it stands; `message` says why
AGENT_FAILED = "agent_failed"  # the agent's own work failed; `message` says how

# A service's server.
BUILTIN, TENSORFLOW_SERVING, BOARD = "builtin", "tensorflow_serving", "tensorboard"
COMMAND, ENTRY_POINT = "command", "entry_point"

# The agent's own exit code after STOPPED.
STOPPED_EXIT = 143
# And when the cluster has started a replica a second time.
REPEATED_EXIT = 75


class AgentError(Exception):
    """A fault whose message is fit to show to the DAG's author."""


class Unfit(AgentError):
    """One that another try would meet again."""


def from_fields(kind: type[T], data: dict[str, Any], **nested: Any) -> T:
    """Without the keys that a later release has added, since agents and triggerers run on through an upgrade."""
    known = {each.name for each in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in {**data, **nested}.items() if name in known})


@dataclass(frozen=True)
class RolePlan:
    replicas: int
    command: str | list[str]
    env: dict[str, str]
    memory_mb: int
    # Servers and evaluators never exit, so they are released `grace` seconds after these roles have ended well.
    awaits: list[str] = field(default_factory=list)
    grace: float = 0


@dataclass(frozen=True)
class PathPlan:
    uri: str
    staged: bool  # the script gets a local folder, and the agent copies to or from `uri`


@dataclass(frozen=True)
class BoardsJob:
    """The job that a TensorBoard belongs to."""

    folder: str  # of its attempt
    leader: str
    keep_for: float


@dataclass(frozen=True)
class ServerPlan:
    kind: str  # "auto", or one of those above
    host: str
    ports: list[int]  # per replica; 0 takes a free one
    grpc_ports: list[int]
    model: str = ""
    builtin: str = ""  # URI of the built-in server's zipapp
    health_path: str = "/"
    beside: bool = False  # the server runs in another container
    limited: bool = False  # something kills the replica if it is over its memory
    job: BoardsJob | None = None


@dataclass(frozen=True)
class Target:
    """What a service is to serve: a version of its model, or for TensorBoard some runs."""

    version: int = 0
    uri: str = ""
    trained_at: float = 0
    sample: str | None = None  # URI of the request that it has to answer first
    sample_path: str = "/"
    guessed: bool = False  # that request was made from its signature
    runs: dict[str, str] = field(default_factory=dict)  # folders by label

    def precedes(self, other: Target) -> bool:
        return (self.trained_at, self.version) < (other.trained_at, other.version)


@dataclass(frozen=True)
class Desired:
    request: str  # replicas answer each one once
    target: Target
    fallback: Target | None = None  # for a replica that starts anew and finds `target` unfit
    seconds: float = 86_400  # for the trial, in case nobody watches
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Desired:
        fallback = data["fallback"] and from_fields(Target, data["fallback"])
        return from_fields(cls, data, target=from_fields(Target, data["target"]), fallback=fallback)


@dataclass(frozen=True)
class Plan:
    folder: str
    roles: dict[str, RolePlan]
    shared: bool  # replicas can open `folder` as ordinary files
    enforce_memory: bool = False
    code: str | None = None
    environment: str | None = None
    packages: str | None = None
    packages_alone: bool = False  # `packages` replace the base environment instead of lying over it
    files: list[str] = field(default_factory=list)  # bundles to unpack beside the code
    server: ServerPlan | None = None
    attempt: int = 1
    # The attempt and the time from which the checkpoints are this job's own.
    first_attempt: int = 1
    created: float = 0
    tf_config: bool = True
    chief_name: str = "chief"
    paths: dict[str, PathPlan] = field(default_factory=dict)
    shard_input: bool = False  # each trainer gets its own share of the input's files
    merge_output: bool = False  # replicas write apart, and two files of one name are an error
    mirror_checkpoints: bool = False  # a staged checkpoint_path outlives the job
    libhdfs: bool = False  # the script opens HDFS itself
    send_events: bool = False  # those in a staged checkpoint_path are wanted by TensorBoard
    snapshots: str | None = None
    startup_timeout: float = 600
    lifetime: float | None = None
    format_version: int = FORMAT_VERSION

    @property
    def replicas(self) -> list[str]:
        return self.replicas_of(list(self.roles))

    def replicas_of(self, roles: list[str]) -> list[str]:
        return [f"{role}-{index}" for role in roles for index in range(self.roles[role].replicas)]

    @property
    def trainers(self) -> list[str]:
        return self.replicas_of([role for role in ("chief", "worker") if role in self.roles])

    @property
    def leader(self) -> str:
        return "chief-0" if "chief" in self.roles else self.replicas[0]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        server = data["server"]
        return from_fields(
            cls,
            data,
            roles={name: from_fields(RolePlan, role) for name, role in data["roles"].items()},
            paths={name: from_fields(PathPlan, path) for name, path in data["paths"].items()},
            server=server
            and from_fields(ServerPlan, server, job=server["job"] and from_fields(BoardsJob, server["job"])),
        )


@dataclass
class Report:
    stage: str = PREPARING
    host: str = ""
    port: int = 0
    pid: int | None = None
    heartbeat: float = 0
    began: float | None = None  # the agent's start
    started_at: float | None = None  # and the command's
    ended_at: float | None = None
    exit_code: int | None = None  # the command's; negative for a signal
    reason: str | None = None
    message: str = ""
    quiet: float = 0  # seconds for which the running command has written nothing
    agent_memory_mb: float | None = None  # the agent's own peak
    # Services only.
    server: str | None = None
    version: int | None = None
    grpc_port: int = 0
    dns_name: str | None = None
    trying: str | None = None  # a request whose version has not passed its trial
    answered: str | None = None  # the last one whose version has
    refused: str | None = None  # one that it could not meet, and why
    refusal: str = ""
    format_version: int = FORMAT_VERSION

    @property
    def ended_well(self) -> bool:
        return self.stage == ENDED and (self.reason == RELEASED or (self.reason is None and self.exit_code == 0))


class Folder:
    """The files of one attempt of a job, or one launch of a service."""

    def __init__(self, store: Store, uri: str) -> None:
        self.store = store
        self.uri = uri
        self.plan = join(uri, "plan.json")
        self.reports = join(uri, "replicas")
        self.cluster = join(uri, "cluster.json")
        self.failed = join(uri, "failed")
        self.events = join(uri, "events")  # those in a staged checkpoint_path, for TensorBoard
        self.desired = join(uri, "desired.json")
        self.returned = join(uri, "returned.json")  # by the leader's function, in a job that runs one

    def log(self, replica: str) -> str:
        return join(self.uri, "logs", f"{replica}.log")

    def report(self, replica: str) -> str:
        return join(self.reports, f"{replica}.json")

    def read_report(self, replica: str) -> Report | None:
        data = self.store.read_json(self.report(replica))
        return None if data is None else from_fields(Report, data)
