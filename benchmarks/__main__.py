"""`python -m benchmarks [NAME...]`. It exits 1 if a target is missed. Those on a cluster need root."""

import compileall
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Figure, store
from benchmarks.measuring import ROOT
from tests.harness import running, tools

LOCAL = [
    "submit_to_verdict",
    "large_input",
    "small_files",
    "large_events",
    "code_edit",
    "listings",
    "dag_import",
    "agent_memory",
    "serving",
    "serving_load",
    "neighbours",
    "many_replicas",
    "log_flood",
    "keras_fit",
    "scoring",
    "spark",
]
ON_YARN = ["yarn_submit", "yarn_staging", "yarn_large_input"]
ON_KUBERNETES = ["kubernetes_submit", "kubernetes_deferred", "quiet_jobs"]
# On a cluster of its own, which it leaves full.
WITH_KUEUE = ["many_jobs"]
HERE = [sys.executable, "-m", "benchmarks", "--here"]


def measure(names: list[str]) -> int:
    missed = False
    for name in names:
        print(f"{name}:", flush=True)
        module = importlib.import_module(f"benchmarks.{name}")
        with tempfile.TemporaryDirectory() as folder:
            values = module.measure(Path(folder))
        found = [Figure(value, *target) for value, target in zip(values, module.TARGETS.items(), strict=True)]
        store(name, found)
        for each in found:
            missed |= each.missed
            print(
                f"  {each.value:.3f} {each.unit}, target {each.target}: {'MISSED' if each.missed else 'met'}",
                flush=True,
            )
    return int(missed)


def main(names: list[str]) -> int:
    if names[:1] == ["--here"]:
        return measure(names[1:])
    groups = (LOCAL, ON_YARN, ON_KUBERNETES, WITH_KUEUE)
    known = [name for group in groups for name in group]
    if unknown := set(names).difference(known):
        sys.exit(f"No benchmark is called {', '.join(unknown)}. Use: {', '.join(known)}")
    local, on_yarn, on_kubernetes, with_kueue = ([n for n in group if n in names or not names] for group in groups)
    # As an installed package has, and as Airflow and TensorFlow have here.
    compileall.compile_dir(ROOT / "airflow_tfsub", quiet=1)
    if {"serving", "serving_load"} & set(local):
        tools.serving_benchmarks()
    code = (
        subprocess.run([sys.executable, ROOT / "tests" / "harness" / "isolate.py", *HERE, *local]).returncode
        if local
        else 0
    )
    if os.geteuid() and not names:
        print(f"{', '.join(on_yarn + on_kubernetes + with_kueue)} need root, and were left out.")
        return code
    for group in filter(None, (on_kubernetes, with_kueue)):
        with running.kubernetes(kueue=group is with_kueue) as cluster:
            code |= running.on_node(cluster, *HERE, *group)
    if on_yarn:
        # Now, since the cluster has no route out.
        tools.skein()
        classpath = f"$HADOOP_CONF_DIR,{tools.hadoop_jars()}/*"
        with running.hadoop(overrides={"yarn.application.classpath": classpath}) as cluster:
            code |= running.on_edge(cluster, *HERE, *on_yarn)
    return code


sys.exit(main(sys.argv[1:]))
