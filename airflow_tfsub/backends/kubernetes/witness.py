"""Remember how pods ended, where they are the only evidence and may be deleted between two looks."""

from __future__ import annotations

import threading

from airflow_tfsub.backends.kubernetes.api import Object
from airflow_tfsub.backends.kubernetes.pod_status import Pod


class Witness:
    def __init__(self) -> None:
        self._pods: dict[str, Pod] = {}
        self._lock = threading.Lock()

    def all(self, present: list[Pod]) -> list[Pod]:
        """These, and those that were seen before."""
        for pod in present:
            self.see(pod.fields)
        with self._lock:
            return list(self._pods.values())

    def see(self, found: Object) -> None:
        pod = Pod(found)
        with self._lock:
            known = self._pods.get(pod.uid)
            # A pod that has ended by itself stays so, whether it is deleted later or an older event comes late.
            if not (known and known.is_over and (pod.is_deleted or not pod.is_over)):
                self._pods[pod.uid] = pod
