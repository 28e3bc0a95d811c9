"""The storage goes away during an export, a rollout or a stop: for Airflow, or for a service's replicas."""

import time

import pytest

from airflow_tfsub.models.repository import Repository
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS
from tests.harness.serving import OWN_COMMAND, Load, publish_factor, with_known_token

pytestmark = [pytest.mark.faults, pytest.mark.remote, pytest.mark.timeout(2400)]
# In any run, longer than a store's own retries.
OUTAGE_SECONDS = max(45, 60 * TIMEOUTS.scale)


def begin(case, dag, **conf):
    case.task = "release"
    case.trigger(dag, **OWN_COMMAND, **conf).run.until("release", "running", "success", "failed")
    return case


def result(case):
    with case.resting():
        assert case.run.end() == {"release": ("success", 1)}
    return case.run.result("release")


def serve(case, factor):
    with_known_token(case.testbed.cluster, "m")
    publish_factor(case.testbed.cluster, factor)
    return result(begin(case, "serve"))


@pytest.mark.parametrize(
    ("kind", "request_pattern"), [("down", r"GET \S+/desired.json"), ("half-open", r"GET \S+/models/m/2/factor")]
)
def test_a_service_answers_while_its_replicas_are_cut_off_during_a_rollout(case, kind, request_pattern):
    first = serve(case.connect("replicas' proxy", "services"), 2)
    publish_factor(case.testbed.cluster, 3)
    with Load(first["endpoints"], kept_alive=False) as load:
        with case.testbed.trouble("replicas", kind, request_pattern) as has_begun:
            begin(case, "serve").until(has_begun)
            with case.resting():
                time.sleep(OUTAGE_SECONDS)
            load.assert_saw(2)
            assert case.run.task("release")["state"] == "running"
        assert result(case) == {**first, "version": 2}
        load.assert_saw(2, 3)


def test_a_rollout_a_rollback_and_a_stop_that_begin_in_an_outage_wait(case):
    serve(case.connect("proxies", "services"), 2)
    publish_factor(case.testbed.cluster, 3)
    versions = []
    for dag in ("serve", "rollback", "stop"):
        with case.testbed.trouble("storage", "down"):
            begin(case, dag)
            with case.resting():
                time.sleep(OUTAGE_SECONDS)
        versions.append(result(case).get("version"))
        assert "Trying for up to" in case.log
    assert (versions, case.testbed.cluster.backend.list()) == ([2, 1, None], {})


def test_an_export_whose_copy_is_cut_short_publishes_one_whole_version(case):
    case.connect("proxies").store.write(f"{case.testbed.root}/trained/factor", b"2")
    with case.testbed.trouble("storage", "down", r"PUT \S+/\.draft-\S+/manifest|PUT \S+/\.issued/") as has_begun:
        begin(case, "export", model=f"{case.testbed.root}/trained").until(has_begun)
        with case.resting():
            time.sleep(2 * OUTAGE_SECONDS)
    exported = result(case)
    assert Repository(case.testbed.cluster.workspace).versions("m") == [exported["version"]]
    assert (case.store.read(f"{exported['uri']}/factor"), "Trying for up to" in case.log) == (b"2", True)
