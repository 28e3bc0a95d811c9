"""What a sweep takes and spares. tests/e2e has it with a real Airflow's answers."""

import dataclasses
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_tfsub.backends.interfaces import Timing
from airflow_tfsub.bundle.bundle_store import parts_of
from airflow_tfsub.errors import JobInterrupted, ReplicaFailed, Unavailable
from airflow_tfsub.jobs import lease
from airflow_tfsub.jobs.identity import TaskTry
from airflow_tfsub.jobs.monitor import JobMonitor
from airflow_tfsub.jobs.submission import take_over
from airflow_tfsub.maintenance.sweep import States, sweep
from airflow_tfsub.release.export import export_model
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.spec.sweep import SweepSpec
from tests.harness.serving import OWN_COMMAND, factor, publish_factor, serve
from tests.harness.support import DIGITS, eventually


def swept(cluster, ask, **arguments):
    return sorted(each["name"] for each in sweep(cluster, "test", SweepSpec.parse(arguments), ask, print))


def change(run, origin=None, **work):
    def changed(record):
        own = dataclasses.replace(record.origin, **(origin or {}))
        return record.replace(origin=own, work=dataclasses.replace(record.work, **work))

    run.job.revisions.update(changed)


def test_only_this_deployments_jobs_whose_tasks_are_over_are_listed_and_go_only_when_told(cluster, jobs):
    cluster = cluster
    dead = {"failed": States("failed", "running"), "cleared": States(None, "queued"), "deleted": States(None, None)}
    dead |= {"marked": States("success", "running"), "detached-over": States("success", "failed")}
    spared = {"deferred": States("deferred", "running"), "retrying": States("up_for_retry", "running")}
    spared |= {
        "detached": States("success", "running"),
        **dict.fromkeys(["theirs", "by-hand", "there", "awaited"], dead["failed"]),
    }
    runs = {name: jobs.start(command="sleep 600", run_id=name) for name in dead | spared}
    for name in ("detached", "detached-over"):
        change(runs[name], detached=True)
    sensor = runs["deferred"].job.load().origin
    runs["awaited"].job.revisions.update(lambda record: record.replace(sensor=sensor))
    change(runs["theirs"], {"deployment": "another"})
    change(runs["by-hand"], {"dag_id": None})
    change(runs["there"], conn_type="kubernetes")
    [endpoint] = serve(cluster, publish_factor(cluster, 2), **OWN_COMMAND)["endpoints"]
    orphans, everything = sorted(runs[name].job.name for name in dead), set(cluster.backend.list())

    def all_but_one(origin):
        if origin.run_id == "retrying":
            raise Unavailable("no answer")
        return (dead | spared)[origin.run_id]

    with pytest.raises(Unavailable):
        swept(cluster, all_but_one, delete=True)
    assert swept(cluster, lambda origin: (dead | spared)[origin.run_id]) == orphans
    assert not any(cluster.backend.describe(launch).gone for launch in everything)
    assert swept(cluster, lambda origin: (dead | spared)[origin.run_id], delete=True) == orphans
    assert everything - set(cluster.backend.list()) == {runs[name].job.load().launch for name in dead}
    assert factor(endpoint) == 2
    with pytest.raises(JobInterrupted, match=r"A sweep cancelled the job: dag.train of cleared was cleared"):
        runs["cleared"].wait()


def test_an_orphan_that_has_finished_is_published_and_one_that_a_try_takes_over_meanwhile_is_spared(cluster, jobs):
    done = jobs.start(command="touch %output_path%/rows", output_path="out", run_id="done")
    adopted = jobs.start(command="sleep 600", this_try=TaskTry("first"))
    eventually(lambda: cluster.backend.describe(done.job.load().launch).gone)

    def ask(_):
        take_over(adopted.job, TaskTry("second"), None)
        return States("failed", "failed")

    assert len(swept(cluster, ask, delete=True)) == 2
    assert ((jobs.folder / "out" / "rows").exists(), done.job.load().status) == (True, "succeeded")
    assert list(cluster.backend.list()) == [adopted.job.load().launch]


def test_a_launch_that_its_job_could_not_clear_away_is(cluster, jobs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cluster.backend, "delete", lambda _: None)
        launch = jobs.run(command="true").job.load().launch
    assert (swept(cluster, None, delete=True), cluster.backend.list()) == ([launch], {})


