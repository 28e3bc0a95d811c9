"""The YARN Services API. Its status codes reveal little, so each reply's text is read."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from airflow_tfsub.backends.yarn.manager import Application, ResourceManager, error_message, refusal
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.remote.fs.retry import wait_until

OLDEST = (3, 1, 1)
_SERVICES = "/app/v1/services"
# How long another submit of the same name may take to show as an application.
CONCURRENT_SUBMIT_SECONDS = 15.0
_TOO_LARGE = "resources: {} Ask for less for each replica."
_REFUSALS = {
    r"unknown queue|non-leaf queue|[Qq]ueue .* (is STOPPED|does not exist|not a leaf)": "queue: {} Name a leaf queue.",
    r"cannot submit applications|does not have permission to submit": "queue: {} Name a queue that you may use.",
    r"exceeds configured max|[Ii]nvalid resource request|larger than configured max": _TOO_LARGE,
    r"[Kk]erberos principal|[Kk]eytab": "keytab: {}",
}


class ServicesClient:
    """A client for the Services API of the active ResourceManager."""

    def __init__(self, manager: ResourceManager) -> None:
        self._manager = manager

    def version(self) -> tuple[int, ...]:
        """Return Hadoop's version, or raise if the API is unusable. A vendor's version may follow the three numbers."""
        reply = self._manager.request("GET", f"{_SERVICES}/version")
        if not reply.ok and reply.status_code not in (404, 500):
            raise refusal(reply)
        info = reply.json() if reply.ok else self._manager.get("/info").get("clusterInfo", {})
        if not (text := info.get("hadoop_version" if reply.ok else "hadoopVersion")):
            raise self._manager.wrong_server()
        version = tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", text)[0])))
        if version < OLDEST:
            raise SpecError(
                f"host: this cluster runs Hadoop {text.split()[0]}. The services API came with 3.1, and services that "
                "end by themselves with 3.1.1."
            )
        if reply.ok:
            return version
        if "API-Service" not in reply.text and self._manager.uptime() < 10:
            raise refusal(reply)
        raise SpecError(
            f"host: the YARN Services API is switched off on {self._manager.active}. Ask the cluster's administrator "
            "to set yarn.webapp.api-service.enable to true and to restart the ResourceManager."
        )

    def create(self, request: dict[str, Any], find: Callable[[], Application | None]) -> str:
        """Return a new service's application id. `find` looks it up by name. After a SpecError, nothing was started."""
        name = request["name"]
        reply = self._manager.request("POST", _SERVICES, json=request)
        if reply.ok and (match := re.search(r"application_\d+_\d+", reply.text)):
            return match.group()
        text = error_message(reply)
        hint = next((hint for pattern, hint in _REFUSALS.items() if re.search(pattern, text)), None)
        if hint or 400 <= reply.status_code < 500:
            # A refused create may keep the name.
            with contextlib.suppress(Unavailable):
                self.destroy(name)
            raise SpecError((hint or "YARN refused the job: {}").format(text.rstrip(".") + "."))
        # A name that is taken is a 500 like any other, and a concurrent create may still be under way.
        if application := wait_until(find, 0 if "safe mode" in text else CONCURRENT_SUBMIT_SECONDS, 0.5):
            return application.id
        self.destroy(name)
        raise refusal(reply)

    def exists(self, name: str) -> bool:
        """Tell whether a service is running, or stopped and not yet destroyed."""
        reply = self._manager.request("GET", f"{_SERVICES}/{name}")
        if not reply.ok and reply.status_code != 404:
            raise refusal(reply)
        return reply.ok

    def failed_containers(self, name: str) -> dict[str, str]:
        """Return the host of each replica that the application master shows as failed. Kerberos may hide them all."""
        with contextlib.suppress(Unavailable, LookupError, ValueError):
            components = self._manager.request("GET", f"{_SERVICES}/{name}", timeout=5).json()["components"]
            failed = [each for component in components for each in component["containers"] if each["state"] == "FAILED"]
            return {each["component_instance_name"]: each["bare_host"] for each in failed}
        return {}

    def destroy(self, name: str) -> None:
        reply = self._manager.request("DELETE", f"{_SERVICES}/{name}")
        if not reply.ok and "doesn't exist" not in reply.text:
            raise refusal(reply)
