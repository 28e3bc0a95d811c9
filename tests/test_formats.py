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

import pytest

from airflow_tfsub.agent.files import FileStore
from airflow_tfsub.agent.plan import Desired, Folder, Plan, Report, from_fields
from airflow_tfsub.backends.kubernetes.notes import Note
from airflow_tfsub.backends.site import LOCAL, open_offline, open_site
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.errors import ReplicaFailed
from airflow_tfsub.models.repository import Manifest, Repository
from airflow_tfsub.release.usage import catalogue
from airflow_tfsub.serving.record import ServiceRecord
from airflow_tfsub.serving.service import Service
from airflow_tfsub.serving.status import Status
from airflow_tfsub.spec.job_file import load_job
from airflow_tfsub.spec.settings import Settings
from airflow_tfsub.storage.published import check_replaceable, publisher_of
from airflow_tfsub.storage.records import Stored, read_report
from airflow_tfsub.training import verdict
from airflow_tfsub.training.planning import make_launch
from airflow_tfsub.training.record import JobRecord
from airflow_tfsub.training.supervisor import Job
from tests.support import ROOT, Run, take_down

STORED = ROOT / "tests" / "formats" / "1"


@pytest.fixture
def site(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        file.write_text(file.read_text().replace("/srv/example", str(tmp_path)))
    # This one is named by the hash of a path, which has moved too.
    [claim] = tmp_path.glob("workspace/checkpoint_paths/*")
    claim.rename(claim.with_name(hashlib.sha256(bytes(tmp_path / "own")).hexdigest()[:32]))
    site = open_site(LOCAL, {}, Settings(workspace=str(tmp_path / "workspace")))
    yield site
    take_down(site)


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


def job_of(site, run_id):
    jobs = (Job(site, name) for name in site.workspace.folders(site.workspace.jobs))
    return next(job for job in jobs if job.load().origin.run_id == run_id)


def test_a_finished_job_keeps_its_name_its_result_and_its_output(site, tmp_path):
    record = job_of(site, "succeeded").load()
    assert (record.origin.job_name(1), record.result["metrics"]) == (record.name, {"accuracy": 0.5})
    assert publisher_of(site.workspace.store, str(tmp_path / "data")) == (record.name, 1)
    check_replaceable(site.workspace.store, str(tmp_path / "data"), "output_path")


def test_a_job_that_was_running_resumes_from_its_snapshot(site, monkeypatch):
    monkeypatch.setattr(verdict, "PATIENCE_SECONDS", 0)
    job = job_of(site, "interrupted")
    job.revisions.update(lambda record: record.but(since=time.time()))  # or its timeout would long have passed
    site.workspace.store.upload(pack_program(Shelf(site.workspace), "agent"), job.load().work.bundles.agent)
    assert Run(job).wait().said("worker-0")[-1] == "learnt"


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        (JobRecord, "jobs/*/record/*.json"),
        (ServiceRecord, "services/*/record/*.json"),
        (Manifest, "models/**/manifest.json"),
        (Plan, "**/plan.json"),
        (Desired, "**/desired.json"),
        (Report, "**/replicas/*.json"),
    ],
)
def test_each_file_opens_whole(kind, pattern):
    files = list(STORED.glob(f"*/{pattern}"))
    assert len(files) > 1
    for file in files:
        stored = json.loads(file.read_text())
        if issubclass(kind, Stored):
            now = kind.from_bytes(file.read_bytes(), str(file)).to_bytes()
        else:
            now = json.dumps(
                dataclasses.asdict(from_fields(kind, stored) if kind is Report else kind.from_json(stored))
            )
        assert holds(json.loads(now), stored), file


def test_an_agent_and_a_trigger_skip_the_keys_of_a_later_release(tmp_path):
    from airflow_tfsub.triggers.watches import Watch

    def load(pattern):
        return json.loads(next(STORED.glob(pattern)).read_text())

    for kind, pattern, places in [
        (Plan, "busy/jobs/**/plan.json", ["roles.worker", "paths.log_dir"]),
        (Plan, "busy/services/**/plan.json", ["server"]),
        (Desired, "busy/**/desired.json", ["target"]),
    ]:
        assert kind.from_json(with_later_keys(load(pattern), *places)) == kind.from_json(load(pattern))
    for watch in load("triggers.json"):
        assert Watch.from_json(with_later_keys(dict(watch))) == Watch.from_json(watch)
    folder = Folder(FileStore(), str(tmp_path))
    folder.store.write_json(folder.report("r"), with_later_keys(load("busy/jobs/**/worker-0.json")))
    assert folder.read_report("r").exit_code == read_report(folder, "r").exit_code == 3


