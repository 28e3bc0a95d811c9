"""What an earlier release stored must open whole. tests/formats/<version>/ is never edited.

Each was written by that version, under /srv/example. Bundles, weights and all but the last revisions are left out.
"""

import dataclasses
import functools
import hashlib
import json
import shutil
import time
from pathlib import Path

import psutil
import pytest

from airflow_tfsub.backends.cluster import LOCAL, open_cluster, open_offline
from airflow_tfsub.backends.kubernetes.launch_index import LaunchEntry
from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.errors import FormatError, ReplicaFailed
from airflow_tfsub.jobs import verdict
from airflow_tfsub.jobs.checkpoint_claims import Claim
from airflow_tfsub.jobs.controller import JobController
from airflow_tfsub.jobs.identity import TaskTry
from airflow_tfsub.jobs.lease import Lease
from airflow_tfsub.jobs.planning import make_launch
from airflow_tfsub.jobs.record import JobRecord
from airflow_tfsub.jobs.submission import take_over
from airflow_tfsub.models.repository import ModelManifest, Repository
from airflow_tfsub.release.catalogue import Catalogue
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.protocol.desired_state import DesiredState
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.plan import Plan
from airflow_tfsub.remote.protocol.programs import AGENT
from airflow_tfsub.remote.protocol.records import from_fields
from airflow_tfsub.remote.protocol.report import Report
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.record import ServiceRecord
from airflow_tfsub.serving.status import read_service_status
from airflow_tfsub.spark.record import QueryRecord
from airflow_tfsub.spec.readers.job_file import load_job
from airflow_tfsub.spec.settings import Settings
from airflow_tfsub.storage.published import check_replaceable, publisher_of
from airflow_tfsub.storage.records import VersionedDocument, read_report
from airflow_tfsub.storage.tokens import Tokens
from tests.harness.serving import OWN_COMMAND, begin, finish, publish_factor
from tests.harness.support import ROOT, Run, take_down

STORED = ROOT / "tests" / "formats" / "1"


@pytest.fixture
def cluster(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        file.write_text(file.read_text().replace("/srv/example", str(tmp_path)))
    # This one is named by the hash of a path, which has moved too.
    [claim] = tmp_path.glob("workspace/checkpoint_paths/*")
    claim.rename(claim.with_name(hashlib.sha256(bytes(tmp_path / "own")).hexdigest()[:32]))
    cluster = open_cluster(LOCAL, {}, Settings(workspace=str(tmp_path / "workspace")))
    yield cluster
    take_down(cluster)


def holds(now, stored):
    """A later release may add keys."""
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return all(holds(now[key], each) for key, each in stored.items()) if isinstance(stored, dict) else now == stored


def with_later_keys(stored, *places):
    """At the top, and in each dict that a dotted place names."""
    for place in ("", *places):
        functools.reduce(dict.get, filter(None, place.split(".")), stored)["later"] = 1
    return stored


def job_of(cluster, run_id):
    jobs = (JobController(cluster, name) for name in cluster.workspace.folders(cluster.workspace.jobs))
    return next(job for job in jobs if job.load().origin.run_id == run_id)


def test_a_finished_job_keeps_its_name_its_result_and_its_output(cluster, tmp_path):
    record = job_of(cluster, "succeeded").load()
    assert (record.origin.job_name(1), record.result["metrics"]) == (record.name, {"accuracy": 0.5})
    assert publisher_of(cluster.workspace.store, str(tmp_path / "data")) == (record.name, 1)
    check_replaceable(cluster.workspace.store, str(tmp_path / "data"), "output_path")


def test_a_job_that_was_running_resumes_from_its_snapshot(cluster, monkeypatch):
    monkeypatch.setattr(verdict, "FAILING_SECONDS", 0)
    job = job_of(cluster, "interrupted")
    job.revisions.update(lambda record: record.replace(since=time.time()))  # or its timeout would long have passed
    cluster.workspace.store.upload(pack_program(BundleStore(cluster.workspace), AGENT), job.load().work.bundles.agent)
    assert Run(job).wait().said("worker-0")[-1] == "learnt"


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        (JobRecord, "jobs/*/record/*.json"),
        (ServiceRecord, "services/*/record/*.json"),
        (ModelManifest, "models/**/manifest.json"),
        (Plan, "**/plan.json"),
        (DesiredState, "**/desired.json"),
        (Report, "**/replicas/*.json"),
    ],
)
def test_each_file_opens_whole(kind, pattern):
    files = list(STORED.glob(f"*/{pattern}"))
    assert len(files) > 1
    for file in files:
        stored = json.loads(file.read_text())
        if issubclass(kind, VersionedDocument):
            now = kind.from_bytes(file.read_bytes(), str(file)).to_bytes()
        else:
            now = json.dumps(
                dataclasses.asdict(from_fields(kind, stored) if kind is Report else kind.from_json(stored))
            )
        assert holds(json.loads(now), stored), file


