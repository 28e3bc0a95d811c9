"""Real TensorFlow under every strategy."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from airflow_tfsub import errors
from airflow_tfsub.models.saved_model import check_model
from tests.harness.support import CUSTOM_LOOP, DIGITS_COMMAND, SCRIPTS, eventually

FIT = "python keras_fit.py %input_path% %checkpoint_path% %log_dir% %saved_model_path%"


def line_of(run, replica, start):
    return [line for line in run.said(replica) if line.startswith(start)][-1].removeprefix(start)


@pytest.mark.slow
def test_one_plain_worker(jobs, digits):
    run = jobs.run(code=CUSTOM_LOOP, command=DIGITS_COMMAND, input_path=digits)
    assert run.result["metrics"]["accuracy"] >= 0.95


def test_a_custom_loop_trains_on_two_workers_whatever_the_proxy_variables_say(jobs, digits, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    run = jobs.run(code=CUSTOM_LOOP, command=DIGITS_COMMAND, input_path=digits, workers=2, timeout=200)
    assert run.result["metrics"]["accuracy"] >= 0.95
    assert line_of(run, "worker-0", "Epoch 12") == line_of(run, "worker-1", "Epoch 12")
    assert f"{run.result['metrics']['loss']:.4f}" in line_of(run, "worker-0", "Epoch 12")


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "staging"), [("worker-1", "auto"), ("worker-0", "copy")])
def test_after_a_worker_is_killed_all_resume_from_one_checkpoint(jobs, digits, victim, staging):
    command = f"{DIGITS_COMMAND} --pause 0.5"
    run = jobs.start(code=CUSTOM_LOOP, command=command, input_path=digits, workers=2, max_restarts=1, staging=staging)
    os.kill(run.until("[worker-1] Epoch 4/").report(victim).pid, signal.SIGKILL)
    assert run.wait().result["attempts"] == 2
    assert re.search(rf"start again\.\n{victim} on \S+ was killed by SIGKILL", run.log)
    resumed = {line_of(run, replica, "Resuming after epoch ") for replica in ("worker-0", "worker-1")}
    assert len(resumed) == 1
    assert int(resumed.pop()) >= 3
    assert run.result["metrics"]["accuracy"] >= 0.95


@pytest.mark.slow
def test_the_error_leads_with_the_killed_worker_and_not_the_peer_that_died_of_it(jobs, digits):
    run = jobs.start(code=CUSTOM_LOOP, command=f"{DIGITS_COMMAND} --epochs 100000", input_path=digits, workers=2)
    os.kill(run.until("[worker-1] Epoch 2/").report("worker-1").pid, signal.SIGKILL)
    eventually(lambda: not jobs.processes())
    with pytest.raises(errors.ReplicaFailed, match=r"(?s)^worker-1 .*SIGKILL.*After it, worker-0 failed too"):
        run.wait()


@pytest.mark.slow
@pytest.mark.parametrize("legacy_keras", [True, False])
def test_fit_under_a_strategy_resumes_and_keeps_its_progress_bars_short(jobs, digits, legacy_keras):
    arguments = {"code": SCRIPTS, "command": f"{FIT} 0.5", "input_path": digits, "legacy_keras": legacy_keras}
    run = jobs.start(chief=1, workers=1, max_restarts=1, **arguments)
    os.kill(run.until("[worker-0] Epoch 4/8").report("worker-0").pid, signal.SIGKILL)
    run.wait()
    assert run.said("chief-0").count("Epoch 1/8") == 1
    assert len([line for line in run.said("chief-0") if "/22 " in line]) <= 14
    assert line_of(run, "chief-0", "weights") == line_of(run, "worker-0", "weights")
    assert run.result["metrics"]["accuracy"] > 0.9
    assert "serving_default" in check_model(jobs.cluster.workspace.store, run.result["saved_model_path"])


@pytest.mark.slow
def test_keras_3_fit_with_parameter_servers_is_offered_legacy_keras(jobs):
    script = """
        import tensorflow as tf
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if ME != "chief-0": tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, 0, "grpc").join()
        with tf.distribute.ParameterServerStrategy(resolver).scope():
            model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        model.fit(tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])).repeat(), steps_per_epoch=2)
    """
    with pytest.raises(errors.ScriptCannotRun, match="legacy_keras=True"):
        jobs.run(script, chief=1, workers=1, ps=1)


def test_parameter_servers_and_workers_are_stopped_and_an_evaluator_scores_the_last_checkpoint(jobs, digits):
    command = "python parameter_server.py %input_path% %checkpoint_path% %saved_model_path%"
    roles = {"chief": 1, "workers": 2, "ps": 1, "evaluator": 1, "evaluator_grace": 10}
    run = jobs.run(code=SCRIPTS, command=command, input_path=digits, **roles)
    assert json.loads(line_of(run, "chief-0", "trained"))["accuracy"] > 0.85
    assert line_of(run, "evaluator-0", "evaluated") == line_of(run, "chief-0", "trained")
    assert check_model(jobs.cluster.workspace.store, run.result["saved_model_path"])
    jobs.assert_nothing_runs()


@pytest.mark.slow
def test_a_compat_v1_script_learns_its_cluster_from_flags(jobs, digits):
    flags = " ".join(f"--{name}=%{name}%" for name in ("ps_hosts", "worker_hosts", "job_name", "task_index"))
    command = f"python between_graph.py {flags} --data %input_path% --checkpoints %checkpoint_path%"
    run = jobs.run(code=SCRIPTS, command=command, input_path=digits, workers=2, ps=1)
    steps, accuracies = zip(*(line_of(run, f"worker-{i}", "step ").split(" accuracy ") for i in (0, 1)), strict=True)
    assert max(map(int, steps)) > 100, "the workers share no variables"
    assert min(map(float, accuracies)) > 0.85
    assert list(Path(run.result["checkpoint_path"]).glob("model-*.index"))
    jobs.assert_nothing_runs()


@pytest.mark.parametrize(
    ("line", "kind", "cure"),
    [
        ("tf.io.read_file('hdfs://namenode/data')", errors.ScriptCannotRun, "TensorFlow cannot open hdfs:// paths"),
        ("tf.ones([1 << 20, 1 << 20, 1 << 10])", errors.OutOfMemory, "Raise memory"),
    ],
)
def test_tensorflows_own_errors_get_their_cure(jobs, line, kind, cure):
    with pytest.raises(kind, match=cure):
        jobs.run(f"import tensorflow as tf\n{line}")
