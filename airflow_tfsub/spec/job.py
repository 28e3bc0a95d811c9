"""A training or data preparation job, as its author describes it."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from airflow_tfsub.agent.command import PATHS, PLACEHOLDERS
from airflow_tfsub.agent.store import lies_in, scheme_of
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec import commands, values
from airflow_tfsub.spec.base import Spec, is_known
from airflow_tfsub.spec.commands import Command
from airflow_tfsub.spec.kubernetes import KubernetesSpec, PodSettings, mount_paths
from airflow_tfsub.spec.resources import AS_WRITTEN, Resources, ResourcesField
from airflow_tfsub.spec.service import BOARD_RESOURCES, DnsName, Ingress
from airflow_tfsub.spec.software import Flag, Seconds, Software, Text, Variables, absolute
from airflow_tfsub.spec.tfjob import Manifest
from airflow_tfsub.spec.yarn import Placement, YarnSpec

# From the argument to TensorFlow's name for the role. The first one present leads.
ROLES = {"chief": "chief", "workers": "worker", "ps": "ps", "evaluator": "evaluator"}

CommandField = Annotated[Command, PlainValidator(commands.parse_command)]


def _files(value: object) -> dict[str, str]:
    """Each source by its place: a relative path beside the code, or a full one in an image."""
    if isinstance(value, Mapping):
        pairs = [(values.text(place), values.text(source)) for place, source in value.items()]
    else:
        sources = map(values.text, value if isinstance(value, list | tuple) else [value])
        pairs = [(posixpath.basename(source.rstrip("/")), source) for source in sources]
    placed: dict[str, str] = {}
    for place, source in pairs:
        normal = posixpath.normpath(place)
        if normal.split("/")[0] in (".", "..") or normal == "/":
            raise ValueError(f'"{place}" is no place for {source}. Give a name, as in {{"vocab.txt": "{source}"}}.')
        if normal in placed:
            raise ValueError(f'two would be called "{normal}". Give each its name, as in {{"other": "{source}"}}.')
        placed[normal] = source
    return placed


class RoleSpec(Spec):
    replicas: Annotated[int, BeforeValidator(values.whole(0, values.MAX_REPLICAS))] = 1
    command: CommandField | None = None
    resources: ResourcesField | None = None
    image: Text | None = None
    env: Variables = {}
    yarn: Placement = Field(default_factory=Placement)
    kubernetes: PodSettings = Field(default_factory=PodSettings)

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        if isinstance(data, Mapping | cls):
            return data
        switch = isinstance(data, bool) or str(data).lower() in ("true", "false")
        return {"replicas": values.whole(0, values.MAX_REPLICAS)(int(values.flag(data)) if switch else data)}


class JobsBoard(RoleSpec):
    resources: ResourcesField = BOARD_RESOURCES
    keep_for: Annotated[float, BeforeValidator(values.pause)] = 600
    dns_name: DnsName | None = None
    ingress: Ingress | None = None


@dataclass(frozen=True)
class Role:
    """A role with the job's defaults filled in."""

    replicas: int
    command: Command
    resources: Resources
    image: str | None
    env: dict[str, str]
    placement: Placement
    pod: PodSettings


