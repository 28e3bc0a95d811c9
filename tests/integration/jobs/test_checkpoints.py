"""Checkpoints in a format that tells nothing about itself, written by scripts that die at the worst moment."""

import dataclasses

import pytest

from airflow_tfsub import errors
from airflow_tfsub.backends.status import LaunchStatus, State
from airflow_tfsub.jobs.identity import TaskTry
from airflow_tfsub.storage.records import Failure
from tests.harness.support import Jobs

START = """
weights = path("checkpoint_path") / "weights"
if ATTEMPT == 2: print("found", weights.read_text()); sys.exit()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if ME != E["WRITER"]: time.sleep(600)
weights.write_text("whole")
while not list(pathlib.Path(E["JOBS"]).glob("*/snapshots/1/*.json")): time.sleep(0.05)
file = open(weights, "w"); file.write("ha"); file.flush()
"""
KILLED = "time.sleep(4); os.kill(os.getpid(), signal.SIGKILL)"
SLOW_TO_DIE = "import atexit; atexit.register(time.sleep, 5); file.close(); raise OSError('disk full')"


def start(jobs, ending, writer="worker-0", **arguments):
    env = {"JOBS": jobs.cluster.workspace.jobs, "WRITER": writer}
    return jobs.start(START + ending, workers=2, max_restarts=1, env=env, **arguments)


@pytest.mark.parametrize(
    ("ending", "arguments"),
    [
        pytest.param(KILLED, {}, id="killed"),
        pytest.param(KILLED, {"staging": "copy"}, id="staged"),
        pytest.param(KILLED, {"checkpoint_path": "own"}, id="own folder", marks=pytest.mark.slow),
        pytest.param(KILLED, {"writer": "worker-1"}, id="written by a peer", marks=pytest.mark.slow),
        pytest.param(SLOW_TO_DIE, {}, id="slow to die", marks=pytest.mark.slow),
        pytest.param(SLOW_TO_DIE, {"writer": "worker-1"}, id="a peer slow to die", marks=pytest.mark.slow),
    ],
)
def test_a_script_that_dies_in_mid_write_resumes_from_the_file_before(jobs, ending, arguments):
    run = start(jobs, ending, **arguments).wait()
    assert run.said("worker-0")[-1] == run.said("worker-1")[-1] == "found whole"


def test_the_users_own_folder_is_one_jobs_at_a_time_and_is_whole_for_the_next(jobs):
    first = start(jobs, 'print("writing"); time.sleep(600)', checkpoint_path="own").until("writing")
    read = 'print((path("checkpoint_path") / "weights").read_text())'
    with pytest.raises(errors.JobFailed, match=f"checkpoint_path: job {first.job.name} is using"):
        jobs.run(read, checkpoint_path="own")
    first.job.cancel(Failure.of(errors.JobInterrupted, "cleared"))
    assert jobs.run(read, checkpoint_path="own").said("worker-0") == ["whole"]


def test_a_job_on_another_cluster_keeps_its_folder_though_this_one_does_not_know_it(jobs, monkeypatch):
    near, far = (Jobs(dataclasses.replace(jobs.cluster, conn_id=name), jobs.folder) for name in ("near", "far"))
    first = far.start(command="sleep 600", checkpoint_path="own")
    with monkeypatch.context() as patch:
        patch.setattr(jobs.cluster.backend, "describe", lambda _: LaunchStatus(State.MISSING))
        with pytest.raises(errors.JobFailed, match=f"checkpoint_path: job {first.job.name} is using"):
            near.run(command="true", checkpoint_path="own")


@pytest.mark.parametrize("staging", ["auto", "copy"])
def test_what_the_users_own_folder_holds_is_started_from_and_added_to(jobs, staging):
    (jobs.folder / "own").mkdir()
    (jobs.folder / "own" / "pretrained").write_text("1")
    script = """
        if ATTEMPT == 1: sys.exit(1)
        (path("checkpoint_path") / "tuned").write_text((path("checkpoint_path") / "pretrained").read_text() + "2")
    """
    jobs.run(script, checkpoint_path="own", staging=staging, max_restarts=1)
    assert {file.name: file.read_text() for file in (jobs.folder / "own").iterdir()} == {
        "pretrained": "1",
        "tuned": "12",
    }


def test_a_retry_does_not_roll_back_what_another_job_has_saved_since(jobs):
    script = """
        weights = path("checkpoint_path") / "weights"
        print(weights.exists() and weights.read_text())
        weights.write_text(E["WHO"])
        sys.exit(E["WHO"] == "first")
    """
    shared = {"checkpoint_path": "own", "run_id": "a"}
    with pytest.raises(errors.ReplicaFailed):
        jobs.run(script, env={"WHO": "first"}, this_try=TaskTry("a", 1, 1, 1), **shared)
    jobs.run(script, env={"WHO": "other"}, checkpoint_path="own")
    assert jobs.run(script, env={"WHO": "retry"}, this_try=TaskTry("b", 2, 1, 1), **shared).said("worker-0") == [
        "other"
    ]


def test_a_staged_folder_of_the_users_own_follows_the_training_and_loses_what_the_script_deletes(jobs):
    own, arguments = jobs.folder / "own", {"checkpoint_path": "own", "staging": "copy"}
    first = jobs.start('(path("checkpoint_path") / "backup").write_text("epoch 3"); time.sleep(600)', **arguments)
    first.until((own / "backup").exists).job.cancel(Failure.of(errors.JobInterrupted, "cleared"))
    script = """
        print((path("checkpoint_path") / "backup").read_text())
        (path("checkpoint_path") / "backup").rename(path("checkpoint_path") / "final")
    """
    assert jobs.run(script, **arguments).said("worker-0") == ["epoch 3"]
    assert [file.name for file in own.iterdir()] == ["final"]
