"""Tell whether a TensorFlow checkpoint's files are all there, without TensorFlow.

A checkpoint, like a SavedModel's variables, is `<prefix>.index` and `<prefix>.data-<i>-of-<n>`. The index is a
LevelDB table whose values say in which data file, and where in it, each tensor lies.
"""

from __future__ import annotations

from typing import Iterator

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_SHARD_COUNT = 1  # in BundleHeaderProto
_SHARD, _OFFSET, _SIZE = 3, 4, 5  # in BundleEntryProto


def is_index(data: bytes) -> bool:
    return data.endswith(_MAGIC)


def data_files(index: bytes) -> dict[str, int]:
    """The least size of each data file, by the suffix that follows the prefix. ValueError if the index is broken."""
    if len(index) < _FOOTER_BYTES or not is_index(index):
        raise ValueError("the index is cut short")
    count = 0
    sizes: dict[int, int] = {}
    try:
        _, position = _varint(index, len(index) - _FOOTER_BYTES)
        _, position = _varint(index, position)
        for _, handle in _block(index, index[position:]):
            for key_length, value in _block(index, handle):
                numbers = _numbers(value)
                if key_length == 0:
                    count = numbers.get(_SHARD_COUNT, 0)
                else:
                    shard = numbers.get(_SHARD, 0)
                    sizes[shard] = max(sizes.get(shard, 0), numbers.get(_OFFSET, 0) + numbers.get(_SIZE, 0))
    except IndexError:
        raise ValueError("the index is damaged") from None
    if not count:
        raise ValueError("the index has no header")
    return {f".data-{shard:05d}-of-{count:05d}": size for shard, size in sizes.items()}


def _block(table: bytes, handle: bytes) -> Iterator[tuple[int, bytes]]:
    """Each entry's key length and value."""
    position, after = _varint(handle, 0)
    end = position + _varint(handle, after)[0]
    if table[end] != 0:
        raise ValueError("the index is compressed, which TensorFlow never does")
    end -= 4 + 4 * int.from_bytes(table[end - 4 : end], "little")
    while position < end:
        shared, position = _varint(table, position)
        unshared, position = _varint(table, position)
        size, position = _varint(table, position)
        position += unshared + size
        yield shared + unshared, table[position - size : position]


def _numbers(message: bytes) -> dict[int, int]:
    """The integer fields of a protocol buffer, by number."""
    found = {}
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 in (0, 2):
            value, position = _varint(message, position)
            if tag & 7 == 0:
                found[tag >> 3] = value
            else:
                position += value
        else:
            position += 8 if tag & 7 == 1 else 4
    return found


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position += 1
        shift += 7
        if byte < 0x80:
            return value, position
