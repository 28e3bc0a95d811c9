"""Name the replica that failed first and its cause, with a hint where one is known."""

import re
import signal

from airflow_tfsub.backends.output import QUOTED_LINES, quoted
from airflow_tfsub.errors import (
    JobFailed,
    JobTimeout,
    OutOfMemory,
    ReplicaEvicted,
    ReplicaFailed,
    ScoringFailed,
    ScriptCannotRun,
)
from airflow_tfsub.jobs.status import KILLED, ReplicaInfo
from airflow_tfsub.remote.protocol.report import CANNOT_RUN, ENDED, EXPIRED, OUT_OF_MEMORY, PEER_FAILED, STOPPED, Report
from airflow_tfsub.storage.records import Failure

_MORE_MEMORY = "Raise memory in `resources`, or use smaller batches."
# Tried against the last exception only: a script may print, and survive, any of these words before it.
_CAUSES: list[tuple[str, type[JobFailed], str]] = [
    (r"ScoringError: (?P<problem>.*)[\s\S]*", ScoringFailed, "{problem}"),
    (
        r"ValueError: .*(PerReplica|create_per_worker_dataset)[\s\S]*",
        ScriptCannotRun,
        "Keras 3 cannot do this under this strategy. Its fit works on workers without `ps`. Otherwise set "
        "legacy_keras=True and use tf.keras rather than `import keras`, or write a training loop.",
    ),
    (
        r"ModuleNotFoundError: No module named '(?P<module>[^'.]+)[\s\S]*|\S+: No module named (?P<run>\w+).*",
        ScriptCannotRun,
        'The module "{module}" is missing. Add its package to `requirements`, or its files to `code`.',
    ),
    (
        r"[\s\S]*File system scheme '(?P<scheme>\w+)' not implemented[\s\S]*",
        ScriptCannotRun,
        "TensorFlow cannot open {scheme}:// paths, so the script must be given a local folder. Use a placeholder "
        'such as %input_path%, without staging="direct". On a local connection, copy the data there in a task before.',
    ),
    (
        r"\S*(MemoryError|ResourceExhaustedError: [\s\S]*(OOM|[Oo]ut of memory|allocat))[\s\S]*|.*std::bad_alloc.*",
        OutOfMemory,
        f"It ran out of memory. {_MORE_MEMORY}",
    ),
    (r".*: can't open file '.*", ScriptCannotRun, "A command starts in the top folder of `code`. Check its path."),
]
_NOT_FOUND = "Its program was not found. Check `command`; a script in `code` starts with python or ./"
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(Error|Exception)\b")
# How TensorFlow reports that another task has gone.
_PEER_GONE = re.compile(
    r"(Unavailable|Aborted|Cancelled|PSUnavailable)Error|[Cc]oordination ?[Ss]ervice|[Cc]ollective ops"
)


def is_knock_on_failure(replica: ReplicaInfo) -> bool:
    """Tell whether a replica died only because another one did."""
    report = replica.report
    if report is None or report.stage != ENDED or report.reason:
        return report is not None and report.reason == PEER_FAILED
    raised = report.exit_code in (1, -signal.SIGABRT, 128 + signal.SIGABRT)
    return raised and bool(_PEER_GONE.search(_last_error(replica)))


def diagnose(failed: list[ReplicaInfo]) -> Failure:
    first, *later = sorted(failed, key=lambda replica: (is_knock_on_failure(replica), _ended_at(replica)))
    kind, hint = _cause(first)
    host = first.host
    parts = [f"{first.name}{f' on {host}' if host else ''} {_how_it_ended(first)}", hint]
    if first.lines:
        parts.append(f"Its last lines:\n{quoted(_error_lines(first.lines))}")
    if later:
        parts.append(f"After it, {', '.join(replica.name for replica in later[:10])} failed too.")
    return Failure.of(kind, "\n".join(filter(None, parts)))


def _ended_at(replica: ReplicaInfo) -> float:
    return (replica.report.ended_at or replica.report.heartbeat) if replica.report else 0


