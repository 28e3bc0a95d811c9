"""Check what a job needs of a Hadoop cluster, without starting one."""

import contextlib
import posixpath
from collections.abc import Callable
from dataclasses import dataclass

import requests

from airflow_tfsub.backends.interfaces import LOGIN, REACHABILITY, Checks
from airflow_tfsub.backends.launch import Launch
from airflow_tfsub.backends.yarn import buckets, capacity, node_access, placement
from airflow_tfsub.backends.yarn.manager import ResourceManager
from airflow_tfsub.backends.yarn.options import YarnOptions
from airflow_tfsub.backends.yarn.services import ServicesClient
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.remote.fs.store import join, random_id
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.storage.s3 import TEMPORARY_KEYS
from airflow_tfsub.storage.sessions import AUTH_HINT, cause_of
from airflow_tfsub.storage.workspace import Workspace

_DIRECT_IN_IMAGE = (
    "An image's script opens HDFS itself only with Hadoop's configuration, and a name for its user. If the image lacks "
    'them, add yarn={"mounts": ["/etc/hadoop/conf:/etc/hadoop/conf:ro", "/etc/passwd:/etc/passwd:ro"]}.'
)


@dataclass(frozen=True)
class YarnChecks(Checks):
    """The health checks and the warnings of a YARN connection."""

    manager: ResourceManager
    workspace: Workspace
    options: YarnOptions

    def ignored_settings(self, launch: Launch) -> list[str]:
        images = any(role.image for role in launch.roles.values())
        yarn = launch.yarn
        unused_docker = not images and (yarn.mounts or yarn.network != "host")
        unused_keytab = not self.options.uses_kerberos and (yarn.keytab or yarn.principal)
        warnings = {
            "scheduler has no effect on YARN.": launch.scheduler,
            "gang has no effect on YARN. A job that only half fits is freed at startup_timeout.": launch.gang,
            "yarn: mounts and network have no effect without an image.": unused_docker,
            "ingress has no effect on YARN.": launch.endpoint and launch.endpoint.ingress,
            "kubernetes has no effect on YARN.": launch.has_pod_settings,
            _DIRECT_IN_IMAGE: images and launch.direct_storage_access and not yarn.mounts,
            "yarn: keytab and principal have no effect on a connection without Kerberos.": unused_keytab,
            TEMPORARY_KEYS: buckets.uses_s3(launch, self.workspace) and self.workspace.stores.s3.has_temporary_keys,
        }
        return [warning for warning, applies in warnings.items() if applies]

    def health_checks(self) -> dict[str, Callable[[], str]]:
        return {
            REACHABILITY: self._reach,
            LOGIN: self._login,
            "services API": self._services,
            "rights": self._rights,
            "queue": self._queue,
            "placement": lambda: placement.describe(self.manager, ServicesClient(self.manager).version()),
            "HDFS from the nodes": lambda: node_access.check(self.options, self.workspace),
        }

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
            info = self.manager.get("/info")
        except Unavailable as error:
            has_hint = AUTH_HINT in str(error) or "no Kerberos ticket" in str(error)
            hint = "" if has_hint else " Check that host names the ResourceManagers, and the login and password."
            raise Unavailable(f"{str(error).rstrip('.')}.{hint}") from None
        if "clusterInfo" not in info:
            raise self.manager.wrong_server()
        return f"{self.manager.active} lets {self.manager.user} in."

    def _services(self) -> str:
        return f"It is on, in Hadoop {'.'.join(map(str, ServicesClient(self.manager).version()))}."

    def _rights(self) -> str:
        """Check that the job's user may write to the folders in which YARN keeps each service's files."""
        user, scratch = self.manager.user, self.manager.setting("hadoop.tmp.dir")
        homes = [f"/user/{user}", *([scratch] if scratch and ServicesClient(self.manager).version() >= (3, 3) else [])]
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
        """Write to the folder's nearest existing parent, since a new folder would be closed to other users."""
        store = self.workspace.private_store.without_retries()
        while folder != "/" and not store.stat(f"hdfs://{folder}"):
            folder = posixpath.dirname(folder)
        scratch = f"hdfs://{join(folder, f'.{random_id()}')}"
        store.make_folder(scratch)
        store.delete(scratch)

    def _queue(self) -> str:
        name, user, nodes = self.options.queue or "default", self.manager.user, len(self.manager.nodes("RUNNING"))
        queues = capacity.all_queues(self.manager)
        leaves = list(filter(capacity.is_leaf, queues))
        queue = next((each for each in leaves if capacity.is_called(each, name)), None)
        if not queue and self.manager.scheduler().get("type") == "fairScheduler":
            # It makes a queue with the first job for it, even the default one, or else its rules choose another.
            queue = None if any(capacity.is_called(each, name) for each in queues) else {"queueName": name}
        if not queue:
            others = suggestion(name, (each["queueName"] for each in leaves))
            hint = f"Set the connection's `queue`. {others}"
            raise SpecError(f'There is no leaf queue "{name}", unless a rule makes it. {hint}')
        if queue.get("state", "RUNNING") != "RUNNING":
            raise SpecError(f'The queue "{name}" is {queue["state"]}. Have it started, or set another `queue`.')
        # A cluster with ACLs reports this only to its administrators.
        access = self.manager.request("GET", f"/ws/v1/cluster/queues/{name}/access", {"user": user})
        if access.ok and not access.json().get("allowed", True):
            hint = "Ask for its acl_submit_applications, or set another `queue`."
            raise SpecError(f'{user} may not submit to "{name}". {hint}')
        if not nodes:
            raise Unavailable("No NodeManager is running, so jobs would wait. Start one.")
        unknown = "" if access.ok else f" YARN does not tell whether {user} may submit to it."
        return f'"{name}" takes jobs, and {nodes} {"node runs" if nodes == 1 else "nodes run"}.{unknown}'
