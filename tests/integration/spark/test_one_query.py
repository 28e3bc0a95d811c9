"""One live query for each task, and an output that is whole or not there."""

import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from airflow_tfsub import errors
from airflow_tfsub.jobs.identity import TaskTry
from airflow_tfsub.maintenance.doctor import FAILED, OK, SKIPPED, run_in_order
from airflow_tfsub.maintenance.sweep import States, sweep
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.spark import outputs
from airflow_tfsub.spark.checks import health_checks
from airflow_tfsub.spark.server import SparkServer
from airflow_tfsub.spec.sweep import SweepSpec
from tests.harness.spark import ENDLESS, Queries, Spark
from tests.harness.support import eventually, reserved_port

pytestmark = [pytest.mark.xdist_group("spark"), pytest.mark.slow]
FIRST, RETRY, CLEARED = TaskTry("a", 1, 1, 1), TaskTry("b", 2, 1, 1), TaskTry("c", 3, 3, 1)


@pytest.fixture
def run(queries, tmp_path):
    """Run one task's query in a given try, into the same folder."""

    def run(sql, this_try=FIRST, **more):
        arguments = {"output_path": str(tmp_path / "out" / "rows"), "output_format": "parquet", **more}
        return queries.data(sql, run_id="run", this_try=this_try, **arguments)

    return run


def published(tmp_path):
    assert os.listdir(tmp_path / "out") == ["rows"]
    return pq.read_table(tmp_path / "out" / "rows").column(0).to_pylist()


def test_a_retry_cancels_the_query_of_a_try_that_still_runs(spark, run, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        lost = thread.submit(run, ENDLESS)
        eventually(spark.running_jobs, interval=0.2)
        assert run("SELECT 2", RETRY)["rows"] == 1
        assert isinstance(lost.exception(), errors.JobFailed)
    spark.assert_nothing_is_left()
    assert published(tmp_path) == [2]


def test_a_query_is_evaluated_once_and_never_answered_from_an_earlier_runs_cache(spark, run, tmp_path):
    sql = "SELECT java_method('java.util.UUID', 'randomUUID') AS id FROM range(0, 4000, 1, 2)"
    found = []
    for this_try in (FIRST, CLEARED):
        rows = run(f"SELECT * FROM ({sql}) WHERE id < '8'", this_try, shards=3)["rows"]
        found += published(tmp_path)
        assert rows == len(published(tmp_path))
    assert len(found) == len(set(found))
    spark.assert_nothing_is_left()


def test_a_time_out_cancels_the_query_and_the_earlier_output_stays(spark, run, tmp_path):
    run("SELECT 1")
    with pytest.raises(errors.JobTimeout, match="timeout: the query ran for more than 2 s"):
        run(ENDLESS, CLEARED, timeout=2)
    spark.assert_nothing_is_left()
    assert published(tmp_path) == [1]


def test_a_retry_publishes_a_whole_draft_and_only_a_clear_runs_the_query_again(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(outputs.FolderOutput, "publish", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("SELECT 1")
    for _ in range(2):
        assert (run("SELECT 2", RETRY)["job"][-2:], published(tmp_path)) == ("-1", [1])
    assert (run("SELECT 3", CLEARED)["job"][-2:], published(tmp_path)) == ("-2", [3])


def test_a_clear_between_the_two_renames_brings_the_earlier_output_back(queries, run, tmp_path, monkeypatch):
    queries.data("SELECT 1", output_path=str(tmp_path / "out" / "rows"), output_format="parquet")
    rename = FileStore.rename
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "rename", lambda *given: rename(*given) and (".replaced" not in given[2] or 1 / 0))
        with pytest.raises(ZeroDivisionError):
            run("SELECT 2")
    with pytest.raises(errors.QueryRefused):
        run("SELEKT 3", CLEARED)
    assert published(tmp_path) == [1]


def test_a_wrong_path_does_not_block_the_try_with_the_right_one(run, tmp_path):
    with pytest.raises(errors.SpecError, match="output_path: ftp:// cannot be read or written"):
        run("SELECT 1", output_path="ftp://example.invalid/rows")
    run("SELECT array_size(:ids)", CLEARED, parameters={"ids": (7, 8)})
    assert published(tmp_path) == [2]


def test_files_that_no_task_has_published_are_not_replaced(run, tmp_path):
    (tmp_path / "out" / "rows").mkdir(parents=True)
    (tmp_path / "out" / "rows" / "mine.csv").touch()
    with pytest.raises(errors.SpecError, match=r"holds mine\.csv, which no job published"):
        run(ENDLESS)


def test_files_that_airflow_cannot_see_are_no_success(run, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "hadoop_uri", lambda _: f"file://{tmp_path}/another-machine")
    with pytest.raises(errors.QueryFailed, match=r"Airflow finds 0 of 1 rows.* do not see the same files"):
        run("SELECT 1")
    assert not os.listdir(tmp_path / "out")


def test_a_sweep_deletes_an_old_output_once_nothing_needs_it(queries, cluster, jobs, monkeypatch):
    result = queries.data("SELECT 1", output_format="parquet")

    def found(run_state):
        spec = SweepSpec.model_construct(delete=True, days=30, job_days=-1)
        return [each["name"] for each in sweep(cluster, "test", spec, lambda _: States("running", run_state), print)]

    assert found("running") == []
    reader = jobs.start(command="sleep 600", input_path=result)
    assert found("success") == []
    reader.job.revisions.update(lambda record: record.replace(work=jobs.prepare(command="true")))
    assert (found("success"), os.listdir(cluster.workspace.queries)) == ([result["job"]], [])


def test_the_doctor_tries_the_executors_and_a_wrong_port_is_named(spark, cluster):
    reach, executors = run_in_order(health_checks(spark.server))
    assert (reach.outcome, executors.outcome, executors.text.endswith("and TensorFlow.")) == (OK, OK, True)
    nobody = SparkServer(f"127.0.0.1:{reserved_port()}")
    assert [each.outcome for each in run_in_order(health_checks(nobody))] == [FAILED, SKIPPED]
    with pytest.raises(errors.Unavailable, match=f"Spark at {nobody.address} did not answer: .*Check the host"):
        Queries(nobody, cluster).data("SELECT 1")


def test_a_servers_token_is_sent_and_a_wrong_one_is_named(cluster, tmp_path):
    with Spark(tmp_path / "spark", "local[1]", settings={"spark.connect.authenticate.token": "a;b=c"}) as spark:
        # Only to this name does the client send a token without TLS.
        right, wrong = (SparkServer(f"localhost:{spark.wait().port}", {"token": each}) for each in ("a;b=c", "wrong"))
        assert Queries(right, cluster).data("SELECT 1", output_format="parquet")["rows"] == 1
        with pytest.raises(errors.SpecError, match=r"spark_conn_id: .* has refused its login"):
            Queries(wrong, cluster).data("SELECT 1")
