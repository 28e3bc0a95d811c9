"""Find the workspace's staging files that have long been unused. Results, logs, records and models stay."""

import re
from collections.abc import Iterable, Iterator

from airflow_tfsub.bundle.bundle_store import hash_of, parts_of, reuse_mark
from airflow_tfsub.jobs.record import JobRecord, Phase
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol import code_parts
from airflow_tfsub.serving.record import all_records
from airflow_tfsub.storage.workspace import Workspace

_HASH = re.compile(r"[0-9a-f]{64}")


def expired(workspace: Workspace, jobs: Iterable[JobRecord], before: float) -> Iterator[str]:
    """Yield the files last used before `before`. `jobs` must include all deployments', since they share bundles."""
    store, used = workspace.store, _used_by_releases(workspace)
    for record in jobs:
        snapshots = join(workspace.jobs, record.name, "snapshots")
        if record.phase != Phase.ENDED or record.since >= before:
            used.update(_HASH.findall(record.model_dump_json()))
        elif record.failure and store.stat(snapshots):
            yield snapshots
    old_bundles = _unused(workspace, workspace.bundles, used, before)
    kept = {join(workspace.bundles, entry.name) for entry in store.entries(workspace.bundles)}.difference(old_bundles)
    used.update(hash_of(part) for uri in kept for part in parts_of(store, uri))
    # A list goes before its parts, so that none that is there lacks one.
    yield from old_bundles
    yield from _unused(workspace, join(workspace.bundles, code_parts.FOLDER), used, before)
    for task in workspace.folders(workspace.conversions):
        if 0 < max((file.modified for file in store.walk(join(workspace.conversions, task))), default=0) < before:
            yield join(workspace.conversions, task)


def discard(workspace: Workspace, uri: str, before: float) -> None:
    """Delete an expired file, unless a job has reused it since it was listed."""
    if not _is_reused(workspace, uri, before):
        workspace.store.delete(uri)
        workspace.store.delete(reuse_mark(uri))


def _unused(workspace: Workspace, folder: str, used: set[str], before: float) -> list[str]:
    """Return a folder's bundles that were last stored or reused before that time, and whose hash is not in `used`."""
    old = (entry for entry in workspace.store.entries(folder) if not entry.is_folder and 0 < entry.modified < before)
    names = (entry.name for entry in old if _HASH.fullmatch(hash_of(entry.name)) and hash_of(entry.name) not in used)
    return [uri for name in names if not _is_reused(workspace, uri := join(folder, name), before)]


def _is_reused(workspace: Workspace, uri: str, before: float) -> bool:
    mark = workspace.store.stat(reuse_mark(uri))
    return mark is not None and mark.modified >= before


def _used_by_releases(workspace: Workspace) -> set[str]:
    """Return the hashes of services' bundles, which each restart fetches again, and of published models' code."""
    repository = Repository(workspace)
    manifests = (repository.manifest(name, n) for name in repository.names() for n in repository.versions(name))
    used = {each.code_hash for each in manifests if each and each.code_hash}
    return used.union(*(_HASH.findall(record.model_dump_json()) for record in all_records(workspace)))
