"""A training or data preparation job, as its author describes it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from airflow_tfsub.agent.command import PATHS, PLACEHOLDERS
from airflow_tfsub.agent.store import lies_in
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec import commands, values
from airflow_tfsub.spec.base import Spec
from airflow_tfsub.spec.commands import Command
from airflow_tfsub.spec.kubernetes import KubernetesSpec, PodSettings, mount_paths
from airflow_tfsub.spec.resources import AS_WRITTEN, Resources, ResourcesField
from airflow_tfsub.spec.service import BOARD_RESOURCES, DnsName, Ingress
from airflow_tfsub.spec.software import Flag, Seconds, Software, Text, Variables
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
