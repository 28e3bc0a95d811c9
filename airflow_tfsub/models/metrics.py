"""A script's final metrics, from its TensorBoard events and its metrics.json."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import struct
from collections.abc import Iterator, Mapping

from airflow_tfsub.agent.store import Entry, Source, join
from airflow_tfsub.models.events import Scalar, scalars

log = logging.getLogger(__name__)

# None stands for NaN or infinity, which JSON cannot carry.
Metrics = dict[str, float | None]

METRICS_FILE = "metrics.json"


def read_metrics(store: Source, log_dir: str, since: float = 0) -> Metrics:
    """The last value of each scalar, under metrics.json's values. Files older than `since` are another job's."""
    files = own_files(store, log_dir, since)
    latest: dict[str, Scalar] = {}
    for scalar in scalars(store, log_dir, files):
        if scalar.name not in latest or scalar.time >= latest[scalar.name].time:
            latest[scalar.name] = scalar
    found = {name: _as_meant(scalar.value) for name, scalar in latest.items()}
    found.update((name, history[-1]) for name, history in histories(store, log_dir, files).items())
    return {name: value if math.isfinite(value) else None for name, value in sorted(found.items())}


def own_files(store: Source, log_dir: str, since: float) -> list[Entry]:
    return [file for file in store.walk(log_dir) if file.modified >= since and "workertemp_" not in file.name]


def histories(store: Source, log_dir: str, files: list[Entry]) -> dict[str, list[float]]:
    """What metrics.json holds. A number is a history of one."""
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
    """Another task's, by the same rules as a metrics.json."""
    lacking: Metrics = {name: None for name, value in data.items() if value is None}
    return lacking | {name: each[-1] if math.isfinite(each[-1]) else None for name, each in _flatten(data, "")}


def _as_meant(value: float) -> float:
    """Events hold 32 bits, in which 0.9 is less than 0.9. This is the shortest number that has the same ones."""
    with contextlib.suppress(OverflowError):
        bits = struct.pack("f", value)
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        if struct.unpack("f", bits)[0] == value:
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
        return float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else None
    return None
