"""What a job asks for arrives on its real pods, with either controller."""

import base64
import json

import pytest

from airflow_tfsub import errors
from tests.harness.kube import documented_rules
from tests.harness.kubernetes import images, stores
from tests.harness.support import eventually

pytestmark = pytest.mark.kubernetes


def test_every_role_and_setting(either, testbed):
    kube = either
    kube.make("v1", "ServiceAccount", "trainer")
    kube.make("v1", "Secret", "keys", stringData={"token": "t0ken"})
    kube.make("v1", "Secret", "more", stringData={"FROM_SECRET": "all"})
    kube.make("v1", "ConfigMap", "vocabulary", data={"words": "a b"})
    sidecar = {"name": "helper", "image": kube.image, "command": ["bash", "-c", "trap exit TERM; sleep 600 & wait"]}
    settings = {
        "service_account": "trainer",
        "pull_secrets": ["keys"],
        "secret_env": {"TOKEN": "keys/token"},
        "env_from": ["more"],
        "volumes": {"/vocabulary": {"configMap": {"name": "vocabulary"}, "readOnly": True}},
        "node_selector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "labels": {"team": "vision"},
        "pod_template": {
            "spec": {
                "securityContext": {"runAsUser": 1234},
                "containers": [{"securityContext": {"readOnlyRootFilesystem": True}}],
            }
        },
    }
    script = """
        words = open("/vocabulary/words").read()
        print("told", json.dumps([E["TOKEN"], E["FROM_SECRET"], words, os.getuid(), E["TF_CONFIG"]]))
        time.sleep(600)
    """
    run = kube.open().start(
        script,
        resources="memory=200M,vcores=0.025",
        chief={"kubernetes": {"labels": {"team": "lead"}, "pod_template": {"spec": {"containers": [sidecar]}}}},
        workers={
            "replicas": 2,
            "resources": "memory=300M,vcores=50m,gpu=1,example.com/fpga=2",
            "image": images.OTHER_TAG,
        },
        ps=1,
        evaluator=1,
        staging="direct",
        kubernetes=settings,
    )
    run.until(lambda: run.log.count("told") == 5)
    pods = kube.pods()
    assert sorted(pods) == ["chief-0", "evaluator-0", "ps-0", "worker-0", "worker-1"]
    worker, chief = kube.running("worker-1"), pods["chief-0"]
    counts = {"memory": "300Mi", "nvidia.com/gpu": "1", "example.com/fpga": "2"}
    assert worker["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "50m", **counts}, "limits": counts}
    assert [pod["spec"]["containers"][0]["image"] for pod in (worker, chief)] == [images.OTHER_TAG, kube.image]
    assert [pod["metadata"]["labels"]["team"] for pod in (worker, chief)] == ["vision", "lead"]
    assert [each["name"] for each in chief["spec"]["containers"]] == ["tensorflow", "helper"]
    spec = worker["spec"]
    assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == ("trainer", [{"name": "keys"}])
    assert (spec["nodeSelector"], spec["tolerations"][0]) == (settings["node_selector"], settings["tolerations"][0])
    assert all(worker["metadata"][part]["sidecar.istio.io/inject"] == "false" for part in ("labels", "annotations"))

    told = {name: json.loads(run.said(name)[-1].removeprefix("told")) for name in pods}
    assert all(each[:4] == ["t0ken", "all", "a b", 1234] for each in told.values())
    config, evaluators = json.loads(told["worker-1"][4]), json.loads(told["evaluator-0"][4])
    assert config["cluster"]["worker"][1] == f"{worker['status']['podIP']}:2222"
    assert (sorted(config["cluster"]), "evaluator" in evaluators["cluster"]) == (["chief", "ps", "worker"], True)


def test_a_sidecar_that_never_exits_keeps_no_job_alive(either):
    sidecar = {"name": "proxy", "image": either.image, "command": ["bash", "-c", "trap exit TERM; sleep 600 & wait"]}
    run = either.open().run("print(E['TF_CONFIG'])", kubernetes={"pod_template": {"spec": {"containers": [sidecar]}}})
    config = json.loads(run.said("worker-0")[-1])
    assert (len(config["cluster"]["worker"]), config["task"]) == (1, {"type": "worker", "index": 0})
    assert run.result["cluster_id"].startswith(f"{either.namespace}/")
    either.assert_nothing_left()


def test_a_job_runs_in_a_namespace_of_its_own_choice(kube):
    run = kube.open(namespace="elsewhere").run(command="echo here", kubernetes={"namespace": kube.namespace})
    assert run.said("worker-0") == ["here"]
    kube.assert_nothing_left()


def test_kubectl_shows_the_output_and_no_object_shows_a_secret(jobs, kube):
    run = jobs.start(command="echo visible; sleep 600 # s3cret", env={"PASSWORD": "s3cret"}).until("visible")
    name = kube.running("worker-0")["metadata"]["name"]
    eventually(lambda: kube.admin.raw("GET", kube.path("v1", "Pod", name, "log")) == b"visible\n")
    shown = json.dumps([kube.tfjob(), *(kube.all("v1", kind) for kind in ("Pod", "ConfigMap", "Event")), run.log])
    key = kube.extras["s3_connection"]["aws_secret_access_key"]
    assert "s3cret" not in shown
    assert key not in shown
    secret = kube.get("v1", "Secret", run.job.load().launch)
    assert key.encode() in base64.b64decode(secret["data"]["launch.json"])
    assert kube.tfjob()["spec"]["runPolicy"]["cleanPodPolicy"] == "None"


def test_jobs_share_the_agent_and_their_own_secrets_are_small(kube, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    jobs = kube.open()
    runs = [jobs.start(command="echo up; sleep 600") for _ in range(2)]
    for run in runs:
        run.until("up")
    large = [each["metadata"] for each in kube.all("v1", "Secret") if len(json.dumps(each["data"])) > 10_000]
    assert [(each["labels"], "ownerReferences" in each) for each in large] == [({"airflow-tfsub/agent": "true"}, False)]


def test_a_pod_uses_s3_keys_of_its_own_where_the_connection_has_none(kube, testbed, monkeypatch):
    keys = {name.upper(): value for name, value in stores.S3.items() if name.startswith("aws")}
    for name, value in {**keys, "AWS_EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(name, value)
    kube.make("v1", "Secret", "s3", stringData=keys)
    jobs = kube.open(s3_connection={"endpoint_url": stores.S3["endpoint_url"]})
    without, given = jobs.start(command="true"), jobs.start(command="true", kubernetes={"env_from": ["s3"]})
    with pytest.raises(errors.ReplicaFailed, match=r"cannot reach the workspace: .* no keys for S3"):
        without.wait()
    assert given.wait().result["attempts"] == 1


def test_pods_are_kept_on_failure_with_the_parameter_server_stopped(either):
    kube = either
    kube.grant(documented_rules("Kept pods"))
    script = 'print("last words", flush=True)\ntime.sleep(2)\nsys.exit(3) if ME == "worker-0" else time.sleep(600)'
    run = kube.open().start(script, ps=1, staging="direct", kubernetes={"keep_pods": True})
    with pytest.raises(errors.ReplicaFailed, match=r"^worker-0 .* code 3"):
        run.wait()
    pods = kube.pods()
    assert {name: pod["status"]["phase"] for name, pod in pods.items()} == {"worker-0": "Failed", "ps-0": "Failed"}
    for pod in pods.values():
        assert b"last words" in kube.admin.raw("GET", kube.path("v1", "Pod", pod["metadata"]["name"], "log"))
    assert not kube.cluster.backend.list()
    kube.open().run(command="true", kubernetes={"keep_pods": True})
    eventually(lambda: len(kube.all("v1", "Pod")) == 2)
