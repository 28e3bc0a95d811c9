"""Watch a replica's peers through the workspace, and stop it once they have failed or no longer need it."""

from __future__ import annotations

import contextlib
import time

from airflow_tfsub.remote.agent.base import StopReplica
from airflow_tfsub.remote.protocol import report
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.plan import Plan
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS

MANY_AWAITED = 8
# Between two reads of a workspace that is a mounted folder.
MOUNTED_SECONDS = 0.25
# A remote workspace is asked for the awaited replicas' reports at this fraction of the job's age, within these limits.
AGE_FRACTION, SHORTEST_SECONDS, LONGEST_SECONDS = 0.01, 2.0, 15.0
# A job's only replica is told to stop through the workspace only if the cluster has lost its node.
ALONE_SECONDS = 60.0


class Peers:
    """What one replica knows of the others."""

    def __init__(self, plan: Plan, folder: LaunchDir, role: str, index: int) -> None:
        self._plan, self._folder, self._role, self._index = plan, folder, role, index
        self.awaited = plan.replicas_of(plan.roles[role].awaits)  # it is released once these have succeeded
        self._began = self._well_at = self._next_failure_check = self._next_report_check = time.monotonic()
        self._release_at: float | None = None
        self._give_up_at: float | None = None
        checkpoints = plan.paths.get("checkpoint_path")
        # A script that writes its checkpoints directly must stop soon, since its successor writes there too.
        is_harmless = len(plan.replicas) == 1 and (not checkpoints or checkpoints.staged)
        remote = ALONE_SECONDS if is_harmless else 0.75 * TIMEOUTS.peer_failure
        self._failure_seconds = MOUNTED_SECONDS if plan.shared else remote

    @property
    def have_failed(self) -> bool:
        return self._give_up_at is not None

    def check(self, is_running: bool) -> None:
        """Read what is due, and raise StopReplica if this replica's time has come. A storage fault stops nothing."""
        now = time.monotonic()
        if now >= self._next_failure_check and not self.have_failed:
            self._next_failure_check = now + self._failure_seconds
            with contextlib.suppress(OSError):
                self._check_for_failure(now)
        if now >= self._next_report_check and is_running:
            remote = min(max(AGE_FRACTION * (now - self._began), SHORTEST_SECONDS), LONGEST_SECONDS)
            self._next_report_check = now + (MOUNTED_SECONDS if self._plan.shared else remote)
            with contextlib.suppress(OSError):
                self._check_awaited(now)
        if self._give_up_at is not None and now >= self._give_up_at:
            raise StopReplica(report.PEER_FAILED)
        if self._release_at is not None and now >= self._release_at:
            message = f"Stopped {self._plan.roles[self._role].grace:g} s after training ended (evaluator_grace)."
            raise StopReplica(report.RELEASED, message if self._role == "evaluator" else "")

    def _check_for_failure(self, now: float) -> None:
        if self._folder.store.is_file(self._folder.failed):
            # The failure may have come just after the last check.
            self._give_up_at = self._well_at + TIMEOUTS.peer_failure
        else:
            self._well_at = now

    def _check_awaited(self, now: float) -> None:
        if self._index and len(self.awaited) > MANY_AWAITED:
            # Only a role's first replica reads all those reports, or the requests would grow with the square.
            first = self._folder.read_report(f"{self._role}-0")
            if not (first and first.succeeded):
                return
            if first.reason == report.RELEASED:
                self.awaited, self._release_at = [], now
        while self.awaited:
            peer = self._folder.read_report(self.awaited[-1])
            if not (peer and peer.succeeded):
                return
            self.awaited.pop()
            if not self.awaited:
                self._release_at = now + self._plan.roles[self._role].grace
