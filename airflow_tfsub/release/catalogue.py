"""List a model's versions, with what each of the workspace's services is doing with them just now."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.errors import FormatError, TfsubError
from airflow_tfsub.models.repository import ModelManifest, Repository
from airflow_tfsub.release.usage import has_failed
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.record import ServiceRecord


class Standing(StrEnum):
    """How a version stands with a service. Each value reads well before the service's name."""

    SERVED = "served by"
    SERVED_IN_PART = "served in part by"
    NOT_ANSWERING = "not answering in"
    UNKNOWN = "last served by"  # the cluster did not say
    ROLLING_OUT = "rolling out to"
    STOPPED = "stopped in"
    PREVIOUS = "previous of"
    ROLLED_BACK = "rolled back in"
    FAILED = "failed in"


ANSWERING = (Standing.SERVED, Standing.SERVED_IN_PART)


class Use(NamedTuple):
    """One service's use of a version."""

    standing: Standing
    service: str


@dataclass(frozen=True)
class Service:
    """A service's record, and its status as `tfsub jobs` shows it. That is None if the cluster did not say."""

    record: ServiceRecord
    status: dict[str, Any] | None


@dataclass(frozen=True)
class CatalogueEntry:
    """A version of a model, or a rejected candidate."""

    name: str
    version: int | None
    uri: str
    manifest: ModelManifest | None  # None if it was put there by hand, or is damaged
    uses: list[Use]
    damage: str | None = None

    @property
    def is_served(self) -> bool:
        return any(use.standing in ANSWERING for use in self.uses)

    @property
    def dag_id(self) -> str:
        return str(self.manifest.run.get("dag_id") or "") if self.manifest else ""

    def to_json(self) -> dict[str, Any]:
        """Return it as `tfsub models --json` prints it."""
        roles = {"served_by": ANSWERING, "rolling_out_to": [Standing.ROLLING_OUT], "previous_of": [Standing.PREVIOUS]}
        facts, require = (self.manifest.model_dump(), self.manifest.gate.require) if self.manifest else ({}, {})
        return {
            "name": self.name,
            "version": self.version,
            "uri": self.uri,
            "require": {metric: list(map(str, each)) for metric, each in require.items()},
            **{role: [use.service for use in self.uses if use.standing in kinds] for role, kinds in roles.items()},
            "services": {use.service: use.standing.name.lower() for use in self.uses},
            **{key: facts.get(key) for key in ("exported_at", "run_at", "metrics", "run", "job", "source", "reasons")},
            "damage": self.damage,
        }


class Catalogue:
    """The models and the services of one connection. What cannot be read hides nothing else."""

    def __init__(self, cluster: ClusterContext) -> None:
        self._workspace, self.repository = cluster.workspace, Repository(cluster.workspace)
        self.problems: list[str] = []
        self.services: dict[str, Service] = {}
        is_answering = True
        for name in self._workspace.folders(self._workspace.services):
            service, record, status = ServiceController(cluster, name), None, None
            try:
                record = service.revisions.load()
                # A cluster that does not answer is not asked again for each service.
                can_ask = record and is_answering and cluster.is_same(record.conn_type, record.conn_id)
                if record and _model_of(record) and (can_ask or not (record.live or record.rollout)):
                    status = service.status()
            except (TfsubError, OSError) as error:
                is_answering = is_answering and isinstance(error, FormatError | PermissionError)
                self.problems.append(f"Service {name}: {error}")
            if record:
                self.services[name] = Service(record, status)

    def entries(self, name: str, newest: int | None = None) -> list[CatalogueEntry]:
        """Return a model's versions and then its rejected candidates, each newest first.

        With `newest`, only that many of each are listed, and the versions that a service runs or would go back to.
        """
        uses, repository = self._uses(name), self.repository
        past = (Standing.ROLLED_BACK, Standing.FAILED)
        needed = {version for version, each in uses.items() if any(use.standing not in past for use in each)}
        versions = repository.versions(name, newest, needed)[::-1]
        found = [self._entry(name, number, repository.uri(name, number), uses[number]) for number in versions]
        rejected = (self._entry(name, None, uri, []) for uri in repository.rejected_folders(name))
        listed = (each for each in rejected if each.manifest or each.damage)
        return found + sorted(listed, key=_exported_at, reverse=True)[:newest]

    def version(self, name: str, number: int) -> CatalogueEntry | None:
        """Return one version, if it is there."""
        is_there = number in self.repository.versions(name, 0, [number])
        return (
            self._entry(name, number, self.repository.uri(name, number), self._uses(name)[number]) if is_there else None
        )

    def _entry(self, name: str, version: int | None, uri: str, uses: list[Use]) -> CatalogueEntry:
        try:
            return CatalogueEntry(name, version, uri, self.repository.manifest_in(uri), uses)
        except (FormatError, PermissionError) as error:
            return CatalogueEntry(name, version, uri, None, uses, str(error))

    def _uses(self, model: str) -> dict[int, list[Use]]:
        uses = collections.defaultdict(list)
        for name, service in self.services.items():
            # Of several standings of one version, the last counts.
            for version, standing in dict(self._standings(service, model)).items():
                uses[version].append(Use(standing, name))
        return uses

    def _standings(self, service: Service, model: str) -> Iterator[tuple[int, Standing]]:
        record, status = service.record, service.status or {}
        rollout, answering = record.rollout, status.get("version")
        # The record lags behind a rollout that nobody has waited for.
        is_taken = rollout and answering == rollout.version and status["status"] == "serving"
        record = record.succeeded() if is_taken else record
        if record.model == model:
            yield from ((version, Standing.ROLLED_BACK) for version in record.withdrawn)
        yield from ((version, Standing.FAILED) for name, version in record.failed_versions if name == model)
        if record.model == model and record.earlier:
            yield record.earlier[-1].version, Standing.PREVIOUS
        if record.rollout and record.rollout.replicas.model == model:
            is_failed = service.status and has_failed(self._workspace, record)
            yield record.rollout.version, Standing.FAILED if is_failed else Standing.ROLLING_OUT
        if record.model == model and record.target and not (record.rollout and not record.live):
            down = Standing.NOT_ANSWERING if service.status else Standing.UNKNOWN
            up = Standing.SERVED_IN_PART if answering else down
            yield record.target.version, up if record.live else Standing.STOPPED
        if answering and status["model"] == model:
            yield answering, Standing.SERVED if status["status"] == "serving" else Standing.SERVED_IN_PART


def _model_of(record: ServiceRecord) -> str:
    """Return the model that a service has or is getting. A TensorBoard has none."""
    return record.rollout.replicas.model if record.rollout else record.model


def _exported_at(entry: CatalogueEntry) -> str:
    return entry.manifest.exported_at if entry.manifest else ""
