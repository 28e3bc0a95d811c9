"""Requests to the workspace for 200 deferred jobs that run and print nothing, by the triggerer and by their agents."""

import sys
import time
from pathlib import Path

from benchmarks.triggerer import Triggerer, trigger_of
from tests.harness.kube import Kube
from tests.harness.kubernetes import stores
from tests.harness.kubernetes.settings import ADDRESS
from tests.harness.tcp_proxy import TcpProxy

# A fifth of the 14,935 that the same method gave at commit cc055c6.
TARGETS = {"requests a minute for 200 running jobs": 2987}
# 200 pods overload a small machine, whose agents then make too few requests. So 40 run, and each counts for five.
JOBS, SCALE = 40, 5
# A job's polls are as far apart as they get once it has been quiet for 150 s.
SETTLE_SECONDS, COUNT_SECONDS = 180, 120


def measure(folder: Path) -> list[float]:
    s3 = stores.S3["endpoint_url"]
    with Kube(folder) as kube, TcpProxy(s3) as by_airflow, TcpProxy(s3, host=ADDRESS) as by_agents:
        jobs = kube.open(pod_s3_endpoint=by_agents.url)
        runs = [jobs.start(command="echo up; sleep 3600", resources="memory=64M,vcores=0.002") for _ in range(JOBS)]
        kube.extras["s3_connection"] = {**stores.S3, "endpoint_url": by_airflow.url}
        with Triggerer(folder / "airflow", JOBS, kube.connections()) as triggerer:
            triggerer.defer([trigger_of(run) for run in runs])
            triggerer.wait_for("] up")
            time.sleep(SETTLE_SECONDS)
            for proxy in (by_airflow, by_agents):
                proxy.requests.clear()
            time.sleep(COUNT_SECONDS)
            airflow, agents = (
                proxy.requests.total() * SCALE * 60 // COUNT_SECONDS for proxy in (by_airflow, by_agents)
            )
            if triggerer.deferred() != JOBS:
                sys.exit("Not all tasks are still deferred.")
        for run in runs:
            kube.cluster.backend.cancel(run.job.load().launch)
    print(f"  requests a minute: {airflow} by the triggerer, {agents} by the agents")
    return [airflow + agents]
