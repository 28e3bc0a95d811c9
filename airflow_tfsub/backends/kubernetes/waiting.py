"""Why a launch's pods have not started, and whether waiting can help. Much of that shows only in Events."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from airflow_tfsub.backends.kubernetes.api import EVENT, TFJOB, Api, Kind, Object, Refusal, condition, seconds
from airflow_tfsub.backends.kubernetes.pod_status import Pod
from airflow_tfsub.backends.kubernetes.scheduling import KUEUE_GROUP, KUEUE_LABEL, VOLCANO

# What takes less than this needs no explanation.
BRIEF_SECONDS = 3
REASON_SECONDS = 30
# Events are kept for an hour, so only before that does it mean anything that there are none.
EVENTS_LAST_SECONDS = 2700
_IMAGE = "Check `image`, and `pull_secrets` for a private registry."
_CURES = {
    **dict.fromkeys(("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"), _IMAGE),
    "CreateContainerConfigError": "Create what is missing in that namespace, or correct its name.",
    "CreateContainerError": "",
}
_FOR_GOOD = ("InvalidImageName", "ErrImageNeverPull")


class Wait(NamedTuple):
    reason: str | None = None
    stuck: bool = False
    settled: bool = False  # as an Observation is


class Waiting:
    """What may heal by itself is stuck only once it has lasted for `patience` seconds."""

    def __init__(self, api: Api, namespace: str, patience: float) -> None:
        self._api, self._namespace, self._patience = api, namespace, patience

    def of_suspended(self, workload: Object) -> Wait:
        queue = workload["metadata"].get("labels", {}).get(KUEUE_LABEL)
        if not queue:
            return Wait(f"The {workload['kind']} is suspended.", settled=True)
        why = ""
        with contextlib.suppress(Refusal):
            kind = Kind(self._api.preferred_version(KUEUE_GROUP) or "", "Workload", "workloads")
            selector = f"{KUEUE_GROUP}/job-uid={workload['metadata']['uid']}"
            # From the server's cache. It would otherwise read all of the namespace's Workloads to find this one.
            query = {"labelSelector": selector, "resourceVersion": "0"}
            for each in self._api.items(kind, self._namespace, **query) if kind.group else ():
                told = (condition(each, name) for name in ("Evicted", "QuotaReserved"))
                why = next((c["message"] for c in told if c and c["status"] == str(c["type"] == "Evicted")), "")
        # Kueue takes a moment to give its reason, which changes neither the workload nor a pod.
        known = bool(why) or self._age(seconds(workload["metadata"]["creationTimestamp"])) > REASON_SECONDS
        return Wait(f'Kueue holds it in queue "{queue}"{why and ": "}{why.rstrip(".")}.', settled=known)

    def of_uncreated(self, workload: Object, taken_up: bool) -> Wait:
        """A controller that cannot create a pod writes no status at all."""
        age = self._age(seconds(workload["metadata"]["creationTimestamp"]))
        if age < min(BRIEF_SECONDS, self._patience):
            return Wait()
        # A resume sets this anew, and what was refused before it is over.
        began = seconds(workload.get("status", {}).get("startTime"))
        refused = [e for e in self._events(workload) if e["reason"].startswith("FailedCreate") and _last(e) >= began]
        message = refused[-1]["message"] if refused else condition(workload, "ReplicaFailure").get("message")
        if message:
            # A Job's pods get a new name at each try.
            message = re.sub(r'^Error creating: (pods "[^"]*" is )?', "", message).rstrip(".")
            if "exceeded quota" in message:
                return Wait(f"The namespace's quota refuses a pod: {message}.", settled=True)
            return Wait(
                f"Its pods or Services cannot be created: {message}.",
                "is invalid" in message or self._lasted(refused, age),
            )
        if workload.get("status") or taken_up:
            return Wait("Not all of its pods have been created yet.")
        who = "training operator" if workload["kind"] == TFJOB.name else "controller"
        cure = f'Check that one is running, and watches namespace "{self._namespace}".'
        stuck = self._patience < age < self._patience + EVENTS_LAST_SECONDS
        return Wait(f"No {who} has taken up {workload['kind']} {workload['metadata']['name']}. {cure}", stuck)

    def of_pods(self, pods: list[Pod]) -> Wait:
        """The worst among them. Events are read for one only, since a job's pods share their troubles."""
        blocked = [(pod, each) for pod in pods for each in pod.containers if _waits_for(each) in _CURES]
        if blocked:
            return self._of_container(*max(blocked, key=lambda pair: _waits_for(pair[1]) in _FOR_GOOD))
        unplaced = [pod for pod in pods if not pod.node]
        return self._of_unplaced(unplaced[0]) if unplaced else self._of_starting(pods[0])

    def _of_container(self, pod: Pod, container: Object) -> Wait:
        reason, age = _waits_for(container), self._since_placed(pod)
        what = f"cannot pull its image {container['image']}" if _CURES[reason] == _IMAGE else "cannot start"
        failures = [event for event in self._events(pod.fields) if event["reason"] == "Failed"]
        # Between two pulls the status only says that it backs off.
        pulls = [event["message"] for event in failures if event["message"].startswith("Failed to pull")]
        message = (
            pulls[-1] if pulls and _CURES[reason] == _IMAGE else container["state"]["waiting"].get("message", reason)
        )
        told = f"{pod.replica} {what}: {message.rstrip('.')}. {_CURES[reason]}".strip()
        return Wait(told, reason in _FOR_GOOD or self._lasted(failures, age))

    def _of_unplaced(self, pod: Pod) -> Wait:
        age, scheduler = self._age(pod.created), pod.fields["spec"].get("schedulerName")
        if message := condition(pod.fields, "PodScheduled").get("message"):
            message = message.partition(" preemption: ")[0].partition(" no new claims")[0].rstrip(".,")
            missing = bool(re.search(r'persistentvolumeclaim "[^"]*" not found', message))
            return Wait(f"{pod.replica} cannot be scheduled: {message}.", missing and age > self._patience, not missing)
        if age < min(BRIEF_SECONDS, self._patience):
            return Wait()
        if events := self._events(pod.fields):
            return Wait(f"{pod.replica} is not scheduled yet: {events[-1]['message'].rstrip('.')}.", settled=True)
        stuck = scheduler != VOLCANO and self._patience < age < self._patience + EVENTS_LAST_SECONDS
        cure = "Check that it is installed and running, or leave `scheduler` out."
        return Wait(f'No scheduler called "{scheduler}" has looked at {pod.replica}. {cure}', stuck)

    def _of_starting(self, pod: Pod) -> Wait:
        age = self._since_placed(pod)
        events = self._events(pod.fields) if age >= min(BRIEF_SECONDS, self._patience) else []
        last = next((event for event in reversed(events) if event["reason"] != "Scheduled"), None)
        if not last or (last["type"] == "Normal" and last["reason"] != "Pulling"):
            return Wait()
        missing = last["reason"] == "FailedMount" and re.search("not found|non-existent|check failed", last["message"])
        return Wait(f"{pod.replica}: {last['message'].rstrip('.')}.", bool(missing) and age > self._patience)

    def _events(self, about: Object) -> list[Object]:
        """Oldest first. Within a second, good news counts as the later."""
        found = self._api.items(EVENT, self._namespace, fieldSelector=f"involvedObject.uid={about['metadata']['uid']}")
        filled = [{"reason": "", "message": "", "type": "", **event} for event in found]
        return sorted(filled, key=lambda event: (_last(event), event["type"] == "Normal"))

    def _lasted(self, events: list[Object], age: float) -> bool:
        """From a fault's first Event, since a long pull or a queue may have come before it."""
        firsts = [seconds(event.get("firstTimestamp") or event.get("eventTime")) for event in events]
        return (self._age(min(firsts)) if firsts else age) > self._patience

    def _since_placed(self, pod: Pod) -> float:
        return self._age(seconds(pod.status.get("startTime")) or self._api.now())

    def _age(self, moment: float) -> float:
        return self._api.now() - moment


def _waits_for(container: Object) -> str:
    return str(container["state"].get("waiting", {}).get("reason"))


def _last(event: Object) -> float:
    return seconds(event.get("lastTimestamp") or event.get("eventTime"))
