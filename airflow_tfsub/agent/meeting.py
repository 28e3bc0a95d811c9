"""Hold a port, learn the peers' addresses, and describe the cluster to TensorFlow."""

from __future__ import annotations

import json
import socket
from typing import Any, Callable

from .plan import Folder, Plan

_NO_PROXY = ("no_grpc_proxy", "no_proxy", "NO_PROXY")


def hold_port(wanted: int = 0) -> socket.socket:
    """A bound socket that never listens. TensorFlow can share its port; nothing else can take it first."""
    held = socket.socket()
    try:
        held.bind(("", wanted))
    except OSError:
        held.bind(("", 0))
    # Set before the bind, this would let the kernel hand the same port to two replicas.
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return held


def gather_addresses(plan: Plan, folder: Folder, pause: Callable[[], None]) -> dict[str, list[str]]:
    """The leader's part. Only it reads every report, so requests grow linearly with the replicas."""
    addresses: dict[str, list[str]] = {}
    for role in plan.roles:
        for replica in plan.replicas_of([role]):
            report = folder.read_report(replica)
            while not (report and report.port):
                pause()
                report = folder.read_report(replica)
            addresses.setdefault(role, []).append(address(report.host, report.port))
    return addresses


def await_cluster(folder: Folder, pause: Callable[[], None]) -> dict[str, Any]:
    while True:
        cluster: dict[str, Any] | None = folder.store.read_json(folder.cluster)
        if cluster:
            return cluster
        pause()


def name_of(role: str, chief_name: str) -> str:
    """What the script calls a role."""
    return chief_name if role == "chief" else role


def tensorflow_env(
    addresses: dict[str, list[str]], role: str, index: int, chief_name: str, env: dict[str, str]
) -> dict[str, str]:
    # An evaluator needs itself in its cluster, but listed in the others' it stalls ParameterServerStrategy.
    cluster = {name: hosts for name, hosts in addresses.items() if name != "evaluator" or role == "evaluator"}
    config: dict[str, Any] = {
        "cluster": {name_of(name, chief_name): hosts for name, hosts in cluster.items()},
        "task": {"type": name_of(role, chief_name), "index": index},
    }
    if chief_name == "master":
        # Without this, tf.contrib.learn takes worker 0 for the chief.
        config["environment"] = "cloud"
    # gRPC would send the replicas' traffic to http_proxy, and hang there. It reads only the first of these lists.
    exempt = next((env[name] for name in _NO_PROXY if env.get(name)), "").split(",")
    peers = sorted({address.rpartition(":")[0] for hosts in addresses.values() for address in hosts})
    return {
        "TF_CONFIG": json.dumps(config),
        "TF_GRPC_REUSE_PORT": "true",
        "no_grpc_proxy": ",".join(filter(None, [*exempt, *peers])),
    }


def address(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
