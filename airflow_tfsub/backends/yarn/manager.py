"""A client for the ResourceManager's own REST API."""

import contextlib
import re
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import requests

from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.spec.hadoop import HadoopEndpoint
from airflow_tfsub.storage.sessions import AUTH_HINT, Sessions, cause_of

PORTS = (8088, 8090)
# For this long after it starts or takes over, a ResourceManager may not know an application or a container that lives.
RECOVERY_SECONDS = 30.0
_CLUSTER = "/ws/v1/cluster"
_AM_LOGS = re.compile(r"(?P<node>.*)/node/containerlogs/(?P<container>container_\w+)")


@dataclass(frozen=True)
class Application:
    """A YARN application, as the ResourceManager returned it."""

    fields: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.fields["id"])

    @property
    def final_status(self) -> str | None:
        """The only verdict that YARN keeps. The services API reports STOPPED whatever happened."""
        status = self.fields["finalStatus"]
        return None if status == "UNDEFINED" else str(status)

    @property
    def master_runs(self) -> bool:
        return self.fields["state"] == "RUNNING" and not self.final_status

    @property
    def diagnostics(self) -> str:
        return " ".join(self.fields.get("diagnostics", "").split())

    @property
    def master(self) -> tuple[str, str] | None:
        """The id of its application master's container, and the URL of that container's node."""
        match = _AM_LOGS.match(self.fields.get("amContainerLogs") or "")
        return (match["container"], match["node"]) if match else None

    @property
    def unmet(self) -> list[dict[str, Any]]:
        asked = self.fields.get("resourceRequests") or []
        return [each for each in asked if each["numContainers"] and each.get("resourceName", "*") == "*"]


