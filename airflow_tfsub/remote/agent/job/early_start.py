"""Start a script before its input and its peers are there, so that it imports TensorFlow meanwhile.

`remote/programs/training/early_start.py` holds the script back until `release`.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess

from airflow_tfsub.remote.agent.process import Subprocess
from airflow_tfsub.remote.protocol.placeholders import PLACEHOLDER_PATTERN, is_input

# These placeholders get their values at the rendezvous.
_LATE_PLACEHOLDERS = ("ps_hosts", "worker_hosts")
_PYTHON_SCRIPT = re.compile(r"python3? +(-u +)?\w[\w./-]*\.py( .*)?", re.DOTALL)
# With one of these, a shell might read the input or run another program before Python does.
_SHELL_SYNTAX = re.compile(r"[;&|<>`$()*?\[\n]")


def can_start_early(command: str | list[str], env: dict[str, str]) -> bool:
    """Tell whether a command only runs a script with the job's Python, and its start needs no peer and no input."""
    if isinstance(command, str):
        line = command.replace("\\\n", "").strip()
        is_plain = not _SHELL_SYNTAX.search(line)
    else:
        line = " ".join(command)
        is_plain = " " not in command[0]
    is_late = any(f"%{name}%" in text for name in _LATE_PLACEHOLDERS for text in (line, *env.values()))
    # An import may read the folder that a variable names, as it does PYTHONPATH's.
    named = {name for value in env.values() for name in PLACEHOLDER_PATTERN.findall(value)}
    needs_input = any(is_input(name) or name == "checkpoint_path" for name in named)
    return is_plain and bool(_PYTHON_SCRIPT.fullmatch(line)) and not (is_late or needs_input or "PATH" in env)


def can_hold_back(python: str) -> bool:
    """Tell whether this interpreter is new enough for the code that holds a script back."""
    argv = [python, "-E", "-c", "import sys; sys.exit(sys.version_info < (3, 8))"]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


class EarlyStart:
    """A script's process that waits after its first imports."""

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str], log: str) -> None:
        self._env, (theirs, ours) = env, os.pipe()
        self._pipe = open(ours, "wb")  # noqa: SIM115 - held until `release` or `abandon`
        try:
            self._process = Subprocess(argv, cwd, {**env, "TFSUB_EARLY_START": str(theirs)}, log, keep=[theirs])
        finally:
            os.close(theirs)

    def release(self, env: dict[str, str]) -> Subprocess:
        """Let the script run, with the variables in `env` that have changed since its start."""
        variables = {name: value for name, value in env.items() if self._env.get(name) != value}
        # An import may have ended it already.
        with contextlib.suppress(BrokenPipeError), self._pipe:
            self._pipe.write(json.dumps(variables).encode())
        return self._process

    def abandon(self) -> None:
        """Kill the process, unless it has been released."""
        if not self._pipe.closed:
            self._process.stop(0)
            self._pipe.close()
