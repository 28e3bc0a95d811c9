"""From a launch to the objects that run its pods. Nothing of the user's `command` or `env` is in them."""

from __future__ import annotations

import json
import re

from airflow_tfsub.agent.kubernetes import PORT
from airflow_tfsub.backends.contract import Launch
from airflow_tfsub.backends.kubernetes import pods
from airflow_tfsub.backends.kubernetes.api import DEPLOYMENT, JOB, POD_GROUP, SERVICE, TFJOB, Kind, Object
from airflow_tfsub.backends.kubernetes.options import INDEXED_JOBS, Options
from airflow_tfsub.backends.kubernetes.overlay import overlay
from airflow_tfsub.backends.kubernetes.scheduling import Scheduling
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.tfjob import ROLES

OPERATOR_LABELS = "training.kubeflow.org/"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
# How long kept pods stay, and a finished job that nobody has looked at.
KEEP_SECONDS = 7 * 86_400
UNATTENDED_SECONDS = 10
# As for a Job. A TFJob has none, and would restart a failing replica for ever.
BACKOFF_LIMIT = 6
# A Service's name holds 63 characters, and the longest that follows a job's is "-evaluator-0" or "-worker-9999".
_LONGEST_NAME = 63 - len("-evaluator-0")
_INLINE_SECRET = "The manifest's Secret is stored with the job's record. Better create it beforehand, and leave it out."
_TYPES = {"chief": "Chief", "ps": "PS", "evaluator": "Evaluator"}


