"""What a version's page shows: where it came from, how it scored, and how to call it."""

import json
import shlex
from typing import Any, NamedTuple

from fastapi import HTTPException

from airflow_tfsub.backends.cluster import DEFAULT_CONN_ID, ClusterContext
from airflow_tfsub.errors import FormatError, SpecError
from airflow_tfsub.jobs.identity import TaskKey
from airflow_tfsub.jobs.record import record_of
from airflow_tfsub.models.repository import ModelManifest
from airflow_tfsub.release.catalogue import ANSWERING, Catalogue, CatalogueEntry, Service, Use
from airflow_tfsub.remote.protocol.plan import BUILTIN, TENSORFLOW_SERVING
from airflow_tfsub.serving.controller import start_hint
from airflow_tfsub.serving.targets import request_for
from airflow_tfsub.spec import values
from airflow_tfsub.spec.service import TOKEN_AUTH
from airflow_tfsub.ui.models_page import REFRESH_SECONDS, visible_entries
from airflow_tfsub.ui.viewer import Viewer

# A longer request is of no use on a command line.
MAX_REQUEST_CHARACTERS = 20_000


class ServiceRow(NamedTuple):
    """One service's use of the version."""

    use: Use
    now: str  # what the service does instead, if it does not serve this version
    answering: int | None
    command: str | None  # a request to copy


def version_page(viewer: Viewer, conn_id: str, name: str, version: str) -> dict[str, Any]:
    """Return the page of a version, which is given by its number, or for a rejected candidate by its export's id."""
    used = viewer.connections()
    if conn_id not in (DEFAULT_CONN_ID, *used):
        raise HTTPException(403, "No DAG that you may read has used this connection.")
    cluster = viewer.cluster(conn_id)
    catalogue = Catalogue(cluster)
    entry = _find(viewer, catalogue, name, version, conn_id in used)
    manifest, request = entry.manifest, _sample_request(entry.manifest)
    services = [_service_row(conn_id, use, catalogue.services[use.service], request) for use in entry.uses]
    records = {name: each.record for name, each in catalogue.services.items()}
    canaries = {service: each.canaries.get(version) for service, each in records.items() if each.model == name}
    return {
        "conn_id": conn_id,
        "entry": entry,
        "manifest": manifest,
        "trained_by": manifest and _training_task(viewer, cluster, manifest),
        "services": services,
        "canaries": {service: figures for service, figures in canaries.items() if figures},
        "request": request,
        "refresh": REFRESH_SECONDS,
    }


def _find(viewer: Viewer, catalogue: Catalogue, name: str, version: str, uses_connection: bool) -> CatalogueEntry:
    """Return an entry that the viewer may see. Whether another exists is not given away."""
    visible = visible_entries(viewer, catalogue, name) if name in catalogue.repository.names() else None
    entry = next((each for each in visible or () if each.uri.rpartition("/")[2] == version), None)
    if not entry and visible is not None and version.isascii() and version.isdecimal() and len(version) < 19:
        entry = catalogue.version(name, int(version))
    # A version that was put there by hand belongs to no DAG, and has no manifest that could give anything away.
    is_by_hand = entry and not (entry.manifest or entry.damage) and entry.uses and uses_connection
    if not entry or not (viewer.may_read(entry.dag_id) if entry.dag_id else visible or is_by_hand):
        raise HTTPException(404, f"{name} has no version {version} that you may see. `keep` may have removed it.")
    return entry


def _training_task(viewer: Viewer, cluster: ClusterContext, manifest: ModelManifest) -> TaskKey | None:
    """Return the task whose job has trained the model, if its record is in this workspace and the viewer may see it."""
    try:
        record = (
            record_of(cluster.workspace, manifest.job).load() if manifest.job and values.is_name(manifest.job) else None
        )
    except FormatError:
        return None
    return record.origin if record and viewer.may_read_tasks(record.origin.dag_id or "") else None


def _sample_request(manifest: ModelManifest | None) -> str | None:
    """Return a request that is made up from the signature. The task's own `sample` may hold real data."""
    try:
        text = json.dumps(request_for(manifest.signatures)) if manifest and manifest.signatures else ""
    except SpecError:
        return None
    return text if 0 < len(text) <= MAX_REQUEST_CHARACTERS else None


def _service_row(conn_id: str, use: Use, service: Service, request: str | None) -> ServiceRow:
    status = service.status or {}
    if use.standing not in ANSWERING or not status.get("endpoints"):
        now = f"It is {status['status']}. {start_hint(use.service, status['status'])}" if status else ""
        return ServiceRow(
            use, now, status.get("version") if status.get("model") == service.record.model else None, None
        )
    words, url = ["curl"], status["endpoints"][-1]
    if status["auth"] == TOKEN_AUTH:
        token = shlex.join(["tfsub", "endpoints", use.service, "--token", f"--conn={conn_id}"])
        words.append(f'-H "Authorization: Bearer $({token})"')
    if status["server"] in (BUILTIN, TENSORFLOW_SERVING):
        words += [
            shlex.quote(f"{url}/v1/models/{status['model']}:predict"),
            "-d",
            shlex.quote(request or "@request.json"),
        ]
    else:
        target = service.record.rollout.target if service.record.rollout else service.record.target
        path = target.sample_path if target and target.sample else ""
        words += [shlex.quote(url + (path or "/")), *(["-d", "@request.json"] if path else [])]
    return ServiceRow(use, "", None, " ".join(words))
