"""Publish what a job that succeeded has written, and clear away what its attempts left."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from airflow_tfsub.agent.store import ARRIVING, MARKER, Store, join
from airflow_tfsub.backends.site import Site
from airflow_tfsub.bundle.shelf import hash_of
from airflow_tfsub.errors import ScriptCannotRun, SpecError
from airflow_tfsub.models.metrics import Metrics, read_metrics
from airflow_tfsub.storage import published
from airflow_tfsub.training import paths
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.record import JobRecord

log = logging.getLogger(__name__)


def publish(site: Site, record: JobRecord) -> dict[str, Any]:
    """Return the task's result. This may be repeated after a crash halfway, but by one process at a time."""
    spec, code = record.work.spec, record.work.bundles.code
    result: dict[str, Any] = {"job": record.name, "attempts": record.attempt}
    for field in ("output_path", "saved_model_path", "checkpoint_path", "log_dir"):
        kept = record.work.reporting or getattr(spec, field)
        result[field] = paths.attempt_uri(site, record, field, record.attempt) if kept else None
    drafts = {field: result[field] for field in paths.RESULTS if paths.is_published(spec, field)}
    # All are checked before any is moved, so that a job that fails here has replaced nothing.
    for field in [field for field, draft in drafts.items() if _awaits_publishing(site, draft, field, record)]:
        _put_in_place(site, drafts[field], field, record)
    result.update({field: getattr(spec, field) for field in drafts})
    model = result["saved_model_path"]
    if model and paths.is_readable(site, model) and not _holds_files(site, model):
        result["saved_model_path"] = None
    if board := Board.of(site, record):
        result["tensorboard"] = board.url() if spec.board and spec.board.keep_for else None
    return {
        **result,
        "cluster_id": record.receipt and record.receipt.id,
        "metrics": _metrics(site, record),
        "code_hash": code and hash_of(code),
        "inputs": [spec.input_path] if spec.input_path else [],
        "run": dataclasses.asdict(record.origin),
    }


def unpublished(site: Site, record: JobRecord) -> list[str]:
    """Where attempts that failed left results. They may be half written, and they may be the only copy."""
    failed = range(1, record.attempt + (0 if record.result else 1))
    uris = {str(paths.attempt_uri(site, record, field, attempt)) for attempt in failed for field in _own(record)}
    return sorted(uri for uri in uris if _holds_files(site, uri))


def tidy(site: Site, record: JobRecord) -> None:
    """Drop empty drafts, and after success the checkpoints that only a restart needed."""
    spec = record.work.spec
    for attempt in range(1, record.attempt + 1) if record.work.reporting else ():
        for field in paths.RESULTS:
            if paths.is_published(spec, field):
                draft = str(paths.attempt_uri(site, record, field, attempt))
                store = site.workspace.stores.store(draft, field)
                if not _holds_files(site, draft):
                    store.delete(draft)
                if record.result:
                    store.delete(draft + ".replaced")
        old, last = (str(paths.attempt_uri(site, record, "checkpoint_path", n)) for n in (attempt, record.attempt))
        if record.result and old != last:
            site.workspace.stores.store(old, "checkpoint_path").delete(old)
    if record.result:
        site.workspace.store.delete(paths.snapshots_folder(site, record.name))


def log_folders(site: Site, record: JobRecord) -> list[tuple[Store, str]]:
    """Those of all attempts that can be read from here."""
    uris = (str(paths.attempt_uri(site, record, "log_dir", attempt)) for attempt in range(1, record.attempt + 1))
    stores = site.workspace.stores
    return [(stores.store(uri, "log_dir"), uri) for uri in dict.fromkeys(uris) if paths.is_readable(site, uri)]


def logs_since(record: JobRecord) -> float:
    """Older files in a `log_dir` of the user's own are another job's."""
    return record.created if record.work.spec.log_dir else 0


def _own(record: JobRecord) -> list[str]:
    """The result paths of which each attempt has its own."""
    spec = record.work.spec
    fields = paths.RESULTS if record.work.reporting else ()
    return [field for field in fields if not getattr(spec, field) or paths.is_published(spec, field)]


def _holds_files(site: Site, uri: str) -> bool:
    return any(site.workspace.stores.store(uri, "output_path").walk(uri))


def _awaits_publishing(site: Site, draft: str, field: str, record: JobRecord) -> bool:
    store, target = site.workspace.stores.store(draft, field), getattr(record.work.spec, field)
    if _holds_files(site, draft):
        _check_replaceable(site, draft, field, record)
        return True
    # Either it is published already, or the script has the path written into it. Another job's marker is neither.
    fresh = [file.name for file in store.walk(target) if file.modified >= record.created]
    publisher = published.publisher_of(store, target) if MARKER in fresh else None
    if fresh and publisher in (None, (record.name, record.attempt)):
        if publisher and ARRIVING in fresh:
            store.delete(join(target, ARRIVING))
        return False
    raise ScriptCannotRun(f"{field}: the job ended well but wrote nothing. Its command must write to %{field}%.")


def _put_in_place(site: Site, draft: str, field: str, record: JobRecord) -> None:
    store, target = site.workspace.stores.store(draft, field), getattr(record.work.spec, field)
    published.mark(store, draft, record.name, record.attempt)
    while not store.rename(draft, target):
        # Another supervisor may have done it meanwhile. A marker from before is that of a removed job of this name.
        marker = store.stat(join(target, MARKER))
        is_fresh = marker is not None and marker.modified >= record.created
        if is_fresh and published.publisher_of(store, target) == (record.name, record.attempt):
            store.delete(draft)
            return
        _check_replaceable(site, draft, field, record)
        store.delete(draft + ".replaced")
        store.rename(target, draft + ".replaced")


def _check_replaceable(site: Site, draft: str, field: str, record: JobRecord) -> None:
    try:
        published.check_replaceable(site.workspace.stores.store(draft, field), getattr(record.work.spec, field), field)
    except SpecError as error:
        raise SpecError(f"{error} This job's result is in {draft}.") from None


def _metrics(site: Site, record: JobRecord) -> Metrics:
    """An attempt that resumes after the last epoch reports nothing new, so earlier ones count too."""
    metrics: Metrics = {}
    for store, uri in log_folders(site, record):
        try:
            metrics.update(read_metrics(store, uri, logs_since(record)))
        except OSError as error:
            # An earlier attempt's values must not pass for the last one's.
            log.warning("The job has no metrics, because %s cannot be read: %s", uri, error)
            return {}
    return metrics
