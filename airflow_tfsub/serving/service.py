"""Bring a service to what its record asks for. Any process may do so at any moment, and any step may be repeated."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from airflow_tfsub.agent.plan import Desired
from airflow_tfsub.backends.contract import State
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import ModelSuperseded, ServiceFailed, SpecError, Unavailable
from airflow_tfsub.serving.planning import launch_folder, make_launch, make_plan
from airflow_tfsub.serving.record import Replicas, Rollout, ServiceRecord, record_of
from airflow_tfsub.serving.status import Status
from airflow_tfsub.spec.values import suggestion

STOP_SECONDS = 120.0


class Service:
    def __init__(self, site: Site, name: str) -> None:
        self.site = site
        self.name = name
        self.revisions = record_of(site.workspace, name)
        self.waiting: str | None = None  # the cluster's reason, while a rollout's replicas have not started

    def load(self) -> ServiceRecord:
        if record := self.revisions.load():
            return record
        names = self.site.workspace.folders(self.site.workspace.services)
        cure = suggestion(self.name, names[:20]) if names else "Check the connection."
        raise SpecError(f'service: there is no "{self.name}" in {self.site.workspace.services}. {cure}')

    def advance(self) -> ServiceRecord | None:
        """Do all that can be done without waiting."""
        record = self.revisions.load()
        self.check_connection(record)
        while record:
            changed = self._step(record)
            if changed == record:
                break
            self.revisions.save(changed)
            record = self.revisions.load()
        return record

    def poll(self, rollout: str | None, version: int | None = None) -> dict[str, Any] | None:
        """The service once all its replicas serve, after that rollout or with that version if one is named."""
        record = self.advance()
        if record is None or record.retired:
            return None
        if rollout in record.failures:
            raise record.failures[rollout].error()
        if record.rollout and (rollout is None or record.rollout.version == version):
            return None
        status = Status.look(self.site, self.name, record.live) if record.live else None
        served = record.target.version if record.target else None
        if status and served is not None and version in (None, served) and not status.not_serving(served):
            return status.result(served) if time.time() >= record.settled_at else None
        if rollout is None:
            return None
        # A rollout that has ended has nothing more to wait for than a replica's restart.
        if status and not status.observation.gone and served == version:
            if time.time() < record.deadline:
                return None
            raise ServiceFailed(f"Service {self.name} took version {version}, but not all of its replicas answer now.")
        if not status or status.observation.gone:
            raise ServiceFailed(f"Service {self.name} has been stopped since its rollout.")
        raise ModelSuperseded(f"Service {self.name} has gone on to version {served} since this rollout.")

    def status(self) -> dict[str, Any]:
        """As it is just now, with the addresses of those replicas that serve. Nothing is changed."""
        record = self.load()
        wanted = [(record.rollout.replicas, record.rollout.version)] if record.rollout else []
        wanted += [(record.live, record.target.version)] if record.live and record.target else []
        looks = [(Status.look(self.site, self.name, replicas), version) for replicas, version in wanted]
        if looks:
            status, version = min(looks, key=lambda look: len(look[0].not_serving(look[1])) / len(look[0].reports))
            if (result := status.result(version))["replicas"]:
                return {**result, "status": "serving in part" if status.not_serving(version) else "serving"}
        state = "starting" if record.rollout else "not answering" if record.live else "stopped"
        return {"name": self.name, "status": state, "version": None, "endpoints": []}

    def is_submitted(self, rollout: str | None) -> bool:
        """Whether the replicas will get to the wanted version with nobody watching."""
        record = self.advance()
        # Also after a failure, since displaced replicas are started again only once the failed ones are gone.
        if record is None or record.retired:
            return False
        if rollout in record.failures:
            raise record.failures[rollout].error()
        return True

    def abandon(self, rollout: str, why: str) -> None:
        """Give a rollout up, and go back to what was served before it."""
        self.revisions.update(lambda now: self._failed(now, why) if now.rollout and now.rollout.id == rollout else now)
        self._settle()

    def stop(self) -> None:
        self.check_connection(self.load())
        self.revisions.update(ServiceRecord.stopped)
        self._settle()

    def check_connection(self, record: ServiceRecord | None) -> None:
        if record and (record.live or record.rollout or record.retired):
            self.site.require_same(record.conn_type, record.conn_id, f"service {self.name}")

    def _settle(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        while (record := self.advance()) and record.retired:
            if time.monotonic() > deadline:
                raise Unavailable(f"{', '.join(record.retired)} did not stop within {STOP_SECONDS:g} s.")
            time.sleep(min(self.site.poll_interval, 1))

    def _step(self, record: ServiceRecord) -> ServiceRecord:
        backend, live, rollout = self.site.backend, record.live, record.rollout
        if live and record.target and not (rollout and rollout.replicas == live):
            self._desire(live, Desired(record.request, record.target))
        if live and not record.exposed:
            backend.expose(make_launch(self.site, self.name, live))
            return record.but(exposed=True, settled_at=time.time() + backend.front_seconds)
        if record.retired:
            return self._retire(record) if time.time() >= record.settled_at + backend.drain_seconds else record
        return self._roll(record, rollout) if rollout else record

    def _retire(self, record: ServiceRecord) -> ServiceRecord:
        backend = self.site.backend
        for launch in record.retired:
            backend.cancel(launch)
        gone = [launch for launch in record.retired if backend.observe(launch).gone]
        for launch in gone:
            backend.remove(launch)
        return record.but(retired=[launch for launch in record.retired if launch not in gone])

    def _roll(self, record: ServiceRecord, rollout: Rollout) -> ServiceRecord:
        in_place = rollout.replicas == record.live
        self._desire(
            rollout.replicas,
            Desired(rollout.id, rollout.target, record.target if in_place else None, rollout.seconds + 30),
        )
        status = Status.look(self.site, self.name, rollout.replicas)
        self.waiting = status.observation.reason
        late, unsent = time.time() > record.deadline, not in_place and record.submitted != rollout.replicas.launch
        if not late and (unsent or status.observation.state == State.MISSING):
            return self._submit(record, rollout.replicas)
        waiting = status.not_serving(rollout.version, rollout.id)
        problem = status.problem(rollout) if waiting else None
        # One that nobody watched may have been served for days, and a replica is restarting only now. But no replicas
        # that serve give way to those.
        unwatched = late and (in_place or not record.live) and not status.observation.gone
        if not waiting or (not problem and unwatched and status.has_passed(rollout)):
            return record.succeeded()
        if not problem and late:
            why = f"{waiting[0]} did not serve it within startup_timeout. {self.waiting or ''}"
            problem = status.with_lines(waiting[0], why.strip())
        return self._failed(record, problem) if problem else record

    def _submit(self, record: ServiceRecord, replicas: Replicas) -> ServiceRecord:
        folder, launch = (
            launch_folder(self.site.workspace, self.name, replicas.launch),
            make_launch(self.site, self.name, replicas),
        )
        folder.store.write_json(folder.plan, make_plan(self.site, self.name, replicas).to_json(), private=True)
        try:
            self.site.backend.submit(launch)
            current = self.revisions.load() or record
            if replicas not in (current.live, current.rollout and current.rollout.replicas):
                # It was given up while our submit was under way.
                self.site.backend.cancel(replicas.launch)
            elif not current.live:
                self.site.backend.expose(launch)
        except SpecError as error:
            return self._failed(record, str(error))
        return record.but(submitted=replicas.launch)

    def _desire(self, replicas: Replicas, desired: Desired) -> None:
        folder, content = launch_folder(self.site.workspace, self.name, replicas.launch), dataclasses.asdict(desired)
        if folder.store.read_json(folder.desired) != content:
            folder.store.write_json(folder.desired, content)

    def _failed(self, record: ServiceRecord, problem: str) -> ServiceRecord:
        return record.failed(problem, self.site.settings.startup_timeout)
