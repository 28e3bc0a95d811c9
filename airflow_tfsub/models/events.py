"""Read the scalars in TensorBoard's event files, without TensorFlow."""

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
_VARINT = rb"[\x80-\xff]*+."
# An event's time and step, and then as a group the sizes of its summary, of that one's first value and of its tag.
_EVENT_START = re.compile(rb"\x09.{8}(?:\x10%b)?\x2a(%b\x0a%b\x0a[\x00-\x7f])" % (_VARINT, _VARINT, _VARINT), re.DOTALL)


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
            records = _records(store, posixpath.join(log_dir, run, name))
            yield from _parse(_without_superseded(records) if only_last else records, run)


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


def _without_superseded(records: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each tag's first and last event, and all that have several tags. The others are never decoded."""
    last: dict[bytes, bytes] = {}
    match = _EVENT_START.match
    for record in records:
        if found := match(record):
            start, tag_start = found.span(1)
            sizes_and_tag = record[start : tag_start + record[tag_start - 1]]
            if sizes_and_tag in last:
                last[sizes_and_tag] = record
                continue
            summary_size, summary_start = varint(record, start)
            value_size, value_start = varint(record, summary_start + 1)
            if summary_start + summary_size == value_start + value_size:
                last[sizes_and_tag] = record
        yield record
    yield from last.values()


def _records(store: ReadableStore, uri: str) -> Iterator[bytes]:
    """Yield a TFRecord file's small records, up to where a killed writer left off. Large ones are never scalars."""
    offset, length_at = 0, _LENGTH.unpack_from
    while (size := len(window := store.read(uri, offset, _WINDOW_BYTES))) >= _HEADER_BYTES:
        position = 0
        while (start := position + _HEADER_BYTES) <= size:
            end = start + length_at(window, position)[0]
            if end <= size:
                yield window[start:end]
            elif size < _WINDOW_BYTES or end > 1 << 40:
                return
            elif position:
                break
            position = end + _FOOTER_BYTES
        offset += position
