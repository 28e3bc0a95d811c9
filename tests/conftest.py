import os
import subprocess
import sys

import pytest
from filelock import FileLock
from hypothesis import settings

from airflow_tfsub.backends.site import LOCAL, open_site
from airflow_tfsub.spec.settings import Settings
from tests.clusters.kube import Kube
from tests.clusters.yarn import Yarn
from tests.support import DIGITS, ROOT, SCRIPTS, Jobs, lacking, take_down

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """No test may see the developer's own Airflow."""
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ["AIRFLOW_HOME"] = str(ROOT / ".cache" / f"airflow-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}")


@pytest.fixture
def site(tmp_path):
    site = open_site(LOCAL, {}, Settings(workspace=str(tmp_path / "workspace"), poll_interval=0.05))
    yield site
    take_down(site)


@pytest.fixture
def yarn():
    with Yarn() as yarn:
        yield yarn


@pytest.fixture
def kube(tmp_path):
    with Kube(tmp_path) as kube:
        yield kube


@pytest.fixture
def jobs(site, tmp_path):
    return Jobs(site, tmp_path)


def _made_once(tmp_path_factory, name, script, *arguments):
    """One folder for all of the run's processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            subprocess.run([sys.executable, script, *arguments, f"{folder}.draft"], check=True, capture_output=True)
            os.rename(f"{folder}.draft", folder)
    return folder


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return _made_once(tmp_path_factory, "digits", DIGITS / "prepare.py", "--out")


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """SavedModels, checkpoints and event files that real TensorFlow wrote. Copy one before changing it."""
    return _made_once(tmp_path_factory, "made", SCRIPTS / "make_files.py")


@pytest.fixture(scope="session")
def mxnet():
    """Its requirements. That numpy cannot live with the base's TensorFlow."""
    wheels = ROOT / ".cache" / "mxnet"
    if not wheels.exists():
        lacking("`make test` fetches MXNet's wheels, on Python 3.11 and x86-64")
    return ["--no-index", f"--find-links {wheels}", "mxnet==1.9.1", "numpy==1.23.5"]


@pytest.fixture(scope="session")
def conda():
    archive = ROOT / ".cache" / "conda.tar.gz"
    if not archive.exists():
        lacking("`make test` packs a conda environment with micromamba")
    return archive
