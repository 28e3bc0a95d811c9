"""A JSON client for the API server, on top of the official client's connections and credentials."""

import base64
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

import urllib3

from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.storage.sessions import CONNECT_SECONDS, cause_of

Object = dict[str, Any]
Headers = dict[str, str] | None
# The longest Retry-After that one call waits for.
_MAX_RETRY_AFTER = 5.0
# A triggerer's jobs share one client, and would overload a server that is already slow.
MAX_CONCURRENT_REQUESTS = 8
_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, OSError)


class Kind(NamedTuple):
    """A kind of Kubernetes object."""

    api_version: str
    name: str
    plural: str

    @staticmethod
    def of(obj: Object) -> "Kind":
        return KINDS[obj["kind"]]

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
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
_CREATED_KINDS = (SECRET, CONFIG_MAP, SERVICE, TFJOB, JOB, DEPLOYMENT, INGRESS, NETWORK_POLICY, POD_GROUP)
KINDS = {kind.name: kind for kind in _CREATED_KINDS}


def root_of(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def base64_data(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}


def seconds(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def condition(obj: Object, kind: str) -> Object:
    """Return an object's condition of this type, or {}. Neither their order nor their times can be trusted."""
    conditions = obj.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})


def has_condition(obj: Object, kind: str) -> bool:
    return condition(obj, kind).get("status") == "True"


