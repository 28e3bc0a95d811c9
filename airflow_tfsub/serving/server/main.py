"""The zipapp's entry: `python server.pyz NAME VERSION FOLDER PUBLIC PRIVATE HANDOVER_IN HANDOVER_OUT`.

The last four are sockets' descriptors. One process serves one version, at first only on the private socket. SIGUSR1
makes it serve the public too, and after SIGTERM it finishes what it has begun and hands its connections on.
"""

from __future__ import annotations

import array
import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time

from .handler import IDLE_SECONDS, Handler
from .model import Model, gist


class Doors:
    def __init__(self, model: Model, descriptors: list[int]) -> None:
        self._model = model
        self._public, self._private, self._handed_in, self._handed_out = (socket.socket(fileno=n) for n in descriptors)
        # It becomes readable for all threads at once, and stays so.
        self._leaving, self._leave = os.pipe()

    def serve(self) -> None:
        signals, wakeup = socket.socketpair()
        # The outgoing version may be quicker to take what both have seen.
        for each in (wakeup, self._public, self._handed_in):
            each.setblocking(False)
        signal.set_wakeup_fd(wakeup.fileno())
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        watched = [signals, self._private]
        while True:
            for door in select.select(watched, [], [])[0]:
                if door is not signals:
                    self._let_in(door)
                elif signals.recv(1)[0] == signal.SIGUSR1:
                    watched = [signals, self._private, self._public, self._handed_in]
                    print(f"{self._model.name} version {self._model.version} is in service", flush=True)
                else:
                    os.write(self._leave, b".")
                    return

    def _let_in(self, door: socket.socket) -> None:
        try:
            if door is self._handed_in:
                rights = door.recvmsg(1, socket.CMSG_LEN(4))[1]
                client = socket.socket(fileno=array.array("i", rights[0][2])[0])
            else:
                client = door.accept()[0]
            threading.Thread(target=self._talk, args=(client,)).start()
        except BlockingIOError:
            pass
        except (OSError, IndexError, RuntimeError):
            # Out of descriptors or threads, for now.
            time.sleep(0.1)

    def _talk(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            handler, waiting = Handler(client, self._model), select.poll()
            for each in (client.fileno(), self._leaving):
                waiting.register(each, select.POLLIN)
            with contextlib.closing(handler):
                while not handler.close_connection:
                    if not handler.has_read_ahead():
                        ready = dict(waiting.poll(IDLE_SECONDS * 1000))
                        if self._leaving in ready:
                            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [client.fileno()]))
                            self._handed_out.sendmsg([b"."], [rights])
                        if self._leaving in ready or not ready:
                            return
                    handler.handle_one_request()


def main() -> int:
    name, version, folder, *descriptors = sys.argv[1:]
    try:
        model = Model(name, int(version), folder)
    except Exception as error:
        print(f"{name} version {version} did not load: {type(error).__name__}: {gist(error)}", flush=True)
        return 1
    Doors(model, list(map(int, descriptors))).serve()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            thread.join()
    # TensorFlow takes a second to tidy up what the system frees anyway.
    os._exit(0)
