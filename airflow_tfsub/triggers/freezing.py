"""Keep garbage collection from blocking a triggerer's event loop, by exempting the objects that are there to stay.

A full collection takes 0.2 s for Airflow's modules alone, and as long again for every few thousand triggers. A frozen
object is still freed with its last reference, so only what is in a reference cycle stays.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator

# Objects are frozen again whenever this many more triggers run than ever before.
STEP = 250

_running = 0


@functools.cache
def freeze_once(occasion: object) -> None:
    """Exempt all existing objects from garbage collection, the first time that this occasion comes."""
    gc.freeze()


@contextlib.contextmanager
def counted_trigger() -> Iterator[int]:
    """Count a trigger as running, and yield how many whole steps of them run. Use it on the event loop only."""
    global _running
    _running += 1
    try:
        yield _running // STEP
    finally:
        _running -= 1
