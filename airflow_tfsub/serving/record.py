"""What is stored about a service."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_tfsub.bundle.software import Bundles
from airflow_tfsub.spec.release import ServiceSpec
from airflow_tfsub.storage.records import Revised


@dataclass(frozen=True)
class Replicas:
    """One launch of a service. It can change its version, and nothing else, while it runs."""

    launch: str
    spec: ServiceSpec  # with the model's name only
    bundles: Bundles
    builtin: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replicas) and other.launch == self.launch


@dataclass(frozen=True)
class Rollout:
    id: str
    replicas: Replicas
    version: int


class ServiceRecord(Revised):
    name: str
    live: Replicas | None = None
    version: int | None = None  # what `live` serves
    rollout: Rollout | None = None  # under way
    deadline: float = 0  # of the newest rollout
    last_rollout: str | None = None  # the id of the last one to end
    failure: str | None = None  # how that one failed
    retired: list[str] = []  # launches that have yet to be stopped