class JobSpec(Software):
    code: Text | None = None
    command: CommandField | None = None
    resources: ResourcesField | None = None
    workers: RoleSpec | None = None
    ps: RoleSpec | None = None
    chief: RoleSpec | None = None
    evaluator: RoleSpec | None = None
    tensorboard: JobsBoard | None = None
    chief_name: Annotated[str, BeforeValidator(values.choice("chief", "master"))] = "chief"
    files: Annotated[dict[str, str], BeforeValidator(_files)] = {}
    shard_input: Flag = False
    input_path: Annotated[str, BeforeValidator(values.location("output_path", "uri"))] | None = None
    output_path: Text | None = None
    checkpoint_path: Text | None = None
    saved_model_path: Text | None = None
    log_dir: Text | None = None
    staging: Annotated[str, BeforeValidator(values.choice("auto", "copy", "direct"))] = "auto"
    legacy_keras: Flag = False
    max_restarts: Annotated[int, BeforeValidator(values.whole(0, 1000))] = 0
    evaluator_grace: Annotated[float, BeforeValidator(values.pause)] = 60
    queue: Text | None = None
    scheduler: Text | None = None
    gang: Flag = False
    yarn: YarnSpec = Field(default_factory=YarnSpec)
    kubernetes: KubernetesSpec = Field(default_factory=KubernetesSpec)
    manifest: Manifest | None = None  # not an argument: a job file that is a TFJob comes as this
    queue_timeout: Seconds | None = None
    startup_timeout: Seconds | None = None
    stall_timeout: Seconds | None = None
    timeout: Seconds | None = None

    @property
    def board(self) -> JobsBoard | None:
        return self.tensorboard if self.tensorboard and self.tensorboard.replicas else None

    def given_roles(self) -> dict[str, RoleSpec]:
        """The roles that have replicas, by argument name. A job that names neither chief nor workers has one worker."""
        given = {argument: getattr(self, argument) for argument in ROLES}
        if given["workers"] is None and not (self.chief and self.chief.replicas):
            given["workers"] = RoleSpec()
        return {argument: role for argument, role in given.items() if role and role.replicas}

    def roles(self) -> dict[str, Role]:
        """By TensorFlow's names, the leading role first."""
        filled = {}
        for argument, role in self.given_roles().items():
            command, resources = role.command or self.command, role.resources or self.resources
            if self.manifest and ROLES[argument] in self.manifest.roles:
                command, resources = command or [], resources or AS_WRITTEN
            if command is None:
                raise SpecError('command: it is missing. Write, for example, command="python train.py".')
            if not resources:
                raise SpecError(
                    f"resources: none are given for {argument}. Write what one replica needs, for example "
                    'resources="memory=4G,vcores=2".'
                )
            env = {**self.env, **role.env}
            placement = Placement(
                node_label=role.yarn.node_label or self.yarn.node_label,
                anti_affinity=self.yarn.anti_affinity if role.yarn.anti_affinity is None else role.yarn.anti_affinity,
            )
            image = role.image or self.image
            filled[ROLES[argument]] = Role(role.replicas, command, resources, image, env, placement, role.kubernetes)
        if self.chief_name == "master" and self.chief is None and "worker" in filled:
            # As under Submarine, the first worker is the master.
            workers = filled.pop("worker")
            rest = {"worker": replace(workers, replicas=workers.replicas - 1)} if workers.replicas > 1 else {}
            return {"chief": replace(workers, replicas=1), **rest, **filled}
        return filled

    def uses(self, placeholder: str) -> bool:
        """In any command or variable."""
        texts = [[*role.env.values()] for role in self.roles().values()]
        for name, role in self.roles().items():
            texts.append([role.command] if isinstance(role.command, str) else role.command)
            texts.append(self.manifest.words(name) if self.manifest and not role.command else [])
        return any(commands.uses(each, placeholder) for each in texts)

    def needs_agent(self) -> bool:
        """Only a manifest that asks for nothing of ours runs without one."""
        ours = ("code", "files", "requirements", "environment", "legacy_keras", "board", "stall_timeout", *PATHS)
        if self.manifest is None or any(getattr(self, name) for name in ours):
            return True
        return any(role.command for role in self.roles().values()) or any(map(self.uses, PLACEHOLDERS))

    def mounts(self, uri: str) -> bool:
        """Whether it lies on a volume of the job's own, which only its pods can open."""
        written = [self.manifest.container(role) for role in self.manifest.roles] if self.manifest else []
        settings = (self.kubernetes, *(role.kubernetes for role in self.given_roles().values()))
        mounted = [*map(mount_paths, written), *(each.mount_paths for each in settings)]
        return any(lies_in(uri, path) for paths in mounted for path in paths)

    def replica_names(self) -> list[str]:
        return [f"{name}-{index}" for name, role in self.roles().items() for index in range(role.replicas)]


def overridden(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A job file's values under the arguments given beside it. Dicts are merged, and a count keeps its role's rest."""
    job = dict(stored)
    for key, value in given.items():
        if isinstance(job.get(key), Mapping) and key != "resources":
            own = {"replicas": value} if key in ROLES and str(value).isdecimal() else value
            job[key] = {**job[key], **own} if isinstance(own, Mapping) else own
        else:
            job[key] = value
    return job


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
    if spec.yarn.keytab and "://" not in spec.yarn.keytab:
        yarn = spec.yarn.model_copy(update={"keytab": absolute(spec.yarn.keytab, folder)})
        spec = spec.model_copy(update={"yarn": yarn})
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
