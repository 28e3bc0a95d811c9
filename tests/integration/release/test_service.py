"""Each kind of server, on the local backend. tests/clusters/contract has what holds on every backend."""

import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from airflow_tfsub.errors import ModelError, ServiceFailed, SpecError
from airflow_tfsub.release.catalogue import Catalogue
from airflow_tfsub.serving.controller import ServiceController
from tests.harness.serving import (
    OWN,
    OWN_COMMAND,
    PREDICT,
    ROW,
    Load,
    begin,
    factor,
    publish,
    publish_factor,
    roll_back,
    serve,
)
from tests.harness.support import eventually, http, processes, reserved_port


def pids(cluster):
    return {each.pid for each in processes(cluster.workspace.uri)}


def listening(cluster):
    ours = pids(cluster)
    return {each.laddr.ip for each in psutil.net_connections() if each.pid in ours and each.status == "LISTEN"}


@pytest.fixture
def model(cluster, made):
    return publish(cluster, made / "double")


@pytest.mark.slow
def test_the_built_in_server_goes_on_through_models_that_are_unfit_in_each_way(cluster, made, model):
    first, damaged = serve(cluster, model), publish(cluster, made / "triple")
    started = pids(cluster)
    assert (first["server"], listening(cluster) - {"::ffff:127.0.0.1"}) == ("builtin", {"127.0.0.1"})
    data = next(Path(damaged["uri"]).glob("variables/*.data*"))
    data.write_bytes(bytes(data.stat().st_size))
    with Load(first["endpoints"]) as load:
        with pytest.raises(ServiceFailed, match=r"(?s)Version 1 stays in service.*version 2 did not load: .*hecksum"):
            serve(cluster, damaged)
        with pytest.raises(ServiceFailed, match=r"Version 3 predicts NaN. The request was made from its signature"):
            serve(cluster, publish(cluster, made / "nan"))
        with pytest.raises(ServiceFailed, match=r"answered 400: .*x has shape \[1, 3\][^\n]*\)\.\n"):
            serve(cluster, model, sample={"instances": [[1, 2, 3]]})
        assert serve(cluster, model, sample=json.dumps(ROW)) == first
        load.assert_saw(2)
    assert pids(cluster) == started


def test_a_version_that_does_not_fit_beside_the_served_one_is_given_up_first(cluster, made, model):
    served = serve(cluster, model)
    [server] = [each for each in processes(cluster.workspace.uri) if "/models/m/1" in " ".join(each.cmdline())]
    memory = server.memory_info()
    tight = {"resources": f"memory={int(1.5 * (memory.rss - memory.shared)) >> 20}M"}
    served = serve(cluster, model, **tight)
    with Load(served["endpoints"]) as load:
        with pytest.raises(ServiceFailed, match="A rollout holds two versions at once"):
            serve(cluster, publish(cluster, made / "triple"), **tight)
        load.assert_saw(2)


def test_the_real_server_is_the_default_where_there_is_one_and_is_kept_to_loopback(cluster, model, real_server):
    port = reserved_port()
    service = serve(cluster, "m", port=port)
    assert (service["server"], service["endpoints"]) == ("tensorflow_serving", [f"http://127.0.0.1:{port}"])
    assert listening(cluster) == {"127.0.0.1"}
    with socket.create_connection(service["grpc_endpoints"][0].split(":")) as grpc:
        assert grpc.recv(4) == b"grpc"


@pytest.mark.parametrize("host", ["127.0.0.2", "0.0.0.0"])
def test_the_real_server_tries_a_candidate_where_no_request_reaches_it(cluster, made, model, real_server, host):
    first = serve(cluster, model, host=host, auth="none")
    assert listening(cluster) == {host}
    with Load(first["endpoints"]) as load:
        with pytest.raises(ServiceFailed, match=r"Version 2 cannot predict. The server answered 400: the weights are"):
            serve(cluster, publish(cluster, made / "broken"), host=host, auth="none")
        assert serve(cluster, publish(cluster, made / "triple"), host=host, auth="none") == {**first, "version": 3}
        assert http(f"{first['endpoints'][0]}/v1/models/m/labels/stable:predict", ROW)[1] == {"predictions": [[3, 3]]}
        load.let_run()
        assert roll_back(cluster) == first
        load.assert_saw(2, 3, 2)
    assert [each["version"] for each in http(first["endpoints"][0] + "/v1/models/m")[1]["model_version_status"]] == [
        "1"
    ]


