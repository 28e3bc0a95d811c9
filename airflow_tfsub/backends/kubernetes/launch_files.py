"""The files that a launch's pods mount."""

from __future__ import annotations

import base64
import json
import posixpath

from airflow_tfsub.agent import kubernetes as agent
from airflow_tfsub.backends.contract import Launch, as_unavailable
from airflow_tfsub.backends.kubernetes import pods
from airflow_tfsub.backends.kubernetes.api import CONFIG_MAP, SECRET, Object
from airflow_tfsub.backends.kubernetes.options import Options
from airflow_tfsub.backends.kubernetes.workloads import Workloads
from airflow_tfsub.storage import hdfs
from airflow_tfsub.storage.workspace import Workspace


def launch_files(launch: Launch, wanted: Workloads, workspace: Workspace, options: Options) -> list[Object]:
    """The Secret with the agent and its credentials, and without a workspace a ConfigMap for each bundle."""
    store, maps = workspace.store, pods.bundle_maps(launch)
    files = {f"{name}.{key}": text.encode() for name, role in launch.roles.items() for key, text in role.env.items()}
    with as_unavailable():
        if launch.agent:
            files[agent.AGENT_FILE] = store.read(launch.agent)
            files[agent.LAUNCH_FILE] = json.dumps(_instructions(launch, wanted, workspace, options)).encode()
        if launch.agent and not launch.reporting:
            files[agent.PLAN_FILE] = store.read(launch.plan)
        bundles = {name: {posixpath.basename(uri): store.read(uri)} for uri, name in maps.items()}

    def metadata(name: str) -> Object:
        return {"name": name, "namespace": wanted.namespace, **pods.identity(launch)}

    secrets = [SECRET.new(metadata(launch.name), immutable=True, data=_encoded(files))] if files else []
    return secrets + [CONFIG_MAP.new(metadata(n), immutable=True, binaryData=_encoded(b)) for n, b in bundles.items()]


def _instructions(launch: Launch, wanted: Workloads, workspace: Workspace, options: Options) -> Object:
    reporting = launch.reporting
    access = workspace.stores.s3.for_agents() if reporting else {}
    if options.pod_s3_endpoint:
        access["endpoint_url"] = options.pod_s3_endpoint
    endpoint = options.webhdfs_connection if reporting else None
    return {
        "plan": launch.plan if reporting else f"{agent.LAUNCH_FOLDER}/{agent.PLAN_FILE}",
        "s3": access,
        "hdfs": endpoint and hdfs.agents_access(endpoint, options.pod_webhdfs, "pod_webhdfs"),
        "localized": {uri: f"{agent.BUNDLES_FOLDER}/{posixpath.basename(uri)}" for uri in pods.bundle_maps(launch)},
        "mounted": dict(launch.mounted),
        "beside": any(role.beside for role in launch.roles.values()),
        "peers": None if reporting else wanted.peers(),
    }


def _encoded(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}
