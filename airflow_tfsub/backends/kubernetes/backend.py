"""The Kubernetes backend."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

from airflow_tfsub.backends.base import Backend
from airflow_tfsub.backends.interfaces import ChangeFeed, Timing
from airflow_tfsub.backends.kubernetes import agent_secret, endpoint, network_policy, pods, secret_store, submitting
from airflow_tfsub.backends.kubernetes.api import JOB, KINDS, POD, Api
from airflow_tfsub.backends.kubernetes.checks import KubernetesChecks
from airflow_tfsub.backends.kubernetes.informer import InformerFactory
from airflow_tfsub.backends.kubernetes.job_secrets import KubernetesSecrets
from airflow_tfsub.backends.kubernetes.launch_files import launch_files
from airflow_tfsub.backends.kubernetes.launch_index import LaunchEntry, LaunchIndex
from airflow_tfsub.backends.kubernetes.nodes import KubernetesEnvironment
from airflow_tfsub.backends.kubernetes.options import INDEXED_JOBS, TFJOB_CONTROLLER, KubernetesOptions
from airflow_tfsub.backends.kubernetes.pod_readers import PodReaders
from airflow_tfsub.backends.kubernetes.workloads import WorkloadBuilder
from airflow_tfsub.backends.launch import Launch, LaunchHandle
from airflow_tfsub.backends.status import LaunchStatus, State
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.fs.registry import HDFS, file_system_of, is_local
from airflow_tfsub.remote.fs.store import is_within
from airflow_tfsub.spec.environment import absolute
from airflow_tfsub.storage import hdfs
from airflow_tfsub.storage.stores import Stores
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# For `tfsub render`, which reads no connection.
OFFLINE = {"workspace": "s3://bucket/tfsub"}
RETRY_SECONDS = 30.0


def connect(given: Mapping[str, Any], default_workspace: str, stores: Stores) -> tuple[Backend, Workspace]:
    """Parse a connection's options, and return its backend and its workspace."""
    options = KubernetesOptions.among(given)
    # A default on this machine is for local jobs.
    uri = options.workspace or (default_workspace if not is_local(default_workspace) else None)
    api = Api(given.get("client", str), options.request_timeout)
    if options.webhdfs_connection:
        stores = dataclasses.replace(
            stores, hdfs=hdfs.AirflowHdfs(options.webhdfs_connection, RETRY_SECONDS, uri or "")
        )
    if uri is None:
        fallback_store = secret_store.SecretStore(api, options.namespace, RETRY_SECONDS)
        workspace = Workspace(f"{secret_store.SCHEME}://{options.namespace}", stores, fallback_store)
        return KubernetesBackend(api, workspace, options), workspace
    uri = absolute(uri, "/").rstrip("/")
    if file_system_of(uri) is HDFS and not stores.hdfs:
        raise SpecError(f"webhdfs_conn_id: {uri} needs it. Name an Airflow `webhdfs` connection there.")
    options = options.model_copy(update={"workspace": uri})
    if is_local(uri):
        _check_mounted("workspace", uri, options)
    for folder in options.shared_paths:
        _check_mounted("shared_paths", folder, options)
    workspace = Workspace(uri, stores.for_workspace(uri))
    return KubernetesBackend(api, workspace, options), workspace


def _check_mounted(field: str, folder: str, options: KubernetesOptions) -> None:
    """Raise unless both the pods and this machine mount a folder. A pod would otherwise write to its own disk."""
    volume = next((path for path in options.mount_paths if is_within(folder, path)), None)
    if not volume:
        raise SpecError(f'{field}: no pod mounts {folder}. Add its claim, as in "volumes": {{"{folder}": "my-claim"}}.')
    if not os.path.isdir(volume):
        raise SpecError(f"{field}: {volume} is not a folder here. Airflow's workers and triggerers must mount it too.")


