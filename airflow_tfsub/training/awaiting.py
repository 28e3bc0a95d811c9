"""Which replicas a job waits for. Parameter servers and evaluators never exit, so they are released."""

from __future__ import annotations

from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.training.record import Work
from airflow_tfsub.training.view import Replica

# For workers that end by themselves just after the chief, as those of TensorFlow 1 do.
WORKER_GRACE_SECONDS = 3.0
# TFJob calls a manifest's job done with its leader. The other workers have this long to end too, or to fail.
STRAGGLER_SECONDS = 60.0


def awaited_roles(spec: JobSpec) -> dict[str, tuple[list[str], float]]:
    """For each role that is released: the roles that must have ended well, and the seconds that it gets after that."""
    roles = spec.roles()
    trainers: list[str] = [name for name in ("chief", "worker") if name in roles]
    awaits = {"ps": (trainers, 0.0), "evaluator": (trainers, spec.evaluator_grace)}
    if "chief" in roles and "ps" in roles:
        # Under ParameterServerStrategy workers serve until they are stopped.
        awaits["worker"] = (["chief"], WORKER_GRACE_SECONDS)
    return awaits


def is_done(work: Work, replicas: list[Replica], now: float) -> bool:
    """Agents that share a workspace release themselves. For others it is decided here."""
    left = [replica for replica in replicas if not replica.succeeded]
    if not left or work.reporting or any(replica.failed for replica in left):
        return not left
    graces = {role: grace for role, (_, grace) in awaited_roles(work.spec).items()}
    leader, manifest = replicas[0], work.spec.manifest
    if (
        manifest
        and not work.bundles.agent
        and (leader.name == "chief-0" or not manifest.job["spec"].get("successPolicy"))
    ):
        graces.setdefault("worker", STRAGGLER_SECONDS)
    waits = [graces.get(replica.name.rpartition("-")[0]) for replica in left]
    if leader in left or None in waits:
        return False
    deciders = [each for each in replicas if each is leader or each.name.rpartition("-")[0] not in graces]
    ended = max((each.report.ended_at or 0) for each in deciders if each.report)
    return all(not wait or now >= ended + wait for wait in waits)
