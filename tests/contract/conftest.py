"""Each backend joins the contract suite with one entry in SITES: a function that opens a site on its real cluster."""

import pytest

from airflow_tfsub.backends.site import BACKENDS, LOCAL, open_site
from airflow_tfsub.spec.settings import Settings
from tests.support import take_down

SITES = {LOCAL: lambda folder: open_site(LOCAL, {}, Settings(workspace=str(folder / "workspace")))}


@pytest.fixture(params=sorted(BACKENDS))
def site(request, tmp_path):
    site = SITES[request.param](tmp_path)
    yield site
    take_down(site)
