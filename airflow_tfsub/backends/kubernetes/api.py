"""Plain JSON to and from the API server, over the official client's connections and credentials."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

import urllib3

from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.storage.sessions import CONNECT_SECONDS, cause_of

Object = dict[str, Any]
# The most that a Retry-After is waited for within one call.
_LONGEST_PAUSE = 5.0
# A triggerer's jobs share one client, and would bury a server that is already slow.
MOST_AT_ONCE = 8
_FAULTS = (urllib3.exceptions.HTTPError, OSError)


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str | None, *more: str) -> str:
        within = ["namespaces", namespace] if namespace else []
        return "/".join([root_of(self.api_version), *within, self.plural, *more])

    def new(self, metadata: Object, **parts: Any) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **parts}


POD, EVENT = Kind("v1", "Pod", "pods"), Kind("v1", "Event", "events")
SECRET, CONFIG_MAP = Kind("v1", "Secret", "secrets"), Kind("v1", "ConfigMap", "configmaps")
SERVICE = Kind("v1", "Service", "services")
TFJOB = Kind("kubeflow.org/v1", "TFJob", "tfjobs")
JOB = Kind("batch/v1", "Job", "jobs")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
INGRESS = Kind("networking.k8s.io/v1", "Ingress", "ingresses")
POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
KINDS = {kind.name: kind for kind in (SECRET, CONFIG_MAP, SERVICE, TFJOB, JOB, DEPLOYMENT, INGRESS, POD_GROUP)}


def root_of(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def seconds(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def condition(found: Object, kind: str) -> Object:
    """By its type, since neither their order nor their times can be trusted."""
    conditions = found.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})


def holds(found: Object, kind: str) -> bool:
    return condition(found, kind).get("status") == "True"


class Refusal(Unavailable):
    """An answer other than success. It says nothing about a job, unless its caller knows better."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            answer = json.loads(body)
        except ValueError:
            answer = None
        self.status = status
        # A route that is not served, or a proxy, answers without one.
        self.is_status = isinstance(answer, dict) and answer.get("kind") == "Status"
        self.message = answer.get("message", "") if self.is_status else body.decode(errors="replace").strip()[:200]
        cure = ". The connection's token or certificate is wrong, or has expired" if status == 401 else ""
        super().__init__(f"Kubernetes answered {status}: {self.message}{cure}")

    @property
    def is_missing(self) -> bool:
        return self.status == 404 and self.is_status


