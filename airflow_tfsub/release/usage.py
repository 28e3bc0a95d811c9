"""Find which versions of a model the workspace's services use, and remove the versions that none needs."""

import time
from dataclasses import dataclass, field
from typing import Self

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
            if record.rollout and record.rollout.replicas.model == model and not has_failed(workspace, record):
                usage.coming[record.name] = record.rollout.version
        return usage

    def only(self, service: str) -> Self:
        """Return one service's part."""
        uses = (self.served, self.coming, self.previous, self.stopped)
        return type(self)(*({service: each[service]} if service in each else {} for each in uses))

    def __contains__(self, version: object) -> bool:
        return any(version in each.values() for each in (self.served, self.coming, self.previous, self.stopped))


def has_failed(workspace: Workspace, record: ServiceRecord) -> bool:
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
