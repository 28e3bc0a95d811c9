"""From a launch to the service that YARN is asked for. Nothing of the user's command is in it: YARN would mangle it."""

from __future__ import annotations

import math
import posixpath
import re
from typing import Any

from airflow_tfsub.agent.store import join, scheme_of
from airflow_tfsub.agent.webhdfs import path_of
from airflow_tfsub.agent.yarn import LAUNCH_FILE
from airflow_tfsub.backends.contract import Launch, RoleLaunch
from airflow_tfsub.backends.yarn.options import Options
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.resources import Resources
from airflow_tfsub.spec.yarn import plain

GPU = "yarn.io/gpu"
KEYTAB_FILE = "service.keytab"
# The supervisor's own limit comes first, and tells the cause better.
LIFETIME_MARGIN_SECONDS = 60
_AGENT_FILE = "tfsub-agent.pyz"
_BARE_SERVER = re.compile(r"(.*/)?tensorflow/serving(:(?!.*devel).*)?")
_DNS_SUFFIX = ".${SERVICE_NAME}.${USER}.${DOMAIN}"


def render(launch: Launch, options: Options, folder: str) -> dict[str, Any]:
    """`folder` holds the launch's own files on HDFS."""
    # Past this many failed containers the application master dies without a verdict, and is started again.
    failures = 2**30 if launch.service else sum(role.replicas for role in launch.roles.values()) * 2 + 10
    properties = {"yarn.service.container-failure-per-component.threshold": str(failures)}
    if launch.service:
        properties["yarn.service.container-failure.retry-interval-ms"] = "2000"
        # In place, where a replica keeps its address and needs nothing of the application master.
        properties["yarn.service.container-failure.retry.max"] = "-1"
        # Or its application master's second death, in however many months, would be its end.
        properties["yarn.service.am-failure.validity-interval-ms"] = "600000"
        if options.uses_kerberos and not service_keytab(launch, options):
            raise SpecError(
                "service_keytab: without one, a service would end with its first delegation token. Give the "
                'connection one with its `principal`, or pass yarn={"keytab": ..., "principal": ...}.'
            )
    request = {
        "name": service_name(launch),
        "version": "1",
        "description": ", ".join(f"{key} {value}" for key, value in launch.labels.items()),
        "queue": launch.queue or options.queue,
        "lifetime": launch.lifetime and math.ceil(launch.lifetime) + LIFETIME_MARGIN_SECONDS,
        "quicklinks": {label: _quicklink(url, launch) for label, url in launch.yarn.quicklinks.items()},
        "kerberos_principal": _principal(launch, options, folder),
        "configuration": {"properties": properties | launch.yarn.properties},
        "components": [_component(name, role, launch, options, folder) for name, role in launch.roles.items()],
    }
    return {key: value for key, value in request.items() if value}


def service_name(launch: Launch) -> str:
    """RegistryDNS makes the replicas' names from it."""
    if not (launch.front and launch.front.chosen):
        return launch.name
    if launch.front.name in (*launch.roles, "version"):
        raise SpecError(f'dns_name: YARN keeps "{launch.front.name}" for a part of the service. Choose another.')
    return launch.front.name


def login(launch: Launch, options: Options, folder: str) -> dict[str, Any] | None:
    """With this, a service's agents get themselves new tokens. YARN gives every container the first one."""
    principal = _principal(launch, options, folder) if launch.service else None
    if not principal:
        return None
    keytab = principal["keytab"].removeprefix("file://") if scheme_of(principal["keytab"]) == "file" else KEYTAB_FILE
    return {"principal": principal["principal_name"], "keytab": keytab, "params": options.identity("doas")}


def for_cluster(request: dict[str, Any], version: tuple[int, ...], units: dict[str, str]) -> None:
    """Fit a request to what only the cluster can tell."""
    for component in request["components"]:
        for file in component["configuration"]["files"] if version < (3, 3) else []:
            # An unknown key is refused. Nodes then keep a file for one job only.
            del file["visibility"]
        for name, amount in component["resource"].get("additional", {}).items():
            amount.update({"unit": units[name]} if units.get(name) else {})


def localized(launch: Launch) -> dict[str, str]:
    """Each bundle's name in the container's folder."""
    return {uri: f"tfsub-{posixpath.basename(uri)}" for uri in launch.bundles}


def amounts(resources: Resources) -> dict[str, int]:
    """By YARN's names. It has no fractions of a core."""
    asked = {"memory-mb": resources.memory_mb, "vcores": math.ceil(resources.vcores), GPU: resources.gpu}
    return {name: amount for name, amount in {**asked, **dict(resources.extended)}.items() if amount}


def service_keytab(launch: Launch, options: Options) -> str | None:
    """A URI on the cluster, or the path of a file on this machine that has to be copied there."""
    return (launch.yarn.keytab or options.service_keytab) if options.uses_kerberos else None


