"""Open the site that a connection id names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_tfsub.backends.site import DEFAULT_CONN_ID, LOCAL, Site, open_site
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.settings import Settings


def read_settings() -> Settings:
    try:
        return Settings.parse({name: conf.get("tfsub", name, fallback="") or None for name in Settings.model_fields})
    except SpecError as error:
        raise SpecError(f"[tfsub] {error}") from None


def site_for(conn_id: str, find: Callable[[str], Any] = BaseHook.get_connection) -> Site:
    settings = read_settings()
    try:
        connection = find(conn_id)
    except AirflowNotFoundException:
        connection = None
    if connection is None and conn_id != DEFAULT_CONN_ID:
        raise SpecError(f'conn_id: Airflow has no connection "{conn_id}". Create it, or leave conn_id out to run here.')
    if connection is None:
        return open_site(LOCAL, {}, settings)
    try:
        return open_site(connection.conn_type, connection.extra_dejson, settings)
    except SpecError as error:
        raise SpecError(f'Connection "{conn_id}": {error}') from None
