"""Publish a successful job's outputs, and delete what its attempts left behind."""

import dataclasses
import logging
from typing import Any

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.bundle.bundle_store import hash_of
from airflow_tfsub.errors import ScriptCannotRun
from airflow_tfsub.jobs import paths
from airflow_tfsub.jobs.channels import channel_of
from airflow_tfsub.jobs.record import JobRecord
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.models.exported_metrics import LogEntry, of_saved_weights, read_weights_log
from airflow_tfsub.models.metrics import Metrics, logged_metrics, own_files, stated_metrics
from airflow_tfsub.remote.fs.store import ARRIVING, SUCCESS_MARKER, Store, join
from airflow_tfsub.remote.protocol.secret_references import without_references
from airflow_tfsub.storage import published

log = logging.getLogger(__name__)


def publish(cluster: ClusterContext, record: JobRecord) -> dict[str, Any]:
    """Publish the outputs and return the task's result. Safe to repeat after a crash, by one process at a time."""
    spec, code = record.work.spec, record.work.bundles.code
    result: dict[str, Any] = {"job": record.name, "attempts": record.attempt}
    for field in ("output_path", "saved_model_path", "checkpoint_path", "log_dir"):
        result[field] = _kept_path(cluster, record, field, record.attempt)
    drafts = {field: result[field] for field in paths.RESULTS if paths.is_published(cluster, spec, field)}
    # All are checked before any is moved, so that a job that fails here has replaced nothing.
    for field in [field for field, draft in drafts.items() if _awaits_publishing(cluster, draft, field, record)]:
        _put_in_place(cluster, drafts[field], field, record)
    result.update({field: getattr(spec, field) for field in drafts})
    model = result["saved_model_path"]
    if model and paths.is_readable(cluster, spec, model) and not _holds_files(cluster, model):
        result["saved_model_path"] = None
    if tensorboard := TensorBoardLaunch.of(cluster, record):
        is_kept = spec.enabled_tensorboard and spec.enabled_tensorboard.keep_for
        result["tensorboard"] = tensorboard.url() if is_kept else None
    metrics, absent = _metrics(cluster, record, has_model=bool(result["saved_model_path"]))
    reports = channel_of(record.work).read_reports(paths.attempt_files(cluster, record), {})
    leader, warm_start = reports.get(spec.replica_names()[0]), record.work.warm_start
    return {
        **result,
        "cluster_id": record.receipt and record.receipt.id,
        "metrics": metrics,
        "absent_metrics": absent,
        "usage": {name: report.usage for name, report in sorted(reports.items()) if report and report.usage},
        "command": without_references(next(iter(spec.roles().values())).command),
        "hyperparameters": spec.hyperparameters,
        "warm_start": warm_start and {"name": warm_start.name, "version": warm_start.version},
        "versions": (leader and leader.versions) or {},
        "named_inputs": spec.inputs,
        "code_hash": code and hash_of(code),
        "inputs": list(spec.input_uris().values()),
        "run": dataclasses.asdict(record.origin),
    }


def unpublished(cluster: ClusterContext, record: JobRecord) -> list[str]:
    """Return where failed attempts left results. These may be half written, and they may be the only copy."""
    failed = range(1, record.attempt + (0 if record.result else 1))
    uris = {
        _kept_path(cluster, record, field, attempt)
        for attempt in failed
        for field in _per_attempt_fields(cluster, record)
    }
    return sorted(uri for uri in uris if uri and _holds_files(cluster, uri))


def tidy(cluster: ClusterContext, record: JobRecord) -> None:
    """Drop empty drafts, and after success the checkpoints that only a restart needed."""
    spec = record.work.spec
    for attempt in range(1, record.attempt + 1):
        for field in paths.RESULTS:
            if paths.is_published(cluster, spec, field):
                draft = str(paths.attempt_uri(cluster, record, field, attempt))
                store = cluster.workspace.stores.store(draft, field)
                if not _holds_files(cluster, draft):
                    store.delete(draft)
                if record.result:
                    store.delete(published.replaced_uri(draft))
        old, last = (_kept_path(cluster, record, "checkpoint_path", n) for n in (attempt, record.attempt))
        if record.result and old and old != last:
            cluster.workspace.stores.store(old, "checkpoint_path").delete(old)
    if record.result:
        cluster.workspace.store.delete(paths.snapshots_folder(cluster, record.name))


