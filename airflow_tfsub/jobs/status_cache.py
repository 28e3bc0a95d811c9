"""Avoid asking the cluster about a launch whose change token has not changed."""

import time

from airflow_tfsub.backends.base import Backend
from airflow_tfsub.backends.status import LaunchStatus, State

# The cluster is asked this often even so.
MAX_AGE_SECONDS = 600.0


class StatusCache:
    """The last status of one launch, valid while its change token stays the same."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._launch = ""
        self._token: object = None
        self._status: LaunchStatus | None = None
        self._stored_at = 0.0

    @property
    def has_changed(self) -> bool:
        """Whether the launch has changed since the last poll. This never blocks."""
        return self._backend.changes.change_token(self._launch) != self._token

    @property
    def is_queued(self) -> bool:
        """Whether the launch was queued at the last poll, and its change token will show when that ends."""
        return self._token is not None and self._status is not None and self._status.state == State.QUEUED

    def get(self, launch: str) -> LaunchStatus | None:
        """Return the last status if it is still valid. Each poll starts here, so that no later change is missed."""
        before = (self._launch, self._token)
        self._launch, self._token = launch, self._backend.changes.change_token(launch)
        recent = time.monotonic() - self._stored_at < MAX_AGE_SECONDS
        if self._token is None or before != (launch, self._token) or not recent:
            self._status = None
        return self._status

    def put(self, status: LaunchStatus | None) -> None:
        self._status, self._stored_at = status if status and status.settled else None, time.monotonic()
