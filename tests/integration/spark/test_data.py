"""What SparkDataOperator writes, as TensorFlow and pyarrow read it."""

import datetime
import itertools
import math
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from airflow_tfsub import errors
from tests.harness import scoring

pytestmark = [pytest.mark.xdist_group("spark"), pytest.mark.slow]
# Partitions of 1, 3, 5 and so on rows, which round-robin does not deal out evenly.
UNEVEN = "SELECT /*+ REPARTITION(7, part) */ id, int(sqrt(id)) AS part, id % 40 AS user FROM range(:rows)"


def read(file):
    """Each row as a dict. TensorFlow verifies the records' checksums."""
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    import tensorflow as tf

    examples = (tf.train.Example.FromString(each.numpy()) for each in tf.data.TFRecordDataset(str(file)))
    return [
        {name: list(getattr(each, each.WhichOneof("kind")).value) for name, each in example.features.feature.items()}
        for example in examples
    ]


def ids_by_file(part):
    files = sorted(Path(part["output_path"]).glob("part-*"))
    return {file.name: [int(np.ravel(row["id"])[0]) for row in read(file)] for file in files}


def test_shards_are_even_and_splits_are_the_same_on_every_run(queries):
    arguments = {"split": {"train": 0.75, "test": 0.25}, "split_key": "USER", "shards": 3}
    first = queries.data(UNEVEN, parameters={"rows": 1001}, **arguments)
    # Another format, other partitions, another type of key, and the fractions in another order.
    other = "SELECT id, string(id % 40) AS user FROM range(0, 1001, 1, 4)"
    second = queries.data(other, **{**arguments, "split": {"test": 0.25, "train": 0.75}}, output_format="parquet")
    members = []
    for result in (first, second):
        found = {name: ids_by_file(split) for name, split in result["splits"].items()}
        for name, files in found.items():
            sizes = list(map(len, files.values()))
            assert list(files) == [f"part-0000{n}.{result['output_format']}" for n in range(3)]
            assert (max(sizes) - min(sizes) <= 1, sum(sizes)) == (True, result["splits"][name]["rows"])
        members.append({name: sorted(itertools.chain(*files.values())) for name, files in found.items()})
        assert sorted(os.listdir(result["output_path"])) == ["_SUCCESS", "test", "train"]
    assert members[0] == members[1]
    assert sorted(members[0]["train"] + members[0]["test"]) == list(range(first["rows"])) == list(range(1001))
    # A later release must not move a key to the other side.
    assert sorted({each % 40 for each in members[0]["test"]}) == [0, 1, 2, 5, 10, 12, 19, 22, 26, 27, 38]


def with_every_type(spark, text):
    from pyspark.ml.linalg import Vectors, VectorUDT
    from pyspark.sql.types import StructType

    schema = StructType().add("id", "integer").add("vector", VectorUDT())
    vectors = spark.createDataFrame([(0, Vectors.sparse(3, {1: 0.5})), (1, None)], schema)
    values = {
        "`a.b ``é```": "-9223372036854775808L",
        "text": ":text",
        "bytes": "X'00FF0A00'",
        "day": "DATE'1969-12-31'",
        "time": "TIMESTAMP'1970-01-02 00:00:00.000001Z'",
        "flag": "true",
        "whole": "999999999999999999BD",
        "double": "0.1D",
        "floats": "array(1.5F, float('inf'))",
        "ints": "array(300, -1)",
        "words": "array('', 'b')",
        "empty": "array_remove(array(1), 1)",
    }
    columns = ", ".join(f"if(id = 0, {value}, NULL) AS {name}" for name, value in values.items())
    return spark.sql(f"SELECT *, {columns} FROM {{rows}}", {"text": text}, rows=vectors)


