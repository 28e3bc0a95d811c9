"""Prepare a service's launch, and turn it into the plan for its agents and the launch for its backend."""

import dataclasses
import hashlib
import os
import re

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.launch import Endpoint, Launch, RoleLaunch, Sidecar
from airflow_tfsub.backends.names import launch_name, name_prefix
from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.code import pack_code
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.runtime import Bundles, Needs, pack_runtime
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.fs.registry import FILE_SYSTEMS, FileSystem
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.placeholders import serving_env, serving_values
from airflow_tfsub.remote.protocol.plan import (
    BUILTIN,
    COMMAND,
    ENTRY_POINT,
    TENSORBOARD,
    TENSORFLOW_SERVING,
    Plan,
    RolePlan,
    ServerPlan,
)
from airflow_tfsub.remote.protocol.pod_layout import MODELS_FOLDER
from airflow_tfsub.remote.protocol.ports import (
    EVERY_INTERFACE,
    GRPC_PORT,
    LOOPBACK,
    PROXY_PORT,
    REST_PORT,
    TENSORBOARD_PORT,
)
from airflow_tfsub.remote.protocol.programs import AGENT, SERVER
from airflow_tfsub.remote.protocol.tf_serving import ENV, PROGRAM, flags
from airflow_tfsub.serving.record import ServiceLaunch
from airflow_tfsub.spec.commands import script_of
from airflow_tfsub.spec.environment import absolute
from airflow_tfsub.spec.service import TOKEN_AUTH, DeploymentSpec, ServiceSpec, TensorBoardSpec
from airflow_tfsub.spec.yarn import Placement
from airflow_tfsub.storage.tokens import TokenFile
from airflow_tfsub.storage.workspace import Workspace


def launch_folder(workspace: Workspace, service: str, launch: str) -> LaunchDir:
    return LaunchDir(workspace.store, join(workspace.services, service, "launches", launch))


def token_file(workspace: Workspace, service: str) -> TokenFile:
    return TokenFile(workspace, join(workspace.services, service))


def prepare_launch(
    cluster: ClusterContext, service: str, spec: ServiceSpec | TensorBoardSpec, folder: str, auth: str
) -> ServiceLaunch:
    kind = _kind(cluster, spec) if isinstance(spec, ServiceSpec) else TENSORBOARD
    has_sidecar = bool(cluster.backend.network.sidecar_image(spec)) and kind in (TENSORFLOW_SERVING, ENTRY_POINT)
    deployment, bundle_store = spec.deployment(folder, auth == TOKEN_AUTH), BundleStore(cluster.workspace)
    name = launch_name(name_prefix(service, f"{cluster.workspace.uri} {service}"))
    bundles = Bundles(pack_program(bundle_store, AGENT))
    access = cluster.backend.nodes.credentials_id(_file_systems(kind))
    replicas = ServiceLaunch(name, kind, deployment, bundles, beside=has_sidecar, access=access)
    if max(*ports(cluster, replicas), *ports(cluster, replicas, grpc=True)) > 65535:
        raise SpecError(f"port: {spec.replicas} replicas on one machine take {spec.port} and up. Choose a lower one.")
    if not has_sidecar:
        limit = spec.startup_timeout or cluster.settings.startup_timeout
        role = RoleLaunch(1, spec.resources, spec.image, Placement(node_label=spec.yarn.node_label))
        probe = Probe(cluster, role, spec.python, limit, limit, spec.queue, deployment.yarn, None, spec.kubernetes)
        needs = Needs(tensorflow=kind not in (COMMAND, TENSORBOARD), tensorboard=kind == TENSORBOARD)
        replicas = dataclasses.replace(replicas, bundles=pack_runtime(bundle_store, deployment, [folder], probe, needs))
    if isinstance(spec, TensorBoardSpec):
        return replicas
    code = None
    if spec.command and spec.code:
        scripts = filter(None, [script_of(spec.command)])
        code = pack_code(bundle_store, absolute(spec.code, folder), list(scripts), [cluster.workspace.uri])
    builtin = pack_program(bundle_store, SERVER) if kind in ("auto", BUILTIN) else ""
    bundles = dataclasses.replace(replicas.bundles, code=code, code_parts=bundle_store.parts(code))
    return dataclasses.replace(replicas, model=spec.model.name, builtin=builtin, bundles=bundles)


def renewed(cluster: ClusterContext, replicas: ServiceLaunch) -> ServiceLaunch:
    """Return a launch like this one under a new name, with this release's programs and the current storage keys."""
    store, access = BundleStore(cluster.workspace), cluster.backend.nodes.credentials_id(_file_systems(replicas.kind))
    bundles = dataclasses.replace(replicas.bundles, agent=pack_program(store, AGENT))
    builtin = replicas.builtin and pack_program(store, SERVER)
    return dataclasses.replace(replicas.anew(), bundles=bundles, builtin=builtin, access=access)


def _file_systems(kind: str) -> frozenset[FileSystem]:
    """Return what a server may read besides the workspace. A TensorBoard's logs can change without a new launch."""
    return frozenset(FILE_SYSTEMS.values() if kind == TENSORBOARD else ())


def _kind(cluster: ClusterContext, spec: ServiceSpec) -> str:
    if spec.command:
        return COMMAND
    sidecar = cluster.backend.network.sidecar_image(spec)
    if spec.health_path and not sidecar:
        raise SpecError("command: only Kubernetes can start an image's own entry point. Write out its command here.")
    if spec.health_path:
        return ENTRY_POINT
    return TENSORFLOW_SERVING if spec.server == "auto" and sidecar else spec.server


