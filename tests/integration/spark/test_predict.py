"""What SparkPredictOperator writes, beside what a batch prediction does."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_tfsub import errors
from airflow_tfsub.jobs.identity import TaskTry
from airflow_tfsub.remote.programs.scoring.formats.base import Shard
from airflow_tfsub.remote.protocol.scoring import ScoringSettings
from airflow_tfsub.spark.outputs import TableOutput
from tests.harness import scoring
from tests.harness.serving import publish

pytestmark = [pytest.mark.xdist_group("spark"), pytest.mark.slow]
ROWS = pa.table({"id": ["x", "y", "z"], "item": [2, 0, 1], "word": ["é", "b", ""], "unused": [0.5, None, 1]})


def by_id(table):
    return table.sort_by("id").to_pydict()


@pytest.mark.parametrize(
    ("model", "rows", "arguments"),
    [
        ("softmax", scoring.clicks(3000), {"features": ["A", "b"]}),
        ("sigmoid", scoring.clicks(50).select(["id", "a", "b"]), {}),
        ("named", ROWS, {}),
        ("named", ROWS, {"output_name": "loud"}),
    ],
)
def test_its_answers_are_those_of_a_batch_prediction(queries, scoring_models, tmp_path, model, rows, arguments):
    from airflow_tfsub.remote.programs.scoring.predict import predict

    data, version = scoring.parquet(rows, tmp_path / "rows.parquet"), publish(queries.cluster, scoring_models / model)
    arguments = {"keep_columns": ["id"], **arguments}
    sql = f"SELECT /*+ REPARTITION(3) */ * FROM parquet.`{data}`"
    result = queries.predict(sql, model=version, output_path=str(tmp_path / "scores"), **arguments)
    (tmp_path / "batch").mkdir()
    predict(ScoringSettings(data, **arguments), str(scoring_models / model), data, str(tmp_path / "batch"), Shard())
    assert by_id(pq.read_table(tmp_path / "scores")) == by_id(pq.read_table(tmp_path / "batch"))
    assert (result["rows"], result["version"]) == (len(rows), 1)


def scores_in(spark, table):
    with spark.session() as session:
        tables = [each.name for each in session.catalog.listTables(pattern=f"{table}*")]
        return tables, sorted(row.output_0 for row in session.table(table).collect())


def test_a_table_is_replaced_only_by_a_whole_one(spark, queries, scoring_models, monkeypatch):
    arguments = {"model": publish(queries.cluster, scoring_models / "linear"), "table": "spark_catalog.default.scores"}

    def run(a, this_try, run_id="run"):
        sql = f"SELECT {a} AS a, 0 AS b FROM range(0, 2, 1, 1)"
        return queries.predict(sql, run_id=run_id, this_try=this_try, **arguments)

    run("id", TaskTry("a"), "earlier")
    with pytest.raises(errors.ScoringFailed, match='partition 0 of the query, row 2, the column "a" has no value'):
        run("nullif(id, 1)", TaskTry("a"))
    assert scores_in(spark, "scores") == (["scores"], [0, 2])

    rename = TableOutput._rename
    with monkeypatch.context() as patch:
        patch.setattr(TableOutput, "_rename", lambda *given: [rename(*given), 1 / 0])
        with pytest.raises(ZeroDivisionError):
            run("id + 5", TaskTry("b", 2))
    assert run("9", TaskTry("c", 3))["rows"] == 2
    assert scores_in(spark, "scores") == (["scores"], [10, 12])


def test_a_table_is_where_the_session_began_whatever_the_function_has_chosen(spark, queries, scoring_models):
    def rows(spark):
        spark.sql("CREATE DATABASE other")
        spark.sql("USE other")
        return spark.sql("SELECT 1 AS a, 0 AS b")

    queries.predict(rows, model=publish(queries.cluster, scoring_models / "linear"), table="home")
    assert scores_in(spark, "home") == (["home"], [2])


def test_a_table_of_somebody_else_and_a_missing_column_are_refused_before_the_query_runs(
    spark, queries, scoring_models
):
    version = publish(queries.cluster, scoring_models / "linear")
    with spark.session() as session:
        session.sql("CREATE TABLE theirs (n INT) USING parquet")
    with pytest.raises(errors.SpecError, match="table: `theirs` exists, no task has written it"):
        queries.predict("SELECT 1 AS a, 2 AS b", model=version, table="theirs")
    with pytest.raises(errors.QueryRefused, match='keep_columns: the query has no column "id"'):
        queries.predict("SELECT 1 AS a, 2 AS b", model=version, table="ours", keep_columns="id")


def test_each_python_worker_loads_the_model_once(queries, scoring_models, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def note(event, given):\n"
        "    if event == 'open' and str(given[0]).endswith('saved_model.pb'):\n"
        f"        os.mknod(f'{tmp_path}/load-{{os.getpid()}}-{{os.urandom(4).hex()}}')\n"
        "sys.addaudithook(note)\n"
    )
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{tmp_path} exec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    arguments = {"output_path": str(tmp_path / "scores"), "spark_conf": {"spark.sql.execution.pyspark.python": python}}
    version = publish(queries.cluster, scoring_models / "linear")
    assert queries.predict("SELECT id AS a, 1 AS b FROM range(0, 24, 1, 12)", model=version, **arguments)["rows"] == 24
    workers = [file.name.split("-")[1] for file in tmp_path.glob("load-*")]
    assert 1 <= len(workers) == len(set(workers)) <= 2
