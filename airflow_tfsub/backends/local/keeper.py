"""The small process that stands in for a cluster: it starts one launch's agents and records how they end.

It leaves its parent's session, so that it outlives the task that submitted it. It holds a lock for as long as it
lives, which unlike a process id cannot be mistaken for another's.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from typing import IO, Any

from airflow_tfsub.agent import process
from airflow_tfsub.agent.files import FileStore

REQUEST, STATUS, LOCK, CANCEL = "request.json", "status.json", "keeper.lock", "cancel"
# Time for an agent to stop its command and copy a last checkpoint.
STOP_SECONDS = 15.0
LONGEST_RESTART_DELAY = 30.0


class Keeper:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        with open(os.path.join(folder, REQUEST), encoding="utf-8") as file:
            self._request = json.load(file)
        self._status: dict[str, Any] = {"pid": os.getpid(), "host": os.uname().nodename, "replicas": {}}
        self._running: dict[int, tuple[str, subprocess.Popen[bytes], float]] = {}
        self._due = dict.fromkeys(self._request["replicas"], 0.0)
        self._delays: dict[str, float] = {}
        self._signalled = False

    def start(self) -> None:
        process.adopt_orphans()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        # Written before anything runs, so that a second keeper never starts the same launch again.
        self._save()

    def keep(self) -> None:
        kill_at = None
        while self._running or self._due:
            now = time.monotonic()
            if kill_at is None and self._must_stop():
                kill_at = now + STOP_SECONDS
                self._due.clear()
                self._save(cancelled=not self._signalled, stopped=True)
                process.send(self._running, signal.SIGTERM)
            if kill_at is not None and now > kill_at:
                process.send(self._running, signal.SIGKILL)
            for name in [name for name, due in self._due.items() if due <= now]:
                self._start(name)
            self._collect(restart=self._request["restart"] and kill_at is None)
            time.sleep(0.1 if self._request["restart"] else 0.02)
        process.kill_descendants()
        process.reap()
        self._save(ended=True)

    def _must_stop(self) -> bool:
        try:
            return self._signalled or CANCEL in os.listdir(self._folder)
        except OSError as error:
            # With its folder deleted, nobody could find this launch again. Any other fault may pass.
            return isinstance(error, FileNotFoundError)

    def _start(self, name: str) -> None:
        del self._due[name]
        replica, work = self._request["replicas"][name], os.path.join(self._folder, name)
        try:
            os.makedirs(work, exist_ok=True)
            with open(work + ".out", "ab") as output:
                env = {**os.environ, **replica["env"]}
                agent = subprocess.Popen(replica["argv"], cwd=work, env=env, stdout=output, stderr=output)
        except OSError as error:
            self._status["replicas"][name] = {"exit_code": 127, "reason": f"cannot start its agent: {error}"}
        else:
            self._running[agent.pid] = (name, agent, time.monotonic())
            self._status["replicas"][name] = {"pid": agent.pid}
        self._save()

    def _collect(self, restart: bool) -> None:
        for pid, code in process.reap().items():
            if pid not in self._running:
                continue
            name, agent, began = self._running.pop(pid)
            agent.returncode = code
            # An agent that was killed leaves its command behind.
            process.kill_descendants(spare=list(self._running))
            self._status["replicas"][name] = {"exit_code": code}
            self._save()
            if restart:
                steady = time.monotonic() - began > 2 * LONGEST_RESTART_DELAY
                delay = 1.0 if steady else min(2 * self._delays.get(name, 0.5), LONGEST_RESTART_DELAY)
                self._delays[name], self._due[name] = delay, time.monotonic() + delay

    def _save(self, **changes: bool) -> None:
        first = not self._status.get("saved")
        self._status.update(changes, saved=True)
        try:
            if os.path.isdir(self._folder):
                FileStore().write_json(os.path.join(self._folder, STATUS), self._status)
        except OSError:
            # A full disk must not leave the replicas without their keeper.
            if first:
                raise


def _lock(folder: str) -> IO[str] | None:
    """None if another keeper has this launch, or has had it."""
    lock = open(os.path.join(folder, LOCK), "a")  # noqa: SIM115 - held until the process ends
    while not os.path.exists(os.path.join(folder, STATUS)):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
        else:
            return None if os.path.exists(os.path.join(folder, STATUS)) else lock
    return None


def main(folder: str) -> int:
    """Return once the launch can be observed, and leave a child behind to keep it."""
    waiting, ready = os.pipe()
    if os.fork():
        os.close(ready)
        os.read(waiting, 1)
        return 0 if os.path.exists(os.path.join(folder, STATUS)) else 1
    lock = _lock(folder)
    if lock:
        keeper = Keeper(folder)
        keeper.start()
        os.close(ready)
        keeper.keep()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
