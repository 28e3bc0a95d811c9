"""A two-worker job through `tfsub run`, over the same two processes started by hand."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import ratios, tfsub_run
from tests.harness.support import CUSTOM_LOOP, DIGITS

TARGETS = {"times the same processes started by hand": 1.05}
FLAGS = {"--checkpoints": "checkpoint_path", "--logs": "log_dir", "--export": "saved_model_path"}


def measure(folder: Path) -> list[float]:
    data = folder / "data"
    subprocess.run([sys.executable, DIGITS / "prepare.py", "--out", data], check=True, capture_output=True)

    def by_hand() -> None:
        out = Path(tempfile.mkdtemp(dir=folder))
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            peers = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
        argv = [
            sys.executable,
            CUSTOM_LOOP / "train.py",
            f"--data={data}",
            *(f"{flag}={out / FLAGS[flag]}" for flag in FLAGS),
        ]
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": peers, "task": {"type": "worker", "index": index}})
            env = {**os.environ, "TF_CONFIG": config, "no_grpc_proxy": "127.0.0.1"}
            workers.append(subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        if any([worker.wait() for worker in workers]):  # noqa: C419 - both must be waited for
            sys.exit("The workers that were started by hand failed.")

    def submitted() -> None:
        command = "python train.py --data %input_path% " + " ".join(f"{flag} %{FLAGS[flag]}%" for flag in FLAGS)
        job = {
            "code": str(CUSTOM_LOOP),
            "command": command,
            "workers": 2,
            "resources": "memory=2G",
            "input_path": str(data),
        }
        # A new workspace each time, so that packing the code and the agent counts too.
        tfsub_run(job, Path(tempfile.mkdtemp(dir=folder)))

    return ratios(12, by_hand=by_hand, tfsub_run=submitted)
