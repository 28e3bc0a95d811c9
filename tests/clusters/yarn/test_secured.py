"""Kerberos and TLS."""

import os
import re
import signal
import time

import psutil
import pytest

from airflow_tfsub import errors
from airflow_tfsub.release.export import export_model
from airflow_tfsub.remote.agent.platforms.yarn import accepted_token
from airflow_tfsub.remote.fs.hdfs.client import AgentHdfs
from airflow_tfsub.remote.fs.hdfs.replies import TokenRefused
from airflow_tfsub.remote.fs.hdfs.tokens import Token, hdfs_tokens
from airflow_tfsub.serving import status
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.status import read_service_status
from tests.harness.hadoop.security import PRINCIPAL
from tests.harness.hadoop.settings import TEAM, TOKEN_LIFE_SECONDS, TOKEN_RENEWAL_SECONDS, USER
from tests.harness.serving import OWN_COMMAND, Load, factor, publish_factor, serve
from tests.harness.support import CUSTOM_LOOP, DIGITS, DIGITS_COMMAND, Jobs, ailments, eventually, take_down
from tests.harness.yarn import own_token

pytestmark = [pytest.mark.yarn, pytest.mark.secured]


@pytest.fixture
def no_ticket(monkeypatch, tmp_path):
    def forget():
        monkeypatch.setenv("KRB5CCNAME", f"FILE:{tmp_path}/none")

    yield forget
    monkeypatch.undo()


@pytest.mark.parametrize("login", ["keytab", "ticket"])
def test_the_main_job_runs_past_its_tokens_first_renewal(yarn, testbed, tmp_path, no_ticket, login):
    keytab = str(testbed.state / f"{USER}.keytab")
    with_keytab = {"login": None, "kerberos": None, "principal": PRINCIPAL, "keytab": keytab, "service_keytab": keytab}
    cluster = yarn.open(**with_keytab) if login == "keytab" else yarn.cluster
    assert ailments(yarn.cluster) == {}
    # The test's own view of the cluster logs in now, on this thread, and keeps its cookies.
    yarn.applications()
    yarn.store.make_folder(yarn.root)
    if login == "keytab":
        no_ticket()
        assert "kinit" in ailments(yarn.open())["login"]
    jobs = Jobs(cluster, tmp_path)
    data = jobs.run(code=DIGITS, command="python prepare.py --out %output_path%").result
    began = time.monotonic()
    command = f"{DIGITS_COMMAND} --pause {2.5 * TOKEN_RENEWAL_SECONDS / 12}"
    run = jobs.start(code=CUSTOM_LOOP, command=command, input_path=data, workers=2).until("Epoch 1/")
    assert yarn.service(run).status_code == (200 if login == "keytab" else 500)
    run.wait()
    assert time.monotonic() - began > 2 * TOKEN_RENEWAL_SECONDS
    given = {"model": run.result, "name": "digits", "require": {"accuracy": ">= 0.95"}}
    assert export_model(cluster, given, "/", {})["version"] == 1
    yarn.assert_ended(run, "SUCCEEDED")


def test_with_only_a_ticket_a_crash_is_still_named_and_recorded(jobs, yarn):
    run = jobs.start('sys.exit(3) if ME == "worker-1" else time.sleep(600)', workers=2)
    with pytest.raises(errors.ReplicaFailed, match=r"^worker-1 .* code 3"):
        run.wait()
    yarn.assert_ended(run, "FAILED")


def test_a_job_that_outlasts_its_token_restarts_from_its_checkpoint_with_a_new_one(jobs):
    script = """
        if ATTEMPT == 1: (path("checkpoint_path") / "weights").write_text("learnt"); time.sleep(600)
        print((path("checkpoint_path") / "weights").read_text())
    """
    run = jobs.run(script, max_restarts=1)
    assert "delegation token is near the end of its life" in run.log
    assert run.said("worker-0")[-1] == "learnt"


