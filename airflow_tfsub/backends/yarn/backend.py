"""The YARN backend."""

import contextlib
import copy
import dataclasses
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_tfsub.backends.base import Backend, as_unavailable
from airflow_tfsub.backends.interfaces import ChangeFeed, Timing
from airflow_tfsub.backends.launch import Launch, LaunchHandle
from airflow_tfsub.backends.status import LaunchStatus, State
from airflow_tfsub.backends.yarn import buckets, capacity, node_access, placement, service_spec
from airflow_tfsub.backends.yarn.app_poller import ApplicationPoller
from airflow_tfsub.backends.yarn.checks import YarnChecks
from airflow_tfsub.backends.yarn.ending import await_final_status, will_end_by_itself
from airflow_tfsub.backends.yarn.hdfs_clock import HdfsClock
from airflow_tfsub.backends.yarn.manager import RECOVERY_SECONDS, Application, ResourceManager
from airflow_tfsub.backends.yarn.markers import Markers, YarnLaunchDir
from airflow_tfsub.backends.yarn.master_log import MasterLog
from airflow_tfsub.backends.yarn.nodes import YarnEnvironment, YarnNetwork
from airflow_tfsub.backends.yarn.options import YarnOptions
from airflow_tfsub.backends.yarn.services import ServicesClient
from airflow_tfsub.backends.yarn.status import OUR_KILL, YarnStatusReader
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.remote.fs.registry import GCS, HDFS, S3, file_system_of
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.records import FORMAT_VERSION
from airflow_tfsub.storage import hdfs
from airflow_tfsub.storage.records import refuse_newer
from airflow_tfsub.storage.stores import Stores
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# For `tfsub render`, which reads no connection.
OFFLINE = {"host": "resourcemanager", "webhdfs": "namenode", "login": "airflow"}
_OLD_TOKEN = (
    "HDFS has no nameservice here, so YARN's application master keeps using its first delegation token. After that has "
    "died, rollouts and restarts in place go on, but a lost container is replaced only by the next ModelServeOperator."
)


def connect(given: Mapping[str, Any], default_workspace: str, stores: Stores) -> tuple[Backend, Workspace]:
    """Parse a connection's options, and return its backend and its workspace."""
    fields = dict(given)
    uri = fields.pop("workspace", default_workspace if file_system_of(default_workspace) is HDFS else None)
    options = YarnOptions.parse(fields)
    uri = str(uri or f"hdfs:///user/{options.user}/tfsub").rstrip("/")
    if file_system_of(uri) not in (HDFS, S3, GCS):
        raise SpecError(f"workspace: YARN's containers cannot use {uri}. Write hdfs:///path, or a path in a bucket.")
    root = buckets.hdfs_root(uri, options.user)
    store = hdfs.AirflowHdfs(options.hdfs(), options.retry_seconds, root, lambda: ResourceManager(options).default_fs())
    stores = dataclasses.replace(stores.for_workspace(uri), hdfs=store)
    workspace = Workspace(uri, stores, private_root=None if root == uri else root)
    return YarnBackend(workspace, options), workspace


