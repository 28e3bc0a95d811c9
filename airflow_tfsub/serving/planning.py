"""From a service's spec to the plan for its agents and the launch for its backend."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
import re

from airflow_tfsub.agent import board, command, tf_serving
from airflow_tfsub.agent.in_a_pod import PROXY_PORT
from airflow_tfsub.agent.kubernetes import MODELS_FOLDER
from airflow_tfsub.agent.plan import (
    BOARD,
    BUILTIN,
    COMMAND,
    ENTRY_POINT,
    TENSORFLOW_SERVING,
    Folder,
    Plan,
    RolePlan,
    ServerPlan,
)
from airflow_tfsub.agent.server import EVERY_INTERFACE
from airflow_tfsub.agent.store import join
from airflow_tfsub.backends.contract import Beside, Front, Launch, RoleLaunch
from airflow_tfsub.backends.names import launch_name, name_prefix
from airflow_tfsub.backends.site import Site
from airflow_tfsub.bundle.code import pack_code
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.bundle.software import Bundles, Needs, pack_software
from airflow_tfsub.errors import SpecError
from airflow_tfsub.serving.record import Replicas
from airflow_tfsub.spec.commands import script_of
from airflow_tfsub.spec.service import BoardSpec, Hosting, ServiceSpec
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.spec.yarn import Placement
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)


def launch_folder(workspace: Workspace, service: str, launch: str) -> Folder:
    return Folder(workspace.store, join(workspace.services, service, "launches", launch))


def prepare_replicas(site: Site, service: str, spec: ServiceSpec | BoardSpec, folder: str) -> Replicas:
    kind = _kind(site, spec) if isinstance(spec, ServiceSpec) else BOARD
    beside = bool(spec.image and site.backend.runs_pods and kind in (TENSORFLOW_SERVING, ENTRY_POINT))
    hosting, shelf = spec.hosting(folder), Shelf(site.workspace)
    name = launch_name(name_prefix(service, f"{site.workspace.uri} {service}"))
    replicas = Replicas(name, kind, hosting, Bundles(pack_program(shelf, "agent")), beside=beside, access=_access(site))
    if max(*ports(site, replicas), *ports(site, replicas, grpc=True)) > 65535:
        raise SpecError(f"port: {spec.replicas} replicas on one machine take {spec.port} and up. Choose a lower one.")
    if not beside:
        limit = spec.startup_timeout or site.settings.startup_timeout
        like = RoleLaunch(1, spec.resources, spec.image, Placement(node_label=spec.yarn.node_label))
        probe = Probe(site, like, spec.python, limit, limit, spec.queue, hosting.yarn, None, spec.kubernetes)
        needs = Needs(tensorflow=kind not in (COMMAND, BOARD), tensorboard=kind == BOARD)
        replicas = dataclasses.replace(replicas, bundles=pack_software(shelf, hosting, [folder], probe, needs))
    if isinstance(spec, BoardSpec):
        return replicas
    code = None
    if spec.command and spec.code:
        scripts = filter(None, [script_of(spec.command)])
        code = pack_code(shelf, absolute(spec.code, folder), list(scripts), [site.workspace.uri])
    builtin = pack_program(shelf, "serving/server") if kind in ("auto", BUILTIN) else ""
    bundles = dataclasses.replace(replicas.bundles, code=code)
    return dataclasses.replace(replicas, model=spec.model.name, builtin=builtin, bundles=bundles)


def _access(site: Site) -> str:
    """A pod keeps the keys that it started with, so new ones take new pods. A key's id is no secret."""
    keys = site.workspace.stores.s3.for_agents().get("keys") if site.backend.runs_pods else None
    if keys and keys[2]:
        log.warning("The S3 keys are temporary. Once they expire, a replica cannot restart until the next rollout.")
    return hashlib.sha256(keys[0].encode()).hexdigest()[:12] if keys else ""


def _kind(site: Site, spec: ServiceSpec) -> str:
    if spec.command:
        return COMMAND
    if spec.health_path and not site.backend.runs_pods:
        raise SpecError("command: only Kubernetes can start an image's own entry point. Write out its command here.")
    if spec.health_path:
        return ENTRY_POINT
    return TENSORFLOW_SERVING if spec.server == "auto" and spec.image and site.backend.runs_pods else spec.server


