"""Name the replica that failed first, its cause, and the cure where one is known."""

from __future__ import annotations

import re
import signal

from airflow_tfsub.agent import plan
from airflow_tfsub.backends.output import quoted
from airflow_tfsub.errors import JobFailed, JobTimeout, OutOfMemory, ReplicaEvicted, ReplicaFailed, ScriptCannotRun
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.view import KILLED, Replica

_MORE_MEMORY = "Raise memory in `resources`, or use smaller batches."
# Tried against the last exception only: a script may print, and survive, any of these words before it.
_CAUSES: list[tuple[str, type[JobFailed], str]] = [
    (
        r"ValueError: .*(PerReplica|create_per_worker_dataset)[\s\S]*",
        ScriptCannotRun,
        "Keras 3's fit() does not work under a distribution strategy. Set legacy_keras=True and use tf.keras rather "
        "than `import keras`, or write a training loop.",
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
# How TensorFlow says that another task has gone.
_ECHO = re.compile(r"(Unavailable|Aborted|Cancelled|PSUnavailable)Error|[Cc]oordination ?[Ss]ervice|[Cc]ollective ops")


def is_echo(replica: Replica) -> bool:
    """Whether it died only because another one did."""
    report = replica.report
    if report is None or report.stage != plan.ENDED or report.reason:
        return report is not None and report.reason == plan.PEER_FAILED
    return report.exit_code in (1, -signal.SIGABRT, 128 + signal.SIGABRT) and bool(_ECHO.search(_last_error(replica)))


def diagnose(failed: list[Replica]) -> Failure:
    first, *later = sorted(failed, key=lambda replica: (is_echo(replica), _ended_at(replica)))
    kind, cure = _cause(first)
    host = (first.status and first.status.host) or (first.report and first.report.host)
    parts = [f"{first.name}{f' on {host}' if host else ''} {_how_it_ended(first)}", cure]
    if first.lines:
        parts.append(f"Its last lines:\n{quoted(first.lines)}")
    if later:
        parts.append(f"After it, {', '.join(replica.name for replica in later[:10])} failed too.")
    return Failure.of(kind, "\n".join(filter(None, parts)))


def _ended_at(replica: Replica) -> float:
    return (replica.report.ended_at or replica.report.heartbeat) if replica.report else 0


def _how_it_ended(replica: Replica) -> str:
    report, status = replica.report, replica.status
    if report is None or report.stage != plan.ENDED:
        code = status.exit_code if status else None
        how = (status and status.reason) or ("it vanished" if code is None else f"its agent {exit_words(code)}")
        return f"ended without a report: {how}."
    why = f": {status.reason}" if status and status.reason else ", by the machine or by somebody on it"
    taken = status and (status.out_of_memory or status.evicted)
    sentences = {
        None: f"{exit_words(report.exit_code or 0)}{why if taken else ''}.",
        plan.STOPPED: f"was told to stop{why}. {report.message}".strip(),
        plan.PEER_FAILED: "was stopped because another replica had failed.",
        plan.OUT_OF_MEMORY: f"was killed for using too much memory. {report.message}",
    }
    return sentences.get(report.reason, f"failed: {report.message}")


def exit_words(code: int) -> str:
    # A shell turns its command's signal into 128 and up.
    number = -code if code < 0 else code - 128
    if number in list(signal.Signals):
        return f"was killed by {signal.Signals(number).name} (exit code {128 + number})"
    return f"exited with code {code}"


def _cause(replica: Replica) -> tuple[type[JobFailed], str]:
    report = replica.report or plan.Report()
    if replica.status and replica.status.evicted and report.reason in (None, plan.STOPPED) and not _crashed(report):
        return ReplicaEvicted, ""
    if report.reason == plan.OUT_OF_MEMORY or (replica.status and replica.status.out_of_memory):
        return OutOfMemory, _MORE_MEMORY
    if report.reason == plan.STOPPED and report.message and not (replica.status and replica.status.reason):
        return ReplicaFailed, f"It was probably killed for that memory. {_MORE_MEMORY}"
    if report.reason == plan.UNFIT or (not replica.report and replica.status and replica.status.exit_code == 127):
        return ScriptCannotRun, ""
    if report.reason == plan.EXPIRED:
        return JobTimeout, ""
    if report.exit_code == 127 or report.message.endswith("command not found"):
        return ScriptCannotRun, _NOT_FOUND
    if report.reason is None and report.exit_code in KILLED:
        return ReplicaFailed, f"If nobody killed it, the machine ran out of memory. {_MORE_MEMORY}"
    if report.reason is None and report.exit_code and (report.exit_code > 0 or report.exit_code == -signal.SIGABRT):
        error = _last_error(replica)
        for pattern, kind, cure in _CAUSES:
            if match := re.fullmatch(pattern, error):
                names = match.groupdict()
                return kind, cure.format(**{**names, "module": names.get("module") or names.get("run")})
    return ReplicaFailed, ""


def _crashed(report: plan.Report) -> bool:
    return report.reason is None and report.exit_code is not None and 0 < report.exit_code < 128


def _last_error(replica: Replica) -> str:
    """From the last traceback's exception to the end of the output, or else the last line."""
    lines = replica.lines
    starts = [number for number, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
    # Python reports what goes wrong while it exits with tracebacks of their own.
    starts = [number for number in starts if not (number and lines[number - 1].startswith("Exception ignored"))]
    for number in range(starts[-1] if starts else 0, len(lines)):
        if _EXCEPTION.match(lines[number]):
            return "\n".join(lines[number:])
    return lines[-1] if lines else ""
