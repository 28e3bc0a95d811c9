"""Prepare a job, and turn its record into the plan for its agents and the launch for its backend."""

import dataclasses
import logging
from posixpath import normpath

from airflow_tfsub.backends.cluster import ClusterContext
from airflow_tfsub.backends.launch import Launch, RoleLaunch
from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.code import pack_code, pack_file
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.runtime import Bundles, Needs, pack_runtime
from airflow_tfsub.errors import SpecError, TfsubError
from airflow_tfsub.jobs.channels import channel_of
from airflow_tfsub.jobs.checkpoint_claims import Claim
from airflow_tfsub.jobs.kinds.base import JobKind
from airflow_tfsub.jobs.kinds.train import TRAIN
from airflow_tfsub.jobs.paths import (
    RESULTS,
    attempt_files,
    is_merged,
    resolve_links,
    shared_folder,
    staged_file_systems,
    with_local_copies,
)
from airflow_tfsub.jobs.record import JobRecord, PreparedJob
from airflow_tfsub.remote.fs.store import join
from airflow_tfsub.remote.protocol.placeholders import PATHS
from airflow_tfsub.remote.protocol.plan import Plan, RolePlan
from airflow_tfsub.spec.commands import script_of
from airflow_tfsub.spec.environment import EnvironmentSpec
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.spec.kubernetes import KubernetesSpec, PodSettings

log = logging.getLogger(__name__)

_NO_LIMIT = 1e9
_POD_STARTUP_FIELDS = (
    *("imagePullSecrets", "serviceAccountName", "securityContext", "runtimeClassName"),
    *("nodeSelector", "nodeName", "affinity", "tolerations"),
)


def prepare_job(
    cluster: ClusterContext, spec: JobSpec, folder: str, kind: JobKind = TRAIN, dry: bool = False
) -> PreparedJob:
    """Validate a job against its cluster, and store its bundles. With `dry` nothing is stored or resolved."""
    # Resolve links: a rename would replace the link itself, and two names for one folder must compare equal.
    links = [field for field in (*RESULTS, "checkpoint_path") if getattr(spec, field)]
    spec = spec.model_copy(update={field: resolve_links(getattr(spec, field)) for field in links})
    spec = with_local_copies(spec) if kind.program else spec
    if spec.manifest and not cluster.backend.pods:
        raise SpecError("job_file: a TFJob manifest runs only on a `kubernetes` connection. Name one in conn_id.")
    work = PreparedJob(
        spec,
        Bundles(agent=""),
        queue_timeout=spec.queue_timeout or cluster.settings.queue_timeout,
        startup_timeout=spec.startup_timeout or cluster.settings.startup_timeout,
        timeout=spec.timeout or cluster.settings.timeout,
        kind_name=kind.name,
        training=kind.forms_cluster,
        conn_type=cluster.conn_type,
        conn_id=cluster.conn_id,
        reporting=spec.needs_agent() and cluster.workspace.is_configured,
    )
    if not spec.needs_agent():
        return work
    if not dry:
        channel_of(work).check(cluster, spec)
    bundles = _pack(cluster, work, folder, BundleStore(cluster.workspace, dry))
    without_image = [role.resources for role in spec.roles().values() if not role.image]
    if not spec.manifest and (image := cluster.backend.nodes.gpu_image(without_image)):
        # The packages were resolved for this image, so it must stay the same whichever release restarts the job.
        work = dataclasses.replace(work, spec=spec.model_copy(update={"image": image}))
    work = dataclasses.replace(work, bundles=bundles, shared_folder=shared_folder(cluster, spec))
    if not spec.enabled_tensorboard:
        return work
    tensorboard_bundles = _pack_for_tensorboard(cluster, work, BundleStore(cluster.workspace, dry))
    return dataclasses.replace(work, board_bundles=tensorboard_bundles)


def prepare_foreign_job(cluster: ClusterContext, reference: str) -> PreparedJob:
    """Prepare to monitor a TFJob that something else has submitted. The waiting task sets the only time limit."""
    if not cluster.backend.pods:
        raise SpecError("tfjob: only a `kubernetes` connection has TFJobs. Name one in conn_id.")
    spec = JobSpec.parse(cluster.backend.pods.find_manifest(reference).arguments())
    work = PreparedJob(spec, Bundles(agent=""), queue_timeout=_NO_LIMIT, startup_timeout=_NO_LIMIT, timeout=_NO_LIMIT)
    return dataclasses.replace(work, conn_type=cluster.conn_type, conn_id=cluster.conn_id, reporting=False)


def _pack(cluster: ClusterContext, work: PreparedJob, folder: str, bundle_store: BundleStore) -> Bundles:
    spec, roles = work.spec, work.spec.roles()
    code = None
    if spec.code:
        scripts = {script for role in roles.values() if (script := script_of(role.command))}
        # One of `files` may be the script.
        provided = tuple(f"{place}/" for place in spec.files)
        scripts = {script for script in scripts if not join(normpath(script), "").startswith(provided)}
        written = [cluster.workspace.uri, *(getattr(spec, field) for field in PATHS if field != "input_path")]
        code = pack_code(bundle_store, spec.code, scripts, [path for path in written if path])
    files = {place: pack_file(bundle_store, place, uri) for place, uri in spec.files.items()}
    mounted = {place: files.pop(place) for place in spec.files if place.startswith("/")}
    needs = Needs(work.kind.needs_tensorflow, spec.legacy_keras, packages=work.kind.packages)
    bundles = pack_runtime(bundle_store, spec, [folder, spec.code or folder], _probe(cluster, work), needs)
    program = [pack_program(bundle_store, work.kind.program)] if work.kind.program else []
    bundles = dataclasses.replace(bundles, code=code, code_parts=bundle_store.parts(code))
    return dataclasses.replace(bundles, files=(*files.values(), *program), mounted=mounted)


