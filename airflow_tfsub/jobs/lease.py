"""A file that whoever waits for a job keeps renewing, as with a Kubernetes Lease.

Airflow's database cannot prove that nobody waits: a copy of it knows nothing of what the original has done since.
"""

import contextlib
import time
from typing import Any

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.errors import FormatError
from airflow_tfsub.remote.fs.retry import wait_until
from airflow_tfsub.remote.fs.store import join, random_id
from airflow_tfsub.storage.clock import store_time
from airflow_tfsub.storage.records import read_versioned

SHORTEST_SECONDS = 30.0
# A sweep waits at most this long for a lease to expire. A longer one, as a queued job's, counts as held.
LONGEST_WAIT_SECONDS = 150.0


class Lease:
    """The lease on one job, which shows a sweep that a task still waits for it."""

    def __init__(self, cluster: ClusterContext, job: str) -> None:
        self._cluster, self._store = cluster, cluster.workspace.store
        self._folder = join(cluster.workspace.jobs, job)
        self._uri = join(self._folder, "lease.json")
        self._renew_at = self._seconds = 0.0

    def renew(self, interval: float) -> None:
        """Renew the lease if that is due. The caller returns after `interval` seconds, or the idle interval."""
        seconds = max(SHORTEST_SECONDS, 4 * max(interval, self._cluster.backend.timing.max_idle_interval))
        if time.monotonic() >= self._renew_at or seconds != self._seconds:
            with contextlib.suppress(OSError):
                self._store.write_json(self._uri, {"format_version": 1, "seconds": seconds, "renewal": random_id()})
                self._renew_at, self._seconds = time.monotonic() + seconds / 3, seconds

    def is_held(self, margin: float = 0) -> bool:
        """Tell whether somebody waits for the job. This waits until the lease is renewed, or `margin` past its end."""
        try:
            first, file = self._read(), self._store.stat(self._uri)
            if not first or not file:
                return False
            left = first["seconds"] + margin - (store_time(self._store, self._folder) - file.modified)
            return left > LONGEST_WAIT_SECONDS or bool(wait_until(lambda: self._read() != first, left, 1))
        except FormatError:
            return True

    def _read(self) -> dict[str, Any] | None:
        return read_versioned(self._store, self._uri)
