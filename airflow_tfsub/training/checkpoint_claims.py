"""A `checkpoint_path` of the user's own is used by one job at a time, and is left whole for the next."""

from __future__ import annotations

import hashlib
import logging
import time

from airflow_tfsub.agent import snapshots
from airflow_tfsub.agent.store import join
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import JobFailed
from airflow_tfsub.storage.records import Revised, Revisions
from airflow_tfsub.training.paths import identity, snapshots_folder
from airflow_tfsub.training.record import JobRecord, Phase, record_of
from airflow_tfsub.training.view import look

log = logging.getLogger(__name__)


class Claim(Revised):
    job: str = ""
    launch: str = ""
    # When, and with which attempt, the job came to the path. What is older is not its to roll back.
    since: float = 0
    attempt: int = 1


def claim_checkpoints(site: Site, record: JobRecord) -> Claim:
    uri = record.work.spec.checkpoint_path
    if not uri:
        return Claim(since=record.created)
    key = hashlib.sha256(identity(uri).encode()).hexdigest()[:32]
    claims = Revisions(site.workspace.store, join(site.workspace.uri, "checkpoint_paths", key), Claim)
    # Anew for each launch, so that of a retry and another job only one gets it.
    while (claim := claims.load() or Claim()).launch != record.launch:
        if claim.job != record.name or claim.since < record.created:
            if claim.job not in ("", record.name) and (earlier := record_of(site.workspace, claim.job).load()):
                _take_from(site, earlier, claim, uri)
            claim = claim.but(job=record.name, since=time.time(), attempt=record.attempt)
        claims.save(claim.but(launch=record.launch))
    return claim


def _take_from(site: Site, earlier: JobRecord, claim: Claim, uri: str) -> None:
    ended = earlier.phase == Phase.ENDED
    unseen = earlier.phase == Phase.SUBMITTING or not site.is_same(earlier.work.conn_type, earlier.work.conn_id)
    if not ended and (unseen or not site.backend.observe(earlier.launch).gone):
        raise JobFailed(
            f"checkpoint_path: job {earlier.name} is using {uri}. Give each job a folder of its own, or leave "
            "checkpoint_path out."
        )
    folder = uri if site.backend.sees(uri) else None
    if (
        not folder
        or earlier.work.spec.staging == "copy"
        or all(each.succeeded for each in look(site, earlier).replicas)
    ):
        return
    store = site.workspace.store
    snapshot = snapshots.newest(store, snapshots_folder(site, earlier.name), range(claim.attempt, earlier.attempt + 1))
    # What was put there after that job's end is the user's doing.
    during = (claim.since, earlier.since if ended else time.time())
    if note := snapshots.roll_back(store, snapshot, folder, *during):
        log.warning("Job %s did not end well: %s", earlier.name, note)
