import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_tfsub.errors import ReplicaFailed
from airflow_tfsub.jobs.ended_index import recent_jobs
from airflow_tfsub.jobs.identity import TaskTry
from airflow_tfsub.jobs.record import record_of
from airflow_tfsub.maintenance.sweep import sweep
from airflow_tfsub.spec.sweep import SweepSpec
from tests.harness.serving import OWN_COMMAND, ROW, publish, publish_factor, serve
from tests.harness.support import TOKEN, eventually, processes

TFSUB = Path(sys.executable).with_name("tfsub")


class Cli:
    def __init__(self, cluster, folder):
        self.folder = folder
        self.env = {
            **os.environ,
            "AIRFLOW_HOME": str(folder / "home"),
            "AIRFLOW__TFSUB__WORKSPACE": cluster.workspace.uri,
        }

    def job(self, command, **more):
        (self.folder / "my job.yaml").write_text(json.dumps({"command": command, "resources": "memory=1G", **more}))
        return "my job.yaml"

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell's background job ignores SIGINT, and so would the command.
        argv = ["env", "--default-signal=INT", TFSUB, *arguments]
        return subprocess.Popen(argv, env=self.env, cwd=self.folder, **pipes)

    def __call__(self, *arguments, code=0):
        process = self.start(*arguments)
        out, err = process.communicate()
        assert process.returncode == code, err
        return err if code and not out else out

    def listed(self, kind="jobs"):
        return json.loads(self("jobs", "--json"))[kind]


@pytest.fixture
def tfsub(cluster, tmp_path):
    return Cli(cluster, tmp_path)


def read_until(process, text):
    assert any(text in line for line in process.stdout)


def test_run_prints_the_result_and_its_logs_can_be_read_again(tfsub):
    result = json.loads(tfsub("run", tfsub.job("echo I am %task_index%", workers=2), "--json"))
    assert tfsub("logs", result["job"]) == "[worker-0] I am 0\n[worker-1] I am 1\n"
    assert tfsub("logs", result["job"], "--replica", "worker-1") == "[worker-1] I am 1\n"
    assert re.search(rf"{result['job']} +succeeded", tfsub("jobs"))
    assert "had succeeded" in tfsub("kill", result["job"])
    assert not (tfsub.folder / "home").exists(), "Airflow was imported"


def test_a_failed_job_exits_1(tfsub):
    answer = json.loads(tfsub("run", tfsub.job("exit 4"), "--json", code=1))
    assert (answer["error"], "code 4" in answer["message"]) == ("ReplicaFailed", True)


def test_bad_input_exits_2(tfsub):
    assert 'Did you mean "workers"' in tfsub("run", tfsub.job("true", worker=2), code=2)
    assert "cannot read absent.yaml" in tfsub("render", "absent.yaml", code=2)
    assert 'no "slurm"' in tfsub("render", tfsub.job("true"), "--backend", "slurm", code=2)
    assert "`tfsub jobs` lists them" in tfsub("kill", "..", code=2)
    assert 'no connection "absent"' in tfsub("jobs", "--conn", "absent", code=2)


def test_render_gives_the_request_that_run_sends_and_touches_nothing(tfsub, cluster):
    job = tfsub.job("echo up; sleep 600", ps=1, code=".")
    rendered = tfsub("render", job)
    assert not Path(cluster.workspace.uri).exists()
    with tfsub.start("run", job) as running:
        read_until(running, "] up")
        sent = next(Path(cluster.workspace.uri).glob("local/launches/*/request.json")).read_text()
        running.terminate()
    name = r"my-job-[0-9a-f]{10}-\w+"
    assert json.loads(re.sub(name, "NAME", rendered)) == json.loads(re.sub(name, "NAME", sent))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_run_cancels_the_job(tfsub, jobs, number):
    with tfsub.start("run", tfsub.job("echo up; sleep 600")) as running:
        read_until(running, "] up")
        running.send_signal(number)
        assert running.wait() == 1
    jobs.assert_nothing_runs()


def test_a_job_outlives_its_submitter_and_is_found_followed_and_killed(tfsub, jobs):
    with tfsub.start("run", tfsub.job("echo up; sleep 600")) as running:
        read_until(running, "] up")
        running.kill()
    eventually(lambda: tfsub.listed()[0]["status"] == "running")
    [job] = tfsub.listed()
    with tfsub.start("logs", job["name"], "--follow") as following:
        read_until(following, "[worker-0] up")
        assert "is killed" in tfsub("kill", job["name"])
        assert following.wait() == 0
    jobs.assert_nothing_runs()
    assert tfsub.listed()[0]["status"] == "failed"


