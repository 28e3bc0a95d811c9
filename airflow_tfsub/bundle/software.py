"""Everything that the replicas of one job or service need from the shelf."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from airflow_tfsub.bundle.environment import pack_environment
from airflow_tfsub.bundle.packages import TENSORFLOWS, pack_packages, tensorflow_in
from airflow_tfsub.bundle.probing import Probe
from airflow_tfsub.bundle.programs import pack_program
from airflow_tfsub.bundle.requirements import Requirements, read_requirements
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.software import Software


@dataclass(frozen=True)
class Bundles:
    agent: str
    code: str | None = None
    environment: str | None = None
    packages: str | None = None
    packages_alone: bool = False
    files: tuple[str, ...] = ()
    mounted: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def uris(self) -> tuple[str, ...]:
        return tuple(uri for uri in (self.code, self.environment, self.packages, *self.files) if uri)


class Needs(NamedTuple):
    """What the replicas must have, beyond what their requirements name."""

    tensorflow: bool = True
    legacy_keras: bool = False
    tensorboard: bool = False


def pack_software(shelf: Shelf, spec: Software, folders: Sequence[str], probe: Probe, needs: Needs) -> Bundles:
    """Relative paths in the requirements start at one of `folders`."""
    with contextlib.ExitStack() as copies:

        def fetch(uri: str) -> str | None:
            return None if shelf.dry else copies.enter_context(shelf.local_copy(uri, "requirements"))

        return _pack(shelf, spec, read_requirements(spec.requirements, folders, fetch), probe, needs)


def _pack(shelf: Shelf, spec: Software, wanted: Requirements, probe: Probe, needs: Needs) -> Bundles:
    environment, version, held = pack_environment(shelf, spec.environment) if spec.environment else (None, None, {})
    bundles = Bundles(pack_program(shelf, "agent"), environment=environment)
    if not wanted.lines and not ((needs.legacy_keras or needs.tensorboard) and probe.site.workspace.is_real):
        return bundles
    if shelf.dry:
        return dataclasses.replace(bundles, packages=shelf.uri("resolved-at-submit.zip") if wanted.lines else None)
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
    packages, alone = pack_packages(shelf, wanted, base, needs.tensorflow)
    return dataclasses.replace(bundles, packages=packages, packages_alone=alone)