def test_a_failed_job_a_rollout_under_way_and_a_local_launch_are_taken_up(site, tmp_path):
    busy = open_site(LOCAL, {}, Settings(workspace=str(tmp_path / "busy")))
    with pytest.raises(ReplicaFailed, match="exited with code 3"):
        (run := Run(job_of(busy, "failed"))).wait()
    assert run.said("worker-0") == []
    record = Service(busy, "m").load()
    assert (record.rollout.version, record.rollout.replicas.secrets, record.withdrawn) == (4, ("hidden",), [2])
    assert list(busy.backend.launches()) == record.retired == [record.rollout.displaced.launch]
    assert busy.backend.observe(record.retired[0]).replicas["server-0"].host == "example"


def test_a_model_and_its_service_open(site):
    manifest = Repository(site.workspace).manifest("m", 1)
    assert (manifest.metrics, manifest.signatures["serving_default"]["inputs"]["x"]["shape"]) == (
        {"accuracy": 0.5},
        [-1, 2],
    )
    record = Service(site, "m").revisions.load()
    assert Status.look(site, "m", record.live).reports["server-0"].answered == record.request
    assert (record.target.version, record.earlier[0].version, record.live.kind) == (2, 1, "auto")
    assert [(row["version"], row["served_by"]) for row in catalogue(site.workspace, "m")] == [
        (2, ["m"]),
        (1, []),
        (None, []),
    ]
    assert list(map(str, manifest.gate.require["accuracy"])) == [">= 0.4", ">= served - 1%"]
    [desired] = Path(site.workspace.services).rglob("desired.json")
    assert Desired.from_json(json.loads(desired.read_text())).target == record.target


def test_deferred_triggers_open(site, tmp_path, monkeypatch):
    from airflow_tfsub.triggers.watch import WatchTrigger
    from airflow_tfsub.triggers.watches import Watch

    monkeypatch.setenv("AIRFLOW__TFSUB__WORKSPACE", site.workspace.uri)
    stored = json.loads((tmp_path / "triggers.json").read_text())
    assert WatchTrigger(watch=stored[0]).serialize()[0] == "airflow_tfsub.triggers.watch.WatchTrigger"
    job, service, path = map(Watch.from_json, stored)
    assert job.poll(print)["metrics"] == {"accuracy": 0.5}
    assert (service.service, service.rollout, service.owns_rollout) == ("m", "0123", True)
    assert path.poll(print) == {"uri": str(tmp_path / "data")}


def test_a_job_file_means_the_same(site, tmp_path):
    spec, _ = load_job(str(tmp_path / "job.yaml"))
    roles = {name: (role.replicas, str(role.resources), role.env) for name, role in spec.roles().items()}
    assert roles == {
        "chief": (1, "memory=1024M,vcores=0.5,gpu=0", {}),
        "worker": (2, "memory=2048M,vcores=1,gpu=1", {"LEVEL": "010"}),
    }
    assert (spec.requirements, spec.max_restarts, spec.timeout) == (["pandas==2.3.*"], 2, 3600)


@pytest.mark.parametrize("name", ["yarn", "kubernetes", "manifest"])
def test_a_clusters_record_opens_whole_and_leads_to_its_launch(name, tmp_path, site):
    stored = (tmp_path / "clusters" / f"{name}.json").read_bytes()
    record = JobRecord.from_bytes(stored, name)
    assert holds(json.loads(record.to_bytes()), json.loads(stored))
    cluster = open_offline(record.work.conn_type, site.settings)
    launch = make_launch(cluster, record)
    assert (launch.replicas, record.launch in str(cluster.backend.render(launch))) == (["worker-0", "worker-1"], True)


def test_a_note_of_a_kubernetes_launch_opens(tmp_path, site):
    stored = (tmp_path / "clusters" / "note.json").read_bytes()
    assert holds(json.loads(Note.from_bytes(stored, "note").to_bytes()), json.loads(stored))