def test_values_arrive_exactly_and_a_null_has_no_feature(queries):
    text = "it's\n'; DROP TABLE x; -- :id {rows} é"
    result = queries.data(with_every_type, parameters={"text": text})
    full, nulls = sorted(read(Path(result["output_path"], "part-00000.tfrecord")), key=lambda row: row["id"])
    assert nulls == {"id": [1]}
    assert full == {
        "id": [0],
        "vector": [0, 0.5, 0],
        "a.b `é`": [-(2**63)],
        "text": [text.encode()],
        "bytes": [b"\0\xff\n\0"],
        "day": [-1],
        "time": [86_400_000_001],
        "flag": [1],
        "whole": [10**18 - 1],
        "double": [np.float32(0.1)],
        "floats": [1.5, math.inf],
        "ints": [300, -1],
        "words": [b"", b"b"],
        "empty": [],
    }
    assert result["schema"]["vector"] == {"type": "vector", "dtype": "float32", "is_list": True}
    assert result["schema"]["day"] == {"type": "date", "dtype": "int64", "is_list": False}

    result = queries.data(with_every_type, parameters={"text": text}, output_format="parquet")
    full = min(read(Path(result["output_path"], "part-00000.parquet")), key=lambda row: row["id"])
    assert (full["double"], full["vector"], full["day"]) == (0.1, [0, 0.5, 0], datetime.date(1969, 12, 31))
    assert full["a.b `é`"] == -(2**63)


@pytest.mark.parametrize(
    ("sql", "arguments", "message"),
    [
        ("SELECT 0.5 AS rate", {}, r'"rate" is decimal\(1,1\), which a TFRecord cannot hold. Cast it'),
        ("SELECT array(array(1)) AS deep", {}, '"deep" is array<array<int>>.* flatten'),
        ("SELECT 1 AS a, 2 AS A", {}, 'two of its columns are called "A"'),
        ("SELECT array(1, NULL) AS gaps", {}, '^output_format: the column "gaps" has a null in an array'),
        ("SELEKT 1", {}, "^Spark says: .*PARSE_SYNTAX_ERROR"),
        ("SELECT :day", {}, "(?s)UNBOUND_SQL_PARAMETER.*Give it a value in `parameters`"),
        ("SELECT 1 AS id", {"split": {"a": 1}, "split_key": "ids"}, 'no column "ids". Did you mean "id"'),
        (
            "SELECT nullif(id, 1) AS k FROM range(2)",
            {"split": {"a": 0.5, "b": 0.5}, "split_key": "k", "output_format": "parquet"},
            '^split_key: the column "k" has a null. Fill it in, or drop those rows.$',
        ),
        (lambda spark: [1], {}, "python_callable: it has returned list"),
    ],
)
def test_what_a_retry_cannot_mend_is_refused_by_name(queries, tmp_path, sql, arguments, message):
    with pytest.raises(errors.QueryRefused, match=message):
        queries.data(sql, output_path=str(tmp_path / "out" / "rows"), **arguments)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT 1 DIV (id - 5) AS n FROM range(9)", r"^Spark says: \[DIVIDE_BY_ZERO\]"),
        ("SELECT * FROM not_yet", "TABLE_OR_VIEW_NOT_FOUND"),
        ("SELECT id FROM range(0)", "sql: it gives no rows"),
        ("SELECT id FROM range(2)", "shards: the query gives 2 rows, and each of 3 shards needs one"),
    ],
)
def test_a_failure_has_sparks_cause_and_no_java_trace(queries, sql, message):
    with pytest.raises(errors.QueryFailed, match=message) as failure:
        queries.data(sql, shards=3, output_format="parquet")
    assert (failure.value.permanent, "org.apache" in str(failure.value), failure.value.__cause__) == (
        False,
        False,
        None,
    )


def test_the_result_feeds_a_jobs_shards_and_an_evaluation(queries, jobs, scoring_models):
    sql = "SELECT float(id % 5 - 2) AS a, 0F AS b, int(id % 5 > 2) AS clicked FROM range(100)"
    result = queries.data(sql, shards=2)
    run = jobs.run(
        "print(*sorted(path('input_path').glob('part*'))[0].parts[-1:])", input_path=result, workers=2, shard_input=True
    )
    assert {run.said(f"worker-{n}")[-1] for n in (0, 1)} == {"part-00000.tfrecord", "part-00001.tfrecord"}
    given = {"data": result, "label": "clicked", "metrics": ["auc"], "features": ["a", "b"]}
    assert scoring.evaluate(jobs, str(scoring_models / "sigmoid"), **given)["metrics"]["auc"] == 1
