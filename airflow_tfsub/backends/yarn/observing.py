"""Join the ResourceManager's word on an application with the signs that its replicas left."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import dataclass

from airflow_tfsub.agent.plan import STOPPED_EXIT
from airflow_tfsub.backends.contract import Observation, ReplicaStatus, State
from airflow_tfsub.backends.yarn.capacity import amounts_in, describe
from airflow_tfsub.backends.yarn.manager import YOUNG_SECONDS, Application, ResourceManager
from airflow_tfsub.backends.yarn.master_log import Ending, MasterLog
from airflow_tfsub.backends.yarn.services import Services
from airflow_tfsub.backends.yarn.signs import Container, LaunchFolder, Signs
from airflow_tfsub.errors import Unavailable

# An application shows as killed before its nodes have heard of it.
DYING_SECONDS = 6.0
# From a container's end to the line about it in the application master's log.
EXPLAINING_SECONDS = 6.0
# A replica that is still silent is asked after this often. Its container may have ended before the agent could start.
SILENCE_SECONDS = 10.0
# YARN's default for the time after which a silent node is lost.
NODE_EXPIRY_SECONDS = 600.0
OUR_KILL = "Cancelled by airflow-tfsub."
_LIVE_NODES = "RUNNING,UNHEALTHY,DECOMMISSIONING"


@dataclass
class Observer:
    manager: ResourceManager
    services: Services
    master_log: MasterLog
    folder: LaunchFolder
    name: str
    replicas: list[str]
    service: bool

    def __post_init__(self) -> None:
        # Of replicas that ended without a sign of it. That is final for a job.
        self._ended: dict[str, ReplicaStatus] = {}
        self._ask_at = 0.0
        self.application_id: str | None = None

    def observe(self, application: Application, signs: Signs) -> Observation:
        """`signs` must be read before `application`, or a container that has just started would seem gone."""
        self.application_id = application.id
        if application.final_status:
            return self._after_the_end(application)
        if application.master_runs and not self.service:
            # What the application itself says still counts if one of these calls is refused.
            with contextlib.suppress(Unavailable):
                self._find_vanished(application, signs)
            self._find_stillborn(application, signs)
        self._explain_stops(application, signs)
        replicas = {name: self._status(name, signs) for name in self.replicas}
        begun = signs.containers or self._ended or application.fields.get("runningContainers", 0) > 1
        # Its master waits for room, or else YARN counts just the containers that are known to run.
        alive = [name for name, each in replicas.items() if each.state != State.ENDED]
        whole = alive == list(self._running(signs)) and application.fields.get("runningContainers") == len(alive) + 1
        settled = whole if begun else not application.master_runs
        return Observation(State.RUNNING if begun else State.QUEUED, replicas, _wait(application), settled=settled)

    def _container(self, name: str, signs: Signs) -> Container | None:
        """A new application master starts a job's finished replicas again. They do nothing, and do not count."""
        containers = signs.containers.get(name)
        return containers[-1 if self.service else 0] if containers else None

    def _status(self, name: str, signs: Signs) -> ReplicaStatus:
        container = self._container(name, signs)
        if container and container.exit_code not in (None, STOPPED_EXIT) and not self.service:
            return ReplicaStatus(State.ENDED, container.host, container.exit_code)
        alive = ReplicaStatus(State.RUNNING, container.host) if container else ReplicaStatus(State.QUEUED)
        return self._ended.get(name, alive)

    def _running(self, signs: Signs) -> dict[str, Container]:
        containers = {name: self._container(name, signs) for name in self.replicas if name not in self._ended}
        return {name: each for name, each in containers.items() if each and each.exit_code is None}

    def _explain_stops(self, application: Application, signs: Signs) -> None:
        """An agent cannot tell a preemption from a kill for memory. The application master logs which it was."""
        containers = {name: self._container(name, signs) for name in self.replicas if name not in self._ended}
        stopped = {name: each for name, each in containers.items() if each and each.exit_code == STOPPED_EXIT}
        if self.service or not stopped:
            return
        ours = signs.stopping_since or application.final_status in ("KILLED", "ENDED")
        endings = {} if ours else self.master_log.endings(application)
        for name, container in stopped.items():
            ending = endings.get(name)
            if ending and ending.code < 0:
                self._ended[name] = _ended(container.host, ending, "")
            elif ours or ending or self.manager.age_of(container.exited_at) > EXPLAINING_SECONDS:
                self._ended[name] = ReplicaStatus(State.ENDED, container.host, STOPPED_EXIT)

    def _find_vanished(self, application: Application, signs: Signs) -> None:
        running = self._running(signs)
        live = self.manager.containers(application) if running else set()
        if all(container.id in live for container in running.values()):
            return
        uptime = self.manager.uptime()
        # Those that have signed off meanwhile have simply ended.
        running = {name: running[name] for name in self._running(self.folder.signs()) if name in running}
        if uptime < YOUNG_SECONDS or all(container.id in live for container in running.values()):
            return
        nodes = [*self.manager.nodes("LOST,SHUTDOWN,DECOMMISSIONED"), *self.manager.nodes(_LIVE_NODES)]
        states = {node["nodeHostName"]: node["state"] for node in nodes}
        # A node that has just reported back is listed a moment before its containers are.
        time.sleep(1)
        live |= self.manager.containers(application)
        still = self._running(self.folder.signs())
        gone = {name: container for name, container in running.items() if container.id not in live and name in still}
        # A new application master is told of the old one's containers only once it has registered.
        now = self.manager.application(application.id) if gone else None
        if not now or not now.master_runs or now.master != application.master:
            return
        endings = self.master_log.endings(application)
        for name, container in gone.items():
            state = states.get(container.host)
            # A node that has not yet reported to a new ResourceManager may be well, and its containers too.
            if state or uptime > NODE_EXPIRY_SECONDS:
                why = "YARN ended its container" if state == "RUNNING" else f"its node is {(state or 'lost').lower()}"
                self._ended[name] = _ended(container.host, endings.get(name) if state == "RUNNING" else None, why)

    def _find_stillborn(self, application: Application, signs: Signs) -> None:
        silent = [name for name in self.replicas if name not in signs.containers and name not in self._ended]
        if not silent or application.fields["elapsedTime"] < SILENCE_SECONDS * 1000 or time.monotonic() < self._ask_at:
            return
        self._ask_at = time.monotonic() + SILENCE_SECONDS
        hosts = self.services.failed_containers(self.name)
        endings = self.master_log.endings(application)
        for name in set(silent) & {*hosts, *endings}:
            self._ended[name] = _ended(hosts.get(name), endings.get(name), _never_started(application))

    def _after_the_end(self, application: Application) -> Observation:
        status, text = application.final_status, application.diagnostics
        if status == "FAILED" and re.search(r"exited with exitCode: 0\b", text):
            # Hadoop 3.1's application master reports success by its exit code alone, which YARN takes for a crash.
            status = "SUCCEEDED"
        signs = self.folder.signs()
        self._explain_stops(application, signs)
        replicas = {name: self._status(name, signs) for name in self.replicas}
        unexplained = {name: each for name, each in replicas.items() if each.state != State.ENDED}
        endings = self.master_log.endings(application) if unexplained and status == "FAILED" else {}
        for name, each in unexplained.items():
            why = _never_started(application) if status == "FAILED" and not each.host else "YARN ended the application"
            replicas[name] = _ended(each.host, endings.get(name), why)
        expired = status == "KILLED" and "lifetime" in text
        reason = f"YARN's final status for {application.id} is {status}" + (f" ({text[:500]})" if text else "")
        # Where the application master has its say, every container is gone before.
        cut_short = application.fields["state"] in ("KILLED", "FAILED") or status == "ENDED"
        finished = application.fields.get("finishedTime", 0) / 1000
        dying = cut_short and self._running(signs) and self.manager.age_of(finished) < DYING_SECONDS
        return Observation(
            State.RUNNING if dying else State.ENDED,
            replicas,
            None if status == "SUCCEEDED" else reason,
            cancelled=status in ("KILLED", "ENDED") and not expired,
            interrupted=OUR_KILL in text,
            failed=status != "SUCCEEDED",
            expired=expired,
        )


def _ended(host: str | None, ending: Ending | None, otherwise: str) -> ReplicaStatus:
    if ending is None:
        return ReplicaStatus(State.ENDED, host, reason=otherwise)
    code = ending.code if ending.code > 0 else None
    return ReplicaStatus(State.ENDED, host, code, ending.reason, ending.out_of_memory)


def _never_started(application: Application) -> str:
    return (
        "its container ended before the agent started. Check `python` and `image`, that the nodes reach WebHDFS, and "
        "that the user may write to <hadoop.tmp.dir>/.yarn/services on HDFS; "
        f"`yarn logs -applicationId {application.id}` has the cause"
    )


def _wait(application: Application) -> str | None:
    if not application.master_runs:
        return f"YARN says: {application.diagnostics[:500]}" if application.diagnostics else None
    parts = []
    for request in application.unmet:
        size = describe({kind: amount for kind, amount in amounts_in(request["capability"]).items() if amount})
        where = " on nodes that its placement allows" if request.get("placementConstraint") else ""
        parts.append(f"{request['numContainers']} more of {size}{where}")
    queue = application.fields["queue"]
    return f"YARN has no room in the queue {queue} for {' and '.join(parts)}." if parts else None
