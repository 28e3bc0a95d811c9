"""Fetch and build what the cluster runs. All of it is kept in .cache for the next run."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.clusters.tools import CACHE, ROOT, conda, install

HOME = CACHE / "kubernetes"
BIN = HOME / "programs" / "bin"
CNI = "/usr/lib/cni"
# From 1.35 on, Kubernetes refuses cgroup v1.
_CONDA = [f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")] + ["etcd=3.4.16", "coredns"]
_DEBIAN = {
    **{name: name for name in ("containerd", "runc", "iptables", "openssl")},
    "ip": "iproute2",
    "busybox": "busybox-static",
    f"{CNI}/bridge": "containernetworking-plugins",
}
# The Go module, its version, its main package and its CRDs.
ADDONS = {
    "operator": ("github.com/kubeflow/training-operator", "v1.9.4", "cmd/training-operator.v1", "**/*.org_tfjobs.yaml"),
    "kueue": ("sigs.k8s.io/kueue", "v0.17.0", "cmd/kueue", "config/components/crd/bases/*.yaml"),
}


def folder_of(addon):
    return HOME / f"{addon}-{ADDONS[addon][1]}"


def fetch(addons):
    install(_DEBIAN)
    if not (BIN / "kubelet").exists():
        conda(BIN.parent, *_CONDA)
    for addon in addons:
        if not (folder_of(addon) / "program").exists():
            _build(folder_of(addon), *ADDONS[addon])


@contextlib.contextmanager
def built_meanwhile(addons):
    """On the time that other tests leave over. It yields a function that waits. A failure shows at the next fetch."""
    fetch([])
    code = f"from {__name__} import fetch; fetch({addons!r})"
    with subprocess.Popen(["nice", "-n", "19", sys.executable, "-c", code], cwd=ROOT, process_group=0) as build:
        try:
            yield build.wait
        finally:
            if build.poll() is None:
                os.killpg(build.pid, signal.SIGKILL)


def _build(folder, module, version, main, crds):
    print(f"Building {module} {version}, once. This takes some minutes.", flush=True)
    if not (go := shutil.which("go") or shutil.which(HOME / "go" / "bin" / "go")):
        conda(HOME / "go", "go-nocgo>=1.26")
        go = HOME / "go" / "bin" / "go"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "crds").mkdir(parents=True)
    # Static, since it runs in an empty root. Not optimized, which halves the build's time.
    env = {**os.environ, "GOWORK": "off", "CGO_ENABLED": "0", "GOBIN": str(folder)}
    flags = ["-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"]
    for arguments in (
        ["install", *flags, f"{module}/{main}@{version}"],
        ["mod", "download", "-json", f"{module}@{version}"],
    ):
        done = subprocess.run([go, *arguments], env=env, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{module} was not built:\n{done.stderr[-3000:]}")
    for file in Path(json.loads(done.stdout)["Dir"]).glob(crds):
        shutil.copyfile(file, folder / "crds" / file.name)
    (folder / Path(main).name).rename(folder / "program")
