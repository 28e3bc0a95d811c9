"""Each backend joins the contract suite with one entry in SITES: a context that holds a site on its real cluster."""

import contextlib
import functools

import pytest

from airflow_tfsub.backends.site import BACKENDS, KUBERNETES, LOCAL, YARN, open_site
from airflow_tfsub.spec.settings import Settings
from tests.clusters.kube import Kube
from tests.clusters.yarn import Yarn
from tests.support import take_down


@contextlib.contextmanager
def _local(folder):
    site = open_site(LOCAL, {}, Settings(workspace=str(folder / "workspace")))
    yield site
    take_down(site)


@contextlib.contextmanager
def _yarn(_):
    with Yarn() as yarn:
        yield yarn.site


@contextlib.contextmanager
def _kubernetes(folder, controller):
    with Kube(folder, "Services", *(["Indexed Jobs"] if controller != "tfjob" else []), controller=controller) as kube:
        yield kube.site


SITES = {
    LOCAL: (_local, []),
    YARN: (_yarn, [pytest.mark.yarn]),
    KUBERNETES: (functools.partial(_kubernetes, controller="tfjob"), [pytest.mark.kubernetes]),
    "indexed-jobs": (functools.partial(_kubernetes, controller="indexed-jobs"), [pytest.mark.kubernetes]),
}


def on(*names, marks=()):
    return [pytest.param(name, marks=[*SITES[name][1], *marks]) for name in sorted(names)]


@pytest.fixture(params=on(*{*BACKENDS, *SITES}))
def site(request, tmp_path):
    with SITES[request.param][0](tmp_path) as site:
        yield site