def has_checkpoint(cluster: ClusterContext, record: JobRecord) -> bool:
    """Tell whether a job has left a checkpoint, as a snapshot or in its own folder."""
    if not record.work.kind.keeps_checkpoints:
        return False
    uri = _kept_path(cluster, record, "checkpoint_path", record.attempt)
    is_there = uri and paths.is_readable(cluster, record.work.spec, uri) and _holds_files(cluster, uri)
    return bool(is_there) or _holds_files(cluster, paths.snapshots_folder(cluster, record.name))


def log_folders(cluster: ClusterContext, record: JobRecord) -> list[tuple[Store, str]]:
    """Return the log folders of all attempts that Airflow can read."""
    uris = filter(None, (_kept_path(cluster, record, "log_dir", attempt) for attempt in range(1, record.attempt + 1)))
    readable = (uri for uri in dict.fromkeys(uris) if paths.is_readable(cluster, record.work.spec, uri))
    return [(cluster.workspace.stores.store(uri, "log_dir"), uri) for uri in readable]


def logs_since(record: JobRecord) -> float:
    """Return when the job's own logs begin. Older files in a user-supplied `log_dir` are another job's."""
    return record.created if record.work.spec.log_dir else 0


def _kept_path(cluster: ClusterContext, record: JobRecord, field: str, attempt: int) -> str | None:
    return channel_of(record.work).kept_path(cluster, record, field, attempt)


def _per_attempt_fields(cluster: ClusterContext, record: JobRecord) -> list[str]:
    """Return the result paths that differ from one attempt to the next."""
    spec = record.work.spec
    return [field for field in paths.RESULTS if not getattr(spec, field) or paths.is_published(cluster, spec, field)]


def _holds_files(cluster: ClusterContext, uri: str) -> bool:
    return any(cluster.workspace.stores.store(uri, "output_path").walk(uri))


def _awaits_publishing(cluster: ClusterContext, draft: str, field: str, record: JobRecord) -> bool:
    store, target = cluster.workspace.stores.store(draft, field), getattr(record.work.spec, field)
    if _holds_files(cluster, draft):
        published.check_replaceable(store, target, field, draft)
        return True
    # Either it is published already, or the script hard-codes the path. Another job's marker means neither.
    fresh = [file.name for file in store.walk(target) if file.modified >= record.created]
    publisher = published.publisher_of(store, target) if SUCCESS_MARKER in fresh else None
    if fresh and publisher in (None, (record.name, record.attempt)):
        if publisher and ARRIVING in fresh:
            store.delete(join(target, ARRIVING))
        return False
    message = f"{field}: the job ended well but wrote nothing. Its command must write to %{field}%."
    raise ScriptCannotRun(record.work.kind.no_output or message)


def _put_in_place(cluster: ClusterContext, draft: str, field: str, record: JobRecord) -> None:
    store, target = cluster.workspace.stores.store(draft, field), getattr(record.work.spec, field)
    published.put_in_place(store, draft, target, field, (record.name, record.attempt), record.created)


def _metrics(cluster: ClusterContext, record: JobRecord, has_model: bool) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics of the job's model, and the reason for each of Keras's that is absent.

    All attempts count, since one that resumes after the last epoch reports nothing new.
    """
    logged: Metrics = {}
    stated: Metrics = {}
    weights_log: list[LogEntry] = []
    for store, uri in log_folders(cluster, record):
        try:
            files = own_files(store, uri, logs_since(record))
            entries = read_weights_log(store, uri, files, record.seed)
            in_events, in_file = logged_metrics(store, uri, files), stated_metrics(store, uri, files)
        except OSError as error:
            # An earlier attempt's values must not pass for the last one's.
            log.warning("The job has no metrics, because %s cannot be read: %s", uri, error)
            return {}, {}
        # An attempt that has trained on makes an earlier one's metrics.json out of date.
        has_trained = any("epoch" in entry for entry in entries)
        stated = {name: value for name, value in stated.items() if name not in in_events and not has_trained} | in_file
        logged, weights_log = logged | in_events, [*weights_log, *entries]
    metrics, absent = of_saved_weights(logged, weights_log, has_model)
    return dict(sorted((metrics | stated).items())), {name: why for name, why in absent.items() if name not in stated}
