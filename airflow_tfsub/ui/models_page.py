"""What the Models page shows of a connection's repository."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fastapi import HTTPException

from airflow_tfsub.backends.cluster import DEFAULT_CONN_ID
from airflow_tfsub.errors import SpecError, TfsubError
from airflow_tfsub.integrations.connections import find_outside_task
from airflow_tfsub.integrations.masking import masked
from airflow_tfsub.integrations.missing_connection import require_local_default
from airflow_tfsub.release.catalogue import Catalogue, CatalogueEntry
from airflow_tfsub.ui.charts import MAX_CHARTS, Chart, Point, Series, chart
from airflow_tfsub.ui.viewer import Viewer

MAX_VERSIONS = 20
REFRESH_SECONDS = 10


@dataclass(frozen=True)
class ModelSection:
    """The table and the charts of one model."""

    name: str
    entries: list[CatalogueEntry]  # the newest first
    metrics: list[str]  # those that the gate checks first
    charts: list[Chart]


def models_page(viewer: Viewer, conn_id: str | None) -> dict[str, Any]:
    used = viewer.connections()
    present = [each for each in used if _is_present(each)] or [DEFAULT_CONN_ID]
    if conn_id not in (None, *present, *used):
        raise HTTPException(403, "No DAG that you may read has used this connection.")
    conn_id = conn_id if conn_id in present else DEFAULT_CONN_ID if DEFAULT_CONN_ID in present else present[0]
    page = {"connections": present, "deleted": sorted({*used} - {*present}), "conn_id": conn_id, "newest": MAX_VERSIONS}
    try:
        sections, problems = _sections(viewer, Catalogue(viewer.cluster(conn_id)))
    except (TfsubError, OSError) as error:
        sections, problems = [], [f"{error}\nAirflow's API server must be able to read this connection's workspace."]
    return {**page, "models": sections, "problems": list(map(masked, problems)), "refresh": REFRESH_SECONDS}


def visible_entries(viewer: Viewer, catalogue: Catalogue, name: str) -> list[CatalogueEntry]:
    """Return the newest entries whose DAG the viewer may read. One without a DAG is shown if any other entry is."""
    entries = [
        each for each in catalogue.entries(name, MAX_VERSIONS) if not each.dag_id or viewer.may_read(each.dag_id)
    ]
    return entries if any(each.dag_id for each in entries) else []


def _is_present(conn_id: str) -> bool:
    """Tell whether Airflow has a connection. A missing default stands for this machine, unless it was a cluster."""
    if find_outside_task(conn_id):
        return True
    try:
        require_local_default()
    except SpecError:
        return False
    return conn_id == DEFAULT_CONN_ID


def _sections(viewer: Viewer, catalogue: Catalogue) -> tuple[list[ModelSection], list[str]]:
    """Return the models that the viewer may see, and what could not be read."""
    sections, problems = [], []
    for name in catalogue.repository.names():
        if entries := visible_entries(viewer, catalogue, name):
            sections.append(_section(name, entries))
        elif (hidden := catalogue.entries(name, 1)) and all(each.damage for each in hidden):
            problems.append("A model is not shown, since its manifest is damaged. `tfsub models` names it.")
    if catalogue.problems:
        problems.append("The state of a service could not be read. `tfsub models` says why.")
    return sections, problems


def _section(name: str, entries: list[CatalogueEntry]) -> ModelSection:
    # One without a manifest has no time, and comes first so that it is seen.
    entries = sorted(entries, key=lambda each: _time(each) or math.inf, reverse=True)
    manifests = [each.manifest for each in entries if each.manifest]
    reported = dict.fromkeys(metric for each in manifests for metric in each.metrics)
    required = (metric for each in manifests for metric in each.gate.require if metric in reported)
    metrics = list(dict.fromkeys([*required, *reported]))
    charts = [drawn for metric in metrics[:MAX_CHARTS] if (drawn := _chart(metric, entries))]
    return ModelSection(name, entries, metrics, charts)


def _chart(metric: str, entries: list[CatalogueEntry]) -> Chart | None:
    """Return a metric's chart over time, unless it would have a single point. Its bold figures are the served ones."""

    def points(chosen: list[CatalogueEntry]) -> list[Point]:
        found = ((_time(each), each.manifest.metrics) for each in reversed(chosen) if each.manifest)
        return [(at, math.nan if (y := metrics[metric]) is None else y) for at, metrics in found if metric in metrics]

    series = [
        Series("versions", points([each for each in entries if each.version]), "line-0"),
        Series("rejected", points([each for each in entries if not each.version]), "rejected", is_joined=False),
    ]
    if sum(len(each.points) for each in series) < 2:
        return None
    for entry in entries:
        if entry.is_served and (found := points([entry])):
            series.append(Series(f"version {entry.version}, served", found, "succeeded", found[0][1], is_joined=False))
    return chart(metric, [each for each in series if each.points])


def _time(entry: CatalogueEntry) -> float:
    return datetime.fromisoformat(entry.manifest.exported_at).timestamp() if entry.manifest else 0
