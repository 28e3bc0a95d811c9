"""What the agents of jobs and of services share: the report, the log, signals and the memory limit."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import threading
import time
import traceback
from abc import ABC, abstractmethod
from typing import Any

from . import process
from .echo import echoing
from .node import Node
from .plan import (
    AGENT_FAILED,
    ENDED,
    OUT_OF_MEMORY,
    STOPPED,
    STOPPED_EXIT,
    UNFIT,
    AgentError,
    Folder,
    Plan,
    Report,
    Unfit,
)

HEARTBEAT_SECONDS = 5.0
LAST_WORDS_SECONDS = 15
_CHUNK_BYTES = 1 << 20


class Halt(BaseException):
    """End the replica for a reason of the agent's own."""

    def __init__(self, reason: str, message: str = "") -> None:
        self.reason = reason
        self.message = message


class Every:
    """A timer that is due at most once in so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = 0.0

    def reset(self) -> None:
        self._next = time.monotonic() + self._seconds

    def due(self) -> bool:
        due = time.monotonic() >= self._next
        if due:
            self.reset()
        return due


class Agent(ABC):
    def __init__(self, node: Node, plan: Plan, role: str, index: int) -> None:
        self.node, self.plan, self.role, self.index = node, plan, role, index
        self.name = f"{role}-{index}"
        self.work = os.getcwd()
        self.store = node.store(plan.folder)
        self.folder = Folder(self.store, plan.folder)
        # For what is done again and again. Waiting for one such request would hold up all the others.
        self.hasty = Folder(self.store.hasty(), plan.folder)
        self.report = Report(host=node.host, began=time.time())
        self._reporting = threading.Lock()
        self.command: process.Command | None = None
        self._told_to_stop = False
        self._stopped_for = Halt(STOPPED)
        self._memory_timer = Every(0.5)
        shared_log = self.store.local_path(self.folder.log(self.name)) if plan.shared else None
        self.log = shared_log or os.path.join(node.logs or self.work, "output.log")
        os.makedirs(os.path.dirname(self.log), exist_ok=True)
        # It stays open, since a cluster may remove a killed replica's folder before the last lines are shipped.
        self._log_file = open(self.log, "a+b", buffering=0)  # noqa: SIM115
        self._shipped = None if shared_log else self._log_file.tell()
        self._shipped_to: int | None = None

    @abstractmethod
    def work_until_done(self) -> None: ...

    @abstractmethod
    def wind_up(self) -> None:
        """Runs when the command has ended or has been stopped, before the last report."""

    def run(self) -> int:
        process.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        with echoing(self._log_file.fileno()) if self.node.echo else contextlib.nullcontext():
            for step in (self._begin, self._stop_command, self.wind_up):
                try:
                    step()
                except Halt as halt:
                    self._note(halt.reason, halt.message)
                except Exception as error:
                    expected = isinstance(error, (AgentError, OSError))
                    reason = UNFIT if isinstance(error, Unfit) else AGENT_FAILED
                    self._note(reason, str(error) if expected else traceback.format_exc())
        if self.node.last_words:
            self.node.last_words(self.report)
        self._ship_last_lines()
        peak = process.memory_mb(os.getpid(), "status", "VmHWM") or process.memory_mb(os.getpid(), "status", "VmRSS")
        self.tell(stage=ENDED, ended_at=self.report.ended_at or time.time(), agent_memory_mb=round(peak, 1))
        return 0 if self.report.ended_well else STOPPED_EXIT if self.report.reason == STOPPED else 1

    def tell(self, **changes: Any) -> None:
        with self._reporting:
            self.report = dataclasses.replace(self.report, heartbeat=time.time(), **changes)
            self.store.write_json(self.folder.report(self.name), dataclasses.asdict(self.report))

    def beat(self) -> None:
        with self._reporting, contextlib.suppress(OSError):
            if self.report.stage == ENDED:
                return
            self.report.heartbeat = time.time()
            self.hasty.store.write_json(self.folder.report(self.name), dataclasses.asdict(self.report))

    def keep_beating(self, seconds: float) -> None:
        """For a thread of its own, since silence is taken for a frozen host, and an upload may take an hour."""
        size, grew_at, beats = -1, time.monotonic(), Every(seconds)
        beats.reset()
        while self.report.stage != ENDED:
            time.sleep(1)
            before, size = size, os.fstat(self._log_file.fileno()).st_size
            if size != before or not self.command or self.command.exit_code is not None:
                grew_at = time.monotonic()
            if beats.due():
                self.report.quiet = round(time.monotonic() - grew_at, 1)
                self.beat()

    def say(self, text: str) -> None:
        self._log_file.write(f"tfsub: {text}\n".encode(errors="replace"))

    def ship_log(self) -> None:
        if self._shipped is None:
            return
        descriptor, store, uri = self._log_file.fileno(), self.hasty.store, self.folder.log(self.name)
        if self._shipped_to is None:
            # A service's replica goes on from where the one before it left off.
            earlier = store.stat(uri)
            self._shipped_to = earlier.size if earlier else 0
        # Up to today's end only, or a script that floods would keep the agent here.
        for _ in range(self._shipped, os.fstat(descriptor).st_size, _CHUNK_BYTES):
            data = os.pread(descriptor, _CHUNK_BYTES, self._shipped)
            store.append(uri, data, self._shipped_to)
            self._shipped, self._shipped_to = self._shipped + len(data), self._shipped_to + len(data)

    def check(self) -> None:
        """Halt if the agent was told to stop or the command is over its memory."""
        if self._told_to_stop:
            raise self._stopped_for
        if not (self.command and self.plan.enforce_memory and self._memory_timer.due()):
            return
        limit = self.plan.roles[self.role].memory_mb
        used = process.memory_above(limit)
        if used:
            raise Halt(OUT_OF_MEMORY, f"It used {used:,.0f} MB and may use {limit:,} MB.")

    def _ship_last_lines(self) -> None:
        try:
            self.ship_log()
        except OSError:
            # An append can fail where a new file does not: on a stuck lease, or under erasure coding.
            with contextlib.suppress(OSError):
                if not self.plan.server:
                    self.store.upload(self.log, self.folder.log(self.name))

    def _begin(self) -> None:
        if self.node.unfit:
            raise Unfit(self.node.unfit)
        if self.node.dns_name:
            self.say(f"its name in RegistryDNS is {self.node.dns_name}")
        self.work_until_done()

    def _on_signal(self, *_: object) -> None:
        again, self._told_to_stop = self._told_to_stop, True
        if again or not self.node.hurried:
            return
        # Here and now, since the main loop may be waiting for storage. The alarm ends the agent whatever it does then.
        signal.alarm(LAST_WORDS_SECONDS)
        limit = self.plan.roles[self.role].memory_mb
        # A node that kills for memory sends the same signal as for any other cause, and counts all that is resident.
        pids = [os.getppid(), os.getpid(), *process.descendants()]
        used = sum(process.memory_mb(pid, "status", "VmRSS") for pid in pids)
        if used > limit:
            self._stopped_for = Halt(STOPPED, f"It held {used:,.0f} MB, more than the {limit:,} MB that it asked for.")
        process.kill_descendants()

    def _stop_command(self) -> None:
        self.report.ended_at = time.time()
        if self.command:
            self.command.stop(0 if self.report.reason == OUT_OF_MEMORY else process.TERM_SECONDS)
            self.report.exit_code = self.command.exit_code

    def _note(self, reason: str, message: str) -> None:
        """Keep the first cause, unless it was a good one."""
        so_far = dataclasses.replace(self.report, stage=ENDED)
        if so_far.ended_well or (so_far.reason is None and so_far.exit_code is None):
            self.report.reason, self.report.message = reason, message
        if message:
            with contextlib.suppress(OSError):
                self.say(message)