class KubernetesBackend(Backend):
    """A backend that runs launches as TFJobs, Indexed Jobs or Deployments."""

    # Kubernetes keeps no history of a deleted job, so there is nothing to linger for.
    timing = Timing(linger=0, propagation=3, drain=7)
    pods: PodReaders

    def __init__(
        self, api: Api, workspace: Workspace, options: KubernetesOptions, shared: InformerFactory | None = None
    ) -> None:
        self._api, self._workspace, self._options, self._index = api, workspace, options, LaunchIndex(workspace)
        self.nodes, self.checks = (
            KubernetesEnvironment(api, workspace, options),
            KubernetesChecks(api, workspace, options),
        )
        self.network = endpoint.KubernetesNetwork(api, self._index, options)
        self.secrets = KubernetesSecrets(api, options.namespace)
        self.pods = PodReaders(api, self._index, options, shared)

    @property
    def changes(self) -> ChangeFeed:
        arguments = (self._api, self._workspace, self._options, self.pods.informers)
        return ChangeFeed(lambda: KubernetesBackend(*arguments), self.pods.change_token)

    def render(self, launch: Launch) -> dict[str, Any]:
        builder = WorkloadBuilder(launch, self._options)
        objects = network_policy.objects(launch, builder.namespace, self._options)
        objects += [*(launch.manifest.others if launch.manifest else []), *builder.objects()]
        objects += endpoint.objects(launch, builder.namespace)
        return objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects}

    def submit(self, launch: Launch) -> LaunchHandle:
        earlier = self._index.get(launch.name)
        builder = WorkloadBuilder(launch, self._with_controller(launch, earlier))
        kind, namespace = builder.kind, builder.namespace
        fields: dict[str, Any] = {"launch": launch.name, "namespace": namespace, "kind": kind.name, "names": []}
        fields |= {"labels": dict(launch.labels), "replicas": launch.replicas, "reporting": launch.uses_workspace}
        entry = earlier or LaunchEntry.model_validate(fields)
        if launch.manifest and launch.manifest.foreign:
            metadata = launch.manifest.job["metadata"]
            entry = entry.replace(names=[metadata["name"]], foreign_uid=metadata["uid"])
            self._index.put(entry)
        else:
            objects = [*builder.objects(), *launch_files(launch, builder, self._workspace, self._options)]
            workloads = [each for each in objects if each["kind"] == kind.name]
            entry = entry.replace(names=[each["metadata"]["name"] for each in workloads], keeps_pods=builder.keeps_pods)
            policies = network_policy.objects(launch, namespace, self._options)
            entry = entry.replace(network_policy=entry.network_policy or bool(policies))
            submitting.check_cluster(self._api, kind, builder.scheduling.scheduler)
            rights = [*submitting.rights_to_run(kind, objects), *([("patch", POD, "")] if builder.keeps_pods else [])]
            rights += [*endpoint.rights(launch), *(network_policy.RIGHTS if policies else [])]
            submitting.check_rights(self._api, namespace, rights)
            endpoint.check(self._api, launch, namespace)
            if launch.agent:
                agent_secret.ensure(self._api, namespace, launch.agent, self._workspace)
            self._index.put(entry)
            # A policy has no owner at first, since it has to be there before the workload.
            for policy in policies:
                submitting.create_object(self._api, policy)
            for other in launch.manifest.others if launch.manifest else ():
                submitting.apply(self._api, other, namespace)
            owner = submitting.create(self._api, workloads, [each for each in objects if each not in workloads])
            for policy in policies:
                network_policy.attach(self._api, policy, owner)
        return LaunchHandle(f"{namespace}/{entry.names[0]}", self._api.host + kind.path(namespace, entry.names[0]))

    def describe(self, name: str) -> LaunchStatus:
        entry = self._index.get(name)
        if entry is None or (entry.left and entry.foreign_uid):
            return LaunchStatus(State.MISSING)
        return self.pods.follow(entry)[0].describe(stopping=entry.left)

    def logs(self, name: str, replica: str) -> str:
        if not (entry := self._index.get(name)):
            return ""
        reader, logs = self.pods.follow(entry)
        replica_pods = [pod for pod in reader.pods() if pod.replica == replica]
        return logs.tail(max(replica_pods, key=lambda pod: pod.created)) if replica_pods else ""

    def cancel(self, name: str, failed: bool = False) -> None:
        if not (entry := self._index.get(name)):
            return
        if entry.foreign_uid or (failed and entry.keeps_pods and self._stop_in_place(entry)):
            if not entry.left:
                self._index.put(entry.replace(left=True))
        else:
            if entry.network_policy:
                network_policy.detach(self._api, entry.namespace, name)
            self._delete(entry)

    def delete(self, name: str) -> None:
        if not (entry := self._index.get(name, fresh=True)):
            return
        if not entry.left and not entry.foreign_uid:
            self._delete(entry)
        elif not entry.foreign_uid:
            log.info("Its pods are kept: kubectl get pods -n %s -l %s=%s", entry.namespace, pods.LAUNCH_LABEL, name)
        if entry.network_policy:
            network_policy.delete(self._api, entry.namespace, name)
        self._index.drop(name)
        self.pods.forget(name)

    def list(self) -> dict[str, Mapping[str, str]]:
        return {entry.launch: entry.labels for entry in self._index.all()}

    def _with_controller(self, launch: Launch, earlier: LaunchEntry | None) -> KubernetesOptions:
        """Return the options with this launch's controller. A repeated submit keeps to the first one's."""
        if launch.service or launch.manifest:
            return self._options
        if earlier:
            controller = INDEXED_JOBS if earlier.kind == JOB.name else TFJOB_CONTROLLER
            return self._options.model_copy(update={"controller": controller})
        options = submitting.choose_controller(self._api, self._options)
        if options.controller == INDEXED_JOBS and not self._options.controller:
            log.info("This cluster has no TFJob resource, so the job runs as Indexed Jobs.")
            already_logged = WorkloadBuilder(launch, self._options).warnings()
            for warning in WorkloadBuilder(launch, options).warnings():
                if warning not in already_logged:
                    log.warning("%s", warning)
        return options

    def _delete(self, entry: LaunchEntry) -> None:
        for name in entry.names:
            self._api.delete(KINDS[entry.kind].path(entry.namespace, name))

    def _stop_in_place(self, entry: LaunchEntry) -> bool:
        """Stop the pods through their deadline, which keeps them. Returns False if a controller might start others."""
        reader = self.pods.follow(entry)[0]
        workloads, present = reader.workloads(), reader.pods()
        placed = {pod.replica for pod in present if pod.node and not pod.is_deleted}
        active = [each for each in workloads if not each.is_over]
        final = not any(w.is_suspended or w.restarts(r) or w.is_dynamic(r) for w in active for r in entry.replicas)
        if len(workloads) < len(entry.names) or not final or placed != set(entry.replicas):
            return entry.left
        for pod in present:
            if not pod.is_over:
                self._api.patch(POD.path(entry.namespace, pod.name), {"spec": {"activeDeadlineSeconds": 1}})
        return True
