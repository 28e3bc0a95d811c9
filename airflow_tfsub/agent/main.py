"""The zipapp's entry: `python agent.pyz PLAN ROLE INDEX`, run in an empty folder of the replica's own."""

from __future__ import annotations

import sys

from .node import Node
from .plan import Plan


def main() -> int:
    """Each kind of agent imports only its own modules, which keeps it small and quick to start."""
    if sys.argv[1] == "confine":
        from . import confine

        return confine.main(sys.argv[2], sys.argv[3:])
    if sys.argv[1] == "yarn":
        from . import yarn

        return yarn.main(sys.argv[2], int(sys.argv[3]), run)
    if sys.argv[1] == "kubernetes":
        from . import kubernetes

        return kubernetes.main(sys.argv[2], sys.argv[3:], run)
    uri, role, index = sys.argv[1:]
    return run(Node.from_variables(), uri, role, int(index))


def run(node: Node, uri: str, role: str, index: int) -> int:
    plan = Plan.from_json(node.store(uri).read_json(uri))
    if plan.server:
        from .service import Service

        return Service(node, plan, plan.server, role, index).run()
    from .replica import Replica

    return Replica(node, plan, role, index).run()
