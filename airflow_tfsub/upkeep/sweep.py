"""List this deployment's orphans and the workspace's expired staging files, and remove them if told to."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from airflow_tfsub.agent.plan import BOARD
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import JobInterrupted, TfsubError, Unavailable
from airflow_tfsub.spec.sweep import SweepSpec
from airflow_tfsub.storage.records import Failure
from airflow_tfsub.training.identity import Origin
from airflow_tfsub.training.record import JobRecord, Phase, record_of
from airflow_tfsub.training.supervisor import Job
from airflow_tfsub.training.unattended import end
from airflow_tfsub.upkeep.staging import discard, expired

log = logging.getLogger(__name__)

_TASK_IS_OVER = (None, "success", "failed", "skipped", "upstream_failed", "removed")
_RUN_IS_OVER = (None, "success", "failed")


class States(NamedTuple):
    """Airflow's. None is for one that is not there, and for a task that was cleared."""

    task: str | None
    run: str | None


# It raises if Airflow does not answer.
Ask = Callable[[Origin], States]


@dataclass(frozen=True)
class Finding:
    kind: str
    name: str
    why: str
    remove: Callable[[], None]


def sweep(
    site: Site, deployment: str | None, spec: SweepSpec, ask: Ask, emit: Callable[[str], None]
) -> list[dict[str, str]]:
    """All is found before anything is removed, so a question that goes unanswered removes nothing."""
    workspace = site.workspace
    # Before the records, each of which is stored before its launch is submitted.
    launches = site.backend.launches()
    loaded = (record_of(workspace, name).load() for name in workspace.folders(workspace.jobs))
    records = {record.name: record for record in loaded if record}
    ours = {
        name: record
        for name, record in records.items()
        if record.origin.deployment == deployment
        and record.origin.dag_id
        and site.is_same(record.work.conn_type, record.work.conn_id)
    }
    found = [*filter(None, (_orphan(site, record, ask) for record in ours.values()))]
    for launch, labels in launches.items():
        if record := ours.get(labels.get("job") or labels.get(BOARD, "")):
            found += _leftover(site, launch, BOARD in labels, record)
    before = time.time() - spec.days * 86_400
    for uri in expired(workspace, records.values(), before):
        remove = functools.partial(discard, workspace, uri, before)
        found.append(Finding("files", uri, f"unused for {spec.days} days", remove))
    for each in found:
        emit(f"{each.kind} {each.name}: {each.why}")
    stayed = [each.name for each in found if spec.delete and not _removed(each)]
    if stayed:
        raise Unavailable(f"{len(stayed)} of {len(found)} could not be removed, such as {stayed[0]}. Sweep again.")
    emit(f"{len(found)} {'removed' if spec.delete else 'found, and none removed'}.")
    return [{"kind": each.kind, "name": each.name, "why": each.why} for each in found]


def _why_orphaned(record: JobRecord, ask: Ask) -> str | None:
    origin, (task, run) = record.origin, ask(record.origin)
    what = f"{origin.dag_id}.{origin.task_id} of {origin.run_id}"
    if record.sensor and ask(record.sensor).task not in _TASK_IS_OVER:
        return None
    if run is None:
        return f"Airflow no longer has the run of {what}"
    if task not in _TASK_IS_OVER or (record.work.detached and task == "success" and run not in _RUN_IS_OVER):
        return None
    return f"{what} {f'is {task}' if task else 'was cleared'}, and its DAG run is {run}"


def _orphan(site: Site, record: JobRecord, ask: Ask) -> Finding | None:
    why = _why_orphaned(record, ask) if record.phase != Phase.ENDED else None

    def remove() -> None:
        # A try may have taken it over since.
        if _why_orphaned(record, ask):
            end(
                Job(site, record.name), Failure.of(JobInterrupted, f"A sweep cancelled the job: {why}."), record.watcher
            )

    return Finding("job", record.name, why, remove) if why else None


def _leftover(site: Site, launch: str, is_board: bool, record: JobRecord) -> Iterator[Finding]:
    """A launch's name is never used again, so what is over for its job stays so."""
    backend = site.backend

    def remove() -> None:
        backend.cancel(launch)
        deadline = time.monotonic() + 60
        while not backend.observe(launch).gone:
            if time.monotonic() > deadline:
                raise Unavailable(f"{launch} was told to stop, and has not.")
            time.sleep(min(site.poll_interval, 1))
        backend.remove(launch)

    if is_board and record.phase == Phase.ENDED and backend.observe(launch).gone:
        yield Finding("launch", launch, f"the TensorBoard of job {record.name} has ended", remove)
    elif not is_board and (record.phase == Phase.ENDED or record.launch != launch):
        yield Finding("launch", launch, f"its attempt of job {record.name} is over", remove)


def _removed(finding: Finding) -> bool:
    try:
        finding.remove()
    except (TfsubError, OSError) as error:
        log.warning("%s stays: %s", finding.name, error)
        return False
    return True
