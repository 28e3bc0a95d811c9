"""The cgroup v1 hierarchies that the cluster's node needs."""

import re
from pathlib import Path

CGROUPS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")
_NEEDS_V1 = """The Kubernetes test cluster needs cgroup v1 with a hierarchy for each controller.
This machine has none for {missing}.
Most current distributions have only cgroup v2. Do one of these:
- Leave Kubernetes out: make test-clusters CLUSTERS="local yarn"
- Test on kind, which runs on cgroup v2: kind create cluster, and then as "On kind" in CONTRIBUTING.md says."""


def own_cgroups(listing=None):
    """Return this process's cgroup in each hierarchy, or exit with what to do instead."""
    listing = Path("/proc/self/cgroup").read_text() if listing is None else listing
    own = dict(re.findall(r"^\d+:(?:name=)?(\w+):/(.*)$", listing, re.MULTILINE))
    if missing := [name for name in CGROUPS if name not in own]:
        raise SystemExit(_NEEDS_V1.format(missing=", ".join(missing)))
    return own
