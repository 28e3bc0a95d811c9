"""The repository and services, on every backend's own storage."""

import contextlib
import itertools
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow.parquet as pq
import pytest

from airflow_tfsub.backends.cluster import BACKENDS, LOCAL
from airflow_tfsub.errors import ServiceFailed
from airflow_tfsub.jobs.cleanup import wait_for_deletions
from airflow_tfsub.jobs.kinds.prepare import PREPARE
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.models.saved_model import check_model
from airflow_tfsub.release.export import export_model
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.tokens import UNAUTHORIZED
from airflow_tfsub.serving import auth, restart
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.planning import launch_folder
from airflow_tfsub.spec.job_rules import parse_job
from tests.clusters.contract.conftest import on
from tests.harness.grpc_client import status_code
from tests.harness.scoring import clicks, parquet, predict
from tests.harness.serving import (
    LARGE_ROW,
    OWN,
    OWN_COMMAND,
    SMALL,
    Load,
    events,
    factor,
    finish,
    publish,
    publish_factor,
    roll_back,
    serve,
)
from tests.harness.support import SCRIPTS, TOKEN, Jobs, eventually, last_loss, token_of

pytestmark = pytest.mark.timeout(600)
each_backend = pytest.mark.parametrize("cluster", on(*BACKENDS), indirect=True)
FULL = bool(os.environ.get("FULL"))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("cluster", on(*BACKENDS.keys() - {LOCAL}), indirect=True)
def test_two_shards_split_one_file_on_the_backends_own_storage(cluster, scoring_models, tmp_path):
    rows, store, root = clicks(300), cluster.workspace.store, cluster.workspace.uri
    store.upload(parquet(rows, tmp_path / "rows.parquet"), join(root, "rows.parquet"))
    paths = {"data": join(root, "rows.parquet"), "output_path": join(root, "scores")}
    arguments = {"features": ["a", "b"], "keep_columns": ["id"], "shards": 2, "resources": "memory=1G,vcores=0.02"}
    result = predict(Jobs(cluster, tmp_path), publish(cluster, scoring_models / "linear"), **paths, **arguments)
    store.download_tree(result["output_path"], str(tmp_path / "scores"))
    scores = [2 * row["a"] - row["b"] for row in rows.to_pylist()]
    assert pq.read_table(tmp_path / "scores").to_pydict() == {"id": rows["id"].to_pylist(), "output_0": scores}
    assert (result["rows"], len(list((tmp_path / "scores").glob("part-*")))) == (300, 2)


@each_backend
def test_no_request_fails_through_a_rollout_a_broken_model_and_a_rollback(cluster, made, monkeypatch):
    arguments = {"replicas": 2 if FULL else 1}
    connect, reached = socket.socket.connect, set()
    with monkeypatch.context() as watching:
        watching.setattr(socket.socket, "connect", lambda self, to: reached.add(to[1]) or connect(self, to))
        first = serve(cluster, publish(cluster, made / "double"), **arguments)
    # Airflow's side needs no route to the replicas.
    assert not reached & {int(url.rpartition(":")[2]) for url in first["replicas"]}
    launches = cluster.backend.list()
    assert len(first["replicas"]) == arguments["replicas"]

    refusals = (2, "OK") if cluster.conn_type == LOCAL else ({"error": UNAUTHORIZED}, "UNAUTHENTICATED")
    [grpc, *_] = first["grpc_endpoints"]
    assert (factor(first["replicas"][0], "wrong"), status_code(grpc, "wrong")) == refusals
    assert status_code(grpc, TOKEN) == "OK"

    with Load(first["endpoints"]) as load:
        assert serve(cluster, "m", **arguments) == first
        assert serve(cluster, publish(cluster, made / "triple"), **arguments) == {**first, "version": 2}
        assert {factor(each) for each in first["replicas"]} == {3}
        message = r"Version 2 stays in service.\nserver-\d: Version 3 cannot predict.*the weights are spoilt"
        with pytest.raises(ServiceFailed, match=message):
            serve(cluster, publish(cluster, made / "broken"), **arguments)
        load.let_run()
        assert roll_back(cluster) == first
        load.assert_saw(2, 3, 2)
    assert cluster.backend.list() == launches
    ServiceController(cluster, "m").stop()
    assert not cluster.backend.list()


