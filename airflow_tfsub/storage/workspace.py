"""Where things lie under a connection's storage root."""

from airflow_tfsub.errors import SpecError
from airflow_tfsub.remote.fs.store import Store, join
from airflow_tfsub.storage.stores import Stores


class Workspace:
    """A connection's storage root. Without one, `fallback_store` holds records, out of the pods' reach.

    A bucket has no owner-only files. A backend may then name a `private_root` for those on another store.
    """

    def __init__(
        self, uri: str, stores: Stores, fallback_store: Store | None = None, private_root: str | None = None
    ) -> None:
        self.uri = uri
        self.stores = stores
        self.is_configured = fallback_store is None
        self.store = fallback_store or stores.store(uri, "workspace")
        self.private_root = private_root or uri
        self.private_store = stores.store(private_root, "workspace") if private_root else self.store
        self.bundles = join(uri, "bundles")
        self.jobs = join(uri, "jobs")
        self.ended_jobs = join(uri, "ended_jobs")
        self.conversions = join(uri, "conversions")
        self.queries = join(uri, "queries")
        self.models = join(uri, "models")
        self.services = join(uri, "services")

    def require(self, field: str, need: str) -> None:
        if not self.is_configured:
            raise SpecError(
                f"{field}: {need} a workspace. Give the connection one, in a bucket, on HDFS or on a volume."
            )

    def private(self, uri: str) -> str:
        """Return the folder in `private_store` for the owner-only files of one in the workspace."""
        return self.private_root + uri.removeprefix(self.uri)

    def folders(self, uri: str) -> list[str]:
        return [entry.name for entry in self.store.entries(uri) if entry.is_folder and not entry.name.startswith(".")]
