"""From Airflow's connections to a ClusterContext."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from airflow.sdk import Connection
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import (
    DRCount,
    ErrorResponse,
    GetDRCount,
    GetVariable,
    PutVariable,
    VariableResult,
)

from airflow_tfsub.backends.cluster import LOCAL
from airflow_tfsub.errors import ConnectionNotFound, SpecError, Unavailable
from airflow_tfsub.integrations import connections, missing_connection
from airflow_tfsub.integrations.connections import cluster_for
from airflow_tfsub.integrations.spark_connection import server_for
from airflow_tfsub.triggers.waiters import UNCONNECTED_SECONDS, JobWaiter
from airflow_tfsub.triggers.watch import WatchTrigger

CREATE_LOCAL = "\nairflow connections add tfsub_default --conn-type tfsub_local$"
YARN = "tfsub-yarn://me@rm1.invalid:8088/gateway%2Fyarn?webhdfs_conn_id=hdfs&s3_conn_id=aws"


class ApiServer:
    """It answers a task as Airflow's does, which says "not found" also when its database has failed."""

    def __init__(self):
        self.variables, self.is_up, self.database_is_up = {}, True, True

    def send(self, message=None, **more):
        message = message or more["msg"]
        if not self.is_up or (isinstance(message, GetDRCount) and not self.database_is_up):
            return ErrorResponse(error=ErrorType.API_SERVER_ERROR)
        if isinstance(message, PutVariable):
            self.variables[message.key] = message.value
        if isinstance(message, GetVariable):
            value = self.variables.get(message.key) if self.database_is_up else None
            missing = ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND)
            return VariableResult(key=message.key, value=value) if value else missing
        missing = ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND)
        return DRCount(count=0) if isinstance(message, GetDRCount) else missing


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", server := ApiServer(), raising=False)
    monkeypatch.setattr(missing_connection, "_remembered", False)
    return server


@pytest.mark.parametrize("part", ["is_up", "database_is_up"])
def test_only_a_default_connection_that_is_known_to_be_missing_means_this_machine(server, part):
    assert cluster_for("tfsub_default").conn_type == LOCAL
    setattr(server, part, False)
    for conn_id in ("tfsub_default", "cluster"):
        with pytest.raises(Unavailable, match="did not"):
            cluster_for(conn_id)


@pytest.mark.parametrize("setting", ["SECRETS__BACKEND", "WORKERS__SECRETS_BACKEND"])
def test_with_a_secrets_backend_a_missing_connection_is_retried_and_never_means_this_machine(
    server, monkeypatch, setting
):
    monkeypatch.setenv(f"AIRFLOW__{setting}", "airflow.secrets.local_filesystem.LocalFilesystemBackend")
    for conn_id, words in {"tfsub_default": CREATE_LOCAL, "cluster": "Check that its secrets backend"}.items():
        with pytest.raises(ConnectionNotFound, match=words) as raised:
            cluster_for(conn_id)
        assert not raised.value.permanent
    deferred = JobWaiter(conn_id="cluster", job="job", watcher="try", not_before=1)
    assert (deferred.poll(print), deferred.is_retrying) == (None, True)
    monkeypatch.setenv("AIRFLOW_CONN_TFSUB_DEFAULT", "tfsub-local://")
    assert cluster_for("tfsub_default").conn_type == LOCAL


def test_a_default_connection_that_has_been_a_cluster_never_means_this_machine_again(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_TFSUB_DEFAULT", "kubernetes://")
        cluster_for("tfsub_default")
    with pytest.raises(ConnectionNotFound, match=f"(?s)has been a kubernetes cluster.*{CREATE_LOCAL}"):
        cluster_for("tfsub_default")


def test_triggers_that_start_together_share_one_lookup_even_if_it_is_slow(monkeypatch):
    lookups = []

    def find_slowly(conn_id):
        lookups.append(conn_id)
        time.sleep(0.2)
        return Connection(conn_id=conn_id, conn_type=LOCAL)

    monkeypatch.setattr(connections, "find_in_task", find_slowly)
    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        clusters = list(pool.map(connections.shared_cluster_for, ["slow"] * 8, [started] * 8))
    assert (lookups, len({id(each.shared_with) for each in clusters})) == (["slow"], 1)


def test_a_yarn_connection_draws_on_airflows_webhdfs_and_aws_connections(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", YARN)
    monkeypatch.setenv("AIRFLOW_CONN_AWS", "aws://key:secret@/?endpoint_url=http%3A%2F%2Fs3.invalid&verify=false")
    with pytest.raises(SpecError, match='webhdfs_conn_id: Airflow has no connection "hdfs"'):
        cluster_for("cluster")
    monkeypatch.setenv("AIRFLOW_CONN_HDFS", "webhdfs://me@nn1.invalid,nn2.invalid:50470/prefix?use_ssl=True")
    cluster = cluster_for("cluster")
    assert cluster.backend._manager.urls == ["http://rm1.invalid:8088/gateway/yarn"]
    assert cluster.workspace.store.urls == [f"https://nn{number}.invalid:50470/prefix" for number in (1, 2)]
    assert cluster.workspace.uri == "hdfs:///user/me/tfsub"
    assert cluster.workspace.stores.s3.for_agents() | {"region_name": None} == {
        "endpoint_url": "http://s3.invalid",
        "region_name": None,
        "verify": False,
        "keys": ["key", "secret", None],
    }


def test_connections_to_google_to_a_role_and_to_spark_are_read_as_their_providers_write_them(monkeypatch):
    connections = {
        "cluster": {"conn_type": "tfsub_local", "extra": {"gcs_conn_id": "google", "s3_conn_id": "aws"}},
        "google": {
            "conn_type": "google_cloud_platform",
            "extra": {"extra__google_cloud_platform__is_anonymous": True, "key_path": "", "num_retries": 5},
        },
        "aws": {
            "conn_type": "aws",
            "extra": {"role_arn": "r", "service_config": {"sts": {"endpoint_url": "http://s"}}},
        },
        "spark": {"conn_type": "spark_connect", "host": "sc://[::1]:1/", "password": "a;b", "extra": {"use_ssl": True}},
        "master": {"conn_type": "spark", "host": "spark://master", "port": 7077},
    }
    for name, connection in connections.items():
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(connection))
    stores = cluster_for("cluster").workspace.stores
    assert stores.gcs.for_agents()["is_anonymous"] is True
    assert [stores.s3.for_agents()[key] for key in ("role", "sts_endpoint_url")] == [{"RoleArn": "r"}, "http://s"]
    assert (
        server_for("spark")
        ._url("id")
        .startswith("sc://[::1]:1/;user_id=airflow;token=a%3Bb;use_ssl=true;session_id=id")
    )
    with pytest.raises(SpecError, match='the host of "master" must be a Spark Connect server'):
        server_for("master")


def test_a_trigger_waits_on_while_its_connection_cannot_be_read(monkeypatch):
    comms = SimpleNamespace(send=lambda *_, **__: ErrorResponse(error=ErrorType.API_SERVER_ERROR))
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms, raising=False)
    trigger = WatchTrigger(JobWaiter(conn_id="tfsub_default", job="job", watcher="try").to_json())
    assert trigger._poll() == (UNCONNECTED_SECONDS, UNCONNECTED_SECONDS)