class ResourceManager:
    """A client that finds the active one among a cluster's ResourceManagers."""

    def __init__(self, endpoint: HadoopEndpoint) -> None:
        self.urls = endpoint.urls("host", *PORTS)
        self.active = self.urls[0]
        self.user = endpoint.user
        self._identity = endpoint.identity("doAs")
        self._sessions = Sessions(endpoint, self.urls)
        self._clock_offset = 0.0

    def request(self, method: str, path: str, params: dict[str, str] | None = None, **more: Any) -> requests.Response:
        faults, candidates = [], list(dict.fromkeys([self.active, *self.urls]))
        for url in candidates:
            try:
                reply = self.ask(method, url + path, params, **more)
            except (requests.RequestException, PermissionError) as error:
                faults.append(f"{url}: {cause_of(error) if isinstance(error, requests.RequestException) else error}")
                continue
            if reply.status_code == 401:
                raise Unavailable(f"{url}: {AUTH_HINT}")
            if reply.status_code in (200, 404) and reply.text[:1] != "{" and self._is_knox(url):
                raise SpecError(
                    f"host: {url} is Apache Knox, which does not pass on the YARN Services API and hides the nodes' "
                    "names. Put the ResourceManagers' own addresses into host. Knox can still stand in `webhdfs`."
                )
            # A standby redirects. While none is active it names no location, or answers 200 in plain text.
            if 300 <= reply.status_code < 400 or (reply.ok and reply.text and not reply.text.startswith("{")):
                other, has_path, _ = reply.headers.get("Location", "").partition(path)
                candidates += [other] if has_path and other not in candidates else []
                faults.append(f"{url}: it is on standby, or is no ResourceManager")
            elif reply.status_code in (502, 503, 504):
                faults.append(f"{url}: status {reply.status_code}")
            else:
                self.active = url
                with contextlib.suppress(KeyError, ValueError):
                    # Jetty sends the header twice.
                    date = reply.headers["Date"].partition("GMT")[0] + "GMT"
                    self._clock_offset = parsedate_to_datetime(date).timestamp() + 0.5 - time.time()
                return reply
        raise Unavailable(f"No ResourceManager answered. {'; '.join(faults)}")

    def _is_knox(self, url: str) -> bool:
        """Tell whether a URL is Knox's, which has the cluster API under a topology's /resourcemanager, without /ws."""
        if not urlsplit(url).path:
            return False
        topology = re.sub(r"/(resourcemanager|yarn|yarnuiv2)$", "", url)
        with contextlib.suppress(requests.RequestException, PermissionError):
            return '"clusterInfo"' in self.ask("GET", f"{topology}/resourcemanager/v1/cluster/info").text
        return False

    def ask(self, method: str, url: str, params: dict[str, str] | None = None, **more: Any) -> requests.Response:
        """Send one request to any of YARN's servers, as the connection's user."""
        more.setdefault("headers", {"Accept": "application/json"})
        return self._sessions.request(method, url, params={**(params or {}), **self._identity}, **more)

    def get(self, path: str, **params: str) -> dict[str, Any]:
        reply = self.request("GET", _CLUSTER + path, params)
        if not reply.ok:
            raise refusal(reply)
        return dict(reply.json())

    def wrong_server(self) -> SpecError:
        """Return the error for a server that answers with JSON of another kind."""
        hint = "Put the address of its web UI into the connection's host, usually with port 8088."
        return SpecError(f"host: {self.active} answers, but is no ResourceManager. {hint}")

    def age_of(self, seconds: float) -> float:
        """Return the seconds since a time that the ResourceManager gave, by its own clock."""
        return time.time() + self._clock_offset - seconds

    def uptime(self) -> float:
        info = self.get("/info")["clusterInfo"]
        return self.age_of(info["startedOn"] / 1000) if info.get("haState", "ACTIVE") == "ACTIVE" else 0

    def application(self, application_id: str) -> Application | None:
        """Return an application by its id, or None if YARN has forgotten it."""
        for _ in range(2):
            reply = self.request("GET", f"{_CLUSTER}/apps/{application_id}")
            if reply.ok:
                return Application(reply.json()["app"])
            if reply.status_code != 404 or "NotFoundException" not in reply.text:
                raise refusal(reply)
            if self.uptime() < RECOVERY_SECONDS:
                raise Unavailable(f"The ResourceManager has just started, and does not know {application_id} yet.")
        return None

    def find(self, name: str) -> Application | None:
        apps = self.get("/apps", applicationTypes="yarn-service", applicationTags=f"name: {name}")["apps"]
        named = [each for each in as_list((apps or {}).get("app")) if each["name"] == name]
        return Application(max(named, key=lambda each: each["startedTime"])) if named else None

    def containers(self, application: Application) -> set[str]:
        """Return the ids of an application's live containers, without its application master's."""
        if not application.master:
            return set()
        master = application.master[0]
        attempt = f"{application.id.replace('application', 'appattempt')}_{int(master.split('_')[-2]):06d}"
        found = self.get(f"/apps/{application.id}/appattempts/{attempt}/containers")
        return {each["containerId"] for each in as_list(found.get("container"))} - {master}

    def nodes(self, states: str) -> list[dict[str, Any]]:
        return as_list((self.get("/nodes", states=states)["nodes"] or {}).get("node"))

    def scheduler(self) -> dict[str, Any]:
        """Return the scheduler's `type`, such as capacityScheduler or fairScheduler, and its queues."""
        return dict(self.get("/scheduler")["scheduler"]["schedulerInfo"])

    def setting(self, name: str) -> str | None:
        """Return a configuration value, or None if it is unset or shown to administrators only."""
        with contextlib.suppress(Unavailable, LookupError, ValueError):
            return str(self.request("GET", "/conf", {"name": name}).json()["property"]["value"])
        return None

    def default_fs(self) -> str:
        return self.setting("fs.defaultFS") or ""

    def kill(self, application: Application, reason: str) -> None:
        body = {"state": "KILLED", "diagnostics": reason}
        reply = self.request("PUT", f"{_CLUSTER}/apps/{application.id}/state", json=body)
        if not reply.ok:
            raise refusal(reply)

    def signal(self, container: str, command: str) -> bool:
        """Signal a container. Returns False if that is refused, as it is before Hadoop 3.2."""
        return self.request("POST", f"{_CLUSTER}/containers/{container}/signal/{command}").ok


def as_list(value: Any) -> list[dict[str, Any]]:
    """Return a JSON value as a list. Jersey sends a list of one item as that item."""
    return [value] if isinstance(value, dict) else list(value or [])


def error_message(reply: requests.Response) -> str:
    try:
        body = reply.json()
        body = body.get("RemoteException", body)
        text = body.get("diagnostics") or body["message"]
    except (ValueError, LookupError, AttributeError):
        text = re.sub(r"<[^>]*>", " ", reply.text)
    return " ".join(str(text).partition("\n\tat ")[0].split())[:600]


def refusal(reply: requests.Response) -> Unavailable:
    return Unavailable(f"The ResourceManager answered {reply.status_code}: {error_message(reply)}")
