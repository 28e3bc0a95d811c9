"""Jobs in plain containers."""

import json
import re
import socket

import pytest

from airflow_tfsub import errors
from airflow_tfsub.release.export import export_model
from tests.harness.hadoop.settings import ADDRESSES, LABEL, SERVICE_DOMAIN, fqdn
from tests.harness.support import CUSTOM_LOOP, DIGITS_COMMAND, SCRIPTS, Jobs, eventually

pytestmark = pytest.mark.yarn
AWKWARD = [
    'a "b c" d',
    "it's $HOME ${USER} `id`",
    '{"a":{"b":1}} {{x}} <LOG_DIR> <CPS>',
    "a,b\\c",
    "one\ntwo",
    "žluť 日本",
    "",
]


@pytest.mark.slow
def test_two_jobs_train_at_once_on_one_node_or_on_two(jobs, yarn, data):
    apart = jobs.start(
        code=CUSTOM_LOOP, command=DIGITS_COMMAND, input_path=data, workers=2, yarn={"anti_affinity": True}
    )
    # More replicas than the cluster has nodes. Each listens where TF_CONFIG says, and calls all the others.
    script = """
        import socket
        config = json.loads(E["TF_CONFIG"])
        peers, me = [each.split(":") for each in config["cluster"]["worker"]], config["task"]["index"]
        server = socket.create_server(("", int(peers[me][1])), reuse_port=True)
        for host, port in peers:
            while socket.socket().connect_ex((host, int(port))): time.sleep(0.1)
        print(len([server.accept() for _ in peers]), "called")
    """
    together = jobs.start(script, workers=3, resources="memory=256M")
    assert apart.wait().result["metrics"]["accuracy"] >= 0.95
    assert apart.report("worker-0").host != apart.report("worker-1").host
    assert [together.wait().said(f"worker-{index}")[-1] for index in range(3)] == ["3 called"] * 3
    for run in (apart, together):
        yarn.assert_ended(run, "SUCCEEDED")
    first, second = yarn.application(apart), yarn.application(together)
    assert second["launchTime"] < first["finishedTime"]
    assert apart.result["cluster_id"] == first["id"]
    assert first["id"] in apart.log
    assert not [file.name for file in yarn.store.walk(yarn.root) if file.name.endswith(".tmp")]


@pytest.mark.slow
def test_parameter_servers_save_to_the_shared_folder_and_the_model_is_exported_to_hdfs(jobs, yarn, data, testbed):
    command = "python parameter_server.py %input_path% %checkpoint_path% %saved_model_path%"
    run = jobs.run(code=SCRIPTS, command=command, input_path=data, chief=1, workers=1, ps=1)
    assert json.loads(run.said("chief-0")[-1].removeprefix("trained"))["accuracy"] > 0.85
    assert run.result["saved_model_path"].startswith(str(testbed.shared))
    model = export_model(yarn.cluster, {"model": run.result, "name": "linear"}, "/", {})
    assert yarn.store.stat(f"{model['uri']}/saved_model.pb")
    yarn.assert_ended(run, "SUCCEEDED")


def test_parameter_servers_with_nowhere_to_save_are_refused(yarn, tmp_path):
    with pytest.raises(errors.SpecError, match=r"checkpoint_path: parameter servers .* shared_paths"):
        Jobs(yarn.open(shared_paths=None), tmp_path).start("", ps=1)
    assert not yarn.cluster.backend.list()


def test_arguments_and_variables_arrive_byte_for_byte(jobs):
    script = 'print(json.dumps([sys.argv[1:], [E[f"V{n}"] for n in range(len(sys.argv) - 1)]]))'
    line = """python script.py 'a "b c" d' "it's \\$HOME \\${USER} \\`id\\`" '{"a":{"b":1}} {{x}} <LOG_DIR> <CPS>' """
    line += """'a,b\\c' 'one\ntwo' 'žluť 日本' ''"""
    env = {f"V{number}": text for number, text in enumerate(AWKWARD)}
    run = jobs.run(script, chief={"command": ["python", "script.py", *AWKWARD]}, workers={"command": line}, env=env)
    for replica in ("chief-0", "worker-0"):
        [printed] = [line for line in run.said(replica) if not line.startswith("tfsub: ")]
        assert json.loads(printed) == [AWKWARD, AWKWARD]


