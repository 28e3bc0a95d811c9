"""The Service and the Ingress before a launch's pods. They keep their addresses from one launch to the next."""

from __future__ import annotations

from airflow_tfsub.backends.contract import Launch
from airflow_tfsub.backends.kubernetes import submitting
from airflow_tfsub.backends.kubernetes.api import INGRESS, KINDS, SERVICE, Api, Object
from airflow_tfsub.backends.kubernetes.pods import LAUNCH_LABEL, PREFIX
from airflow_tfsub.errors import SpecError

OWNER_LABEL = f"{PREFIX}owner"


def objects(launch: Launch, namespace: str) -> list[Object]:
    if not (front := launch.front):
        return []
    metadata = {
        "name": front.name,
        "namespace": namespace,
        "labels": {**launch.kubernetes.labels, OWNER_LABEL: front.owner},
    }
    ports = [
        {"name": name, "port": port} for name, port in {"http": front.port, "grpc": front.grpc_port}.items() if port
    ]
    ports[0]["targetPort"] = front.target_port or front.port
    found = [SERVICE.new(metadata, spec={"selector": {LAUNCH_LABEL: launch.name}, "ports": ports})]
    if ingress := front.ingress:
        backend = {"service": {"name": front.name, "port": {"name": "http"}}}
        paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
        spec: Object = {"rules": [{"host": ingress.host, "http": {"paths": paths}}]}
        spec |= {"ingressClassName": ingress.class_name} if ingress.class_name else {}
        spec |= {"tls": [{"hosts": [ingress.host], "secretName": ingress.tls_secret}]} if ingress.tls_secret else {}
        found.append(INGRESS.new({**metadata, "annotations": ingress.annotations}, spec=spec))
    return found


def addresses(launch: Launch, namespace: str) -> tuple[list[str], list[str]]:
    if not (front := launch.front):
        return [], []
    host, ingress = f"{front.name}.{namespace}.svc", front.ingress
    outside = [f"{'https' if ingress.tls_secret else 'http'}://{ingress.host}"] if ingress else []
    return [f"http://{host}:{front.port}", *outside], [f"{host}:{front.grpc_port}"] if front.grpc_port else []


def rights(launch: Launch) -> list[submitting.Right]:
    return [(verb, KINDS[each["kind"]], "") for each in objects(launch, "") for verb in ("get", "create", "patch")]


def check(api: Api, launch: Launch, namespace: str) -> None:
    """Before any pod starts, since a refusal after the switch would leave nothing to go back to."""
    for wanted in objects(launch, namespace):
        name, owner = wanted["metadata"]["name"], wanted["metadata"]["labels"][OWNER_LABEL]
        path = KINDS[wanted["kind"]].path(namespace, name)
        if (found := api.find(path)) and found["metadata"].get("labels", {}).get(OWNER_LABEL) != owner:
            raise SpecError(
                f'dns_name: namespace "{namespace}" has a {wanted["kind"]} "{name}" that is not this service\'s. '
                "Choose another name."
            )
        submitting.apply_at(api, path, wanted, dryRun="All")


def put(api: Api, launch: Launch, owner: Object) -> None:
    """The owner changes with them, so deleting the earlier launch takes only what this one has no use for."""
    namespace = owner["metadata"]["namespace"]
    for wanted in objects(launch, namespace):
        metadata = {**wanted["metadata"], "ownerReferences": [submitting.reference_to(owner)]}
        submitting.apply_at(
            api, KINDS[wanted["kind"]].path(namespace, metadata["name"]), wanted | {"metadata": metadata}
        )
