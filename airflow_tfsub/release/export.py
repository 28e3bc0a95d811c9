"""Take a trained model through the gate, and publish it or set it aside."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from airflow_tfsub.agent.store import Store, is_moving, join
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import FormatError, ModelError, ModelRejected, SpecError
from airflow_tfsub.models import gate
from airflow_tfsub.models.metrics import Metrics, given_metrics, read_metrics
from airflow_tfsub.models.repository import MANIFEST, Manifest, Repository
from airflow_tfsub.models.saved_model import check_model, find_model
from airflow_tfsub.release.usage import Usage, retain
from airflow_tfsub.spec.export import SAVED_MODEL, ExportSpec
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.published import publisher_of
from airflow_tfsub.storage.stores import Stores

log = logging.getLogger(__name__)


def export_model(
    site: Site,
    given: Mapping[str, Any],
    folder: str,
    run: Mapping[str, Any],
    run_at: datetime | None = None,
    stores: Stores | None = None,
    emit: Callable[[str], None] = log.info,
) -> dict[str, Any]:
    """`given` holds ModelExportOperator's arguments, `run` says who exports, and `stores` are the model's."""
    spec, repository = ExportSpec.parse(given), Repository(site.workspace)
    site.workspace.require("conn_id", "the model repository needs")
    store, location = (stores or site.workspace.stores).store(spec.model, "model"), absolute(spec.model, folder)
    trained = given["model"] if isinstance(given["model"], Mapping) else {}
    check_publisher(store, location, trained)
    source = find_model(store, location) if spec.format == SAVED_MODEL else _plain_files(store, location)
    identity = json.dumps([dict(run), source, list(store.walk(source))], sort_keys=True)
    manifest = Manifest(
        name=spec.name,
        format=spec.format,
        exported_at=datetime.now(UTC).isoformat(timespec="milliseconds"),
        run_at=run_at and run_at.isoformat(),
        export_id=hashlib.sha256(identity.encode()).hexdigest()[:32],
        source=source,
        run=dict(run),
        job=trained.get("trained_by") or trained.get("job"),
        code_hash=trained.get("code_hash"),
        inputs=trained.get("inputs", []),
        metrics=metrics_of(trained, store, source, location),
        signatures=check_model(store, source) if spec.format == SAVED_MODEL else {},
    )
    # Before the gate, which would compare a retry's model with itself.
    if earlier := repository.published(spec.name, manifest.export_id):
        manifest = earlier
    elif (manifest := _judged(site, spec, manifest, emit)).reasons:
        kept = repository.reject(manifest, store)
        _tidy(site, spec, manifest, emit)
        raise ModelRejected(f"The model was not published, and is kept in {kept}.\n" + "\n".join(manifest.reasons))
    else:
        manifest = repository.publish(manifest, store, lambda: check_publisher(store, location, trained))
        repository.remove(repository.rejected_uri(manifest))
    _tidy(site, spec, manifest, emit)
    uri = repository.uri(manifest.name, manifest.version)
    return {"name": manifest.name, "version": manifest.version, "uri": uri, "metrics": manifest.metrics}


def check_publisher(store: Store, location: str, trained: Mapping[str, Any]) -> None:
    """A job's metrics must not vouch for another's weights."""
    publisher = publisher_of(store, location) if "job" in trained else None
    if publisher and publisher[0] != trained["job"]:
        raise ModelError(
            f"model: job {publisher[0]} has replaced what {trained['job']} wrote to {location}. Give each run "
            "its own saved_model_path, or leave it out."
        )


def metrics_of(trained: Mapping[str, Any], store: Store, *folders: str) -> Metrics:
    """A task's, or else those in the first of the model's folders that has any. It may be a version itself."""
    if isinstance(trained.get("metrics"), Mapping):
        return given_metrics(trained["metrics"])
    for folder in (each for each in folders if (found := store.stat(each)) and found.is_folder):
        with contextlib.suppress(FileNotFoundError, FormatError):
            return Manifest.from_bytes(store.read(join(folder, MANIFEST)), folder).metrics
        if metrics := read_metrics(store, folder):
            return metrics
    return {}


def _plain_files(store: Store, uri: str) -> str:
    names = [file.name for file in store.walk(uri)]
    if not names or is_moving(names):
        raise ModelError(f"model: {uri} is not a folder with files in it. Pass the folder that holds the model.")
    if MANIFEST in names:
        try:
            Manifest.from_bytes(store.read(join(uri, MANIFEST)), uri)
        except FormatError:
            raise ModelError(f"model: the repository needs the name {MANIFEST}. Rename that file in {uri}.") from None
    return uri


def _judged(site: Site, spec: ExportSpec, manifest: Manifest, emit: Callable[[str], None]) -> Manifest:
    served = _served(site, spec)
    table = gate.side_by_side(spec.require, manifest.metrics, served)
    for line in table if len(table) > 1 else ():
        emit(line)
    if not served:
        emit(f"No version of {spec.name} is served on this connection, so there is none to compare with.")
    terms = gate.Terms(spec.require, spec.check_signature, spec.service, [each.version for each in served])
    return manifest.but(gate=terms, reasons=terms.reasons(manifest.candidate, served))


def _served(site: Site, spec: ExportSpec) -> list[gate.Served]:
    """With those on their way into service. Where all is stopped, those that were served last."""
    workspace, repository, usage = site.workspace, Repository(site.workspace), Usage.of(site.workspace, spec.name)
    services = {*usage.served, *usage.coming, *usage.stopped}
    if spec.service and services and spec.service not in services:
        raise SpecError(f'service: "{spec.service}" does not serve {spec.name}. {suggestion(spec.service, services)}')

    def chosen(*uses: dict[str, int]) -> set[int]:
        return {version for each in uses for name, version in each.items() if spec.service in (None, name)}

    found = []
    for version in sorted(chosen(usage.served, usage.coming) or chosen(usage.stopped)):
        uri, manifest = repository.uri(spec.name, version), repository.manifest(spec.name, version)
        if manifest:
            found.append(manifest.candidate)
        else:
            there = spec.format == SAVED_MODEL and workspace.store.stat(uri)
            signatures = check_model(workspace.store, uri) if there else {}
            found.append(gate.Served(version, read_metrics(workspace.store, uri), signatures))
    return found


def _tidy(site: Site, spec: ExportSpec, manifest: Manifest, emit: Callable[[str], None]) -> None:
    """The verdict stands whatever happens here."""
    try:
        Repository(site.workspace).clear_abandoned(spec.name)
        if spec.keep and (removed := retain(site.workspace, manifest, spec.keep)):
            emit(f"Removed for keep={spec.keep}: version {', '.join(map(str, removed))}.")
    except (OSError, FormatError) as error:
        emit(f"Old versions were not removed, and the next export tries again: {error}")
