"""A test's hold on the YARN cluster: its own workspace, and a view of the cluster that does not rest on our records."""

import contextlib
import errno
import json
import os
import uuid

import pytest

from airflow_tfsub.backends.cluster import YARN, open_cluster
from airflow_tfsub.backends.yarn.manager import as_list
from airflow_tfsub.jobs.cleanup import wait_for_deletions
from airflow_tfsub.remote.fs.hdfs.client import AgentHdfs
from airflow_tfsub.remote.fs.registry import hdfs_path
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.spec.settings import Settings
from tests.harness.hadoop.cluster import Cluster
from tests.harness.support import eventually, take_down


def own_testbed():
    """None with an outside cluster."""
    return Cluster(os.environ["TFSUB_TEST_HADOOP"]) if "TFSUB_TEST_HADOOP" in os.environ else None


def connection():
    testbed = own_testbed()
    return testbed.connection if testbed else json.loads(os.environ["TFSUB_TEST_YARN"])


def both_clients(cluster, retry_seconds=0):
    """Airflow's HDFS client and the agent's. Under Kerberos the agent's has a token, as in a container."""
    ours, access = cluster.workspace.store, cluster.backend._agents_access()
    if cluster.backend._options.uses_kerberos:
        replies = (own_token(cluster, url) for url in ours.urls)
        access["params"] = {"delegation": next(filter(None, replies))}
    return [ours if retry_seconds else ours.without_retries(), AgentHdfs(access, retry_seconds)]


def own_token(cluster, namenode):
    """None from a NameNode that is not active."""
    reply = cluster.workspace.store._sessions.request("GET", f"{namenode}/webhdfs/v1/?op=GETDELEGATIONTOKEN")
    return reply.json()["Token"]["urlString"] if reply.ok else None


class Yarn(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        given = connection()
        self.options = {**{name: given.get(name) for name in ("host", "login", "password")}, **given["extra"]}
        self.user = self.options.get("proxy_user") or self.options["login"]
        self.root = f"hdfs:///user/{self.user}/tfsub-tests/{uuid.uuid4().hex[:12]}"
        self.options["workspace"] = join(self.root, "workspace")
        self.cluster = self.open()
        self.store, self.manager = self.cluster.workspace.store, self.cluster.backend._manager
        self.callback(self.store.delete, self.root)
        self.callback(take_down, self.cluster)

    def open(self, **changes):
        """A ClusterContext on the same workspace."""
        return open_cluster(YARN, {**self.options, **changes}, Settings(poll_interval=0.5))

    def put(self, name, content):
        self.store.write(join(self.root, name), content if isinstance(content, bytes) else content.encode())
        return join(self.root, name)

    def as_superuser(self, uri, operation, method="PUT"):
        url = f"{self.store.urls[0]}/webhdfs/v1{hdfs_path(uri)}?user.name=root&op={operation}"
        assert "Exception" not in (reply := own_testbed().ask(url, method)), reply

    def assert_quota_is_named(self, tmp_path):
        """The DataNode answers and hangs up while the client is still sending."""
        self.store.make_folder(self.root)
        self.as_superuser(self.root, "SETQUOTA&storagespacequota=1")
        with (tmp_path / "large").open("wb") as file:
            file.truncate(200 << 20)
        for store in both_clients(self.cluster):
            with pytest.raises(OSError, match="DiskSpace quota") as error:
                store.upload(file.name, join(self.root, "large"))
            assert (error.value.errno, store.entries(self.root)) == (errno.EDQUOT, [])

    def application(self, run):
        return self.manager.get(f"/apps/{run.job.load().receipt.id}")["app"]

    def service(self, run):
        return self.manager.request("GET", f"/app/v1/services/{run.job.load().launch}")

    def assert_ended(self, run, final_status):
        """With that status in YARN's history, and with nothing left behind."""
        record = run.job.load()
        wait_for_deletions()
        assert self.application(run)["finalStatus"] == final_status
        assert self.service(run).status_code == 404
        assert not self.store.stat(f"hdfs:///user/{self.user}/.yarn/services/{record.launch}")
        assert not self.store.stat(join(run.job.cluster.workspace.uri, "yarn", record.launch))
        eventually(lambda: not self.processes(record.receipt.id), 20, 0.5)

    def processes(self, application_id):
        """Only our own cluster's nodes can be looked into."""
        testbed, found = own_testbed(), []
        for pid in {pid for host in ("node1", "node2", "spare") for pid in testbed.pids(host)} if testbed else ():
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
                found += [pid] if application_id.encode() in file.read() else []
        return found

    def applications(self):
        return as_list((self.manager.get("/apps", user=self.user)["apps"] or {}).get("app"))
