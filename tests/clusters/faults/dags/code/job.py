"""It notes its start in its case's folder, counts aloud until `go` is there, and saves who it is."""

import fcntl
import itertools
import json
import os
import sys
import time
from pathlib import Path

case, who = Path(os.environ["CASE"]), os.environ.get("WHO", "") + os.environ["TFSUB_TASK_INDEX"]
checkpoints, model = Path(os.environ["TFSUB_CHECKPOINT_PATH"]), Path(os.environ["TFSUB_SAVED_MODEL_PATH"])
lock = (case / f"{who}.lock").open("a")
try:
    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    (case / "overlap").touch()
with (case / "starts").open("a") as starts:
    number = len((case / "starts").read_text().splitlines()) + 1
    print(json.dumps({"who": who, "found": sorted(os.listdir(checkpoints))}), file=starts)
print("secret:", os.environ.get("HIDDEN"))
(checkpoints / f"early-{number}").write_text(who)
ticks = itertools.count()
while not (case / "go").exists():
    if (case / "save").exists() and not (checkpoints / "asked").exists():
        (checkpoints / "asked").write_text(who)
    if not (case / "hang").exists():
        print(f"tick {next(ticks)}.")
    time.sleep(0.5)
(checkpoints / f"late-{number}").write_text(who)
(model / "weights").write_text(f"{who} of start {number}")
print("done")
sys.exit(int((case / "go").read_text() or 0))
