"""From a job's record to the plan for its agents and the launch for its backend."""

from __future__ import annotations

import dataclasses
import logging
from posixpath import normpath

from airflow_tfsub.agent.command import PATHS
from airflow_tfsub.agent.plan import Folder, Plan, RolePlan
from airflow_tfsub.agent.store import join
from airflow_tfsub.backends.contract import Launch, RoleLaunch
from airflow_tfsub.backends.site import Site
from airflow_tfsub.bundle.code import pack_code, pack_file
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.bundle.software import Bundles, Needs, pack_software
from airflow_tfsub.errors import SpecError, TfsubError
from airflow_tfsub.spec.commands import script_of
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.spec.kubernetes import KubernetesSpec, PodSettings
from airflow_tfsub.spec.software import Software
from airflow_tfsub.training.awaiting import awaited_roles
from airflow_tfsub.training.checkpoint_claims import Claim
from airflow_tfsub.training.paths import (
    RESULTS,
    attempt_folder,
    check_paths,
    check_without_workspace,
    is_merged,
    plan_paths,
    real,
    shared_folder,
    snapshots_folder,
)
from airflow_tfsub.training.record import JobRecord, Work

log = logging.getLogger(__name__)

_NO_LIMIT = 1e9
_TO_START = ("imagePullSecrets", "serviceAccountName", "securityContext", "nodeSelector", "tolerations")


def prepare_work(site: Site, spec: JobSpec, folder: str, training: bool = True, dry: bool = False) -> Work:
    """Check what can be checked, and store the bundles. With `dry` nothing is stored or resolved."""
    # A rename would replace a link and not what it leads to, and two names for one folder must not pass for two.
    links = [field for field in (*RESULTS, "checkpoint_path") if getattr(spec, field)]
    spec = spec.model_copy(update={field: real(getattr(spec, field)) for field in links})
    if spec.manifest and not site.backend.runs_manifests:
        raise SpecError("job_file: a TFJob manifest runs only on a `kubernetes` connection. Name one in conn_id.")
    work = Work(
        spec,
        Bundles(agent=""),
        queue_timeout=spec.queue_timeout or site.settings.queue_timeout,
        startup_timeout=spec.startup_timeout or site.settings.startup_timeout,
        timeout=spec.timeout or site.settings.timeout,
        training=training,
        conn_type=site.conn_type,
        conn_id=site.conn_id,
        reporting=spec.needs_agent() and site.workspace.is_real,
    )
    if not spec.needs_agent():
        return work
    if not dry:
        (check_paths if work.reporting else check_without_workspace)(site, spec)
    bundles = _pack(site, work, folder, Shelf(site.workspace, dry))
    work = dataclasses.replace(work, bundles=bundles, shared_folder=shared_folder(site, spec))
    return (
        dataclasses.replace(work, board_bundles=_pack_for_board(site, work, Shelf(site.workspace, dry)))
        if spec.board
        else work
    )


def watch_only(site: Site, reference: str) -> Work:
    """A TFJob that something else has submitted. Whoever waits for it sets the only time limit."""
    spec = JobSpec.parse(site.backend.find_manifest(reference).arguments())
    return Work(
        spec,
        Bundles(agent=""),
        _NO_LIMIT,
        _NO_LIMIT,
        _NO_LIMIT,
        conn_type=site.conn_type,
        conn_id=site.conn_id,
        reporting=False,
    )


def _pack(site: Site, work: Work, folder: str, shelf: Shelf) -> Bundles:
    spec, roles = work.spec, work.spec.roles()
    code = None
    if spec.code:
        scripts = {script for role in roles.values() if (script := script_of(role.command))}
        # One of `files` may be the script.
        scripts = {
            each for each in scripts if not any(join(normpath(each), "").startswith(f"{p}/") for p in spec.files)
        }
        written = [site.workspace.uri, *(getattr(spec, field) for field in PATHS if field != "input_path")]
        code = pack_code(shelf, spec.code, scripts, [path for path in written if path])
    files = {place: pack_file(shelf, place, uri) for place, uri in spec.files.items()}
    mounted = {place: files.pop(place) for place in spec.files if place.startswith("/")}
    limits = (work.queue_timeout, work.startup_timeout)
    like, pods = like_the_leader(spec)
    probe = Probe(site, like, spec.python, *limits, spec.queue, spec.yarn, spec.scheduler, pods)
    bundles = pack_software(shelf, spec, [folder, spec.code or folder], probe, Needs(work.training, spec.legacy_keras))
    return dataclasses.replace(bundles, code=code, files=tuple(files.values()), mounted=mounted)