def test_an_agent_and_a_trigger_skip_the_keys_of_a_later_release(tmp_path):
    from airflow_tfsub.triggers.waiters import Waiter

    def load(pattern):
        return json.loads(next(STORED.glob(pattern)).read_text())

    for kind, pattern, places in [
        (Plan, "busy/jobs/**/plan.json", ["roles.worker", "paths.log_dir"]),
        (Plan, "busy/services/**/plan.json", ["server"]),
        (DesiredState, "busy/**/desired.json", ["target"]),
    ]:
        assert kind.from_json(with_later_keys(load(pattern), *places)) == kind.from_json(load(pattern))
    for watch in load("triggers.json"):
        assert Waiter.from_json(with_later_keys(dict(watch))) == Waiter.from_json(watch)
        assert Waiter.from_json(with_later_keys(dict(watch))).to_json()["later"] == 1
    folder = LaunchDir(FileStore(), str(tmp_path))
    folder.store.write_json(folder.report("r"), with_later_keys(load("busy/jobs/**/worker-0.json")))
    assert folder.read_report("r").exit_code == read_report(folder, "r").exit_code == 3


def test_a_failed_job_a_rollout_under_way_and_a_local_launch_are_taken_up(cluster, tmp_path):
    busy = open_cluster(LOCAL, {}, Settings(workspace=str(tmp_path / "busy")))
    with pytest.raises(ReplicaFailed, match="exited with code 3"):
        (run := Run(job_of(busy, "failed"))).wait()
    assert run.said("worker-0") == []
    record = ServiceController(busy, "m").load()
    assert (record.rollout.version, record.rollout.replicas.secrets, record.withdrawn) == (4, ("hidden",), [2])
    assert list(busy.backend.list()) == record.retired == [record.rollout.displaced.launch]
    assert busy.backend.describe(record.retired[0]).replicas["server-0"].host == "example"


def test_a_model_and_its_service_open(cluster):
    manifest = Repository(cluster.workspace).manifest("m", 1)
    assert (manifest.metrics, manifest.signatures["serving_default"]["inputs"]["x"]["shape"]) == (
        {"accuracy": 0.5},
        [-1, 2],
    )
    record = ServiceController(cluster, "m").revisions.load()
    assert read_service_status(cluster, "m", record.live).reports["server-0"].answered == record.request
    assert (record.target.version, record.earlier[0].version, record.live.kind) == (2, 1, "auto")
    assert [(each.version, each.uses) for each in Catalogue(cluster).entries("m")] == [
        (2, [("not answering in", "m")]),
        (1, [("previous of", "m")]),
        (None, []),
    ]
    assert list(map(str, manifest.gate.require["accuracy"])) == [">= 0.4", ">= served - 1%"]
    [desired] = Path(cluster.workspace.services).rglob("desired.json")
    assert DesiredState.from_json(json.loads(desired.read_text())).target == record.target


def test_deferred_triggers_open(cluster, tmp_path, monkeypatch):
    from airflow_tfsub.triggers.waiters import Waiter
    from airflow_tfsub.triggers.watch import WatchTrigger

    monkeypatch.setenv("AIRFLOW__TFSUB__WORKSPACE", cluster.workspace.uri)
    stored = json.loads((tmp_path / "triggers.json").read_text())
    assert WatchTrigger(watch=stored[0]).serialize()[0] == "airflow_tfsub.triggers.watch.WatchTrigger"
    job, service, path = map(Waiter.from_json, stored)
    assert job.poll(print)["metrics"] == {"accuracy": 0.5}
    assert (service.service, service.rollout, service.owns_rollout) == ("m", "0123", True)
    assert path.poll(print) == {"uri": str(tmp_path / "data")}


