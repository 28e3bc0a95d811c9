"""Versions of models, in the layout that TensorFlow Serving reads: `<name>/<version>/`."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

from airflow_tfsub.agent.store import ARRIVING, MARKER, Source, join, unique
from airflow_tfsub.errors import ModelError
from airflow_tfsub.models.gate import Served, Terms
from airflow_tfsub.models.metrics import Metrics
from airflow_tfsub.models.saved_model import GRAPH, Signatures, check_model
from airflow_tfsub.spec.export import SAVED_MODEL
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import Stored
from airflow_tfsub.storage.workspace import Workspace

MANIFEST, REJECTED = "manifest.json", "rejected"
_OURS = (MANIFEST, MARKER, ARRIVING)
# What a killed export has left is cleared away once nothing has been written to it for this long.
ABANDONED_SECONDS = 86_400


class Manifest(Stored):
    name: str
    version: int = 0  # a rejected model has none
    format: str = SAVED_MODEL
    exported_at: str
    run_at: str | None = None  # when the export's DAG run was due
    export_id: str  # the same for each try of one export, so that it publishes once
    source: str
    run: dict[str, Any]
    job: str | None = None
    code_hash: str | None = None
    inputs: list[str] = []
    metrics: Metrics = {}
    signatures: Signatures = {}
    gate: Terms = Terms()
    reasons: list[str] = []  # why it was rejected

    @property
    def candidate(self) -> Served:
        return Served(self.version, self.metrics, self.signatures)


class Repository:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._store = workspace.store

    def names(self) -> list[str]:
        return self._workspace.folders(self._workspace.models)

    def uri(self, name: str, version: int) -> str:
        return join(self._workspace.models, name, str(version))

    def rejected_uri(self, manifest: Manifest) -> str:
        return join(self._workspace.models, manifest.name, REJECTED, manifest.export_id)

    def versions(self, name: str) -> list[int]:
        folders = self._workspace.folders(join(self._workspace.models, name))
        numbers = sorted(int(folder) for folder in folders if folder.isascii() and folder.isdecimal())
        return [number for number in numbers if self._is_whole(self.uri(name, number))]

    def by_age(self, name: str) -> list[int]:
        """The oldest first. A run that finishes late gets a high number, and is old all the same."""
        return sorted(self.versions(name), key=lambda version: self.age(name, version))

    def age(self, name: str, version: int) -> float:
        """The moment from which a version dates."""
        if manifest := self.manifest(name, version):
            return datetime.fromisoformat(manifest.run_at or manifest.exported_at).timestamp()
        return max((file.modified for file in self._store.walk(self.uri(name, version))), default=0)

    def resolve(self, name: str, version: int | None, withdrawn: Collection[int] = ()) -> int:
        """The version asked for, or the newest that is not `withdrawn`."""
        versions = self.versions(name) if version else self.by_age(name)
        if not versions:
            others = [each for each in self.names() if each != name]
            cure = suggestion(name, others) if others else "Export it first, with the same conn_id."
            raise ModelError(f'model: there is no "{name}" in {self._workspace.models}. {cure}')
        if version is not None and version not in versions:
            raise ModelError(f'model: "{name}" has no version {version}. Its newest is {versions[-1]}.')
        return version or ([each for each in versions if each not in withdrawn] or versions)[-1]

    def manifest(self, name: str, version: int) -> Manifest | None:
        """None for a version that somebody put there by hand."""
        return self._manifest_in(self.uri(name, version))

    def rejected(self, name: str) -> list[Manifest]:
        """The oldest first."""
        root = join(self._workspace.models, name, REJECTED)
        found = (self._manifest_in(join(root, folder)) for folder in self._workspace.folders(root))
        return sorted(filter(None, found), key=lambda manifest: manifest.exported_at)

    def published(self, name: str, export_id: str, besides: Collection[int] = ()) -> Manifest | None:
        found = (self.manifest(name, version) for version in reversed(self.versions(name)) if version not in besides)
        return next((each for each in found if each and each.export_id == export_id), None)

    def publish(self, manifest: Manifest, source: Source, after_copy: Callable[[], None]) -> Manifest:
        """Copy `manifest.source` in as the next version. It appears whole, or not at all if `after_copy` raises."""
        # TensorFlow Serving passes over folders that are not numbers.
        draft, before = join(self._workspace.models, manifest.name, f".draft-{unique()}"), self.versions(manifest.name)
        try:
            self._store.copy_tree(source, manifest.source, draft, _OURS)
            after_copy()
            if manifest.format != SAVED_MODEL:
                self._store.write(join(draft, MARKER), b"")
            # The copy is what will be served, and the source may have changed since it passed the gate.
            elif check_model(self._store, draft) != manifest.signatures:
                raise ModelError(f"model: {manifest.source} was replaced while it was copied. Export it again.")
            # An earlier try that was taken for dead may have finished meanwhile.
            while not (earlier := self.published(manifest.name, manifest.export_id, before)):
                manifest = manifest.but(version=self._issue_version(manifest.name))
                self._store.write(join(draft, MANIFEST), manifest.to_bytes())
                if self._store.rename(draft, self.uri(manifest.name, manifest.version)):
                    return manifest
            return earlier
        finally:
            self._store.delete(draft)

    def reject(self, manifest: Manifest, source: Source) -> str:
        """Keep it where no server looks. It is listed once its manifest is there."""
        uri = self.rejected_uri(manifest)
        if not self._manifest_in(uri):
            self._store.copy_tree(source, manifest.source, uri, _OURS)
        self._store.write(join(uri, MANIFEST), manifest.to_bytes())
        return uri

    def remove(self, uri: str) -> None:
        """A version is never seen in part. Where there is no rename, the file that makes it whole goes first."""
        if not self._store.stat(uri):
            return
        doomed = join(uri.rpartition("/")[0], f".removed-{unique()}")
        try:
            moved = self._store.renames_at_once and self._store.rename(uri, doomed)
        except FileNotFoundError:
            return
        self._store.delete(doomed if moved else uri)

    def clear_abandoned(self, name: str) -> None:
        root = join(self._workspace.models, name)
        for parent in (root, join(root, REJECTED)):
            for entry in self._store.entries(parent):
                uri = join(parent, entry.name)
                if entry.name.startswith(".removed-"):
                    self._store.delete(uri)
                elif entry.is_folder and self._is_unfinished(uri, entry.name, parent != root):
                    touched = max([entry.modified, *(file.modified for file in self._store.walk(uri))])
                    if touched and time.time() - touched > ABANDONED_SECONDS:
                        self._store.delete(uri)

    def _is_unfinished(self, uri: str, folder: str, rejected: bool) -> bool:
        if rejected:
            return not self._store.stat(join(uri, MANIFEST))
        issued = join(uri.rpartition("/")[0], ".issued", folder)
        return folder.startswith(".draft-") or bool(
            folder.isdecimal() and not self._is_whole(uri) and self._store.stat(issued)
        )

    def _is_whole(self, uri: str) -> bool:
        """Where a version is copied into place, one of these comes last."""
        return self._store.renames_at_once or any(self._store.stat(join(uri, sign)) for sign in (GRAPH, MARKER))

    def _manifest_in(self, folder: str) -> Manifest | None:
        uri = join(folder, MANIFEST)
        try:
            return Manifest.from_bytes(self._store.read(uri), uri)
        except FileNotFoundError:
            return None

    def _issue_version(self, name: str) -> int:
        """Never the number of a deleted version, under which a server may still hold the old weights."""
        issued = join(self._workspace.models, name, ".issued")
        numbers = [int(entry.name) for entry in self._store.entries(issued) if entry.name.isdecimal()]
        version = max([0, *numbers, *self.versions(name)]) + 1
        while not self._store.create(join(issued, str(version)), b""):
            version += 1
        return version
