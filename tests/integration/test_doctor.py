"""The doctor on servers that are not what the connection says, or that hang."""

import json
import re
import socket

import pytest

from airflow_tfsub.backends.cluster import KUBERNETES, YARN, open_cluster
from airflow_tfsub.maintenance import doctor
from airflow_tfsub.spec.settings import Settings
from tests.harness.kube import options_of
from tests.harness.kubernetes.settings import kubeconfig
from tests.harness.relay import Answer, Relay
from tests.harness.support import ailments


def on_yarn(url):
    return open_cluster(YARN, {"host": url, "webhdfs": url, "login": "me"}, Settings())


def on_kubernetes(url):
    s3 = {"endpoint_url": url, "aws_access_key_id": "key", "aws_secret_access_key": "secret"}
    extras = {
        "kube_config": json.dumps(kubeconfig(url, "", {"token": "t"})),
        "workspace": "s3://b",
        "s3_connection": s3,
    }
    return open_cluster(KUBERNETES, options_of(extras), Settings())


@pytest.mark.parametrize("connect", [on_yarn, on_kubernetes])
@pytest.mark.parametrize("body", [b"{}", b"[]", b"", b"<html>Log in</html>", b'{"clusterInfo": {}}'])
def test_another_kind_of_server_fails_with_a_sentence(connect, body):
    with Relay("", lambda call, forward: Answer(200, body)) as server:
        found = ailments(connect(server.url))
    assert len(found) >= 2
    assert [text for text in found.values() if not re.search(r"(Check|Put|Set|Let|Install) \w+", text)] == []


def test_a_checks_own_message_is_kept():
    with Relay("", lambda call, forward: Answer(200, b"{}")) as server:
        assert "is no ResourceManager. Put the address" in ailments(on_yarn(server.url))["login"]


@pytest.mark.parametrize("connect", [on_yarn, on_kubernetes])
def test_servers_that_hang_are_waited_for_side_by_side_and_once(connect, monkeypatch):
    monkeypatch.setattr(doctor, "CHECK_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        results = list(doctor.run_checks(connect(f"http://127.0.0.1:{silent.getsockname()[1]}")))
    failed = {each.check for each in results if "has not answered within 0.5 s" in each.text}
    assert failed - {"S3"} == {"reachability", "workspace"}
    assert {each.outcome for each in results if each.check not in failed} == {doctor.SKIPPED}