def test_a_job_file_means_the_same(cluster, tmp_path):
    spec, _ = load_job(str(tmp_path / "job.yaml"))
    roles = {name: (role.replicas, str(role.resources), role.env) for name, role in spec.roles().items()}
    assert roles == {
        "chief": (1, "memory=1024M,vcores=0.5,gpu=0", {}),
        "worker": (2, "memory=2048M,vcores=1,gpu=1", {"LEVEL": "010"}),
    }
    assert (spec.requirements, spec.max_restarts, spec.timeout) == (["pandas==2.3.*"], 2, 3600)


@pytest.mark.parametrize("name", ["yarn", "kubernetes", "manifest"])
def test_a_clusters_record_opens_whole_and_leads_to_its_launch(name, tmp_path, cluster):
    stored = (tmp_path / "clusters" / f"{name}.json").read_bytes()
    record = JobRecord.from_bytes(stored, name)
    assert holds(json.loads(record.to_bytes()), json.loads(stored))
    cluster = open_offline(record.work.conn_type, cluster.settings)
    launch = make_launch(cluster, record)
    assert (launch.replicas, record.launch in str(cluster.backend.render(launch))) == (["worker-0", "worker-1"], True)


def test_a_note_of_a_kubernetes_launch_opens(tmp_path, cluster):
    stored = (tmp_path / "clusters" / "note.json").read_bytes()
    assert holds(json.loads(LaunchEntry.from_bytes(stored, "note").to_bytes()), json.loads(stored))


def add_later_keys(value, stored):
    """To each object that is stored with named fields, at any depth."""
    if isinstance(stored, list):
        for pair in zip(value, stored, strict=True):
            add_later_keys(*pair)
    elif isinstance(stored, dict):
        for key, each in stored.items():
            add_later_keys(value[key] if isinstance(value, dict) else getattr(value, key), each)
        stored.update({} if isinstance(value, dict) else {"later": {"of": type(value).__name__, "list": [1]}})
    return stored


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        (JobRecord, "*/jobs/*/record/*.json"),
        (JobRecord, "clusters/[kmy]*.json"),
        (ServiceRecord, "*/services/*/record/*.json"),
        (ModelManifest, "*/models/**/manifest.json"),
        (Tokens, "*/services/*/token.json"),
        (QueryRecord, "*/queries/*/record/*.json"),
        (LaunchEntry, "clusters/note.json"),
        (Claim, "*/checkpoint_paths/*/*.json"),
    ],
)
def test_a_later_releases_keys_are_read_past_and_kept_at_any_depth(kind, pattern):
    files = list(STORED.glob(pattern))
    assert files
    for file in files:
        stored = add_later_keys(kind.from_bytes(file.read_bytes(), ""), json.loads(file.read_text()))
        assert holds(json.loads(kind.from_bytes(json.dumps(stored).encode(), "").replace().to_bytes()), stored), file


def with_later_keys_in_its_record(revisions, folder):
    file = max(Path(folder, "record").iterdir())
    file.write_text(json.dumps(add_later_keys(revisions.load(), json.loads(file.read_text()))))


def test_they_outlast_a_jobs_restart_and_its_end(jobs):
    name = jobs.start('print("hello"); sys.exit(ATTEMPT == 1)', max_restarts=1, workers=1).job.name
    folder, job = Path(jobs.cluster.workspace.jobs, name), JobController(jobs.cluster, name)
    with_later_keys_in_its_record(JobController(jobs.cluster, name).revisions, folder)
    (folder / "log_position.json").write_text('{"format_version": 1, "attempt": 1, "offsets": {}, "later": 1}')
    assert Run(job).wait().result["attempts"] == 2
    last = json.loads(max((folder / "record").iterdir()).read_text())
    places = [last, last["origin"], last["work"], last["work"]["spec"], last["work"]["spec"]["workers"]]
    assert [each["later"]["of"] for each in places] == ["JobRecord", "TaskKey", "PreparedJob", "JobSpec", "RoleSpec"]
    assert json.loads((folder / "log_position.json").read_text())["later"] == 1


