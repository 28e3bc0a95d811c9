"""The files that a launch's pods mount."""

import json
import posixpath

from airflow_tfsub.backends.base import as_unavailable
from airflow_tfsub.backends.kubernetes import pods
from airflow_tfsub.backends.kubernetes.api import CONFIG_MAP, SECRET, Object, base64_data
from airflow_tfsub.backends.kubernetes.options import KubernetesOptions
from airflow_tfsub.backends.kubernetes.workloads import WorkloadBuilder
from airflow_tfsub.backends.launch import Launch
from airflow_tfsub.remote.protocol.pod_layout import BUNDLES_FOLDER, LAUNCH_FILE, LAUNCH_FOLDER, PLAN_FILE
from airflow_tfsub.storage import hdfs
from airflow_tfsub.storage.workspace import Workspace


def launch_files(
    launch: Launch, builder: WorkloadBuilder, workspace: Workspace, options: KubernetesOptions
) -> list[Object]:
    """Return the Secret with the launch's credentials, and without a workspace a ConfigMap for each bundle."""
    store, maps = workspace.store, pods.bundle_maps(launch)
    files = {f"{name}.{key}": text.encode() for name, role in launch.roles.items() for key, text in role.env.items()}
    with as_unavailable():
        if launch.agent:
            files[LAUNCH_FILE] = json.dumps(_launch_file(launch, builder, workspace, options)).encode()
        if launch.agent and not launch.uses_workspace:
            files[PLAN_FILE] = store.read(launch.plan)
        bundles = {name: {posixpath.basename(uri): store.read(uri)} for uri, name in maps.items()}

    def metadata(name: str) -> Object:
        return {"name": name, "namespace": builder.namespace, **pods.identity(launch)}

    objects = [SECRET.new(metadata(launch.name), immutable=True, data=base64_data(files))] if files else []
    objects += [CONFIG_MAP.new(metadata(n), immutable=True, binaryData=base64_data(b)) for n, b in bundles.items()]
    return objects


def _launch_file(launch: Launch, builder: WorkloadBuilder, workspace: Workspace, options: KubernetesOptions) -> Object:
    """Return the launch's file, from which the agent learns where its plan and its bundles are."""
    common = {
        "localized": {uri: f"{BUNDLES_FOLDER}/{posixpath.basename(uri)}" for uri in pods.bundle_maps(launch)},
        "gcs": workspace.stores.gcs and workspace.stores.gcs.for_agents(),
        "mounted": dict(launch.mounted),
        "beside": any(role.sidecar for role in launch.roles.values()),
    }
    s3: Object = {"endpoint_url": options.pod_s3_endpoint} if options.pod_s3_endpoint else {}
    if not launch.uses_workspace:
        return {**common, "plan": f"{LAUNCH_FOLDER}/{PLAN_FILE}", "s3": s3, "hdfs": None, "peers": builder.peers()}
    s3 = workspace.stores.s3.for_agents() | s3
    webhdfs = options.webhdfs_connection
    access = webhdfs and hdfs.agents_access(webhdfs, options.pod_webhdfs, "pod_webhdfs")
    return {**common, "plan": launch.plan, "s3": s3, "hdfs": access, "peers": None}