class ApiError(Unavailable):
    """An error response from the API server. It is no verdict on a job, unless the caller knows better."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            answer = json.loads(body)
        except ValueError:
            answer = None
        self.status = status
        # A route that is not served, or a proxy, answers without a Status.
        self.is_status = isinstance(answer, dict) and answer.get("kind") == "Status"
        self.message = answer.get("message", "") if self.is_status else body.decode(errors="replace").strip()[:200]
        hint = ". The connection's token or certificate is wrong, or has expired" if status == 401 else ""
        super().__init__(f"Kubernetes answered {status}: {self.message}{hint}")

    @property
    def is_missing(self) -> bool:
        return self.status == 404 and self.is_status


class Api:
    """A client for one API server. `connect` returns a kubernetes.client.ApiClient."""

    def __init__(self, connect: Callable[[], Any], timeout: float) -> None:
        self._connect, self._timeout = connect, timeout
        self._client: Any = None
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._clock_offset = 0.0

    @property
    def host(self) -> str:
        return str(self._connected().configuration.host).rstrip("/")

    def now(self) -> float:
        """Return the time by the server's clock, accurate to a second."""
        return time.time() + self._clock_offset

    def call(self, method: str, path: str, body: Any = None, headers: Headers = None, **query: Any) -> Any:
        data = self.raw(method, path, body, headers, **query)
        try:
            return json.loads(data)
        except ValueError:
            raise Unavailable(f"{self.host} does not answer as Kubernetes does: {data[:100]!r}") from None

    def raw(self, method: str, path: str, body: Any = None, headers: Headers = None, **query: Any) -> bytes:
        """Return a response's body. Up to three tries are made if the request is throttled or not authenticated."""
        for is_last_try in (False, False, True):
            if not self._slots.acquire(timeout=self._timeout):
                raise Unavailable(f"The Kubernetes API at {self.host} did not answer earlier requests in time.")
            try:
                response = self._send(method, path, body, headers, query)
            finally:
                self._slots.release()
            if response.status < 300:
                return bytes(response.data)
            # A credential plugin that has failed leaves a client without a token.
            anonymous = response.status == 401 or (response.status == 403 and b"system:anonymous" in response.data)
            if is_last_try or not (anonymous or response.status == 429):
                break
            if anonymous:
                self._reconnect()
            else:
                wait = response.headers.get("Retry-After", "")
                time.sleep(min(int(wait) if wait.isdecimal() else 1, _MAX_RETRY_AFTER))
        raise ApiError(response.status, response.data)

    def stream(self, path: str, timeout: float | None = None, **query: Any) -> Iterator[bytes]:
        """Yield an empty chunk, then the body's. Fails after `timeout` of silence, by default the request timeout."""
        response = self._send("GET", path, None, None, query, stream=timeout or self._timeout)
        try:
            if response.status >= 300:
                raise ApiError(response.status, response.data)
            yield b""
            yield from response.stream(1 << 16)
        except _NETWORK_ERRORS as error:
            raise Unavailable(f"The answer from {self.host} broke off: {cause_of(error)}") from None
        finally:
            response.close()
            response.release_conn()

    def find(self, path: str) -> Object | None:
        try:
            return dict(self.call("GET", path))
        except ApiError as error:
            if not error.is_missing:
                raise
            return None

    def items(self, kind: Kind, namespace: str, **query: Any) -> list[Object]:
        return list(self.call("GET", kind.path(namespace), **query)["items"] or [])

    def create(self, obj: Object, **query: Any) -> Object | None:
        """Create an object and return it, or return None if it exists already."""
        path = Kind.of(obj).path(obj["metadata"]["namespace"])
        try:
            return dict(self.call("POST", path, obj, fieldValidation="Strict", **query))
        except ApiError as error:
            if error.status != 409 or "already exists" not in error.message:
                raise
            return None

    def patch(self, path: str, change: Object) -> None:
        self.call("PATCH", path, change, {"Content-Type": "application/merge-patch+json"})

    def delete(self, path: str) -> None:
        """Delete an object, if it exists, and all that it owns. A Job's pods would otherwise stay."""
        try:
            self.raw("DELETE", path, propagationPolicy="Background")
        except ApiError as error:
            if not error.is_missing:
                raise

    def preferred_version(self, group: str) -> str | None:
        """Return an API group's preferred version, or None if the cluster has no such group."""
        found = self._discover(f"/apis/{group}")
        return str(found["preferredVersion"]["groupVersion"]) if found else None

    def kind_of(self, api_version: str, name: str) -> tuple[Kind, bool] | None:
        """Look up a kind and whether it is namespaced. Returns None if the cluster has no such kind."""
        resources = self._discover(root_of(api_version)).get("resources", [])
        resource = next((each for each in resources if each["kind"] == name and "/" not in each["name"]), None)
        return (Kind(api_version, name, resource["name"]), resource["namespaced"]) if resource else None

    def serves(self, kind: Kind) -> bool:
        """Tell whether the cluster has a kind. Raises Unavailable unless its absence is certain.

        A 404 proves nothing: a proxy may answer so, and so may an API server that has yet to load its CRDs.
        """
        if self.kind_of(kind.api_version, kind.name):
            return True
        try:
            self.raw("GET", "/readyz")
        except ApiError as error:
            # Not every proxy passes this path on.
            if error.status not in (403, 404):
                raise
        groups = self.call("GET", "/apis").get("groups") or []
        versions = {version["groupVersion"] for group in groups for version in group["versions"]}
        if JOB.api_version not in versions:
            raise Unavailable(f"{self.host} did not list its APIs.")
        resources = self.call("GET", root_of(kind.api_version))["resources"] if kind.api_version in versions else []
        return any(each["name"] == kind.plural for each in resources)

    def _discover(self, path: str) -> Object:
        """Return an API's discovery document, or {} if it is not served. Such a 404 may hold no Status."""
        try:
            return dict(self.call("GET", path))
        except ApiError as error:
            if error.status != 404:
                raise
            return {}

    def _reconnect(self) -> None:
        try:
            self._client = self._connect()
        except SpecError as error:
            # The credentials have loaded before, so their file may be in the middle of being replaced.
            raise Unavailable(str(error)) from None

    def _connected(self) -> Any:
        with self._lock:
            client = self._client = self._client or self._connect()
        return client

    def _send(self, method: str, path: str, body: Any, headers: Headers, query: Object, stream: float = 0) -> Any:
        """Send one request. With `stream`, the body is left unread, and `stream` is its read timeout."""
        client = self._connected()
        credentials = {each["key"]: each["value"] for each in client.configuration.auth_settings().values()}
        headers = {"User-Agent": "airflow-tfsub", "Content-Type": "application/json", **credentials, **(headers or {})}
        try:
            response = client.rest_client.pool_manager.request(
                method,
                f"{self.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=stream or self._timeout),
                retries=False,
                preload_content=not stream,
            )
        except _NETWORK_ERRORS as error:
            cause = cause_of(error).partition(". Give")[0]
            raise Unavailable(f"The Kubernetes API at {self.host} did not answer: {cause}") from None
        if date := response.headers.get("Date"):
            self._clock_offset = parsedate_to_datetime(date).timestamp() + 0.5 - time.time()
        return response
