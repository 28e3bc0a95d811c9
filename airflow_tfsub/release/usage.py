"""Find which versions of a model the workspace's services use, and list or remove versions accordingly."""

import time
from dataclasses import dataclass, field
from typing import Any, Self

from airflow_tfsub.models.repository import ModelManifest, Repository
from airflow_tfsub.serving.planning import launch_folder
from airflow_tfsub.serving.record import ServiceRecord, all_records
from airflow_tfsub.storage.records import read_report
from airflow_tfsub.storage.workspace import Workspace


@dataclass
class Usage:
    """The versions of one model that services use. Each field maps a service's name to a version."""

    served: dict[str, int] = field(default_factory=dict)
    coming: dict[str, int] = field(default_factory=dict)  # being rolled out; after wait=False it may be served already
    previous: dict[str, int] = field(default_factory=dict)
    stopped: dict[str, int] = field(default_factory=dict)  # what each served last

    @classmethod
    def of(cls, workspace: Workspace, model: str) -> Self:
        usage = cls()
        for record in all_records(workspace):
            if record.model == model and record.target:
                (usage.served if record.live else usage.stopped)[record.name] = record.target.version
            if record.model == model and record.earlier:
                usage.previous[record.name] = record.earlier[-1].version
            if record.rollout and record.rollout.replicas.model == model and not _has_failed(workspace, record):
                usage.coming[record.name] = record.rollout.version
        return usage

    def only(self, service: str) -> Self:
        """Return one service's part."""
        uses = (self.served, self.coming, self.previous, self.stopped)
        return type(self)(*({service: each[service]} if service in each else {} for each in uses))

    def __contains__(self, version: object) -> bool:
        return any(version in each.values() for each in (self.served, self.coming, self.previous, self.stopped))


def _has_failed(workspace: Workspace, record: ServiceRecord) -> bool:
    """Tell whether the rollout has failed. The record does not show that if nobody has waited for it."""
    rollout = record.rollout
    assert rollout is not None
    folder = launch_folder(workspace, record.name, rollout.replicas.launch)
    reports = [read_report(folder, name) for name in rollout.replicas.names]
    passed = all(each and each.answered == rollout.request for each in reports)
    refused = any(each and each.refused == rollout.request for each in reports)
    return refused or (time.time() > record.deadline and not passed)


def retain(workspace: Workspace, manifest: ModelManifest, keep: int) -> list[int]:
    """Remove all but the newest `keep` versions and rejected models, and return the removed versions."""
    repository, name, removed = Repository(workspace), manifest.name, []
    for version in repository.by_age(name)[:-keep]:
        # Read the usage again for each, since a rollout may have begun meanwhile.
        if version != manifest.version and version not in Usage.of(workspace, name):
            repository.remove(repository.uri(name, version))
            removed.append(version)
    for other in repository.rejected(name)[:-keep]:
        if other.export_id != manifest.export_id:
            repository.remove(repository.rejected_uri(other))
    return removed


def catalogue(workspace: Workspace, name: str, newest: int | None = None) -> list[dict[str, Any]]:
    """List a model's versions and then its rejected candidates, each newest first.

    With `newest`, only that many of each are listed, and the versions that a service uses.
    """
    repository, usage = Repository(workspace), Usage.of(workspace, name)

    def row(version: int | None, uri: str, manifest: ModelManifest | None) -> dict[str, Any]:
        roles = {"served_by": usage.served, "rolling_out_to": usage.coming, "previous_of": usage.previous}
        facts = manifest.model_dump() if manifest else {}
        keys = ("exported_at", "run_at", "metrics", "run", "job", "source", "reasons")
        services = {role: [s for s, number in used.items() if number == version] for role, used in roles.items()}
        require = {metric: list(map(str, each)) for metric, each in manifest.gate.require.items()} if manifest else {}
        basics = {"name": name, "version": version, "uri": uri, "require": require}
        return {**basics, **services, **{key: facts.get(key) for key in keys}}

    versions, rejected = repository.versions(name, newest, usage)[::-1], repository.rejected(name)[::-1][:newest]
    rows = [row(number, repository.uri(name, number), repository.manifest(name, number)) for number in versions]
    return rows + [row(None, repository.rejected_uri(each), each) for each in rejected]
