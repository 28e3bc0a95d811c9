"""A job's TensorBoard. It is a launch of its own, so it can outlast the job, and no fault of its touches training."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import time

from airflow_tfsub.agent.base import HEARTBEAT_SECONDS
from airflow_tfsub.agent.board import USUAL_PORT
from airflow_tfsub.agent.meeting import address
from airflow_tfsub.agent.plan import (
    BOARD,
    ENDED,
    RUNNING,
    BoardsJob,
    Desired,
    Folder,
    Plan,
    RolePlan,
    ServerPlan,
    Target,
)
from airflow_tfsub.agent.store import join, scheme_of
from airflow_tfsub.backends.contract import Front, Launch, RoleLaunch, State
from airflow_tfsub.backends.names import name_prefix
from airflow_tfsub.backends.output import last_lines, quoted
from airflow_tfsub.backends.site import Site
from airflow_tfsub.bundle.software import Bundles
from airflow_tfsub.errors import JobInterrupted, JobKilled, TfsubError
from airflow_tfsub.spec.job import JobsBoard
from airflow_tfsub.storage.records import read_report
from airflow_tfsub.training.paths import attempt_folder, plan_paths
from airflow_tfsub.training.planning import like_the_leader
from airflow_tfsub.training.record import JobRecord, Phase, record_of

log = logging.getLogger(__name__)

STOP_SECONDS = 30.0
REPLICA = f"{BOARD}-0"
_WITHOUT = "Training goes on without it."


class Board:
    """That of one attempt. It shows the earlier ones too."""

    def __init__(self, site: Site, record: JobRecord, spec: JobsBoard) -> None:
        self._site, self._record, self._spec = site, record, spec
        self._bundles = record.work.board_bundles or Bundles(record.work.bundles.agent)
        self.name = name_prefix(BOARD, record.launch)
        self._attempt = attempt_folder(site, record.name, record.attempt)
        self._folder = Folder(site.workspace.store, join(self._attempt, BOARD))

    @classmethod
    def of(cls, site: Site, record: JobRecord) -> Board | None:
        return cls(site, record, record.work.spec.board) if record.work.spec.board else None

    def start(self) -> None:
        backend, folder, launch = self._site.backend, self._folder, self.launch()
        try:
            self._make_room()
            folder.store.write_json(
                folder.desired,
                dataclasses.asdict(Desired("show", Target(runs=self._runs()), None, self._record.work.startup_timeout)),
            )
            folder.store.write_json(folder.plan, self._plan(launch).to_json(), private=True)
            backend.submit(launch)
            backend.expose(launch)
        except (TfsubError, OSError) as error:
            with contextlib.suppress(OSError):
                folder.store.write(folder.failed, str(error).encode())

    def after_the_attempt(self, now: JobRecord) -> None:
        """It stays for `keep_for` after a job's own end, and not after a cancel or before a restart."""
        cancelled = now.failure and isinstance(now.failure.error(), JobInterrupted | JobKilled)
        trained = self._folder.store.stat(Folder(self._folder.store, self._attempt).cluster)
        if cancelled or now.phase != Phase.ENDED or not self._spec.keep_for or not trained:
            self.stop()

    def stop(self) -> None:
        try:
            _remove(self._site, self.name)
        except (TfsubError, OSError) as error:
            log.warning("TensorBoard, %s, could not be stopped, and ends by itself: %s", self.name, error)

    def url(self) -> str | None:
        report = read_report(self._folder, REPLICA)
        if not report or report.stage != RUNNING or time.time() - report.heartbeat > 12 * HEARTBEAT_SECONDS:
            return None
        named = self._site.backend.addresses(self.launch())[0]
        host = report.dns_name.replace("-0.", ".", 1) if report.dns_name and self._spec.dns_name else report.host
        return f"{named[-1]}/" if named else f"http://{address(host, report.port)}/"

    def news(self) -> str | None:
        """Where it is, or why it is not to be had. None while it starts."""
        if url := self.url():
            keep_for = self._spec.keep_for
            return f"TensorBoard is at {url} until {f'{keep_for:g} s after ' if keep_for else ''}training ends."
        backend, folder = self._site.backend, self._folder
        if refusal := folder.store.tail(folder.failed, 2000):
            return f"TensorBoard did not start. {_WITHOUT} {refusal.decode(errors='replace')}"
        seen, report = backend.observe(self.name), read_report(folder, REPLICA)
        if report and report.ended_well:
            return None
        if seen.stuck or seen.state == State.ENDED or (report and report.stage == ENDED):
            lines = quoted(last_lines(backend, self.name, folder, REPLICA))
            return f"TensorBoard did not start. {_WITHOUT} {report.message if report else seen.reason or ''}\n{lines}"
        return None

    def launch(self) -> Launch:
        record, own, spec = self._record, self._spec, self._record.work.spec
        leader, pods = like_the_leader(spec)
        front = None
        if own.dns_name or own.ingress:
            name = own.dns_name or f"{self.name}-web"
            owner = hashlib.sha256(f"{self._site.workspace.uri} {BOARD}/{name}".encode()).hexdigest()[:20]
            front = Front(owner, name, bool(own.dns_name), USUAL_PORT, ingress=own.ingress)
        pod = leader.pod if spec.manifest and not own.kubernetes.model_fields_set else own.kubernetes
        image = own.image or leader.image
        labels = {"deployment": record.origin.deployment, BOARD: record.name}
        address = own.dns_name or (own.ingress and own.ingress.host)
        return Launch(
            name=self.name,
            roles={BOARD: RoleLaunch(1, own.resources, image, own.yarn, pod)},
            agent=record.work.bundles.agent,
            plan=self._folder.plan,
            bundles=self._bundles.uris,
            python=spec.python,
            labels=labels | ({"address": address} if address else {}),
            lifetime=record.work.queue_timeout + record.work.timeout - record.spent + own.keep_for,
            queue=spec.queue,
            scheduler=spec.scheduler,
            yarn=spec.yarn.model_copy(update={"quicklinks": {}}),
            kubernetes=pods,
            front=front,
            unattended=True,
        )

    def _plan(self, launch: Launch) -> Plan:
        backend, spec, bundles = self._site.backend, self._record.work.spec, self._bundles
        job = BoardsJob(self._attempt, spec.replica_names()[0], self._spec.keep_for)
        port = USUAL_PORT if launch.front and not backend.one_machine else 0
        return Plan(
            folder=self._folder.uri,
            roles={BOARD: RolePlan(1, [], {**spec.env, **self._spec.env}, self._spec.resources.memory_mb)},
            shared=backend.sees(self._folder.uri),
            enforce_memory=backend.enforce_memory,
            environment=bundles.environment,
            packages=bundles.packages,
            packages_alone=bundles.packages_alone,
            server=ServerPlan(BOARD, backend.service_host, [port], [0], job=job),
            lifetime=launch.lifetime,
        )

    def _runs(self) -> dict[str, str]:
        """Estimators write their events among the checkpoints."""
        site, record, labels = self._site, self._record, {}
        for attempt in range(1, record.attempt + 1):
            paths = plan_paths(site, record.but(attempt=attempt))
            events = Folder(site.workspace.store, attempt_folder(site, record.name, attempt)).events
            checkpoints = events if paths["checkpoint_path"].staged else paths["checkpoint_path"].uri
            for field, uri in {"log_dir": paths["log_dir"].uri, "checkpoint_path": checkpoints}.items():
                labels[uri] = field if attempt == record.attempt else f"attempt-{attempt}/{field}"
        return {label: uri for uri, label in labels.items() if scheme_of(uri) == "file" or site.backend.stages(uri)}

    def _make_room(self) -> None:
        """An earlier attempt's goes, and so does one with the same address. Those that have ended are cleared away."""
        backend, address = self._site.backend, self.launch().labels.get("address", "")
        for name, labels in backend.launches().items():
            if BOARD in labels and name != self.name:
                in_the_way = labels[BOARD] == self._record.name or labels.get("address") == address
                if in_the_way or (self._has_ended(labels[BOARD]) and backend.observe(name).gone):
                    _remove(self._site, name)

    def _has_ended(self, job: str) -> bool:
        """A launch is also missing while it is being submitted, and on another connection's cluster."""
        record = record_of(self._site.workspace, job).load()
        return not record or (
            record.phase == Phase.ENDED and self._site.is_same(record.work.conn_type, record.work.conn_id)
        )


def _remove(site: Site, name: str) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    site.backend.cancel(name)
    while not site.backend.observe(name).gone:
        if time.monotonic() > deadline:
            return
        time.sleep(min(site.poll_interval, 0.5))
    site.backend.remove(name)