def _how_it_ended(replica: ReplicaInfo) -> str:
    report, status = replica.report, replica.status
    if report is None or report.stage != ENDED:
        code = status.exit_code if status else None
        how = (status and status.reason) or ("it vanished" if code is None else f"its agent {describe_exit(code)}")
        return f"ended without a report: {how}."
    why = f": {status.reason}" if status and status.reason else ", by the machine or by somebody on it"
    by_cluster = status and (status.out_of_memory or status.evicted)
    sentences = {
        None: f"{describe_exit(report.exit_code or 0)}{why if by_cluster else ''}.",
        STOPPED: f"was told to stop{why}. {report.message}".strip(),
        PEER_FAILED: "was stopped because another replica had failed.",
        OUT_OF_MEMORY: f"was killed for using too much memory. {report.message}",
    }
    return sentences.get(report.reason, f"failed: {report.message}")


def describe_exit(code: int) -> str:
    # A shell turns its command's signal into 128 and up.
    number = -code if code < 0 else code - 128
    if number in list(signal.Signals):
        return f"was killed by {signal.Signals(number).name} (exit code {128 + number})"
    return f"exited with code {code}"


def _cause(replica: ReplicaInfo) -> tuple[type[JobFailed], str]:
    report = replica.report or Report()
    if replica.status and replica.status.evicted and report.reason in (None, STOPPED) and not _crashed(report):
        return ReplicaEvicted, ""
    if report.reason == OUT_OF_MEMORY or (replica.status and replica.status.out_of_memory):
        return OutOfMemory, _MORE_MEMORY
    if report.reason == STOPPED and report.message and not (replica.status and replica.status.reason):
        return ReplicaFailed, f"It was probably killed for that memory. {_MORE_MEMORY}"
    if report.reason == CANNOT_RUN or (not replica.report and replica.status and replica.status.exit_code == 127):
        return ScriptCannotRun, ""
    if report.reason == EXPIRED:
        return JobTimeout, ""
    if report.exit_code == 127 or report.message.endswith("command not found"):
        return ScriptCannotRun, _NOT_FOUND
    if report.reason is None and report.exit_code in KILLED:
        return ReplicaFailed, f"If nobody killed it, the machine ran out of memory. {_MORE_MEMORY}"
    if report.reason is None and report.exit_code and (report.exit_code > 0 or report.exit_code == -signal.SIGABRT):
        error = _last_error(replica)
        for pattern, kind, hint in _CAUSES:
            if match := re.fullmatch(pattern, error):
                names = match.groupdict()
                return kind, hint.format(**{**names, "module": names.get("module") or names.get("run")})
    return ReplicaFailed, ""


def _crashed(report: Report) -> bool:
    return report.reason is None and report.exit_code is not None and 0 < report.exit_code < 128


def _last_error(replica: ReplicaInfo) -> str:
    """Return the output from the last traceback's exception to the end, or else the last line."""
    start = _exception_start(replica.lines)
    return "\n".join(replica.lines[-1 if start is None else start :])


def _exception_start(lines: list[str]) -> int | None:
    starts = [number for number, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
    # Python reports what goes wrong while it exits with tracebacks of their own.
    starts = [number for number in starts if not (number and lines[number - 1].startswith("Exception ignored"))]
    numbers = range(starts[-1] if starts else 0, len(lines))
    return next((number for number in numbers if _EXCEPTION.match(lines[number])), None)


def _error_lines(lines: list[str]) -> list[str]:
    """Return the lines to quote. Of a long exception, such as one that prints a tensor, they are its two ends."""
    start = _exception_start(lines)
    if start is None or len(lines) - start <= QUOTED_LINES - 2:
        return lines
    first = lines[max(0, start - 2) : start + QUOTED_LINES - 7]
    return [*first, f"... {len(lines) - 4 - (start + QUOTED_LINES - 7):,} more lines ...", *lines[-4:]]