def test_a_server_of_ones_own_is_replaced_behind_its_address_and_may_finish_its_requests(cluster):
    first = serve(cluster, publish_factor(cluster, 2), **OWN_COMMAND, replicas=2)
    url = first["endpoints"][0]
    with Load(first["endpoints"]) as load, ThreadPoolExecutor() as pool:
        for unfit, message in {-1: "500: the weights are spoilt", 9: "answered nothing", "x": "ValueError"}.items():
            with pytest.raises(ServiceFailed, match=f"(?s)Version 1 stays in service.*{message}"):
                serve(cluster, publish_factor(cluster, unfit), **OWN_COMMAND, replicas=2)
        slow = pool.submit(http, url + PREDICT, {"seconds": 4})
        assert serve(cluster, publish_factor(cluster, 3), **OWN_COMMAND, replicas=2) == {**first, "version": 5}
        assert slow.result() == (200, {"predictions": [[2, 2]]})
        load.assert_saw(2, 3)
    assert (http(f"{url}/ping"), http(f"{url}/other")[0], listening(cluster)) == (
        (200, {"version": "5"}),
        404,
        {"127.0.0.1"},
    )
    with pytest.raises(urllib.error.HTTPError, match="411"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + PREDICT, iter([b"{", b"}"]))
    assert sum("own_server.py" in each.cmdline() for each in processes(cluster.workspace.uri)) == 2


def test_new_settings_take_over_only_once_they_serve(cluster):
    first = serve(cluster, publish_factor(cluster, 2), **OWN_COMMAND)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ServiceFailed, match="Address already in use"):
        serve(cluster, "m", **OWN_COMMAND, port=taken.getsockname()[1])
    assert ServiceController(cluster, "m").poll(None) == first
    assert len(serve(cluster, "m", **OWN_COMMAND, replicas=2)["endpoints"]) == 2
    assert len(cluster.backend.list()) == 1


def test_replicas_that_had_to_make_room_for_ones_that_fail_are_started_again(cluster):
    fixed = {**OWN_COMMAND, "port": reserved_port()}
    [endpoint] = serve(cluster, publish_factor(cluster, 2), **fixed)["endpoints"]
    with pytest.raises(ServiceFailed, match="Version 1 is started again"):
        serve(cluster, publish_factor(cluster, -1), **fixed, env={"NEW": "setting"})
    with pytest.raises(ServiceFailed, match="Version 1 is started again"):
        serve(cluster, "m", **fixed, env={"NEW": "setting"})
    eventually(lambda: factor(endpoint) == 2)
    assert eventually(lambda: ServiceController(cluster, "m").poll(None))["version"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"server": "tensorflow_serving"}, "tensorflow_model_server is not on PATH"),
        ({"env": {"PYTHONHOME": "/nowhere"}}, "the server exited with code 1"),
        ({"resources": "memory=50M"}, "may use 50 MB"),
        ({"python": "/no/such/python"}, "is not a program on this machine"),
        ({"startup_timeout": 0.2}, "did not serve it within startup_timeout"),
    ],
)
def test_a_service_that_cannot_start_says_why_and_leaves_nothing(cluster, model, arguments, message):
    with pytest.raises(ServiceFailed, match=f"(?s)Nothing is served.*{message}"):
        serve(cluster, model, **arguments)
    eventually(lambda: not pids(cluster), 10)


def test_what_cannot_be_served_is_refused_before_anything_starts(cluster, model):
    with pytest.raises(ModelError, match=r'there is no "mm".*Did you mean "m"'):
        begin(cluster, "mm")
    with pytest.raises(ModelError, match="has no version 4"):
        begin(cluster, {"name": "m", "version": 4})
    with pytest.raises(ModelError, match=r"is not a SavedModel. Pass its server's `command`"):
        begin(cluster, publish_factor(cluster, 2))
    with pytest.raises(SpecError, match="only Kubernetes can start an image's own entry point"):
        begin(cluster, "m", image="own", **OWN)
    with pytest.raises(SpecError, match=r"sample: /absent.json is not a file"):
        begin(cluster, model, sample="absent.json")
    assert not cluster.backend.list()


def test_a_connection_that_only_shares_the_workspace_does_not_call_a_service_dead(cluster):
    serve(cluster, publish_factor(cluster, 2), **OWN_COMMAND)
    ServiceController(cluster, "m").revisions.update(lambda record: record.replace(conn_type="tfsub_yarn"))
    assert [each.to_json()["services"] for each in Catalogue(cluster).entries("m")] == [{"m": "unknown"}]
    ServiceController(cluster, "m").revisions.update(lambda record: record.replace(conn_type=cluster.conn_type))
