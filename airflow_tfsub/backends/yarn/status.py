"""Combine the ResourceManager's status of an application with the markers that its replicas wrote."""

import contextlib
import re
import time
from dataclasses import dataclass

from airflow_tfsub.backends.status import LaunchStatus, ReplicaStatus, State
from airflow_tfsub.backends.yarn.capacity import amounts_in, describe
from airflow_tfsub.backends.yarn.hdfs_clock import HdfsClock
from airflow_tfsub.backends.yarn.manager import RECOVERY_SECONDS, Application, ResourceManager
from airflow_tfsub.backends.yarn.markers import Container, Markers, YarnLaunchDir
from airflow_tfsub.backends.yarn.master_log import ContainerExit, MasterLog
from airflow_tfsub.backends.yarn.services import ServicesClient
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.remote.protocol.report import STOPPED_EXIT

# An application shows as killed before its nodes have heard of it.
DYING_SECONDS = 6.0
# From a container's end to the line about it in the application master's log.
LOG_DELAY_SECONDS = 6.0
# A replica that is still silent is checked this often. Its container may have ended before the agent could start.
SILENCE_SECONDS = 10.0
# YARN's default for the time after which a silent node is lost.
NODE_EXPIRY_SECONDS = 600.0
OUR_KILL = "Cancelled by airflow-tfsub."
_LIVE_NODES = "RUNNING,UNHEALTHY,DECOMMISSIONING"


