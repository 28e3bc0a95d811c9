"""What a service's replica needs only in a pod."""

from __future__ import annotations

import contextlib
import socket
import threading

from .plan import Target
from .proxy import Proxy
from .server import LOOPBACK, Place, Server, ask

# Where the agent stands in front of an image's own server.
PROXY_PORT = 2223
# Clients connect anew this often, so that they have left a pod before it is replaced.
CONNECTION_SECONDS = 2.0


class Readiness:
    """The cluster sends requests to a replica for as long as this port is open."""

    def __init__(self) -> None:
        self._listener: socket.socket | None = None

    def set(self, ready: bool, port: int) -> None:
        if ready and not self._listener:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._listener = socket.create_server(("", port), family=family, dualstack_ipv6=both)
            threading.Thread(target=_take_probes, args=(self._listener,), daemon=True).start()
        elif self._listener and not ready:
            # A close alone would not wake the thread, and the port would stay open.
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            self._listener = None


def _take_probes(listener: socket.socket) -> None:
    while listener.fileno() >= 0:
        with contextlib.suppress(OSError):
            listener.accept()[0].close()


class EntryPoint(Server):
    """An image's own server, in a container beside the agent's. Another version takes another launch."""

    name = "image"

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._own_port, place.port = place.server.ports[place.index], PROXY_PORT
        self._proxy = Proxy(socket.create_server(("", PROXY_PORT), backlog=1024), CONNECTION_SECONDS)

    def take(self, target: Target, folder: str) -> None:
        while not self.answers():
            self.place.pause()
        self.place.try_out(target, LOOPBACK, self._own_port, target.sample_path)
        self._proxy.lead_to(self._own_port)

    def answers(self) -> bool:
        return 200 <= ask(LOOPBACK, self._own_port, self.place.server.health_path).status < 300
