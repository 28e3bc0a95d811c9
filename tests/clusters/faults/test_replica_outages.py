"""A job's replicas are cut off from the workspace, while Airflow still reaches it."""

import json
import re
import time

import pytest

from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS

pytestmark = [pytest.mark.faults, pytest.mark.remote, pytest.mark.timeout(2400)]
OUTAGE_SECONDS = 60 * TIMEOUTS.scale
MODES = pytest.mark.parametrize(("mode", "kind"), [("blocking", "down"), ("deferred", "half-open")])


def last_snapshot(case):
    """The names of its files."""
    folder = f"{case.testbed.root}/jobs/{re.search(r'Job ([a-z0-9-]+),', case.log)[1]}/snapshots/1"
    names = [entry.name for entry in case.store.entries(folder) if entry.name.endswith(".json")]
    return set(json.loads(case.store.read(f"{folder}/{names[-1]}"))["files"]) if names else set()


@MODES
def test_training_goes_on_and_no_line_is_lost(case, mode, kind):
    case.connect("replicas' proxy").begin("once", mode)
    with case.resting(), case.testbed.trouble("replicas", kind):
        time.sleep(OUTAGE_SECONDS)
    with case.resting():
        case.until_followed(mode).finish().run.until("train", "success", "failed")
    case.assert_ends("success")
    case.assert_each_line_once()


@MODES
def test_a_checkpoint_whose_copy_is_cut_short_is_copied_afterwards(case, mode, kind):
    case.connect("replicas' proxy").begin("once", mode).until(lambda: last_snapshot(case))
    with case.resting(), case.testbed.trouble("replicas", kind, r"PUT \S+/snapshots/1/files/") as has_begun:
        (case.folder / "save").touch()
        case.until(has_begun)
        time.sleep(OUTAGE_SECONDS)
        assert last_snapshot(case) == {"early-1"}
    with case.resting():
        case.until(lambda: last_snapshot(case) == {"early-1", "asked"})
    case.finish().assert_ends("success")


@pytest.mark.parametrize(
    ("mode", "kind"), [pytest.param("blocking", "down", marks=pytest.mark.few), ("deferred", "half-open")]
)
def test_the_task_waits_for_a_final_upload_that_is_cut_short(case, mode, kind):
    case.connect("replicas' proxy").begin("once", mode)
    with case.resting(), case.testbed.trouble("replicas", kind, r"PUT \S+/saved_model") as has_begun:
        case.finish().until(has_begun)
        time.sleep(OUTAGE_SECONDS)
        assert case.run.task("train")["state"] in ("running", "deferred")
    with case.resting():
        case.run.until("train", "success", "failed")
    case.assert_ends("success")
    case.assert_each_line_once()
