"""10,000 deferred jobs in one triggerer: its event loop, its memory, and at 200 its requests."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.identity import TaskKey, TaskTry
from airflow_tfsub.jobs.submission import new_record
from benchmarks.triggerer import Triggerer, trigger_of
from tests.harness.kube import Kube
from tests.harness.kubernetes import stores
from tests.harness.support import Jobs, Run
from tests.harness.tcp_proxy import TcpProxy

TARGETS = {
    "s, the longest block of the event loop": 0.2,
    "MB for each job": 0.25,
    "times KubernetesJobOperator's requests": 0.1,
    "requests a minute to S3 for 200 queued jobs": 200,
}
JOBS, COMPARED = 10_000, 200
# Ours are counted for as long as a queued job's status is cached, so that each of its regular requests is included.
SETTLE_SECONDS, OUR_SECONDS, PEER_SECONDS = 30, 600, 60
QUEUED = "Kueue holds it"
PEER = "airflow.providers.cncf.kubernetes.triggers.job.KubernetesJobTrigger"


def measure(folder: Path) -> list[float]:
    # S3 has no TLS here, and each job's Secret would hold a copy of the file.
    os.environ.pop("AWS_CA_BUNDLE", None)
    kube = Kube(folder, "Kueue's reasons", "Indexed Jobs")
    with TcpProxy(kube.admin.host, kube.authority) as api, TcpProxy(stores.S3["endpoint_url"]) as storage:
        triggers = [trigger_of(run) for run in _queued(kube, folder)]
        kube.write_kubeconfig(api.url, expirationSeconds=3 * 3600)
        kube.extras["s3_connection"] = {**stores.S3, "endpoint_url": storage.url}
        peers = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(kube.kubeconfig)}}
        env = {**kube.connections(), "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(peers)}
        with Triggerer(folder / "theirs", COMPARED, env) as triggerer:
            triggerer.defer([(PEER, _peer(kube, f"peer-{number}")) for number in range(COMPARED)])
            [theirs] = _requests_a_minute(PEER_SECONDS, api)
        with Triggerer(folder / "ours", JOBS, env) as triggerer:
            triggerer.defer(triggers[:1])
            time.sleep(15)
            with_one = triggerer.megabytes()
            triggerer.defer(triggers[1:COMPARED])
            triggerer.wait_for(QUEUED)
            ours, to_storage = _requests_a_minute(OUR_SECONDS, api, storage)
            print(
                f"  requests a minute at {COMPARED} jobs: ours {ours}, theirs {theirs}; to S3 {to_storage}", flush=True
            )
            triggerer.defer(triggers[COMPARED:])
            triggerer.wait_for(QUEUED)
            with_all = _requests_a_minute(2 * PEER_SECONDS, api, storage)
            memory, blocks = triggerer.megabytes(), triggerer.blocks()
            print(f"  the longest blocks: {', '.join(f'{each:.2f}' for each in sorted(blocks)[-5:])}", flush=True)
            _time_a_restart(triggerer)
            if triggerer.deferred() != JOBS:
                sys.exit("Not all tasks are still deferred.")
    print(f"  memory: {with_one:.0f} MB with one job, {memory:.0f} MB with {JOBS:,}")
    print(f"  requests a minute at {JOBS:,} jobs: {with_all[0]} to the API server, {with_all[1]} to S3")
    return [max(blocks, default=0), (memory - with_one) / (JOBS - 1), ours / theirs, to_storage]


def _queued(kube: Kube, folder: Path) -> list[Run]:
    """Kueue holds them, for want of their queue. They go with the cluster."""
    work = Jobs(kube.cluster, folder).prepare(command="true", scheduler="kueue")

    def submit(number: int) -> Run:
        origin = TaskKey("bench", "many", "run", "train", number)
        job = JobController(kube.cluster, origin.job_name(1))
        job.revisions.save(new_record(job.name, origin, TaskTry("try"), work))
        job.reconcile()
        return Run(job)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(submit, range(JOBS)))


def _time_a_restart(triggerer: Triggerer) -> None:
    triggerer.restart()
    began = time.monotonic()
    triggerer.wait_for(QUEUED)
    print(f"  after a restart, all were followed within {time.monotonic() - began:.0f} s")
    print(f"  its longest block: {max(triggerer.blocks(), default=0):.1f} s; memory: {triggerer.megabytes():.0f} MB")


def _requests_a_minute(seconds: int, *lines: TcpProxy) -> list[int]:
    time.sleep(SETTLE_SECONDS)
    for line in lines:
        line.requests.clear()
    time.sleep(seconds)
    return [line.requests.total() * 60 // seconds for line in lines]


def _peer(kube: Kube, name: str) -> dict[str, object]:
    """What the operator hands to its trigger, at its defaults, for a Job that is held back."""
    pod = {"restartPolicy": "Never", "containers": [{"name": "base", "image": kube.image}]}
    kube.make("batch/v1", "Job", name, spec={"suspend": True, "template": {"spec": pod}})
    where = {
        "job_namespace": kube.namespace,
        "pod_namespace": kube.namespace,
        "kubernetes_conn_id": "kubernetes_default",
    }
    return {"job_name": name, "pod_names": [], "base_container_name": "base", **where}