def _pack_for_tensorboard(cluster: ClusterContext, work: PreparedJob, bundle_store: BundleStore) -> Bundles:
    """Pack TensorBoard separately, so that it can neither change the job's packages nor keep it from starting."""
    image = work.spec.enabled_tensorboard.image if work.spec.enabled_tensorboard else None
    probe = _probe(cluster, work, image)
    try:
        environment = EnvironmentSpec(environment=None if image else work.spec.environment)
        return pack_runtime(bundle_store, environment, [], probe, Needs(tensorflow=False, tensorboard=True))
    except TfsubError as error:
        log.warning("TensorBoard could not be added, and runs only if the job's own packages have it: %s", error)
        return dataclasses.replace(work.bundles, code=None, code_parts=(), files=(), mounted={})


def _probe(cluster: ClusterContext, work: PreparedJob, image: str | None = None) -> Probe:
    spec, limits = work.spec, (work.queue_timeout, work.startup_timeout)
    role, pods = leader_template(spec)
    role = dataclasses.replace(role, image=image or role.image)
    return Probe(cluster, role, spec.python, *limits, spec.queue, spec.yarn, spec.scheduler, pods)


def leader_template(spec: JobSpec) -> tuple[RoleLaunch, KubernetesSpec]:
    """Return the role and the pod settings that start a probe or TensorBoard on the leader's image and nodes."""
    name, leader = next(iter(spec.roles().items()))
    role = RoleLaunch(1, leader.resources, leader.image, leader.placement, leader.pod)
    if not spec.manifest or name not in spec.manifest.roles:
        return role, spec.kubernetes
    pod = spec.manifest.roles[name]["template"]["spec"]
    settings = PodSettings(pod_template={"spec": {key: pod[key] for key in _POD_STARTUP_FIELDS if key in pod}})
    namespace = spec.kubernetes.namespace or spec.manifest.job["metadata"].get("namespace")
    role = dataclasses.replace(role, image=leader.image or spec.manifest.container(name)["image"], pod=settings)
    return role, spec.kubernetes.model_copy(update={"namespace": namespace})


def make_plan(cluster: ClusterContext, record: JobRecord, checkpoints: Claim) -> Plan:
    """Return what the agents of the job's current attempt are to do."""
    work, spec = record.work, record.work.spec
    keras = {"TF_USE_LEGACY_KERAS": "1"} if spec.legacy_keras else {}
    roles = {
        name: RolePlan(
            role.replicas, role.command, {**keras, **role.env}, role.resources.memory_mb, gpus=role.resources.gpu
        )
        for name, role in spec.roles().items()
    }
    return dataclasses.replace(
        channel_of(work).base_plan(cluster, record, roles),
        enforce_memory=cluster.backend.nodes.memory_limited_by == "agent",
        code=work.bundles.code,
        environment=work.bundles.environment,
        packages=work.bundles.packages,
        packages_alone=work.bundles.packages_alone,
        files=list(work.bundles.files),
        attempt=record.attempt,
        first_attempt=checkpoints.attempt,
        created=checkpoints.since,
        tf_config=work.kind.forms_cluster,
        chief_name=spec.chief_name,
        distribute=spec.distribute,
        seed=record.seed,
        hyperparameters=spec.hyperparameters,
        shard_input=spec.shard_input,
        merge_output=is_merged(work),
        mirror_checkpoints=bool(spec.checkpoint_path),
        libhdfs=spec.staging == "direct" and cluster.backend.nodes.can_stage("hdfs:///"),
        send_events=bool(spec.enabled_tensorboard),
        startup_timeout=work.startup_timeout,
        lifetime=work.timeout - record.spent,
    )


def make_launch(cluster: ClusterContext, record: JobRecord) -> Launch:
    """Return what the backend is to start for the job's current attempt."""
    work, spec = record.work, record.work.spec
    roles = {}
    for name, role in spec.roles().items():
        launch = RoleLaunch(role.replicas, role.resources, role.image, role.placement, role.pod)
        env = {} if work.bundles.agent else role.env
        roles[name] = dataclasses.replace(launch, own_command=not role.command, env=env)
    return Launch(
        name=record.launch,
        roles=roles,
        agent=work.bundles.agent,
        plan=attempt_files(cluster, record).plan,
        bundles=work.bundles.uris,
        mounted=work.bundles.mounted,
        python=spec.python,
        labels={"deployment": record.origin.deployment, "job": record.name},
        lifetime=work.queue_timeout + work.timeout - record.spent,
        direct_storage_access=spec.staging == "direct",
        file_systems=staged_file_systems(cluster, spec),
        is_restart=record.attempt > 1,
        queue=spec.queue,
        scheduler=spec.scheduler,
        gang=spec.gang,
        yarn=spec.yarn,
        kubernetes=spec.kubernetes,
        manifest=spec.manifest,
        uses_workspace=channel_of(work).uses_workspace,
        startup_timeout=work.startup_timeout,
    )