def is_local(keytab: str) -> bool:
    return "://" not in keytab


def _component(name: str, role: RoleLaunch, launch: Launch, options: Options, folder: str) -> dict[str, Any]:
    try:
        # The connection's interpreter is the nodes', which an image need not have.
        python = plain(launch.python or ("python3" if role.image else options.python))
    except ValueError as error:
        raise SpecError(f"python: {error}") from None
    more = amounts(role.resources)
    resource: dict[str, Any] = {"memory": str(more.pop("memory-mb")), "cpus": more.pop("vcores")}
    if more:
        resource["additional"] = {kind: {"value": amount} for kind, amount in more.items()}
    files = [_file(uri, file) for uri, file in {launch.agent: _AGENT_FILE, **localized(launch)}.items()]
    files.append({**_file(join(folder, LAUNCH_FILE), LAUNCH_FILE), "visibility": "APPLICATION"})
    principal = _principal(launch, options, folder) if launch.service else None
    if principal and scheme_of(principal["keytab"]) != "file":
        files.append({**_file(principal["keytab"], KEYTAB_FILE), "visibility": "APPLICATION"})
    env = {"TFSUB_DNS_NAME": "${COMPONENT_INSTANCE_NAME}" + _DNS_SUFFIX}
    configuration: dict[str, Any] = {"env": env, "files": files}
    component = {
        "name": name,
        "number_of_containers": role.replicas,
        # A replica that YARN started again by itself would wait for its peers for ever.
        "restart_policy": "ALWAYS" if launch.service else "NEVER",
        "resource": resource,
        "launch_command": f"exec {python} -I {_AGENT_FILE} yarn {name} ${{COMPONENT_ID}}",
        "configuration": configuration,
    }
    if role.image and _BARE_SERVER.fullmatch(role.image):
        raise SpecError(
            f"image: YARN cannot start a replica in {role.image}, which has an entry point and no Python. Use its "
            "-devel tag, or an image made from it with python3 and an empty ENTRYPOINT."
        )
    if role.image:
        component["artifact"] = {"type": "DOCKER", "id": role.image}
        configuration["properties"] = {"docker.network": launch.yarn.network}
        # An image's entry point would get the command without its index, and none of the NodeManager's variables.
        env["YARN_CONTAINER_RUNTIME_DOCKER_RUN_OVERRIDE_DISABLE"] = "false"
        if mounts := [*launch.yarn.mounts, *(f"{path}:{path}:rw" for path in options.shared_paths)]:
            env["YARN_CONTAINER_RUNTIME_DOCKER_MOUNTS"] = ",".join(mounts)
        for target, uri in launch.mounted.items():
            files.append({**_file(uri, target), "type": "ARCHIVE" if uri.endswith(".zip") else "STATIC"})
    env.update(launch.yarn.container_env)
    if constraint := _constraint(name, role):
        component["placement_policy"] = {"constraints": [constraint]}
    return component


def _file(uri: str, name: str) -> dict[str, str]:
    """Nodes keep a PRIVATE file for the user's next job. The agent unpacks it, since all would share an ARCHIVE."""
    return {"type": "STATIC", "src_file": path_of(uri), "dest_file": name, "visibility": "PRIVATE"}


def _constraint(name: str, role: RoleLaunch) -> dict[str, Any] | None:
    label, apart = role.placement.node_label, role.placement.anti_affinity
    if not label and not apart:
        return None
    constraint: dict[str, Any] = {"type": "ANTI_AFFINITY", "scope": "NODE", "target_tags": [name]}
    if not apart:
        # A label needs a constraint to ride on, so this is one that always holds.
        constraint |= {"type": "AFFINITY_WITH_CARDINALITY", "min_cardinality": 0, "max_cardinality": role.replicas}
    return constraint | ({"node_partitions": [label]} if label else {})


def _quicklink(url: str, launch: Launch) -> str:
    """A replica's name as the host, as in http://worker-0:7070, becomes its name in RegistryDNS."""
    replica = "|".join(launch.roles)
    return re.sub(rf"^(\w+://(?:{replica})-\d+)(?=[:/]|$)", lambda match: match[1] + _DNS_SUFFIX, url)


def _principal(launch: Launch, options: Options, folder: str) -> dict[str, str] | None:
    keytab, principal = service_keytab(launch, options), launch.yarn.principal or options.principal
    if not keytab:
        return None
    if "/" not in (principal or ""):
        raise SpecError("principal: YARN takes a service's keytab only with a principal such as user/host@REALM.")
    if is_local(keytab):
        keytab = join(folder, KEYTAB_FILE)
    uri = keytab if scheme_of(keytab) == "file" else f"hdfs://{path_of(keytab)}"
    return {"principal_name": str(principal), "keytab": uri}
