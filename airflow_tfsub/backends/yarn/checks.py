"""Try what a job needs of a Hadoop cluster, without starting one."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable
from dataclasses import dataclass

import requests

from airflow_tfsub.agent.store import Store, join, unique
from airflow_tfsub.backends.contract import LOGIN, REACHABILITY
from airflow_tfsub.backends.yarn import capacity
from airflow_tfsub.backends.yarn.manager import ResourceManager
from airflow_tfsub.backends.yarn.services import Services
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.sessions import NOT_LET_IN, cause_of


@dataclass(frozen=True)
class Checks:
    manager: ResourceManager
    hdfs: Store
    queue: str | None

    def all(self) -> dict[str, Callable[[], str]]:
        own = {"services API": self._services, "rights": self._rights, "queue": self._queue}
        return {REACHABILITY: self._reach, LOGIN: self._login, **own}

    def _reach(self) -> str:
        faults = []
        for url in self.manager.urls:
            try:
                # Only a server that has answered makes the client look for a ticket.
                with contextlib.suppress(PermissionError):
                    self.manager.ask("GET", f"{url}/ws/v1/cluster/info")
                return f"{url} answers."
            except requests.RequestException as error:
                faults.append(f"{url}: {cause_of(error)}")
        raise Unavailable(
            f"No ResourceManager answered. {'; '.join(faults)}. Put the address of its web UI into the connection's "
            "host, usually with port 8088, or 8090 under TLS."
        )

    def _login(self) -> str:
        try:
            self.manager.get("/info")
        except Unavailable as error:
            told = NOT_LET_IN in str(error) or "no Kerberos ticket" in str(error)
            cure = "" if told else " Check that host names the ResourceManagers, and the login and password."
            raise Unavailable(f"{str(error).rstrip('.')}.{cure}") from None
        return f"{self.manager.active} lets {self.manager.user} in."

    def _services(self) -> str:
        return f"It is on, in Hadoop {'.'.join(map(str, Services(self.manager).version()))}."

    def _rights(self) -> str:
        """YARN keeps each service's files in these, as the job's user."""
        user, scratch = self.manager.user, self.manager.setting("hadoop.tmp.dir")
        homes = [f"/user/{user}", *([scratch] if scratch and Services(self.manager).version() >= (3, 3) else [])]
        folders = [posixpath.normpath(f"{home}/.yarn/services") for home in homes]
        for folder in folders:
            try:
                self._try_to_write(folder)
            except PermissionError:
                owned, opened = f"hdfs dfs -chown -R {user} {homes[0]}", f"hdfs dfs -chmod 1777 {folder}"
                raise SpecError(
                    f"{user} may not write to {folder} on HDFS. Have its administrator run: "
                    f"hdfs dfs -mkdir -p {folder} && {owned if folder == folders[0] else opened}"
                ) from None
            except OSError as error:
                raise Unavailable(f"{str(error).rstrip('.')}. Check the connection's `webhdfs`.") from None
        return f"{user} may write to {' and '.join(folders)} on HDFS."

    def _try_to_write(self, folder: str) -> None:
        """In its nearest parent that is there, since a new folder would be closed to other users."""
        while folder != "/" and not self.hdfs.stat(f"hdfs://{folder}"):
            folder = posixpath.dirname(folder)
        trial = f"hdfs://{join(folder, f'.{unique()}')}"
        self.hdfs.make_folder(trial)
        self.hdfs.delete(trial)

    def _queue(self) -> str:
        name, user, nodes = self.queue or "default", self.manager.user, len(self.manager.nodes("RUNNING"))
        leaves = list(filter(capacity.is_leaf, capacity.all_queues(self.manager)))
        found = next((each for each in leaves if capacity.is_called(each, name)), None)
        if not found:
            others = suggestion(name, (each["queueName"] for each in leaves))
            raise SpecError(
                f'There is no leaf queue "{name}", unless a rule makes it. Set the connection\'s `queue`. {others}'
            )
        if found.get("state", "RUNNING") != "RUNNING":
            raise SpecError(f'The queue "{name}" is {found["state"]}. Have it started, or set another `queue`.')
        # A cluster with ACLs tells this only to its administrators.
        access = self.manager.request("GET", f"/ws/v1/cluster/queues/{name}/access", {"user": user})
        if access.ok and not access.json().get("allowed", True):
            raise SpecError(
                f'{user} may not submit to "{name}". Ask for its acl_submit_applications, or set another `queue`.'
            )
        if not nodes:
            raise Unavailable("No NodeManager is running, so jobs would wait. Start one.")
        unknown = "" if access.ok else f" YARN does not tell whether {user} may submit to it."
        return f'"{name}" takes jobs, and {nodes} {"node runs" if nodes == 1 else "nodes run"}.{unknown}'
