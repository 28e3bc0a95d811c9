"""Spare the cluster the question about a launch whose pulse has not changed."""

from __future__ import annotations

import time

from airflow_tfsub.backends.contract import Backend, Observation

# It is asked this often all the same.
TRUSTED_SECONDS = 600.0


class Sighting:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._launch = ""
        self._pulse: object = None
        self._seen: Observation | None = None
        self._seen_at = 0.0

    @property
    def is_stirred(self) -> bool:
        """Whether there is news since the last look. It never waits."""
        return self._backend.pulse(self._launch) != self._pulse

    def recall(self, launch: str) -> Observation | None:
        """The last observation, if it still holds. A look begins with this, so that no later change is missed."""
        before, self._launch, self._pulse = (self._launch, self._pulse), launch, self._backend.pulse(launch)
        recent = time.monotonic() - self._seen_at < TRUSTED_SECONDS
        if self._pulse is None or before != (launch, self._pulse) or not recent:
            self._seen = None
        return self._seen

    def note(self, seen: Observation | None) -> None:
        self._seen, self._seen_at = seen if seen and seen.settled else None, time.monotonic()