def ports(cluster: ClusterContext, replicas: ServiceLaunch, grpc: bool = False) -> list[int]:
    """Return each replica's REST port, or its gRPC port. 0 takes a free one."""
    spec = replicas.spec
    if grpc and replicas.kind not in ("auto", BUILTIN, TENSORFLOW_SERVING):
        return [0] * spec.replicas
    default = TENSORBOARD_PORT if replicas.kind == TENSORBOARD else REST_PORT
    if grpc and spec.port != GRPC_PORT:
        default = GRPC_PORT
    requested = spec.grpc_port if grpc else spec.port
    return cluster.backend.network.ports(requested, default, spec.replicas, bool(spec.dns_name))


def collide(cluster: ClusterContext, old: ServiceLaunch, new: ServiceLaunch) -> bool:
    """Tell whether two launches of a service cannot run at once."""
    taken, wanted = ({*ports(cluster, each), *ports(cluster, each, grpc=True)} - {0} for each in (old, new))
    same_name = bool(old.spec.dns_name) and old.spec.dns_name == new.spec.dns_name
    return cluster.backend.network.conflicts(bool(taken & wanted), same_name)


def make_plan(cluster: ClusterContext, service: str, replicas: ServiceLaunch) -> Plan:
    spec, bundles = replicas.spec, replicas.bundles
    folder = launch_folder(cluster.workspace, service, replicas.launch).uri
    host = EVERY_INTERFACE if replicas.beside else spec.host or cluster.backend.network.listen_host
    server = ServerPlan(
        replicas.kind,
        host,
        ports(cluster, replicas),
        ports(cluster, replicas, grpc=True),
        replicas.model,
        replicas.builtin,
        spec.health_path or "/",
        replicas.beside,
        limited=cluster.backend.nodes.memory_limited_by == "cluster" and not replicas.beside,
        batching=spec.batching,
        tokens=token_file(cluster.workspace, service).uri if replicas.auth == TOKEN_AUTH else None,
        grpc_required=bool(spec.grpc_port),
        former_ports=replicas.former_ports,
    )
    return Plan(
        folder=folder,
        roles={replicas.role: RolePlan(spec.replicas, spec.command or [], spec.env, spec.resources.memory_mb)},
        shared=cluster.backend.nodes.is_mounted(folder),
        enforce_memory=cluster.backend.nodes.memory_limited_by == "agent",
        code=bundles.code,
        environment=bundles.environment,
        packages=bundles.packages,
        packages_alone=bundles.packages_alone,
        server=server,
    )


def make_launch(cluster: ClusterContext, service: str, replicas: ServiceLaunch) -> Launch:
    spec = replicas.spec
    port, grpc_port = ports(cluster, replicas)[0], ports(cluster, replicas, grpc=True)[0]
    needs_separate_nodes = spec.replicas > 1 and port and cluster.backend.network.needs_separate_nodes(spec)
    anti_affinity = spec.yarn.anti_affinity
    if needs_separate_nodes and anti_affinity is None:
        anti_affinity = True
    placement = Placement(node_label=spec.yarn.node_label, anti_affinity=anti_affinity)
    role = RoleLaunch(spec.replicas, spec.resources, spec.image, placement)
    if replicas.beside:
        role = _with_sidecar(role, replicas, port, grpc_port)
    owner = hashlib.sha256(f"{cluster.workspace.uri} {service}".encode()).hexdigest()[:20]
    is_guarded = replicas.auth == TOKEN_AUTH
    grpc_port = 0 if is_guarded and replicas.kind == TENSORFLOW_SERVING else grpc_port
    proxy_port = PROXY_PORT if replicas.kind == ENTRY_POINT or (is_guarded and replicas.beside) else 0
    return Launch(
        name=replicas.launch,
        roles={replicas.role: role},
        agent=replicas.bundles.agent,
        plan=launch_folder(cluster.workspace, service, replicas.launch).plan,
        bundles=(*replicas.bundles.uris, *filter(None, [replicas.builtin])),
        python=spec.python,
        service=True,
        file_systems=_file_systems(replicas.kind),
        labels={"service": service},
        queue=spec.queue,
        yarn=spec.yarn,
        kubernetes=spec.kubernetes,
        endpoint=Endpoint(
            owner, _dns_name(spec, service), bool(spec.dns_name), port, grpc_port, spec.ingress, proxy_port
        ),
    )


def _with_sidecar(role: RoleLaunch, replicas: ServiceLaunch, port: int, grpc_port: int) -> RoleLaunch:
    spec, model, is_guarded = replicas.spec, replicas.model, replicas.auth == TOKEN_AUTH
    assert spec.image is not None
    if replicas.pinned is None:
        argv, env = (
            [PROGRAM, *flags(MODELS_FOLDER, port, grpc_port, "/dev/shm" if is_guarded else None)],
            ENV | spec.env,
        )
    else:
        folder = os.path.join(MODELS_FOLDER, model, str(replicas.pinned))
        values = serving_values(model, replicas.pinned, folder, LOOPBACK if is_guarded else EVERY_INTERFACE, port)
        argv, env = [], serving_env(spec.env, values)
    return dataclasses.replace(role, image=None, env=env, sidecar=Sidecar(spec.image, argv))


def _dns_name(spec: DeploymentSpec, service: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", service.lower())
    return spec.dns_name or (name if name[0].isalpha() else f"s{name}")[:63].rstrip("-")
