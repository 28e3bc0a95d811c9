"""Where each of a job's paths leads, and which of them the agent has to stage."""

from __future__ import annotations

import os
import posixpath

from airflow_tfsub.agent.command import PATHS
from airflow_tfsub.agent.plan import PathPlan
from airflow_tfsub.agent.staging import is_data
from airflow_tfsub.agent.store import join, lies_in, scheme_of, unique
from airflow_tfsub.agent.webhdfs import SCHEMES, path_of
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.storage.published import check_replaceable
from airflow_tfsub.training.record import JobRecord, Work

RESULTS = ("output_path", "saved_model_path")
# Parameter servers write their part of these themselves.
_SAVED = ("checkpoint_path", "saved_model_path")


def attempt_folder(site: Site, job: str, attempt: int) -> str:
    return join(site.workspace.jobs, job, "attempts", str(attempt))


def snapshots_folder(site: Site, job: str) -> str:
    return join(site.workspace.jobs, job, "snapshots")


def real(uri: str) -> str:
    return os.path.realpath(uri) if scheme_of(uri) == "file" else uri.rstrip("/")


def identity(uri: str) -> str:
    """The same for each way to write one place."""
    return f"hdfs://{path_of(uri)}" if scheme_of(uri) in SCHEMES else real(uri)


def shared_folder(site: Site, spec: JobSpec) -> str | None:
    """Where a job's checkpoints and model go by default, if its parameter servers cannot open the workspace."""
    needed = "ps" in spec.given_roles() and _is_staged(site, spec, site.workspace.uri)
    return site.backend.shared_folder if needed else None


def is_readable(site: Site, uri: str) -> bool:
    """A path that only the replicas can open may mean something else here."""
    return site.backend.stages(uri) and site.workspace.stores.has(uri)


def is_merged(work: Work) -> bool:
    """Whether shards write apart, so that two files of one name are noticed."""
    return not work.training and len(work.spec.replica_names()) > 1 and work.spec.staging != "direct"


def is_published(spec: JobSpec, field: str) -> bool:
    """Whether the script writes to a draft, which takes the place of the user's path only on success."""
    uri = getattr(spec, field)
    return field in RESULTS and bool(uri) and not _opens_itself(spec, uri)


def attempt_uri(site: Site, record: JobRecord, field: str, attempt: int) -> str | None:
    """What `field` stands for in one attempt."""
    uri: str | None = getattr(record.work.spec, field)
    if uri and is_published(record.work.spec, field):
        # Beside its target, since a rename cannot leave a file system.
        parent, name = posixpath.split(uri.rstrip("/"))
        return join(parent, f".{name}.{record.name}.{attempt}")
    if uri or field == "input_path":
        return uri
    name = field.removesuffix("_path")
    if not record.work.reporting:
        return join(site.backend.scratch, name)
    if field in _SAVED and record.work.shared_folder:
        return join(record.work.shared_folder, record.name, str(attempt), name)
    if field == "checkpoint_path" and record.work.spec.staging == "direct" and scheme_of(site.workspace.uri) != "file":
        # No agent copies these from one attempt to the next.
        return join(site.workspace.jobs, record.name, name)
    return join(attempt_folder(site, record.name, attempt), name)


def plan_paths(site: Site, record: JobRecord) -> dict[str, PathPlan]:
    uris = {field: attempt_uri(site, record, field, record.attempt) for field in PATHS}
    spec = record.work.spec
    if not record.work.reporting:
        return {field: PathPlan(uri, False) for field, uri in uris.items() if uri}
    apart = "output_path" if is_merged(record.work) and not _opens_itself(spec, str(uris["output_path"])) else None
    return {field: PathPlan(uri, field == apart or _is_staged(site, spec, uri)) for field, uri in uris.items() if uri}


def check_paths(site: Site, spec: JobSpec) -> None:
    """Refuse now what would otherwise fail after the cluster's time is spent."""
    for field in PATHS:
        uri = getattr(spec, field)
        if uri and _is_staged(site, spec, uri):
            _check_stageable(site, field, uri)
    if spec.input_path and is_readable(site, spec.input_path):
        _check_input(site, spec, spec.input_path)
    elif spec.shard_input:
        raise SpecError(f"shard_input: {spec.input_path} is not staged, so it cannot be split. Leave it out.")
    for field in RESULTS:
        if is_published(spec, field):
            _check_result_path(site, spec, field)
    for field in PATHS[1:]:
        uri = getattr(spec, field)
        if uri and _is_staged(site, spec, uri):
            _check_writable(site, field, identity(uri).rpartition("/")[0] if field in RESULTS else uri)
    for field in _SAVED if "ps" in spec.given_roles() else ():
        if _is_staged(site, spec, getattr(spec, field) or shared_folder(site, spec) or site.workspace.uri):
            cure = (
                'Use one that they can all open, and not staging="copy".'
                if spec.staging == "copy"
                else "Use a folder that all nodes mount, listed in the connection's shared_paths, or "
                'staging="direct" with a TensorFlow that opens the workspace.'
            )
            raise SpecError(
                f"{field}: parameter servers write the variables themselves, so all replicas must share this path. "
                + cure
            )


