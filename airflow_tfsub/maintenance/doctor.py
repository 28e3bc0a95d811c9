"""Check everything that a job needs from a connection, with a hint for each failure."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.interfaces import LOGIN, REACHABILITY
from airflow_tfsub.errors import TfsubError, Unavailable
from airflow_tfsub.remote.fs.store import join, random_id

OK, FAILED, SKIPPED = "ok", "FAILED", "skipped"
# For one check. A job would wait longer, but here a person does.
CHECK_SECONDS = 15.0
_NOT_UNDERSTOOD = (
    "The server's answer is not what this kind of server gives. Check that the connection's addresses and ports name "
    "the right servers, and no login page of a proxy."
)


class CheckResult(NamedTuple):
    """The outcome of one health check."""

    check: str
    outcome: str
    text: str


def run_checks(cluster: ClusterContext, begin: Callable[[str], object] = str) -> Iterator[CheckResult]:
    """Run the connection's health checks. `begin` is called with the name of each of the cluster's before it runs."""
    stores, of_storage = cluster.workspace.stores, {}
    if stores.s3.is_configured:
        of_storage["S3"] = stores.s3.check
    if stores.gcs:
        of_storage["GCS"] = stores.gcs.check
    # Side by side, so that the time limits of servers that hang do not add up.
    with ThreadPoolExecutor() as pool:
        checks = {**of_storage, "workspace": lambda: _check_workspace(cluster)}
        later = [pool.submit(_run_check, name, check, CHECK_SECONDS) for name, check in checks.items()]
        yield from run_in_order(cluster.backend.checks.health_checks(), begin, CHECK_SECONDS)
        yield from (each.result() or _no_answer(name) for name, each in zip(checks, later, strict=True))


def run_in_order(
    checks: Mapping[str, Callable[[], str]], begin: Callable[[str], object] = str, seconds: float | None = None
) -> Iterator[CheckResult]:
    """Run these checks. The rest is skipped once reachability or the login fails, or a check takes over `seconds`."""
    blocked = None
    for name, check in checks.items():
        if blocked:
            yield CheckResult(name, SKIPPED, f"It needs {blocked}.")
            continue
        begin(name)
        result = _run_check(name, check, seconds)
        if not result or (result.outcome == FAILED and name in (REACHABILITY, LOGIN)):
            blocked = name
        yield result or _no_answer(name)


def _run_check(name: str, check: Callable[[], str], seconds: float | None) -> CheckResult | None:
    """Return a check's result, or None if it has none in time. It then runs on until its request's own time-out."""
    results = queue.SimpleQueue[CheckResult]()

    def run() -> None:
        result = CheckResult(name, FAILED, _NOT_UNDERSTOOD)
        try:
            result = CheckResult(name, OK, check())
        except TfsubError as error:
            result = CheckResult(name, FAILED, str(error))
        except (LookupError, ValueError, TypeError, AttributeError):
            # Such an error names only the key or the index that the answer lacks.
            pass
        except OSError as error:
            result = CheckResult(name, FAILED, str(error))
        finally:
            results.put(result)

    threading.Thread(target=run, daemon=True).start()
    try:
        return results.get(timeout=seconds)
    except queue.Empty:
        return None


def _no_answer(name: str) -> CheckResult:
    hint = "Check the connection's addresses, and that no firewall or proxy on the way drops the requests."
    return CheckResult(name, FAILED, f"The server has not answered within {CHECK_SECONDS:g} s. {hint}")


def _check_workspace(cluster: ClusterContext) -> str:
    """Create, read and delete a file in the way that a job's record is written."""
    workspace = cluster.workspace
    store, probe = workspace.store.without_retries(), join(workspace.uri, f".doctor-{random_id()}")
    try:
        store.create(probe, b"trial")
        try:
            store.read(probe)
        finally:
            store.delete(probe)
    except OSError as error:
        denied = isinstance(error, PermissionError)
        hint = "Let the connection's user write there" if denied else "Check its address and its space"
        raise Unavailable(
            f"{workspace.uri} cannot be written: {str(error).rstrip('.')}. {hint}, or set another `workspace`."
        ) from None
    if not workspace.is_configured:
        return "There is none, and records can be kept in the namespace. Results and models need one."
    return f"{workspace.uri} is writable."
