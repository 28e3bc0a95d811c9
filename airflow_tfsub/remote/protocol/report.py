"""The report in which each agent publishes its replica's state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_tfsub.remote.protocol.records import FORMAT_VERSION

# A report's `stage`.
PREPARING, RENDEZVOUS, RUNNING, ENDED = "preparing", "meeting", "running", "ended"
# A report's `reason`, when the agent and not the command ended the replica.
RELEASED = "released"  # no longer needed, since the replicas that it awaits have succeeded
STOPPED = "stopped"  # the agent was told to stop
PEER_FAILED = "peer_failed"
OUT_OF_MEMORY = "out_of_memory"
EXPIRED = "expired"
CANNOT_RUN = "unfit"  # the job cannot run on this cluster as it stands; `message` has the cause
AGENT_FAILED = "agent_failed"  # the agent's own work failed; `message` has the cause
# The agent's own exit code after STOPPED.
STOPPED_EXIT = 143
# Its exit code when the cluster has started a replica a second time.
REPEATED_EXIT = 75
HEARTBEAT_SECONDS = 5.0


@dataclass
class Report:
    """One replica's state, as its agent last wrote it."""

    stage: str = PREPARING
    host: str = ""
    port: int = 0
    pid: int | None = None
    heartbeat: float = 0
    began: float | None = None  # the agent's start
    started_at: float | None = None  # the command's start
    ended_at: float | None = None
    exit_code: int | None = None  # the command's; negative for a signal
    reason: str | None = None
    message: str = ""
    quiet: float = 0  # seconds for which the running command has written nothing
    agent_memory_mb: float | None = None  # the agent's own peak
    usage: dict[str, float] | None = None  # a job's command's, so far
    versions: dict[str, str] | None = None  # of the Python, TensorFlow and Keras that it has loaded
    # Services only.
    server: str | None = None
    version: int | None = None
    grpc_port: int = 0
    dns_name: str | None = None
    trying: str | None = None  # a request whose version has not yet passed its smoke test
    answered: str | None = None  # the last request whose version has passed
    refused: str | None = None  # a request that it could not meet; `refusal` has the cause
    refusal: str = ""
    token_revision: str = ""  # of the token file that it has last read
    can_canary: bool = False
    canary: dict[str, Any] | None = None  # the last canary's CanaryFigures so far, and its `request`
    format_version: int = FORMAT_VERSION

    @property
    def succeeded(self) -> bool:
        return self.stage == ENDED and (self.reason == RELEASED or (self.reason is None and self.exit_code == 0))
