"""A script's final metrics, from its TensorBoard events and its metrics.json."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import posixpath
import struct
from collections.abc import Iterator, Mapping

from airflow_tfsub.agent.store import Source, join

log = logging.getLogger(__name__)

# None stands for NaN or infinity, which JSON cannot carry.
Metrics = dict[str, float | None]

METRICS_FILE = "metrics.json"
_WINDOW_BYTES = 1 << 20
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


def read_metrics(store: Source, log_dir: str, since: float = 0) -> Metrics:
    """The last value of each scalar, under metrics.json's values. Files older than `since` are another job's."""
    files = [file for file in store.walk(log_dir) if file.modified >= since and "workertemp_" not in file.name]
    latest: dict[str, tuple[float, float]] = {}
    for file in files:
        if "tfevents" in posixpath.basename(file.name):
            for tag, when, value in _scalars(store, join(log_dir, file.name)):
                name = _name(posixpath.dirname(file.name), tag)
                if name not in latest or when >= latest[name][0]:
                    latest[name] = (when, value)
    found = {name: _as_meant(value) for name, (_, value) in latest.items()}
    if any(file.name == METRICS_FILE for file in files):
        found.update(_reported(store, join(log_dir, METRICS_FILE)))
    return {name: value if math.isfinite(value) else None for name, value in sorted(found.items())}


def given_metrics(data: Mapping[str, object]) -> Metrics:
    """Another task's, by the same rules as a metrics.json."""
    lacking: Metrics = {name: None for name, value in data.items() if value is None}
    return lacking | {name: value if math.isfinite(value) else None for name, value in _flatten(data, "")}


def _as_meant(value: float) -> float:
    """Events hold 32 bits, in which 0.9 is less than 0.9. This is the shortest number that has the same ones."""
    with contextlib.suppress(OverflowError):
        bits = struct.pack("f", value)
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        if struct.unpack("f", bits)[0] == value:
            return next(each for each in shorter if struct.pack("f", each) == bits)
    return value


def _name(run: str, tag: str) -> str:
    """Keras's TensorBoard callback gets the names of its `history`: accuracy, val_accuracy."""
    if posixpath.basename(run) in ("train", "validation"):
        prefix = "val_" if run.endswith("validation") else ""
        run, tag = posixpath.dirname(run), prefix + tag.removeprefix("epoch_")
    return f"{run}/{tag}" if run else tag


def _reported(store: Source, uri: str) -> dict[str, float]:
    try:
        data = json.loads(store.read(uri))
    except ValueError:
        data = None
    if not isinstance(data, dict):
        log.warning('%s is ignored: it must be a JSON object, such as {"accuracy": 0.97}.', uri)
        return {}
    return dict(_flatten(data, ""))


def _flatten(data: Mapping[str, object], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in data.items():
        # A list is a history, as in json.dump(model.fit(...).history).
        last = value[-1] if isinstance(value, list) and value else value
        if isinstance(last, dict):
            yield from _flatten(last, f"{prefix}{name}/")
        elif isinstance(last, int | float | str) and not isinstance(last, bool):
            try:
                yield prefix + name, float(last)
            except (ValueError, OverflowError):
                continue


def _scalars(store: Source, uri: str) -> Iterator[tuple[str, float, float]]:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    plugins: dict[str, str] = {}
    for record in _records(store, uri):
        try:
            event = Event.FromString(record)
        except DecodeError:
            return
        for value in event.summary.value:
            # Only a tag's first event has to name its plugin.
            plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
            if value.HasField("simple_value"):
                yield value.tag, event.wall_time, value.simple_value
            elif plugin == "scalars":
                tensor = value.tensor
                layout = {4: "<f", 8: "<d"}.get(len(tensor.tensor_content))
                numbers = struct.unpack(layout, tensor.tensor_content) if layout else ()
                for number in (*numbers, *tensor.float_val, *tensor.double_val)[:1]:
                    yield value.tag, event.wall_time, number


def _records(store: Source, uri: str) -> Iterator[bytes]:
    """The small records of a TFRecord file, up to where a killed writer left off. Large ones are never scalars."""
    offset = 0
    while len(window := store.read(uri, offset, _WINDOW_BYTES)) >= _HEADER_BYTES:
        position = 0
        while position + _HEADER_BYTES <= len(window):
            start = position + _HEADER_BYTES
            end = start + int.from_bytes(window[position : position + 8], "little")
            if end <= len(window):
                yield window[start:end]
            elif len(window) < _WINDOW_BYTES or end > 1 << 40:
                return
            elif position:
                break
            position = end + _FOOTER_BYTES
        offset += position
