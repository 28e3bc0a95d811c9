"""Read the scalars in TensorBoard's event files, without TensorFlow."""

import itertools
import posixpath
import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from airflow_tfsub.remote.fs.protobuf import varint
from airflow_tfsub.remote.fs.store import Entry, ReadableStore

_WINDOW_BYTES = 1 << 20
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_LENGTH = struct.Struct("<Q")
_VARINT = rb"[\x80-\xff]{0,9}+[\x00-\x7f]"
_SHORT_TEXT = b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(128))
# An event's time and step. The group then has the sizes of its summary and of that one's first value, and the tag.
_EVENT_START = re.compile(
    rb"\x09.{8}(?:\x10%b)?+\x2a(%b\x0a%b\x0a(?:%b))" % (_VARINT, _VARINT, _VARINT, _SHORT_TEXT), re.DOTALL
)


class Scalar(NamedTuple):
    """One logged value of a metric."""

    name: str
    step: int
    time: float
    value: float


def scalars(store: ReadableStore, log_dir: str, files: Iterable[Entry], only_last: bool = False) -> Iterator[Scalar]:
    """Yield the scalars in these files. `only_last` leaves out most that a later one supersedes, which is quicker."""
    for file in files:
        run, name = posixpath.split(file.name)
        if "tfevents" in name:
            yield from _parse(_records(store, posixpath.join(log_dir, run, name), only_last), run)


def _name(run: str, tag: str) -> str:
    """Return a metric's name. Tags of Keras's TensorBoard callback are named as in `history`: loss, val_loss."""
    if posixpath.basename(run) in ("train", "validation"):
        prefix = "val_" if run.endswith("validation") else ""
        run, tag = posixpath.dirname(run), prefix + tag.removeprefix("epoch_")
    return f"{run}/{tag}" if run else tag


def _parse(records: Iterable[bytes], run: str) -> Iterator[Scalar]:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    plugins: dict[str, str] = {}
    for record in records:
        try:
            event = Event.FromString(record)
        except DecodeError:
            continue
        for value in event.summary.value:
            # Only a tag's first event has to name its plugin.
            plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
            if value.HasField("simple_value"):
                yield Scalar(_name(run, value.tag), event.step, event.wall_time, value.simple_value)
            elif plugin == "scalars":
                tensor = value.tensor
                layout = {4: "<f", 8: "<d"}.get(len(tensor.tensor_content))
                numbers = struct.unpack(layout, tensor.tensor_content) if layout else ()
                for number in (*numbers, *tensor.float_val, *tensor.double_val)[:1]:
                    yield Scalar(_name(run, value.tag), event.step, event.wall_time, number)


def _records(store: ReadableStore, uri: str, only_last: bool) -> Iterator[bytes]:
    for window, starts in _windows(store, uri):
        for start in _without_superseded(window, starts) if only_last else starts:
            yield window[start : start + _LENGTH.unpack_from(window, start - _HEADER_BYTES)[0]]


def _without_superseded(window: bytes, starts: list[int]) -> list[int]:
    """Return where each tag's first and last event start, and all that have several tags. This decodes none."""
    keys = [found and found[1] for found in map(_EVENT_START.match, itertools.repeat(window), starts)]
    first, last = dict(zip(keys[::-1], starts[::-1], strict=True)), dict(zip(keys, starts, strict=True))
    others = {key for key in last if not (key and _has_one_value(key))}
    always = [start for key, start in zip(keys, starts, strict=True) if key in others] if others else []
    return sorted({*first.values(), *last.values(), *always})


def _has_one_value(sizes_and_tag: bytes) -> bool:
    summary_size, summary_start = varint(sizes_and_tag, 0)
    value_size, value_start = varint(sizes_and_tag, summary_start + 1)
    return summary_start + summary_size == value_start + value_size


def _windows(store: ReadableStore, uri: str) -> Iterator[tuple[bytes, list[int]]]:
    """Yield a TFRecord file piece by piece, with where its records start, up to where a killed writer left off.

    Records that are larger than a piece are passed over, since they are never scalars.
    """
    offset, length_at = 0, _LENGTH.unpack_from
    while (size := len(window := store.read(uri, offset, _WINDOW_BYTES))) >= _HEADER_BYTES:
        position = end = 0
        starts: list[int] = []
        while (start := position + _HEADER_BYTES) <= size and (end := start + length_at(window, position)[0]) <= size:
            starts.append(start)
            position = end + _FOOTER_BYTES
        yield window, starts
        if size < _WINDOW_BYTES or end > 1 << 40:
            return
        offset += position or end + _FOOTER_BYTES
