"""What must hold between a job's arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from airflow_tfsub.agent.command import PATHS
from airflow_tfsub.agent.store import scheme_of
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec import commands
from airflow_tfsub.spec.base import is_known
from airflow_tfsub.spec.commands import Command
from airflow_tfsub.spec.job import ROLES, JobSpec
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.spec.tfjob import Manifest


def parse_job(given: Mapping[str, Any], folder: str | None) -> JobSpec:
    """Check a whole job. Rules that depend on a LATER value are left for when it is known.

    Relative paths start at `folder`. Without one they stay relative and are not looked for.
    """
    spec = JobSpec.parse(given)

    def known(*fields: str) -> bool:
        return all(is_known(given.get(field)) for field in fields)

    def check_input(field: str, text: Command) -> None:
        if commands.uses(text, "input_path") and not spec.input_path and known("input_path"):
            raise SpecError(f"input_path: {field} uses %input_path%, but there is none. Pass input_path=.")

    _check_counts(spec, known("workers", "chief"))
    if known("input_path", "staging", "image", *ROLES):
        _check_input_and_files(spec)
    if known("command", "resources", *ROLES):
        spec.roles()
    elif known("resources", *ROLES):
        spec.model_copy(update={"command": "later"}).roles()
    if spec.manifest:
        _check_manifest(spec, spec.manifest)
    for field, command in _commands(spec).items():
        check_input(field, command)
        script = commands.script_of(command)
        has_image = spec.manifest or spec.image or any(role.image for role in spec.given_roles().values())
        if script and not (spec.code or spec.files or has_image) and known("code", "files", "image"):
            raise SpecError(f"code: it is missing, and {field} runs {script}. Pass the folder or file that holds it.")
    for field, env in {"env": spec.env, **{f"{a}.env": role.env for a, role in spec.given_roles().items()}}.items():
        for name, value in env.items():
            try:
                commands.check_placeholders(value)
            except ValueError as error:
                raise SpecError(f"{field}: in {name}, {error}") from None
            check_input(field, value)
    if folder is None:
        return spec
    located = ("code", "environment", *PATHS)
    spec = spec.model_copy(update={f: absolute(getattr(spec, f), folder) for f in located if getattr(spec, f)})
    spec = spec.model_copy(update={"files": {place: absolute(uri, folder) for place, uri in spec.files.items()}})
    spec = spec.model_copy(update={"yarn": spec.yarn.starting_at(folder)})
    for field, path in [
        ("code", spec.code),
        ("environment", spec.environment),
        *(("files", f) for f in spec.files.values()),
    ]:
        if path and scheme_of(path) == "file" and not os.path.exists(path):
            raise SpecError(f"{field}: {path} does not exist. A relative path starts at {os.path.abspath(folder)}.")
    return spec


def _check_counts(spec: JobSpec, leaders_known: bool) -> None:
    roles = spec.given_roles()
    for argument in ("chief", "evaluator"):
        if argument in roles and roles[argument].replicas > 1:
            raise SpecError(
                f"{argument}: a job has at most one, not {roles[argument].replicas}. Write {argument}=1, and "
                "scale with workers=."
            )
    if leaders_known and "chief" not in roles and "workers" not in roles:
        raise SpecError("workers: a job needs a chief or at least one worker. Write workers=1.")
    if spec.board and (spec.board.command or spec.board.replicas > 1):
        raise SpecError(
            "tensorboard: there is one, with no command. Write tensorboard=True, or give its resources and image."
        )


def _check_input_and_files(spec: JobSpec) -> None:
    roles = spec.given_roles()
    mounted = next((place for place in spec.files if place.startswith("/")), None)
    if mounted and not spec.manifest and not all(role.image or spec.image for role in roles.values()):
        raise SpecError(f"files: {mounted} is a full path, which needs an `image`. Give a name beside the code.")
    if not spec.shard_input:
        return
    if not spec.input_path:
        raise SpecError("shard_input: there is no input to split. Pass input_path=.")
    if spec.staging == "direct":
        raise SpecError('shard_input: with staging="direct" the script gets the whole path. Leave one of them out.')
    if "chief" in roles and "ps" in roles and spec.chief_name == "chief":
        raise SpecError(
            "shard_input: under ParameterServerStrategy the workers open what the chief names. Leave it out."
        )


def _check_manifest(spec: JobSpec, manifest: Manifest) -> None:
    if spec.uses("input_path") and not spec.input_path:
        raise SpecError("input_path: the job uses %input_path%, but there is none. Pass input_path=.")
    for name, role in spec.roles().items():
        if name in manifest.roles and not role.image and not manifest.container(name).get("image"):
            raise SpecError(f"image: the manifest's {name} has none. Add one, or pass image=.")
        if spec.needs_agent() and not role.command and not manifest.container(name).get("command"):
            raise SpecError(
                f"command: code, packages and paths come with an agent, which cannot start the entry point of {name}'s "
                "image. Give its container a `command`, or pass command=."
            )


def _commands(spec: JobSpec) -> dict[str, Command]:
    found = {f"{argument}.command": role.command for argument, role in spec.given_roles().items() if role.command}
    return {"command": spec.command, **found} if spec.command else found
