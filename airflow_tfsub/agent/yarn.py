"""The agent's start in a YARN container: `python agent.pyz yarn ROLE INDEX`, beside the launch's own file."""

from __future__ import annotations

import contextlib
import json
import locale
import os
import signal
import socket
import sys
import traceback
from typing import Any, Callable
from urllib.parse import urlsplit

from . import process
from .hadoop_tokens import Token, hdfs_token
from .node import Node
from .store import Store, join
from .webhdfs import SCHEMES
from .webhdfs_client import Client

LAUNCH_FILE = "tfsub-launch.json"
# HDFS may be away for this long before a replica that needs it fails.
PATIENCE_SECONDS = 600.0
# A ResourceManager may stop renewing a token three hours before the end of its life.
TOKEN_MARGIN_SECONDS = 3.5 * 3600
_EXECUTORS = ("default_container_executor", "container-executor ")
_IN_CONTAINER = ("/.dockerenv", "/run/.containerenv")


def main(role: str, index: int, run: Callable[[Node, str, str, int], int]) -> int:
    """YARN forgets an exit code within seconds, and may refuse to show a running job. So replicas leave signs.

    A sign is an empty folder whose name says it all, which takes one request to make and one to read them all.
    """
    with open(LAUNCH_FILE, encoding="utf-8") as file:
        launch = json.load(file)
    _mend_locale()
    token = _token()
    access = _access(launch["hdfs"], token)
    if login := access.get("login"):
        login["keytab"] = os.path.abspath(login["keytab"])
        login["principal"] = login["principal"].replace("_HOST", os.environ["NM_HOST"].lower())
    store, replica = Client(access, PATIENCE_SECONDS), f"{role}-{index}"
    node = _node(launch, role, store, token if "delegation" in access["params"] and not login else None)
    sign = join(launch["folder"], "signs", ",".join([replica, os.environ["CONTAINER_ID"], os.environ["NM_HOST"]]))

    def sign_off(code: int) -> None:
        hasty = Client(access, 5)
        with contextlib.suppress(OSError):
            # After the launch's folder is removed, this would bring it back.
            if hasty.stat(sign):
                hasty.make_folder(f"{sign},{code}")

    def work() -> int:
        try:
            # Briefly at first: with a wrong address or token, nobody would learn why the replica is silent.
            Client(access, 60).make_folder(sign)
            return run(node, launch["plan"], role, index)
        except Exception:
            traceback.print_exc()
            with contextlib.suppress(OSError):
                Client(access, 0).write(join(launch["folder"], "errors", replica), traceback.format_exc().encode())
            return 1

    code = _guarded(work, sign_off)
    # After a signal's code, a node would not start the replica again in place, and its address might move.
    return 1 if launch["service"] else code


def _guarded(work: Callable[[], int], sign_off: Callable[[int], None]) -> int:
    """Run `work` in a child outside the container's process group. Whichever of the two dies, the other cleans up.

    YARN kills only that group, 250 ms after its SIGTERM or with no warning at all. An agent in it would leave the
    script running, and its last lines unshipped.
    """
    process.adopt_orphans()
    parent, child = os.getpid(), os.fork()
    if not child:
        os.setsid()
        process.signal_when_orphaned(signal.SIGTERM)
        code = work() if os.getppid() == parent else 1
        sign_off(code)
        sys.stdout.flush()
        os._exit(code)
    signal.signal(signal.SIGTERM, lambda *_: process.send([child], signal.SIGTERM))
    pid = status = 0
    while pid != child:
        pid, status = os.wait()
    process.kill_descendants()
    if os.WIFEXITED(status):
        return os.WEXITSTATUS(status)
    sign_off(-os.WTERMSIG(status))
    return 128 + os.WTERMSIG(status)


def _token() -> Token | None:
    """The ResourceManager renews it for as long as the application lives."""
    with contextlib.suppress(OSError, KeyError), open(os.environ["HADOOP_TOKEN_FILE_LOCATION"], "rb") as file:
        return hdfs_token(file.read())
    return None


def _access(access: dict[str, Any], token: Token | None) -> dict[str, Any]:
    if token and "Authorization" not in access["headers"]:
        access["params"] = {"delegation": token.text}
    return access


def _node(launch: dict[str, Any], role: str, store: Store, token: Token | None) -> Node:
    image, host = launch["images"].get(role), os.environ["NM_HOST"]
    unfit = None
    if image and not _in_an_image():
        unfit = (
            f"image: this node does not run Docker containers, and YARN started the command without {image}. Ask the "
            "cluster's administrator for the Docker runtime, or use `requirements` or `environment` instead."
        )
    elif image and launch["network"] != "host":
        host = _own_address(launch["hdfs"]["urls"])
    # YARN leaves the domain out where it has none.
    name = os.environ.pop("TFSUB_DNS_NAME", ".")
    if not name.endswith("."):
        os.environ["TFSUB_DNS_NAME"] = name
    return Node(
        host,
        # The application's own folder on this node, which YARN removes at its end.
        cache=os.path.join(os.path.dirname(os.getcwd()), f"tfsub-cache-{role if image else 'node'}"),
        logs=os.environ["LOG_DIRS"].split(",")[0],
        stores=dict.fromkeys(SCHEMES, store),
        localized={uri: os.path.abspath(file) for uri, file in launch["localized"].items()},
        dns_name=os.environ.get("TFSUB_DNS_NAME"),
        expires=token and token.expires - min(TOKEN_MARGIN_SECONDS, (token.expires - token.issued) / 4),
        own_home=True,
        hurried=True,
        unfit=unfit,
    )


def _in_an_image() -> bool:
    """The NodeManager itself may run in one. But only a plain process descends from its executor."""
    plain = any(executor in line for line in process.ancestors() for executor in _EXECUTORS)
    return not plain and any(map(os.path.exists, _IN_CONTAINER))


def _own_address(urls: list[str]) -> str:
    """The one that routes to the cluster. Connecting a datagram socket sends nothing."""
    for url in urls:
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(url).hostname, 9))
            return str(probe.getsockname()[0])
    return socket.getfqdn()


def _mend_locale() -> None:
    """YARN forces en_US.UTF-8 on a node that may lack it, and then every shell complains."""
    try:
        locale.setlocale(locale.LC_CTYPE, "")
    except locale.Error:
        os.environ.update(LANG="C.UTF-8", LC_ALL="C.UTF-8")
