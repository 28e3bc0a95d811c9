"""Versions of models, in the layout that TensorFlow Serving reads: `<name>/<version>/`."""

import time
from collections.abc import Callable, Collection, Container
from datetime import datetime
from typing import Any

from airflow_tfsub.errors import ModelError, Unavailable
from airflow_tfsub.models.evaluation import Evaluation
from airflow_tfsub.models.gate import GatePolicy
from airflow_tfsub.models.metrics import Metrics
from airflow_tfsub.models.saved_model import GRAPH, Signatures, check_model
from airflow_tfsub.models.summary import ModelSummary
from airflow_tfsub.remote.fs.store import ARRIVING, SUCCESS_MARKER, ReadableStore, join, local_file, random_id
from airflow_tfsub.remote.fs.trees import copy_tree
from airflow_tfsub.spec.export import SAVED_MODEL
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import VersionedDocument
from airflow_tfsub.storage.workspace import Workspace

MANIFEST, REJECTED = "manifest.json", "rejected"
_NOT_COPIED = (MANIFEST, SUCCESS_MARKER, ARRIVING)
# What a killed export has left is cleared away once nothing has been written to it for this long.
ABANDONED_SECONDS = 86_400


class ModelManifest(VersionedDocument):
    """The manifest.json of an exported or rejected model: its origin, metrics and signatures."""

    name: str
    version: int = 0  # a rejected model has none
    format: str = SAVED_MODEL
    exported_at: str
    run_at: str | None = None  # the time up to which the data of the export's DAG run reaches
    export_id: str  # the same for each try of one export, so that it publishes once
    source: str
    run: dict[str, Any]
    job: str | None = None
    code_hash: str | None = None
    inputs: list[str] = []
    named_inputs: dict[str, str] = {}
    command: str | list[str] | None = None
    hyperparameters: dict[str, Any] = {}
    warm_start: dict[str, Any] | None = None  # the name and the version of the model that it started from
    versions: dict[str, str] = {}  # of Python, TensorFlow and Keras
    metrics: Metrics = {}
    absent_metrics: dict[str, str] = {}  # why each is absent
    evaluation: Evaluation | None = None  # the metrics that it does not list are what the script reported
    mlflow: dict[str, str | None] = {}  # the `conn_id` of the server that it is registered in, and its job's `run_id`
    signatures: Signatures = {}
    gate: GatePolicy = GatePolicy()
    reasons: list[str] = []  # why it was rejected

    @property
    def candidate(self) -> ModelSummary:
        return ModelSummary(
            self.version, self.metrics, self.signatures, self.absent_metrics, self.export_id, self.evaluation
        )


