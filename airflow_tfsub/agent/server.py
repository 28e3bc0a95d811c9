"""What a service's agent needs of a server, and the requests by which it finds out whether one works."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import socket
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Callable, NamedTuple

from .node import Node
from .plan import AgentError, Plan, ServerPlan, Target
from .process import Command
from .runtime import Runtime
from .store import T

EVERY_INTERFACE, LOOPBACK = "0.0.0.0", "127.0.0.1"
# A model's first prediction may have to compile it.
TRIAL_SECONDS = 300


class Refused(AgentError):
    """A version is not fit to be served. What was served before goes on."""


class Answer(NamedTuple):
    status: int  # 0 if there was no answer
    body: bytes


@dataclass
class Place:
    """One replica's part of the plan, and what its agent lends the server."""

    node: Node
    plan: Plan
    server: ServerPlan
    role: str
    index: int
    where: Runtime
    work: str
    log: str
    pause: Callable[[], None]  # it raises when a wait should be given up
    port: int  # before the server listens, the one to take if it is free
    grpc_port: int

    @property
    def own_address(self) -> str:
        return LOOPBACK if self.server.host == EVERY_INTERFACE else self.server.host

    def listen(self, grpc: bool = False) -> socket.socket:
        fixed = (self.server.grpc_ports if grpc else self.server.ports)[self.index]
        host, port = self.server.host, fixed or (self.grpc_port if grpc else self.port)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if fixed or not port:
                problem = os.strerror(error.errno) if error.errno and error.errno > 0 else error
                field = "grpc_port" if grpc else "port"
                raise AgentError(f"Cannot listen on {host}:{port}: {problem}. Change `host` or `{field}`.") from None
            listener = socket.create_server((host, 0), family=family, backlog=1024)
        setattr(self, "grpc_port" if grpc else "port", listener.getsockname()[1])
        return listener

    def meanwhile(self, work: Callable[[], T]) -> T:
        """Do something slow, while the agent goes on looking after what is served."""
        results: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(0.2)
        while thread.is_alive():
            self.pause()
        if errors:
            raise errors[0]
        return results[0]

    def try_out(self, target: Target, host: str, port: int, path: str) -> None:
        """Make one real prediction."""
        sample = target.sample
        if not sample:
            return
        body = self.meanwhile(lambda: self.node.store(sample).read(sample))
        answer = self.meanwhile(lambda: ask(host, port, path, body, TRIAL_SECONDS))
        cure = " The request was made from its signature. If it needs real data, pass `sample`." * target.guessed
        if not 200 <= answer.status < 300:
            said = f"{answer.status}: " if answer.status else "nothing: "
            error = " ".join(_error_in(answer.body).split())[:1000].rstrip(".")
            raise Refused(f"Version {target.version} cannot predict. The server answered {said}{error}.{cure}")
        if _holds_nan(answer.body):
            raise Refused(f"Version {target.version} predicts NaN.{cure}")


class Server(ABC):
    name: str

    def __init__(self, place: Place) -> None:
        self.place = place
        self.process: Command | None = None  # the one that serves, if it is the agent's
        self.target: Target | None = None

    @abstractmethod
    def take(self, target: Target, folder: str) -> None:
        """Test it in private, and then serve it. After any exception, what was served before still is."""

    @abstractmethod
    def answers(self) -> bool:
        """Whether it serves `target` just now."""


def ask(host: str, port: int, path: str, body: bytes | None = None, seconds: float = 10) -> Answer:
    kind = "application/json" if body and body[:1] in b"{[" else "application/octet-stream"
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=seconds)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": kind} if body else {})
            response = connection.getresponse()
            return Answer(response.status, response.read())
        except (OSError, http.client.HTTPException) as error:
            return Answer(0, str(error).encode())


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _error_in(body: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"])
    return body.decode(errors="replace")


def _holds_nan(body: bytes) -> bool:
    constants: list[str] = []
    with contextlib.suppress(ValueError):
        json.loads(body, parse_constant=constants.append)
    return "NaN" in constants