def test_only_staging_files_that_nothing_has_used_for_long_expire(cluster, jobs):
    old, recent = jobs.start('(path("checkpoint_path") / "log.csv").write_text("1"); sys.exit(1)'), jobs.run("pass")
    with pytest.raises(ReplicaFailed):
        old.wait()
    snapshots = Path(cluster.workspace.jobs, old.job.name, "snapshots")
    snapshots.mkdir(exist_ok=True)
    served = serve(cluster, publish_factor(cluster, 2), **OWN_COMMAND)
    long_ago = time.time() - 31 * 86_400
    old.job.revisions.update(lambda record: record.replace(since=long_ago))
    for file in Path(cluster.workspace.uri).rglob("*"):
        os.utime(file, (long_ago, long_ago))
    assert swept(cluster, None, days=32) == []
    assert swept(cluster, None, delete=True) == [old.job.load().work.bundles.code, str(snapshots)]
    assert (snapshots.exists(), Path(recent.job.load().work.bundles.code).exists()) == (False, True)
    # Its replica's report was aged too, and is new again with the next heartbeat.
    assert eventually(lambda: ServiceController(cluster, "m").poll(None)) == served


def test_an_old_bundle_that_a_starting_job_takes_up_during_a_sweep_stays(cluster, jobs):
    job = {"command": "true", "code": str(DIGITS)}
    code, long_ago = jobs.prepare(**job).bundles.code, time.time() - 31 * 86_400
    os.utime(code, (long_ago, long_ago))
    found = sweep(cluster, "ours", SweepSpec(delete=True), None, lambda _: jobs.prepare(**job))
    assert ([each["name"] for each in found], Path(code).exists(), swept(cluster, None)) == ([code], True, [])


def test_the_parts_of_large_code_stay_for_as_long_as_a_list_that_names_them(cluster, jobs, tmp_path):
    (tmp_path / "large").mkdir()
    (tmp_path / "large" / "weights").write_bytes(bytes(9 << 20))
    lists = []
    for text in ("old", "new"):
        (tmp_path / "large" / "notes").write_text(text)
        lists.append(jobs.prepare(command="true", code="large").bundles.code)
    (old, shared), (new, _) = (parts_of(cluster.workspace.store, each) for each in lists)
    for file in (lists[0], old, shared, new):
        os.utime(file, (time.time() - 31 * 86_400,) * 2)
    assert swept(cluster, None, delete=True) == [lists[0], old]
    os.remove(shared)
    assert jobs.run(command="cat notes; wc -c < weights", code="large").said("worker-0") == [f"new{9 << 20}"]


def test_a_copy_of_the_database_cancels_no_job_that_somebody_waits_for(cluster, jobs, monkeypatch):
    monkeypatch.setattr(lease, "SHORTEST_SECONDS", 3)
    monkeypatch.setattr(cluster.backend, "timing", Timing(poll_interval=0.1, max_idle_interval=0.1))
    names = ("awaited", "left", "rescheduled", "unknown-detached", "unknown-between-tries")
    awaited, left, rescheduled, detached, between = (jobs.start(command="sleep 600", run_id=name) for name in names)
    change(detached, detached=True)
    JobMonitor(rescheduled.job, print, interval=300).poll()
    for run in (awaited, left, between):
        run.until(lambda: True)

    def ask(origin):
        return States(None, None) if origin.run_id.startswith("unknown") else States("failed", "failed")

    with ThreadPoolExecutor() as pool:
        sweeping = pool.submit(swept, cluster, ask, delete=True)
        awaited.until(sweeping.done)
    assert sweeping.result() == [left.job.name]
    assert set(cluster.backend.list()) == {run.job.load().launch for run in (awaited, rescheduled, detached, between)}


def test_ended_jobs_go_only_with_an_age_and_not_while_something_needs_them(cluster, jobs):
    names = ("old", "by-hand", "recent", "theirs", "exported", "its-input", "run-goes-on", "read-by-live-job")
    runs = {name: jobs.run(command="head -c 50000 /dev/zero > %output_path%/rows", run_id=name) for name in names}
    change(runs["by-hand"], {"dag_id": None})
    change(runs["theirs"], {"deployment": "another"})
    for name in set(names) - {"recent"}:
        runs[name].job.revisions.update(lambda record: record.replace(since=time.time() - 8 * 86_400))
    trained = {**runs["exported"].result, "inputs": [runs["its-input"].result["output_path"]]}
    model = {**trained, "saved_model_path": trained["output_path"]}
    export_model(cluster, {"model": model, "name": "m", "format": "files"}, "/", {})
    jobs.start(command="sleep 600", input_path=runs["read-by-live-job"].result["output_path"], run_id="live")

    def ask(origin):
        return (
            States("running", "running") if origin.run_id in ("run-goes-on", "live") else States("success", "success")
        )

    before, lines = set(os.listdir(cluster.workspace.jobs)), []
    assert swept(cluster, ask, delete=True) == swept(cluster, ask, job_days=9, delete=True) == []
    found = sweep(cluster, "test", SweepSpec(job_days=7), ask, lines.append)
    assert [50_000 < each["bytes"] < 90_000 for each in found] == [True, True]
    assert (set(os.listdir(cluster.workspace.jobs)), " kB" in lines[0], " kB" in lines[-2]) == (before, True, True)
    swept(cluster, ask, job_days=7, delete=True)
    assert before - set(os.listdir(cluster.workspace.jobs)) == {runs[name].job.name for name in ("old", "by-hand")}
