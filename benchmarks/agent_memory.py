"""The agent's peak resident memory, in MB, while it copies small files and large ones."""

import json
import zipfile
from pathlib import Path

from benchmarks.measuring import tfsub_run

TARGETS = {"MB with files of 1 GB": 40}
# It runs long enough for its checkpoint to be copied out in mid-run as well as at the end.
COMMAND = "cp blob %checkpoint_path%; cp %input_path% %output_path%; yes $(seq 999) | head -c $LOG || true; sleep 8"


def measure(folder: Path) -> list[float]:
    return [max(_peak(folder / str(megabytes), megabytes) for megabytes in (1, 1024))]


def _peak(home: Path, megabytes: int) -> float:
    home.mkdir()
    with (home / "blob").open("wb") as blob:
        for _ in range(megabytes):
            blob.write(bytes(range(256)) * 4096)
    with zipfile.ZipFile(home / "code.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(home / "blob", "blob")
    job = {"code": "code.zip", "command": COMMAND, "input_path": "blob", "staging": "copy", "resources": "memory=1G"}
    result = tfsub_run({**job, "env": {"LOG": megabytes << 17}}, home)
    if Path(result["output_path"], "blob").stat().st_size != megabytes << 20:
        raise SystemExit("The output was not copied whole.")
    peak = json.loads(next(home.glob("tfsub/jobs/*/attempts/1/replicas/worker-0.json")).read_text())["agent_memory_mb"]
    print(f"  code, input, checkpoint and output of {megabytes} MB each, and an eighth of that in logs: {peak} MB")
    return float(peak)
