"""Measure the memory, CPU time and GPUs that a replica's command uses."""

from __future__ import annotations

import contextlib
import resource
import subprocess
import time

from airflow_tfsub.remote.agent import process
from airflow_tfsub.remote.agent.base import IntervalTimer


class UsageMeter:
    """Samples a command from its start. `gpus` are its devices as CUDA_VISIBLE_DEVICES lists them, or None for none."""

    def __init__(self, gpus: str | None) -> None:
        self._gpus, self._began = gpus, time.monotonic()
        # A script that has started early has used some already, while the replica was still being prepared.
        self._cpu_before = _cpu_seconds()
        self._memory_timer, self._gpu_timer = IntervalTimer(2), IntervalTimer(10)
        self._memory_mb = self._gpu_memory_mb = 0.0
        self._gpu_percents: list[float] = []
        self._so_far: dict[str, float] = {}

    def sample(self) -> dict[str, float]:
        """Measure what is due, and return the usage so far."""
        if self._memory_timer.due():
            self._memory_mb = process.memory_above(self._memory_mb) or self._memory_mb
            self._so_far = self.total()
        if self._gpus is not None and self._gpu_timer.due():
            with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
                self._sample_gpus()
        return self._so_far

    def total(self) -> dict[str, float]:
        """Return the usage up to now."""
        # The kernel knows the largest process's true peak, and the samples add several processes up.
        largest_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        usage = {
            "seconds": time.monotonic() - self._began,
            "cpu_seconds": _cpu_seconds() - self._cpu_before,
            "memory_mb": max(largest_mb, self._memory_mb),
        }
        if self._gpu_percents:
            usage.update(
                gpu_percent=sum(self._gpu_percents) / len(self._gpu_percents), gpu_memory_mb=self._gpu_memory_mb
            )
        return {name: round(value, 1) for name, value in usage.items()}

    def _sample_gpus(self) -> None:
        argv = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
        argv += [f"--id={self._gpus}"] if self._gpus else []
        lines = subprocess.run(argv, capture_output=True, text=True, timeout=5, check=True).stdout.splitlines()
        percents, megabytes = zip(*([float(value) for value in line.split(",")] for line in lines))
        self._gpu_percents.append(sum(percents) / len(percents))
        self._gpu_memory_mb = max(self._gpu_memory_mb, *megabytes)


def _cpu_seconds() -> float:
    """Return the CPU time of the processes that have been collected, and of those that still run."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime + process.cpu_seconds_of_descendants()
