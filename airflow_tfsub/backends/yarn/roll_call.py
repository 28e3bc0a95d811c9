"""One list of the user's live applications, which tells all jobs in a triggerer whether theirs has changed."""

from __future__ import annotations

import time

from airflow_tfsub.backends.on_demand import OnDemand
from airflow_tfsub.backends.yarn.manager import ResourceManager, as_list

PAUSE_SECONDS = 2.0
# A list that is older says nothing.
STALE_SECONDS = 30.0
_QUERY = {"applicationTypes": "yarn-service", "states": "ACCEPTED,RUNNING", "deSelects": "resourceRequests"}
_FACTS = ("state", "finalStatus", "runningContainers", "amContainerLogs")


class RollCall:
    def __init__(self, manager: ResourceManager) -> None:
        self._manager = manager
        self._thread = OnDemand(self._keep_listing)
        self._facts: dict[str, list[object]] = {}
        self._listed = float("-inf")

    def pulse(self, application_id: str) -> object:
        self._thread.ask()
        return self._facts.get(application_id) if time.monotonic() - self._listed < STALE_SECONDS else None

    def _keep_listing(self) -> None:
        while self._thread.wanted:
            began = time.monotonic()
            found = as_list((self._manager.get("/apps", user=self._manager.user, **_QUERY)["apps"] or {}).get("app"))
            self._facts = {each["id"]: [each.get(fact) for fact in _FACTS] for each in found}
            self._listed = time.monotonic()
            # A ResourceManager that is slow to answer is asked less often.
            time.sleep(min(max(PAUSE_SECONDS, 10 * (self._listed - began)), STALE_SECONDS / 2))
