"""From a launch to one role's pod template. TFJobs, Indexed Jobs and Deployments all take theirs from here."""

from __future__ import annotations

import hashlib
import math
import os
import posixpath
from collections.abc import Mapping

from airflow_tfsub.agent import kubernetes as agent
from airflow_tfsub.agent.service import HUNG_SECONDS
from airflow_tfsub.backends.contract import Beside, Launch
from airflow_tfsub.backends.kubernetes.api import Object
from airflow_tfsub.backends.kubernetes.options import STOCK_IMAGE, Options
from airflow_tfsub.backends.kubernetes.overlay import overlay
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.kubernetes import CONTAINER, LABEL_VALUE, PodSettings
from airflow_tfsub.spec.resources import AS_WRITTEN, Resources
from airflow_tfsub.spec.tfjob import container_of

PREFIX = "airflow-tfsub/"
LAUNCH_LABEL, ROLE_LABEL, INDEX_LABEL = f"{PREFIX}launch", f"{PREFIX}role", f"{PREFIX}index"
GPU = "nvidia.com/gpu"
SERVER = "server"
_AGENT_ALONE = {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
# The supervisor's own limit comes first, and tells the cause better.
LIFETIME_MARGIN_SECONDS = 60
# Istio's proxy never exits, and would keep the pod running. It reads the label, and older releases the annotation.
_NO_ISTIO = {"sidecar.istio.io/inject": "false"}


def identity(launch: Launch) -> Object:
    """The metadata by which a launch's objects are found."""
    ours = {PREFIX + key: value for key, value in launch.labels.items() if LABEL_VALUE.fullmatch(value)}
    return {"labels": {**ours, LAUNCH_LABEL: launch.name}}


def bundle_maps(launch: Launch) -> dict[str, str]:
    """The name of a ConfigMap for each bundle, where there is no workspace to fetch them from."""
    bundles = () if launch.reporting else (*launch.bundles, *launch.mounted.values())
    return {uri: f"{launch.name}-{number}" for number, uri in enumerate(bundles)}


def template(launch: Launch, role: str, options: Options, index_field: str) -> Object:
    """`index_field` is the path of the label or annotation that holds a pod's index."""
    wanted = launch.roles[role]
    written = launch.manifest.roles.get(role, {}).get("template") if launch.manifest else None
    given = [*_layers(launch.kubernetes), *_layers(wanted.pod)]
    # A manifest runs as written, so the connection's settings come only with an agent, and yield to it.
    connections = _layers(options) if launch.agent else []
    pod = overlay(*connections, written or {}, _container(launch, role, options, bool(written)), *given)
    defaults: Object = {}
    if not any(key in pod.get("metadata", {}).get(part, {}) for key in _NO_ISTIO for part in ("labels", "annotations")):
        defaults["metadata"] = {"labels": _NO_ISTIO, "annotations": _NO_ISTIO}
    if launch.lifetime and not launch.service:
        # TFJob's own deadline has no timer. This one stops a job that nobody waits for any more.
        defaults["spec"] = {"activeDeadlineSeconds": math.ceil(launch.lifetime) + LIFETIME_MARGIN_SECONDS}
    if launch.agent and (options.workspace or "").startswith("/") and os.getuid():
        # Airflow and the replicas have to change each other's files.
        defaults = overlay(
            defaults, {"spec": {"securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()}}}
        )
    start = _agent(launch, role, options, container_of(pod), index_field) if launch.agent else {}
    pod = overlay(defaults, pod, start, {"metadata": identity(launch)}, {"metadata": {"labels": {ROLE_LABEL: role}}})
    if launch.front:
        probe = {"tcpSocket": {"port": agent.PORT}, "periodSeconds": 1, "failureThreshold": 2}
        pod = overlay(pod, {"spec": {"containers": [{"readinessProbe": probe}]}})
    return _with_server(pod, wanted.beside) if wanted.beside else pod


def _with_server(pod: Object, beside: Beside) -> Object:
    """It gets all that was asked for, and the agent little. An init container fills the folder that they share."""
    own = container_of(pod)
    models = {"name": "tfsub-models", "mountPath": agent.MODELS_FOLDER}
    server = {key: value for key, value in own.items() if key not in ("command", "args", "readinessProbe")}
    server |= _filled(name=SERVER, image=beside.image, command=beside.command)
    server["terminationMessagePolicy"] = "FallbackToLogsOnError"
    if "livenessProbe" not in server:
        # The agent cannot end a hung server in another container, but its port is open only while that answers.
        answers = {"tcpSocket": {"port": agent.PORT}, "periodSeconds": 1}
        server["startupProbe"] = {**answers, "failureThreshold": 1_000_000}
        server["livenessProbe"] = {**answers, "failureThreshold": round(HUNG_SECONDS)}
    # The agent's Secret holds the workspace's keys.
    server["volumeMounts"] = [*(m for m in own["volumeMounts"] if not m["mountPath"].startswith("/tfsub/")), models]
    small = {key: value for key, value in own.items() if key not in ("ports", "livenessProbe", "startupProbe")}
    small |= {"resources": _AGENT_ALONE, "volumeMounts": [*own["volumeMounts"], models]}
    set_up = {key: value for key, value in small.items() if key not in ("readinessProbe", "lifecycle")}
    set_up |= {"name": agent.SET_UP, "command": [*own["command"][:-1], agent.SET_UP]}
    set_up["terminationMessagePolicy"] = "FallbackToLogsOnError"
    spec = pod["spec"]
    others = [each for each in spec["containers"] if each["name"] != CONTAINER]
    more = {"initContainers": [*spec.get("initContainers", []), set_up], "containers": [small, server, *others]}
    return {**pod, "spec": {**spec, **more, "volumes": [*spec["volumes"], {"name": models["name"], "emptyDir": {}}]}}


def _container(launch: Launch, role: str, options: Options, written: bool) -> Object:
    wanted = launch.roles[role]
    stock = STOCK_IMAGE + ("-gpu" if wanted.resources.gpu and not wanted.beside else "")
    image = wanted.image or (None if written else options.image or stock)
    env = _from_secrets({name: f"{launch.name}/{role}.{name}" for name in wanted.env})
    container = _filled(name=CONTAINER, image=image, env=env)
    if wanted.resources == AS_WRITTEN:
        return {"spec": {"containers": [container]}}
    container["resources"] = _resources(wanted.resources, options.limit_cores)
    if not wanted.resources.gpu or written:
        return {"spec": {"containers": [container]}}
    # NCCL needs more than the 64 MB that a pod has there.
    container["volumeMounts"] = [{"name": "tfsub-shm", "mountPath": "/dev/shm"}]
    return {"spec": {"containers": [container], "volumes": [{"name": "tfsub-shm", "emptyDir": {"medium": "Memory"}}]}}


def _resources(resources: Resources, limit_cores: bool) -> Object:
    """By default cores are reserved and not capped, since TensorFlow starts a thread for each of the node's."""
    for name, _ in resources.extended:
        if "/" not in name:
            raise SpecError(f'resources: on Kubernetes "{name}" needs its domain, as in example.com/{name}.')
    counts = {name: str(count) for name, count in ((GPU, resources.gpu), *resources.extended) if count}
    limits: Object = {"memory": f"{resources.memory_mb}Mi", **counts}
    # None takes away what a manifest has.
    requests = {GPU: None, "cpu": f"{round(resources.vcores * 1000)}m", **limits}
    return {"requests": requests, "limits": requests if limit_cores else {**requests, "cpu": None}}


def _layers(given: PodSettings) -> list[Object]:
    volumes: list[Object] = []
    mounts: list[Object] = []
    for path, source in given.volumes.items():
        name = f"volume-{hashlib.sha256(path.encode()).hexdigest()[:8]}"
        how: Object = {key: source[key] for key in ("readOnly", "subPath") if key in source}
        volumes.append({"name": name, **{key: value for key, value in source.items() if key not in how}})
        mounts.append({"name": name, "mountPath": path, **how})
    env_from = [{"secretRef": {"name": name}} for name in given.env_from]
    container = _filled(env=_from_secrets(given.secret_env), envFrom=env_from, volumeMounts=mounts)
    spec = _filled(
        containers=container and [container],
        serviceAccountName=given.service_account,
        imagePullSecrets=[{"name": name} for name in given.pull_secrets],
        volumes=volumes,
        nodeSelector=given.node_selector,
        tolerations=given.tolerations,
    )
    return [
        _filled(metadata=_filled(labels=given.labels, annotations=given.annotations), spec=spec),
        given.pod_template,
    ]


def _agent(launch: Launch, role: str, options: Options, container: Object, index_field: str) -> Object:
    wanted = launch.roles[role]
    # The connection's interpreter is its image's, which another image need not have.
    python = launch.python or ("python3" if wanted.image or launch.manifest else options.python)
    own = [*container.get("command", []), *container.get("args", [])] if wanted.own_command else []
    fields = {"TFSUB_AGENT_HOST": "status.podIP", "TFSUB_AGENT_INDEX": index_field}
    folders: dict[str, Object] = {
        agent.LAUNCH_FOLDER: {"secret": {"secretName": launch.name}},
        agent.WORK_FOLDER: {"emptyDir": {}},
    }
    if maps := bundle_maps(launch):
        folders[agent.BUNDLES_FOLDER] = {"projected": {"sources": [{"configMap": {"name": n}} for n in maps.values()]}}
    names = {path: f"tfsub-{posixpath.basename(path)}" for path in folders}
    start = {
        "command": [python, "-I", f"{agent.LAUNCH_FOLDER}/{agent.AGENT_FILE}", "kubernetes", role],
        "args": own or None,
        "env": [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()],
        "volumeMounts": [{"name": name, "mountPath": path} for path, name in names.items()],
    }
    return {"spec": {"containers": [start], "volumes": [{"name": names[path], **folders[path]} for path in folders]}}


def _from_secrets(sources: Mapping[str, str]) -> list[Object]:
    pairs = {name: source.split("/") for name, source in sources.items()}
    return [{"name": name, "valueFrom": {"secretKeyRef": {"name": s, "key": key}}} for name, (s, key) in pairs.items()]


def _filled(**parts: object) -> Object:
    return {key: value for key, value in parts.items() if value}
