"""`python -m tests.clusters [PYTEST ARGUMENTS]`: start each cluster, run its tests, and take it down.

With FULL set, also the slow tests, the whole fault matrix, Kueue, enforced NetworkPolicies, the Kerberos and failover
clusters, and both clusters at once. CLUSTERS may name "local", "yarn", "kubernetes" or "both" alone. With
TFSUB_TEST_YARN or TFSUB_TEST_KUBERNETES, the tests run on that outside cluster instead, less those that disturb it.
"""

import multiprocessing.connection
import os
import signal
import subprocess
import sys

from tests.harness import running, tools
from tests.harness.fetch import fetch
from tests.harness.kubernetes.cgroups import own_cgroups
from tests.harness.phases import phase, run_with_prefix

NO_TESTS = 5
FULL, FAULTS_ONLY = bool(os.environ.get("FULL")), bool(os.environ.get("FAULTS_ONLY"))
UNLESS_SLOW = "" if FULL else " and not slow"
CONTRACT, FAULTS = "tests/clusters/contract", "tests/clusters/faults"
ISOLATED = [sys.executable, tools.ROOT / "tests" / "harness" / "isolate.py"]


def pytest(name, marks, run, paths=("tests/clusters",), workers=0):
    """Run the tests with these marks through `run`, which puts a command on the right host. Tell if all passed."""
    if FAULTS_ONLY and not marks.startswith("faults"):
        return True
    # Under the project's folder, which the nodes cannot see.
    folder = tools.CACHE / "cluster-tests" / name.replace(" ", "-")
    folder.parent.mkdir(exist_ok=True)
    argv = [sys.executable, "-m", "pytest", *paths, "-m", marks, f"--basetemp={folder}"]
    argv += ["-n", str(workers), "--dist", "loadgroup", "--durations=10", *sys.argv[1:]]
    with phase(name):
        return run(*argv) in (0, NO_TESTS)


def on_cluster(name, marks, run):
    paths = [CONTRACT, f"tests/clusters/{name}"]
    return [
        pytest(f"{name} together", f"{marks} and not alone{UNLESS_SLOW}", run, paths, workers=3),
        pytest(f"{name} alone", f"{marks} and alone{UNLESS_SLOW}", run, paths),
        pytest(f"{name} faults", f"faults and {name}" + ("" if FULL else " and few"), run, [FAULTS]),
    ]


def on_outside_cluster(name, marks):
    marks += f" and not faults and not alone{UNLESS_SLOW}"
    return [pytest(name, marks, lambda *argv: subprocess.run(argv).returncode, workers=3)]


def local():
    def run(*argv):
        return run_with_prefix([*ISOLATED, *argv], "local | ")

    here = "not yarn and not kubernetes and not across"
    passed = [
        pytest("local contract", f"not faults and {here}{UNLESS_SLOW}", run, workers=2),
        pytest("local faults", f"faults and not remote and {here}{UNLESS_SLOW}", run, [FAULTS]),
    ]
    if FULL:
        passed.append(pytest("local slow", "slow", run, ("tests/unit", "tests/integration", "tests/e2e"), workers=2))
    return passed


def yarn():
    plain = "yarn and not secured and not failover"
    if os.environ.get("TFSUB_TEST_YARN"):
        return on_outside_cluster("yarn", plain)
    with running.hadoop() as cluster:
        passed = on_cluster("yarn", plain, lambda *argv: running.on_edge(cluster, *argv))
    kinds = {"secured": {"secure": True}, "failover": {"failover": True}, "tokens": {"secure": True, "failover": True}}
    for marker, options in kinds.items() if FULL and not FAULTS_ONLY else ():
        with running.hadoop(**options) as cluster:
            passed.append(pytest(f"yarn {marker}", marker, lambda *argv: running.on_edge(cluster, *argv)))
    return passed


def kubernetes():
    if os.environ.get("TFSUB_TEST_KUBERNETES"):
        return on_outside_cluster("kubernetes", "kubernetes")
    everything = FULL and not FAULTS_ONLY
    with running.kubernetes(kueue=everything, firewall=everything) as cluster:
        return on_cluster("kubernetes", "kubernetes", lambda *argv: running.on_node(cluster, *argv))


def both():
    if not FULL or FAULTS_ONLY:
        return []
    with running.both() as clusters:
        return [pytest("both", "across", lambda *argv: running.on_both(*clusters, *argv))]


def run_suite(suite):
    if not os.environ.get(f"TFSUB_TEST_{suite.__name__.upper()}"):
        with phase(f"{suite.__name__} downloads"):
            fetch(suite.__name__)
    sys.exit(not all(suite()))


def run_two_at_a_time(suites):
    """Run each suite in a process of its own, and tell if all passed. One alone would mostly wait."""
    started = []
    try:
        for suite in suites:
            if len(live := [each.sentinel for each in started if each.is_alive()]) >= 2:
                multiprocessing.connection.wait(live)
            started.append(multiprocessing.get_context("fork").Process(target=run_suite, args=(suite,)))
            started[-1].start()
        for process in started:
            process.join()
    finally:
        for process in started:
            process.terminate()
            process.join()
    return not any(process.exitcode for process in started)


def main():
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    suites = {suite.__name__: suite for suite in (local, yarn, kubernetes, both)}
    outside = [name for name in suites if os.environ.get(f"TFSUB_TEST_{name.upper()}")]
    chosen = os.environ.get("CLUSTERS", "").split() or outside or suites
    if unknown := set(chosen) - set(suites):
        sys.exit(f"CLUSTERS: there is no {', '.join(unknown)}. Use: {', '.join(suites)}")
    if {"kubernetes", "both"} & set(chosen) - set(outside):
        # Before any suite, and before minutes of downloads and builds.
        own_cgroups()
    passed = run_two_at_a_time([suites[name] for name in ("kubernetes", "yarn", "local") if name in chosen])
    if "both" in chosen:
        passed &= run_two_at_a_time([both])
    sys.exit(not passed)


main()
