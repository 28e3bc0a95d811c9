"""The backend contract, met with processes on this machine."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from airflow_tfsub.agent.files import FileStore
from airflow_tfsub.agent.server import LOOPBACK
from airflow_tfsub.agent.store import scheme_of
from airflow_tfsub.backends import probe
from airflow_tfsub.backends.contract import Backend, BaseEnvironment, Launch, Observation, ReplicaStatus, State
from airflow_tfsub.backends.local import keeper
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.spec.base import Spec
from airflow_tfsub.spec.settings import airflow_home
from airflow_tfsub.spec.software import Flag, Text, absolute
from airflow_tfsub.storage.stores import Stores
from airflow_tfsub.storage.workspace import Workspace

# Every process of a launch inherits this, which finds them when their keeper has been killed.
MARKER = "TFSUB_LAUNCH"


class Options(Spec):
    python: Text | None = None
    enforce_memory: Flag = True


def connect(given: Mapping[str, Any], default_workspace: str, stores: Stores) -> tuple[Backend, Workspace]:
    # Airflow's form hides these for this type, but a connection that was another before may still hold them.
    fields = {
        name: value for name, value in given.items() if name not in ("host", "port", "prefix", "login", "password")
    }
    root = absolute(str(fields.pop("workspace", default_workspace)), airflow_home())
    if scheme_of(root) != "file":
        raise SpecError(f"workspace: local jobs need a folder on this machine, not {root}.")
    return LocalBackend(os.path.join(root, "local"), Options.parse(fields)), Workspace(root, stores)


class LocalBackend(Backend):
    poll_interval = 0.1
    longest_rest = 2.0
    one_machine = True
    service_host = LOOPBACK

    def __init__(self, root: str, options: Options) -> None:
        self._root = root
        self.python = options.python or sys.executable
        self._files = FileStore()
        self.enforce_memory = options.enforce_memory

    def render(self, launch: Launch) -> dict[str, Any]:
        env = {"TFSUB_AGENT_HOST": LOOPBACK, "TFSUB_AGENT_CACHE": os.path.join(self._root, "cache")}
        replicas = {}
        gpus = _gpus()
        for role, wanted in launch.roles.items():
            for index in range(wanted.replicas):
                own, gpus = gpus[: wanted.resources.gpu], gpus[wanted.resources.gpu :]
                replicas[f"{role}-{index}"] = {
                    "argv": [launch.python or self.python, "-I", launch.agent, launch.plan, role, str(index)],
                    # TensorFlow takes all the memory of every GPU that it sees.
                    "env": {**env, "CUDA_VISIBLE_DEVICES": ",".join(own)},
                }
        return {"name": launch.name, "labels": dict(launch.labels), "restart": launch.service, "replicas": replicas}

    def submit(self, launch: Launch) -> None:
        if os.path.exists(self._path(launch.name, keeper.STATUS)):
            return
        self._interpreter(launch.python)
        folder = self._path(launch.name)
        self._files.write_json(self._path(launch.name, keeper.REQUEST), self.render(launch))
        # Airflow's variables hold its connections and keys, which are not the script's business.
        env = {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith("AIRFLOW")}
        with open(os.path.join(folder, "keeper.out"), "ab") as output:
            started = subprocess.run(
                [sys.executable, "-m", keeper.__name__, folder],
                cwd="/",
                env={**env, MARKER: folder},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                timeout=120,
            )
        if started.returncode:
            raise Unavailable(f"The process that keeps local jobs did not start: {self.logs(launch.name, 'keeper')}")

    def observe(self, name: str) -> Observation:
        # In this order, because a keeper writes its last status before it lets go of the lock.
        kept = self._is_kept(name)
        status = self._files.read_json(self._path(name, keeper.STATUS))
        if status is None:
            return Observation(State.MISSING)
        ended = status.get("ended", False)
        if not kept and not ended:
            if self._is_kept(name):
                return self.observe(name)
            # Agents need no keeper to finish their work.
            ended = not self._processes(name)
        replicas = {}
        for replica, seen in status["replicas"].items():
            state = State.ENDED if ended or "exit_code" in seen else State.RUNNING
            replicas[replica] = ReplicaStatus(state, status["host"], seen.get("exit_code"), seen.get("reason"))
        lost = ended and not status.get("ended")
        reason = "its processes were killed, or the machine restarted" if lost else None
        cancelled = status.get("cancelled", False) or (lost and os.path.exists(self._path(name, keeper.CANCEL)))
        return Observation(State.ENDED if ended else State.RUNNING, replicas, reason, cancelled)

    def logs(self, name: str, replica: str) -> str:
        return self._files.tail(self._path(name, f"{replica}.out"), 8192).decode(errors="replace")

    def cancel(self, name: str, failed: bool = False) -> None:
        try:
            with open(self._path(name, keeper.CANCEL), "a"):
                pass
        except FileNotFoundError:
            return
        if not self._is_kept(name):
            for found in self._processes(name):
                with contextlib.suppress(psutil.Error):
                    found.kill()

    def remove(self, name: str) -> None:
        if self.observe(name).gone:
            self._files.delete(self._path(name))

    def launches(self) -> dict[str, Mapping[str, str]]:
        names = [entry.name for entry in self._files.entries(self._path(""))]
        requests = {name: self._files.read_json(self._path(name, keeper.REQUEST)) for name in names}
        return {name: request["labels"] for name, request in requests.items() if request}

    def probe(self, python: str | None, image: str | None) -> BaseEnvironment:
        interpreter = self._interpreter(python)
        key = hashlib.sha256(f"{interpreter} {os.environ.get('PYTHONPATH')}".encode()).hexdigest()[:20]
        memo = os.path.join(self._root, "probes", f"{key}.json")
        answer = self._files.read_json(memo)
        # Installing or removing a package changes its folder's time.
        if not answer or any(_modified(folder) != when for folder, when in answer["folders"].items()):
            done = subprocess.run([interpreter, "-c", probe.SCRIPT], capture_output=True, text=True, timeout=120)
            if done.returncode:
                raise SpecError(f"python: {interpreter} is not a working Python 3.8 or later: {done.stderr[-300:]}")
            answer = probe.parse(done.stdout)
            self._files.write_json(memo, answer)
        return probe.describe(answer)

    def sees(self, uri: str) -> bool:
        return scheme_of(uri) == "file"

    def stages(self, uri: str) -> bool:
        return self.sees(uri)

    def checks(self) -> dict[str, Callable[[], str]]:
        def python() -> str:
            base = self.probe(None, None)
            tensorflow = base.packages.get("tensorflow") or base.packages.get("tensorflow-cpu")
            has = f"TensorFlow {tensorflow}" if tensorflow else "no TensorFlow unless `requirements` name it"
            return f"Replicas get Python {base.python_version}, with {has}."

        return {"python": python}

    def unhonoured(self, launch: Launch) -> list[str]:
        roles = launch.roles.values()
        given = {
            "image": any(role.image for role in roles),
            "queue": launch.queue,
            "scheduler": launch.scheduler,
            "gang": launch.gang,
            "yarn": launch.yarn.model_dump(exclude_defaults=True)
            or any(role.placement.model_dump(exclude_defaults=True) for role in roles),
            "kubernetes": launch.has_pod_settings,
            "dns_name": launch.front and launch.front.chosen,
            "ingress": launch.front and launch.front.ingress,
            **{f"files: {place}": True for place in launch.mounted},
            **{name: count for role in roles for name, count in role.resources.extended},
        }
        notes = [f"{name} has no effect on a local connection." for name, value in given.items() if value]
        wanted, have = sum(role.replicas * role.resources.gpu for role in roles), len(_gpus())
        if wanted > have:
            notes.append(f"{wanted} GPUs are asked for and this machine has {have}, so some replicas use the CPU.")
        return notes

    def _interpreter(self, python: str | None) -> str:
        wanted = python or self.python
        found = shutil.which(wanted)
        if not found or (os.sep in wanted and not os.path.isabs(wanted)):
            raise SpecError(f'python: "{wanted}" is not a program on this machine. Give its full path.')
        return found

    def _path(self, name: str, *more: str) -> str:
        return os.path.join(self._root, "launches", name, *more)

    def _is_kept(self, name: str) -> bool:
        try:
            with open(self._path(name, keeper.LOCK)) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _processes(self, name: str) -> list[psutil.Process]:
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get(MARKER) == self._path(name)]


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [device for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if device not in ("", "-1")]
    return [str(index) for index in range(len(glob.glob("/dev/nvidia[0-9]*")))]


def _modified(path: str) -> float | None:
    found = FileStore().stat(path)
    return found.modified if found else None
