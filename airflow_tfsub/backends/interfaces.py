"""The small parts in which backends differ. ReplicaEnvironment, ServiceNetwork and Checks are required."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from airflow_tfsub.backends.launch import Launch
from airflow_tfsub.remote.fs.registry import FileSystem
from airflow_tfsub.remote.protocol.ports import EVERY_INTERFACE
from airflow_tfsub.spec.resources import Resources
from airflow_tfsub.spec.service import DeploymentSpec
from airflow_tfsub.spec.tfjob import TFJobManifest

if TYPE_CHECKING:
    from airflow_tfsub.backends.base import Backend

# The checks without which no later one can pass.
REACHABILITY, LOGIN = "reachability", "login"


@dataclass(frozen=True)
class BaseEnvironment:
    """The Python that replicas start from."""

    python_version: str  # as in "3.11"
    platform: str  # as uv names it: "x86_64-manylinux_2_28"
    packages: Mapping[str, str]  # version by normalized name


class ClusterSecrets(ABC):
    """A cluster's own place for secret values, such as Kubernetes' Secrets. Every call may safely be repeated."""

    default_namespace: str

    @abstractmethod
    def create(self, namespace: str, name: str, data: Mapping[str, bytes]) -> None: ...

    @abstractmethod
    def read(self, namespace: str, name: str, key: str) -> bytes | None:
        """Return one of a secret's values, or None if the secret has been deleted."""

    @abstractmethod
    def delete(self, namespace: str, name: str) -> None: ...


@dataclass(frozen=True)
class Timing:
    """How often a backend is polled, and how long its changes take, in seconds."""

    poll_interval: float = 1
    max_idle_interval: float = 30  # between two polls of a job that has long been quiet
    linger: float = 60  # for a successful job to end by itself, where a cancel would spoil the cluster's history
    deletion: float = 0  # for deleting a successful job's launch. If that takes any time, its task does not wait.
    propagation: float = 0  # from exposing a service's launch until its clients get there
    drain: float = 0  # and from then until the launch before it may be stopped


class ReplicaEnvironment(ABC):
    """What replicas find where they run: their Python, their file systems and their memory limit."""

    python: str  # the replicas' interpreter, unless a launch names one
    shared_folder: str | None = None  # one that all replicas can open, where they cannot open the workspace
    memory_limited_by: Literal["cluster", "agent", "nobody"] = "cluster"

    @property
    def cluster_address(self) -> str:
        """The address that distinguishes this cluster from one that a connection of the same name pointed to before."""
        return ""

    @abstractmethod
    def get_base_environment(
        self, python: str | None, image: str | None, node_selector: Mapping[str, str]
    ) -> BaseEnvironment | None:
        """Return the Python version, platform and packages that replicas start with.

        Returns None if that is unknown without running a job. The caller then submits a probe job.
        """

    @abstractmethod
    def is_mounted(self, uri: str) -> bool:
        """Tell whether every replica can open this as an ordinary path, and finds the same files there."""

    @abstractmethod
    def can_stage(self, uri: str) -> bool:
        """Tell whether agents can copy from and to this URI."""

    def gpu_image(self, roles: Iterable[Resources]) -> str | None:
        """Return the default image of these roles if it differs because one of them has a GPU."""
        return None

    def credentials_id(self, file_systems: Collection[FileSystem]) -> str:
        """Return a value that changes with the storage credentials that replicas get. New ones take new replicas.

        `file_systems` are those that the replicas use besides the workspace.
        """
        return ""


class ServiceNetwork:
    """How a service's replicas get their ports and how clients find them. By default, at their nodes' addresses."""

    listen_host = EVERY_INTERFACE

    def ports(self, chosen: int | None, usual: int, replicas: int, has_dns_name: bool) -> list[int]:
        """Return each replica's port, where 0 takes a free one. A DNS name is of no use without a known port."""
        return [chosen or (usual if has_dns_name else 0)] * replicas

    def conflicts(self, same_port: bool, same_dns_name: bool) -> bool:
        """Tell whether two launches of a service that have this in common cannot run at once."""
        return same_port or same_dns_name

    def needs_separate_nodes(self, spec: DeploymentSpec) -> bool:
        """Tell whether replicas that have one port would compete for it on one node."""
        return False

    def sidecar_image(self, spec: DeploymentSpec) -> str | None:
        """Return the service's image if its own server can run as the agent's sidecar, at the replica's address."""
        return None

    def expose(self, launch: Launch) -> None:
        """Point the name in a launch's `endpoint` at that launch, and away from any earlier one."""

    def addresses(self, launch: Launch) -> tuple[list[str], list[str]]:
        """Return the base URLs and the gRPC addresses that `expose` makes."""
        return [], []


class Checks(ABC):
    """The checks of a connection or a launch that start nothing."""

    @abstractmethod
    def health_checks(self) -> dict[str, Callable[[], str]]:
        """Return the checks of `tfsub doctor` by name, in order. Each returns a sentence, or raises with a hint."""

    @abstractmethod
    def ignored_settings(self, launch: Launch) -> list[str]:
        """Return a warning for each of a launch's settings that has no effect here."""


class ChangeFeed(NamedTuple):
    """How the many waiters of a triggerer learn of changes without each polling the cluster."""

    # A backend for one waiter. All that are made so share their connections and their one list or watch.
    with_shared_clients: Callable[[], Backend]
    # A value that changes when the launch of this name does, or None if that is unknown. It never waits.
    change_token: Callable[[str], object] = lambda name: None


class ManifestSupport(ABC):
    """What a backend needs for jobs that report through their pods, such as a user's own TFJob manifest."""

    @abstractmethod
    def relay_logs(
        self, name: str, positions: dict[str, Any], emit: Callable[[str, bytes], None], to_the_end: bool
    ) -> None:
        """Pass each replica's new lines to `emit`. `positions` keeps how far each log has been read."""

    @abstractmethod
    def find_manifest(self, reference: str) -> TFJobManifest:
        """Return the manifest of a TFJob that something else has submitted. A launch with it is only watched."""
