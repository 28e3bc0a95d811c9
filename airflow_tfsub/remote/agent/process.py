"""Start a command, measure it and end it together with everything that it started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import select
import signal
import sys
from subprocess import DEVNULL, Popen
from typing import Iterable, Sequence

from airflow_tfsub.remote.fs.retry import wait_until
from airflow_tfsub.remote.protocol.errors import AgentError

# MultiWorkerMirroredStrategy swallows SIGTERM and trains on, so SIGKILL always follows.
TERM_SECONDS = 3.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# As /proc/net/tcp writes them: a state, and 127.0.0.0/8, the same within IPv6, or ::1.
_TCP_LISTEN, _LOOPBACK = "0A", re.compile(r"(0{16}FFFF0000)?\w{6}7F|0{25}10{6}")
# Exit codes by pid, since polling one command reaps the others too.
_EXITED: dict[int, int] = {}


def adopt_orphans() -> None:
    """Have descendants whose parent dies become our children, so that a daemon cannot slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_orphaned(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def ancestors() -> list[str]:
    """Return the command lines of this process's parent, its parent and so on, as far as they are visible."""
    lines, pid = [], os.getppid()
    while fields := _read_proc(pid, "stat").rpartition(")")[2].split():
        lines.append(_read_proc(pid, "cmdline").replace("\0", " "))
        pid = int(fields[1])
    return lines


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if os.path.isdir("/proc") else []


def _read_proc(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def descendants(spare: Iterable[int] = ()) -> list[int]:
    """Return this process's living descendants, except for the trees under `spare`."""
    children: dict[int, list[int]] = {}
    for pid in set(_pids()).difference(spare):
        fields = _read_proc(pid, "stat").rpartition(")")[2].split()
        # A process whose main thread has exited reads as a zombie while its other threads still run.
        if fields and (fields[0] != "Z" or int(fields[17]) > 1):
            children.setdefault(int(fields[1]), []).append(pid)
    pids = list(children.get(os.getpid(), []))
    for pid in pids:
        pids.extend(children.get(pid, []))
    return pids


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(spare: Sequence[int] = ()) -> None:
    """Kill this process's descendants, except for the trees under `spare`, until none is left."""

    def kill_remaining() -> bool:
        send(pids := descendants(spare), signal.SIGKILL)
        return not pids

    wait_until(kill_remaining, 10, 0.01)


def reap() -> dict[int, int]:
    """Collect every child that has exited, and return the exit codes by pid, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            codes[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def memory_mb(pid: int, file: str, *keys: str) -> float:
    """Return the sum of the named lines of /proc/<pid>/<file>."""
    lines = (line.split() for line in _read_proc(pid, file).splitlines())
    return sum(int(fields[1]) for fields in lines if fields and fields[0].rstrip(":") in keys) / 1024


def cpu_seconds_of_descendants() -> float:
    """Return the CPU time of the living descendants, and of the children that they have collected."""
    stats = (_read_proc(pid, "stat").rpartition(")")[2].split() for pid in descendants())
    return sum(int(ticks) for fields in stats for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


def files_being_written() -> set[str]:
    """Return the files that any visible process holds open for writing."""
    paths = set()
    for pid in _pids():
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    flags = _read_proc(pid, f"fdinfo/{descriptor}").partition("flags:")[2].split()
                    if flags and int(flags[0], 8) & (os.O_WRONLY | os.O_RDWR):
                        paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths


def public_ports(session: int) -> list[int]:
    """Return the TCP ports beyond loopback on which the descendants in one session listen."""
    sockets = set()
    for pid in descendants():
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd") if os.getsid(pid) == session else ():
                with contextlib.suppress(OSError):
                    sockets.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    rows = [line.split() for name in ("net/tcp", "net/tcp6") for line in _read_proc(os.getpid(), name).splitlines()[1:]]
    addresses = [row[1].split(":") for row in rows if row[3] == _TCP_LISTEN and f"socket:[{row[9]}]" in sockets]
    return sorted({int(port, 16) for host, port in addresses if not _LOOPBACK.fullmatch(host)})


def memory_above(limit_mb: float, mapped: bool = False) -> float | None:
    """Return the MB that all descendants use, if over the limit. Mapped files count only with `mapped`, as on YARN."""
    pids = descendants()
    key = "VmRSS" if mapped else "RssAnon"
    resident = {pid: memory_mb(pid, "status", key) or memory_mb(pid, "status", "VmRSS") for pid in pids}
    used = sum(resident.values())
    if used > limit_mb and not mapped:
        # Forked data loaders share pages, which the quick sum counts once for each.
        used = sum(memory_mb(pid, "smaps_rollup", "Pss_Anon") or resident[pid] for pid in pids)
    return used if used > limit_mb else None


class SignalSleeper:
    """A sleep that ends as soon as a signal arrives or a child exits. Make it in the main thread."""

    def __init__(self) -> None:
        self._signals, written_by_python = os.pipe()
        os.set_blocking(written_by_python, False)
        signal.set_wakeup_fd(written_by_python, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.siginterrupt(signal.SIGCHLD, False)

    def sleep(self, seconds: float) -> None:
        if select.select([self._signals], [], [], seconds)[0]:
            os.read(self._signals, 4096)


class Subprocess:
    """A child of the agent. For `stop`, every descendant of the agent counts as part of it."""

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str], log: str, keep: Sequence[int] = ()) -> None:
        self.exit_code: int | None = None
        with open(log, "ab") as out:
            try:
                self._popen = Popen(
                    argv, cwd=cwd, env=env, stdin=DEVNULL, stdout=out, stderr=out, start_new_session=True, pass_fds=keep
                )
            except FileNotFoundError:
                raise AgentError(f"{argv[0]}: command not found") from None
        self.pid = self._popen.pid
        _EXITED.pop(self.pid, None)

    def poll(self) -> int | None:
        _EXITED.update(reap())
        self.exit_code = self._popen.returncode = _EXITED.pop(self.pid, self.exit_code)
        return self.exit_code

    def stop_alone(self, grace_seconds: float) -> None:
        """End its process group, and spare the agent's other commands."""
        send([-self.pid], signal.SIGTERM)
        wait_until(lambda: self.poll() is not None, grace_seconds)
        send([-self.pid], signal.SIGKILL)

    def stop(self, grace_seconds: float = TERM_SECONDS) -> None:
        """End every descendant of the agent: with SIGTERM, and after `grace_seconds` with SIGKILL."""
        send(descendants() or ([-self.pid] if self.poll() is None else []), signal.SIGTERM)
        wait_until(lambda: self.poll() is not None and not descendants(), grace_seconds)
        if self.poll() is None:
            send([-self.pid], signal.SIGKILL)
        kill_descendants()
        wait_until(lambda: self.poll() is not None, 10, 0.01)
