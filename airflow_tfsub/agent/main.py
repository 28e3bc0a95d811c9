"""The zipapp's entry: `python agent.pyz PLAN ROLE INDEX`, run in an empty folder of the replica's own."""

from __future__ import annotations

import sys

from .plan import Plan
from .store import open_store


def main() -> int:
    if sys.argv[1] == "confine":
        from . import confine

        return confine.main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    uri, role, index = sys.argv[1:]
    plan = Plan.from_json(open_store(uri).read_json(uri))
    # Each kind imports only its own modules, which keeps a job's agent small and quick to start.
    if plan.server:
        from .service import Service

        return Service(plan, plan.server, role, int(index)).run()
    from .replica import Replica

    return Replica(plan, role, int(index)).run()
