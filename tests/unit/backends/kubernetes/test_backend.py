"""What is asked of Kubernetes, and how its connection is read. None of this needs a cluster."""

import dataclasses
import json
import re
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_tfsub.backends.cluster import KUBERNETES, open_cluster
from airflow_tfsub.backends.kubernetes import pod_logs
from airflow_tfsub.backends.kubernetes.pod_logs import LogPosition
from airflow_tfsub.backends.kubernetes.pod_status import Pod
from airflow_tfsub.errors import SpecError
from airflow_tfsub.jobs.identity import TaskKey, TaskTry
from airflow_tfsub.jobs.planning import make_launch, prepare_job
from airflow_tfsub.jobs.submission import new_record
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.spec.job_rules import parse_job
from airflow_tfsub.spec.readers.job_file import load_job
from airflow_tfsub.spec.readers.tfjob import read_manifest
from airflow_tfsub.spec.settings import Settings


def record_of(spec, connection=None, task="train"):
    cluster = open_cluster(KUBERNETES, {"workspace": "s3://bucket", **(connection or {})}, Settings())
    origin = TaskKey("test", "dag", "run", task)
    return cluster, new_record(origin.job_name(1), origin, TaskTry("1"), prepare_job(cluster, spec, "/", dry=True))


def request_for(spec, connection=None, task="train"):
    cluster, record = record_of(spec, connection, task)
    launch = make_launch(cluster, record)
    request = cluster.backend.render(launch)
    objects = [each for each in request.get("items", [request]) if each["kind"] != "NetworkPolicy"]
    return objects[0] if len(objects) == 1 else {"items": objects}, cluster.backend.checks.ignored_settings(launch)


def rendered(connection=None, **job):
    return request_for(parse_job({"command": "true", "resources": "memory=1G", **job}, "/"), connection)


def template(connection=None, role="Worker", **job):
    return rendered(connection, **job)[0]["spec"]["tfReplicaSpecs"][role]["template"]


@pytest.mark.parametrize(
    ("connection", "more", "image"),
    [
        ({}, "gpu=0", "tensorflow/tensorflow:2.21.0"),
        ({}, "gpu=2", "tensorflow/tensorflow:2.17.0-gpu"),
        ({"workspace": None}, "gpu=2", "tensorflow/tensorflow:2.17.0-gpu"),
        ({}, "nvidia.com/mig-1g.5gb=1", "tensorflow/tensorflow:2.17.0-gpu"),
        ({"image": "mine"}, "gpu=2", "mine"),
    ],
)
def test_all_roles_get_one_default_image_which_can_use_their_gpus(connection, more, image):
    job = {"chief": 1, "workers": {"resources": f"memory=1G,{more}"}}
    chief, worker = (template(connection, role, **job)["spec"]["containers"][0] for role in ("Chief", "Worker"))
    assert (chief["image"], worker["image"]) == (image, image)
    assert ("/dev/shm" in [mount["mountPath"] for mount in worker["volumeMounts"]]) == (more == "gpu=2")


def test_a_stock_image_that_cannot_use_its_gpu_is_named():
    [note] = rendered(image="tensorflow/tensorflow:2.21.0-gpu", resources="memory=1G,gpu=1")[1]
    assert note.startswith("tensorflow/tensorflow:2.21.0-gpu lacks the cuDNN 9")


def test_a_job_has_a_network_policy_and_what_has_clients_has_none():
    def kinds(cluster, launch):
        request = cluster.backend.render(launch)
        return [each["kind"] for each in request.get("items", [request])]

    spec = parse_job({"command": "true", "resources": "memory=1G", "tensorboard": True}, "/")
    cluster, record = record_of(spec)
    launch = make_launch(cluster, record)
    assert kinds(cluster, launch) == ["NetworkPolicy", "TFJob"]
    assert kinds(cluster, TensorBoardLaunch.of(cluster, record).launch()) == ["TFJob"]
    assert kinds(cluster, dataclasses.replace(launch, service=True)) == ["Deployment"]
    assert kinds(record_of(spec, {"network_policy": "false"})[0], launch) == ["TFJob"]


def test_temporary_keys_for_s3_are_named():
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    assert rendered({"s3_connection": keys})[1] == []
    assert "are temporary" in rendered({"s3_connection": {**keys, "aws_session_token": "c"}})[1][0]


def test_the_connection_the_job_and_the_role_are_laid_over_each_other():
    def layer(name, **more):
        env = [{"name": "WHO", "value": name}, {"name": name.upper(), "value": 1}]
        return {"tolerations": [{"key": name}], "pod_template": {"spec": {"containers": [{"env": env}], **more}}}

    connection = layer("connection", priorityClassName="low", hostNetwork=True) | {"service_account": "a"}
    job = layer("job", hostNetwork=None) | {"service_account": "b"}
    spec = template(connection, kubernetes=job, workers={"kubernetes": layer("role")})["spec"]
    env = {each["name"]: each.get("value") for each in spec["containers"][0]["env"]}
    assert [env[name] for name in ("WHO", "CONNECTION", "JOB", "ROLE")] == ["role", "1", "1", "1"]
    assert [each["key"] for each in spec["tolerations"]] == ["connection", "job", "role"]
    assert (spec["serviceAccountName"], spec["priorityClassName"], "hostNetwork" in spec) == ("b", "low", False)


