"""In a triggerer, a cluster is asked about a job only when the shared watch or list has news of it."""

import dataclasses

import pytest

from airflow_tfsub import errors
from airflow_tfsub.backends.site import KUBERNETES, YARN
from airflow_tfsub.training.supervisor import Job
from tests.contract.conftest import on
from tests.support import Run, eventually

pytestmark = [pytest.mark.backend, pytest.mark.parametrize("site", on(YARN, KUBERNETES), indirect=True)]


def test_a_job_at_rest_is_not_asked_about_and_its_end_is_still_seen(site, jobs):
    name, backend, asked = jobs.start(command="echo up; sleep 600").job.name, site.backend.one_of_many(), []
    observe, backend.observe = backend.observe, lambda launch: asked.append(launch) or observe(launch)
    run = Run(Job(dataclasses.replace(site, backend=backend), name)).until("] up")

    def rests():
        asked.clear()
        return {run.job.advance().phase for _ in range(5)} == {"running"} and not asked

    eventually(rests, interval=1)
    site.backend.cancel(run.job.load().launch)
    eventually(lambda: run.job.sighting.is_stirred)
    with pytest.raises(errors.JobFailed):
        run.wait()
    assert asked
