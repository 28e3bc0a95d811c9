"""Split a folder's files into parts, such that editing, adding or removing a file changes only its own part."""

import collections
import os
import zlib
from collections.abc import Mapping

# Files that take less than this together stay together.
WHOLE_BYTES = 8 << 20
LARGE_FILE_BYTES = 1 << 20
# Into how many parts the large files go at most, and as many for the small ones.
PARTS = 16


def split_into_parts(sizes: Mapping[str, int]) -> list[list[str]]:
    """Return the names in each part. A file's part follows from its name, and a script never shares a large file's."""
    if sum(sizes.values()) <= WHOLE_BYTES:
        return [list(sizes)]
    has_many_small = sum(size for size in sizes.values() if size < LARGE_FILE_BYTES) > WHOLE_BYTES
    parts = collections.defaultdict(list)
    for name, size in sizes.items():
        is_large = size >= LARGE_FILE_BYTES
        parts[is_large, zlib.crc32(os.fsencode(name)) % PARTS if is_large or has_many_small else 0].append(name)
    return [parts[key] for key in sorted(parts)]
