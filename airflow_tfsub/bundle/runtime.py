"""Pack everything that the replicas of one job or service need into the bundle store."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packaging.requirements import Requirement

from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.environment import pack_environment
from airflow_tfsub.bundle.packages import TENSORFLOWS, pack_packages, tensorflow_in
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.requirements import Requirements, read_requirements
from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.protocol.programs import AGENT
from airflow_tfsub.spec.environment import EnvironmentSpec
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.spec.service import DeploymentSpec


@dataclass(frozen=True)
class Bundles:
    """The URIs of the bundles of one job or service."""

    agent: str
    code: str | None = None
    environment: str | None = None
    packages: str | None = None
    packages_alone: bool = False
    files: tuple[str, ...] = ()
    mounted: dict[str, str] = dataclasses.field(default_factory=dict)
    code_parts: tuple[str, ...] = ()  # the archives that `code` lists, if it is large

    @property
    def uris(self) -> tuple[str, ...]:
        return tuple(uri for uri in (self.code, *self.code_parts, self.environment, self.packages, *self.files) if uri)


class Needs(NamedTuple):
    """What the replicas must have, beyond what their requirements name."""

    tensorflow: bool = True
    legacy_keras: bool = False
    tensorboard: bool = False
    packages: tuple[str, ...] = ()  # requirements that apply unless the user's name the same package


def pack_runtime(
    bundle_store: BundleStore, spec: EnvironmentSpec, folders: Sequence[str], probe: Probe, needs: Needs
) -> Bundles:
    """Store the agent, the environment and the packages. Relative paths in the requirements start in `folders`."""
    with contextlib.ExitStack() as copies:

        def fetch(uri: str) -> str | None:
            return None if bundle_store.dry else copies.enter_context(bundle_store.local_copy(uri, "requirements"))

        return _pack(bundle_store, spec, read_requirements(spec.requirements, folders, fetch), probe, needs)


def _pack(store: BundleStore, spec: EnvironmentSpec, wanted: Requirements, probe: Probe, needs: Needs) -> Bundles:
    environment, version, held = pack_environment(store, spec.environment) if spec.environment else (None, None, {})
    bundles = Bundles(pack_program(store, AGENT), environment=environment)
    for line in needs.packages:
        if Requirement(line).name not in wanted.names:
            wanted.add(line)
    if not wanted.lines and not ((needs.legacy_keras or needs.tensorboard) and probe.cluster.workspace.is_configured):
        return bundles
    if store.dry:
        return dataclasses.replace(bundles, packages=store.uri("resolved-at-submit.zip") if wanted.lines else None)
    if image := _gpu_image(spec, probe):
        # The probe asks for no GPU, and would otherwise describe another image.
        python = probe.python or probe.cluster.backend.nodes.python
        probe = dataclasses.replace(probe, like=dataclasses.replace(probe.like, image=image), python=python)
        # That image's CUDA libraries suit only its own TensorFlow. If that one will do, this line adds nothing.
        complete = "nvidia-cudnn-cu12" in wanted.names or wanted.options.require_hashes
        if "tensorflow" in wanted.names and not complete:
            wanted.add("tensorflow[and-cuda]")
    base = probe.base_environment(bundles.agent)
    if environment:
        base = dataclasses.replace(base, python_version=version or base.python_version, packages=held)
    if needs.legacy_keras and "tf-keras" not in wanted.names:
        tensorflow = tensorflow_in(base)
        if not wanted.names.isdisjoint(TENSORFLOWS):
            wanted.add("tf-keras")
        elif not tensorflow:
            raise SpecError('legacy_keras: the job\'s Python has no TensorFlow. Add "tensorflow" to requirements.')
        else:
            major, minor = (int(part) for part in tensorflow[1].split(".")[:2])
            # Before 2.16, tf.keras is the legacy Keras already.
            if (major, minor) >= (2, 16) and (wanted.lines or "tf-keras" not in base.packages):
                wanted.add(f"tf-keras=={major}.{minor}.*")
    # TensorFlow no longer depends on it.
    if needs.tensorboard and "tensorboard" not in wanted.names and (wanted.lines or "tensorboard" not in base.packages):
        wanted.add("tensorboard")
    if not wanted.lines:
        return bundles
    packages, alone = pack_packages(store, wanted, base, needs.tensorflow)
    return dataclasses.replace(bundles, packages=packages, packages_alone=alone)


def _gpu_image(spec: EnvironmentSpec, probe: Probe) -> str | None:
    """Return the backend's default image for GPUs, if that is what these replicas get."""
    if probe.like.image:
        return None
    if isinstance(spec, JobSpec):
        roles = [role.resources for role in spec.roles().values() if not role.image]
    else:
        roles = [spec.resources] if isinstance(spec, DeploymentSpec) else []
    return probe.cluster.backend.nodes.gpu_image(roles)
