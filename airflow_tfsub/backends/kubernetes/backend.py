"""The backend contract, met with Kubernetes."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from airflow_tfsub.agent import kubernetes as agent
from airflow_tfsub.agent import s3, webhdfs
from airflow_tfsub.agent.store import join, lies_in, scheme_of
from airflow_tfsub.backends import probe
from airflow_tfsub.backends.contract import (
    Backend,
    BaseEnvironment,
    Launch,
    Observation,
    Receipt,
    State,
)
from airflow_tfsub.backends.kubernetes import front, object_store, pods, submitting
from airflow_tfsub.backends.kubernetes.api import KINDS, POD, TFJOB, Api
from airflow_tfsub.backends.kubernetes.checks import Checks
from airflow_tfsub.backends.kubernetes.feeds import Feeds
from airflow_tfsub.backends.kubernetes.launch_files import launch_files
from airflow_tfsub.backends.kubernetes.notes import Note, Notes
from airflow_tfsub.backends.kubernetes.observing import Observer
from airflow_tfsub.backends.kubernetes.options import STOCK_IMAGE, Options
from airflow_tfsub.backends.kubernetes.pod_logs import PodLogs
from airflow_tfsub.backends.kubernetes.workloads import Workloads
from airflow_tfsub.errors import JobFailed, SpecError
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.spec.tfjob import Manifest, read_foreign
from airflow_tfsub.storage import hdfs
from airflow_tfsub.storage.stores import Stores, is_shared
from airflow_tfsub.storage.workspace import Workspace

log = logging.getLogger(__name__)

# For `tfsub render`, which reads no connection.
OFFLINE = {"workspace": "s3://bucket/tfsub"}
PATIENCE_SECONDS = 30.0


def connect(given: Mapping[str, Any], default_workspace: str, stores: Stores) -> tuple[Backend, Workspace]:
    options = Options.among(given)
    # A default on this machine is for local jobs.
    uri = options.workspace or (default_workspace if scheme_of(default_workspace) != "file" else None)
    api = Api(given.get("client", str), options.request_timeout)
    if options.webhdfs_connection:
        stores = dataclasses.replace(stores, hdfs=hdfs.Hdfs(options.webhdfs_connection, PATIENCE_SECONDS, uri or ""))
    if uri is None:
        stand_in = object_store.ObjectStore(api, options.namespace, PATIENCE_SECONDS)
        workspace = Workspace(f"{object_store.SCHEME}://{options.namespace}", stores, stand_in)
        return KubernetesBackend(api, workspace, options), workspace
    uri = absolute(uri, "/").rstrip("/")
    if scheme_of(uri) in webhdfs.SCHEMES and not stores.hdfs:
        raise SpecError(f"webhdfs_conn_id: {uri} needs it. Name an Airflow `webhdfs` connection there.")
    options = options.model_copy(update={"workspace": uri})
    if scheme_of(uri) == "file":
        _check_mounted("workspace", uri, options)
    for folder in options.shared_paths:
        _check_mounted("shared_paths", folder, options)
    workspace = Workspace(uri, stores)
    return KubernetesBackend(api, workspace, options), workspace


def _check_mounted(field: str, folder: str, options: Options) -> None:
    """A pod that lacks it would write to its own disk instead."""
    volume = next((path for path in options.mount_paths if lies_in(folder, path)), None)
    if not volume:
        raise SpecError(f'{field}: no pod mounts {folder}. Add its claim, as in "volumes": {{"{folder}": "my-claim"}}.')
    if not os.path.isdir(volume):
        raise SpecError(f"{field}: {volume} is not a folder here. Airflow's workers and triggerers must mount it too.")


class KubernetesBackend(Backend):
    poll_interval = 1.0
    keeps_history = False
    runs_manifests = True
    runs_pods = True
    front_seconds, drain_seconds = 3.0, 7.0
    scratch = f"{agent.WORK_FOLDER}/attempt"

    def __init__(self, api: Api, workspace: Workspace, options: Options, shared: Feeds | None = None) -> None:
        self._api, self._workspace, self._options = api, workspace, options
        self._feeds, self._one_of_many = shared or Feeds(api), shared is not None
        self._notes = Notes(workspace)
        self._followed: dict[str, tuple[Observer, PodLogs]] = {}
        self.python, self.image = options.python, options.image or STOCK_IMAGE
        self.shared_folder = (
            join(options.shared_paths[0], "tfsub") if options.shared_paths and workspace.is_real else None
        )

    def render(self, launch: Launch) -> dict[str, Any]:
        wanted = Workloads(launch, self._options)
        objects = [*(launch.manifest.others if launch.manifest else []), *wanted.objects()]
        objects += front.objects(launch, wanted.namespace)
        return objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects}

    def submit(self, launch: Launch) -> Receipt:
        wanted = Workloads(launch, self._options)
        kind, namespace = wanted.kind, wanted.namespace
        facts = {"launch": launch.name, "namespace": namespace, "kind": kind.name, "labels": dict(launch.labels)}
        note = Note.model_validate({**facts, "names": [], "replicas": launch.replicas, "reporting": launch.reporting})
        if launch.manifest and launch.manifest.foreign:
            metadata = launch.manifest.job["metadata"]
            note = note.but(names=[metadata["name"]], foreign_uid=metadata["uid"])
            self._notes.put(note)
        else:
            objects = [*wanted.objects(), *launch_files(launch, wanted, self._workspace, self._options)]
            workloads = [each for each in objects if each["kind"] == kind.name]
            note = note.but(names=[each["metadata"]["name"] for each in workloads], keeps_pods=wanted.keeps_pods)
            creating = [("create", KINDS[each["kind"]], "") for each in objects]
            keeping = [("patch", POD, "")] if wanted.keeps_pods else []
            submitting.check_cluster(self._api, kind, wanted.scheduling.scheduler)
            rights = [*creating, *submitting.rights_to_follow(kind), ("delete", kind, ""), *keeping]
            submitting.check_rights(self._api, namespace, [*rights, *front.rights(launch)])
            front.check(self._api, launch, namespace)
            self._notes.put(note)
            for other in launch.manifest.others if launch.manifest else ():
                submitting.apply(self._api, other, namespace)
            submitting.create(self._api, workloads, [each for each in objects if each not in workloads])
        return Receipt(f"{namespace}/{note.names[0]}", self._api.host + kind.path(namespace, note.names[0]))

    def observe(self, name: str) -> Observation:
        note = self._notes.get(name)
        if note is None or (note.left and note.foreign_uid):
            return Observation(State.MISSING)
        return self._follow(note)[0].observe(stopping=note.left)

    def one_of_many(self) -> Backend:
        return KubernetesBackend(self._api, self._workspace, self._options, self._feeds)

    def pulse(self, name: str) -> object:
        followed = self._followed.get(name)
        return followed[0].pulse() if followed and self._one_of_many else None

    def logs(self, name: str, replica: str) -> str:
        if not (note := self._notes.get(name)):
            return ""
        observer, logs = self._follow(note)
        own = [pod for pod in observer.pods() if pod.replica == replica]
        return logs.tail(max(own, key=lambda pod: pod.created)) if own else ""

    def expose(self, launch: Launch) -> None:
        note = self._notes.get(launch.name)
        if note and (owner := self._api.find(KINDS[note.kind].path(note.namespace, note.names[0]))):
            front.put(self._api, launch, owner)

    def addresses(self, launch: Launch) -> tuple[list[str], list[str]]:
        return front.addresses(launch, Workloads(launch, self._options).namespace)

    def relay(self, name: str, places: dict[str, Any], emit: Callable[[str, bytes], None], to_the_end: bool) -> None:
        if note := self._notes.get(name):
            observer, logs = self._follow(note)
            logs.relay(observer.pods() if to_the_end else observer.observed_pods(), places, emit, to_the_end)

    def cancel(self, name: str, failed: bool = False) -> None:
        if not (note := self._notes.get(name)):
            return
        if note.foreign_uid or (failed and note.keeps_pods and self._stop_in_place(note)):
            if not note.left:
                self._notes.put(note.but(left=True))
        else:
            self._delete(note)

    def remove(self, name: str) -> None:
        if not (note := self._notes.get(name, fresh=True)):
            return
        if not note.left and not note.foreign_uid:
            self._delete(note)
        elif not note.foreign_uid:
            log.info("Its pods are kept: kubectl get pods -n %s -l %s=%s", note.namespace, pods.LAUNCH_LABEL, name)
        self._notes.drop(name)
        self._followed.pop(name, None)

    def launches(self) -> dict[str, Mapping[str, str]]:
        return {note.launch: note.labels for note in self._notes.all()}

    def probe(self, python: str | None, image: str | None) -> BaseEnvironment | None:
        declared = self._options.base_environment
        return (
            probe.declared(declared)
            if declared and image in (None, self.image) and python in (None, self.python)
            else None
        )

    def sees(self, uri: str) -> bool:
        in_workspace = scheme_of(uri) == "file" and lies_in(uri, self._workspace.uri)
        return in_workspace or is_shared(uri, self._options.shared_paths)

    def stages(self, uri: str) -> bool:
        remote = (*s3.SCHEMES, *(webhdfs.SCHEMES if self._workspace.stores.hdfs else ()))
        return self._workspace.is_real and (scheme_of(uri) in remote or self.sees(uri))

    def checks(self) -> dict[str, Callable[[], str]]:
        return Checks(self._api, self._options).all()

    def unhonoured(self, launch: Launch) -> list[str]:
        if launch.manifest and launch.manifest.foreign:
            return []
        return Workloads(launch, self._options).notes()

    def find_manifest(self, reference: str) -> Manifest:
        namespace, _, name = reference.rpartition("/")
        namespace = namespace or self._options.namespace
        submitting.check_cluster(self._api, TFJOB)
        submitting.check_rights(self._api, namespace, submitting.rights_to_follow(TFJOB))
        found = self._api.find(TFJOB.path(namespace, name))
        if not found:
            raise JobFailed(
                f'tfjob: there is no "{name}" in namespace "{namespace}". Check both, or give the sensor retries.'
            )
        return read_foreign(found)

    def _follow(self, note: Note) -> tuple[Observer, PodLogs]:
        if note.launch not in self._followed:
            observer = Observer(self._api, note, self._options.stuck_timeout, self._feeds, self._one_of_many)
            self._followed[note.launch] = (observer, PodLogs(self._api, note.namespace))
        return self._followed[note.launch]

    def _delete(self, note: Note) -> None:
        for name in note.names:
            self._api.delete(KINDS[note.kind].path(note.namespace, name))

    def _stop_in_place(self, note: Note) -> bool:
        """A pod whose deadline has passed is stopped and stays. That will do only if no controller starts another."""
        observer = self._follow(note)[0]
        workloads, found = observer.workloads(), observer.pods()
        placed = {pod.replica for pod in found if pod.node and not pod.is_deleted}
        goes_on = [each for each in workloads if not each.is_over]
        final = not any(w.is_suspended or w.restarts(r) or w.is_dynamic(r) for w in goes_on for r in note.replicas)
        if len(workloads) < len(note.names) or not final or placed != set(note.replicas):
            return note.left
        for pod in found:
            if not pod.is_over:
                self._api.patch(POD.path(note.namespace, pod.name), {"spec": {"activeDeadlineSeconds": 1}})
        return True
