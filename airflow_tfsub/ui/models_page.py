"""What the Models page shows of a workspace."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.usage import catalogue
from airflow_tfsub.storage.workspace import Workspace
from airflow_tfsub.ui.charts import Chart, Point, chart
from airflow_tfsub.ui.formats import moment
from airflow_tfsub.ui.viewer import Viewer

MOST_ROWS, MOST_METRICS = 20, 4

Row = dict[str, Any]


@dataclass(frozen=True)
class Model:
    name: str
    rows: list[Row]  # the newest first
    count: int
    metrics: list[str]
    charts: list[Chart]


def models_page(workspace: Workspace, viewer: Viewer) -> list[Model]:
    """A version is seen by those who may read the DAG that exported it. One without a DAG goes with the others."""
    models = []
    for name in Repository(workspace).names():
        rows = [row for row in catalogue(workspace, name) if not _dag(row) or viewer.may_read(_dag(row))]
        if any(map(_dag, rows)):
            models.append(_model(name, sorted(rows, key=_time, reverse=True)))
    return models


def _model(name: str, rows: list[Row]) -> Model:
    """The metrics that the gate looks at come first."""
    names = [metric for part in ("require", "metrics") for row in rows for metric in row[part] or ()]
    metrics = list(dict.fromkeys(names))[:MOST_METRICS]
    shown = [row for number, row in enumerate(rows) if number < MOST_ROWS or row["served_by"]]
    series = [{metric: _points(rows, metric, False), "rejected": _points(rows, metric, True)} for metric in metrics]
    charts = [
        chart({k: v for k, v in each.items() if v}, moment) for each in series if sum(map(len, each.values())) > 1
    ]
    return Model(name, shown, len(rows), metrics, charts)


def _points(rows: list[Row], metric: str, rejected: bool) -> list[Point]:
    chosen = [row for row in reversed(rows) if bool(row["reasons"]) == rejected and metric in (row["metrics"] or {})]
    return [(_time(row), math.nan if row["metrics"][metric] is None else row["metrics"][metric]) for row in chosen]


def _dag(row: Row) -> str:
    return str((row["run"] or {}).get("dag_id") or "")


def _time(row: Row) -> float:
    return datetime.fromisoformat(row["exported_at"]).timestamp() if row["exported_at"] else 0
