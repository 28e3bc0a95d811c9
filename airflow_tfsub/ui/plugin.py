"""The plugin. Every Airflow process loads it, so the pages are imported only when the first is asked for."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import conf
from airflow.sdk.plugins_manager import AirflowPlugin

PREFIX = "/tfsub"
ROOT = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/") + PREFIX


async def _pages(*call: Any) -> None:
    from airflow_tfsub.ui.app import app

    await app(*call)


class TfsubPlugin(AirflowPlugin):
    name = "tfsub"
    fastapi_apps = [{"name": "airflow-tfsub", "app": _pages, "url_prefix": PREFIX}]
    external_views = [
        {
            "name": "TensorFlow",
            "destination": "task_instance",
            "url_route": "tensorflow",
            "href": f"{ROOT}/job?dag_id={{DAG_ID}}&run_id={{RUN_ID}}&task_id={{TASK_ID}}&map_index={{MAP_INDEX}}",
        },
        {"name": "Models", "destination": "nav", "category": "browse", "url_route": "models", "href": f"{ROOT}/models"},
    ]
