"""Delete a finished launch from its cluster, in the background where that takes seconds."""

import atexit
import logging
import threading

from airflow_tfsub.backends.base import Backend
from airflow_tfsub.errors import TfsubError

log = logging.getLogger(__name__)

_running: set[threading.Thread] = set()


def delete_launch(backend: Backend, launch: str, only_if_gone: bool = False) -> None:
    """Delete a launch. A fault is only logged, since it must not change the job's verdict and a sweep mends it."""
    try:
        if not only_if_gone or backend.describe(launch).gone:
            backend.delete(launch)
    except (TfsubError, OSError) as error:
        log.warning("%s could not be cleared away from the cluster: %s", launch, error)


def delete_launch_later(backend: Backend, launch: str) -> None:
    """Delete a launch in a thread, for which the process waits as it exits. Airflow has the task's state by then."""

    def delete() -> None:
        try:
            delete_launch(backend, launch)
        finally:
            _running.discard(thread)

    thread = threading.Thread(target=delete, daemon=True)
    thread.start()
    _running.add(thread)
    # Airflow ends a task's process without joining its threads, and runs only the handlers from after its fork.
    atexit.unregister(wait_for_deletions)
    atexit.register(wait_for_deletions)


def wait_for_deletions() -> None:
    """Wait until every launch that is being deleted in the background is gone."""
    for thread in list(_running):
        thread.join()
