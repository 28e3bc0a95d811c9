"""Publish what a job that succeeded has written, and clear away what its attempts left."""

from __future__ import annotations

import dataclasses
from typing import Any

from airflow_tfsub.agent.store import Store, join
from airflow_tfsub.backends.site import Site
from airflow_tfsub.bundle.shelf import hash_of
from airflow_tfsub.errors import ScriptCannotRun
from airflow_tfsub.models.metrics import Metrics, read_metrics
from airflow_tfsub.storage.stores import has_store, store_for
from airflow_tfsub.training import paths
from airflow_tfsub.training.record import JobRecord


def publish(site: Site, record: JobRecord) -> dict[str, Any]:
    """Return the task's result. This may be repeated, also after a crash halfway."""
    spec, code = record.work.spec, record.work.bundles.code
    result: dict[str, Any] = {"job": record.name, "attempts": record.attempt}
    for field in ("output_path", "saved_model_path", "checkpoint_path", "log_dir"):
        result[field] = uri = str(paths.attempt_uri(site, record, field, record.attempt))
        if paths.is_published(spec, field):
            result[field] = getattr(spec, field)
            _put_in_place(store_for(uri, field), uri, result[field], field, record)
        elif field == "saved_model_path" and has_store(uri) and not store_for(uri, field).entries(uri):
            result[field] = None
    return {
        **result,
        "metrics": _metrics(site, record),
        "code_hash": code and hash_of(code),
        "inputs": [spec.input_path] if spec.input_path else [],
        "run": dataclasses.asdict(record.origin),
    }


def tidy(site: Site, record: JobRecord) -> None:
    """After success only. Logs stay, and so does all that the last attempt wrote."""
    site.workspace.store.delete(paths.snapshots_folder(site, record.name))
    for attempt in range(1, record.attempt + 1):
        for field in (*paths.RESULTS, "checkpoint_path"):
            uri, given = str(paths.attempt_uri(site, record, field, attempt)), getattr(record.work.spec, field)
            if paths.is_published(record.work.spec, field):
                store_for(uri, field).delete(uri)
                store_for(uri, field).delete(uri + ".replaced")
            elif not given and attempt < record.attempt:
                site.workspace.store.delete(uri)


def _put_in_place(store: Store, draft: str, target: str, field: str, record: JobRecord) -> None:
    def is_ours(folder: str) -> bool:
        return paths.publisher_of(store, folder) == record.launch

    wrote = any(entry.name != paths.MARKER for entry in store.entries(draft))
    if is_ours(target):
        return
    if not wrote:
        # The script may have the path written into it.
        if any(file.modified >= record.created for file in store.walk(target)):
            return
        raise ScriptCannotRun(f"{field}: the job ended well but wrote nothing. Its command must write to %{field}%.")
    store.write_json(join(draft, paths.MARKER), {"format_version": 1, "tfsub_launch": record.launch})
    try:
        while not is_ours(target) and not store.rename(draft, target):
            paths.check_replaceable(store, target, field)
            store.delete(draft + ".replaced")
            store.rename(target, draft + ".replaced")
            if is_ours(draft + ".replaced"):
                # A second supervisor published between our look and our rename.
                store.rename(draft + ".replaced", target)
    except FileNotFoundError:
        if not is_ours(target):
            raise


def _metrics(site: Site, record: JobRecord) -> Metrics:
    """An attempt that resumes after the last epoch reports nothing new, so earlier ones count too."""
    metrics: Metrics = {}
    folders = (str(paths.attempt_uri(site, record, "log_dir", attempt)) for attempt in range(1, record.attempt + 1))
    since = record.created - 0.02 if record.work.spec.log_dir else 0
    for uri in filter(has_store, dict.fromkeys(folders)):
        metrics.update(read_metrics(store_for(uri, "log_dir"), uri, since))
    return metrics
