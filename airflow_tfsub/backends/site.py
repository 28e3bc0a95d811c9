"""A connection made usable: its backend, its workspace and the settings that go with them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_tfsub.backends.contract import Backend
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.settings import Settings
from airflow_tfsub.storage.s3 import S3Access
from airflow_tfsub.storage.stores import Stores
from airflow_tfsub.storage.workspace import Workspace

DEFAULT_CONN_ID = "tfsub_default"
LOCAL = "tfsub_local"
YARN = "tfsub_yarn"
KUBERNETES = "kubernetes"
# By connection type, a module with `connect(options, default_workspace, stores) -> (Backend, Workspace)`, which
# touches no network. It is imported at first use.
BACKENDS = {
    LOCAL: "airflow_tfsub.backends.local.backend",
    YARN: "airflow_tfsub.backends.yarn.backend",
    KUBERNETES: "airflow_tfsub.backends.kubernetes.backend",
}


@dataclass(frozen=True)
class Site:
    backend: Backend
    workspace: Workspace
    settings: Settings
    conn_type: str
    conn_id: str = ""
    shared_with: Site | None = None  # the one whose clients it uses, and keeps open

    @property
    def poll_interval(self) -> float:
        return self.settings.poll_interval or self.backend.poll_interval

    def is_same(self, conn_type: str, conn_id: str) -> bool:
        """Connections may share a workspace, and one would take another's replicas for gone."""
        return conn_type in ("", self.conn_type) and (conn_id == self.conn_id or not (conn_id and self.conn_id))

    def require_same(self, conn_type: str, conn_id: str, what: str) -> None:
        if not self.is_same(conn_type, conn_id):
            raise SpecError(f'conn_id: {what} runs on the connection "{conn_id}", of type {conn_type}. Use that one.')


def open_site(conn_type: str, options: Mapping[str, Any], settings: Settings, conn_id: str = "") -> Site:
    if conn_type not in BACKENDS:
        raise SpecError(f'its type is "{conn_type}", which cannot run jobs. Use one of: {", ".join(BACKENDS)}.')
    # Airflow's form stores a field that was left empty.
    given = {key: value for key, value in options.items() if value not in (None, "")}
    stores = Stores(S3Access(given.pop("s3_connection", {})))
    backend, workspace = importlib.import_module(BACKENDS[conn_type]).connect(given, settings.workspace, stores)
    return Site(backend, workspace, settings, conn_type, conn_id)


def open_offline(conn_type: str, settings: Settings, **options: Any) -> Site:
    """With stand-ins for the addresses that a connection would give."""
    stand_ins = getattr(importlib.import_module(BACKENDS[conn_type]), "OFFLINE", {})
    return open_site(conn_type, {**stand_ins, **options}, settings)
