"""A connection made usable: its backend, its workspace and the settings that go with them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_tfsub.backends.contract import Backend
from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec.settings import Settings, airflow_home
from airflow_tfsub.spec.software import absolute
from airflow_tfsub.storage.workspace import Workspace

DEFAULT_CONN_ID = "tfsub_default"
LOCAL = "tfsub_local"
# By connection type, a module with `create(workspace, options) -> Backend`. It is imported at first use.
BACKENDS = {LOCAL: "airflow_tfsub.backends.local.backend"}


@dataclass(frozen=True)
class Site:
    backend: Backend
    workspace: Workspace
    settings: Settings

    @property
    def poll_interval(self) -> float:
        return self.settings.poll_interval or self.backend.poll_interval


def open_site(conn_type: str, options: Mapping[str, Any], settings: Settings) -> Site:
    if conn_type not in BACKENDS:
        raise SpecError(f'its type is "{conn_type}", which cannot run jobs. Use one of: {", ".join(BACKENDS)}.')
    # Airflow's form stores a field that was left empty.
    given = {key: value for key, value in options.items() if value not in (None, "")}
    workspace = Workspace(absolute(str(given.pop("workspace", settings.workspace)), airflow_home()))
    return Site(importlib.import_module(BACKENDS[conn_type]).create(workspace, given), workspace, settings)
