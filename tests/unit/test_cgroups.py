import pytest

from tests.harness.kubernetes.cgroups import own_cgroups
from tests.harness.support import ROOT


def test_a_machine_with_only_cgroup_v2_is_told_how_to_use_kind():
    with pytest.raises(SystemExit, match=r'(?s)needs cgroup v1.*none for cpu, .*kind create cluster.*"On kind"'):
        own_cgroups("0::/user.slice/user-1000.slice/session-1.scope\n")
    assert "### On kind" in (ROOT / "CONTRIBUTING.md").read_text()