class Repository:
    """The models in a workspace, by name and version."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._store = workspace, workspace.store

    def names(self) -> list[str]:
        return self._workspace.folders(self._workspace.models)

    def uri(self, name: str, version: int) -> str:
        return join(self._workspace.models, name, str(version))

    def rejected_uri(self, manifest: ModelManifest) -> str:
        return join(self._workspace.models, manifest.name, REJECTED, manifest.export_id)

    def versions(self, name: str, highest: int | None = None, including: Container[int] = ()) -> list[int]:
        """Return a model's versions in order: all, or that many of the `highest` together with those in `including`."""
        folders = self._workspace.folders(join(self._workspace.models, name))
        found: list[int] = []
        for number in sorted((int(each) for each in folders if each.isascii() and each.isdecimal()), reverse=True):
            is_wanted = highest is None or len(found) < highest or number in including
            if is_wanted and self._is_whole(self.uri(name, number)):
                found.append(number)
        return found[::-1]

    def by_age(self, name: str) -> list[int]:
        """Return the versions, oldest first. A run that finishes late gets a high number, and is old all the same."""
        return sorted(self.versions(name), key=lambda version: self.age(name, version))

    def age(self, name: str, version: int) -> float:
        """Return the time from which a version dates."""
        if manifest := self.manifest(name, version):
            return datetime.fromisoformat(manifest.run_at or manifest.exported_at).timestamp()
        return max((file.modified for file in self._store.walk(self.uri(name, version))), default=0)

    def resolve(self, name: str, version: int | None, withdrawn: Collection[int] = (), uri: str | None = None) -> int:
        """Return the version asked for, or the newest that is not `withdrawn`. If `uri` is given, it must be there."""
        versions = self.versions(name) if version else self.by_age(name)
        if not versions:
            others = [each for each in self.names() if each != name]
            hint = suggestion(name, others) if others else "Export it first, with the same conn_id."
            raise ModelError(f'model: there is no "{name}" in {self._workspace.models}. {hint}')
        if version is not None and version not in versions:
            raise ModelError(f'model: "{name}" has no version {version}. Its newest is {versions[-1]}.')
        version = version or ([each for each in versions if each not in withdrawn] or versions)[-1]
        if uri not in (None, self.uri(name, version)):
            raise ModelError(f"model: {uri} is in another workspace. Export it with this task's conn_id, and use that.")
        return version

    def manifest(self, name: str, version: int) -> ModelManifest | None:
        """Return a version's manifest, or None for a version that somebody put there by hand."""
        return self.manifest_in(self.uri(name, version))

    def rejected(self, name: str) -> list[ModelManifest]:
        """Return the manifests of the rejected exports, oldest first."""
        manifests = map(self.manifest_in, self.rejected_folders(name))
        return sorted(filter(None, manifests), key=lambda manifest: manifest.exported_at)

    def rejected_folders(self, name: str) -> list[str]:
        root = join(self._workspace.models, name, REJECTED)
        return [join(root, folder) for folder in self._workspace.folders(root)]

    def published(self, name: str, export_id: str, besides: Collection[int] = ()) -> ModelManifest | None:
        found = (self.manifest(name, version) for version in reversed(self.versions(name)) if version not in besides)
        return next((each for each in found if each and each.export_id == export_id), None)

    def publish(
        self,
        manifest: ModelManifest,
        source: ReadableStore,
        after_copy: Callable[[], None],
        beside: Collection[str] = (),
    ) -> ModelManifest:
        """Copy `manifest.source` in as the next version. It appears whole, or not at all if `after_copy` raises.

        `beside` has the URIs of further files to put into it.
        """
        # TensorFlow Serving passes over folders that are not numbers.
        draft = join(self._workspace.models, manifest.name, f".draft-{random_id()}")
        before = self.versions(manifest.name)
        try:
            copy_tree(source, manifest.source, self._store, draft, _NOT_COPIED)
            for uri in beside:
                if (name := uri.rpartition("/")[2]) not in _NOT_COPIED:
                    with local_file(source, uri) as path:
                        self._store.upload(path, join(draft, name), replace=False)
            after_copy()
            if manifest.format != SAVED_MODEL:
                self._store.write(join(draft, SUCCESS_MARKER), b"")
            # The copy is what will be served, and the source may have changed since it passed the gate.
            elif self._verify_copy(draft, source, manifest.source) != manifest.signatures:
                raise ModelError(f"model: {manifest.source} was replaced while it was copied. Export it again.")
            # An earlier try that was taken for dead may have finished meanwhile.
            while not (earlier := self.published(manifest.name, manifest.export_id, before)):
                manifest = manifest.replace(version=self._issue_version(manifest.name))
                self._store.write(join(draft, MANIFEST), manifest.to_bytes())
                if self._store.rename(draft, self.uri(manifest.name, manifest.version)):
                    return manifest
            return earlier
        finally:
            self._store.delete(draft)

    def reject(self, manifest: ModelManifest, source: ReadableStore) -> str:
        """Store a rejected model where no server looks, and return its URI. It is listed once it has its manifest."""
        uri = self.rejected_uri(manifest)
        if not self.manifest_in(uri):
            copy_tree(source, manifest.source, self._store, uri, _NOT_COPIED)
        self._store.write(join(uri, MANIFEST), manifest.to_bytes())
        return uri

    def remove(self, uri: str) -> None:
        """Delete a version so that it is never seen in part. Without a rename, its completion marker goes first."""
        if not self._store.stat(uri):
            return
        trash = join(uri.rpartition("/")[0], f".removed-{random_id()}")
        try:
            moved = self._store.has_atomic_rename and self._store.rename(uri, trash)
        except FileNotFoundError:
            return
        self._store.delete(trash if moved else uri)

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

    def _verify_copy(self, copy: str, source: ReadableStore, uri: str) -> Signatures:
        """Verify a model's copy. The original is read again only to tell which of the two is damaged."""
        try:
            return check_model(self._store, copy, checksums=True)
        except ModelError as error:
            check_model(source, uri, checksums=True)
            raise Unavailable(f"model: {uri} is whole, but its copy is not. Export it again.\n{error}") from None

    def _is_unfinished(self, uri: str, folder: str, rejected: bool) -> bool:
        if rejected:
            return not self._store.stat(join(uri, MANIFEST))
        issued = join(uri.rpartition("/")[0], ".issued", folder)
        is_partial = folder.isdecimal() and not self._is_whole(uri) and self._store.stat(issued)
        return folder.startswith(".draft-") or bool(is_partial)

    def _is_whole(self, uri: str) -> bool:
        """Tell whether a version is complete. Where it is copied into place, the graph or the marker comes last."""
        return self._store.has_atomic_rename or any(
            self._store.stat(join(uri, name)) for name in (GRAPH, SUCCESS_MARKER)
        )

    def manifest_in(self, folder: str) -> ModelManifest | None:
        uri = join(folder, MANIFEST)
        try:
            return ModelManifest.from_bytes(self._store.read(uri), uri)
        except FileNotFoundError:
            return None

    def _issue_version(self, name: str) -> int:
        """Reserve a version number. A deleted one is never reused, since a server may still hold its old weights."""
        issued = join(self._workspace.models, name, ".issued")
        numbers = [int(entry.name) for entry in self._store.entries(issued) if entry.name.isdecimal()]
        version = max([0, *numbers, *self.versions(name)]) + 1
        while not self._store.create(join(issued, str(version)), b""):
            version += 1
        return version
