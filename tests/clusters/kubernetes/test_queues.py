"""Kueue for real. YuniKorn and Volcano are not there, so what they would read is checked on the real pods."""

import dataclasses
import json
import time

import pytest

from airflow_tfsub import errors
from airflow_tfsub.backends.kubernetes.api import POD
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.lease import Lease
from airflow_tfsub.jobs.monitor import QUEUED_SECONDS
from tests.clusters.kubernetes.support import start, tfjob
from tests.harness.kube import documented_rules
from tests.harness.kubernetes.settings import NODE
from tests.harness.relay import Answer
from tests.harness.support import Run, eventually
from tests.harness.tcp_proxy import TcpProxy

pytestmark = pytest.mark.kubernetes
KUEUE = "kueue.x-k8s.io/v1beta2"
Y = "yunikorn.apache.org/"


def test_yunikorns_labels_and_gang_are_on_the_pods(either, testbed):
    kube = either
    helper = {"image": kube.image, "command": ["true"], "resources": {"limits": {"cpu": "0.1", "memory": "64M"}}}
    fetch = {**helper, "name": "fetch", "resources": {"requests": {"cpu": 2}}}
    inits = [{**helper, "name": "native", "restartPolicy": "Always"}, fetch]
    template = {"spec": {"containers": [{**helper, "name": "proxy"}], "initContainers": inits}}
    workers = {"replicas": 2, "kubernetes": {"pod_template": template, "node_selector": {"disk": "ssd"}}}
    given = {"scheduler": "yunikorn", "queue": "root.ml", "gang": True, "startup_timeout": 300, "max_restarts": 1}
    run = kube.open().start(command="true", chief=1, workers=workers, resources="memory=1G,gpu=1", **given)
    pods = eventually(lambda: len(found := kube.pods()) == 3 and found)
    launch = run.job.load().launch
    for replica, pod in pods.items():
        labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
        assert pod["spec"]["schedulerName"] == "yunikorn"
        assert [labels[key] for key in ("applicationId", f"{Y}app-id", "queue", f"{Y}queue")] == [launch] * 2 + [
            "root.ml"
        ] * 2
        assert annotations[f"{Y}task-group-name"] == replica.partition("-")[0]
        assert (
            annotations[f"{Y}schedulingPolicyParameters"] == "placeholderTimeoutInSeconds=300 gangSchedulingStyle=Hard"
        )
        assert json.loads(annotations[f"{Y}task-groups"]) == [
            {
                "name": "chief",
                "minMember": 1,
                "minResource": {"cpu": "1000m", "memory": str(1 << 30), "nvidia.com/gpu": "1"},
            },
            {
                "name": "worker",
                "minMember": 2,
                "minResource": {"cpu": "2100m", "memory": str((1 << 30) + 128_000_000), "nvidia.com/gpu": "1"},
                "nodeSelector": {"disk": "ssd"},
            },
        ]

    def fail_as_yunikorn_would(reason):
        for pod in kube.all("v1", "Pod"):
            status = {"phase": "Failed", "reason": reason, "message": "queue root.ml does not exist"}
            kube.admin.patch(POD.path(kube.namespace, pod["metadata"]["name"], "status"), {"status": status})

    fail_as_yunikorn_would("ResourceReservationTimeout")
    run.until(lambda: [p["metadata"]["labels"]["applicationId"] != launch for p in kube.all("v1", "Pod")] == [True] * 3)
    assert "could not place the whole gang" in run.log
    fail_as_yunikorn_would("ApplicationRejected")
    with pytest.raises(errors.CannotStart, match=r"YuniKorn rejected the job: queue root\.ml does not exist"):
        run.wait()


def test_a_queued_yunikorn_gang_waits_and_a_dropped_one_that_is_half_placed_fails(kube, testbed):
    given = {"chief": 1, "workers": 2, "scheduler": "yunikorn", "gang": True}
    job, impatient = kube.open().start(command="sleep 600", **given).job, kube.open(stuck_timeout=1).cluster
    pods = eventually(lambda: len(found := kube.pods()) == 3 and found)
    launch, backend = job.load().launch, impatient.backend

    def tell_as_yunikorn_would(kind, action, note):
        about = {"kind": "Pod", **{key: pods["worker-1"]["metadata"][key] for key in ("name", "namespace", "uid")}}
        event = {"type": kind, "reason": "GangScheduling", "action": action, "note": f"Application {launch} {note}"}
        event |= {"reportingController": "yunikorn", "reportingInstance": "yunikorn-0", "regarding": about}
        kube.make("events.k8s.io/v1", "Event", action.lower(), **event, eventTime="2020-01-01T00:00:00.000000Z")
        return backend.describe(launch)

    eventually(lambda: backend.describe(launch).stuck, 30, 0.2)
    seen = tell_as_yunikorn_would("Normal", "CreatingPlaceholders", "creating placeholders")
    assert (seen.state, seen.stuck, seen.reason.endswith("creating placeholders.")) == ("queued", False, True)
    seen = tell_as_yunikorn_would("Warning", "PlaceholderCreateFailed", "fall back to normal scheduling")
    assert (seen.state, seen.stuck, "has dropped the gang" in seen.reason) == ("queued", False, True)
    name = pods["chief-0"]["metadata"]["name"]
    binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": NODE}}
    kube.admin.call("POST", POD.path(kube.namespace, name, "binding"), binding)
    with pytest.raises(errors.CannotStart, match=r"has dropped the gang. worker-0: .*quota"):
        Run(JobController(impatient, job.name)).wait()


