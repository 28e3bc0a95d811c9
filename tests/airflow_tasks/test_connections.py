"""From Airflow's connections to a site."""

from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse

from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.hooks.connections import site_for
from airflow_tfsub.triggers.watch import WatchTrigger
from airflow_tfsub.triggers.watches import UNCONNECTED_SECONDS, JobWatch

YARN = "tfsub-yarn://me@rm1.invalid:8088/gateway%2Fyarn?webhdfs_conn_id=hdfs&s3_conn_id=aws"


@pytest.mark.parametrize("error", [ErrorType.CONNECTION_NOT_FOUND, ErrorType.API_SERVER_ERROR])
def test_only_a_default_connection_that_is_known_to_be_missing_means_this_machine(monkeypatch, error):
    comms = SimpleNamespace(send=lambda *_, **__: ErrorResponse(error=error))
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms, raising=False)
    if error == ErrorType.CONNECTION_NOT_FOUND:
        assert site_for("tfsub_default").backend.one_machine
    else:
        with pytest.raises(Unavailable, match="did not say whether"):
            site_for("tfsub_default")


def test_a_yarn_connection_draws_on_airflows_webhdfs_and_aws_connections(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", YARN)
    monkeypatch.setenv("AIRFLOW_CONN_AWS", "aws://key:secret@/?endpoint_url=http%3A%2F%2Fs3.invalid&verify=false")
    with pytest.raises(SpecError, match='webhdfs_conn_id: Airflow has no connection "hdfs"'):
        site_for("cluster")
    monkeypatch.setenv("AIRFLOW_CONN_HDFS", "webhdfs://me@nn1.invalid,nn2.invalid:50470/prefix?use_ssl=True")
    site = site_for("cluster")
    assert site.backend._manager.urls == ["http://rm1.invalid:8088/gateway/yarn"]
    assert site.workspace.store.urls == [f"https://nn{number}.invalid:50470/prefix" for number in (1, 2)]
    assert site.workspace.uri == "hdfs:///user/me/tfsub"
    assert site.workspace.stores.s3.for_agents() | {"region_name": None} == {
        "endpoint_url": "http://s3.invalid",
        "region_name": None,
        "verify": False,
        "keys": ["key", "secret", None],
    }


def test_a_trigger_waits_on_while_its_connection_cannot_be_read(monkeypatch):
    comms = SimpleNamespace(send=lambda *_, **__: ErrorResponse(error=ErrorType.API_SERVER_ERROR))
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms, raising=False)
    trigger = WatchTrigger(JobWatch(conn_id="tfsub_default", job="job", watcher="try").to_json())
    assert trigger._poll() == (UNCONNECTED_SECONDS, UNCONNECTED_SECONDS)
