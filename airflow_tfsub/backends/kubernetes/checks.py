"""Try what a job needs of a Kubernetes cluster, without starting one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from airflow_tfsub.backends.contract import LOGIN, REACHABILITY, Launch, RoleLaunch
from airflow_tfsub.backends.kubernetes import submitting
from airflow_tfsub.backends.kubernetes.api import DEPLOYMENT, KINDS, SECRET, SERVICE, Api, Kind, Refusal
from airflow_tfsub.backends.kubernetes.options import Options
from airflow_tfsub.backends.kubernetes.scheduling import API_GROUPS, KUEUE
from airflow_tfsub.backends.kubernetes.workloads import Workloads
from airflow_tfsub.backends.names import launch_name
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.spec.resources import Resources

_FOR_SERVICES: list[submitting.Right] = [
    *((verb, DEPLOYMENT, "") for verb in ("create", "get", "delete")),
    *((verb, SERVICE, "") for verb in ("create", "get", "patch")),
]


class Checks:
    def __init__(self, api: Api, options: Options) -> None:
        self._api, self._namespace = api, options.namespace
        roles = {"worker": RoleLaunch(1, Resources(256, vcores=0.1))}
        self._job = Workloads(Launch(launch_name("tfsub-doctor"), roles, "agent.pyz", "plan.json"), options)

    def all(self) -> dict[str, Callable[[], str]]:
        own = {"CRD": self._resource, "rights": self._rights, "admission": self._admission, "queue": self._queue}
        return {REACHABILITY: self._reach, LOGIN: self._login, **own}

    def _reach(self) -> str:
        try:
            with contextlib.suppress(Refusal):
                self._api.call("GET", "/version")
        except Unavailable as error:
            raise Unavailable(f"{error}. Check the server in the connection's kube config, and its CA.") from None
        return f"{self._api.host} answers."

    def _login(self) -> str:
        try:
            # Unlike the version, this is not open to all.
            self._api.call("GET", "/apis")
        except Refusal as refusal:
            raise Unavailable(f"{refusal}. Renew the credentials in the connection's kube config.") from None
        return f"Kubernetes {self._api.call('GET', '/version')['gitVersion']} takes the credentials."

    def _resource(self) -> str:
        submitting.check_cluster(self._api, self._job.kind)
        return f"The cluster has {self._job.kind.name}s."

    def _rights(self) -> str:
        kind, made = self._job.kind, [SECRET, *(KINDS[each["kind"]] for each in self._job.objects())]
        rights = [*(("create", each, "") for each in made), *submitting.rights_to_follow(kind), ("delete", kind, "")]
        submitting.check_rights(self._api, self._namespace, rights)
        try:
            submitting.check_rights(self._api, self._namespace, _FOR_SERVICES)
        except SpecError as error:
            return f"Jobs have all that they need, but services do not. {error}"
        return f'Jobs and services have all that they need in namespace "{self._namespace}".'

    def _admission(self) -> str:
        """A dry run meets the namespace, the webhooks and the policies."""
        job = self._job.objects()[0]
        with submitting.refusals(job):
            self._api.call("POST", self._job.kind.path(self._namespace), job, dryRun="All", fieldValidation="Strict")
        return f"A {self._job.kind.name} with the connection's settings would be taken."

    def _queue(self) -> str:
        scheduler, name = self._job.scheduling.scheduler, self._job.scheduling.queue
        submitting.check_cluster(self._api, DEPLOYMENT, scheduler)
        if not scheduler or not name:
            return "The connection names none."
        if scheduler not in API_GROUPS:
            return f'{scheduler} has no API that tells whether there is a queue "{name}".'
        version = str(self._api.preferred_version(API_GROUPS[scheduler]))
        kind = Kind(version, "LocalQueue", "localqueues") if scheduler == KUEUE else Kind(version, "Queue", "queues")
        try:
            found = self._api.find(kind.path(self._namespace if scheduler == KUEUE else None, name))
        except Refusal as refusal:
            if refusal.status != 403:
                raise
            return f'{scheduler} is installed. To have "{name}" checked, let the connection get {kind.plural}.'
        if not found:
            raise SpecError(f'There is no {kind.name} "{name}". Create it, or set another `queue` on the connection.')
        return f'{scheduler} has the {kind.name} "{name}".'
