"""The YARN Services API. Its status codes say little, so each reply's text is read."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable
from typing import Any

from airflow_tfsub.backends.yarn.manager import Application, ResourceManager, complaint, refusal
from airflow_tfsub.errors import SpecError, Unavailable

OLDEST = (3, 1, 1)
_SERVICES = "/app/v1/services"
# How long another submit of the same name may take to show as an application.
RIVAL_SECONDS = 15.0
_REFUSALS = {
    r"unknown queue|non-leaf queue|[Qq]ueue .* (is STOPPED|does not exist|not a leaf)": "queue: {} Name a leaf queue.",
    r"cannot submit applications|does not have permission to submit": "queue: {} Name a queue that you may use.",
    r"exceeds configured max|[Ii]nvalid resource request|larger than configured max": (
        "resources: {} Ask for less for each replica."
    ),
    r"[Kk]erberos principal|[Kk]eytab": "keytab: {}",
}


class Services:
    def __init__(self, manager: ResourceManager) -> None:
        self._manager = manager

    def version(self) -> tuple[int, ...]:
        """Hadoop's, which only a working services API tells."""
        reply = self._manager.request("GET", f"{_SERVICES}/version")
        if not reply.ok and reply.status_code not in (404, 500):
            raise refusal(reply)
        told = (
            reply.json()["hadoop_version"] if reply.ok else self._manager.get("/info")["clusterInfo"]["hadoopVersion"]
        )
        version = tuple(map(int, re.findall(r"\d+", told)[:3]))
        if version < OLDEST:
            raise SpecError(
                f"host: this cluster runs Hadoop {told.split()[0]}. The services API came with 3.1, and services that "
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
        """The application's id. A SpecError means that nothing was started. `find` looks for it by its name."""
        name = request["name"]
        reply = self._manager.request("POST", _SERVICES, json=request)
        if reply.ok and (match := re.search(r"application_\d+_\d+", reply.text)):
            return match.group()
        text = complaint(reply)
        cure = next((cure for pattern, cure in _REFUSALS.items() if re.search(pattern, text)), None)
        if cure or 400 <= reply.status_code < 500:
            # A refused create may keep the name.
            with contextlib.suppress(Unavailable):
                self.destroy(name)
            raise SpecError((cure or "YARN refused the job: {}").format(text.rstrip(".") + "."))
        # A name that is taken is a 500 like any other, and a rival's create may still be under way.
        deadline = time.monotonic() + (0 if "safe mode" in text else RIVAL_SECONDS)
        while not (found := find()):
            if time.monotonic() > deadline:
                self.destroy(name)
                raise refusal(reply)
            time.sleep(0.5)
        return found.id

    def exists(self, name: str) -> bool:
        """Running, or stopped and not destroyed."""
        reply = self._manager.request("GET", f"{_SERVICES}/{name}")
        if not reply.ok and reply.status_code != 404:
            raise refusal(reply)
        return reply.ok

    def failed_containers(self, name: str) -> dict[str, str]:
        """The host of each replica that the application master shows as failed. Under Kerberos it may show nothing."""
        with contextlib.suppress(Unavailable, LookupError, ValueError):
            components = self._manager.request("GET", f"{_SERVICES}/{name}", timeout=5).json()["components"]
            containers = [each for component in components for each in component["containers"]]
            return {
                each["component_instance_name"]: each["bare_host"] for each in containers if each["state"] == "FAILED"
            }
        return {}

    def destroy(self, name: str) -> None:
        reply = self._manager.request("DELETE", f"{_SERVICES}/{name}")
        if not reply.ok and "doesn't exist" not in reply.text:
            raise refusal(reply)
