"""Helpers for tests that run real processes."""

import atexit
import contextlib
import json
import os
import re
import shutil
import socket
import textwrap
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
import zipfile
from pathlib import Path

import psutil
import pytest

from airflow_tfsub.jobs.cleanup import wait_for_deletions
from airflow_tfsub.jobs.identity import TaskKey, TaskTry
from airflow_tfsub.jobs.kinds.train import TRAIN
from airflow_tfsub.jobs.monitor import JobMonitor
from airflow_tfsub.jobs.paths import attempt_folder
from airflow_tfsub.jobs.planning import prepare_job
from airflow_tfsub.jobs.submission import start
from airflow_tfsub.maintenance.doctor import FAILED, run_checks
from airflow_tfsub.release.warm_start import with_warm_start
from airflow_tfsub.remote.agent.platforms import shim
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.spec.job_rules import parse_job
from airflow_tfsub.spec.readers.job_file import load_job
from airflow_tfsub.storage.tokens import TokenFile

# `begin` and `show` in serving.py give each service this token beforehand, in place of a generated one.
TOKEN = "the-token-of-the-tests"
ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")
DIGITS = ROOT / "dags" / "digits"
# The same model and flags as the example's, in a loop of its own under MultiWorkerMirroredStrategy.
CUSTOM_LOOP = Path(__file__).with_name("custom_loop")
DIGITS_COMMAND = (
    "python train.py --data %input_path% --checkpoints %checkpoint_path% --logs %log_dir% --export %saved_model_path%"
)
# What every script given to `Jobs` can use.
PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
E = os.environ
ME, ATTEMPT = E["TFSUB_JOB_NAME"] + "-" + E["TFSUB_TASK_INDEX"], int(E["TFSUB_ATTEMPT"])
def path(name): return pathlib.Path(E["TFSUB_" + name.upper()])
def wait_for(file):
    while not os.path.exists(file): time.sleep(0.02)
"""


def eventually(check, seconds=120, interval=0.05):
    """The first true value of `check()`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(interval)
    return value


def processes_with(text):
    """Return the live processes with a variable that starts as in "NAME=value". Each has `info["environ"]`."""
    found = []
    for pid in psutil.pids():
        # Tests ask this many times a second, and parsing every process's variables would keep a core busy.
        with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb") as file:
            if os.fsencode(f"\0{text}") in b"\0" + file.read():
                process = psutil.Process(pid)
                process.info = {"environ": process.environ()}
                found += [process] if text.partition("=")[0] in process.info["environ"] else []
    return found


def processes(workspace):
    """Return every live process that was launched from this workspace, found without our own records."""
    return processes_with(f"TFSUB_LAUNCH={workspace}/")


def take_down(cluster):
    wait_for_deletions()
    backend = cluster.backend
    for name in backend.list():
        backend.cancel(name)
    for name in backend.list():
        eventually(lambda name=name: backend.describe(name).gone, 60, cluster.poll_interval)
        backend.delete(name)
    eventually(lambda: not processes(cluster.workspace.uri), 60)


def reserved_port():
    """A server may bind it, with SO_REUSEADDR, but none that asks for a free port gets it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]


def lacking(why):
    """A tool that a contributor may not have, and CI must."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def http(url, body=None, headers=None, method=None):
    """The status and the parsed answer."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def bearer(token=TOKEN):
    return {"Authorization": f"Bearer {token}"}


def token_of(cluster, name, folder="services"):
    """The token that a service has generated, or with folder="jobs" a job's TensorBoard. None if there is none."""
    tokens = TokenFile(cluster.workspace, join(getattr(cluster.workspace, folder), name)).load()
    return tokens and tokens.token


