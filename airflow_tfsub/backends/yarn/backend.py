"""The backend contract, met with YARN services."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from airflow_tfsub.agent import webhdfs
from airflow_tfsub.agent.plan import FORMAT_VERSION
from airflow_tfsub.agent.store import join, scheme_of
from airflow_tfsub.backends import probe
from airflow_tfsub.backends.contract import (
    Backend,
    BaseEnvironment,
    Launch,
    Observation,
    Receipt,
    State,
    as_unavailable,
)
from airflow_tfsub.backends.yarn import capacity, service_spec
from airflow_tfsub.backends.yarn.checks import Checks
from airflow_tfsub.backends.yarn.ending import let_end
from airflow_tfsub.backends.yarn.manager import YOUNG_SECONDS, Application, ResourceManager
from airflow_tfsub.backends.yarn.master_log import MasterLog
from airflow_tfsub.backends.yarn.observing import OUR_KILL, Observer
from airflow_tfsub.backends.yarn.options import Options
from airflow_tfsub.backends.yarn.roll_call import RollCall
from airflow_tfsub.backends.yarn.services import Services
from airflow_tfsub.backends.yarn.signs import LaunchFolder, Signs
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.storage import hdfs
from airflow_tfsub.storage.records import refuse_newer
from airflow_tfsub.storage.stores import Stores, is_shared
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# For `tfsub render`, which reads no connection.
OFFLINE = {"host": "resourcemanager", "webhdfs": "namenode", "login": "airflow"}
_OLD_TOKEN = (
    "HDFS has no nameservice here, so YARN's application master keeps using its first delegation token. After that has "
    "died, rollouts and restarts in place go on, but a lost container is replaced only by the next ModelServeOperator."
)
_DIRECT_IN_IMAGE = (
    "An image's script opens HDFS itself only with Hadoop's configuration, and a name for its user. If the image lacks "
    'them, add yarn={"mounts": ["/etc/hadoop/conf:/etc/hadoop/conf:ro", "/etc/passwd:/etc/passwd:ro"]}.'
)


def connect(given: Mapping[str, Any], default_workspace: str, stores: Stores) -> tuple[Backend, Workspace]:
    fields = dict(given)
    uri = fields.pop("workspace", default_workspace if scheme_of(default_workspace) in webhdfs.SCHEMES else None)
    options = Options.parse(fields)
    uri = str(uri or f"hdfs:///user/{options.user}/tfsub").rstrip("/")
    if scheme_of(uri) not in webhdfs.SCHEMES:
        raise SpecError(f"workspace: YARN localizes files only from HDFS, and {uri} is not there. Write hdfs:///path.")
    store = hdfs.Hdfs(options.hdfs(), options.retry_seconds, uri)
    workspace = Workspace(uri, dataclasses.replace(stores, hdfs=store))
    return YarnBackend(workspace, options), workspace


class YarnBackend(Backend):
    poll_interval = 1.0
    has_pages = True

    def __init__(self, workspace: Workspace, options: Options) -> None:
        self._workspace, self._options = workspace, options
        self._root = join(workspace.uri, "yarn")
        self._manager = ResourceManager(options)
        self._services = Services(self._manager)
        self._master_log = MasterLog(self._manager, options.history)
        self._observers: dict[str, Observer] = {}
        self._roll_call, self._one_of_many = RollCall(self._manager), False
        self.python = options.python
        self.shared_folder = join(options.shared_paths[0], "tfsub") if options.shared_paths else None

    def render(self, launch: Launch) -> dict[str, Any]:
        return service_spec.render(launch, self._options, self._folder(launch.name).uri)

    def submit(self, launch: Launch) -> Receipt:
        folder, request = self._folder(launch.name), self.render(launch)
        with as_unavailable():
            repeated = folder.store.stat(folder.file)
            if repeated and (found := self._application(launch.name, folder.signs())):
                return self._receipt(found.id)
            version, sizes = self._services.version(), self._options.check_capacity and not launch.again
            units = capacity.check(launch, self._manager, request.get("queue"), sizes)
            if launch.service and self._options.uses_kerberos and self._has_one_namenode():
                log.warning("%s", _OLD_TOKEN)
            service_spec.for_cluster(request, version, units)
            self._write_files(launch, folder, None if repeated else self._last_holder(launch, folder))
            try:
                application_id = self._services.create(request, lambda: self._application(launch.name, Signs()))
            except SpecError:
                folder.store.delete(folder.uri)
                raise
            folder.leave(application_id)
        # The cluster's own rules choose the queue for a job that names none.
        unnamed = sizes and "queue" not in request
        if (unnamed or self._options.proxy_user) and (application := self._manager.application(application_id)):
            self._check_owner(application)
            if unnamed:
                capacity.check_queue(launch, self._manager, application.fields["queue"])
        return self._receipt(application_id)

    def observe(self, name: str) -> Observation:
        with as_unavailable():
            observer, signs = self._observer(name), self._folder(name).signs()
            if observer and not signs.application_id and not observer.folder.store.stat(observer.folder.file):
                self._observers.pop(name, None)
                observer = None
            application = observer and self._application(name, signs)
            if observer and application:
                return observer.observe(application, signs)
            if observer and self._manager.uptime() < YOUNG_SECONDS:
                raise Unavailable(f"The ResourceManager has just started, and may not know {name} yet.")
            return Observation(
                State.MISSING, reason=signs.application_id and f"YARN has forgotten {signs.application_id}"
            )

    def one_of_many(self) -> Backend:
        own = copy.copy(self)
        own._observers, own._one_of_many = {}, True
        return own

    def pulse(self, name: str) -> object:
        observer = self._observers.get(name) if self._one_of_many else None
        return self._roll_call.pulse(observer.application_id) if observer and observer.application_id else None

    def logs(self, name: str, replica: str) -> str:
        with as_unavailable():
            folder = self._folder(name)
            if error := folder.agent_error(replica):
                return error
            application = self._application(name, folder.signs())
        ending = application and self._master_log.endings(application).get(replica)
        return "\n".join(ending.lines) if ending else ""

    def cancel(self, name: str, failed: bool = False) -> None:
        signs, observer = Signs(), None
        # The application can be found by its name, so a fault of HDFS does not spare it.
        with contextlib.suppress(OSError):
            signs, observer = self._folder(name).signs(), self._observer(name)
        application = self._application(name, signs)
        if not application or application.final_status:
            return
        if not (observer and not observer.service and let_end(application, observer, signs, failed)):
            self._manager.kill(application, "A replica failed." if failed else OUR_KILL)

    def remove(self, name: str) -> None:
        folder = self._folder(name)
        with as_unavailable():
            if not folder.store.stat(folder.uri):
                return
            application = self._application(name, folder.signs())
            for _ in range(10):
                if not application or application.final_status:
                    break
                # A kill takes a moment to show.
                time.sleep(0.5)
                application = self._manager.application(application.id)
            else:
                return
            try:
                if application and application.master and application.fields["state"] == "FINISHED":
                    # After its verdict an application master holds its memory for half a minute more.
                    self._manager.signal(application.master[0], "FORCEFUL_SHUTDOWN")
                own = (folder.launch() or {}).get("yarn_name", name)
                # A chosen name may have gone to another launch since.
                holder = self._manager.find(own) if own != name else None
                if not holder or holder.final_status or (application and holder.id == application.id):
                    self._services.destroy(own)
            except Unavailable:
                # The rest stays, so that the launch is still listed.
                folder.store.delete(join(folder.uri, service_spec.KEYTAB_FILE))
                raise
            folder.store.delete(folder.uri)
        self._observers.pop(name, None)

    def launches(self) -> dict[str, Mapping[str, str]]:
        with as_unavailable():
            found = {name: self._folder(name).launch() for name in self._workspace.folders(self._root)}
        return {name: launch["labels"] for name, launch in found.items() if launch}

    def probe(self, python: str | None, image: str | None) -> BaseEnvironment | None:
        declared = self._options.base_environment
        return probe.declared(declared) if declared and not image and python in (None, self.python) else None

    def sees(self, uri: str) -> bool:
        return is_shared(uri, self._options.shared_paths)

    def stages(self, uri: str) -> bool:
        return scheme_of(uri) in webhdfs.SCHEMES or self.sees(uri)

    def checks(self) -> dict[str, Callable[[], str]]:
        return Checks(self._manager, self._workspace.store, self._options.queue).all()

    def unhonoured(self, launch: Launch) -> list[str]:
        images = any(role.image for role in launch.roles.values())
        yarn, secured = launch.yarn, self._options.uses_kerberos
        reasons = {
            "scheduler has no effect on YARN.": launch.scheduler,
            "gang has no effect on YARN. A job that only half fits is freed at startup_timeout.": launch.gang,
            "yarn: mounts and network have no effect without an image.": not images
            and (yarn.mounts or yarn.network != "host"),
            "ingress has no effect on YARN.": launch.front and launch.front.ingress,
            "kubernetes has no effect on YARN.": launch.has_pod_settings,
            _DIRECT_IN_IMAGE: images and launch.direct and not yarn.mounts,
            "yarn: keytab and principal have no effect on a connection without Kerberos.": not secured
            and (yarn.keytab or yarn.principal),
        }
        return [sentence for sentence, applies in reasons.items() if applies]

    def _folder(self, name: str) -> LaunchFolder:
        return LaunchFolder(self._workspace.store, join(self._root, name))

    def _observer(self, name: str) -> Observer | None:
        folder = self._folder(name)
        if name not in self._observers and (launch := folder.launch()):
            refuse_newer(launch["format_version"], FORMAT_VERSION, folder.file)
            parts = (self._manager, self._services, self._master_log, folder)
            self._observers[name] = Observer(*parts, launch["yarn_name"], launch["replicas"], launch["service"])
        return self._observers.get(name)

    def _application(self, name: str, signs: Signs) -> Application | None:
        if signs.application_id:
            return self._manager.application(signs.application_id)
        launch: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            launch = self._folder(name).launch() or {}
        found = self._manager.find(launch.get("yarn_name", name))
        return None if found and found.id == launch.get("last_holder") else found

    def _last_holder(self, launch: Launch, folder: LaunchFolder) -> str | None:
        """The application that had a chosen name before, and must not pass for this launch's."""
        name = service_spec.service_name(launch)
        if name == launch.name:
            return None
        holder = self._manager.find(name)
        taken = (holder and not holder.final_status) or self._services.exists(name)
        # Another supervisor of this launch may have been quicker.
        if taken and not folder.store.stat(folder.file):
            raise SpecError(f'dns_name: YARN has a service "{name}" already. Choose another name, or destroy that one.')
        return holder.id if holder else None

    def _has_one_namenode(self) -> bool:
        """A nameservice has no port."""
        return bool(re.search(r":\d+/?$", self._manager.setting("fs.defaultFS") or ""))

    def _receipt(self, application_id: str) -> Receipt:
        return Receipt(application_id, f"{self._manager.active}/cluster/app/{application_id}")

    def _check_owner(self, application: Application) -> None:
        if self._options.proxy_user and application.fields["user"] != self._manager.user:
            self._manager.kill(application, "It was to run as another user.")
            raise SpecError(
                f"proxy_user: the ResourceManager passed over it, and ran the job as {application.fields['user']}. "
                "Its web filter must support doAs."
            )

    def _write_files(self, launch: Launch, folder: LaunchFolder, last_holder: str | None) -> None:
        """Each only once, because YARN refuses a file that has changed since the submit."""
        keytab = service_spec.service_keytab(launch, self._options)
        if keytab and service_spec.is_local(keytab):
            if not os.path.isfile(keytab):
                raise SpecError(f"keytab: {keytab} is not a file here. For one on the nodes, write file://{keytab}.")
            folder.store.create(join(folder.uri, service_spec.KEYTAB_FILE), Path(keytab).read_bytes(), private=True)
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
            "localized": service_spec.localized(launch),
            "hdfs": self._agents_access() | ({"login": login} if login else {}),
        }
        folder.store.create(folder.file, json.dumps(content).encode(), private=True)

    def _agents_access(self) -> dict[str, Any]:
        """Under Kerberos the agent adds its container's token."""
        return hdfs.agents_access(self._options.hdfs(), self._options.node_webhdfs, "node_webhdfs")
