"""Servers that run as one process for each version: the built-in one, and the user's own command.

A candidate that crashes or hangs cannot take the served version with it, and loading it holds up no request.
"""

from __future__ import annotations

import signal
import socket
import time
from abc import abstractmethod

from . import command, runtime
from .plan import Target
from .process import Command, send
from .proxy import Proxy
from .server import LOOPBACK, Place, Refused, Server, ask, free_port

# For the requests that the outgoing version has begun to answer.
DRAIN_SECONDS = 30.0


class ProcessPerVersion(Server):
    def __init__(self, place: Place, health_path: str) -> None:
        super().__init__(place)
        self._health_path = health_path
        self._listener = place.listen()
        self._private_port = 0

    @abstractmethod
    def _start(self, target: Target, folder: str) -> tuple[Command, int]:
        """The process, and the port on loopback where only the agent looks for it."""

    @abstractmethod
    def _promote(self, process: Command, port: int) -> None:
        """Send it the public's requests from now on."""

    def take(self, target: Target, folder: str) -> None:
        if self.target and self.target.uri == target.uri:
            self.place.try_out(target, LOOPBACK, self._private_port, target.sample_path)
            return
        candidate, port = self._start(target, folder)
        try:
            while not self.place.meanwhile(lambda: self._is_well(port)):
                if candidate.poll() is not None:
                    raise Refused(
                        f"Version {target.version} did not load: the server exited with code {candidate.exit_code}."
                    )
                self.place.pause()
            self.place.try_out(target, LOOPBACK, port, target.sample_path)
            if not self._is_well(port):
                raise Refused(f"Version {target.version} stopped answering after its first prediction.")
        except BaseException:
            candidate.stop_alone(0)
            raise
        outgoing, self.process, self._private_port = self.process, candidate, port
        self._promote(candidate, port)
        if outgoing:
            outgoing.stop_alone(DRAIN_SECONDS)

    def answers(self) -> bool:
        return self._is_well(self._private_port)

    def _is_well(self, port: int) -> bool:
        return 200 <= ask(LOOPBACK, port, self._health_path).status < 300


class Builtin(ProcessPerVersion):
    """Its processes accept from one public socket. The outgoing one hands its open connections to the next."""

    name = "builtin"

    def __init__(self, place: Place) -> None:
        super().__init__(place, f"/v1/models/{place.server.model}")
        self._program = runtime.fetch(place.node, place.server.builtin, place.work)
        self._handover = socket.socketpair()

    def _start(self, target: Target, folder: str) -> tuple[Command, int]:
        place = self.place
        with socket.create_server((LOOPBACK, 0)) as private:
            sockets = [each.fileno() for each in (self._listener, private, *self._handover)]
            argv = [place.where.python, self._program, place.server.model, str(target.version), folder]
            process = Command([*argv, *map(str, sockets)], place.where.cwd, _env(place), place.log, sockets)
            return process, private.getsockname()[1]

    def _promote(self, process: Command, port: int) -> None:
        send([process.pid], signal.SIGUSR1)


class OwnCommand(ProcessPerVersion):
    """It knows nothing of versions or handovers, so the agent stands in front of it."""

    name = "command"

    def __init__(self, place: Place) -> None:
        super().__init__(place, place.server.health_path)
        self._proxy = Proxy(self._listener)

    def _start(self, target: Target, folder: str) -> tuple[Command, int]:
        place, port = self.place, free_port()
        role = place.plan.roles[place.role]
        values = command.serving_values(place.server.model, target.version, folder, LOOPBACK, port)
        env = {**_env(place), **command.serving_env(role.env, values)}
        return Command(command.arguments(role.command, values), place.where.cwd, env, place.log), port

    def _promote(self, process: Command, port: int) -> None:
        self._proxy.lead_to(port)
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._proxy.waits_for_others() and time.monotonic() < deadline:
            time.sleep(0.02)


def _env(place: Place) -> dict[str, str]:
    # Two versions share a GPU for a while, and TensorFlow would take all of its memory for the first.
    return {"TF_FORCE_GPU_ALLOW_GROWTH": "true", **place.where.env}
