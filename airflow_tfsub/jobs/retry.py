"""Retry transient faults of the cluster or its storage, so that they do not become a verdict."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from airflow_tfsub.errors import StorageRefused, Unavailable
from airflow_tfsub.remote.fs.retry import TransientError
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS

_REFUSALS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "is full. Free some space, or raise its quota"),
    errno.EROFS: "is read-only. Make it writable",
    errno.EACCES: "is read-only, or closed to this connection. Check its rights",
}

T = TypeVar("T")


class RetryWindow:
    """Tolerates faults for a limited time. With `starting` nothing runs yet, so only transient ones are tolerated."""

    def __init__(self, starting: bool = False) -> None:
        self._since: float | None = None
        self._starting = starting

    @property
    def is_open(self) -> bool:
        """Whether the last call failed, so that the time limit is running."""
        return self._since is not None

    def call(self, action: Callable[[], T], emit: Callable[[str], None]) -> T | None:
        """Return the result of `action`, or None after a fault. Raise once faults have lasted for too long."""
        try:
            result = action()
        except BrokenPipeError:
            # Whoever read the output has gone, and will not be back.
            raise
        except (Unavailable, OSError) as error:
            refusal = _refusal(error)
            if self._starting and (refusal or not isinstance(error, Unavailable | TransientError)):
                raise refusal or error from None
            retry_seconds = TIMEOUTS.refusal if refusal else TIMEOUTS.outage
            if self._since is None:
                self._since = time.monotonic()
                emit(f"Trying for up to {retry_seconds:g} s: {refusal or error}")
            if time.monotonic() - self._since > retry_seconds:
                raise refusal or Unavailable(f"There was no answer for {retry_seconds:g} s: {error}") from error
            return None
        self._since = None
        return result


def with_retries(action: Callable[[], T], emit: Callable[[str], None], pause: Callable[[], None]) -> T:
    """Call `action`, which must be safe to repeat, and retry it while the cluster or its storage does not answer."""
    retry_window = RetryWindow(starting=True)
    while (results := retry_window.call(lambda: [action()], emit)) is None:
        pause()
    return results[0]


def _refusal(error: BaseException) -> StorageRefused | None:
    cause = error if isinstance(error, OSError) else error.__cause__
    how = _REFUSALS.get(cause.errno or 0) if isinstance(cause, OSError) else None
    return StorageRefused(f"The workspace, or another of the task's paths, {how}: {cause}") if how else None
