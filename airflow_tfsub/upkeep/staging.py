"""Which of the workspace's own copies nothing has used for a long time. Results, logs, records and models stay."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from airflow_tfsub.agent.store import join
from airflow_tfsub.bundle.shelf import hash_of, reuse_mark
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.serving.record import all_records
from airflow_tfsub.storage.workspace import Workspace
from airflow_tfsub.training.record import JobRecord, Phase

_HASH = re.compile(r"[0-9a-f]{64}")


def expired(workspace: Workspace, jobs: Iterable[JobRecord], before: float) -> Iterator[str]:
    """`jobs` are every deployment's, since they share the bundles."""
    store, used = workspace.store, _used_by_releases(workspace)
    for record in jobs:
        snapshots = join(workspace.jobs, record.name, "snapshots")
        if record.phase != Phase.ENDED or record.since >= before:
            used.update(_HASH.findall(record.model_dump_json()))
        elif record.failure and store.stat(snapshots):
            yield snapshots
    for entry in store.entries(workspace.bundles):
        name, uri = hash_of(entry.name), join(workspace.bundles, entry.name)
        is_old = not entry.is_folder and _HASH.fullmatch(name) and 0 < entry.modified < before
        if is_old and name not in used and not _is_reused(workspace, uri, before):
            yield uri
    for task in workspace.folders(workspace.conversions):
        if 0 < max((file.modified for file in store.walk(join(workspace.conversions, task))), default=0) < before:
            yield join(workspace.conversions, task)


def discard(workspace: Workspace, uri: str, before: float) -> None:
    """Unless a job has taken it up since it was listed."""
    if not _is_reused(workspace, uri, before):
        workspace.store.delete(uri)
        workspace.store.delete(reuse_mark(uri))


def _is_reused(workspace: Workspace, uri: str, before: float) -> bool:
    mark = workspace.store.stat(reuse_mark(uri))
    return mark is not None and mark.modified >= before


def _used_by_releases(workspace: Workspace) -> set[str]:
    """A service's replicas fetch their bundles again at each restart, and a model's code is its origin."""
    repository = Repository(workspace)
    manifests = (repository.manifest(name, n) for name in repository.names() for n in repository.versions(name))
    used = {each.code_hash for each in manifests if each and each.code_hash}
    return used.union(*(_HASH.findall(record.model_dump_json()) for record in all_records(workspace)))
