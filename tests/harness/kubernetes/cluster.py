"""Start, disturb and stop the cluster. All that it is lies in one folder, so any process can take hold of it."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import yaml

from tests.harness.kubernetes import programs, settings, stores
from tests.harness.kubernetes.cgroups import CGROUPS, own_cgroups
from tests.harness.kubernetes.settings import ADDRESS, NODE

_CERTIFICATE_FOLDERS = ("tmp/k8s-webhook-server/serving-certs", "etc/kueue/metrics/certs")


class Cluster:
    def __init__(self, state):
        self.state = Path(state).resolve()
        self.kubeconfig = self.state / "kubeconfig"
        self.network = "tfsub-" + hashlib.sha256(bytes(self.state)).hexdigest()[:8]

    def on_node(self, *command):
        """The argument list that runs `command` in the cluster's network, which has no route out."""
        return ["nsenter", f"--net=/run/netns/{self.network}", *map(str, command)]

    def as_client(self, *command):
        """The same, with the cluster's DNS."""
        script = f'mount --bind {self.state}/client-resolv.conf /etc/resolv.conf && exec "$@"'
        return self.on_node("unshare", "--mount", "sh", "-c", script, "sh", *command)

    def kubectl(self, *arguments, given=None):
        """Its output, or None if it fails."""
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.state}/cache", "--request-timeout=30s"]
        argv = self.on_node(programs.BIN / "kubectl", *flags, *arguments)
        with (self.state / "kubectl.log").open("a") as log:
            done = subprocess.run(
                argv, input=given and json.dumps(given), stdout=subprocess.PIPE, stderr=log, text=True
            )
        return None if done.returncode else done.stdout

    def start(self, daemon):
        self._spawn(daemon, self.on_node(*{**settings.daemons(self.state), **stores.daemons(self.state)}[daemon]))

    def stop(self, daemon):
        """As a crash would."""
        file = self.state / f"{daemon}.pid"
        pid = int(file.read_text())
        file.unlink()
        os.killpg(pid, signal.SIGKILL)
        self.wait(f"end of {daemon}", lambda: not _lives(pid))

    def wait(self, what, ready):
        deadline = time.monotonic() + 180
        while not ready():
            for file in self.state.glob("*.pid"):
                if not _lives(file.read_text()):
                    raise RuntimeError(f"{file.stem} exited:\n{file.with_suffix('.log').read_text()[-3000:]}")
            if time.monotonic() > deadline:
                raise RuntimeError(f"The cluster never got its {what}. See the logs in {self.state}.")
            time.sleep(0.2)

    def wait_for_api(self):
        self.wait("API server", lambda: self.kubectl("get", "--raw", "/readyz"))

    def wait_for_webhooks(self):
        container = {"name": "tensorflow", "image": "none"}
        spec = {"tfReplicaSpecs": {"Worker": {"template": {"spec": {"containers": [container]}}}}}
        job = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": "trial"}, "spec": spec}
        self.wait("webhooks", lambda: self.kubectl("create", "--dry-run=server", "-f-", given=job))

    def up(self, addons):
        settings.write_files(self.state)
        self._create_network()
        self._create_cgroups()
        self.start("etcd")
        self.start("apiserver")
        self._start_node()
        stores.prepare(self)
        self.wait_for_api()
        for addon in addons:
            if addon in settings.WEBHOOK_PORTS:
                self._install(addon)
        # After the CRDs, or for half a minute its garbage collector would not know TFJob.
        controllers = [addon for addon in addons if addon != "firewall"]
        for daemon in ("controllers", "scheduler", "proxy", "dns", *controllers, *stores.daemons(self.state)):
            self.start(daemon)
        self.wait_for_webhooks()
        shown = 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}'
        self.wait("node", lambda: self.kubectl("get", "node", NODE, "-o", shown) == "True")
        if "firewall" in addons:
            # It exits if its node is not there yet.
            self.start("firewall")
        # They can be scheduled, and that is all.
        kinds = {"status": {"capacity": {"nvidia.com/gpu": "8", "example.com/fpga": "8"}}}
        self.kubectl("patch", "node", NODE, "--subresource=status", "--type=merge", "-p", json.dumps(kinds))
        self.wait("stores", lambda: stores.answer(self))

    def down(self):
        """The cluster's cgroups hold its processes and no others."""
        listed, deadline = self.state / "cgroups", time.monotonic() + 60
        for root in map(Path, listed.read_text().split("\n") if listed.exists() else []):
            while root.exists() and time.monotonic() < deadline:
                for folder, _, _ in os.walk(root, topdown=False):
                    with contextlib.suppress(OSError):
                        for pid in Path(folder, "cgroup.procs").read_text().split():
                            os.kill(int(pid), signal.SIGKILL)
                        os.rmdir(folder)
                time.sleep(0.05)
        if Path("/run/netns", self.network).exists():
            subprocess.run(["ip", "netns", "delete", self.network], check=True)

    def _spawn(self, name, argv):
        folders = (self.state / "cgroups").read_text().split("\n")
        enter = "".join(f"echo $$ >'{folder}/cgroup.procs'; " for folder in folders) + 'exec "$@"'
        # GOGC trades memory for CPU time in Kubernetes' own programs.
        env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "HOME": str(self.state), "GOGC": "400"}
        with (self.state / f"{name}.log").open("a") as log:
            started = subprocess.Popen(
                ["sh", "-ec", enter, "sh", *argv],
                env=env,
                cwd=self.state,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (self.state / f"{name}.pid").write_text(str(started.pid))

    def _create_network(self):
        subprocess.run(["ip", "netns", "add", self.network], check=True)
        # Without an address of its own, a bridge takes one of its pods' and leaves them stale neighbours.
        steps = ["link add pods address 02:00:00:00:00:01 type bridge", f"address add {ADDRESS}/24 dev pods"]
        steps += ["link set lo up", "link set pods up", f"route add {settings.SERVICES} dev pods"]
        subprocess.run(["ip", "-n", self.network, "-batch", "-"], input="\n".join(steps), text=True, check=True)

    def _create_cgroups(self):
        """Below our own, whose limits then cover the cluster."""
        own = own_cgroups()
        folders = {name: Path("/sys/fs/cgroup", name, own[name], self.network) for name in CGROUPS}
        (self.state / "cgroups").write_text("\n".join(map(str, folders.values())))
        for folder in folders.values():
            folder.mkdir()
        # By default the whole cluster would weigh as much as one process beside it, and its pods would starve.
        (folders["cpu"] / "cpu.shares").write_text(str(5 * 1024))
        for name in ("cpuset.cpus", "cpuset.mems"):
            (folders["cpuset"] / name).write_text((folders["cpuset"].parent / name).read_text())

    def _start_node(self):
        apart = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
        self._spawn(
            "node", ["ip", "netns", "exec", self.network, *apart, "bash", "-ec", settings.node_script(self.state)]
        )

    def _install(self, addon):
        built, root = programs.folder_of(addon), self.state / addon
        for folder in _CERTIFICATE_FOLDERS:
            (root / folder).mkdir(parents=True)
            for name in ("tls.crt", "tls.key"):
                shutil.copy(self.state / name, root / folder)
        for file in (built / "program", self.kubeconfig):
            shutil.copy(file, root)
        items = [yaml.load(file.read_text(), yaml.CSafeLoader) for file in (built / "crds").iterdir()]
        for crd in items:
            # Older versions would need a webhook that converts them.
            crd["spec"]["versions"] = [version for version in crd["spec"]["versions"] if version["storage"]]
        items.append(self._webhook(addon, "Validating", "validate"))
        if addon == "kueue":
            items.append(self._webhook(addon, "Mutating", "mutate"))
        else:
            # It does not start without this Secret, and fills it with a certificate that nothing here reads.
            secret = {"name": "training-operator-webhook-cert", "namespace": "kubeflow"}
            items.append({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kubeflow"}})
            items.append({"apiVersion": "v1", "kind": "Secret", "metadata": secret})
        everything = {"apiVersion": "v1", "kind": "List", "items": items}
        self.wait(f"{addon}'s objects", lambda: self.kubectl("apply", "--server-side", "-f-", given=everything))
        self.wait("CRDs", lambda: self.kubectl("wait", "--for=condition=Established", "crd", "--all"))

    def _webhook(self, addon, kind, verb):
        url = f"https://127.0.0.1:{settings.WEBHOOK_PORTS[addon]}/{verb}-kubeflow-org-v1-tfjob"
        operations = ["CREATE", "UPDATE"] if verb == "validate" else ["CREATE"]
        rule = {"apiGroups": ["kubeflow.org"], "apiVersions": ["v1"], "resources": ["tfjobs"], "operations": operations}
        hook = {
            "name": f"{verb}.tfjob.{addon}.test",
            "clientConfig": {"url": url, "caBundle": settings.encoded(self.state / "tls.crt")},
            "rules": [rule],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": f"{kind}WebhookConfiguration",
            "metadata": {"name": addon},
            "webhooks": [hook],
        }


def _lives(pid):
    try:
        return ") Z " not in Path("/proc", str(pid), "stat").read_text()
    except OSError:
        return False
