"""A job's curves. They are kept between two requests for as long as its event files stay the same."""

import collections
import math
import threading

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.jobs import results
from airflow_tfsub.jobs.record import JobRecord, Phase
from airflow_tfsub.models.curves import Point, read_curves
from airflow_tfsub.models.metrics import own_files

Curves = dict[str, list[Point]]
MAX_KEPT = 64
# By how much the storage's clock may be ahead of Airflow's.
CLOCK_SECONDS = 2

_kept = collections.OrderedDict[tuple[str, str], tuple[object, Curves]]()
_lock = threading.Lock()


def curves_of(cluster: ClusterContext, record: JobRecord) -> Curves:
    """Return each of the job's metrics over its steps."""
    folders, since = results.log_folders(cluster, record), results.logs_since(record)
    key, files = (cluster.workspace.uri, record.name), [own_files(store, uri, since) for store, uri in folders]
    files_then, curves = _kept.get(key, (None, {}))
    if files_then != files:
        curves = read_curves(folders, since, _logs_until(record))
    with _lock:
        _kept.pop(key, None)
        _kept[key] = (files, curves)
        if len(_kept) > MAX_KEPT:
            _kept.popitem(last=False)
    return curves


def _logs_until(record: JobRecord) -> float:
    """Return when the job's own logs end. Newer files in a user-supplied `log_dir` are another job's."""
    return record.since + CLOCK_SECONDS if record.work.spec.log_dir and record.phase == Phase.ENDED else math.inf


def losses_first(name: str) -> tuple[bool, str, str]:
    """Return a metric's place among the charts. `val_loss` follows `loss`."""
    return "loss" not in name, name.removeprefix("val_"), name
