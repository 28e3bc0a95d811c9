"""A script's final metrics, from its TensorBoard events and its metrics.json."""

import contextlib
import json
import logging
import math
import struct
from collections.abc import Iterator, Mapping

from airflow_tfsub.models.events import Scalar, scalars
from airflow_tfsub.remote.fs.store import Entry, ReadableStore, join
from airflow_tfsub.remote.protocol.layout import WORKER_LOGS_PREFIX

log = logging.getLogger(__name__)

# None stands for NaN or infinity, which JSON cannot carry.
Metrics = dict[str, float | None]

METRICS_FILE = "metrics.json"


def read_metrics(store: ReadableStore, log_dir: str) -> Metrics:
    """Return each scalar's last value, overridden by metrics.json."""
    files = own_files(store, log_dir, 0)
    return dict(sorted((logged_metrics(store, log_dir, files) | stated_metrics(store, log_dir, files)).items()))


def logged_metrics(store: ReadableStore, log_dir: str, files: list[Entry]) -> Metrics:
    """Return the last value of each scalar in TensorBoard's events."""
    latest: dict[str, Scalar] = {}
    for scalar in scalars(store, log_dir, files, only_last=True):
        if scalar.name not in latest or scalar.time >= latest[scalar.name].time:
            latest[scalar.name] = scalar
    return {name: shortest_decimal(each.value) if math.isfinite(each.value) else None for name, each in latest.items()}


def stated_metrics(store: ReadableStore, log_dir: str, files: list[Entry]) -> Metrics:
    """Return the numbers in metrics.json, or the last of each history there."""
    return {
        name: each[-1] if math.isfinite(each[-1]) else None for name, each in histories(store, log_dir, files).items()
    }


def own_files(store: ReadableStore, log_dir: str, since: float) -> list[Entry]:
    """Return the files of the leader and the evaluator. Those that are older than `since` are another job's."""
    return [file for file in store.walk(log_dir) if file.modified >= since and WORKER_LOGS_PREFIX not in file.name]


def histories(store: ReadableStore, log_dir: str, files: list[Entry]) -> dict[str, list[float]]:
    """Return each metric's history from metrics.json. A single number is a history of one."""
    if not any(file.name == METRICS_FILE for file in files):
        return {}
    uri = join(log_dir, METRICS_FILE)
    try:
        data = json.loads(store.read(uri))
    except ValueError:
        data = None
    if not isinstance(data, dict):
        log.warning('%s is ignored: it must be a JSON object, such as {"accuracy": 0.97}.', uri)
        return {}
    return dict(_flatten(data, ""))


def given_metrics(data: Mapping[str, object]) -> Metrics:
    """Return the metrics that another task passed, read by the same rules as a metrics.json."""
    lacking: Metrics = {name: None for name, value in data.items() if value is None}
    return lacking | {name: each[-1] if math.isfinite(each[-1]) else None for name, each in _flatten(data, "")}


def format_metric(value: float | None, digits: int = 6) -> str:
    """Return a number with about this many digits, and with more where rounding would make it look like a round one.

    So 0.9499999 does not read 0.95 beside a threshold of 0.95.
    """
    if value is None or not math.isfinite(value):
        return "NaN"
    if value == int(value) and abs(value) < 1e15:
        return f"{int(value):,}"
    # With "#", trailing zeros stay.
    precise = (each for each in range(digits, 10) if not f"{value:#.{each}g}".partition("e")[0].endswith(("0", ".")))
    return f"{value:.{next(precise, max(digits, 10))}g}"


def shortest_decimal(value: float) -> float:
    """Return the shortest decimal with the same float32 bits. Keras's metrics are float32, whose 0.9 is below 0.9."""
    with contextlib.suppress(OverflowError):
        bits = struct.pack("f", value)
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        if struct.unpack("f", bits)[0] == value and math.isfinite(value) and value % 1:
            return next(each for each in shorter if struct.pack("f", each) == bits)
    return value


def _flatten(data: Mapping[str, object], prefix: str) -> Iterator[tuple[str, list[float]]]:
    for name, value in data.items():
        # A list is a history, as in json.dump(model.fit(...).history).
        history = value if isinstance(value, list) and value else [value]
        if isinstance(history[-1], dict):
            yield from _flatten(history[-1], f"{prefix}{name}/")
        elif _number(history[-1]) is not None:
            yield prefix + name, [number for number in map(_number, history) if number is not None]


def _number(value: object) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            return shortest_decimal(float(value))
    return None
