"""How much a 200 MB event file delays a job's result, over how much it delays the first release's."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmarks.measuring import tfsub_run
from tests.harness import tools

TARGETS = {"times the first release's delay": 0.1}
BYTES, ROUNDS = 200_000_000, 3
TAGS = ("batch_loss", "batch_accuracy", "batch_learning_rate")


def measure(folder: Path) -> list[float]:
    for name, size in {"small": 1, "large": BYTES}.items():
        _write_events(folder / name, size)
    release = {"PYTHONPATH": str(tools.first_release(folder / "release"))}

    def seconds(name: str, env: dict[str, str]) -> float:
        # It appears whole as the script ends, which is the worst case.
        job = {
            "command": f"touch {folder / name}; ln {folder / name} %log_dir%/events.out.tfevents.1",
            "resources": "memory=1G",
        }
        began = time.perf_counter()
        metrics = tfsub_run(job, Path(tempfile.mkdtemp(dir=folder)), env)["metrics"]
        if metrics != dict.fromkeys(TAGS, 0.25):
            sys.exit(f"The metrics are not the last ones: {metrics}")
        return time.perf_counter() - began

    delays = [[seconds("large", env) - seconds("small", env) for env in (release, {})] for _ in range(ROUNDS)]
    theirs, ours = (statistics.median(side) for side in zip(*delays, strict=True))
    print(f"  median delay: {theirs:.1f} s in the first release, {ours:.1f} s now")
    return [statistics.median(ours / theirs for theirs, ours in delays)]


def _write_events(path: Path, size: int) -> None:
    """Write scalars as `tf.summary.scalar` does. One block of steps is repeated, and the last values are 0.25."""

    def write(writer: RecordWriter, steps: range, value: bytes) -> None:
        for step in steps:
            for tag in TAGS:
                tensor = {"dtype": "DT_FLOAT", "tensor_shape": {}, "tensor_content": value}
                scalar = {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}}
                writer.write(Event(wall_time=step, step=step, summary={"value": [scalar]}).SerializeToString())

    with path.open("w+b") as file:
        write(RecordWriter(file), range(20_000, 20_100), bytes(4))
        file.seek(0)
        block = file.read()
        file.writelines(block for _ in range(size // len(block)))
        write(RecordWriter(file), range(30_000, 30_001), b"\x00\x00\x80\x3e")