def check_without_workspace(site: Site, spec: JobSpec) -> None:
    """What a pod writes goes with it, and nothing can be brought to it but small code."""
    for field in ("requirements", "environment", "tensorboard", "shard_input", "stall_timeout"):
        if spec.board if field == "tensorboard" else getattr(spec, field):
            site.workspace.require(field, "that needs")
    for field in PATHS:
        uri = getattr(spec, field)
        if uri and not _opens_itself(spec, uri):
            site.workspace.require(field, f"staging {uri} needs")
        if not uri and field in RESULTS and spec.uses(field):
            site.workspace.require(field, f"keeping what is written to %{field}% needs")
    if not spec.checkpoint_path and spec.uses("checkpoint_path") and (spec.max_restarts or "ps" in spec.given_roles()):
        site.workspace.require("checkpoint_path", "resuming from checkpoints, or sharing them, needs")


def _check_stageable(site: Site, field: str, uri: str) -> None:
    if site.backend.stages(uri):
        site.workspace.stores.store(uri, field)
    elif scheme_of(uri) == "file":
        raise SpecError(
            f"{field}: {uri} is a path on this machine, which the cluster's nodes cannot open. Use the cluster's "
            "HDFS or S3, or a folder in the connection's shared_paths that this machine mounts too."
        )
    else:
        raise SpecError(
            f"{field}: {scheme_of(uri)}:// cannot be staged on this connection. Copy the data over first, "
            'or use staging="direct" if the script opens it with something other than TensorFlow.'
        )


def _check_writable(site: Site, field: str, folder: str) -> None:
    """A staged result is first written when the work is over, and its only copy goes with the replica."""
    store, trial = site.workspace.stores.store(folder, field), f"{folder}/.{unique()}"
    try:
        store.make_folder(trial)
    except PermissionError as error:
        raise SpecError(f"{field}: nothing can be written in {folder} ({error}). Choose another folder.") from None
    store.delete(trial)


def _check_result_path(site: Site, spec: JobSpec, field: str) -> None:
    uri = getattr(spec, field)
    store = site.workspace.stores.store(uri, field)
    others = {name: getattr(spec, name) for name in (*PATHS, "code") if name != field}
    for name, other in {**others, "the workspace": site.workspace.uri}.items():
        if other and lies_in(identity(other), identity(uri)):
            raise SpecError(
                f"{field}: it is replaced as a whole, and {name} lies in it. Give each a folder of its own."
            )
    path = store.local_path(uri)
    if path and os.path.ismount(path):
        raise SpecError(f"{field}: {uri} is a mount point, which cannot be replaced by a rename. Use a folder in it.")
    check_replaceable(store, uri, field)


def _opens_itself(spec: JobSpec, uri: str) -> bool:
    # TensorFlow opens gs:// itself.
    return spec.staging == "direct" or scheme_of(uri) == "gs" or spec.mounts(uri)


def _is_staged(site: Site, spec: JobSpec, uri: str) -> bool:
    return not _opens_itself(spec, uri) and (spec.staging == "copy" or not site.backend.sees(uri))


def _check_input(site: Site, spec: JobSpec, uri: str) -> None:
    store = site.workspace.stores.store(uri, "input_path")
    found = store.stat(uri)
    if spec.shard_input:
        count = sum(is_data(file.name) for file in store.walk(uri))
        trainers = sum(role.replicas for name, role in spec.roles().items() if name in ("chief", "worker"))
        if not found or count < trainers:
            held = f"holds {count} data files" if found and found.is_folder else "is not a folder"
            raise SpecError(
                f"input_path: {uri} {held}, and each of {trainers} replicas needs one. Use fewer replicas, or "
                "shard_input=False."
            )
    if found:
        return
    if not any(sign in uri for sign in "*?["):
        raise SpecError(f"input_path: {uri} does not exist. A DataSensor can wait for it.")
    # Otherwise a pattern such as data/part-*.tfrecord is the script's to expand.
    if _is_staged(site, spec, uri):
        raise SpecError(f"input_path: a pattern cannot be staged. Pass the folder that {uri} lies in.")
