"""TensorBoard as a service's server. It reads a local mirror of the event files, since it cannot open HDFS or S3."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time

from .base import Every
from .plan import BOARD, ENDED, EXPIRED, RELEASED, Folder, Target
from .process import Command
from .proxy import Proxy
from .server import LOOPBACK, Place, Server, ask, free_port
from .store import Entry, Store, join

USUAL_PORT = 6006
MIRROR_SECONDS = 5.0
_CHUNK_BYTES = 1 << 20
# With this module there, it does without TensorFlow, which would cost seconds and half a gigabyte.
_START = """
import sys, types
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
from tensorboard.main import run_main
run_main()
"""


class Board(Server):
    name = BOARD

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._mirror = os.path.join(place.work, "events")
        self._runs: dict[str, str] = {}
        self._began, self._training_ended = time.monotonic(), 0.0
        self._training_timer = Every(1 if place.plan.shared else MIRROR_SECONDS)
        shutil.rmtree(self._mirror, ignore_errors=True)
        os.makedirs(self._mirror)
        place.port = place.port or USUAL_PORT
        # TensorBoard cannot be given a socket, and another might take the usual port while it starts.
        self._proxy, self._private_port = Proxy(place.listen()), free_port()
        argv = [place.where.python, "-c", _START, f"--logdir={self._mirror}", "--load_fast=false"]
        argv += [f"--host={LOOPBACK}", f"--port={self._private_port}"]
        self.process = Command(argv, place.work, {**place.where.env, "CUDA_VISIBLE_DEVICES": ""}, place.log)
        threading.Thread(target=self._keep_mirroring, daemon=True).start()

    def take(self, target: Target, folder: str) -> None:
        self._runs = target.runs
        while not self.answers():
            self.place.pause()
        self._proxy.lead_to(self._private_port)

    def answers(self) -> bool:
        return ask(LOOPBACK, self._private_port, "/data/environment").status == 200

    def is_over(self) -> tuple[str, str] | None:
        """A job's own ends by itself, whether or not anybody still waits for the job. This is its reason."""
        job, plan, now = self.place.server.job, self.place.plan, time.monotonic()
        if not job:
            return None
        if not self._training_ended and self._training_timer.due():
            folder = Folder(self.place.node.store(job.folder).hasty(), job.folder)
            with contextlib.suppress(OSError):
                report = folder.read_report(job.leader)
                if (report and report.stage == ENDED) or folder.store.stat(folder.failed):
                    self._training_ended = now
        if self._training_ended and now - self._training_ended >= job.keep_for:
            return RELEASED, ""
        expires = self.place.node.expires
        if (plan.lifetime and now - self._began > plan.lifetime) or (expires and time.time() > expires):
            return EXPIRED, "TensorBoard's time is up."
        return None

    def _keep_mirroring(self) -> None:
        runs: dict[str, str] = {}
        while True:
            began, before, runs = time.monotonic(), runs, self._runs
            # One label's folder may lie in another's, and what goes with it is copied again.
            for label in (label for label, uri in before.items() if runs.get(label) != uri):
                shutil.rmtree(os.path.normpath(os.path.join(self._mirror, label)), ignore_errors=True)
            for label, uri in runs.items():
                with contextlib.suppress(OSError):
                    store = self.place.node.store(uri).hasty()
                    for file in filter(lambda file: "tfevents" in file.name, store.walk(uri)):
                        _catch_up(store, uri, file, os.path.join(self._mirror, label, file.name))
            # At most a fifth of the time goes to it.
            time.sleep(max(MIRROR_SECONDS, 4 * (time.monotonic() - began)) if runs else 0.2)


def _catch_up(store: Store, uri: str, file: Entry, path: str) -> None:
    """By appending, since TensorBoard would not notice that a file was replaced."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab") as copy:
        while copy.tell() < file.size and (data := store.read(join(uri, file.name), copy.tell(), _CHUNK_BYTES)):
            copy.write(data)
