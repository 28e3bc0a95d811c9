"""Start a command, measure it and end it together with everything that it started."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import Iterable, Sequence

from .plan import AgentError

# MultiWorkerMirroredStrategy swallows SIGTERM and trains on, so SIGKILL always follows.
TERM_SECONDS = 3.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Exit codes by pid, which one command has collected for another.
_EXITED: dict[int, int] = {}


def adopt_orphans() -> None:
    """Have descendants whose parent dies become our children, so that a daemon cannot slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_orphaned(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def ancestors() -> list[str]:
    """The command lines of this process's parent, its parent and so on, as far as they can be seen."""
    lines, pid = [], os.getppid()
    while fields := _proc(pid, "stat").rpartition(")")[2].split():
        lines.append(_proc(pid, "cmdline").replace("\0", " "))
        pid = int(fields[1])
    return lines


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if os.path.isdir("/proc") else []


def _proc(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def descendants(spare: Iterable[int] = ()) -> list[int]:
    """This process's living descendants, less the trees under `spare`."""
    children: dict[int, list[int]] = {}
    for pid in set(_pids()).difference(spare):
        fields = _proc(pid, "stat").rpartition(")")[2].split()
        # A process whose main thread has exited reads as a zombie while its other threads still run.
        if fields and (fields[0] != "Z" or int(fields[17]) > 1):
            children.setdefault(int(fields[1]), []).append(pid)
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found.extend(children.get(pid, []))
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(spare: Sequence[int] = ()) -> None:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        pids = descendants(spare)
        if not pids:
            return
        send(pids, signal.SIGKILL)
        time.sleep(0.01)


def reap() -> dict[int, int]:
    """Collect every child that has exited: its exit code by pid, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            codes[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def memory_mb(pid: int, file: str, *keys: str) -> float:
    """The sum of the named lines of /proc/<pid>/<file>."""
    lines = (line.split() for line in _proc(pid, file).splitlines())
    return sum(int(fields[1]) for fields in lines if fields and fields[0].rstrip(":") in keys) / 1024


def files_being_written() -> set[str]:
    """The files that any visible process holds open for writing."""
    found = set()
    for pid in _pids():
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    flags = _proc(pid, f"fdinfo/{descriptor}").partition("flags:")[2].split()
                    if flags and int(flags[0], 8) & (os.O_WRONLY | os.O_RDWR):
                        found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return found


def memory_above(limit_mb: float, mapped: bool = False) -> float | None:
    """What all descendants use, if that is over the limit. Mapped files count only with `mapped`, as on YARN."""
    pids = descendants()
    kinds = ("VmRSS", "VmRSS") if mapped else ("RssAnon", "VmRSS")
    resident = {pid: memory_mb(pid, "status", kinds[0]) or memory_mb(pid, "status", kinds[1]) for pid in pids}
    used = sum(resident.values())
    if used > limit_mb and not mapped:
        # Forked data loaders share pages, which the quick sum counts once for each.
        used = sum(memory_mb(pid, "smaps_rollup", "Pss_Anon") or resident[pid] for pid in pids)
    return used if used > limit_mb else None


class Command:
    """A child of the agent. For `stop`, every descendant of the agent counts as part of it."""

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str], log: str, keep: Sequence[int] = ()) -> None:
        self.exit_code: int | None = None
        with open(log, "ab") as output:
            try:
                self._popen = subprocess.Popen(
                    argv,
                    cwd=cwd,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    pass_fds=keep,
                )
            except FileNotFoundError:
                raise AgentError(f"{argv[0]}: command not found") from None
        self.pid = self._popen.pid
        _EXITED.pop(self.pid, None)

    def poll(self) -> int | None:
        _EXITED.update(reap())
        self.exit_code = self._popen.returncode = _EXITED.pop(self.pid, self.exit_code)
        return self.exit_code

    def stop_alone(self, patience: float) -> None:
        """End its process group, and spare the agent's other commands."""
        deadline = time.monotonic() + patience
        send([-self.pid], signal.SIGTERM)
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        send([-self.pid], signal.SIGKILL)

    def stop(self, patience: float = TERM_SECONDS) -> None:
        deadline = time.monotonic() + patience
        send(descendants() or ([-self.pid] if self.poll() is None else []), signal.SIGTERM)
        while (self.poll() is None or descendants()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if self.poll() is None:
            send([-self.pid], signal.SIGKILL)
        kill_descendants()
        deadline = time.monotonic() + 10
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