@pytest.mark.slow
@each_backend
def test_a_canary_a_new_token_and_a_restart_on_two_replicas(cluster, made):
    given, service = {"replicas": 2, "auth": "token"}, ServiceController(cluster, "m")
    canary = {"percent": 50, "duration": 10, "min_requests": 10, "max_latency_ratio": 1000}
    first = serve(cluster, publish(cluster, made / "double"), **given)
    with Load(first["endpoints"], grpc=first["grpc_endpoints"], row=LARGE_ROW) as load:
        with pytest.raises(ServiceFailed, match=r"(?s)Version 1 stays in service.*canary was withdrawn.*too large"):
            serve(cluster, publish(cluster, made / "picky", check_signature=False), **given, canary=canary)
        load.assert_saw(200)
        figures = serve(cluster, publish(cluster, made / "triple"), **given, canary=canary)["canary"]
        assert (figures["candidate"]["requests"] >= 10, figures["candidate"]["errors"]) == (True, 0)
        load.assert_saw(200, 300)
    auth.rotate_token(service, None, 0)
    token = token_of(cluster, "m")
    assert [(factor(url, token), factor(url)) for url in first["replicas"]] == [(3, {"error": UNAUTHORIZED})] * 2
    service.stop()
    again = finish(cluster, restart.start(service, {}))
    assert eventually(lambda: {factor(url, token) for url in again["endpoints"]} == {3}, 60, 0.5)
    # YARN may choose other nodes.
    assert {url.rpartition(":")[2] for url in again["endpoints"]} == {
        url.rpartition(":")[2] for url in first["endpoints"]
    }


@pytest.mark.slow
@each_backend
def test_a_services_log_is_bounded_on_the_backends_own_storage(cluster):
    flood = "seq -f %0999g 25000; while sleep 1; do echo the end; done"
    serve(cluster, publish_factor(cluster, 2), **{**OWN_COMMAND, "command": f"({flood}) & exec python own_server.py"})
    store, live = cluster.workspace.store, ServiceController(cluster, "m").load().live
    folder = launch_folder(cluster.workspace, "m", live.launch)

    def has_started_afresh():
        with contextlib.suppress(FileNotFoundError):
            log = store.read(folder.log("server-0"))
            return len(log) <= 10 << 20 and b"has reached 10 MB" in log and log.endswith(b"the end\n")

    eventually(has_started_afresh, 120, 1)
    assert 10 << 20 <= eventually(lambda: store.stat(folder.earlier_log("server-0"))).size <= 20 << 20


@each_backend
def test_a_killed_replica_comes_back_with_the_right_version(cluster, tmp_path):
    own = {**OWN_COMMAND, "env": {"TEST": str(tmp_path)}}
    for number in (2, 3):
        [endpoint] = serve(cluster, publish_factor(cluster, number), **own)["endpoints"]
    roll_back(cluster)
    ours = [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("TEST") == str(tmp_path)
    ]
    if not ours:
        pytest.skip("an outside cluster's processes are out of reach")
    agent = next(each for each in ours[0].parents() if any(word.endswith(".pyz") for word in each.cmdline()))
    agent.send_signal(signal.SIGKILL)
    eventually(lambda: not any(each.is_running() for each in ours))
    assert eventually(lambda: isinstance(answer := factor(endpoint), int) and answer, 120, 0.3) == 2
    status = eventually(lambda: (now := ServiceController(cluster, "m").status())["endpoints"] and now, 60, 0.3)
    assert (status["version"], status["endpoints"]) == (1, [endpoint])


@each_backend
def test_exports_that_race_get_different_versions_and_their_retries_none(cluster, made):
    def export(run):
        return export_model(cluster, {"model": str(made / "double"), "name": "m"}, "/", {"run_id": run})["version"]

    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(export, range(4)))
        assert sorted(versions) == Repository(cluster.workspace).versions("m") == [1, 2, 3, 4]
        assert list(pool.map(export, range(4))) == versions


