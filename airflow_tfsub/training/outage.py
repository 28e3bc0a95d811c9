"""A passing fault of the cluster or of its storage is no verdict."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from airflow_tfsub.agent.patience import Passing
from airflow_tfsub.errors import StorageRefused, Unavailable

# How long they may fail to answer before whoever waits gives up, and how long storage may refuse.
OUTAGE_SECONDS, REFUSAL_SECONDS = 600.0, 60.0
_REFUSALS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "is full. Free some space, or raise its quota"),
    errno.EROFS: "is read-only. Make it writable",
    errno.EACCES: "is read-only, or closed to this connection. Check its rights",
}

T = TypeVar("T")


class Outage:
    """With `starting`, nothing runs yet, so only what is known to pass is waited for."""

    def __init__(self, starting: bool = False) -> None:
        self._since: float | None = None
        self._starting = starting

    @property
    def lasts(self) -> bool:
        return self._since is not None

    def ride_out(self, look: Callable[[], T], emit: Callable[[str], None]) -> T | None:
        """What `look` returns, or None while there is no answer."""
        try:
            result = look()
        except BrokenPipeError:
            # Whoever read the output has gone, and will not be back.
            raise
        except (Unavailable, OSError) as error:
            refusal = _refusal(error)
            if self._starting and (refusal or not isinstance(error, Unavailable | Passing)):
                raise refusal or error from None
            patience = REFUSAL_SECONDS if refusal else OUTAGE_SECONDS
            if self._since is None:
                self._since = time.monotonic()
                emit(f"Trying for up to {patience:g} s: {refusal or error}")
            if time.monotonic() - self._since > patience:
                raise refusal or Unavailable(f"There was no answer for {patience:g} s: {error}") from error
            return None
        self._since = None
        return result


def _refusal(error: BaseException) -> StorageRefused | None:
    cause = error if isinstance(error, OSError) else error.__cause__
    how = _REFUSALS.get(cause.errno or 0) if isinstance(cause, OSError) else None
    return StorageRefused(f"The workspace, or another of the task's paths, {how}: {cause}") if how else None