def _pack_for_board(site: Site, work: Work, shelf: Shelf) -> Bundles:
    """Apart from the job's packages, so that it can neither change them nor keep the job from starting."""
    spec, (like, pods) = work.spec, like_the_leader(work.spec)
    image = spec.board and spec.board.image
    like = dataclasses.replace(like, image=image or like.image)
    probe = Probe(
        site, like, spec.python, work.queue_timeout, work.startup_timeout, spec.queue, spec.yarn, spec.scheduler, pods
    )
    try:
        own = Software(environment=None if image else spec.environment)
        return pack_software(shelf, own, [], probe, Needs(tensorflow=False, tensorboard=True))
    except TfsubError as error:
        log.warning("TensorBoard could not be added, and runs only if the job's own packages have it: %s", error)
        return dataclasses.replace(work.bundles, code=None, files=(), mounted={})


def like_the_leader(spec: JobSpec) -> tuple[RoleLaunch, KubernetesSpec]:
    """What a probe or TensorBoard needs to start on the same image and nodes."""
    name, leader = next(iter(spec.roles().items()))
    like = RoleLaunch(1, leader.resources, leader.image, leader.placement, leader.pod)
    if not spec.manifest or name not in spec.manifest.roles:
        return like, spec.kubernetes
    pod = spec.manifest.roles[name]["template"]["spec"]
    kept = PodSettings(pod_template={"spec": {key: pod[key] for key in _TO_START if key in pod}})
    namespace = spec.kubernetes.namespace or spec.manifest.job["metadata"].get("namespace")
    like = dataclasses.replace(like, image=leader.image or spec.manifest.container(name)["image"], pod=kept)
    return like, spec.kubernetes.model_copy(update={"namespace": namespace})


def make_plan(site: Site, record: JobRecord, checkpoints: Claim) -> Plan:
    work, spec = record.work, record.work.spec
    roles = spec.roles()
    awaits = awaited_roles(spec) if work.reporting else {}
    keras = {"TF_USE_LEGACY_KERAS": "1"} if spec.legacy_keras else {}
    folder = attempt_folder(site, record.name, record.attempt) if work.reporting else site.backend.scratch
    return Plan(
        folder=folder,
        roles={
            name: RolePlan(
                role.replicas, role.command, {**keras, **role.env}, role.resources.memory_mb, *awaits.get(name, ([], 0))
            )
            for name, role in roles.items()
        },
        shared=not work.reporting or (spec.staging != "copy" and site.backend.sees(folder)),
        enforce_memory=site.backend.enforce_memory,
        code=work.bundles.code,
        environment=work.bundles.environment,
        packages=work.bundles.packages,
        packages_alone=work.bundles.packages_alone,
        files=list(work.bundles.files),
        attempt=record.attempt,
        first_attempt=checkpoints.attempt,
        created=checkpoints.since,
        tf_config=work.training,
        chief_name=spec.chief_name,
        paths=plan_paths(site, record),
        shard_input=spec.shard_input,
        merge_output=is_merged(work),
        mirror_checkpoints=bool(spec.checkpoint_path),
        libhdfs=spec.staging == "direct" and site.backend.stages("hdfs:///"),
        send_events=bool(spec.board),
        snapshots=snapshots_folder(site, record.name) if work.training and work.reporting else None,
        startup_timeout=work.startup_timeout,
        lifetime=work.timeout - record.spent,
    )


def make_launch(site: Site, record: JobRecord) -> Launch:
    work, spec = record.work, record.work.spec
    folder = Folder(site.workspace.store, attempt_folder(site, record.name, record.attempt))
    return Launch(
        name=record.launch,
        roles={
            name: RoleLaunch(
                role.replicas,
                role.resources,
                role.image,
                role.placement,
                role.pod,
                own_command=not role.command,
                env={} if work.bundles.agent else role.env,
            )
            for name, role in spec.roles().items()
        },
        agent=work.bundles.agent,
        plan=folder.plan,
        bundles=work.bundles.uris,
        mounted=work.bundles.mounted,
        python=spec.python,
        labels={"deployment": record.origin.deployment, "job": record.name},
        lifetime=work.queue_timeout + work.timeout - record.spent,
        direct=spec.staging == "direct",
        again=record.attempt > 1,
        queue=spec.queue,
        scheduler=spec.scheduler,
        gang=spec.gang,
        yarn=spec.yarn,
        kubernetes=spec.kubernetes,
        manifest=spec.manifest,
        reporting=work.reporting,
        startup_timeout=work.startup_timeout,
    )
