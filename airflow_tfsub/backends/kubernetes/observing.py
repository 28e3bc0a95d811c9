"""One look at a launch. The pods tell what happened; their workload only says whether more is to come."""

from __future__ import annotations

import dataclasses

from airflow_tfsub.backends.contract import Observation, State
from airflow_tfsub.backends.kubernetes.api import DEPLOYMENT, KINDS, POD, Api, seconds
from airflow_tfsub.backends.kubernetes.feeds import Feeds
from airflow_tfsub.backends.kubernetes.notes import Note
from airflow_tfsub.backends.kubernetes.pod_status import Pod
from airflow_tfsub.backends.kubernetes.pods import LAUNCH_LABEL
from airflow_tfsub.backends.kubernetes.replica_status import Circumstances, of_server
from airflow_tfsub.backends.kubernetes.waiting import Wait, Waiting
from airflow_tfsub.backends.kubernetes.witness import Witness
from airflow_tfsub.backends.kubernetes.workload_status import Workload
from airflow_tfsub.backends.kubernetes.workloads import OPERATOR_LABELS

# A pod that is still there this long after its grace period is on a node that no longer answers.
LOST_SECONDS = 30
_JOB_NAME = f"{OPERATOR_LABELS}job-name"


class Observer:
    """With `one_of_many`, it listens to feeds that are about the whole namespace."""

    def __init__(self, api: Api, note: Note, patience: float, feeds: Feeds, one_of_many: bool) -> None:
        self._api, self._note = api, note
        self._waiting = Waiting(api, note.namespace, patience)
        label, value = (_JOB_NAME, note.names[0]) if note.foreign_uid else (LAUNCH_LABEL, note.launch)
        self._selector = f"{label}={value}"
        self._witness = None if note.reporting else Witness()
        self._last_pods: list[Pod] | None = None
        of_pods = feeds.of(POD, note.namespace, label, None if one_of_many else value)
        self._listeners = [of_pods.listen(value, self._witness.see if self._witness else None)]
        if one_of_many:
            of_workloads = feeds.of(KINDS[note.kind], note.namespace, None if note.foreign_uid else label)
            self._listeners.append(of_workloads.listen(value, None))

    def pulse(self) -> object:
        pulses = [listener.pulse() for listener in self._listeners]
        return pulses if all(pulses) else None

    def workloads(self) -> list[Workload]:
        """Those that are there. One of the same name that somebody has made since is not."""
        note = self._note
        found = filter(None, (self._api.find(KINDS[note.kind].path(note.namespace, name)) for name in note.names))
        ours = (each for each in found if note.foreign_uid in (None, each["metadata"]["uid"]))
        return [Workload(each) for each in ours if "deletionTimestamp" not in each["metadata"]]

    def pods(self) -> list[Pod]:
        found = self._api.items(POD, self._note.namespace, labelSelector=self._selector)
        return [pod for pod in map(Pod, found) if self._is_ours(pod)]

    def observed_pods(self) -> list[Pod]:
        """Those of the last observation, for a launch that does not report."""
        return self.pods() if self._last_pods is None else self._last_pods

    def observe(self, stopping: bool) -> Observation:
        """`stopping` says that its pods were told to stop, and are kept."""
        # In this order, so that the pods are at least as new as what their workload says of them.
        note, workloads, present = self._note, self.workloads(), self.pods()
        known = present
        if self._witness:
            self.pulse()
            known, self._last_pods = list(filter(self._is_ours, self._witness.all(present))), present
        alive = any(self._may_run(pod) for pod in present)
        if len(workloads) < len(note.names):
            # A service that is missing is submitted again, which adds what it lacks.
            lives = (alive or workloads) and not (workloads and note.kind == DEPLOYMENT.name)
            return self._of_deleted(State.RUNNING if lives else State.MISSING, known)
        if stopping:
            return Observation(State.RUNNING if alive else State.ENDED, reason="Its pods were stopped.", cancelled=True)
        return self._of_running(workloads, present, known)

    def _may_run(self, pod: Pod) -> bool:
        """A pod on a node that is lost stays, though its cluster has given it up."""
        deadline = seconds(pod.fields["metadata"].get("deletionTimestamp"))
        return not pod.is_over and not (deadline and self._api.now() > deadline + LOST_SECONDS)

    def _of_deleted(self, state: State, known: list[Pod]) -> Observation:
        """It may have been deleted for its ttlSecondsAfterFinished, after pods that were seen to end."""
        newest = {pod.replica: pod for pod in sorted(known, key=lambda pod: pod.created)} if self._witness else {}
        ended = [pod for pod in newest.values() if pod.is_over and not pod.is_deleted]
        replicas = {pod.replica: Circumstances(True, True, True).ending(pod) for pod in ended}
        if any(pod.has_crashed for pod in ended):
            return Observation(state, replicas, f"its {self._note.kind} was deleted", failed=True)
        return Observation(state, replicas, f"Its {self._note.kind} was deleted.", cancelled=True)

    def _is_ours(self, pod: Pod) -> bool:
        owners = [owner["uid"] for owner in pod.fields["metadata"].get("ownerReferences", [])]
        return self._note.foreign_uid in (None, *owners)

    def _of_running(self, workloads: list[Workload], present: list[Pod], known: list[Pod]) -> Observation:
        note, uids = self._note, {pod.uid for pod in present}
        newest = {pod.replica: pod for pod in sorted(known, key=lambda pod: (pod.uid in uids, pod.created))}
        owners = {replica: next(each for each in workloads if each.owns(replica)) for replica in note.replicas}
        overdue = next(filter(None, (each.overdue(self._api.now()) for each in workloads)), None)
        failure = next(filter(None, (each.failure or _restarts_used_up(each, known) for each in workloads)), None)
        explained = any(pod.has_crashed for pod in newest.values()) or overdue or "backoff limit" in (failure or "")
        circumstances, replicas = Circumstances(not note.reporting, bool(failure), bool(explained)), {}
        for replica, owner in owners.items():
            pod = newest.get(replica)
            gone = pod is None or pod.uid not in uids
            is_server = note.kind == DEPLOYMENT.name
            status = of_server(pod) if is_server else circumstances.status(replica, owner, pod, gone)
            replicas[replica] = dataclasses.replace(status, restarts=pod.main.get("restartCount", 0) if pod else 0)
        seen = Observation(State.RUNNING, replicas, overdue or failure, expired=bool(overdue), failed=bool(failure))
        if rejected := [pod.status for pod in present if pod.status.get("reason") == "ApplicationRejected"]:
            reason = f"YuniKorn rejected the job: {rejected[0].get('message')}. Check `queue`."
            return dataclasses.replace(seen, reason=reason, stuck=True)
        if note.kind != DEPLOYMENT.name and all(
            each.state in (State.ENDED, State.MISSING) for each in replicas.values()
        ):
            ended = not any(pod.is_deleted and not pod.has_ended and self._may_run(pod) for pod in present)
            return dataclasses.replace(seen, state=State.ENDED if ended else State.RUNNING)
        if seen.reason:
            return seen
        placed = any(pod.node and not pod.is_deleted for pod in present)
        held = [each for each in workloads if each.is_suspended]
        suspended = len(held) == len(workloads)
        wait = self._waiting.of_suspended(held[0].fields) if held else self._wait(owners, present)
        state = State.RUNNING if placed and not suspended else State.QUEUED
        timed = any(pod.is_deleted for pod in present) or any("activeDeadlineSeconds" in w.policy for w in workloads)
        settled = wait.settled and not timed
        return Observation(state, replicas, wait.reason, stuck=wait.stuck, suspended=suspended, settled=settled)

    def _wait(self, owners: dict[str, Workload], present: list[Pod]) -> Wait:
        pending = [pod for pod in present if not (pod.has_started or pod.is_over or pod.is_deleted)]
        wait = self._waiting.of_pods(pending) if pending else Wait(settled=True)
        there = {pod.replica for pod in present}
        lacking = next((owner for name, owner in owners.items() if name not in there and not owner.is_over), None)
        # A TFJob whose Service is refused has all its pods, and no status.
        silent = next((owner for owner in owners.values() if not owner.fields.get("status")), None)
        if wait.reason or not (unfinished := lacking or silent):
            return wait
        return self._waiting.of_uncreated(unfinished.fields, taken_up=bool(present))


def _restarts_used_up(workload: Workload, known: list[Pod]) -> str | None:
    """The operator does not count the pods that it creates anew, so under ExitCode it would never stop."""
    limit = workload.policy.get("backoffLimit")
    crashed = [pod for pod in known if pod.is_over and pod.has_crashed and not pod.is_deleted]
    failures = sum(workload.restarts(pod.replica, pod.last_exit.get("exitCode")) for pod in crashed)
    over = limit is not None and failures > limit and not workload.is_over
    return f"its pods have failed {failures} times, and backoffLimit is {limit}" if over else None
