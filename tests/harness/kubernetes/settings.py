"""The cluster's addresses, and each daemon's files and arguments."""

import base64
import json
import resource
import subprocess
from pathlib import Path

from tests.harness.kubernetes import images
from tests.harness.kubernetes.cgroups import CGROUPS
from tests.harness.kubernetes.programs import BIN, CNI, folder_of

NODE, ADDRESS = "node", "10.246.0.1"
PODS, SERVICES = "10.246.0.0/24", "10.247.0.0/24"
SERVER = f"https://{ADDRESS}:6443"
# The kubelet would set these for the whole machine, so it is shown plain files that hold what it wants.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
WEBHOOK_PORTS = {"operator": 9443, "kueue": 9444}


def kubeconfig(server, authority, user):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority-data": authority}}],
        "users": [{"name": "test", "user": user}],
    }


def encoded(file):
    return base64.b64encode(file.read_bytes()).decode()


def write_files(state):
    """One certificate is the authority, every server's and the administrator's. The tests use service accounts."""
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/O=system:masters/CN=admin"]
    extensions = [f"subjectAltName=IP:{ADDRESS},IP:127.0.0.1", "keyUsage=digitalSignature,keyEncipherment,keyCertSign"]
    files = ["-keyout", state / "tls.key", "-out", state / "tls.crt"]
    subprocess.run([*request, *files, *(f"-addext={each}" for each in extensions)], check=True, capture_output=True)
    certificate = encoded(state / "tls.crt")
    admin = {"client-certificate-data": certificate, "client-key-data": encoded(state / "tls.key")}
    for name, content in {"kubeconfig": kubeconfig(SERVER, certificate, admin), **_node_files(state)}.items():
        (state / name).parent.mkdir(exist_ok=True)
        (state / name).write_text(content if isinstance(content, str) else json.dumps(content))


def daemons(state):
    """Those that need only the cluster's network."""
    crt, key, client = state / "tls.crt", state / "tls.key", f"--kubeconfig={state}/kubeconfig"
    quiet = [client, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400"]
    # This etcd cannot be asked how far it is. Unless it says so itself, the API server's cache lags.
    etcd = [f"--data-dir={state}/etcd", "--unsafe-no-fsync", "--experimental-watch-progress-notify-interval=500ms"]
    server = {
        "etcd-servers": "http://localhost:2379",
        "advertise-address": ADDRESS,
        "service-cluster-ip-range": SERVICES,
        "authorization-mode": "RBAC",
        "service-account-issuer": SERVER,
        "kubelet-preferred-address-types": "InternalIP",
        **dict.fromkeys(("client-ca-file", "tls-cert-file", "kubelet-client-certificate"), crt),
        **dict.fromkeys(("tls-private-key-file", "kubelet-client-key"), key),
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), key),
    }
    controllers = [f"--root-ca-file={crt}", f"--flex-volume-plugin-dir={state}/plugins"]
    # Both have the paths of their certificates built in, so each gets a root of its own.
    operator = ["--enable-scheme=tfjob", "--metrics-bind-address=0", "--health-probe-bind-address=0"]
    firewall = [client, f"--hostname-override={NODE}", f"--service-cluster-ip-range={SERVICES}", "--health-port=0"]
    firewall += ["--run-router=false", "--run-service-proxy=false", "--enable-cni=false"]
    return {
        "firewall": [folder_of("firewall") / "program", *firewall],
        "etcd": [BIN / "etcd", *etcd],
        "apiserver": [BIN / "kube-apiserver", *(f"--{name}={value}" for name, value in server.items())],
        "controllers": [BIN / "kube-controller-manager", *quiet, *controllers],
        "scheduler": [BIN / "kube-scheduler", *quiet],
        "proxy": [BIN / "kube-proxy", f"--config={state}/proxy.json"],
        "dns": [BIN / "coredns", "-conf", state / "Corefile"],
        "operator": ["chroot", state / "operator", "/program", "--kubeconfig=/kubeconfig", *operator],
        "kueue": ["chroot", state / "kueue", "/program", "--kubeconfig=/kubeconfig", "--config=/kueue.json"],
    }


