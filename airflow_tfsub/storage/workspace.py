"""Where things lie under a connection's storage root."""

from __future__ import annotations

from airflow_tfsub.agent.store import Store, join
from airflow_tfsub.errors import SpecError
from airflow_tfsub.storage.stores import Stores


class Workspace:
    """A connection without one brings a `stand_in`, which holds records and small bundles, out of replicas' reach."""

    def __init__(self, uri: str, stores: Stores, stand_in: Store | None = None) -> None:
        self.uri = uri
        self.stores = stores
        self.is_real = stand_in is None
        self.store = stand_in or stores.store(uri, "workspace")
        self.bundles = join(uri, "bundles")
        self.jobs = join(uri, "jobs")
        self.conversions = join(uri, "conversions")
        self.models = join(uri, "models")
        self.services = join(uri, "services")

    def require(self, field: str, need: str) -> None:
        if not self.is_real:
            raise SpecError(f"{field}: {need} a workspace. Give the connection one, on S3, HDFS or a shared volume.")

    def folders(self, uri: str) -> list[str]:
        return [entry.name for entry in self.store.entries(uri) if entry.is_folder and not entry.name.startswith(".")]