def test_a_jobs_resources_come_before_the_connections_template():
    resources = {"limits": {"memory": "2Gi", "ephemeral-storage": "9Gi"}}
    connection = {"pod_template": {"spec": {"containers": [{"resources": resources}]}}, "limit_cores": True}
    limits = template(connection, resources="memory=32G,vcores=1.5")["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"memory": "32768Mi", "cpu": "1500m", "ephemeral-storage": "9Gi"}


def test_a_job_files_numbers_and_flags_reach_the_pod_as_such(tmp_path):
    settings = "{tolerations: [{tolerationSeconds: 30}], labels: {v: 1.10}, pod_template: {spec: {hostIPC: true}}}"
    (tmp_path / "job.yaml").write_text(f"command: train\nresources: memory=1G\nkubernetes: {settings}")
    pod = request_for(load_job(str(tmp_path / "job.yaml"))[0])[0]["spec"]["tfReplicaSpecs"]["Worker"]["template"]
    assert (pod["spec"]["tolerations"], pod["spec"]["hostIPC"]) == ([{"tolerationSeconds": 30}], True)
    assert pod["metadata"]["labels"]["v"] == "1.10"


def test_istio_is_left_to_whoever_asks_for_it():
    metadata = template(kubernetes={"annotations": {"sidecar.istio.io/inject": True}})["metadata"]
    assert (metadata["annotations"], "sidecar.istio.io/inject" in metadata["labels"]) == (
        {"sidecar.istio.io/inject": "true"},
        False,
    )


def test_pods_share_airflows_user_where_they_share_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 50000)
    connection = {"workspace": str(tmp_path / "workspace"), "volumes": {str(tmp_path): "claim"}}
    assert template(connection)["spec"]["securityContext"]["runAsUser"] == 50000
    assert "securityContext" not in template()["spec"]


def test_a_queue_that_no_label_can_hold_is_an_annotation():
    metadata = template({"scheduler": "yunikorn", "queue": "root.a"}, queue="root.me@team")["metadata"]
    assert (metadata["annotations"]["yunikorn.apache.org/queue"], "queue" in metadata["labels"]) == (
        "root.me@team",
        False,
    )


def test_the_connections_queue_is_only_for_its_own_scheduler():
    connection = {"scheduler": "yunikorn", "queue": "root.a"}
    assert template(connection)["metadata"]["labels"]["queue"] == "root.a"
    job, _ = rendered(connection, scheduler="Kueue")
    assert (job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], job["spec"]["runPolicy"]["suspend"]) == (
        "default",
        True,
    )


def test_what_has_no_effect_is_named():
    notes = rendered(gang=True, queue="a", yarn={"node_label": "b"})[1]
    assert [note.split()[0] for note in notes] == ["yarn", "queue", "gang"]
    assert (
        "each role's Indexed Job"
        in rendered({"controller": "indexed-jobs"}, chief=1, workers=1, scheduler="kueue")[1][0]
    )


@given(st.text(min_size=1), st.from_regex(r"[a-z0-9]([a-z0-9.-]{0,80}[a-z0-9])?", fullmatch=True))
def test_every_derived_name_is_a_services_name(task, own):
    roles = {"workers": 2, "evaluator": 1}
    spec = parse_job({"command": "true", "resources": "memory=1G", **roles}, "/")
    pod = {"spec": {"containers": [{"name": "tensorflow", "image": "a"}]}}
    written = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": own}}
    written["spec"] = {"tfReplicaSpecs": {"Worker": {"template": pod}}}
    manifest = parse_job(read_manifest([written]).arguments(), "/")
    names = [f"{request_for(each, task=task)[0]['metadata']['name']}-evaluator-0" for each in (spec, manifest)]
    jobs = request_for(spec, {"controller": "indexed-jobs"}, task)[0]["items"]
    for name in [*names, *(f"{each['metadata']['name']}-9999" for each in jobs)]:
        assert re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name)