def node_script(state):
    """Process 1 of the node. Its mounts and its pods end with it."""
    steps = [f"hostname {NODE}", "mount -t tmpfs tmpfs /run", "mount -t tmpfs tmpfs /sys/fs/cgroup"]
    steps += [f"mkdir {name}; mount --bind {name} /var/{name}" for name in ("lib", "log")]
    steps += ["mount --bind resolv.conf /etc/resolv.conf"]
    for name in CGROUPS:
        options = "none,name=systemd" if name == "systemd" else name
        steps += [f"mkdir /sys/fs/cgroup/{name}; mount -t cgroup -o {options} cgroup /sys/fs/cgroup/{name}"]
    for number, (name, value) in enumerate(_SYSCTLS.items()):
        steps += [f"echo {value} >/run/{number}; mount --bind /run/{number} /proc/sys/{name}"]
    steps += ["mount --make-rshared /", "containerd --config containerd.toml >containerd.log 2>&1 &"]
    steps += ["until test -S /run/containerd/containerd.sock; do sleep 0.1; done"]
    steps += [f"ctr -n k8s.io images import {image}" for image in images.write_images(state)]
    flags = f"--config kubelet.json --kubeconfig kubeconfig --node-ip {ADDRESS} --volume-plugin-dir {state}/plugins"
    return "\n".join([*steps, f"{BIN}/kubelet {flags} &", "wait -n"])


def _node_files(state):
    container = json.loads(subprocess.run(["ctr", "oci", "spec"], check=True, capture_output=True).stdout)
    del container["process"]["rlimits"]
    container["mounts"] += [
        {"type": "bind", "source": path, "destination": path, "options": ["bind", "ro"]} for path in images.MOUNTED
    ]
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "hairpinMode": True}
    bridge["ipam"] = {"type": "host-local", "subnet": PODS, "gateway": ADDRESS}
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    return {
        "resolv.conf": f"nameserver {ADDRESS}\n",
        "container.json": container,
        "cni/pods.conflist": {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]},
        "containerd.toml": f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
            [{cri}]
            sandbox_image = "{images.PAUSE}"
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni = {{bin_dir = "{CNI}", conf_dir = "{state}/cni"}}
            [{cri}.containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{state}/container.json"
        """,
        "kubelet.json": {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "authentication": {"x509": {"clientCAFile": f"{state}/tls.crt"}},
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "maxPods": 240,
            # Better values than its own take a right that root may lack.
            "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            # However full the disk is, since the images cannot be pulled again.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
            "volumeStatsAggPeriod": "5s",
        },
        "proxy.json": {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": f"{state}/kubeconfig"},
            "hostnameOverride": NODE,
            "mode": "iptables",
            "clusterCIDR": PODS,
            "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
            # With anything else it would resize the whole machine's table.
            "conntrack": {"maxPerCore": 0},
        },
        "client-resolv.conf": f"nameserver {ADDRESS}\nsearch cluster.local\noptions ndots:3 timeout:2\n",
        "Corefile": f"""
            . {{
                bind {ADDRESS}
                kubernetes cluster.local {{
                    kubeconfig {state}/kubeconfig test
                }}
            }}
        """,
        "kueue/kueue.json": {
            "apiVersion": "config.kueue.x-k8s.io/v1beta2",
            "kind": "Configuration",
            "integrations": {"frameworks": ["kubeflow.org/tfjob", "batch/job"]},
            "internalCertManagement": {"enable": False},
            "leaderElection": {"leaderElect": False},
            "webhook": {"host": "127.0.0.1", "port": WEBHOOK_PORTS["kueue"]},
            "metrics": {"bindAddress": "0"},
            "health": {"healthProbeBindAddress": "0"},
            "featureGates": {"MultiKueue": False, "VisibilityOnDemand": False},
        },
    }
