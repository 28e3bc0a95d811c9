"""The life of one replica of a service: run its server, and keep that on the desired version."""

from __future__ import annotations

import contextlib
import os
import shutil
import time

from . import process, runtime, tf_serving
from .base import HEARTBEAT_SECONDS, Agent, Every, Halt
from .board import Board
from .in_a_pod import EntryPoint, Readiness
from .model_files import ModelFiles
from .node import Node
from .plan import (
    BOARD,
    BUILTIN,
    COMMAND,
    ENTRY_POINT,
    PREPARING,
    RUNNING,
    TENSORFLOW_SERVING,
    AgentError,
    Desired,
    Plan,
    Report,
    ServerPlan,
    Target,
)
from .server import EVERY_INTERFACE, Place, Refused, Server
from .server_processes import Builtin, OwnCommand

# A server of the agent's that has not answered for this long is started anew.
HUNG_SECONDS = 60.0
RETRY_SECONDS = 30.0
# A candidate is given up at this share of the replica's memory, before the cluster would kill both versions.
MEMORY_SHARE = 0.95


class Withdrawn(Exception):
    """Another version is desired now."""


class Service(Agent):
    """No fault of the storage may end it: it reports by heartbeats only, which are repeated."""

    def __init__(self, node: Node, plan: Plan, server: ServerPlan, role: str, index: int) -> None:
        super().__init__(node, plan, role, index)
        self._plan = server
        self._files = ModelFiles(node, node.models or os.path.join(self.work, "models"), server.model)
        self._heartbeat_timer, self._desired_timer = Every(HEARTBEAT_SECONDS), Every(0.1 if plan.shared else 1)
        self._server: Server | None = None
        self._readiness = Readiness()
        self._answered_at = time.monotonic()
        self._give_up_at: float | None = None  # while a version is on trial
        self._desired = self._acting_on = Desired.from_json(self.store.read_json(self.folder.desired))

    def work_until_done(self) -> None:
        earlier, desired = self.folder.read_report(self.name) or Report(), self._desired
        host = self.report.host if self._plan.host == EVERY_INTERFACE else self._plan.host
        # The address outlives a restart.
        kept = {
            name: getattr(earlier, name) for name in ("port", "grpc_port", "trying", "answered", "refused", "refusal")
        }
        self.tell(host=host, dns_name=self.node.dns_name, **kept)
        self._server = server = self._open(earlier)
        self.report.server, self.report.port = server.name, server.place.port
        self.report.grpc_port = server.place.grpc_port if server.name == TENSORFLOW_SERVING else 0
        dealt_with, again = None, Every(RETRY_SECONDS)
        if desired.fallback and earlier.trying == desired.request:
            died = f"It ended while it tried version {desired.target.version}. Check that `resources` has room for two."
            self._refuse(earlier.refusal if earlier.refused == desired.request else died)
            dealt_with = desired.request
        while True:
            self._acting_on = desired = self._desired
            with contextlib.suppress(Withdrawn):
                # With nothing to fall back on, what it serves instead has been given up.
                astray = not desired.fallback and server.target and server.target.uri != desired.target.uri
                if desired.request != dealt_with or (astray and again.due()):
                    dealt_with = None
                    self._answer(server, desired)
                    dealt_with = desired.request
                if server.target is None and desired.fallback:
                    self._take(server, desired.fallback)
            self._pause()

    def wind_up(self) -> None:
        self.report.version = None
        if not self._told_to_stop and self._acting_on.request not in (self.report.answered, self.report.refused):
            self.report.refused, self.report.refusal = self._acting_on.request, self.report.message

    def _open(self, earlier: Report) -> Server:
        where, plan = runtime.prepare(self.plan, self.node, self.work), self._plan
        where.env.update(self.plan.roles[self.role].env)
        where.env.pop("TF_CONFIG", None)
        ports = (plan.ports[self.index] or earlier.port, plan.grpc_ports[self.index] or earlier.grpc_port)
        place = Place(
            self.node, self.plan, plan, self.role, self.index, where, self.work, self.log, self._pause, *ports
        )
        kinds = {BOARD: Board, BUILTIN: Builtin, COMMAND: OwnCommand, ENTRY_POINT: EntryPoint}
        if plan.kind in kinds:
            return kinds[plan.kind](place)  # type: ignore[abstract]
        program = None if plan.beside else shutil.which(tf_serving.PROGRAM, path=where.env["PATH"])
        if program or plan.beside:
            return tf_serving.TensorFlowServing(place, self._files.root, program)
        if plan.kind == TENSORFLOW_SERVING:
            raise AgentError(f'server: {tf_serving.PROGRAM} is not on PATH. Install it, or use server="builtin".')
        return Builtin(place)

    def _answer(self, server: Server, desired: Desired) -> None:
        self.report.trying = desired.request if desired.request != self.report.answered else None
        self.beat()
        self._give_up_at = time.monotonic() + desired.seconds
        try:
            self._take(server, desired.target)
        except (Refused, OSError) as error:
            if server.target is None and not desired.fallback:
                raise
            self._refuse(str(error))
        else:
            self.report.answered, self.report.refused, self.report.trying = desired.request, None, None
            self.beat()
        finally:
            self._give_up_at = None

    def _take(self, server: Server, target: Target) -> None:
        folder = server.place.meanwhile(lambda: self._files.fetch(target)) if target.uri else ""
        server.take(target, folder)
        outgoing, server.target, self.report.version = server.target, target, target.version
        self._files.keep_only(target, outgoing)
        self._look_after(server)

    def _refuse(self, why: str) -> None:
        self.say(why)
        # Before the report, whose reader quotes the log.
        with contextlib.suppress(OSError):
            self.ship_log()
        self.report.refused, self.report.refusal = self._acting_on.request, why
        self.beat()

    def _pause(self) -> None:
        time.sleep(0.1)
        server = self._server
        assert server is not None
        self.command = server.process
        if self._give_up_at:
            self._check_trial(server, self._give_up_at)
        self.check()
        if server.process and server.process.poll() is not None:
            raise AgentError(f"The server exited with code {server.process.exit_code}.")
        if self._heartbeat_timer.due():
            self._look_after(server)
        if self._desired_timer.due():
            with contextlib.suppress(OSError):
                self.ship_log()
            with contextlib.suppress(OSError):
                stored = self.hasty.store.read_json(self.folder.desired)
                self._desired = Desired.from_json(stored) if stored else self._desired
            if isinstance(server, Board) and (why := server.is_over()):
                raise Halt(*why)
        if self._give_up_at and self._desired.request != self._acting_on.request:
            raise Withdrawn

    def _check_trial(self, server: Server, give_up_at: float) -> None:
        version, limit = self._acting_on.target.version, self.plan.roles[self.role].memory_mb
        if time.monotonic() > give_up_at:
            raise Refused(f"Version {version} was not ready within startup_timeout.")
        if (
            self._plan.beside
            and server.target
            and time.monotonic() - self._answered_at > 2.5 * HEARTBEAT_SECONDS
            and not server.answers()
        ):
            raise Refused(
                f"The server went down while it tried version {version}. Check that `resources` has room for two."
            )
        if not (self.plan.enforce_memory or (self._plan.limited and server.target)):
            return
        if used := process.memory_above(limit * MEMORY_SHARE, mapped=self.node.hurried):
            cure = "A rollout holds two versions at once. " * bool(server.target) + "Ask for more in `resources`."
            raise Refused(f"With version {version} it used {used:,.0f} MB, and may use {limit:,} MB. {cure}")

    def _look_after(self, server: Server) -> None:
        well, now = server.target is not None and server.answers(), time.monotonic()
        if well or not server.target:
            self._answered_at = now
        elif server.process and now - self._answered_at > HUNG_SECONDS:
            raise AgentError(f"The server has not answered for {HUNG_SECONDS:g} s.")
        if self.node.port:
            self._readiness.set(well, self.node.port)
        self.report.stage = RUNNING if well else PREPARING
        self.report.pid = server.process.pid if server.process else None
        self.beat()
