"""For each backend: a connection of a case's own, what the cluster itself says, and ways to disturb it."""

import contextlib
import json
import os
import subprocess
import uuid
from pathlib import Path

import requests

from airflow_tfsub.backends.cluster import KUBERNETES, LOCAL, open_cluster
from airflow_tfsub.backends.kubernetes.pods import LAUNCH_LABEL
from airflow_tfsub.remote.fs.registry import hdfs_path
from airflow_tfsub.spec.settings import Settings
from tests.harness import kube, yarn
from tests.harness.hadoop.settings import ADDRESSES
from tests.harness.kubernetes import stores
from tests.harness.kubernetes.settings import ADDRESS
from tests.harness.relay import Relay, gateway
from tests.harness.support import is_shim, processes, take_down
from tests.harness.tcp_proxy import TcpProxy

# So that a job with requirements needs no probe beside it.
DECLARED = {"base_environment": {"python_version": "3.11"}}


class Local(contextlib.ExitStack):
    """Its storage is a folder, and its API the shims' files in that."""

    submit = None

    def __init__(self, folder, needs):
        super().__init__()
        self.folder, self._disk, self._link = folder, folder / "disk", folder / "link"
        self._disk.mkdir()
        if "limits" in needs:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", self._disk], check=True)
            self.callback(subprocess.run, ["umount", "-l", self._disk])
        self._link.symlink_to(self._disk)
        self.root = str(self._link / "workspace")
        self.cluster = open_cluster(LOCAL, {}, Settings(workspace=self.root))
        self.callback(take_down, self.cluster)
        self.secrets = []

    def connections(self, name, password):
        return {name: {"conn_type": LOCAL, "password": password, "extra": {"workspace": self.root}}}

    def jobs(self):
        return {each.info["environ"]["TFSUB_LAUNCH"] for each in processes(self.root)}

    def leaving(self):
        """Those of which only the shim is left. It exits a moment after it has said that its replicas are gone."""
        found = [(each.info["environ"]["TFSUB_LAUNCH"], is_shim(each)) for each in processes(self.root)]
        return {launch for launch, _ in found if (launch, False) not in found}

    def view(self):
        return [file.read_text() for file in Path(self.root).glob("local/launches/*/request.json")]

    @contextlib.contextmanager
    def trouble(self, part, kind):
        """A link to itself makes every call fail, and a pipe makes a read hang."""
        if part == "storage":
            _relink(self._link, self._link)
            yield
            _relink(self._link, self._disk)
            return
        [status] = Path(self.root).glob("local/launches/*/status.json")
        content, pipe, stand_in = status.read_text(), self._disk / "pipe", self._disk / "stand-in"
        os.mkfifo(pipe)
        _relink(status, pipe if kind == "half-open" else status)
        yield
        if status.is_symlink():
            stand_in.write_text(content)
            stand_in.replace(status)
        with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w") as waiting:
            waiting.write(content)

    def limit(self, how):
        if how == "read-only":
            subprocess.run(["mount", "-o", "remount,ro", self._disk], check=True)
        else:
            subprocess.run(["dd", "if=/dev/zero", f"of={self._disk}/filler"], capture_output=True)
            self.callback((self._disk / "filler").unlink)


def _relink(link, target):
    draft = link.with_name(uuid.uuid4().hex)
    draft.symlink_to(target)
    draft.replace(link)


class Cluster(contextlib.ExitStack):
    """Airflow reaches its API and its storage through `proxies` if the case needs those, and replicas their storage."""

    leaving = set

    def proxy(self, part, needs, *upstream):
        if "proxies" not in needs:
            return upstream[0]
        self.proxies[part] = self.enter_context(TcpProxy(*upstream))
        return self.proxies[part].url

    def replicas_proxy(self, needs, upstream, host):
        if "replicas' proxy" not in needs:
            return upstream
        self.proxies["replicas"] = self.enter_context(TcpProxy(upstream, host=host))
        return self.proxies["replicas"].url

    @contextlib.contextmanager
    def trouble(self, part, kind, begins_with=None):
        """With `begins_with`, a pattern, it begins in the middle of that request. The block may wait for that."""
        proxy = self.proxies[part]
        if begins_with:
            proxy.trouble_from = (begins_with, kind)
        else:
            proxy.trouble = kind
        yield lambda: proxy.troubled
        proxy.trouble = None
        assert proxy.troubled

    def limit(self, how):
        changes = {self.root: "SETQUOTA&storagespacequota=1"}
        if how == "read-only":
            changes = {f"{self.root}{folder}": "SETPERMISSION&permission=555" for folder in ("", "/jobs", "/bundles")}
        for uri, change in changes.items():
            self._as_superuser(uri, change)
        self.callback(self._as_superuser, self.root, "SETQUOTA&storagespacequota=-1")
        for uri in changes:
            self.callback(self._as_superuser, uri, "SETPERMISSION&permission=755")

    def _as_superuser(self, uri, change):
        url = f"{self.namenode}/webhdfs/v1{hdfs_path(uri)}?user.name=root&op={change}"
        requests.put(url, timeout=60).raise_for_status()


