"""`tfsub run` and `tfsub render`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from airflow_tfsub.agent.store import unique
from airflow_tfsub.backends.site import KUBERNETES, LOCAL, YARN, Site
from airflow_tfsub.cli.connections import connect, offline_site
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.errors import JobInterrupted, SpecError
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.spec.job_file import load_flags, load_job
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.following import Follower
from airflow_tfsub.training.identity import Origin, Try
from airflow_tfsub.training.planning import make_launch, prepare_work
from airflow_tfsub.training.submission import new_record, start
from airflow_tfsub.training.supervisor import Job

# The connection type behind each --backend, and its options.
_BACKENDS = {
    "local": (LOCAL, {}),
    "yarn": (YARN, {}),
    "tfjob": (KUBERNETES, {}),
    "indexed-jobs": (KUBERNETES, {"controller": "indexed-jobs"}),
}


def run(arguments: Namespace) -> None:
    spec, folder, label = _load(arguments.job)
    site = connect(arguments.conn)
    with progress("Packing code and packages"):
        job = start(site, _origin(site, label), Try(unique()), lambda: prepare_work(site, spec, folder))
    try:
        result = _follow(job, arguments.json)
    except BaseException:
        # A job that has ended is left as it is.
        with progress(f"Job {job.name}: stopping"):
            record = job.cancel(Failure.of(JobInterrupted, "`tfsub run` was interrupted, and cancelled the job."))
        if arguments.json and record.failure:
            print(json.dumps({"job": job.name, "error": record.failure.kind, "message": record.failure.message}))
        if record.failure and isinstance(record.failure.error(), JobInterrupted):
            with contextlib.suppress(OSError):
                print(record.failure.message, file=sys.stderr)
        raise
    if arguments.json:
        print(json.dumps(result, indent=2))
        return
    print(f"Job {job.name} succeeded.")
    for key in ("saved_model_path", "output_path", "metrics"):
        if result[key]:
            print(f"  {key}: {result[key]}")


def render(arguments: Namespace) -> None:
    if arguments.backend not in _BACKENDS:
        raise SpecError(f'--backend: this release has no "{arguments.backend}". {suggestion("", _BACKENDS)}')
    spec, folder, label = _load(arguments.job)
    conn_type, options = _BACKENDS[arguments.backend]
    site = offline_site(conn_type, **options)
    origin = _origin(site, label)
    record = new_record(origin.job_name(1), origin, Try(unique()), prepare_work(site, spec, folder, dry=True))
    launch = make_launch(site, record)
    for note in site.backend.unhonoured(launch):
        print(note, file=sys.stderr)
    if board := Board.of(site, record):
        request = json.dumps(site.backend.render(board.launch()), indent=2)
        print(f"TensorBoard has a request of its own:\n{request}", file=sys.stderr)
    print(json.dumps(site.backend.render(launch), indent=2))


def _follow(job: Job, to_stderr: bool) -> dict[str, Any]:
    with progress(f"Job {job.name}: submitting") as show:

        def emit(line: str) -> None:
            print(line, file=sys.stderr if to_stderr else sys.stdout, flush=True)
            if record := job.revisions.last_seen:
                show(f"Job {job.name}, attempt {record.attempt}: {record.status}")

        return Follower(job, emit).wait()


def _load(words: list[str]) -> tuple[JobSpec, str, str]:
    """The job, the folder at which its paths start, and a word for its name."""
    if not words:
        raise SpecError("JOB: it is missing. Name a job file.")
    if len(words) == 1 and not words[0].startswith("-"):
        return *load_job(words[0]), Path(words[0]).stem
    flags = words[2:] if words[:2] == ["job", "run"] else words
    return load_flags(flags, os.getcwd()), os.getcwd(), "submarine"


def _origin(site: Site, label: str) -> Origin:
    return Origin(site.settings.deployment or "", None, unique(), label)
