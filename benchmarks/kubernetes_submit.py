"""The two-worker example on Kubernetes: ours, over a bare TFJob that is applied and watched."""

import json
import sys
import uuid
from pathlib import Path

from airflow_tfsub.backends.cluster import KUBERNETES, open_cluster
from airflow_tfsub.backends.kubernetes.api import TFJOB, has_condition
from airflow_tfsub.spec.settings import Settings
from benchmarks import two_workers
from benchmarks.measuring import ratios
from tests.harness.kube import Kube, options_of
from tests.harness.support import CUSTOM_LOOP, DIGITS_COMMAND, Jobs

TARGETS = {"times a bare TFJob": 0.9}


def measure(folder: Path) -> list[float]:
    with Kube(folder) as kube:
        data, path = two_workers.provide(kube, folder), TFJOB.path(kube.namespace)

        def bare() -> None:
            workers = {"replicas": 2, "template": {"spec": two_workers.pod(kube)}}
            job = TFJOB.new({"name": f"bare-{uuid.uuid4().hex[:8]}"}, spec={"tfReplicaSpecs": {"Worker": workers}})
            version, rest = kube.admin.call("POST", path, job)["metadata"]["resourceVersion"], b""
            for piece in kube.admin.stream(path, watch="true", resourceVersion=version):
                *lines, rest = (rest + piece).split(b"\n")
                for seen in (json.loads(line)["object"] for line in lines):
                    if has_condition(seen, "Succeeded"):
                        return
                    if has_condition(seen, "Failed"):
                        sys.exit("The bare TFJob failed.")
            sys.exit("The watch ended before the bare TFJob did.")

        def ours() -> None:
            jobs = Jobs(open_cluster(KUBERNETES, options_of(kube.extras), Settings()), folder)
            jobs.run(code=CUSTOM_LOOP, command=DIGITS_COMMAND, workers=2, input_path=data)

        def settle() -> None:
            kube.admin.delete(path)
            kube.assert_nothing_left()

        return ratios(12, settle, bare_tfjob=bare, ours=ours)
