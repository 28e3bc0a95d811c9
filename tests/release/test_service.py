import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from airflow_tfsub.errors import ModelError, ServiceFailed
from airflow_tfsub.serving.service import Service
from tests.release.support import begin, finish, publish, serve
from tests.support import SCRIPTS, eventually, http, processes


def factor(endpoint):
    status, answer = http(f"{endpoint}/v1/models/m:predict", {"instances": [[1, 1]]})
    return answer["predictions"][0][0] if status == 200 else answer


def pids(site):
    return {each.pid for each in processes(site.workspace.uri)}


def listening(site):
    ours = pids(site)
    return {each.laddr.ip for each in psutil.net_connections() if each.pid in ours and each.status == "LISTEN"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def model(site, made):
    return publish(site, made / "double")


@pytest.fixture
def real_server(tmp_path, monkeypatch):
    """No build of TensorFlow Serving can be had here, so a stand-in takes its place on PATH."""
    if subprocess.run(
        [sys.executable, "-c", "from airflow_tfsub.agent.confine import *; enter_namespace()"]
    ).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this machine allows no user namespaces")
    program = tmp_path / "bin" / "tensorflow_model_server"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{SCRIPTS}/stand_in_model_server.py" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")


def test_a_service_moves_between_versions_in_place_and_drops_no_request(site, made, model):
    first = serve(site, model, replicas=2)
    endpoints, started = first["endpoints"], pids(site)
    assert (first["version"], first["server"], [factor(each) for each in endpoints]) == (1, "builtin", [2, 2])
    assert listening(site) == {"127.0.0.1"}
    assert serve(site, model, replicas=2) == first

    answers, done = [], threading.Event()

    def load():
        while not done.wait(0.01):
            try:
                answers.append(factor(endpoints[0]))
            except OSError as error:
                answers.append(error)

    thread = threading.Thread(target=load)
    thread.start()
    try:
        assert serve(site, publish(site, made / "triple"), replicas=2) == {**first, "version": 2}
        assert [factor(each) for each in endpoints] == [3, 3]
        broken = publish(site, made / "double")
        data = next(Path(broken["uri"]).glob("variables/*.data*"))
        data.write_bytes(bytes(data.stat().st_size))
        with pytest.raises(ServiceFailed, match=r"(?s)Version 2 stays in service.*Version 3 did not load"):
            serve(site, broken, replicas=2)
        assert [factor(each) for each in endpoints] == [3, 3]
        serve(site, model, replicas=2)
        assert [factor(each) for each in endpoints] == [2, 2]
    finally:
        done.set()
        thread.join()
    assert all(answer in (2, 3) for answer in answers)
    assert pids(site) == started
    Service(site, "m").stop()
    eventually(lambda: not pids(site), 10)


def test_a_killed_server_comes_back_at_its_address(site, model):
    endpoint = serve(site, model)["endpoints"][0]
    server = max(processes(site.workspace.uri), key=lambda each: each.memory_info().rss)
    server.kill()
    eventually(lambda: Service(site, "m").poll(None) is None)
    assert eventually(lambda: Service(site, "m").poll(None))["endpoints"] == [endpoint]
    assert factor(endpoint) == 2


def test_the_real_server_is_the_default_where_there_is_one_and_is_kept_to_loopback(site, made, model, real_server):
    port = free_port()
    service = serve(site, "m", port=port)
    assert (service["server"], service["endpoints"]) == ("tensorflow_serving", [f"http://127.0.0.1:{port}"])
    assert listening(site) == {"127.0.0.1"}
    serve(site, publish(site, made / "triple"), port=port)
    status = http(f"{service['endpoints'][0]}/v1/models/m")[1]
    assert status == {"model_version_status": [{"version": "2", "state": "AVAILABLE"}], "stand_in": True}
    assert serve(site, "m", port=port, server="builtin")["server"] == "builtin"


def test_a_service_binds_the_address_that_it_is_given(site, model, real_server):
    assert serve(site, model, host="127.0.0.2")["endpoints"][0].startswith("http://127.0.0.2:")
    assert listening(site) == {"127.0.0.2"}


def test_new_settings_take_over_only_once_they_serve(site, model, real_server):
    first = serve(site, model)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ServiceFailed, match="Address already in use"):
        serve(site, model, port=taken.getsockname()[1])
    assert Service(site, "m").poll(None) == first
    assert len(serve(site, model, replicas=2)["endpoints"]) == 2
    assert len(site.backend.launches()) == 1


def test_a_rollout_that_nobody_waited_for_is_built_upon(site, made, model, real_server):
    begin(site, model)
    assert Service(site, "m").is_submitted()
    eventually(
        lambda: any('"running"' in each.read_text() for each in Path(site.workspace.services).rglob("server-0.json"))
    )
    started = pids(site)
    assert serve(site, publish(site, made / "triple"))["version"] == 2
    assert pids(site) == started


def test_the_late_kill_of_a_cleared_try_spares_the_next_ones_rollout(site, model, real_server):
    old, new = begin(site, model), begin(site, model)
    Service(site, "m").abandon(old.id, "cleared")
    assert finish(site, new)["version"] == 1
    Service(site, "m").stop()
    with pytest.raises(ServiceFailed, match="has been stopped"):
        finish(site, new)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"server": "tensorflow_serving"}, "tensorflow_model_server is not on PATH"),
        ({"env": {"PYTHONHOME": "/nowhere"}}, "The server exited with code 1"),
        ({"resources": "memory=50M"}, "may use 50 MB"),
        ({"python": "/no/such/python"}, "is not a program on this machine"),
        ({"startup_timeout": 0.2}, "did not serve it within startup_timeout"),
    ],
)
def test_a_service_that_cannot_start_says_why_and_leaves_nothing(site, model, arguments, message):
    with pytest.raises(ServiceFailed, match=f"(?s)Nothing is served.*{message}"):
        serve(site, model, **arguments)
    eventually(lambda: not pids(site), 10)


def test_an_unknown_model_is_refused(site, model):
    with pytest.raises(ModelError, match=r'there is no "mm".*Did you mean "m"'):
        begin(site, "mm")
    with pytest.raises(ModelError, match="has no version 4"):
        begin(site, {"name": "m", "version": 4})
