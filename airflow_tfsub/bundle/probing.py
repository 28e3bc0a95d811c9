"""Learn what Python the replicas start from. On a cluster that takes a small launch, so the answer is kept."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from airflow_tfsub.agent.plan import ENDED, UNFIT, Folder, Plan, RolePlan
from airflow_tfsub.agent.store import join
from airflow_tfsub.backends import probe
from airflow_tfsub.backends.contract import BaseEnvironment, Launch, Observation, RoleLaunch, State
from airflow_tfsub.backends.names import launch_name, name_prefix
from airflow_tfsub.backends.output import last_lines, quoted
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import (
    CannotStart,
    JobTimeout,
    QueueTimeout,
    ReplicaFailed,
    ScriptCannotRun,
    StartupTimeout,
    Unavailable,
)
from airflow_tfsub.spec.kubernetes import KubernetesSpec
from airflow_tfsub.spec.resources import Resources
from airflow_tfsub.spec.yarn import YarnSpec
from airflow_tfsub.storage.records import read_report

log = logging.getLogger(__name__)

# Nodes get new packages, and an image's tag may move.
KEEP_SECONDS = 7 * 86_400
_RESOURCES = Resources(512, vcores=0.1)
_WHAT = "requirements: the small job that asks for the nodes' Python"
_NOT_ENDED = "did not end within {:g} s (startup_timeout)"
_REPLICA = "probe-0"


@dataclass(frozen=True)
class Probe:
    site: Site
    like: RoleLaunch  # the role whose nodes or image are meant
    python: str | None
    queue_timeout: float
    startup_timeout: float
    queue: str | None = None
    yarn: YarnSpec = field(default_factory=YarnSpec)
    scheduler: str | None = None
    kubernetes: KubernetesSpec = field(default_factory=KubernetesSpec)

    def base_environment(self, agent: str) -> BaseEnvironment:
        backend, workspace = self.site.backend, self.site.workspace
        if known := backend.probe(self.python, self.like.image):
            return known
        image = self.like.image or backend.image
        subject = json.dumps([self.python or backend.python, image, self.like.placement.node_label])
        note = join(workspace.bundles, "probes", hashlib.sha256(subject.encode()).hexdigest()[:32] + ".json")
        kept = workspace.store.read_json(note)
        if not kept or time.time() - kept["time"] > KEEP_SECONDS:
            log.info("Asking the cluster which Python and packages its replicas have. This takes a small job, once.")
            base = probe.describe(probe.parse(self._run(agent, name_prefix("probe", subject))))
            kept = {"format_version": 1, "time": time.time(), "base": dataclasses.asdict(base)}
            workspace.store.write_json(note, kept)
        return BaseEnvironment(**kept["base"])

    def _run(self, agent: str, prefix: str) -> str:
        backend, name = self.site.backend, launch_name(prefix)
        folder = Folder(self.site.workspace.store, join(self.site.workspace.bundles, "probes", name))
        role = RolePlan(1, ["python", "-c", probe.SCRIPT], {}, _RESOURCES.memory_mb)
        plan = Plan(folder.uri, {"probe": role}, backend.sees(folder.uri), tf_config=False)
        launch = Launch(
            name,
            {"probe": dataclasses.replace(self.like, replicas=1, resources=_RESOURCES)},
            agent,
            folder.plan,
            python=self.python,
            lifetime=self.queue_timeout + self.startup_timeout,
            queue=self.queue,
            yarn=self.yarn,
            scheduler=self.scheduler,
            kubernetes=self.kubernetes,
        )
        try:
            folder.store.write_json(folder.plan, plan.to_json())
            # A failover is ridden out, and what lasts longer is raised.
            if not self._wait(30, lambda: backend.submit(launch) or True):
                backend.submit(launch)
            self._await(name, self.queue_timeout, lambda seen: seen.state != State.QUEUED, QueueTimeout)
            self._await(name, self.startup_timeout, lambda seen: seen.gone, StartupTimeout)
            return self._answer(name, folder)
        finally:
            with contextlib.suppress(Unavailable, OSError):
                backend.cancel(name)
                self._wait(30, lambda: backend.observe(name).gone)
                backend.remove(name)
                folder.store.delete(folder.uri)

    def _await(self, name: str, seconds: float, done: Callable[[Observation], bool], late: type[JobTimeout]) -> None:
        def check() -> bool:
            seen = self.site.backend.observe(name)
            if seen.stuck:
                raise CannotStart(f"{_WHAT} cannot start. {seen.reason}")
            return done(seen)

        if not self._wait(seconds, check):
            how = "was still queued after {:g} s (queue_timeout)" if late is QueueTimeout else _NOT_ENDED
            raise late(f"{_WHAT} {how.format(seconds)}. {self.site.backend.observe(name).reason or ''}".strip())

    def _wait(self, seconds: float, check: Callable[[], object]) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(Unavailable):
                if check():
                    return True
            time.sleep(min(self.site.poll_interval, 1))
        return False

    def _answer(self, name: str, folder: Folder) -> str:
        report = read_report(folder, _REPLICA)
        if report and report.ended_well:
            return folder.store.read(folder.log(_REPLICA)).decode(errors="replace")
        status = self.site.backend.observe(name).replicas.get(_REPLICA)
        why = report.message if report and report.stage == ENDED else status and status.reason
        lines = last_lines(self.site.backend, name, folder, _REPLICA)
        for_good = report.reason == UNFIT if report else status and status.exit_code == 127
        raise (ScriptCannotRun if for_good else ReplicaFailed)(f"{_WHAT} failed: {why or 'see below'}\n{quoted(lines)}")