class Yarn(Cluster):
    submit = "POST /app/v1/services"

    def __init__(self, folder, needs):
        super().__init__()
        self._yarn, self._needs, self.proxies, self.secrets = self.enter_context(yarn.Yarn()), needs, {}, []
        self.cluster, self.root = self._yarn.cluster, self._yarn.cluster.workspace.uri
        self.folder, self.namenode = yarn.own_testbed().shared / folder.name, self._yarn.options["webhdfs"]
        self.folder.mkdir()

    def connections(self, name, password):
        given = yarn.connection()
        urls = [self.proxy("api", self._needs, given["host"]), self.proxy("storage", self._needs, self.namenode)]
        if password:
            urls = [self.enter_context(Relay(url, gateway(given["login"], password, ""))).url for url in urls]
        extra = {
            **given["extra"],
            **DECLARED,
            "workspace": self.root,
            "webhdfs": urls[1],
            "node_webhdfs": self.replicas_proxy(self._needs, self.namenode, ADDRESSES["edge"]),
        }
        return {name: {**given, "host": urls[0], "password": password, "extra": extra}}

    def jobs(self):
        live = self._yarn.manager.get("/apps", states="NEW,NEW_SAVING,SUBMITTED,ACCEPTED,RUNNING")["apps"] or {}
        undecided = (each for each in live.get("app", []) if each["finalStatus"] == "UNDEFINED")
        # Other cases share the cluster, and a launch's name starts as its job's does.
        ours = tuple(name.rpartition("-")[0] for name in self.cluster.workspace.folders(self.cluster.workspace.jobs))
        return {each["name"] for each in undecided if each["name"].startswith(ours)}

    def view(self):
        manager = self._yarn.manager
        specs = [manager.request("GET", f"/app/v1/services/{name}").text for name in self.jobs()]
        return [*specs, json.dumps(manager.get("/apps"))]


class Kubernetes(Cluster):
    submit = r"POST \S+/tfjobs"

    def __init__(self, folder, needs):
        super().__init__()
        rights = ["Services"] if "services" in needs else []
        self._kube, self._needs, self.proxies = self.enter_context(kube.Kube(folder, *rights)), needs, {}
        self.folder, self.cluster, self.namenode = folder, self._kube.cluster, stores.WEBHDFS["host"]
        self._hdfs = {**stores.WEBHDFS, "login": "tester"} if "limits" in needs else None
        if self._hdfs:
            # The S3 server has neither quotas nor rights by folder.
            root = f"hdfs:///{self._kube.namespace}"
            self._as_superuser(root, "MKDIRS&permission=777")
            self.cluster = self._kube.open(workspace=f"{root}/workspace", webhdfs_connection=self._hdfs).cluster
        self.root = self.cluster.workspace.uri

    def connections(self, name, password):
        own, needs = self._kube, self._needs
        own.write_kubeconfig(
            self.proxy("api", needs, own.admin.host, own.authority), self.folder / "airflow.kubeconfig"
        )
        config = (self.folder / "airflow.kubeconfig").read_text()
        self.secrets = [json.loads(config)["users"][0]["user"]["token"], stores.S3["aws_secret_access_key"]]
        s3 = stores.S3["endpoint_url"]
        extra = {"image": own.image, "namespace": own.namespace, "workspace": self.root, "kube_config": config}
        extra |= {"volumes": {str(self.folder): {"hostPath": {"path": str(self.folder)}}}, **DECLARED}
        extra |= {"s3_conn_id": f"{name}-s3", "pod_s3_endpoint": self.replicas_proxy(needs, s3, ADDRESS)}
        others = {
            f"{name}-s3": {"conn_type": "aws", "extra": {**stores.S3, "endpoint_url": self.proxy("storage", needs, s3)}}
        }
        if self._hdfs:
            others[extra.setdefault("webhdfs_conn_id", f"{name}-hdfs")] = {"conn_type": "webhdfs", **self._hdfs}
        return {name: {"conn_type": KUBERNETES, "password": password, "extra": extra}, **others}

    def jobs(self):
        pods = [pod for pod in self._all(kube.POD) if pod["status"]["phase"] not in ("Succeeded", "Failed")]
        unfinished = [each for each in self._all(kube.TFJOB) if not each.get("status", {}).get("completionTime")]
        return {each["metadata"]["labels"][LAUNCH_LABEL] for each in (*pods, *unfinished)}

    def view(self):
        kinds = [(kube.TFJOB.api_version, "TFJob"), *(("v1", kind) for kind in ("Pod", "Event", "ConfigMap"))]
        return [json.dumps(self._kube.all(*kind)) for kind in kinds]

    def _all(self, kind):
        return self._kube.admin.items(kind, self._kube.namespace)


TESTBEDS = {"local": Local, "yarn": Yarn, "kubernetes": Kubernetes}