class Api:
    """`connect` makes a kubernetes.client.ApiClient."""

    def __init__(self, connect: Callable[[], Any], timeout: float) -> None:
        self._connect, self._timeout = connect, timeout
        self._client: Any = None
        self._lock = threading.Lock()
        self._places = threading.Semaphore(MOST_AT_ONCE)
        self._clock_ahead = 0.0

    @property
    def host(self) -> str:
        return str(self._connected().configuration.host).rstrip("/")

    def now(self) -> float:
        """By the server's clock, to a second."""
        return time.time() + self._clock_ahead

    def call(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None, **query: Any
    ) -> Any:
        data = self.raw(method, path, body, headers, **query)
        try:
            return json.loads(data)
        except ValueError:
            raise Unavailable(f"{self.host} does not answer as Kubernetes does: {data[:100]!r}") from None

    def raw(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None, **query: Any
    ) -> bytes:
        for last in (False, False, True):
            if not self._places.acquire(timeout=self._timeout):
                raise Unavailable(f"The Kubernetes API at {self.host} did not answer earlier requests in time.")
            try:
                response = self._send(method, path, body, headers, query)
            finally:
                self._places.release()
            if response.status < 300:
                return bytes(response.data)
            # A credential plugin that has failed leaves a client without a token.
            unknown = response.status == 401 or (response.status == 403 and b"system:anonymous" in response.data)
            if last or not (unknown or response.status == 429):
                break
            if unknown:
                self._reconnect()
            else:
                wait = response.headers.get("Retry-After", "")
                time.sleep(min(int(wait) if wait.isdecimal() else 1, _LONGEST_PAUSE))
        raise Refusal(response.status, response.data)

    def stream(self, path: str, patience: float | None = None, **query: Any) -> Iterator[bytes]:
        """The answer's pieces, from an empty one on. It is given up after `patience` of silence, or the time-out."""
        response = self._send("GET", path, None, None, query, stream=patience or self._timeout)
        try:
            if response.status >= 300:
                raise Refusal(response.status, response.data)
            yield b""
            yield from response.stream(1 << 16)
        except _FAULTS as error:
            raise Unavailable(f"The answer from {self.host} broke off: {cause_of(error)}") from None
        finally:
            response.close()
            response.release_conn()

    def find(self, path: str) -> Object | None:
        try:
            return dict(self.call("GET", path))
        except Refusal as refusal:
            if not refusal.is_missing:
                raise
            return None

    def items(self, kind: Kind, namespace: str, **query: Any) -> list[Object]:
        return list(self.call("GET", kind.path(namespace), **query)["items"] or [])

    def create(self, found: Object) -> Object | None:
        """None if it is there already."""
        path = KINDS[found["kind"]].path(found["metadata"]["namespace"])
        try:
            return dict(self.call("POST", path, found, fieldValidation="Strict"))
        except Refusal as refusal:
            if refusal.status != 409 or "already exists" not in refusal.message:
                raise
            return None

    def patch(self, path: str, change: Object) -> None:
        self.call("PATCH", path, change, {"Content-Type": "application/merge-patch+json"})

    def delete(self, path: str) -> None:
        """With all that it owns. A Job's pods would otherwise stay."""
        try:
            self.raw("DELETE", path, propagationPolicy="Background")
        except Refusal as refusal:
            if not refusal.is_missing:
                raise

    def preferred_version(self, group: str) -> str | None:
        """None if the cluster has no such API."""
        found = self._discover(f"/apis/{group}")
        return str(found["preferredVersion"]["groupVersion"]) if found else None

    def kind_of(self, api_version: str, name: str) -> tuple[Kind, bool] | None:
        """And whether it lives in a namespace. None if the cluster has no such kind."""
        resources = self._discover(root_of(api_version)).get("resources", [])
        found = next((each for each in resources if each["kind"] == name and "/" not in each["name"]), None)
        return (Kind(api_version, name, found["name"]), found["namespaced"]) if found else None

    def _discover(self, path: str) -> Object:
        """Empty for an API that is not served. Unlike a missing object's, that 404 may have no Status in it."""
        try:
            return dict(self.call("GET", path))
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return {}

    def _reconnect(self) -> None:
        try:
            self._client = self._connect()
        except SpecError as error:
            # They have loaded before, so their file may be in the middle of being replaced.
            raise Unavailable(str(error)) from None

    def _connected(self) -> Any:
        with self._lock:
            client = self._client = self._client or self._connect()
        return client

    def _send(
        self,
        method: str,
        path: str,
        body: Any,
        headers: dict[str, str] | None,
        query: dict[str, Any],
        stream: float = 0,
    ) -> Any:
        """With `stream`, the body is left to be read, and that is its time-out."""
        client = self._connected()
        credentials = {each["key"]: each["value"] for each in client.configuration.auth_settings().values()}
        try:
            response = client.rest_client.pool_manager.request(
                method,
                f"{self.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers={
                    "User-Agent": "airflow-tfsub",
                    "Content-Type": "application/json",
                    **credentials,
                    **(headers or {}),
                },
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=stream or self._timeout),
                retries=False,
                preload_content=not stream,
            )
        except _FAULTS as error:
            cause = cause_of(error).partition(". Give")[0]
            raise Unavailable(f"The Kubernetes API at {self.host} did not answer: {cause}") from None
        if date := response.headers.get("Date"):
            self._clock_ahead = parsedate_to_datetime(date).timestamp() + 0.5 - time.time()
        return response
