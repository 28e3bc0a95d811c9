"""What the agents of jobs and of services share: the report, the log, signals and the memory limit."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import time
import traceback
from abc import ABC, abstractmethod
from typing import Any

from . import process
from .meeting import own_host
from .plan import AGENT_FAILED, ENDED, OUT_OF_MEMORY, STOPPED, AgentError, Folder, Plan, Report
from .store import open_store

HEARTBEAT_SECONDS = 5.0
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

    def due(self) -> bool:
        due = time.monotonic() >= self._next
        if due:
            self._next = time.monotonic() + self._seconds
        return due


class Agent(ABC):
    def __init__(self, plan: Plan, role: str, index: int) -> None:
        self.plan, self.role, self.index = plan, role, index
        self.name = f"{role}-{index}"
        self.work = os.getcwd()
        self.store = open_store(plan.folder)
        self.folder = Folder(self.store, plan.folder)
        self.report = Report(host=own_host())
        self.command: process.Command | None = None
        self._told_to_stop = False
        self._memory_timer = Every(0.5)
        shared_log = self.store.local_path(self.folder.log(self.name)) if plan.shared else None
        self.log = shared_log or os.path.join(self.work, "output.log")
        os.makedirs(os.path.dirname(self.log), exist_ok=True)
        with open(self.log, "ab") as log:
            self._shipped = None if shared_log else log.tell()

    @abstractmethod
    def work_until_done(self) -> None: ...

    @abstractmethod
    def wind_up(self) -> None:
        """Runs when the command has ended or has been stopped, before the last report."""

    def run(self) -> int:
        process.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        for step in (self.work_until_done, self._stop_command, self.wind_up):
            try:
                step()
            except Halt as halt:
                self._note(halt.reason, halt.message)
            except Exception as error:
                expected = isinstance(error, (AgentError, OSError))
                self._note(AGENT_FAILED, str(error) if expected else traceback.format_exc())
        with contextlib.suppress(OSError):
            self.ship_log()
        peak = process.memory_mb(os.getpid(), "status", "VmHWM") or process.memory_mb(os.getpid(), "status", "VmRSS")
        self.tell(stage=ENDED, ended_at=self.report.ended_at or time.time(), agent_memory_mb=round(peak, 1))
        return 0 if self.report.ended_well else 1

    def tell(self, **changes: Any) -> None:
        self.report = dataclasses.replace(self.report, heartbeat=time.time(), **changes)
        self.store.write_json(self.folder.report(self.name), dataclasses.asdict(self.report))

    def say(self, text: str) -> None:
        with open(self.log, "ab") as log:
            log.write(f"tfsub: {text}\n".encode(errors="replace"))

    def ship_log(self) -> None:
        if self._shipped is None:
            return
        with open(self.log, "rb") as log:
            log.seek(self._shipped)
            # Up to today's end only, or a script that floods would keep the agent here.
            for _ in range(self._shipped, os.path.getsize(self.log), _CHUNK_BYTES):
                self.store.append(self.folder.log(self.name), log.read(_CHUNK_BYTES))
                self._shipped = log.tell()

    def check(self) -> None:
        """Halt if the agent was told to stop or the command is over its memory."""
        if self._told_to_stop:
            raise Halt(STOPPED)
        if not (self.command and self.plan.enforce_memory and self._memory_timer.due()):
            return
        limit = self.plan.roles[self.role].memory_mb
        used = self.command.memory_above(limit)
        if used:
            raise Halt(OUT_OF_MEMORY, f"It used {used:,.0f} MB and may use {limit:,} MB.")

    def _on_signal(self, *_: object) -> None:
        self._told_to_stop = True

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
