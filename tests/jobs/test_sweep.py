"""What a sweep takes and spares. tests/airflow_tasks has it with a real Airflow's answers."""

import dataclasses
import os
import time
from pathlib import Path

import pytest

from airflow_tfsub.errors import JobInterrupted, ReplicaFailed, Unavailable
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.sweep import SweepSpec
from airflow_tfsub.training.identity import Try
from airflow_tfsub.training.submission import take_over
from airflow_tfsub.upkeep.sweep import States, sweep
from tests.release.support import OWN_COMMAND, factor, publish_factor, serve
from tests.support import DIGITS, eventually


def swept(site, ask, **arguments):
    return sorted(each["name"] for each in sweep(site, "test", SweepSpec.parse(arguments), ask, print))


def change(run, origin=None, **work):
    def changed(record):
        own = dataclasses.replace(record.origin, **(origin or {}))
        return record.but(origin=own, work=dataclasses.replace(record.work, **work))

    run.job.revisions.update(changed)


def test_only_this_deployments_jobs_whose_tasks_are_over_are_listed_and_go_only_when_told(site, jobs):
    site = site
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
    runs["awaited"].job.revisions.update(lambda record: record.but(sensor=sensor))
    change(runs["theirs"], {"deployment": "another"})
    change(runs["by-hand"], {"dag_id": None})
    change(runs["there"], conn_type="kubernetes")
    [endpoint] = serve(site, publish_factor(site, 2), **OWN_COMMAND)["endpoints"]
    orphans, everything = sorted(runs[name].job.name for name in dead), set(site.backend.launches())

    def all_but_one(origin):
        if origin.run_id == "retrying":
            raise Unavailable("no answer")
        return (dead | spared)[origin.run_id]

    with pytest.raises(Unavailable):
        swept(site, all_but_one, delete=True)
    assert swept(site, lambda origin: (dead | spared)[origin.run_id]) == orphans
    assert not any(site.backend.observe(launch).gone for launch in everything)
    assert swept(site, lambda origin: (dead | spared)[origin.run_id], delete=True) == orphans
    assert everything - set(site.backend.launches()) == {runs[name].job.load().launch for name in dead}
    assert factor(endpoint) == 2
    with pytest.raises(JobInterrupted, match=r"A sweep cancelled the job: dag.train of cleared was cleared"):
        runs["cleared"].wait()


def test_an_orphan_that_has_finished_is_published_and_one_that_a_try_takes_over_meanwhile_is_spared(site, jobs):
    done = jobs.start(command="touch %output_path%/rows", output_path="out", run_id="done")
    adopted = jobs.start(command="sleep 600", this_try=Try("first"))
    eventually(lambda: site.backend.observe(done.job.load().launch).gone)

    def ask(_):
        take_over(adopted.job, Try("second"), None)
        return States("failed", "failed")

    assert len(swept(site, ask, delete=True)) == 2
    assert ((jobs.folder / "out" / "rows").exists(), done.job.load().status) == (True, "succeeded")
    assert list(site.backend.launches()) == [adopted.job.load().launch]


def test_a_launch_that_its_job_could_not_clear_away_is(site, jobs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(site.backend, "remove", lambda _: None)
        launch = jobs.run(command="true").job.load().launch
    assert (swept(site, None, delete=True), site.backend.launches()) == ([launch], {})


def test_only_staging_files_that_nothing_has_used_for_long_expire(site, jobs):
    old, recent = jobs.start('(path("checkpoint_path") / "log.csv").write_text("1"); sys.exit(1)'), jobs.run("pass")
    with pytest.raises(ReplicaFailed):
        old.wait()
    snapshots = Path(site.workspace.jobs, old.job.name, "snapshots")
    snapshots.mkdir(exist_ok=True)
    served = serve(site, publish_factor(site, 2), **OWN_COMMAND)
    long_ago = time.time() - 31 * 86_400
    old.job.revisions.update(lambda record: record.but(since=long_ago))
    for file in Path(site.workspace.uri).rglob("*"):
        os.utime(file, (long_ago, long_ago))
    assert swept(site, None, days=32) == []
    assert swept(site, None, delete=True) == [old.job.load().work.bundles.code, str(snapshots)]
    assert (snapshots.exists(), Path(recent.job.load().work.bundles.code).exists()) == (False, True)
    assert Service(site, "m").poll(None) == served


def test_an_old_bundle_that_a_starting_job_takes_up_during_a_sweep_stays(site, jobs):
    job = {"command": "true", "code": str(DIGITS)}
    code, long_ago = jobs.prepare(**job).bundles.code, time.time() - 31 * 86_400
    os.utime(code, (long_ago, long_ago))
    found = sweep(site, "ours", SweepSpec(delete=True), None, lambda _: jobs.prepare(**job))
    assert ([each["name"] for each in found], Path(code).exists(), swept(site, None)) == ([code], True, [])
