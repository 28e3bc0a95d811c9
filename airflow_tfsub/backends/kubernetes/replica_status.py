"""A replica's status, from its pod and from what its workload will do about that."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from airflow_tfsub.agent import plan
from airflow_tfsub.agent.kubernetes import SET_UP
from airflow_tfsub.backends.contract import ReplicaStatus, State
from airflow_tfsub.backends.kubernetes.api import holds, seconds
from airflow_tfsub.backends.kubernetes.pod_status import Pod
from airflow_tfsub.backends.kubernetes.pods import SERVER
from airflow_tfsub.backends.kubernetes.workload_status import Workload

DELETED = "its pod was deleted or evicted, as when a node is drained"
# A crash this long before a TFJob's success, or later, has not been made good by a restart.
LATE_CRASH_SECONDS = 5
_NO_SERVER = 'For an image with Python and TensorFlow, and no server of its own, pass server="builtin"'
_RELEASED = ReplicaStatus(State.ENDED, report=plan.Report(plan.ENDED, reason=plan.RELEASED))


@dataclass(frozen=True)
class Circumstances:
    speaks: bool  # no agent reports, so each status carries a report
    failed: bool  # the job has, so no restart is to come
    explained: bool  # that has a cause other than a pod that was taken away

    def status(self, replica: str, owner: Workload, pod: Pod | None, gone: bool) -> ReplicaStatus:
        """`pod` is as it was last seen, if it is `gone`."""
        if owner.is_suspended:
            return ReplicaStatus(State.QUEUED, preempted=owner.is_queued)
        if pod is None or (gone and not pod.has_ended) or (pod.is_deleted and not (owner.is_over and pod.has_crashed)):
            return self._of_removed(replica, owner, pod, gone)
        if self._is_forgiven(replica, owner, pod):
            return _RELEASED if owner.succeeded and pod.has_ended else self._running(pod)
        # Between two restarts a container has not ended, and there will be no second.
        if pod.has_ended or (pod.has_crashed and (self.failed or self._crashed_late(owner, pod))):
            return self.ending(pod)
        return self._running(pod)

    def ending(self, pod: Pod) -> ReplicaStatus:
        ending = dataclasses.replace(pod.ending(), report=pod.report() if self.speaks else None)
        return dataclasses.replace(ending, reason=pod.disruption, evicted=True) if pod.disruption else ending

    def _running(self, pod: Pod) -> ReplicaStatus:
        report = plan.Report(plan.RUNNING, pod.node or "") if self.speaks and pod.has_started else None
        return ReplicaStatus(State.RUNNING if pod.node else State.QUEUED, pod.node, report=report)

    def _is_forgiven(self, replica: str, owner: Workload, pod: Pod) -> bool:
        """It has failed, or did before a restart, and its controller deals with that."""
        code = pod.last_exit.get("exitCode")
        if self.failed or not (code or pod.status.get("phase") == "Failed"):
            return False
        return owner.is_dynamic(replica) or (owner.restarts(replica, code) and not self._crashed_late(owner, pod))

    def _crashed_late(self, owner: Workload, pod: Pod) -> bool:
        """TFJob has taken the leader's word, and counts it as succeeded."""
        waits = "running" not in pod.main["state"]
        late = seconds(pod.last_exit.get("finishedAt")) >= owner.completed - LATE_CRASH_SECONDS
        return owner.succeeded and (waits or late)

    def _of_removed(self, replica: str, owner: Workload, pod: Pod | None, gone: bool) -> ReplicaStatus:
        """Of a pod that is not there, or is being deleted."""
        node, disruption = (pod.node, pod.disruption) if pod else (None, None)
        cleaned = owner.deleted_at_the_end
        evicted = ReplicaStatus(State.ENDED, node, reason=disruption or DELETED, evicted=True)
        if self.speaks and owner.has_completed(replica):
            return ReplicaStatus(State.ENDED, node, 0, report=plan.Report(plan.ENDED, exit_code=0))
        if self.speaks and owner.succeeded:
            if pod and (disruption or not cleaned) and owner.trains(replica):
                return evicted
            return self._running(pod) if pod and not gone and not pod.has_ended else _RELEASED
        if owner.is_dynamic(replica) and not owner.is_over:
            return self._running(pod) if pod else ReplicaStatus(State.QUEUED)
        if not owner.is_over:
            # The controller may yet create it, or create it again.
            return evicted if pod and pod.has_started and not gone else ReplicaStatus(State.QUEUED)
        if disruption or (owner.failure and not self.explained and (cleaned != "All" or pod)) or (pod and not cleaned):
            return evicted
        # It may never have been created. Only its report can tell.
        return ReplicaStatus(State.MISSING, node) if cleaned else dataclasses.replace(evicted, state=State.MISSING)


def of_server(pod: Pod | None) -> ReplicaStatus:
    """A service's replica, which is started again whatever happens."""
    if pod is None or pod.is_deleted or not pod.node:
        return ReplicaStatus(State.QUEUED)
    if pod.last_exit and "running" not in pod.main["state"]:
        return pod.ending()
    for container in (each for each in pod.containers if each["name"] in (SET_UP, SERVER) and not each.get("ready")):
        ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and "running" not in container["state"]:
            said, code = ended.get("message", "").strip(), ended["exitCode"]
            cure = f" {_NO_SERVER}" if ended.get("reason") == "StartError" and container["name"] == SERVER else ""
            reason = f"its container {container['name']} ended with {ended.get('reason')}, code {code}: {said}{cure}"
            return ReplicaStatus(State.ENDED, pod.node, code, reason)
    return ReplicaStatus(State.RUNNING, pod.node, ready=holds(pod.fields, "Ready"))
