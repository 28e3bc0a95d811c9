"""The agent's start in a pod: `python agent.pyz kubernetes ROLE [COMMAND...]`, beside the launch's own file."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from typing import Any, Callable

from .node import Node
from .plan import STOPPED_EXIT, Plan, Report
from .store import Store

# Where the launch's Secret, its ConfigMaps and an empty folder are mounted.
LAUNCH_FOLDER, BUNDLES_FOLDER, WORK_FOLDER = "/tfsub/launch", "/tfsub/bundles", "/tfsub/work"
# And the one that the agent shares with a server in another container.
MODELS_FOLDER = "/models"
# In place of a role, for the init container of such a pod.
SET_UP = "set-up"
LAUNCH_FILE, AGENT_FILE, PLAN_FILE = "launch.json", "agent.pyz", "plan.json"
# The one that TFJob's Services lead to, and that a service's readiness probe tries.
PORT = 2222
# Storage may be away for this long before a replica that needs it fails.
PATIENCE_SECONDS = 600.0
_TERMINATION_LOG = "/dev/termination-log"


def main(role: str, command: list[str], run: Callable[[Node, str, str, int], int]) -> int:
    # Process 1 gets only the signals that it has a handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED_EXIT))
    with open(os.path.join(LAUNCH_FOLDER, LAUNCH_FILE), encoding="utf-8") as file:
        launch = json.load(file)
    began_in = os.getcwd()
    os.chdir(WORK_FOLDER)
    # Briefly at first: with a wrong address, nobody would learn why the replica is silent.
    try:
        Node("", stores=_stores(launch, 60)).store(launch["plan"]).stat(launch["plan"])
    except OSError as error:
        print(f"This pod cannot reach the workspace: {error}")
        return 1
    node = Node(
        os.environ["TFSUB_AGENT_HOST"],
        stores=_stores(launch, PATIENCE_SECONDS),
        localized=launch["localized"],
        mounted=launch["mounted"],
        port=PORT,
        peers=launch["peers"],
        command=command,
        start_folder=began_in,
        echo=True,
        last_words=_leave_report,
        models=MODELS_FOLDER if launch["beside"] else None,
    )
    if role == SET_UP:
        from .model_files import set_up_beside

        set_up_beside(node, Plan.from_json(node.store(launch["plan"]).read_json(launch["plan"])))
        return 0
    return run(node, launch["plan"], role, int(os.environ["TFSUB_AGENT_INDEX"]))


def _stores(launch: dict[str, Any], patience: float) -> dict[str, Store]:
    from . import s3
    from .s3_client import Keys, S3Client
    from .s3_keys import PodKeys

    keys = launch["s3"].get("keys")
    client = S3Client(launch["s3"], (lambda: Keys(*keys)) if keys else PodKeys())
    stores: dict[str, Store] = dict.fromkeys(s3.SCHEMES, s3.S3(client, patience))
    if launch["hdfs"]:
        from . import webhdfs, webhdfs_client

        stores.update(dict.fromkeys(webhdfs.SCHEMES, webhdfs_client.Client(launch["hdfs"], patience)))
    return stores


def _leave_report(report: Report) -> None:
    """In the pod's status, which holds 4 kB, for a job without a workspace."""
    words = {"reason": report.reason, "exit_code": report.exit_code, "message": report.message[-600:]}
    with contextlib.suppress(OSError), open(_TERMINATION_LOG, "w", encoding="ascii") as file:
        json.dump({"tfsub": words}, file)
