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
from airflow_tfsub.errors import FormatError, ModelError, ModelRejected, SpecError, Unavailable
from airflow_tfsub.models import gate
from airflow_tfsub.models.metrics import read_metrics
from airflow_tfsub.models.repository import MANIFEST, Manifest, Repository
from airflow_tfsub.models.saved_model import check_model, find_model
from airflow_tfsub.release.usage import Usage, retain
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.export import SAVED_MODEL, ExportSpec
from airflow_tfsub.spec.software import absolute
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
    _check_publisher(store, location, trained)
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
        metrics=trained["metrics"] if "metrics" in trained else read_metrics(store, source),
        signatures=check_model(store, source) if spec.format == SAVED_MODEL else {},
    )
    # Before the gate, which would compare a retry's model with itself.
    if earlier := repository.published(spec.name, manifest.export_id):
        manifest = earlier
    elif reasons := _judge(site, spec, manifest, emit):
        kept = repository.reject(manifest.but(reasons=reasons), store)
        _tidy(site, spec, manifest, emit)
        raise ModelRejected(f"The model was not published, and is kept in {kept}.\n" + "\n".join(reasons))
    else:
        manifest = repository.publish(manifest, store, lambda: _check_publisher(store, location, trained))
        repository.remove(repository.rejected_uri(manifest))
    _tidy(site, spec, manifest, emit)
    uri = repository.uri(manifest.name, manifest.version)
    return {"name": manifest.name, "version": manifest.version, "uri": uri, "metrics": manifest.metrics}


def _check_publisher(store: Store, location: str, trained: Mapping[str, Any]) -> None:
    """A job's metrics must not vouch for another's weights."""
    publisher = publisher_of(store, location) if "job" in trained else None
    if publisher and publisher[0] != trained["job"]:
        raise ModelError(
            f"model: job {publisher[0]} has replaced what {trained['job']} wrote to {location}. Give each run "
            "its own saved_model_path, or leave it out."
        )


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


def _judge(site: Site, spec: ExportSpec, manifest: Manifest, emit: Callable[[str], None]) -> list[str]:
    served = _served(site, spec)
    for line in gate.side_by_side(spec.require, manifest.metrics, served):
        emit(line)
    if not served:
        emit(f"No version of {spec.name} is served on this connection, so there is none to compare with.")
    reasons = list(gate.unmet(spec.require, manifest.metrics, served))
    if spec.check_signature:
        reasons += [reason for each in served for reason in gate.breaks(manifest.signatures, each)]
    return reasons


def _served(site: Site, spec: ExportSpec) -> list[gate.Served]:
    workspace, repository = site.workspace, Repository(site.workspace)
    for name in Usage.of(workspace, spec.name).coming:
        # A rollout that nobody waited for may have ended long ago.
        with contextlib.suppress(Unavailable):
            Service(site, name).advance()
    versions = Usage.of(workspace, spec.name).served
    if spec.service and versions and spec.service not in workspace.folders(workspace.services):
        raise SpecError(f'service: there is no "{spec.service}". {spec.name} is served by: {", ".join(versions)}.')
    found = []
    for version in sorted({number for name, number in versions.items() if spec.service in (None, name)}):
        uri, manifest = repository.uri(spec.name, version), repository.manifest(spec.name, version)
        if manifest:
            found.append(gate.Served(version, manifest.metrics, manifest.signatures))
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
