"""Find a connection from outside a task."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from airflow_tfsub.backends.site import DEFAULT_CONN_ID, LOCAL, Site, open_offline
from airflow_tfsub.spec.settings import Settings, airflow_home

_SETTING = "AIRFLOW__TFSUB__"


def connect(conn_id: str) -> Site:
    if conn_id == DEFAULT_CONN_ID and not airflow_is_set_up():
        return offline_site(LOCAL)
    # Airflow logs to the stdout that it finds at import, where a result is expected.
    with contextlib.redirect_stdout(sys.stderr):
        from airflow_tfsub.hooks.connections import find_outside_task, site_for

        return site_for(conn_id, find_outside_task)


def offline_site(conn_type: str, **options: Any) -> Site:
    """Without Airflow, whose import takes seconds and makes its home folder."""
    given = {name: os.environ.get(_SETTING + name.upper()) or None for name in Settings.model_fields}
    return open_offline(conn_type, Settings.parse(given), **options)


def airflow_is_set_up() -> bool:
    ours = (_SETTING, "AIRFLOW_HOME")
    variables = any(name.startswith("AIRFLOW_") and not name.startswith(ours) for name in os.environ)
    return variables or any(
        os.path.exists(os.path.join(airflow_home(), name)) for name in ("airflow.cfg", "airflow.db")
    )
