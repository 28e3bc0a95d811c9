"""The pages' URLs on Airflow's API server."""

from urllib.parse import quote, urlencode, urlsplit

from airflow.sdk import conf

PREFIX = "/tfsub"
_AIRFLOW = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
ROOT = _AIRFLOW + PREFIX


def page_url(page: str, **query: object) -> str:
    """Return the URL of one of this provider's pages."""
    return f"{ROOT}/{page}?{urlencode(query)}"


def task_url(dag_id: str, run_id: str, task_id: str | None = None, map_index: int = -1) -> str:
    """Return the URL of a DAG run in Airflow's own UI, or of one of its task instances."""
    parts = ["dags", dag_id, "runs", run_id, *(["tasks", task_id] if task_id else [])]
    parts += ["mapped", str(map_index)] if map_index >= 0 else []
    return "/".join([_AIRFLOW, *(quote(part, safe="") for part in parts)])
