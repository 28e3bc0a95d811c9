"""Where each of a job's paths leads, and which of them the agent has to stage."""

from __future__ import annotations

import os
import posixpath

from airflow_tfsub.agent.command import PATHS
from airflow_tfsub.agent.plan import PathPlan
from airflow_tfsub.agent.store import join, scheme_of
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.storage.published import check_replaceable
from airflow_tfsub.storage.stores import has_store, store_for
from airflow_tfsub.training.record import JobRecord

RESULTS = ("output_path", "saved_model_path")


def attempt_folder(site: Site, job: str, attempt: int) -> str:
    return join(site.workspace.jobs, job, "attempts", str(attempt))


def snapshots_folder(site: Site, job: str) -> str:
    return join(site.workspace.jobs, job, "snapshots")


def real(uri: str) -> str:
    return os.path.realpath(uri) if scheme_of(uri) == "file" else uri.rstrip("/")


def is_published(spec: JobSpec, field: str) -> bool:
    """Whether the script writes to a draft, which takes the place of the user's path only on success."""
    uri = getattr(spec, field)
    return field in RESULTS and bool(uri) and spec.staging != "direct" and has_store(uri)


def attempt_uri(site: Site, record: JobRecord, field: str, attempt: int) -> str | None:
    """What `field` stands for in one attempt."""
    uri: str | None = getattr(record.work.spec, field)
    if uri and is_published(record.work.spec, field):
        # Beside its target, since a rename cannot leave a file system.
        parent, name = posixpath.split(uri.rstrip("/"))
        return join(parent, f".{name}.{record.name}.{attempt}")
    if uri or field == "input_path":
        return uri
    return join(attempt_folder(site, record.name, attempt), field.removesuffix("_path"))


def plan_paths(site: Site, record: JobRecord) -> dict[str, PathPlan]:
    uris = {field: attempt_uri(site, record, field, record.attempt) for field in PATHS}
    return {field: PathPlan(uri, _is_staged(site, record.work.spec, uri)) for field, uri in uris.items() if uri}


def check_paths(site: Site, spec: JobSpec) -> None:
    """Refuse now what would otherwise fail after the cluster's time is spent."""
    for field in PATHS:
        uri = getattr(spec, field)
        if uri and _is_staged(site, spec, uri) and not has_store(uri):
            raise SpecError(
                f"{field}: {scheme_of(uri)}:// cannot be staged on this connection. Copy the data to a path, "
                'or use staging="direct" if the script opens it with something other than TensorFlow.'
            )
    if spec.input_path and has_store(spec.input_path):
        _check_input(site, spec, spec.input_path)
    for field in RESULTS:
        if is_published(spec, field):
            _check_result_path(site, spec, field)
    if spec.ps and spec.ps.replicas:
        for field in ("checkpoint_path", "saved_model_path"):
            if _is_staged(site, spec, getattr(spec, field) or site.workspace.uri):
                raise SpecError(
                    f"{field}: parameter servers write the variables themselves, so all replicas must share this "
                    'path. Use one that they can all open, and not staging="copy".'
                )


def _check_result_path(site: Site, spec: JobSpec, field: str) -> None:
    uri = getattr(spec, field)
    store = store_for(uri, field)
    others = {name: getattr(spec, name) for name in (*PATHS, "code") if name != field}
    for name, other in {**others, "the workspace": site.workspace.uri}.items():
        if other and join(real(other), "").startswith(join(uri, "")):
            raise SpecError(
                f"{field}: it is replaced as a whole, and {name} lies in it. Give each a folder of its own."
            )
    path = store.local_path(uri)
    if path and os.path.ismount(path):
        raise SpecError(f"{field}: {uri} is a mount point, which cannot be replaced by a rename. Use a folder in it.")
    check_replaceable(store, uri, field)


def _is_staged(site: Site, spec: JobSpec, uri: str) -> bool:
    # TensorFlow opens gs:// itself.
    if spec.staging == "direct" or scheme_of(uri) == "gs":
        return False
    return spec.staging == "copy" or not site.backend.sees(uri)


def _check_input(site: Site, spec: JobSpec, uri: str) -> None:
    if store_for(uri, "input_path").stat(uri):
        return
    if not any(sign in uri for sign in "*?["):
        raise SpecError(f"input_path: {uri} does not exist. A DataSensor can wait for it.")
    # Otherwise a pattern such as data/part-*.tfrecord is the script's to expand.
    if _is_staged(site, spec, uri):
        raise SpecError(f"input_path: a pattern cannot be staged. Pass the folder that {uri} lies in.")
