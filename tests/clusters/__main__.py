"""`python -m tests.clusters [PYTEST ARGUMENTS]`: start each cluster, run its tests, and take it down.

With FULL set, also the slow tests, the whole fault matrix, Kueue, the Kerberos and failover clusters, and both clusters
at once. CLUSTERS may name "local", "yarn", "kubernetes" or "both" alone. With TFSUB_TEST_YARN or TFSUB_TEST_KUBERNETES,
the tests run on that outside cluster instead, less those that disturb it.
"""

import contextlib
import os
import signal
import subprocess
import sys

from tests.clusters import running, tools
from tests.clusters.kubernetes import programs

NO_TESTS = 5
FAULTS_ONLY = bool(os.environ.get("FAULTS_ONLY"))
# Under the project's folder, which the nodes cannot see.
PYTEST = [sys.executable, "-m", "pytest", f"--basetemp={tools.CACHE / 'cluster-tests'}", *sys.argv[1:]]


def check(code):
    if code not in (0, NO_TESTS):
        sys.exit(code)


def together(marks):
    return [*PYTEST, "-m", f"{marks} and not faults and not alone", "-n", "3", "--dist", "loadgroup"]


def steps(name, marks, full):
    others = [together(marks), [*PYTEST, "-m", f"{marks} and not faults and alone"]]
    return [*([] if FAULTS_ONLY else others), [*PYTEST, "-m", f"faults and {name}" + ("" if full else " and few")]]


def on_this_machine(full):
    here = "not yarn and not kubernetes and not across" + ("" if full else " and not slow")
    ours = ["-m", f"(backend or compose or slow) and not faults and {here}", "-n", "2", "--dist", "loadgroup"]
    others = [] if FAULTS_ONLY else [ours]
    if others:
        tools.compose()
    if others and full:
        tools.hadoop_jars()
    for arguments in (*others, ["-m", f"faults and not remote and {here}"]):
        check(subprocess.run([sys.executable, tools.ROOT / "tests" / "isolate.py", *PYTEST, *arguments]).returncode)


def on_yarn(full):
    plain = "yarn and not secured and not failover" + ("" if full else " and not slow")
    if os.environ.get("TFSUB_TEST_YARN"):
        check(subprocess.run(together(plain)).returncode)
        return
    with running.hadoop() as cluster:
        for step in steps("yarn", plain, full):
            check(running.on_edge(cluster, *step))
    kinds = {"secured": {"secure": True}, "failover": {"failover": True}, "tokens": {"secure": True, "failover": True}}
    for marker, options in kinds.items() if full and not FAULTS_ONLY else ():
        with running.hadoop(**options) as cluster:
            check(running.on_edge(cluster, *PYTEST, "-m", marker))


def on_kubernetes(full):
    marks = "kubernetes" + ("" if full else " and not slow")
    if os.environ.get("TFSUB_TEST_KUBERNETES"):
        check(subprocess.run(together(marks)).returncode)
        return
    with running.kubernetes(kueue=full and not FAULTS_ONLY) as cluster:
        for step in steps("kubernetes", marks, full):
            check(running.on_node(cluster, *step))


def on_both(full):
    if full and not FAULTS_ONLY:
        with running.both() as clusters:
            check(running.on_both(*clusters, *PYTEST, "-m", "across"))


def main():
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    suites = {"local": on_this_machine, "yarn": on_yarn, "kubernetes": on_kubernetes, "both": on_both}
    outside = [name for name in suites if os.environ.get(f"TFSUB_TEST_{name.upper()}")]
    chosen = os.environ.get("CLUSTERS", "").split() or outside or suites
    if unknown := set(chosen) - set(suites):
        sys.exit(f"CLUSTERS: there is no {', '.join(unknown)}. Use: {', '.join(suites)}")
    tools.seaweedfs()
    if set(chosen) - set(outside):
        tools.postgres()
    builds = "kubernetes" in chosen and not outside and not os.geteuid()
    with programs.built_meanwhile(["operator"]) if builds else contextlib.nullcontext(int) as wait_for_the_build:
        for name in chosen:
            if name in ("kubernetes", "both"):
                wait_for_the_build()
            suites[name](bool(os.environ.get("FULL")))


main()