def test_yarn_gets_the_resources_the_lifetime_and_the_links_and_replicas_their_names(jobs, yarn, testbed):
    testbed.start("master1", "dns")
    yarn.callback(testbed.stop, "master1", "dns")
    run = jobs.start(
        'print("I am", E["TFSUB_DNS_NAME"]); time.sleep(600)',
        resources="memory=256M,vcores=1.5,gpu=1,example.com/licence=2",
        timeout=1000,
        queue_timeout=500,
        yarn={"quicklinks": {"Notebook": "http://worker-0:7070/tree"}},
    ).until("I am")
    name = f"worker-0.{run.job.load().launch}.{yarn.user}.{SERVICE_DOMAIN}"
    assert run.said("worker-0") == [f"tfsub: its name in RegistryDNS is {name}", f"I am {name}"]
    assert yarn.service(run).json()["quicklinks"] == {"Notebook": f"http://{name}:7070/tree"}
    application = yarn.application(run)
    assert 1400 < application["timeouts"]["timeout"][0]["remainingTimeInSeconds"] <= 1560
    used = application["resourceInfo"]["resourceUsagesByPartition"][0]["used"]["resourceInformations"]
    # With the application master's own.
    expected = {"memory-mb": 768, "vcores": 3, "yarn.io/gpu": 1, "example.com/licence": 2}
    assert {each["name"]: each["value"] for each in used["resourceInformation"]} == expected

    def resolved():
        try:
            return socket.gethostbyname(name)
        except OSError:
            return None

    assert eventually(resolved, interval=0.5) == ADDRESSES[run.report("worker-0").host.partition(".")[0]]


@pytest.mark.alone
@pytest.mark.slow
def test_a_role_goes_to_its_label_where_too_much_input_is_refused_before_copying(jobs, yarn, testbed, spare, tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(320 << 20)
    yarn.store.upload(str(tmp_path / "big"), f"{yarn.root}/big")
    run = jobs.start("", chief=1, workers={"yarn": {"node_label": LABEL}}, input_path=f"{yarn.root}/big")
    where = re.escape(fqdn("spare"))
    with pytest.raises(
        errors.ReplicaFailed, match=rf"^worker-0 on {where} .* is 320 MB, and its node has 29\d MB free"
    ):
        run.wait()
    assert not run.report("chief-0") or run.report("chief-0").host != fqdn("spare")


@pytest.mark.slow
def test_a_submarine_job_runs_with_its_master_its_files_and_its_tensorboard(yarn, tmp_path):
    script = """
import json, os, sys, time, urllib.request
import tensorflow as tf
config = json.loads(os.environ["TF_CONFIG"])
print("I am", config["task"]["type"], sorted(config["cluster"]), open("words/one").read(), os.environ["LEVEL"])
with tf.summary.create_file_writer(sys.argv[1]).as_default():
    tf.summary.scalar("loss", 0.25, step=1)
    tf.summary.flush()
time.sleep(600)
"""
    yarn.put("words/one", "hello")
    (tmp_path / "job.yaml").write_text(f"""
spec: {{name: old, framework: tensorflow}}
configs:
  checkpoint_path: {yarn.root}/checkpoints
  envs: {{LEVEL: 010}}
  localizations: ["{yarn.put("train.py", script)}:.", "{yarn.root}/words:words"]
roles:
  worker: {{replicas: 1, resources: "memory=2G,vcores=1", launch_cmd: python train.py %checkpoint_path%}}
tensorBoard: {{resources: "memory=2G,vcores=1"}}
""")
    run = Jobs(yarn.cluster, tmp_path).start_file(tmp_path / "job.yaml").until("I am").until("TensorBoard is at")
    assert "I am master ['master'] hello 010" in run.said("chief-0")
    run.assert_shows_curve("checkpoint_path", 0.25)


def test_a_task_ends_before_yarns_verdict_and_the_history_still_reads_succeeded(jobs, yarn, tmp_path):
    """Its code is stored in parts, which YARN localizes."""
    (tmp_path / "large").mkdir()
    (tmp_path / "large" / "weights").write_bytes(bytes(9 << 20))
    (tmp_path / "large" / "run.sh").write_text("wc -c < weights; ls ../tfsub-*.zip | wc -l")
    run = jobs.run(code="large", command="sh run.sh")
    assert run.said("worker-0")[-2:] == [str(9 << 20), "2"]
    yarn.assert_ended(run, "SUCCEEDED")
    # The time of the record's last revision is from before the outputs were published.
    assert run.job.load().since < yarn.application(run)["finishedTime"] / 1000