@each_backend
def test_an_export_that_is_killed_at_any_write_leaves_no_half_version(cluster, made, monkeypatch):
    repository, store = Repository(cluster.workspace), cluster.workspace.store
    # Each store's own smallest steps. Once killed it writes nothing more, not even to clean up.
    steps = [name for name in ("_put", "_copy", "_remove", "_move") if hasattr(store, name)]
    steps += [] if "_put" in steps else ["write", "create", "upload", "make_folder", "rename", "delete"]
    given = {"model": str(made / "double"), "name": "m", "keep": 1}
    export_model(cluster, given, "/", {"run_id": "first"})
    stride = 1 if FULL or (cluster.conn_type == LOCAL) else 5
    for allowed in itertools.count(0, stride):
        count = itertools.count()

        def doomed(step, count=count, allowed=allowed):
            def call(*arguments, **more):
                if next(count) >= allowed:
                    raise Killed
                return step(*arguments, **more)

            return call

        with monkeypatch.context() as patch:
            for name in steps:
                patch.setattr(store, name, doomed(getattr(store, name)))
            try:
                export_model(cluster, given, "/", {"run_id": allowed})
                break
            except Killed:
                pass
        # As TensorFlow Serving would find them, and as we list them.
        numbers = sorted(int(name) for name in cluster.workspace.folders(join(cluster.workspace.models, "m")))
        with_graph = [n for n in numbers if store.stat(join(repository.uri("m", n), "saved_model.pb"))]
        assert repository.versions("m") == with_graph
        for version in with_graph:
            assert check_model(store, repository.uri("m", version)) == repository.manifest("m", version).signatures
        retried = export_model(cluster, given, "/", {"run_id": allowed})["version"]
        assert repository.versions("m") == [retried]
    assert allowed > 8


@pytest.mark.slow
@each_backend
def test_a_jobs_tensorboard_shows_live_curves_and_ends_by_itself_after_its_time(cluster, jobs):
    script = f"""
        (path("log_dir") / "events.out.tfevents.1").write_bytes({events(jobs.folder, 0.25)!r})
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
        time.sleep(90)
    """
    run = jobs.start(script, tensorboard={"keep_for": 15, **SMALL}, env={"TEST": str(jobs.folder)}).until(
        "TensorBoard is at"
    )
    run.assert_shows_curve("log_dir", 0.25)
    # On an outside cluster it sleeps its time out.
    for each in psutil.process_iter(["environ", "cmdline"]):
        if (each.info["environ"] or {}).get("TEST") == str(jobs.folder) and each.info["cmdline"][1:] == ["script.py"]:
            each.send_signal(signal.SIGUSR1)
    url = run.wait().result["tensorboard"]
    assert last_loss(url, "log_dir", run.token) == 0.25
    assert last_loss(url, "log_dir", "wrong") == (0.25 if cluster.conn_type == LOCAL else None)
    wait_for_deletions()
    [launch] = cluster.backend.list()
    eventually(lambda: cluster.backend.describe(launch).gone, 60, cluster.poll_interval)
    assert last_loss(url, "log_dir", run.token) is None


@pytest.mark.slow
@each_backend
def test_an_mxnet_model_is_trained_exported_and_served_by_its_own_server(cluster, jobs, mxnet):
    software = {"code": str(SCRIPTS / "with_mxnet.py"), "requirements": mxnet}
    own = {**software, **OWN, "command": "python with_mxnet.py serve %model_path% %host% %port%"}

    def release(number):
        spec = parse_job(
            {**software, **SMALL, "command": f"python with_mxnet.py train {number} %saved_model_path%"}, "/"
        )
        trained = jobs.start_spec(spec, kind=PREPARE).wait().result
        return serve(cluster, export_model(cluster, {"model": trained, "name": "m", "format": "files"}, "/", {}), **own)

    first = release(2)
    with Load(first["endpoints"]) as load:
        assert release(3) == {**first, "version": 2}
        load.assert_saw(2, 3)
