"""Jobs whose processes are all there, and that do nothing."""

import os
import signal

import psutil
import pytest

from airflow_tfsub import errors
from airflow_tfsub.backends.site import BACKENDS
from airflow_tfsub.training import liveness
from tests.contract.conftest import on
from tests.support import eventually

pytestmark = [pytest.mark.backend, pytest.mark.slow, pytest.mark.parametrize("site", on(*BACKENDS), indirect=True)]


def test_a_hang_restarts_the_job_and_then_fails_it_but_one_replicas_output_is_enough(site, jobs):
    script = """
        for _ in range(25 if (ME, ATTEMPT) == ("worker-1", 1) else 0):
            print("at work"); time.sleep(1)
        print("hangs"); time.sleep(600)
    """
    run = jobs.start(script, workers=2, stall_timeout=4, max_restarts=1)
    with pytest.raises(errors.JobStalled, match=r"No replica has written any output for 4 s \(stall_timeout\)"):
        run.wait()
    assert (run.said("worker-1").count("at work"), run.job.load().attempt) == (25, 2)
    assert not site.backend.launches()


def test_a_frozen_replica_restarts_the_gang_and_what_it_writes_later_spoils_nothing(site, jobs, monkeypatch):
    monkeypatch.setattr(liveness, "OLD_SECONDS", 1)
    monkeypatch.setattr(liveness, "SILENT_SECONDS", 10 if site.backend.one_machine else 25)
    script = """
        print("up")
        if ATTEMPT == 1: time.sleep(600)
        (path("output_path") / ME).write_text(str(ATTEMPT))
    """
    run = jobs.start(script, workers=2, max_restarts=1, env={"TEST": str(jobs.folder)}).until("[worker-1] up")
    marks = {"TEST": str(jobs.folder), "TFSUB_TASK_INDEX": "1"}
    found = [each for each in psutil.process_iter(["environ"]) if marks.items() <= (each.info["environ"] or {}).items()]
    if not found:
        pytest.skip("an outside cluster's processes are out of reach")
    agent = next(each for each in found[0].parents() if any(word.endswith(".pyz") for word in each.cmdline()))
    for each in (agent, *found):
        os.kill(each.pid, signal.SIGSTOP)
    output = run.wait().result["output_path"]
    assert "has sent no heartbeat for" in run.log.partition("worker-1 on")[2]
    if agent.is_running():
        agent.resume()
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in (agent, *found)), 60)
    assert [site.workspace.store.read(f"{output}/worker-{index}") for index in (0, 1)] == [b"2", b"2"]
