"""Split a folder's files into parts, such that editing, adding or removing a file changes only its own part."""

import bisect
import collections
import os
import zlib
from collections.abc import Mapping

# Files that take less than this together stay together.
WHOLE_BYTES = 8 << 20
# The limits between small, medium and large files. Scripts are small, and so share no part with most data.
SIZE_LIMITS = (32 << 10, 1 << 20)
# Into how many parts the files of one such size go, if they do not stay together.
PARTS = 16


def split_into_parts(sizes: Mapping[str, int]) -> list[list[str]]:
    """Return the names in each part. A file's part follows from its name and its rough size."""
    if sum(sizes.values()) <= WHOLE_BYTES:
        return [list(sizes)]
    classes = {name: bisect.bisect(SIZE_LIMITS, size) for name, size in sizes.items()}
    totals, parts = collections.Counter[int](), collections.defaultdict(list)
    for name, size in sizes.items():
        totals[classes[name]] += size
    for name, size_class in classes.items():
        number = zlib.crc32(os.fsencode(name)) % PARTS if totals[size_class] > WHOLE_BYTES else 0
        parts[size_class, number].append(name)
    return [parts[key] for key in sorted(parts)]
