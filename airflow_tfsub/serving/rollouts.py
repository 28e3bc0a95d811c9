"""Ask a service for a version, for an earlier one, or for more runs. `Service.advance` then brings that about."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable

from airflow_tfsub.agent.plan import BOARD, ENTRY_POINT, Target
from airflow_tfsub.agent.store import unique
from airflow_tfsub.errors import ModelError, ModelSuperseded, SpecError
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.serving import targets
from airflow_tfsub.serving.planning import collide, make_launch, prepare_replicas
from airflow_tfsub.serving.record import Replicas, Rollout, ServiceRecord
from airflow_tfsub.serving.service import Service
from airflow_tfsub.serving.status import Status
from airflow_tfsub.spec.service import BoardSpec, ServiceSpec

log = logging.getLogger(__name__)


def serve(service: Service, spec: ServiceSpec, folder: str, asker: str = "", secrets: tuple[str, ...] = ()) -> Rollout:
    """`asker` is the same for each try of a task."""
    service.site.workspace.require("conn_id", "a service needs")
    # A rollout that nobody waited for may have succeeded long ago.
    target = targets.model_target(service.site, spec, service.advance(), folder)
    wanted = _prepare(service, spec, folder, secrets)

    def choose(record: ServiceRecord) -> tuple[ServiceRecord, Target]:
        # A version that its author names by hand is meant, whatever has happened since.
        by_hand = spec.model.version and not spec.model.uri
        if not by_hand and (why := _outdated(service, record, spec.model.name, target, asker)):
            raise ModelSuperseded(
                f"{why} To serve it all the same, name it to ModelRollbackOperator or `tfsub rollback`."
            )
        return record.asking(asker, target.version) if asker else record, target

    return _begin(service, wanted, choose, spec.startup_timeout)


def _outdated(service: Service, record: ServiceRecord, model: str, target: Target, asker: str) -> str | None:
    version, repository, rollout = target.version, Repository(service.site.workspace), record.rollout
    if record.model == model and version in record.withdrawn and record.asked.get(asker) == version:
        return f"Version {version} has been rolled back since an earlier try of this task."
    others = [
        record.target if record.model == model else None,
        rollout.target if rollout and rollout.replicas.model == model else None,
    ]
    for other in (each for each in others if each and each.version != version):
        keeps = f"Service {service.name} keeps version {other.version}"
        if target.precedes(other):
            return f"{keeps}, which comes from a later run than version {version}."
        ours, theirs = repository.manifest(model, version), repository.manifest(model, other.version)
        if ours and theirs and (reasons := ours.gate.again(ours.candidate, theirs.candidate, service.name)):
            return f"{keeps}, which has come since version {version} passed the gate. {' '.join(reasons)}"
    return None


def show(service: Service, spec: BoardSpec, folder: str, secrets: tuple[str, ...] = ()) -> Rollout:
    service.site.workspace.require("conn_id", "TensorBoard needs")
    runs = targets.board_runs(service.site, spec, folder)
    service.advance()

    def choose(record: ServiceRecord) -> tuple[ServiceRecord, Target]:
        last = record.rollout.target if record.rollout else record.target
        return record, Target(runs=targets.merged_runs(last.runs if last else {}, runs))

    return _begin(service, _prepare(service, spec, folder, secrets), choose, spec.startup_timeout)


def roll_back(
    service: Service, version: int | None, asker: str, startup_timeout: float | None = None, undo: int | None = None
) -> Rollout:
    """Without `version`, to the one served before, and the same `asker` gets the same each time.

    With `undo`, only if that version is still the one in service.
    """
    service.load()
    known = service.advance()
    if not (known and known.live and known.target):
        raise SpecError(f"service: {service.name} serves nothing to go back from. Start it with ModelServeOperator.")
    live, served, site = known.live, known.target, service.site
    if live.kind == BOARD:
        raise SpecError(f"service: {service.name} is a TensorBoard, which has no versions. Name a model's service.")

    def choose(record: ServiceRecord) -> tuple[ServiceRecord, Target]:
        # During a rollout, the version before is the one that is still there.
        coming = record.rollout.version if record.rollout and not record.rollout.back else served.version
        before = served if coming != served.version else record.earlier[-1] if record.earlier else None
        if undo not in (None, coming) and asker not in record.asked:
            raise ModelSuperseded(f"Service {service.name} has left version {undo} for {coming}, and stays there.")
        number = version or record.asked.get(asker) or (before.version if before else None)
        if number is None:
            raise ModelError(f"version: {service.name} has served nothing before version {served.version}. Name one.")
        Repository(site.workspace).resolve(live.model, number)
        # With the sample that it passed then, since the signature may have changed.
        target = next((each for each in (served, *record.earlier) if each.version == number), None)
        target = target or targets.with_version(site, live.model, number, served, bool(live.spec.health_path))
        withdrawn = [*record.withdrawn, coming] if coming != served.version else record.withdrawn
        return record.asking(asker, number).but(withdrawn=withdrawn), target

    return _begin(service, live.anew(), choose, startup_timeout, back=True)


def _prepare(service: Service, spec: ServiceSpec | BoardSpec, folder: str, secrets: tuple[str, ...]) -> Replicas:
    wanted = dataclasses.replace(prepare_replicas(service.site, service.name, spec, folder), secrets=secrets)
    launch = make_launch(service.site, service.name, wanted)
    # What the backend would refuse is refused now, before any replica has had to make room.
    service.site.backend.render(launch)
    for note in service.site.backend.unhonoured(launch):
        log.warning("%s", note)
    return wanted


def _begin(
    service: Service,
    wanted: Replicas,
    choose: Callable[[ServiceRecord], tuple[ServiceRecord, Target]],
    startup_timeout: float | None,
    back: bool = False,
) -> Rollout:
    seconds = startup_timeout or service.site.settings.startup_timeout

    def change(record: ServiceRecord) -> ServiceRecord:
        service.check_connection(record)
        running = record.live or (record.rollout.replicas if record.rollout else None)
        if running and running.role != wanted.role:
            raise SpecError(f'name: "{service.name}" is another kind of service. Choose another, or stop that one.')
        record, target = choose(record)
        replicas = dataclasses.replace(wanted, pinned=target.version if wanted.kind == ENTRY_POINT else None)
        record = _with_rollout(service, record, Rollout(unique(), replicas, target, seconds, back))
        return record.but(
            deadline=time.time() + seconds, conn_type=service.site.conn_type, conn_id=service.site.conn_id
        )

    service.revisions.save(ServiceRecord(name=service.name))
    rollout = service.revisions.update(change).rollout
    assert rollout is not None
    return rollout


def _with_rollout(service: Service, record: ServiceRecord, new: Rollout) -> ServiceRecord:
    if old := record.rollout:
        # Replicas that are being started again for what was served are what this one would displace.
        restores = not record.live and old.target == record.target
        former = (*old.former_ids, old.id)[-5:] if old.version == new.version else ()
        new = dataclasses.replace(
            new, displaced=old.displaced or (old.replicas if restores else None), former_ids=former
        )
        if old.version != new.version:
            what = (
                f"{'A rollback to' if new.back else 'The rollout of'} version {new.version} of service {service.name}"
            )
            record = record.given_up(ModelSuperseded, f"{what} has taken the place of version {old.version}'s.")
        elif old.replicas.is_like(new.replicas):
            # Under a new id, so that the late kill of the try that began it cannot abandon it.
            return record.but(rollout=dataclasses.replace(new, replicas=old.replicas))
        elif old.replicas != record.live:
            record = record.retiring(old.replicas)
    if not (live := record.live):
        return record.but(rollout=new)
    status = Status.look(service.site, service.name, live)
    if live.is_like(new.replicas) and not status.observation.gone and not status.is_mute:
        return record.but(rollout=dataclasses.replace(new, replicas=live))
    if status.is_mute:
        log.warning("A replica no longer reports, so all are replaced. Their credentials may have run out.")
    # A launch that lacks one of its Deployments counts as missing, while the others may serve.
    dead = status.observation.gone and not (service.site.backend.runs_pods and status.has_life)
    if dead or collide(service.site, live, new.replicas):
        if not dead:
            log.warning("The service needs new replicas and its port or name is fixed, so it stops before they start.")
        return record.retiring(live).but(live=None, rollout=dataclasses.replace(new, displaced=live))
    return record.but(rollout=new)