def test_volcanos_queue_and_gang_are_on_the_job_and_its_pods(either, testbed):
    kube, groups = either, []

    def with_volcano(call, forward):
        if "volcano" not in call.path:
            return forward(call)
        groups.extend([json.loads(call.body)] if call.body else [])
        return Answer(200, json.dumps({"preferredVersion": {"groupVersion": "scheduling.volcano.sh/v1beta1"}}).encode())

    kube.grant(documented_rules("Volcano with Indexed Jobs"))
    run = kube.through(with_volcano).start(command="true", workers=2, scheduler="volcano", queue="ml", gang=True)
    pod = eventually(kube.pods).popitem()[1]
    annotations = pod["metadata"]["annotations"]
    assert (pod["spec"]["schedulerName"], annotations["scheduling.volcano.sh/queue-name"]) == ("volcano", "ml")
    if kube.extras["controller"] == "tfjob":
        assert kube.tfjob()["spec"]["runPolicy"]["schedulingPolicy"] == {"minAvailable": 2, "queue": "ml"}
    else:
        assert [group["spec"] for group in groups] == [{"minMember": 2, "queue": "ml"}]
        assert annotations["scheduling.k8s.io/group-name"] == groups[0]["metadata"]["name"] == run.job.load().launch


@pytest.fixture
def queue(either):
    """The queue "small" has room for two pods."""
    kube, name = either, either.namespace
    if not kube.admin.kind_of(KUEUE, "ClusterQueue"):
        pytest.skip("the cluster has no Kueue")
    kube.grant(documented_rules("Kueue's reasons"))
    kube.make(KUEUE, "ResourceFlavor", name)
    quotas = [{"name": "cpu", "nominalQuota": "40m"}, {"name": "memory", "nominalQuota": "100Gi"}]
    group = {"coveredResources": ["cpu", "memory"], "flavors": [{"name": name, "resources": quotas}]}
    spec = {"namespaceSelector": {}, "resourceGroups": [group], "preemption": {"withinClusterQueue": "LowerPriority"}}
    kube.make(KUEUE, "ClusterQueue", name, spec=spec)
    kube.make(KUEUE, "LocalQueue", "small", spec={"clusterQueue": name})
    kube.make(KUEUE, "WorkloadPriorityClass", name, value=100)
    yield {"scheduler": "kueue", "queue": "small", "workers": 2}
    for kind in ("ClusterQueue", "ResourceFlavor", "WorkloadPriorityClass"):
        kube.admin.delete(kube.path(KUEUE, kind, name))


@pytest.mark.slow
def test_kueue_holds_a_second_job_and_that_time_is_not_its_own(either, queue):
    jobs = either.open(stuck_timeout=2)
    first = jobs.start(command="echo up; sleep 25", **queue).until("] up")
    second = jobs.start(command="echo ran", timeout=20, startup_timeout=20, **queue)
    second.until('waits: Kueue holds it in queue "small": ')
    assert "insufficient unused quota" in second.log
    assert len(either.all("v1", "Pod")) == 2
    with pytest.raises(errors.QueueTimeout, match=r'queue "absent": LocalQueue absent doesn\'t exist'):
        jobs.run(command="true", **{**queue, "queue": "absent"}, queue_timeout=2)
    assert second.wait().said("worker-1") == ["ran"]
    assert first.wait().result["attempts"] == 1
    either.assert_nothing_left()


@pytest.mark.slow
def test_a_preempted_job_is_queued_again_and_that_time_is_not_its_own(either, queue):
    jobs = either.open()
    low = jobs.start(command="echo up; [ $TFSUB_ATTEMPT = 2 ] || sleep 600", timeout=25, **queue).until("] up")
    urgent = {"labels": {"kueue.x-k8s.io/priority-class": either.namespace}}
    high = jobs.start(command="sleep 27", kubernetes=urgent, **queue)
    assert low.wait().result["attempts"] == 2
    assert "The job was preempted" in low.log
    assert (low.job.load().restarts, high.wait().result["attempts"]) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("either", ["tfjob"], indirect=True)
def test_a_manifest_names_its_own_queue(either, queue):
    job = tfjob(either, {"Worker": (1, "echo ran")})
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "absent"}
    with pytest.raises(errors.QueueTimeout, match='queue "absent"'):
        start(either.open(), job, queue_timeout=2).wait()
    assert start(either.open(), job, queue="small").wait().said("worker-0") == ["ran"]


def test_a_queued_job_costs_a_triggerer_one_read_for_each_poll_and_still_times_out(kube):
    requests = []
    with TcpProxy(kube.extras["s3_connection"]["endpoint_url"]) as storage:
        jobs = kube.open(s3_connection={**kube.extras["s3_connection"], "endpoint_url": storage.url})
        name = jobs.start(command="true", kubernetes={"node_selector": {"disk": "none"}}).job.name
        shared = dataclasses.replace(jobs.cluster, backend=jobs.cluster.backend.changes.with_shared_clients())
        run = Run(JobController(shared, name)).until("cannot be scheduled")

        def rests():
            storage.requests.clear()
            for _ in range(5):
                run._monitor.poll()
            requests[:] = storage.requests.elements()
            return run._monitor.idle_interval == QUEUED_SECONDS and len(requests) == 5

        eventually(rests, interval=1)
        assert {"/record/" in each and each.partition(" ")[0] for each in requests} == {"HEAD"}
        assert Lease(shared, name).is_held()
        limit = time.time() - run.job.load().since + 3
        run.job.revisions.update(lambda now: now.replace(work=dataclasses.replace(now.work, queue_timeout=limit)))
        assert run._monitor.idle_interval <= 3
        with pytest.raises(errors.QueueTimeout):
            run.wait()
