"""How often a replica asks a remote workspace whether its job has failed."""

from types import SimpleNamespace

import pytest

from airflow_tfsub.remote.agent.base import StopReplica
from airflow_tfsub.remote.agent.job import peers
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.plan import PathPlan, Plan, RolePlan
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS


@pytest.mark.parametrize(
    ("replicas", "staged", "may_be_slow"),
    [(1, True, True), (1, False, False), (2, True, False)],
    ids=["alone", "alone, writing checkpoints directly", "with a peer"],
)
def test_only_a_replica_that_can_harm_no_successor_notices_a_failure_late(
    tmp_path, monkeypatch, replicas, staged, may_be_slow
):
    now = 0
    monkeypatch.setattr(peers, "time", SimpleNamespace(monotonic=lambda: now))
    paths = {"checkpoint_path": PathPlan("s3://bucket/checkpoints", staged)}
    plan = Plan(str(tmp_path), {"worker": RolePlan(replicas, "true", {}, 64)}, shared=False, paths=paths)
    watcher = peers.Peers(plan, LaunchDir(FileStore(), str(tmp_path)), "worker", 0)
    watcher.check(is_running=True)
    (tmp_path / "failed").touch()
    now = TIMEOUTS.peer_failure
    if may_be_slow:
        watcher.check(is_running=True)
        now = peers.ALONE_SECONDS
    with pytest.raises(StopReplica):
        watcher.check(is_running=True)
