"""Switch on the support in `remote/programs/training/` for a script, and read the evidence that it leaves."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from airflow_tfsub.remote.fs.registry import is_local
from airflow_tfsub.remote.protocol.layout import WEIGHTS_LOG_PREFIX
from airflow_tfsub.remote.protocol.plan import Plan

# Python imports from a folder within a zipapp too.
_SUPPORT = str(Path(os.path.abspath(__file__)).parents[2] / "programs" / "training")
_NO_FIT = (
    "distribute: the script has ended without a call of Keras 3's fit on all workers, so nothing was distributed. A "
    "loop of its own needs MultiWorkerMirroredStrategy, and Python's -E, -I and -S switch distribute=True off."
)
_NO_WAIT = (
    "python: this Python passes over sitecustomize on PYTHONPATH, so the script may have run before its input was "
    "whole. Start the command with `exec`, as in `exec python train.py`, and it starts only once all is there."
)


class TrainingSupport:
    """The agent's side of the support in one replica."""

    def __init__(self, plan: Plan, role: str, replica: str, work: str) -> None:
        self._plan, self._role, self._replica = plan, role, replica
        self._evidence_file = os.path.join(work, "evidence.jsonl")
        # With parameter servers, the script's own strategy or servers decide how the replicas work together.
        self._is_watched = replica in plan.trainers and "ps" not in plan.roles
        self._workers = len(plan.trainers) if self._is_watched and plan.distribute is not False else 1
        self._distributes = bool(plan.distribute) and self._workers > 1

    def variables(self, env: dict[str, str], log_dir: str) -> dict[str, str]:
        """Return the variables to add to the command's `env`. `remote/programs/training/replica.py` reads them."""
        plan = self._plan
        keeps_log = self._is_watched and self._replica == plan.leader and log_dir and is_local(log_dir)
        log_name = f"{WEIGHTS_LOG_PREFIX}{plan.attempt}-{plan.seed}.jsonl"
        settings = {
            "evidence_file": self._evidence_file,
            "workers": self._workers,
            "rank": plan.trainers.index(self._replica) if self._workers > 1 else 0,
            "distribute": self._distributes,
            "seed": plan.seed,
            "shard_input": plan.shard_input,
            "gpus": plan.roles[self._role].gpus,
            "visible_devices": env.get("CUDA_VISIBLE_DEVICES"),
            "weights_log": os.path.join(log_dir, log_name) if keeps_log else None,
        }
        path = os.pathsep.join(filter(None, [_SUPPORT, env.get("PYTHONPATH")]))
        variables = {"TFSUB_TRAINING": json.dumps(settings), "PYTHONPATH": path}
        if self._workers > 1:
            # A vocabulary that is made from a set must have one order on all workers.
            variables["PYTHONHASHSEED"] = env.get("PYTHONHASHSEED") or str(plan.seed)
        return variables

    def read_evidence(self, exit_code: int | None, started_early: bool) -> tuple[dict[str, str], str | None]:
        """Return the versions that the script ran with, and why the job must fail whatever its exit code was."""
        entries: list[dict[str, Any]] = []
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._evidence_file) as file:
            entries.extend(map(json.loads, file))
        # Of several programs in one command, the one that loaded TensorFlow counts.
        versions: dict[str, str] = max(
            (each["versions"] for each in entries if "versions" in each), key=len, default={}
        )
        failure = next((each["failure"] for each in entries if "failure" in each), None)
        if started_early and exit_code == 0 and not any("waited" in each for each in entries):
            return versions, failure or _NO_WAIT
        is_missing = self._distributes and exit_code == 0 and not any("distributed" in each for each in entries)
        return versions, failure or (_NO_FIT if is_missing else None)