class YarnBackend(Backend):
    """A backend that runs each launch as a YARN service."""

    link_title = "YARN application"
    # Destroying a service before its application master has recorded the verdict would replace that.
    timing = Timing(deletion=6)

    def __init__(self, workspace: Workspace, options: YarnOptions) -> None:
        self._workspace, self._options = workspace, options
        self._root = join(workspace.private_root, "yarn")
        self._manager = ResourceManager(options)
        self._services = ServicesClient(self._manager)
        self._master_log = MasterLog(self._manager, options.history)
        self._hdfs_clock = HdfsClock(workspace.private_store, self._root)
        self._readers: dict[str, YarnStatusReader] = {}
        self._poller, self._shared_clients = ApplicationPoller(self._manager), False
        self.nodes, self.network = YarnEnvironment(options, workspace, self._manager.urls), YarnNetwork()
        self.checks = YarnChecks(self._manager, workspace, options)

    @property
    def changes(self) -> ChangeFeed:
        return ChangeFeed(self._with_shared_clients, self._change_token)

    def render(self, launch: Launch) -> dict[str, Any]:
        folder = self._folder(launch.name).uri
        return service_spec.render(buckets.localizable(launch, folder), self._options, folder)

    def submit(self, launch: Launch) -> LaunchHandle:
        folder, request = self._folder(launch.name), self.render(launch)
        with as_unavailable():
            repeated = folder.store.stat(folder.file)
            if repeated and (existing := self._application(launch.name, folder.markers())):
                return self._handle(existing.id)
            version, sizes = self._services.version(), self._options.check_capacity and not launch.is_restart
            if not launch.is_restart:
                # A fault in this check may be transient, and must not end a job that has run.
                node_access.check(self._options, self._workspace)
            placement.check(launch, self._manager, version)
            units = capacity.check(launch, self._manager, request.get("queue"), sizes)
            default_fs = self._manager.default_fs() if "kerberos_principal" in request else ""
            # A nameservice has no port.
            if launch.service and re.search(r":\d+/?$", default_fs):
                log.warning("%s", _OLD_TOKEN)
            service_spec.for_cluster(request, version, units, default_fs)
            self._write_files(launch, folder, None if repeated else self._last_holder(launch, folder))
            try:
                application_id = self._services.create(request, lambda: self._application(launch.name, Markers()))
            except SpecError:
                folder.store.delete(folder.uri)
                raise
            folder.write_marker(application_id)
        # The cluster's own rules choose the queue for a job that names none.
        unnamed = sizes and "queue" not in request
        if (unnamed or self._options.proxy_user) and (application := self._manager.application(application_id)):
            self._check_owner(application)
            if unnamed:
                capacity.check_queue(launch, self._manager, application.fields["queue"])
        return self._handle(application_id)

    def describe(self, name: str) -> LaunchStatus:
        with as_unavailable():
            reader, markers = self._reader(name), self._folder(name).markers()
            if reader and not markers.application_id and not reader.folder.store.stat(reader.folder.file):
                self._readers.pop(name, None)
                reader = None
            application = reader and self._application(name, markers)
            if reader and application:
                return reader.describe(application, markers)
            if reader and self._manager.uptime() < RECOVERY_SECONDS:
                raise Unavailable(f"The ResourceManager has just started, and may not know {name} yet.")
            reason = markers.application_id and f"YARN has forgotten {markers.application_id}"
            return LaunchStatus(State.MISSING, reason=reason)

    def logs(self, name: str, replica: str) -> str:
        with as_unavailable():
            folder = self._folder(name)
            if error := folder.agent_error(replica):
                return error
            application = self._application(name, folder.markers())
        container_exit = application and self._master_log.exits(application).get(replica)
        return "\n".join(container_exit.lines) if container_exit else ""

    def cancel(self, name: str, failed: bool = False) -> None:
        markers, reader = Markers(), None
        # The application can be found by its name, so it is cancelled even while HDFS is down.
        with contextlib.suppress(OSError):
            markers, reader = self._folder(name).markers(), self._reader(name)
        try:
            application = self._application(name, markers)
        except SpecError:
            # The connection was refused at the submit too, so nothing has started.
            if reader or markers.application_id:
                raise
            return
        if not application or application.final_status:
            return
        if not (reader and not reader.service and will_end_by_itself(application, reader, markers, failed)):
            self._manager.kill(application, "A replica failed." if failed else OUR_KILL)

    def delete(self, name: str) -> None:
        folder = self._folder(name)
        with as_unavailable():
            if not folder.store.stat(folder.uri):
                return
            markers, reader = folder.markers(), self._reader(name)
            application = self._application(name, markers)
            if application and not application.final_status:
                application = await_final_status(self._manager, application, reader, markers)
            if application and not application.final_status:
                return
            try:
                if application and application.master and application.fields["state"] == "FINISHED":
                    # After its verdict an application master holds its memory for half a minute more.
                    self._manager.signal(application.master[0], "FORCEFUL_SHUTDOWN")
                yarn_name = (folder.launch() or {}).get("yarn_name", name)
                # A chosen name may have gone to another launch since.
                holder = self._manager.find(yarn_name) if yarn_name != name else None
                if not holder or holder.final_status or (application and holder.id == application.id):
                    self._services.destroy(yarn_name)
            except Unavailable:
                # The rest stays, so that the launch is still listed.
                folder.store.delete(join(folder.uri, service_spec.KEYTAB_FILE))
                raise
            folder.store.delete(folder.uri)
        self._readers.pop(name, None)

    def list(self) -> dict[str, Mapping[str, str]]:
        with as_unavailable():
            entries = self._workspace.private_store.entries(self._root)
            names = [entry.name for entry in entries if entry.is_folder and not entry.name.startswith(".")]
            launches = {name: self._folder(name).launch() for name in names}
        return {name: launch["labels"] for name, launch in launches.items() if launch}

    def _with_shared_clients(self) -> Backend:
        clone = copy.copy(self)
        clone._readers, clone._shared_clients = {}, True
        return clone

    def _change_token(self, name: str) -> object:
        reader = self._readers.get(name) if self._shared_clients else None
        return self._poller.change_token(reader.application_id) if reader and reader.application_id else None

    def _folder(self, name: str) -> YarnLaunchDir:
        return YarnLaunchDir(self._workspace.private_store, join(self._root, name))

    def _reader(self, name: str) -> YarnStatusReader | None:
        folder = self._folder(name)
        if name not in self._readers and (launch := folder.launch()):
            refuse_newer(launch["format_version"], FORMAT_VERSION, folder.file)
            parts = (self._manager, self._services, self._master_log, self._hdfs_clock, folder)
            self._readers[name] = YarnStatusReader(*parts, launch["yarn_name"], launch["replicas"], launch["service"])
        return self._readers.get(name)

    def _application(self, name: str, markers: Markers) -> Application | None:
        if markers.application_id:
            return self._manager.application(markers.application_id)
        launch: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            launch = self._folder(name).launch() or {}
        application = self._manager.find(launch.get("yarn_name", name))
        return None if application and application.id == launch.get("last_holder") else application

    def _last_holder(self, launch: Launch, folder: YarnLaunchDir) -> str | None:
        """Return the application that had a chosen name before, which must not be mistaken for this launch's."""
        name = service_spec.service_name(launch)
        if name == launch.name:
            return None
        holder = self._manager.find(name)
        taken = (holder and not holder.final_status) or self._services.exists(name)
        # Another controller of this launch may have been quicker.
        if taken and not folder.store.stat(folder.file):
            raise SpecError(f'dns_name: YARN has a service "{name}" already. Choose another name, or destroy that one.')
        return holder.id if holder else None

    def _keeps_logs_private(self) -> bool:
        """Tell whether only a container's owner and administrators can see its logs. By default anyone can."""
        admins = self._manager.setting("yarn.admin.acl") or "*"
        return admins.strip() != "*" and self._manager.setting("yarn.acl.enable") == "true"

    def _handle(self, application_id: str) -> LaunchHandle:
        return LaunchHandle(application_id, f"{self._manager.active}/cluster/app/{application_id}")

    def _check_owner(self, application: Application) -> None:
        if self._options.proxy_user and application.fields["user"] != self._manager.user:
            self._manager.kill(application, "It was to run as another user.")
            raise SpecError(
                f"proxy_user: the ResourceManager passed over it, and ran the job as {application.fields['user']}. "
                "Its web filter must support doAs."
            )

    def _write_files(self, launch: Launch, folder: YarnLaunchDir, last_holder: str | None) -> None:
        """Write the launch's files, each only once, because YARN refuses a file that has changed since the submit."""
        folder.store.make_private(folder.uri)
        keytab = service_spec.service_keytab(launch, self._options)
        if keytab and service_spec.is_on_this_machine(keytab):
            if not os.path.isfile(keytab):
                raise SpecError(f"keytab: {keytab} is not a file here. For one on the nodes, write file://{keytab}.")
            folder.store.create(join(folder.uri, service_spec.KEYTAB_FILE), Path(keytab).read_bytes(), private=True)
        buckets.copy_to_hdfs(launch, self._workspace, folder.uri)
        login = service_spec.login(launch, self._options, folder.uri)
        content = {
            "format_version": FORMAT_VERSION,
            "folder": folder.uri,
            "plan": launch.plan,
            "yarn_name": service_spec.service_name(launch),
            "last_holder": last_holder,
            "labels": dict(launch.labels),
            "service": launch.service,
            "replicas": launch.replicas,
            "images": {name: role.image for name, role in launch.roles.items()},
            "network": launch.yarn.network,
            "yarn_logs": self._keeps_logs_private(),
            "localized": service_spec.localized(buckets.localizable(launch, folder.uri)),
            "hdfs": self._agents_access() | ({"login": login} if login else {}),
            **buckets.agents_access(launch, self._workspace),
        }
        folder.store.create(folder.file, json.dumps(content).encode(), private=True)

    def _agents_access(self) -> dict[str, Any]:
        """Return the agents' settings for WebHDFS. Under Kerberos an agent adds its container's token."""
        return hdfs.agents_access(self._options.hdfs(), self._options.node_webhdfs, "node_webhdfs")