@pytest.mark.parametrize(
    ("connection", "job", "message"),
    [
        ({"workspce": "s3://a"}, {}, 'Did you mean "workspace"'),
        ({"controller": "jobs"}, {}, 'controller: "jobs" is unknown'),
        ({"workspace": "/mnt/absent"}, {}, "workspace: no pod mounts /mnt/absent"),
        ({"workspace": "/mnt/absent/a", "volumes": {"/mnt/absent": "c"}}, {}, "/mnt/absent is not a folder here"),
        ({"shared_paths": "/tmp"}, {}, "shared_paths: no pod mounts /tmp"),
        ({"pod_template": {"spec": {"containers": [{"image": "a"}]}}}, {}, "takes its image from `image`"),
        ({"workspace": "hdfs:///a"}, {}, "webhdfs_conn_id: hdfs:///a needs it"),
        ({"workspace": "ftp://a"}, {}, "workspace: ftp:// cannot be read or written"),
        ({"s3_connection": {"role_arn": "a", "assume_role_method": "saml"}}, {}, "assume_role_method can only be"),
        ({"s3_connection": {"endpoint_url": "minio:9000"}}, {}, "endpoint_url needs a web address"),
        ({"s3_connection": {"config_kwargs": {"s3": "virtual"}}}, {}, "config_kwargs need the form"),
        ({"s3_connection": {"server_side_encryption": "yes"}}, {}, "server_side_encryption must be one of AES256"),
        ({}, {"kubernetes": {"name_space": "a"}}, 'Did you mean "namespace"'),
        ({}, {"ps": {"kubernetes": {"namespace": "a"}}}, 'ps.kubernetes: "namespace" is not a known key'),
        ({}, {"kubernetes": {"namespace": "My Team"}}, "kubernetes.namespace: .* is not a name"),
        ({}, {"kubernetes": {"labels": {"team": "a b"}}}, "kubernetes.labels: .* is not a label"),
        ({}, {"kubernetes": {"secret_env": {"A": "s3cret!"}}}, "A needs a Secret's name and one of its keys"),
        ({}, {"kubernetes": {"volumes": {"data": "claim"}}}, '"data" is not a full path'),
        ({}, {"kubernetes": {"volumes": {"/a": {"name": "a", "nfs": {}}}}}, "one volume source"),
        ({}, {"kubernetes": {"tolerations": [{"efect": "a"}]}}, 'Did you mean "effect"'),
        ({}, {"kubernetes": {"pod_template": {"containers": []}}}, '"containers" is not a known key'),
        ({}, {"kubernetes": {"pod_template": {"spec": {"containers": "a"}}}}, "spec.containers: it needs a list"),
        ({}, {"resources": "memory=1G,fpga=1"}, "needs its domain"),
        ({}, {"scheduler": "kueue", "queue": "root.A"}, "queue: .* is not a name"),
    ],
)
def test_a_wrong_setting_is_named(connection, job, message):
    with pytest.raises(SpecError, match=message) as error:
        rendered(connection, **job)
    assert "s3cret" not in str(error.value)


def test_other_operators_extras_are_passed_over():
    assert json.dumps(rendered({"xcom_sidecar_container_image": "a", "team": "b"})[0])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1))
def test_a_place_counts_the_lines_that_the_server_will_repeat(times):
    stamps = [f"2026-01-01T00:00:0{second}.{part:09d}" for second, part in times]
    place = LogPosition()
    for stamp in stamps:
        place = place.after(stamp)
    assert place == (max(stamps), sum(stamp[:19] == max(stamps)[:19] for stamp in stamps))


def test_a_pods_log_is_read_ahead_only_so_far_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(pod_logs, "IDLE_SECONDS", 0.3)
    stream = pod_logs._Stream(None, ((pod_logs.LogPosition("2026", n), bytes(1 << 20)) for n in range(1, 1000)))
    stream._thread.join(30)
    assert (stream._thread.is_alive(), len(list(stream.take(pod_logs.LogPosition(), 0))) <= 9) == (False, True)


def test_a_pods_log_is_read_ahead_between_rare_looks(monkeypatch):
    monkeypatch.setattr(pod_logs, "IDLE_SECONDS", 0)
    stream = pod_logs._Stream(None, ((pod_logs.LogPosition("2026", n), b"line") for n in range(1, 1000)))
    stream._thread.join(30)
    assert len(list(stream.take(pod_logs.LogPosition(), 0))) == 999


def pod_with(state):
    metadata = {"name": "a", "uid": "1", "creationTimestamp": "2026-01-01T00:00:00Z"}
    status = {"containerStatuses": [{"name": "tensorflow", "state": state}]}
    return Pod({"metadata": metadata, "spec": {"volumes": [{"name": "tfsub-launch"}]}, "status": status})


def test_what_a_later_release_adds_to_a_place_in_a_log_is_kept():
    api = types.SimpleNamespace(stream=lambda *_, **__: iter([b"2026-01-01T00:00:01Z new\n"]))
    places, lines = {"1": ["2026-01-01T00:00:00.000000000", 1, "later"]}, []
    pod_logs.PodLogs(api, "a").relay([pod_with({"running": {}})], places, lambda _, line: lines.append(line), True)
    assert (lines, places) == ([b"new"], {"1": ["2026-01-01T00:00:01.000000000", 1, "later"]})


def test_what_a_later_agent_adds_to_its_termination_message_is_read_past():
    message = json.dumps({"tfsub": {"exit_code": 3, "later": 1}})
    assert pod_with({"terminated": {"exitCode": 1, "message": message}}).report().exit_code == 3


def test_a_response_that_begins_again_repeats_no_line():
    lines = [("1", b"same"), ("2", b"same")]
    assert list(pod_logs._once(iter(lines * 2))) == lines
