"""Follow a job: advance it, relay its output, and tell what happens to it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from airflow_tfsub.agent.store import join
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.logs import LogRelay
from airflow_tfsub.training.outage import Outage
from airflow_tfsub.training.paths import attempt_folder
from airflow_tfsub.training.record import JobRecord, Phase
from airflow_tfsub.training.results import unpublished
from airflow_tfsub.training.supervisor import Job

# A job is left alone for this share of the time for which it has been quiet.
REST_SHARE = 0.2


class Follower:
    """With `leaves_the_end`, all that is told of a job that has ended is left to the next follower."""

    def __init__(self, job: Job, emit: Callable[[str], None], leaves_the_end: bool = False) -> None:
        self._job, self._leaves_the_end = job, leaves_the_end
        self._output = emit
        workspace = job.site.workspace
        self._relay = LogRelay(workspace.store, emit, join(workspace.jobs, job.name, "log_position.json"))
        job.output.emit = self._emit
        self._told: tuple[int, Phase] | None = None
        self._told_why: str | None = None
        self._told_board = 0  # of which attempt
        self.links: dict[str, str] = {}
        self._news_at, self._relay_at = time.monotonic(), 0.0

    @property
    def rest(self) -> float:
        """For how long a quiet job needs no look, unless its cluster has news."""
        if not self._told or self._told[1] not in (Phase.QUEUED, Phase.STARTING, Phase.RUNNING):
            return 0
        return min(self._job.site.backend.longest_rest, REST_SHARE * (time.monotonic() - self._news_at))

    def poll(self) -> dict[str, Any] | None:
        """The job's result, or None while it runs. A job that has failed raises its error."""
        record = self._job.advance()
        if not (self._leaves_the_end and record.phase == Phase.ENDED):
            self._pass_on(record)
        if record.phase == Phase.ENDED and record.failure:
            raise record.failure.error()
        return record.result

    def wait(self) -> dict[str, Any]:
        outage = Outage()
        while (result := outage.ride_out(self.poll, self._emit)) is None:
            time.sleep(self._job.pause)
        return result

    def _pass_on(self, record: JobRecord) -> None:
        folders = [attempt_folder(self._job.site, record.name, number) for number in range(1, record.attempt + 1)]
        if self._relay.attempt < record.attempt:
            self._relay.pump(folders[:-1], True, record)
            cause = f"\n{record.previous_failure.message}" if record.previous_failure else ""
            self._emit(f"Attempt {record.attempt - 1} failed, and all replicas start again.{cause}")
        if self._told != (record.attempt, record.phase) or record.phase == Phase.ENDED:
            self._relay_at = 0
        self._tell(record)
        self._tell_board(record)
        if time.monotonic() >= self._relay_at:
            if self._relay.pump(folders, record.phase == Phase.ENDED, record):
                self._news_at = time.monotonic()
            self._relay_at = time.monotonic() + self.rest
        if record.phase not in (Phase.SUBMITTING, Phase.ENDED):
            self._job.output.pump(record)
        if record.phase == Phase.ENDED and (left := unpublished(self._job.site, record)):
            self._emit(f"What failed attempts wrote is not published, and is kept in {', '.join(left)}")

    def _emit(self, line: str) -> None:
        self._news_at = time.monotonic()
        self._output(line)

    def _tell_board(self, record: JobRecord) -> None:
        board = Board.of(self._job.site, record)
        if board and self._told_board < record.attempt and record.phase != Phase.SUBMITTING and not record.failure:
            with contextlib.suppress(Unavailable):
                if news := board.news():
                    self._told_board, self.links["tensorboard"] = record.attempt, board.url() or ""
                    self._emit(news)

    def _tell(self, record: JobRecord) -> None:
        news = (record.attempt, record.phase)
        if record.receipt and self._job.site.backend.has_pages:
            self.links["cluster"] = record.receipt.url
        if news != self._told and record.phase in (Phase.QUEUED, Phase.STARTING, Phase.RUNNING, Phase.STOPPING):
            first = record.receipt and (not self._told or self._told[0] != news[0] or self._told[1] == Phase.SUBMITTING)
            where = f", as {record.receipt.id} ({record.receipt.url})" if record.receipt and first else ""
            self._emit(f"Job {record.name}, attempt {record.attempt}: {record.phase}{where}")
        self._told = news
        if self._job.waiting not in (None, self._told_why):
            self._told_why = self._job.waiting
            self._emit(f"Job {record.name} waits: {self._told_why}")