def test_jobs_lists_the_newest_and_a_resumed_one_and_reads_no_older_record(tfsub, jobs, cluster, tmp_path):
    line, workspace = f"test -e {tmp_path}/again; sleep 600", cluster.workspace
    with pytest.raises(ReplicaFailed):
        (failed := jobs.start(command=line, run_id="run", this_try=TaskTry("first", 1, 1))).wait()
    record = failed.job.load()
    copies = [record.replace(name=f"copy-{number}", created=record.created + number) for number in range(1, 24)]
    for copy in copies:
        record_of(workspace, copy.name).save(copy)
    newest = [copy.name for copy in reversed(copies)][:20]
    assert [job["name"] for job in tfsub.listed()] == newest
    sweep(cluster, "none", SweepSpec(delete=True), None, print)
    (tmp_path / "again").touch()
    jobs.start(command=line, run_id="run", this_try=TaskTry("second", 2, 1))
    assert set(recent_jobs(cluster, 20)) == {*newest, record.name}
    assert [job["name"] for job in tfsub.listed()] == [*newest, record.name]
    assert len(json.loads(tfsub("jobs", "--all", "--json"))["jobs"]) == 24


def test_models_shows_the_newest_versions_and_the_served_one(tfsub, cluster):
    serve(cluster, publish_factor(cluster, 1), **OWN_COMMAND)
    for factor in range(2, 24):
        publish_factor(cluster, factor)
    shown, every = (list(map(int, re.findall(r"(?m)^m +(\d+)", tfsub("models", *flag)))) for flag in ([], ["--all"]))
    assert (shown, every) == ([*range(23, 3, -1), 1], list(range(23, 0, -1)))
    assert ("--all lists every one" in tfsub("models"), len(json.loads(tfsub("models", "--json")))) == (True, 23)


def test_kill_does_not_throw_away_a_job_that_has_finished(tfsub, jobs):
    name = jobs.start('(path("output_path") / "rows").touch()', output_path="out").job.name
    eventually(lambda: not jobs.processes())
    assert "had succeeded" in tfsub("kill", name)
    assert (jobs.folder / "out" / "rows").exists()


def test_a_service_is_listed_read_and_stopped(tfsub, cluster, made):
    endpoints = serve(cluster, publish(cluster, made / "double"), server="builtin")["endpoints"]
    assert tfsub.listed("services") == [{"name": "m", "status": "serving", "version": 1, "endpoints": endpoints}]
    assert "[server-0] m version 1 is in service" in tfsub("logs", "m")
    tfsub("kill", "m")
    assert tfsub.listed("services")[0]["status"] == "stopped"
    eventually(lambda: not processes(cluster.workspace.uri), 10)


def test_a_service_is_called_by_name_and_comes_back_at_its_address_after_a_stop_or_a_kill(cluster, tfsub):
    given = {**OWN_COMMAND, "auth": "token", "env": {"WORD": "a-long-value"}}
    [url] = serve(cluster, publish_factor(cluster, 2), **given)["endpoints"]
    assert tfsub("endpoints", "m", "--token") == f"{TOKEN}\n"
    assert json.loads(tfsub("predict", "m", json.dumps(ROW))) == {"predictions": [[2, 2]]}
    assert "neither JSON nor a file" in tfsub("predict", "m", "absent.json", code=2)
    assert "it is not JSON" in tfsub("predict", "m", "{'instances': []}", code=2)

    for each in processes(cluster.workspace.uri):
        each.kill()
    eventually(lambda: tfsub.listed("services")[0]["status"] == "not answering")
    assert "not answering. `tfsub start m` brings it back" in tfsub("endpoints", "m", code=1)
    assert "`tfsub start m`" in tfsub.start("jobs").communicate()[1]
    assert url in tfsub("start", "m")

    tfsub("stop", "m")
    assert "is stopped. `tfsub start m`" in tfsub("predict", "m", "{}", code=1)
    assert "add --env WORD" in tfsub("start", "m", code=2)
    tfsub.env["WORD"] = "another-value"
    assert url in tfsub("start", "m", "--env", "WORD")
    assert "another-value" in {each.environ().get("WORD") for each in processes(cluster.workspace.uri)}
    (tfsub.folder / "request.json").write_text(json.dumps(ROW), "utf-16")
    assert json.loads(tfsub("predict", "m", "request.json")) == {"predictions": [[2, 2]]}


def test_the_doctor_exits_1_with_a_cure(tfsub):
    assert re.search(r"ok +python +Replicas get Python 3.*TensorFlow 2.*\nok +workspace", tfsub("doctor"))
    tfsub.env["AIRFLOW__TFSUB__WORKSPACE"] = "/proc/absent"
    assert re.search("FAILED +workspace +/proc/absent cannot be written.* set another", tfsub("doctor", code=1))


def test_a_terminal_shows_progress_and_a_pipe_gets_only_the_result(tfsub):
    ours, theirs = pty.openpty()
    argv = [TFSUB, "run", "--json", tfsub.job(f"echo [up]; until [ -e {tfsub.folder}/go ]; do sleep 0.1; done")]
    env, shown = {**tfsub.env, "TERM": "xterm"}, b""
    with subprocess.Popen(argv, env=env, cwd=tfsub.folder, stdout=subprocess.PIPE, stderr=theirs) as running:
        while not (re.search(rb"attempt 1: running \S*0:00:0", shown) and b"[worker-0] [up]" in shown):
            shown += os.read(ours, 1000)
        (tfsub.folder / "go").touch()
        assert json.load(running.stdout)["attempts"] == 1
