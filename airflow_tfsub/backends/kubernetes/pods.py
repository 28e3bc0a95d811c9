"""Build one role's pod template from a launch. TFJobs, Indexed Jobs and Deployments all take theirs from here."""

import hashlib
import math
import os
import posixpath
from collections.abc import Mapping

from airflow_tfsub.backends.kubernetes import agent_secret
from airflow_tfsub.backends.kubernetes.api import Object
from airflow_tfsub.backends.kubernetes.images import stock_image
from airflow_tfsub.backends.kubernetes.options import KubernetesOptions
from airflow_tfsub.backends.kubernetes.overlay import overlay
from airflow_tfsub.backends.launch import Launch, Sidecar
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.protocol import pod_layout
from airflow_tfsub.remote.protocol.desired_state import HUNG_SECONDS
from airflow_tfsub.remote.protocol.ports import POD_PORT
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS
from airflow_tfsub.spec.kubernetes import CONTAINER, LABEL_VALUE, PodSettings
from airflow_tfsub.spec.resources import AS_WRITTEN, Resources
from airflow_tfsub.spec.tfjob import container_of

PREFIX = "airflow-tfsub/"
LAUNCH_LABEL, ROLE_LABEL, INDEX_LABEL = f"{PREFIX}launch", f"{PREFIX}role", f"{PREFIX}index"
GPU = "nvidia.com/gpu"
SERVER = "server"
_AGENT_RESOURCES = {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
# Istio's proxy never exits, and would keep the pod running. It reads the label, and older releases the annotation.
_NO_ISTIO = {"sidecar.istio.io/inject": "false"}


def identity(launch: Launch) -> Object:
    """Return the metadata by which a launch's objects are found."""
    ours = {PREFIX + key: value for key, value in launch.labels.items() if LABEL_VALUE.fullmatch(value)}
    return {"labels": {**ours, LAUNCH_LABEL: launch.name}}


def bundle_maps(launch: Launch) -> dict[str, str]:
    """Return a ConfigMap's name for each bundle, if there is no workspace to fetch bundles from."""
    bundles = () if launch.uses_workspace else (*launch.bundles, *launch.mounted.values())
    return {uri: f"{launch.name}-{number}" for number, uri in enumerate(bundles)}


def template(launch: Launch, role: str, options: KubernetesOptions, index_field: str) -> Object:
    """Return a role's pod template. `index_field` is the path of the label or annotation that holds a pod's index."""
    role_launch = launch.roles[role]
    written = launch.manifest.roles.get(role, {}).get("template") if launch.manifest else None
    given = [*_layers(launch.kubernetes), *_layers(role_launch.pod)]
    # A manifest runs as written, so the connection's settings come only with an agent, and yield to it.
    connections = _layers(options) if launch.agent else []
    pod = overlay(*connections, written or {}, _container(launch, role, options, bool(written)), *given)
    defaults: Object = {}
    if not any(key in pod.get("metadata", {}).get(part, {}) for key in _NO_ISTIO for part in ("labels", "annotations")):
        defaults["metadata"] = {"labels": _NO_ISTIO, "annotations": _NO_ISTIO}
    if launch.lifetime and not launch.service:
        # TFJob's own deadline has no timer. This one stops a job that nobody waits for any more.
        defaults["spec"] = {"activeDeadlineSeconds": math.ceil(launch.lifetime + TIMEOUTS.cluster_timeout_margin)}
    if launch.agent and (options.workspace or "").startswith("/") and os.getuid():
        # Airflow and the replicas have to change each other's files.
        user = {"runAsUser": os.getuid(), "runAsGroup": os.getgid()}
        defaults = overlay(defaults, {"spec": {"securityContext": user}})
    start = _agent(launch, role, options, container_of(pod), index_field) if launch.agent else {}
    pod = overlay(defaults, pod, start, {"metadata": identity(launch)}, {"metadata": {"labels": {ROLE_LABEL: role}}})
    if launch.endpoint:
        probe = {"tcpSocket": {"port": POD_PORT}, "periodSeconds": 1, "failureThreshold": 2}
        pod = overlay(pod, {"spec": {"containers": [{"readinessProbe": probe}]}})
    return _with_server(pod, role_launch.sidecar) if role_launch.sidecar else pod


def _with_server(pod: Object, sidecar: Sidecar) -> Object:
    """Add the server's container, which gets the role's resources. An init container fills its model folder."""
    main = container_of(pod)
    models = {"name": "tfsub-models", "mountPath": pod_layout.MODELS_FOLDER}
    server = {key: value for key, value in main.items() if key not in ("command", "args", "readinessProbe")}
    server |= _non_empty(name=SERVER, image=sidecar.image, command=sidecar.command)
    server["terminationMessagePolicy"] = "FallbackToLogsOnError"
    if "livenessProbe" not in server:
        # The agent cannot end a hung server in another container, but its port is open only while that answers.
        answers = {"tcpSocket": {"port": POD_PORT}, "periodSeconds": 1}
        server["startupProbe"] = {**answers, "failureThreshold": 1_000_000}
        server["livenessProbe"] = {**answers, "failureThreshold": round(HUNG_SECONDS)}
    # The launch's Secret holds the workspace's keys.
    server["volumeMounts"] = [*(m for m in main["volumeMounts"] if not m["mountPath"].startswith("/tfsub/")), models]
    agent = {key: value for key, value in main.items() if key not in ("ports", "livenessProbe", "startupProbe")}
    agent |= {"resources": _AGENT_RESOURCES, "volumeMounts": [*main["volumeMounts"], models]}
    set_up = {key: value for key, value in agent.items() if key not in ("readinessProbe", "lifecycle")}
    set_up |= {"name": pod_layout.INIT_ROLE, "command": [*main["command"][:-1], pod_layout.INIT_ROLE]}
    set_up["terminationMessagePolicy"] = "FallbackToLogsOnError"
    spec = pod["spec"]
    others = [each for each in spec["containers"] if each["name"] != CONTAINER]
    more = {"initContainers": [*spec.get("initContainers", []), set_up], "containers": [agent, server, *others]}
    return {**pod, "spec": {**spec, **more, "volumes": [*spec["volumes"], {"name": models["name"], "emptyDir": {}}]}}


def _container(launch: Launch, role: str, options: KubernetesOptions, written: bool) -> Object:
    role_launch = launch.roles[role]
    stock = stock_image(each.resources for each in launch.roles.values() if not (each.image or each.sidecar))
    image = role_launch.image or (None if written else options.image or stock)
    env = _from_secrets({name: f"{launch.name}/{role}.{name}" for name in role_launch.env})
    container = _non_empty(name=CONTAINER, image=image, env=env)
    if role_launch.resources != AS_WRITTEN:
        container["resources"] = _resources(role_launch.resources, options.limit_cores)
    if not role_launch.resources.gpu or written:
        return {"spec": {"containers": [container]}}
    # NCCL needs more than the 64 MB that a pod has there.
    container["volumeMounts"] = [{"name": "tfsub-shm", "mountPath": "/dev/shm"}]
    return {"spec": {"containers": [container], "volumes": [{"name": "tfsub-shm", "emptyDir": {"medium": "Memory"}}]}}


def _resources(resources: Resources, limit_cores: bool) -> Object:
    """Return requests and limits. By default cores are not capped, as TensorFlow starts a thread per node core."""
    for name, _ in resources.extended:
        if "/" not in name:
            raise SpecError(f'resources: on Kubernetes "{name}" needs its domain, as in example.com/{name}.')
    counts = {name: str(count) for name, count in ((GPU, resources.gpu), *resources.extended) if count}
    limits: Object = {"memory": f"{resources.memory_mb}Mi", **counts}
    # None removes what a manifest has.
    requests = {GPU: None, "cpu": f"{round(resources.vcores * 1000)}m", **limits}
    return {"requests": requests, "limits": requests if limit_cores else {**requests, "cpu": None}}


def _layers(settings: PodSettings) -> list[Object]:
    volumes: list[Object] = []
    mounts: list[Object] = []
    for path, source in settings.volumes.items():
        name = f"volume-{hashlib.sha256(path.encode()).hexdigest()[:8]}"
        mount: Object = {key: source[key] for key in ("readOnly", "subPath") if key in source}
        volumes.append({"name": name, **{key: value for key, value in source.items() if key not in mount}})
        mounts.append({"name": name, "mountPath": path, **mount})
    env_from = [{"secretRef": {"name": name}} for name in settings.env_from]
    container = _non_empty(env=_from_secrets(settings.secret_env), envFrom=env_from, volumeMounts=mounts)
    spec = _non_empty(
        containers=container and [container],
        serviceAccountName=settings.service_account,
        imagePullSecrets=[{"name": name} for name in settings.pull_secrets],
        volumes=volumes,
        nodeSelector=settings.node_selector,
        tolerations=settings.tolerations,
    )
    metadata = _non_empty(labels=settings.labels, annotations=settings.annotations)
    return [_non_empty(metadata=metadata, spec=spec), settings.pod_template]


def _agent(launch: Launch, role: str, options: KubernetesOptions, container: Object, index_field: str) -> Object:
    role_launch = launch.roles[role]
    # The connection's interpreter is its image's, which another image need not have.
    python = launch.python or ("python3" if role_launch.image or launch.manifest else options.python)
    user_command = [*container.get("command", []), *container.get("args", [])] if role_launch.own_command else []
    fields = {"TFSUB_AGENT_HOST": "status.podIP", "TFSUB_AGENT_INDEX": index_field}
    secrets = [{"secret": {"name": name}} for name in (launch.name, agent_secret.name_for(str(launch.agent)))]
    folders: dict[str, Object] = {pod_layout.LAUNCH_FOLDER: {"projected": {"sources": secrets}}}
    folders[pod_layout.WORK_FOLDER] = {"emptyDir": {}}
    if sources := [{"configMap": {"name": name}} for name in bundle_maps(launch).values()]:
        folders[pod_layout.BUNDLES_FOLDER] = {"projected": {"sources": sources}}
    names = {path: f"tfsub-{posixpath.basename(path)}" for path in folders}
    start = {
        "command": [python, "-I", f"{pod_layout.LAUNCH_FOLDER}/{pod_layout.AGENT_FILE}", "kubernetes", role],
        "args": user_command or None,
        "env": [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()],
        "volumeMounts": [{"name": name, "mountPath": path} for path, name in names.items()],
    }
    return {"spec": {"containers": [start], "volumes": [{"name": names[path], **folders[path]} for path in folders]}}


def _from_secrets(sources: Mapping[str, str]) -> list[Object]:
    pairs = {name: source.split("/") for name, source in sources.items()}
    return [{"name": name, "valueFrom": {"secretKeyRef": {"name": s, "key": key}}} for name, (s, key) in pairs.items()]


def _non_empty(**parts: object) -> Object:
    return {key: value for key, value in parts.items() if value}