class Workloads:
    def __init__(self, launch: Launch, options: Options) -> None:
        self._launch, self._options = launch, options
        self._written = launch.manifest.job if launch.manifest else {"metadata": {}, "spec": {}}
        self.scheduling = Scheduling.of(launch, options)
        self.kind = DEPLOYMENT if launch.service else JOB if options.controller == INDEXED_JOBS else TFJOB
        if launch.manifest and launch.manifest.foreign:
            self.kind = TFJOB
        elif launch.manifest and self.kind != TFJOB:
            raise SpecError(
                "job_file: a TFJob manifest needs the training operator. Use a connection without `controller`."
            )
        self.namespace: str = (
            launch.kubernetes.namespace or self._written["metadata"].get("namespace") or options.namespace
        )
        watched = not launch.service and not launch.unattended
        self.keeps_pods = watched and (launch.kubernetes.keep_pods or options.keep_pods)
        self._time_to_live = UNATTENDED_SECONDS if launch.unattended else KEEP_SECONDS if self.keeps_pods else None

    def objects(self) -> list[Object]:
        """The workloads come first."""
        return self._deployments() if self.kind == DEPLOYMENT else self._jobs() if self.kind == JOB else [self._tfjob()]

    def notes(self) -> list[str]:
        """A sentence for each setting that has no effect, or costs something."""
        launch, policy = self._launch, self._written["spec"].get("runPolicy", {})
        restarts = launch.manifest and any(
            r.get("restartPolicy", "Never") != "Never" for r in launch.manifest.roles.values()
        )
        deletes = policy.get("cleanPodPolicy") == "All" or policy.get("ttlSecondsAfterFinished", KEEP_SECONDS) < 3600
        reasons: dict[str, object] = {
            "yarn has no effect on Kubernetes.": launch.yarn.model_dump(exclude_defaults=True),
            "With an agent, the manifest's restart and clean-up policies give way to the task's own.": launch.agent
            and (restarts or policy.keys() & {"cleanPodPolicy", "ttlSecondsAfterFinished", "backoffLimit"}),
            "The manifest has its pods deleted at its end. If no task is watching just then, their output is lost, and "
            "perhaps the verdict. Leave out cleanPodPolicy and ttlSecondsAfterFinished: the task cleans up.": deletes
            and not launch.agent,
        }
        reasons[_INLINE_SECRET] = launch.manifest and any(each["kind"] == "Secret" for each in launch.manifest.others)
        if name := self._written["metadata"].get("name"):
            written = json.dumps([self._written["spec"], launch.manifest and launch.manifest.others])
            sentence = (
                f'The manifest refers to its pods by the name "{name}", and each run gets another. Use TF_CONFIG.'
            )
            reasons[sentence] = re.search(
                rf'{re.escape(name)}-(ps|worker|chief|master)-\d|job-name": "{re.escape(name)}"', written
            )
        own = [sentence for sentence, applies in reasons.items() if applies]
        return own + self.scheduling.notes(self.kind != JOB or len(launch.roles) == 1)

    def peers(self) -> dict[str, list[str]]:
        """Each replica's address by its DNS name."""

        def host(role: str, index: int) -> str:
            if self.kind == JOB:
                return f"{self._launch.name}-{role}-{index}.{self._launch.name}"
            return f"{self._tfjob_name()}-{self._type(role).lower()}-{index}"

        roles = self._launch.roles.items()
        return {name: [f"{host(name, n)}.{self.namespace}.svc:{PORT}" for n in range(r.replicas)] for name, r in roles}

    def _templates(self, index_field: str) -> dict[str, Object]:
        launch = self._launch
        return self.scheduling.on_pods(
            {role: pods.template(launch, role, self._options, index_field) for role in launch.roles}
        )

    def _new(self, kind: Kind, name: str, spec: Object, labels: Object | None = None) -> Object:
        launch = self._launch
        own = {**(self._options.labels if launch.agent else {}), **launch.kubernetes.labels, **(labels or {})}
        written = {key: value for key, value in self._written["metadata"].items() if key in ("labels", "annotations")}
        place = {"name": name, "namespace": self.namespace}
        return kind.new(overlay(place, written, {"labels": own}, pods.identity(launch)), spec=spec)

    def _tfjob_name(self) -> str:
        """A manifest's own name would be taken by its next run, so the launch's unique end is added."""
        metadata, name = self._written["metadata"], self._launch.name
        own = (metadata.get("name") or metadata.get("generateName") or "").replace(".", "-").lstrip("-0123456789")
        return f"{own[: _LONGEST_NAME - 18].rstrip('-')}{name[-18:]}" if own else name

    def _type(self, role: str) -> str:
        written = {ROLES[name]: name for name in self._written["spec"].get("tfReplicaSpecs", {})}
        return written.get(role) or _TYPES.get(role, "Worker")

    def _tfjob(self) -> Object:
        launch, written = self._launch, self._written["spec"]
        roles = {}
        for role, template in self._templates(f"metadata.labels['{OPERATOR_LABELS}replica-index']").items():
            # With an agent, replicas restart together. One that the operator started again would wait for ever.
            policy = launch.manifest.roles[role].get("restartPolicy") if launch.manifest and not launch.agent else None
            spec = {"replicas": launch.roles[role].replicas, "restartPolicy": policy or "Never", "template": template}
            roles[self._type(role)] = spec
        labels, suspension = self.scheduling.on_workload()
        policy = {**self._run_policy(roles), **suspension}
        if group := self.scheduling.volcano_group():
            group["minAvailable"] = group.pop("minMember")
            policy["schedulingPolicy"] = {**policy.get("schedulingPolicy", {}), **group}
        success = {"successPolicy": "AllWorkers"} if launch.agent else {}
        spec = {**written, **success, "runPolicy": policy, "tfReplicaSpecs": roles}
        return self._new(TFJOB, self._tfjob_name(), spec, labels)

    def _run_policy(self, roles: dict[str, Object]) -> Object:
        """The supervisor deletes pods, once it has read them. Only servers that no agent stops are the operator's."""
        launch, written = self._launch, self._written["spec"].get("runPolicy", {})
        serves = not launch.reporting and not self.keeps_pods and "PS" in roles and "Evaluator" not in roles
        ours: Object = {"cleanPodPolicy": "Running" if serves else "None"}
        if self._time_to_live:
            ours["ttlSecondsAfterFinished"] = self._time_to_live
        if launch.agent:
            return {
                key: value for key, value in written.items() if key not in ("ttlSecondsAfterFinished", "backoffLimit")
            } | ours
        restarts = any(role["restartPolicy"] != "Never" for role in roles.values())
        return {**ours, **({"backoffLimit": BACKOFF_LIMIT} if restarts else {}), **written}

    def _jobs(self) -> list[Object]:
        launch, group = self._launch, self.scheduling.volcano_group()
        labels, suspension = self.scheduling.on_workload()
        ours: Object = {"spec": {"restartPolicy": "Never", "subdomain": launch.name}}
        if group:
            ours["metadata"] = {"annotations": {"scheduling.k8s.io/group-name": launch.name}}
        jobs = []
        for role, template in self._templates(f"metadata.annotations['{COMPLETION_INDEX}']").items():
            count = launch.roles[role].replicas
            # With backoffLimit, one failure would delete the other pods and their logs.
            spec = {"completionMode": "Indexed", "completions": count, "parallelism": count, "backoffLimitPerIndex": 0}
            spec |= {**suspension, **({"ttlSecondsAfterFinished": self._time_to_live} if self._time_to_live else {})}
            spec["template"] = overlay(template, ours)
            jobs.append(self._new(JOB, f"{launch.name}-{role}", spec, {**labels, pods.ROLE_LABEL: role}))
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {pods.LAUNCH_LABEL: launch.name}}
        groups = [self._new(POD_GROUP, launch.name, group)] if group else []
        return [*jobs, self._new(SERVICE, launch.name, service), *groups]

    def _deployments(self) -> list[Object]:
        """One for each replica, which so keeps its index."""
        launch, found = self._launch, []
        for role, template in self._templates(f"metadata.labels['{pods.INDEX_LABEL}']").items():
            for index in range(launch.roles[role].replicas):
                own = {pods.LAUNCH_LABEL: launch.name, pods.ROLE_LABEL: role, pods.INDEX_LABEL: str(index)}
                spec = {"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": own}}
                spec["template"] = overlay(template, {"metadata": {"labels": own}})
                found.append(self._new(DEPLOYMENT, f"{launch.name}-{role}-{index}", spec))
        return found
