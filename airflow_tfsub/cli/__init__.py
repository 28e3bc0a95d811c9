"""The `tfsub` command. It exits 0, 1 for a job that failed, and 2 for bad input."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from airflow_tfsub.errors import RequirementsError, SpecError, TfsubError

_JOB = "JOB is a job file in YAML or JSON, a TFJob manifest, or a Hadoop Submarine job's file or `job run` flags."


class _ToStderr(logging.Handler):
    """Logs to the current `sys.stderr`, which a progress line replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.module == "run":
        arguments.job = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    # A closed terminal or a `kill` must cancel a job as Ctrl-C does. Under nohup SIGHUP stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    log = logging.getLogger("airflow_tfsub")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
    try:
        getattr(importlib.import_module(f"{__name__}.{arguments.module}"), arguments.command.replace("-", "_"))(
            arguments
        )
    except KeyboardInterrupt:
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TfsubError, OSError) as error:
        print(f"tfsub: {error}", file=sys.stderr)
        return 2 if isinstance(error, SpecError | RequirementsError) else 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tfsub", description="Run and inspect jobs without a running Airflow.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, module: str, summary: str, connection: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(module=module)
        if connection:
            command.add_argument("--conn", default="tfsub_default", metavar="ID", help="an Airflow connection's id")
        return command

    demo = add("demo", "demo", "Train, export and serve a digit classifier through Airflow.", connection=False)
    demo.add_argument("--dir", default="tfsub-demo", help="where its Airflow home goes (default: %(default)s)")

    add("doctor", "doctor", "Check that jobs can run on a connection, and say how to fix what fails.")

    run = add("run", "run", "Run a job file and wait for its verdict. Ctrl-C cancels the job.")
    run.usage, run.epilog = "%(prog)s [--conn ID] [--json] JOB", _JOB
    run.add_argument("--json", action="store_true", help="print the result as JSON, and all else to stderr")

    render = add("render", "run", "Print the request that a job file leads to. Nothing is sent.", connection=False)
    render.usage, render.epilog = "%(prog)s [--backend BACKEND] JOB", _JOB
    render.add_argument("--backend", default="local", help="local, yarn, tfjob or indexed-jobs (default: %(default)s)")

    jobs = add("jobs", "jobs", "List the workspace's jobs and services.")
    jobs.add_argument("--all", action="store_true", help="list every ended job, not only the newest")
    jobs.add_argument("--json", action="store_true", help="print JSON")

    logs = add("logs", "jobs", "Print the output of a job or a service.")
    logs.add_argument("name", metavar="NAME", help="as `tfsub jobs` lists it")
    logs.add_argument("--replica", type=str.lower, help="only this one, such as worker-0")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until it ends")

    kill = add("kill", "jobs", "Cancel a job or stop a service, and wait until it is gone.")
    kill.add_argument("name", metavar="NAME", help="as `tfsub jobs` lists it")

    sweep = add("sweep", "sweep", "List the jobs whose tasks are no longer alive, and expired staging files.")
    sweep.add_argument("--delete", action="store_true", help="cancel and delete them too")
    sweep.add_argument("--days", help="for which an unused staging file is kept (default: 30)")
    sweep.add_argument("--job-days", help="after which an ended job goes too, with its logs (default: never)")

    models = add("models", "models", "List each model's versions, their metrics and origin, and what is served.")
    models.add_argument("name", metavar="NAME", nargs="?", help="only this model")
    models.add_argument("--all", action="store_true", help="list every version, not only the newest and those in use")
    models.add_argument("--json", action="store_true", help="print JSON, with every version")

    def add_for_service(name: str, summary: str) -> argparse.ArgumentParser:
        command = add(name, "services", summary)
        command.add_argument("name", metavar="SERVICE", help="as `tfsub jobs` lists it")
        return command

    endpoints = add_for_service("endpoints", "Print where a service, or a job's TensorBoard, answers just now.")
    output = endpoints.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--token", action="store_true", help="print its bearer token instead")

    predict = add_for_service("predict", "Send a service a REST request, and print its response.")
    predict.add_argument("request", metavar="REQUEST", help="JSON, a file with it, or - for standard input")

    rotate = add_for_service("rotate-token", "Give a service a new token, without a failed request.")
    rotate.add_argument("--grace", metavar="SECONDS", help="for which the old one is still accepted (default: a day)")
    rotate.add_argument("--generate", action="store_true", help="stop taking it from a connection")

    rollback = add_for_service("rollback", "Take a service back to the version that it served before.")
    rollback.add_argument("--version", metavar="N", help="go to this version instead")

    start = add_for_service("start", "Bring a stopped or dead service back, at the same address where it can.")
    start.add_argument("--env", action="append", default=[], metavar="NAME", help="take this variable from the shell")

    add_for_service("stop", "Stop a service, and wait until it is gone.")
    return parser