def test_they_move_with_a_rollouts_replicas_and_its_target(cluster):
    shutil.rmtree(cluster.workspace.uri)
    rollout, folder = begin(cluster, publish_factor(cluster, 2), **OWN_COMMAND), Path(cluster.workspace.services, "m")
    with_later_keys_in_its_record(ServiceController(cluster, "m").revisions, folder)
    finish(cluster, rollout)
    last = json.loads(max((folder / "record").iterdir()).read_text())
    [desired] = folder.rglob("desired.json")
    places = [last["live"], last["live"]["spec"], last["target"], json.loads(desired.read_text())["target"]]
    assert [each["later"]["of"] for each in places] == [
        "ServiceLaunch",
        "DeploymentSpec",
        "ServingTarget",
        "ServingTarget",
    ]


def test_arguments_that_were_not_used_are_not_stored(jobs):
    record = jobs.start(command="true", workers=2, submit=False).job.load()
    spec = json.loads(record.to_bytes())["work"]["spec"]
    assert {key: each for key, each in spec.items() if each} == {
        "command": "true",
        "resources": "memory=2048M,vcores=0.02,gpu=0",
        "workers": {"replicas": 2},
    }
    assert set(spec) <= {"command", "resources", "workers", "files", "yarn"}


@pytest.mark.parametrize("content", ["{", '{"format_version": 2}', "[]"])
@pytest.mark.parametrize("file", ["record/000000099.json", "attempts/1/replicas/worker-0.json"])
def test_a_record_that_cannot_be_read_never_cancels_a_job(jobs, monkeypatch, file, content):
    from airflow_tfsub import TFTrainOperator
    from airflow_tfsub.triggers.waiters import JobWaiter
    from airflow_tfsub.triggers.watch import WatchTrigger

    monkeypatch.setenv("AIRFLOW__TFSUB__WORKSPACE", jobs.cluster.workspace.uri)
    run = jobs.start("print('waits'); time.sleep(600)").until("waits")
    # The agent would write its report again.
    agent = psutil.Process(run.pid("worker-0")).parent()
    agent.suspend()
    Path(jobs.cluster.workspace.jobs, run.job.name, file).write_text(content)
    watch = JobWaiter(conn_id="tfsub_default", job=run.job.name, watcher="try").to_json()
    event = {"watch": watch, **WatchTrigger(watch)._poll()}
    with pytest.raises(FormatError):
        TFTrainOperator(task_id="t", command="true", resources="memory=1G").execute_complete({}, event)
    agent.resume()
    assert not list(Path(jobs.cluster.workspace.uri).glob("local/launches/*/cancel"))


def test_a_worker_follows_a_job_that_its_triggerer_cannot_read(jobs, monkeypatch):
    from airflow_tfsub import TFTrainOperator
    from airflow_tfsub.triggers.waiters import JobWaiter
    from airflow_tfsub.triggers.watch import WatchTrigger

    monkeypatch.setenv("AIRFLOW__TFSUB__WORKSPACE", jobs.cluster.workspace.uri)
    watch = JobWaiter(conn_id="tfsub_default", job=jobs.start(command="sleep 1").job.name, watcher="try").to_json()
    event = {"watch": watch, **WatchTrigger({**watch, "format_version": 2})._poll()}
    task = TFTrainOperator(task_id="t", command="true", resources="memory=1G", deferrable=True)
    assert ("newer airflow-tfsub" in event["error"], task.execute_complete({}, event)["attempts"]) == (True, 1)


def test_a_sensors_retry_gives_an_earlier_releases_agent_no_references(cluster, tmp_path):
    job = job_of(open_cluster(LOCAL, {}, Settings(workspace=str(tmp_path / "busy"))), "failed")
    take_over(job, TaskTry("retry", 2, 1), lambda: job.load().work)
    assert (job.load().attempt, job.load().work.spec.env) == (3, {"TOKEN": "hidden"})


def test_a_job_whose_values_are_stored_apart_runs_with_them_and_deletes_them(cluster, tmp_path, request):
    apart = open_cluster(LOCAL, {}, Settings(workspace=str(tmp_path / "with_secrets")))
    request.addfinalizer(lambda: take_down(apart))
    job = job_of(apart, "with-secrets")
    assert Lease(apart, job.name).is_held(margin=3600)
    job.revisions.update(lambda record: record.replace(since=time.time()))
    apart.workspace.store.upload(pack_program(BundleStore(cluster.workspace), AGENT), job.load().work.bundles.agent)
    assert Run(job).wait().said("worker-0") == ["a-word *** ***"]
    assert list(tmp_path.glob("with_secrets/jobs/*/secrets/*")) == []
