"""The plugin. Every Airflow process loads it, so the pages are imported only when the first is asked for."""

from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

from airflow_tfsub.integrations.ui_urls import PREFIX, ROOT


async def _pages(*call: Any) -> None:
    from airflow_tfsub.ui.app import app

    await app(*call)


class TfsubPlugin(AirflowPlugin):
    """Adds the TensorFlow and Trials tabs, the Models page and the check of connections to Airflow's UI."""

    name = "tfsub"
    fastapi_apps = [{"name": "airflow-tfsub", "app": _pages, "url_prefix": PREFIX}]
    external_views = [
        {
            "name": "TensorFlow",
            "destination": "task_instance",
            "url_route": "tensorflow",
            "href": f"{ROOT}/job?dag_id={{DAG_ID}}&run_id={{RUN_ID}}&task_id={{TASK_ID}}&map_index={{MAP_INDEX}}",
        },
        {
            "name": "Trials",
            "destination": "dag_run",
            "url_route": "trials",
            "href": f"{ROOT}/trials?dag_id={{DAG_ID}}&run_id={{RUN_ID}}",
        },
        {
            "name": "Check a connection",
            "destination": "nav",
            "category": "admin",
            "url_route": "check-connection",
            "href": f"{ROOT}/connections",
        },
        {"name": "Models", "destination": "nav", "category": "browse", "url_route": "models", "href": f"{ROOT}/models"},
    ]