@pytest.mark.tokens
@pytest.mark.timeout(600)
def test_a_service_rolls_out_and_restarts_after_its_first_token_has_died(yarn, testbed, monkeypatch, caplog):
    model = publish_factor(yarn.cluster, 2)
    with pytest.raises(errors.SpecError, match="service_keytab: without one, a service would end with its first"):
        serve(yarn.cluster, model, **OWN_COMMAND)
    cluster = yarn.open(principal=PRINCIPAL, service_keytab=str(testbed.state / f"{USER}.keytab"))
    first = serve(cluster, model, **OWN_COMMAND)
    with Load(first["endpoints"]) as load:
        time.sleep(TOKEN_LIFE_SECONDS + 10)
        assert serve(cluster, publish_factor(cluster, 3), **OWN_COMMAND) == {**first, "version": 2}
        load.assert_saw(2, 3)

    def restarted(old):
        eventually(lambda: not psutil.pid_exists(old))
        now = eventually(lambda: report().pid not in (None, old) and ServiceController(cluster, "m").poll(None), 200, 1)
        return now["version"], factor(now["endpoints"][0])

    def report():
        return read_service_status(cluster, "m", ServiceController(cluster, "m").load().live).reports["server-0"]

    # Its node starts it again in place. A new container has to be localized as well.
    os.kill(server := report().pid, signal.SIGKILL)
    assert restarted(server) == (2, 3)
    application, server = yarn.manager.find(ServiceController(cluster, "m").load().live.launch), report().pid
    [container] = yarn.manager.containers(application)
    assert yarn.manager.signal(container, "FORCEFUL_SHUTDOWN")
    assert ("keeps using its first delegation token" in caplog.text) != testbed.options.failover
    if testbed.options.failover:
        assert restarted(server) == (2, 3)
        assert container not in yarn.manager.containers(application)
        return
    monkeypatch.setattr(status, "SILENT_SECONDS", 20)
    eventually(lambda: time.time() - report().heartbeat > 20, interval=1)
    assert factor(serve(cluster, "m", **OWN_COMMAND)["endpoints"][0]) == 3


def test_a_job_runs_as_the_teams_user(yarn, tmp_path):
    cluster = yarn.open(proxy_user=TEAM, workspace=None)
    yarn.callback(take_down, cluster)
    run = Jobs(cluster, tmp_path).run('(path("output_path") / "f").write_text(E["USER"])')
    assert run.result["output_path"].startswith(f"hdfs:///user/{TEAM}/tfsub/")
    status = cluster.workspace.store._call("GET", "GETFILESTATUS", run.result["output_path"] + "/f")["FileStatus"]
    assert status["owner"] == yarn.application(run)["user"] == TEAM
    with pytest.raises(PermissionError, match="not allowed to impersonate"):
        Jobs(yarn.open(proxy_user="root"), tmp_path).start("")


@pytest.mark.parametrize("layout", ["java", "protobuf"])
def test_both_layouts_of_hadoops_token_file_are_read(yarn, testbed, tmp_path, layout):
    uri = yarn.put("file", "mine")
    testbed.hadoop("edge", "dtutil", "get", yarn.manager.setting("fs.defaultFS"), "-format", layout, tmp_path / "t")
    assert (tmp_path / "t").read_bytes()[4] == (layout == "protobuf")
    [token] = hdfs_tokens((tmp_path / "t").read_bytes())
    access = yarn.cluster.backend._agents_access() | {"params": {"delegation": token.text}}
    assert AgentHdfs(access, 0).read(uri) == b"mine"


def test_each_wrong_setting_is_named(yarn, testbed, tmp_path, no_ticket, monkeypatch):
    def start(**changes):
        Jobs(yarn.open(retry_seconds=0, **changes), tmp_path).start("")

    with pytest.raises(OSError, match="Give the path of its CA's bundle in `verify`"):
        start(verify=True)
    with pytest.raises(PermissionError, match="set `kerberos`"):
        start(kerberos=False)
    no_ticket()
    with pytest.raises(PermissionError, match=r"no Kerberos ticket.* Run kinit"):
        start()
    with pytest.raises(PermissionError, match="Check `principal` and `keytab`"):
        start(keytab=str(testbed.state / f"{USER}.keytab"), principal="nobody")


def test_a_quota_is_named_under_tls_too(yarn, testbed, tmp_path):
    yarn.assert_quota_is_named(tmp_path)


def test_httpfs_serves_airflow_and_is_refused_for_containers(yarn, testbed, tmp_path):
    with testbed.httpfs() as url:
        cluster = yarn.open(webhdfs=url)
        tokens = [Token(own_token(cluster, server), 0, 0) for server in (url, yarn.store.urls[0], url)]
        assert accepted_token(yarn.cluster.backend._agents_access(), tokens) == tokens[1]
        with pytest.raises(TokenRefused):
            AgentHdfs(cluster.backend._agents_access() | {"params": {"delegation": tokens[1].text}}, 0).stat(yarn.root)
        cure = "is HttpFS or a gateway, .* Set node_webhdfs"
        assert re.search(cure, ailments(cluster)["HDFS from the nodes"])
        with pytest.raises(errors.SpecError, match=cure):
            Jobs(cluster, tmp_path).run("")
        cluster = yarn.open(webhdfs=url, node_webhdfs=yarn.store.urls)
        assert ailments(cluster) == {}
        yarn.assert_ended(Jobs(cluster, tmp_path).run(""), "SUCCEEDED")