@dataclass
class YarnStatusReader:
    """The status reader of one launch. It remembers replicas that it has found ended."""

    manager: ResourceManager
    services: ServicesClient
    master_log: MasterLog
    hdfs_clock: HdfsClock
    folder: YarnLaunchDir
    name: str
    replicas: list[str]
    service: bool

    def __post_init__(self) -> None:
        # The replicas whose end no marker explains. That is final for a job.
        self._ended: dict[str, ReplicaStatus] = {}
        self._due_at = 0.0
        self.application_id: str | None = None

    def describe(self, application: Application, markers: Markers) -> LaunchStatus:
        """Return the status. Read `markers` before `application`, or a container that just started would seem gone."""
        self.application_id = application.id
        if application.final_status:
            return self._describe_finished(application)
        replicas = {name: self._status(name, markers) for name in self.replicas}
        if all(each.state == State.ENDED and each.exit_code == 0 for each in replicas.values()):
            # Only the application master is left, which takes some seconds more to record the success.
            return LaunchStatus(State.ENDED, replicas)
        if application.master_runs and not self.service:
            # The application's own status still counts if one of these calls is refused.
            with contextlib.suppress(Unavailable):
                self._find_vanished(application, markers)
            self._find_never_started(application, markers)
        self._explain_stops(application, markers)
        replicas = {name: self._status(name, markers) for name in self.replicas}
        begun = markers.containers or self._ended or application.fields.get("runningContainers", 0) > 1
        # It is settled while its master waits for room, or if YARN counts exactly the containers that are known to run.
        alive = [name for name, each in replicas.items() if each.state != State.ENDED]
        whole = alive == list(self._running(markers)) and application.fields.get("runningContainers") == len(alive) + 1
        settled = whole if begun else not application.master_runs
        state = State.RUNNING if begun else State.QUEUED
        return LaunchStatus(state, replicas, _pending_reason(application), settled=settled)

    def _container(self, name: str, markers: Markers) -> Container | None:
        """Return the container that counts. A new application master reruns a job's finished replicas, to no effect."""
        containers = markers.containers.get(name)
        return containers[-1 if self.service else 0] if containers else None

    def _status(self, name: str, markers: Markers) -> ReplicaStatus:
        container = self._container(name, markers)
        if container and container.exit_code not in (None, STOPPED_EXIT) and not self.service:
            return ReplicaStatus(State.ENDED, container.host, container.exit_code)
        alive = ReplicaStatus(State.RUNNING, container.host) if container else ReplicaStatus(State.QUEUED)
        return self._ended.get(name, alive)

    def _running(self, markers: Markers) -> dict[str, Container]:
        containers = {name: self._container(name, markers) for name in self.replicas if name not in self._ended}
        return {name: each for name, each in containers.items() if each and each.exit_code is None}

    def _explain_stops(self, application: Application, markers: Markers) -> None:
        """Read in the master's log why agents were stopped. They cannot tell a preemption from a kill for memory."""
        containers = {name: self._container(name, markers) for name in self.replicas if name not in self._ended}
        stopped = {name: each for name, each in containers.items() if each and each.exit_code == STOPPED_EXIT}
        if self.service or not stopped:
            return
        ours = markers.stopping_since or application.final_status in ("KILLED", "ENDED")
        exits = {} if ours else self.master_log.exits(application)
        for name, container in stopped.items():
            container_exit = exits.get(name)
            if container_exit and container_exit.code < 0:
                self._ended[name] = _ended(container.host, container_exit, "")
            elif ours or container_exit or self.hdfs_clock.age_of(container.exited_at) > LOG_DELAY_SECONDS:
                self._ended[name] = ReplicaStatus(State.ENDED, container.host, STOPPED_EXIT)

    def _find_vanished(self, application: Application, markers: Markers) -> None:
        # Where a proxy hides the application master's container, the others cannot be listed.
        running = self._running(markers) if application.master else {}
        live = self.manager.containers(application) if running else set()
        if all(container.id in live for container in running.values()):
            return
        uptime = self.manager.uptime()
        # Those that have written an exit marker meanwhile have simply ended.
        running = {name: running[name] for name in self._running(self.folder.markers()) if name in running}
        if uptime < RECOVERY_SECONDS or all(container.id in live for container in running.values()):
            return
        nodes = [*self.manager.nodes("LOST,SHUTDOWN,DECOMMISSIONED"), *self.manager.nodes(_LIVE_NODES)]
        states = {node["nodeHostName"]: node["state"] for node in nodes}
        # A node that has just reported back is listed a moment before its containers are.
        time.sleep(1)
        live |= self.manager.containers(application)
        still_running = self._running(self.folder.markers())
        gone = {name: each for name, each in running.items() if each.id not in live and name in still_running}
        # A new application master is told of the old one's containers only once it has registered.
        current = self.manager.application(application.id) if gone else None
        if not current or not current.master_runs or current.master != application.master:
            return
        exits = self.master_log.exits(application)
        for name, container in gone.items():
            state = states.get(container.host)
            # A node that has not yet reported to a new ResourceManager may be well, and its containers too.
            if state or uptime > NODE_EXPIRY_SECONDS:
                why = "YARN ended its container" if state == "RUNNING" else f"its node is {(state or 'lost').lower()}"
                self._ended[name] = _ended(container.host, exits.get(name) if state == "RUNNING" else None, why)

    def _find_never_started(self, application: Application, markers: Markers) -> None:
        silent = [name for name in self.replicas if name not in markers.containers and name not in self._ended]
        if not silent or application.fields["elapsedTime"] < SILENCE_SECONDS * 1000 or time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + SILENCE_SECONDS
        hosts = self.services.failed_containers(self.name)
        exits = self.master_log.exits(application)
        for name in set(silent) & {*hosts, *exits}:
            self._ended[name] = _ended(hosts.get(name), exits.get(name), _never_started(application))

    def _describe_finished(self, application: Application) -> LaunchStatus:
        status, text = application.final_status, application.diagnostics
        if status == "FAILED" and re.search(r"exited with exitCode: 0\b", text):
            # Hadoop 3.1's application master reports success by its exit code alone, which YARN takes for a crash.
            status = "SUCCEEDED"
        markers = self.folder.markers()
        self._explain_stops(application, markers)
        replicas = {name: self._status(name, markers) for name in self.replicas}
        unexplained = {name: each for name, each in replicas.items() if each.state != State.ENDED}
        exits = self.master_log.exits(application) if unexplained and status == "FAILED" else {}
        for name, each in unexplained.items():
            why = _never_started(application) if status == "FAILED" and not each.host else "YARN ended the application"
            replicas[name] = _ended(each.host, exits.get(name), why)
        expired = status == "KILLED" and "lifetime" in text
        reason = f"YARN's final status for {application.id} is {status}" + (f" ({text[:500]})" if text else "")
        # If the application master ends the application itself, every container is gone by then.
        cut_short = application.fields["state"] in ("KILLED", "FAILED") or status == "ENDED"
        finished = application.fields.get("finishedTime", 0) / 1000
        dying = cut_short and self._running(markers) and self.manager.age_of(finished) < DYING_SECONDS
        return LaunchStatus(
            State.RUNNING if dying else State.ENDED,
            replicas,
            None if status == "SUCCEEDED" else reason,
            cancelled=status in ("KILLED", "ENDED") and not expired,
            interrupted=OUR_KILL in text,
            failed=status != "SUCCEEDED",
            expired=expired,
        )


def _ended(host: str | None, container_exit: ContainerExit | None, otherwise: str) -> ReplicaStatus:
    if container_exit is None:
        return ReplicaStatus(State.ENDED, host, reason=otherwise)
    code = container_exit.code if container_exit.code > 0 else None
    return ReplicaStatus(State.ENDED, host, code, container_exit.reason, container_exit.out_of_memory)


def _never_started(application: Application) -> str:
    return (
        "its container ended before the agent started. Check `python`, that the nodes trust `image` and reach WebHDFS, "
        "and that the user may write to <hadoop.tmp.dir>/.yarn/services on HDFS; "
        f"`yarn logs -applicationId {application.id}` has the cause"
    )


def _pending_reason(application: Application) -> str | None:
    if not application.master_runs:
        return f"YARN says: {application.diagnostics[:500]}" if application.diagnostics else None
    parts = []
    for request in application.unmet:
        size = describe({kind: amount for kind, amount in amounts_in(request["capability"]).items() if amount})
        where = " on nodes that its placement allows" if request.get("placementConstraint") else ""
        parts.append(f"{request['numContainers']} more of {size}{where}")
    queue = application.fields["queue"]
    return f"YARN has no room in the queue {queue} for {' and '.join(parts)}." if parts else None
