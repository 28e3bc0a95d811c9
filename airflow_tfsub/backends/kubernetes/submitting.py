"""Create a launch's objects, after making sure that it could also be followed and stopped."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from airflow_tfsub.agent.store import in_parallel
from airflow_tfsub.backends.kubernetes.api import DEPLOYMENT, EVENT, KINDS, POD, TFJOB, Api, Kind, Object, Refusal
from airflow_tfsub.backends.kubernetes.scheduling import API_GROUPS
from airflow_tfsub.errors import SpecError, Unavailable

NO_CRD = (
    "This cluster has no TFJob resource (kubeflow.org/v1). Install Kubeflow's training operator, or set "
    '"controller": "indexed-jobs" in the connection\'s extras to run without it.'
)
_ROLE = "docs/kubernetes.md has the Role that is needed."
_DENIED = re.compile(r'cannot (\w+) resource "([^"]+)" in API group "([^"]*)"(?: in the namespace "([^"]*)")?')
# A verb, a kind, and one of its parts.
Right = tuple[str, Kind, str]


def rights_to_follow(kind: Kind) -> list[Right]:
    own = [(verb, kind, "") for verb in (["get"] if kind == DEPLOYMENT else ["get", "list", "watch"])]
    return [*own, ("list", POD, ""), ("watch", POD, ""), ("get", POD, "log"), ("list", EVENT, "")]


def check_cluster(api: Api, kind: Kind, scheduler: str | None = None) -> None:
    if kind == TFJOB and not api.kind_of(kind.api_version, kind.name):
        raise SpecError(NO_CRD)
    if scheduler in API_GROUPS and not api.preferred_version(API_GROUPS[scheduler]):
        raise SpecError(
            f"scheduler: {scheduler} is not installed on this cluster, which has no {API_GROUPS[scheduler]} API. "
            "Install it, or leave `scheduler` out."
        )


def check_rights(api: Api, namespace: str, rights: list[Right]) -> None:
    """All that are missing are named at once. A job that cannot be deleted must not start."""
    missing = []
    for verb, kind, part in dict.fromkeys(rights):
        about = {
            "namespace": namespace,
            "verb": verb,
            "group": kind.group,
            "resource": kind.plural,
            "subresource": part,
        }
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        if not api.call("POST", path, {**review, "spec": {"resourceAttributes": about}})["status"]["allowed"]:
            missing.append(f"{verb} {_resource(kind.plural, kind.group)}{part and '/'}{part}")
    if missing:
        raise SpecError(f'RBAC: the connection may not {", ".join(missing)} in namespace "{namespace}". {_ROLE}')


def apply(api: Api, found: Object, namespace: str) -> None:
    """One of a manifest's other objects. As after `kubectl apply`, it stays."""
    known = api.kind_of(found["apiVersion"], found["kind"])
    if not known:
        raise SpecError(f"job_file: this cluster has no {found['kind']} in {found['apiVersion']}. Take it out.")
    kind, namespaced = known
    path = kind.path(
        (found["metadata"].get("namespace") or namespace) if namespaced else None, found["metadata"]["name"]
    )
    apply_at(api, path, found)


def apply_at(api: Api, path: str, found: Object, **query: str) -> None:
    query |= {"fieldManager": "airflow-tfsub", "force": "true", "fieldValidation": "Strict"}
    with refusals(found):
        api.call("PATCH", path, found, {"Content-Type": "application/apply-patch+yaml"}, **query)


def create(api: Api, workloads: list[Object], dependents: list[Object]) -> None:
    """The first workload owns the dependents, which so go with it whoever deletes it."""
    first = workloads[0]
    kind, metadata = KINDS[first["kind"]], first["metadata"]
    with refusals(first):
        made = api.create(first) or api.call("GET", kind.path(metadata["namespace"], metadata["name"]))
    owner = reference_to(made)

    def add(found: Object) -> None:
        with refusals(found):
            api.create(found)

    in_parallel(add, [{**each, "metadata": {**each["metadata"], "ownerReferences": [owner]}} for each in dependents])
    in_parallel(add, workloads[1:])


def reference_to(owner: Object) -> Object:
    return {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: owner["metadata"][key] for key in ("name", "uid")
    }


@contextlib.contextmanager
def refusals(found: Object) -> Iterator[None]:
    """RBAC, a webhook and a quota all answer 403, and each has another cure."""
    try:
        yield
    except Refusal as refusal:
        what, message = f"{found['kind']} {found['metadata']['name']}", refusal.message
        if "failed calling webhook" in message:
            who = "Kubeflow's training operator, or Kueue," if found["kind"] == TFJOB.name else "A webhook's server"
            raise Unavailable(f"{who} is not running, so {what} cannot be created: {message}") from None
        if "denied the request" in message or "denied request" in message:
            raise SpecError(f"An admission webhook or policy refused {what}: {message}") from None
        if denied := _DENIED.search(message):
            verb, resource, group, namespace = denied.groups()
            where = f' in namespace "{namespace}"' if namespace else ""
            raise SpecError(
                f"RBAC: the connection may not {verb} {_resource(resource, group)}{where}. {_ROLE}"
            ) from None
        if refusal.is_missing and message.startswith("namespaces "):
            raise SpecError(f"namespace: {message}. Create it, or name another.") from None
        if refusal.is_status and refusal.status in (400, 403, 413, 422) and "exceeded quota" not in message:
            raise SpecError(f"Kubernetes refused {what}: {message[:2000]}") from None
        raise


def _resource(plural: str, group: str) -> str:
    return f"{plural}.{group}" if group else plural
