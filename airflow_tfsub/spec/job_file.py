"""Read a job file: YAML or JSON with TFTrainOperator's arguments as keys, a TFJob manifest or a Submarine job."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from airflow_tfsub.agent.command import PATHS
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec import submarine, tfjob
from airflow_tfsub.spec.base import refuse_unknown_keys
from airflow_tfsub.spec.command_line import flags_in
from airflow_tfsub.spec.job import JobSpec, overridden
from airflow_tfsub.spec.job_rules import parse_job
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.spec.yaml_text import only_one, read_documents, read_text


def load_job(path: str, overrides: Mapping[str, Any] | None = None, folder: str = ".") -> tuple[JobSpec, str]:
    """The job, and the folder at which its requirements' paths start.

    Paths in the file start at its own folder, and those in `overrides` at `folder`.
    """
    own_folder = os.path.dirname(os.path.abspath(path))
    given = {key: value for key, value in (overrides or {}).items() if value is not None}
    for field in ("code", "environment", *PATHS):
        if isinstance(given.get(field), str) and given[field].strip():
            given[field] = absolute(given[field], folder)
    if "files" in given:
        files = JobSpec.parse({"files": given["files"]}).files
        given["files"] = {place: absolute(uri, folder) for place, uri in files.items()}
    stored, lines, reword = _read(path, given)
    try:
        spec = parse_job(overridden(stored, given), own_folder)
    except SpecError as error:
        messages = []
        for message in str(error).splitlines():
            from_argument = message.partition(":")[0].partition(".")[0] in given
            messages.append(message if from_argument else _placed(reword(message), path, lines))
        raise SpecError("\n".join(messages)) from None
    return spec, folder if "requirements" in given else own_folder


def load_flags(words: Sequence[str], folder: str) -> JobSpec:
    """A job from Submarine's `job run` flags."""
    job = submarine.translate(_with_its_file(words, folder))
    try:
        return parse_job(job, folder)
    except SpecError as error:
        raise SpecError("\n".join(submarine.in_its_words(line, True) for line in str(error).splitlines())) from None


def _read(path: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int], Callable[[str], str]]:
    """The file's values as our arguments, the line of each key, and what puts an error into the file's own terms."""
    text = read_text(path)
    lines: dict[str, int] = {}
    with _placing(path, lines):
        flags = flags_in(text)
    # An argument may supply what a Submarine role lacks.
    supplied = {key: given[key] for key in ("resources", "command", "image") if key in given}
    if flags is not None:
        with _placing(path, lines):
            job = submarine.translate(_with_its_file(flags, os.path.dirname(path)) | supplied)
        return job, lines, lambda message: submarine.in_its_words(message, True)
    documents = read_documents(path, text)
    if any(tfjob.is_manifest(found) for found, _ in documents):
        lines = next((lines for found, lines in documents if found.get("kind") == tfjob.KIND), {})
        with _placing(path, lines):
            return tfjob.read_manifest(found for found, _ in documents).arguments(), lines, str
    found, lines = only_one(path, documents)
    if submarine.is_job(found):
        with _placing(path, lines):
            job = submarine.translate(submarine.flatten(found) | supplied)
        return job, lines, lambda message: submarine.in_its_words(message, False)
    if "components" in found:
        raise SpecError(
            f"{path}: this is a YARN service's own specification, which cannot be run as a job. Write its components "
            "as `workers` and `ps`, with their `command` and `resources`."
        )
    for key in found:
        try:
            refuse_unknown_keys([key], set(JobSpec.model_fields) - {"manifest"})
        except SpecError as error:
            raise SpecError(f"{path}, line {lines.get(key, 1)}: {error}") from None
    return found, lines, str


def _with_its_file(flags: Sequence[str], folder: str) -> submarine.Flat:
    flat, path = submarine.from_flags(flags)
    if path is None:
        return flat
    path = os.path.join(folder, path)
    found, lines = only_one(path, read_documents(path, read_text(path)))
    with _placing(path, lines):
        return submarine.merged(submarine.flatten(found), flat)


@contextlib.contextmanager
def _placing(path: str, lines: Mapping[str, int]) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(_placed(str(error), path, lines)) from None


def _placed(message: str, path: str, lines: Mapping[str, int]) -> str:
    """With the line of the key that it starts with, or else of the nearest around that."""
    key = re.split("[: ]", message)[0]
    while key and key not in lines:
        key = key.rpartition(".")[0]
    return f"{path}, line {lines[key]}: {message}" if key else f"{path}: {message}"
