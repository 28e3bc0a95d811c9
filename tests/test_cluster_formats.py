"""What an earlier release left on a cluster must open whole. Each sample was taken from a real one, in mid-job."""

import json
import os
import shutil

from airflow_tfsub.backends.site import LOCAL, open_site
from airflow_tfsub.backends.yarn.backend import OFFLINE, YarnBackend
from airflow_tfsub.backends.yarn.options import Options
from airflow_tfsub.spec.settings import Settings
from tests.support import ROOT

STORED = ROOT / "tests" / "formats" / "1" / "clusters"


def test_a_yarn_launch_is_found_with_its_application_and_its_containers(tmp_path):
    name = "train-2c36fbf210-67ab2f"
    # Signs are empty folders, which git does not keep.
    for sign, modified in json.loads((STORED / "signs.json").read_text()).items():
        (folder := tmp_path / "yarn" / name / "signs" / sign).mkdir(parents=True)
        os.utime(folder, (modified, modified))
    shutil.copy(STORED / "tfsub-launch.json", tmp_path / "yarn" / name)
    backend = YarnBackend(open_site(LOCAL, {}, Settings(workspace=str(tmp_path))).workspace, Options.parse(OFFLINE))
    assert backend.launches() == {name: {"deployment": "test", "job": "train-2c36fbf210-1"}}
    observer = backend._observer(name)
    assert (observer.name, observer.replicas, observer.service) == (name, ["worker-0", "worker-1"], False)
    signs = observer.folder.signs()
    assert signs.application_id == "application_1798315888303_0036"
    assert {replica: (only.host, only.exit_code) for replica, [only] in signs.containers.items()} == {
        "worker-0": ("node1.yarn.test", None),
        "worker-1": ("node2.yarn.test", 0),
    }
