"""Choose what a service is to serve, and the request that will show whether that works."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from typing import Any

from airflow_tfsub.agent.plan import Target
from airflow_tfsub.agent.store import scheme_of
from airflow_tfsub.backends.site import Site
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.errors import ModelError, SpecError
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.models.saved_model import Signatures, check_model
from airflow_tfsub.serving.record import ServiceRecord
from airflow_tfsub.spec.export import FILES
from airflow_tfsub.spec.service import JOB_LABEL, BoardSpec, ServiceSpec
from airflow_tfsub.spec.software import absolute

MAX_SAMPLE_BYTES = 64 << 20
# For a side that the signature leaves open. An image of one pixel would not pass a convolution.
OPEN_SIDE, MAX_VALUES = 64, 5_000_000
RUNS_SHOWN = 50


def model_target(site: Site, spec: ServiceSpec, record: ServiceRecord | None, folder: str) -> Target:
    repository, model = Repository(site.workspace), spec.model
    withdrawn = record.withdrawn if record and record.model == model.name else []
    version = repository.resolve(model.name, model.version, withdrawn)
    if model.uri not in (None, repository.uri(model.name, version)):
        raise ModelError(
            f"model: {model.uri} is in another workspace. Export it with this task's conn_id, and serve that version."
        )
    sample = spec.sample
    if isinstance(sample, str):
        sample = _read(site, absolute(sample, folder))
    given = Target(sample=(sample and _keep(site, sample)) or None, sample_path=spec.sample_path or "")
    return with_version(site, model.name, version, given, own_server=bool(spec.health_path))


def with_version(site: Site, name: str, version: int, like: Target, own_server: bool) -> Target:
    """It takes the user's sample from `like`."""
    repository = Repository(site.workspace)
    uri, manifest = repository.uri(name, version), repository.manifest(name, version)
    target = dataclasses.replace(like, version=version, uri=uri, trained_at=repository.age(name, version))
    if own_server:
        return target
    if manifest and manifest.format == FILES:
        raise ModelError(f"model: {uri} is not a SavedModel. Pass its server's `command` and `health_path`.")
    target = dataclasses.replace(target, sample_path=f"/v1/models/{name}:predict")
    if like.sample and not like.guessed:
        return target
    signatures = manifest.signatures if manifest else check_model(site.workspace.store, uri)
    return dataclasses.replace(target, sample=_keep(site, json.dumps(request_for(signatures)).encode()), guessed=True)


def request_for(signatures: Signatures) -> dict[str, Any]:
    """One row. Floats are ones, since many a model divides by its input's size; whole numbers may be indexes."""
    name = "serving_default" if "serving_default" in signatures else min(signatures)
    inputs = {}
    for key, tensor in signatures[name]["inputs"].items():
        dtype, shape = tensor["dtype"], [-1] if tensor["shape"] is None else tensor["shape"]
        sides = [size if size >= 0 else OPEN_SIDE if axis else 1 for axis, size in enumerate(shape)]
        if math.prod(sides) > MAX_VALUES:
            raise SpecError(f"sample: no request can be made up for {key}, whose shape is {shape}. Pass one.")
        value: Any = {"DT_STRING": "", "DT_BOOL": False}.get(dtype, 0 if "INT" in dtype else 1.0)
        for size in reversed(sides):
            value = [value] * size
        inputs[key] = value
    return {"signature_name": name, "inputs": inputs}


def board_runs(site: Site, spec: BoardSpec, folder: str) -> dict[str, str]:
    runs = {label: absolute(uri, folder) for label, uri in spec.log_dir.items()}
    for uri in runs.values():
        if not site.backend.stages(uri) and not (scheme_of(uri) == "file" and spec.kubernetes.mount_paths):
            raise SpecError(
                f"log_dir: this connection's replicas cannot read {uri}. Use a folder that jobs can write to."
            )
        # It refuses another cluster's HDFS.
        site.workspace.stores.store(uri, "log_dir")
    return runs


def merged_runs(shown: dict[str, str], runs: dict[str, str]) -> dict[str, str]:
    """A job's run joins those that are shown. Folders that are given by name replace the earlier ones."""
    jobs = {label: uri for label, uri in {**shown, **runs}.items() if label.startswith(JOB_LABEL)}
    named = {label: uri for label, uri in runs.items() if label not in jobs}
    named = named or {label: uri for label, uri in shown.items() if label not in jobs}
    return {**named, **dict(list(jobs.items())[-RUNS_SHOWN:])}


def _read(site: Site, uri: str) -> bytes:
    store = site.workspace.stores.store(uri, "sample")
    found = store.stat(uri)
    if not found or found.is_folder or not 0 < found.size <= MAX_SAMPLE_BYTES:
        raise SpecError(f"sample: {uri} is not a file of up to {MAX_SAMPLE_BYTES >> 20} MB. Pass one, or a dict.")
    return store.read(uri)


def _keep(site: Site, body: bytes) -> str:
    shelf = Shelf(site.workspace)
    uri = shelf.uri(hashlib.sha256(body).hexdigest() + ".request")
    if shelf.lacks(uri):
        shelf.store.create(uri, body, private=True)
    return uri
