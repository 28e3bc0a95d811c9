"""In a triggerer, a cluster is asked about a job only when the shared watch or list has news of it."""

import dataclasses
import gc
import weakref

import pytest

from airflow_tfsub import errors
from airflow_tfsub.backends.cluster import KUBERNETES, YARN
from airflow_tfsub.jobs.controller import JobController
from tests.clusters.contract.conftest import on
from tests.harness.support import Run, eventually

pytestmark = [pytest.mark.parametrize("cluster", on(YARN, KUBERNETES), indirect=True)]


def test_a_job_at_rest_is_not_asked_about_and_its_end_is_still_seen(cluster, jobs):
    name, backend, asked = (
        jobs.start(command="echo up; sleep 600").job.name,
        cluster.backend.changes.with_shared_clients(),
        [],
    )
    describe, backend.describe = backend.describe, lambda launch: asked.append(launch) or describe(launch)
    run = Run(JobController(dataclasses.replace(cluster, backend=backend), name)).until("] up")

    def rests():
        asked.clear()
        return {run.job.reconcile().phase for _ in range(5)} == {"running"} and not asked

    eventually(rests, interval=1)
    cluster.backend.cancel(run.job.load().launch)
    eventually(lambda: run.job.status_cache.has_changed)
    with pytest.raises(errors.JobFailed):
        run.wait()
    assert asked


def test_a_triggers_objects_are_freed_without_garbage_collection(cluster, jobs):
    """A triggerer freezes them."""
    shared = dataclasses.replace(cluster, backend=cluster.backend.changes.with_shared_clients())
    run = Run(JobController(shared, jobs.start(command="echo up; sleep 600").job.name)).until("] up")
    references = [weakref.ref(each) for each in (run.job, run._monitor, shared.backend)]
    gc.disable()
    try:
        del run, shared
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()