def ports(site: Site, replicas: Replicas, grpc: bool = False) -> list[int]:
    """A name is of no use without a known port. 0 takes a free one."""
    spec, backend = replicas.spec, site.backend
    usual = tf_serving.GRPC_PORT if grpc else board.USUAL_PORT if replicas.kind == BOARD else tf_serving.REST_PORT
    named = backend.runs_pods or (spec.dns_name and not backend.one_machine)
    first = (spec.grpc_port if grpc else spec.port) or (usual if named else 0)
    if grpc and replicas.kind not in ("auto", TENSORFLOW_SERVING):
        first = 0
    return [first and first + index * backend.one_machine for index in range(spec.replicas)]


def collide(site: Site, old: Replicas, new: Replicas) -> bool:
    """Whether they cannot run at once."""
    taken, wanted = ({*ports(site, each), *ports(site, each, grpc=True)} - {0} for each in (old, new))
    same_name = old.spec.dns_name and old.spec.dns_name == new.spec.dns_name and not site.backend.one_machine
    return not site.backend.runs_pods and bool(taken & wanted or same_name)


def make_plan(site: Site, service: str, replicas: Replicas) -> Plan:
    spec, bundles, folder = replicas.spec, replicas.bundles, launch_folder(site.workspace, service, replicas.launch).uri
    host = EVERY_INTERFACE if replicas.beside else spec.host or site.backend.service_host
    server = ServerPlan(
        replicas.kind,
        host,
        ports(site, replicas),
        ports(site, replicas, grpc=True),
        replicas.model,
        replicas.builtin,
        spec.health_path or "/",
        replicas.beside,
        limited=not site.backend.one_machine and not replicas.beside,
    )
    return Plan(
        folder=folder,
        roles={replicas.role: RolePlan(spec.replicas, spec.command or [], spec.env, spec.resources.memory_mb)},
        shared=site.backend.sees(folder),
        enforce_memory=site.backend.enforce_memory,
        code=bundles.code,
        environment=bundles.environment,
        packages=bundles.packages,
        packages_alone=bundles.packages_alone,
        server=server,
    )


def make_launch(site: Site, service: str, replicas: Replicas) -> Launch:
    spec = replicas.spec
    port, grpc_port = ports(site, replicas)[0], ports(site, replicas, grpc=True)[0]
    # Two on one node would fight over their port.
    apart = spec.replicas > 1 and bool(port) and not (spec.image and spec.yarn.network != "host")
    apart = apart and not site.backend.runs_pods and not site.backend.one_machine
    anti_affinity = spec.yarn.anti_affinity
    if apart and anti_affinity is None:
        anti_affinity = True
    placement = Placement(node_label=spec.yarn.node_label, anti_affinity=anti_affinity)
    role = RoleLaunch(spec.replicas, spec.resources, spec.image, placement)
    if replicas.beside:
        role = _beside(role, replicas, port, grpc_port)
    owner = hashlib.sha256(f"{site.workspace.uri} {service}".encode()).hexdigest()[:20]
    grpc_port = grpc_port if replicas.kind == TENSORFLOW_SERVING else 0
    through = PROXY_PORT if replicas.kind == ENTRY_POINT else 0
    return Launch(
        name=replicas.launch,
        roles={replicas.role: role},
        agent=replicas.bundles.agent,
        plan=launch_folder(site.workspace, service, replicas.launch).plan,
        bundles=(*replicas.bundles.uris, *filter(None, [replicas.builtin])),
        python=spec.python,
        service=True,
        labels={"service": service},
        queue=spec.queue,
        yarn=spec.yarn,
        kubernetes=spec.kubernetes,
        front=Front(owner, _dns_name(spec, service), bool(spec.dns_name), port, grpc_port, spec.ingress, through),
    )


def _beside(role: RoleLaunch, replicas: Replicas, port: int, grpc_port: int) -> RoleLaunch:
    spec, model = replicas.spec, replicas.model
    assert spec.image is not None
    if replicas.pinned is None:
        argv, env = [tf_serving.PROGRAM, *tf_serving.flags(MODELS_FOLDER, port, grpc_port)], spec.env
    else:
        folder = os.path.join(MODELS_FOLDER, model, str(replicas.pinned))
        values = command.serving_values(model, replicas.pinned, folder, EVERY_INTERFACE, port)
        argv, env = [], command.serving_env(spec.env, values)
    return dataclasses.replace(role, image=None, env=env, beside=Beside(spec.image, argv))


def _dns_name(spec: Hosting, service: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", service.lower())
    return spec.dns_name or (name if name[0].isalpha() else f"s{name}")[:63].rstrip("-")
