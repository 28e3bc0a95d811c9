"""What the TensorFlow tab shows of a job."""

from __future__ import annotations

import collections
from typing import Any

from fastapi import HTTPException

from airflow_tfsub.backends.output import without
from airflow_tfsub.backends.site import Site
from airflow_tfsub.hooks.masking import masked
from airflow_tfsub.models.curves import read_curves
from airflow_tfsub.spec import values
from airflow_tfsub.training import results
from airflow_tfsub.training.board import Board
from airflow_tfsub.training.record import JobRecord, Phase, record_of
from airflow_tfsub.training.story import STAGES, story_of
from airflow_tfsub.ui.charts import MOST_CHARTS, Chart, Point, chart
from airflow_tfsub.ui.viewer import Viewer

_NO_LOGS = "Its text quotes the job's output, and needs the right to read task logs."


def job_page(site: Site, name: str, viewer: Viewer, now: float) -> dict[str, Any]:
    history = record_of(site.workspace, name).history() if values.is_name(name) else []
    if not history:
        raise HTTPException(
            404,
            f"{site.workspace.jobs} has no job {name}. Either it was removed, or Airflow's API server does not see "
            "that folder as its workers do.",
        )
    story, record = story_of(site, history, now), history[-1]
    # A sensor may wait for another DAG's job, and an XCom can be edited.
    owner = record.origin.dag_id or (record.sensor and record.sensor.dag_id) or ""
    viewer.require_tasks_of(owner)
    spans = [span for replica in story.replicas for span in replica.spans]
    start, charts = min(span.start for span in spans), _charts(site, record)
    return {
        "live": record.phase != Phase.ENDED,
        "story": story,
        "failures": {
            attempt: (failure.kind, _hidden(failure.message, record) if viewer.may_read_logs(owner) else _NO_LOGS)
            for attempt, failure in story.failures.items()
        },
        "links": _links(site, record),
        "stages": STAGES,
        "start": start,
        "length": max(max(span.end for span in spans) - start, 0.001),
        "replica_count": len(record.work.spec.replica_names()),
        "charts": charts[:MOST_CHARTS],
        "chart_count": len(charts),
    }


def _hidden(text: str, record: JobRecord) -> str:
    return masked(without(record.work.secrets, text))


def _links(site: Site, record: JobRecord) -> dict[str, str]:
    board = Board.of(site, record)
    links = {
        "YARN application": record.receipt.url if record.receipt and site.backend.has_pages else None,
        "TensorBoard": board.url() if board else None,
    }
    return {title: url for title, url in links.items() if url and url.startswith(("http://", "https://"))}


def _charts(site: Site, record: JobRecord) -> list[Chart]:
    """Losses come first, and `val_loss` joins `loss`."""
    groups: dict[str, dict[str, list[Point]]] = collections.defaultdict(dict)
    for name, points in read_curves(results.log_folders(site, record), results.logs_since(record)).items():
        if len(points) > 1:
            groups[name.removeprefix("val_")][name] = list(points)
    return [chart(groups[name]) for name in sorted(groups, key=lambda name: ("loss" not in name, name))]