def last_loss(url, run, token=TOKEN):
    """As a TensorBoard shows it; None while it does not."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        query = urllib.parse.urlencode({"tag": "loss", "run": run})
        return http(f"{url.rstrip('/')}/data/plugin/scalars/scalars?{query}", headers=bearer(token))[1][-1][2]
    return None


def make_wheel(folder, name, version="1.0", requires=(), tag="py3-none-any", source="", script=None):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}/__init__.py": f"__version__ = {version!r}\n{source}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({f"{info}/entry_points.txt": f"[console_scripts]\n{script} = {name}:main\n"} if script else {}),
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in [*files, f"{info}/RECORD"]))
    return path


def copy_of(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / f"{source.name}-{uuid.uuid4().hex[:6]}"))


class Run:
    """A job, and the lines that its task's log would hold."""

    def __init__(self, job):
        self.job = job
        self.lines = []
        self._monitor = JobMonitor(job, self.lines.append)

    @property
    def log(self):
        return "\n".join(self.lines)

    def wait(self):
        self.result = self._monitor.wait()
        return self

    def until(self, what):
        """Follow the job until its log holds a text, or a function returns true."""
        holds = what if callable(what) else lambda: what in self.log

        def seen():
            ended, so = self._monitor.poll(), holds()
            assert so or not ended, f"the job ended without {what!r}:\n{self.log}"
            return so

        eventually(seen, 240, self.job.cluster.poll_interval)
        return self

    def assert_shows_curve(self, name, value):
        """In the job's TensorBoard, as the last point of the scalar "loss"."""
        url = re.search(r"TensorBoard is at (\S+)", self.log)[1]
        self.until(lambda: last_loss(url, name, self.token) == value)

    @property
    def token(self):
        return token_of(self.job.cluster, self.job.name, "jobs")

    def said(self, replica):
        return [line.partition("] ")[2] for line in self.lines if line.startswith(f"[{replica}] ")]

    def report(self, replica):
        cluster = self.job.cluster
        folder = attempt_folder(cluster, self.job.name, self.job.load().attempt)
        return LaunchDir(cluster.workspace.store, folder).read_report(replica)

    def pid(self, replica):
        """The script may speak before its agent has reported it."""
        return eventually(lambda: self.report(replica).pid)


class Jobs:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder

    def start(self, script=None, *, run_id=None, this_try=None, submit=True, **arguments):
        """`script` is Python source that becomes the job's code and command."""
        if script is not None:
            code = self.folder / f"code-{uuid.uuid4().hex[:6]}"
            code.mkdir()
            (code / "script.py").write_text(PRELUDE + textwrap.dedent(script))
            arguments = {"code": str(code), "command": "python script.py", **arguments}
        return self.start_spec(self._spec(arguments), run_id, this_try, submit)

    def start_file(self, path):
        return self.start_spec(load_job(str(path))[0])

    def start_spec(self, spec, run_id=None, this_try=None, submit=True, kind=TRAIN):
        origin = TaskKey("test", "dag", run_id or uuid.uuid4().hex, "train")

        def prepare():
            return with_warm_start(self.cluster.workspace, prepare_job(self.cluster, spec, str(self.folder), kind))

        job = start(self.cluster, origin, this_try or TaskTry("try"), prepare)
        if submit:
            job.reconcile()
        return Run(job)

    def prepare(self, **arguments):
        """All that comes before a launch."""
        return prepare_job(self.cluster, self._spec(arguments), str(self.folder))

    def _spec(self, arguments):
        return parse_job({"resources": "memory=2G,vcores=0.02", **arguments}, str(self.folder))

    def run(self, script=None, **arguments):
        return self.start(script, **arguments).wait()

    def processes(self):
        return processes(self.cluster.workspace.uri)

    def assert_nothing_runs(self):
        """A shim that has written its last status may need a moment more to exit; nothing else may."""
        assert all(is_shim(each) or not _command_line(each) for each in self.processes())
        eventually(lambda: not self.processes(), 10)


def is_shim(process):
    return shim.__name__ in _command_line(process)


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def ailments(cluster):
    """What `tfsub doctor` would say of the checks that fail."""
    return {each.check: each.text for each in run_checks(cluster) if each.outcome == FAILED}
