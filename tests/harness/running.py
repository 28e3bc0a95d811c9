"""Have a cluster for the length of a block, and run commands beside it."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile

from tests.harness import tools
from tests.harness.hadoop.cluster import Cluster as Hadoop
from tests.harness.hadoop.settings import ADDRESSES, Options
from tests.harness.kubernetes import programs
from tests.harness.kubernetes.cgroups import own_cgroups
from tests.harness.kubernetes.cluster import Cluster as Kubernetes
from tests.harness.kubernetes.settings import ADDRESS
from tests.harness.phases import phase, run_with_prefix


@contextlib.contextmanager
def hadoop(**options):
    """Its nodes cannot see this project's folder."""
    with _taken_down(Hadoop, "hadoop", "*/*.log") as cluster:
        if options.get("secure"):
            tools.kerberos()
        with phase("Hadoop starts"):
            cluster.up(Options(str(tools.hadoop_jars()), sys.executable, str(tools.ROOT), **options))
        yield cluster


@contextlib.contextmanager
def kubernetes(kueue=False, firewall=False):
    own_cgroups()
    addons = ["operator", *(["kueue"] if kueue else []), *(["firewall"] if firewall else [])]
    with _taken_down(Kubernetes, "kubernetes", "*.log") as cluster:
        programs.fetch()
        for addon in addons:
            programs.build(addon)
        tools.hadoop_jars()
        tools.seaweedfs()
        with phase("Kubernetes starts"):
            cluster.up(addons)
        yield cluster


@contextlib.contextmanager
def both():
    """Hadoop's edge host alone has a route to Kubernetes' API and S3."""
    with hadoop() as first, kubernetes() as second:
        edge, node = functools.partial(first.on, "edge", "ip"), functools.partial(second.on_node, "ip")
        for step in (
            edge("link", "add", "across", "type", "veth", "peer", "across", "netns", second.network),
            *(side("link", "set", "across", "up") for side in (edge, node)),
            edge("route", "add", ADDRESS, "dev", "across"),
            node("route", "add", ADDRESSES["edge"], "dev", "across"),
        ):
            subprocess.run(step, check=True)
        yield first, second


def on_both(first, second, *command):
    found = {"TFSUB_TEST_HADOOP": first.state, "TFSUB_TEST_NODE": second.state, "KUBECONFIG": second.kubeconfig}
    return _run("both", first.on("edge", *command), **found)


def on_edge(cluster, *command):
    return _run("yarn", cluster.on("edge", *command), TFSUB_TEST_HADOOP=cluster.state)


def on_node(cluster, *command):
    return _run("kubernetes", cluster.as_client(*command), TFSUB_TEST_NODE=cluster.state, KUBECONFIG=cluster.kubeconfig)


def _run(name, argv, **variables):
    """The command finds its cluster in these."""
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return run_with_prefix(argv, f"{name} | ", env | {key: str(value) for key, value in variables.items()})


@contextlib.contextmanager
def _taken_down(kind, name, log_files):
    """Its logs are kept for a look after a failure."""
    if os.geteuid():
        sys.exit("The test clusters need root. For a cluster of your own, see CONTRIBUTING.md.")
    cluster = kind(tempfile.mkdtemp(prefix=f"tfsub-{name}-"))
    try:
        yield cluster
    finally:
        cluster.down()
        logs = tools.CACHE / name / "logs"
        shutil.rmtree(logs, ignore_errors=True)
        logs.mkdir(parents=True)
        for log in cluster.state.glob(log_files):
            shutil.copy(log, logs / "-".join(log.relative_to(cluster.state).parts))
        print(f"The daemons' logs are in {logs}.", flush=True)
        shutil.rmtree(cluster.state, ignore_errors=True)
