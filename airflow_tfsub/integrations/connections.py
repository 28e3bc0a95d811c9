"""Open the cluster that a connection id names."""

import dataclasses
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_tfsub.backends.cluster import DEFAULT_CONN_ID, KUBERNETES, LOCAL, ClusterContext, open_cluster
from airflow_tfsub.errors import SpecError
from airflow_tfsub.integrations import airflow_internals
from airflow_tfsub.integrations.kubernetes_credentials import with_credentials
from airflow_tfsub.integrations.missing_connection import not_found, remember_cluster, require_local_default
from airflow_tfsub.spec.hadoop import HadoopEndpoint
from airflow_tfsub.spec.settings import Settings
from airflow_tfsub.storage.gcs import SETTINGS as GCS_SETTINGS
from airflow_tfsub.storage.gcs import GcsAccess
from airflow_tfsub.storage.s3 import SETTINGS as S3_SETTINGS
from airflow_tfsub.storage.s3 import S3Access
from airflow_tfsub.storage.stores import Stores
from airflow_tfsub.storage.tokens import checked_token

_HDFS_RETRY_SECONDS = 30.0
_GOOGLE = "google_cloud_platform"
_WEBHDFS = ("host", "port", "prefix", "login", "password", "use_ssl", "verify", "cert", "key", "headers", "cookies")
_SHARED = weakref.WeakValueDictionary[str, ClusterContext]()
_LOOKING_UP: dict[str, threading.Lock] = {}  # by connection
_LAST_LOOKUP: dict[str, tuple[float, str]] = {}  # by connection: its time, and its key in _SHARED


def read_settings() -> Settings:
    try:
        return Settings.parse({name: conf.get("tfsub", name, fallback="") or None for name in Settings.model_fields})
    except SpecError as error:
        raise SpecError(f"[tfsub] {error}") from None


def cluster_for(conn_id: str, find: Callable[[str], Any] | None = None) -> ClusterContext:
    """Open a connection's cluster. `find` looks a connection up, and returns None if it does not exist."""
    settings, find = read_settings(), find or find_in_task
    connection = find(conn_id)
    if connection is None and conn_id != DEFAULT_CONN_ID:
        raise not_found("conn_id", conn_id, "Create it, or leave conn_id out to use the default.")
    if connection is None:
        require_local_default()
        return open_cluster(LOCAL, {}, settings, conn_id)
    if conn_id == DEFAULT_CONN_ID and connection.conn_type != LOCAL:
        remember_cluster(connection.conn_type)
    try:
        options = _fields(connection)
        for field, read in {"webhdfs": _webhdfs, "s3": _s3, "gcs": _gcs}.items():
            if other_id := options.pop(f"{field}_conn_id", None):
                if not (other := find(other_id)):
                    raise not_found(f"{field}_conn_id", other_id)
                options[f"{field}_connection"] = read(other)
        if connection.conn_type == KUBERNETES:
            options = with_credentials(options, lambda: find(conn_id))
        return open_cluster(connection.conn_type, options, settings, conn_id)
    except SpecError as error:
        raise type(error)(f'Connection "{conn_id}": {error}') from None


def shared_cluster_for(conn_id: str, since: float) -> ClusterContext:
    """Open a cluster for one of a triggerer's many waiters, which share clients while the connection is unchanged.

    The connection is as it was at some time after `since`, by the monotonic clock. So waiters that start together
    share one lookup.
    """
    # One at a time, since a busy triggerer answers only a few lookups a second.
    with _LOOKING_UP.setdefault(conn_id, threading.Lock()):
        looked_up_at, key = _LAST_LOOKUP.get(conn_id, (0, ""))
        first = (_SHARED.get(key) if looked_up_at > since else None) or _look_up_shared(conn_id)
    return dataclasses.replace(first, backend=first.backend.changes.with_shared_clients(), shared_with=first)


def _look_up_shared(conn_id: str) -> ClusterContext:
    """Return the cluster whose clients are shared by all waiters that have found the connection as it is now."""
    began = time.monotonic()
    fingerprint: list[object] = [conn_id]

    def find(name: str) -> Any:
        connection = find_in_task(name)
        fields = _fields(connection) if connection else {}
        file = os.path.expanduser(fields.get("kube_config_path") or "")
        modified = os.path.isfile(file) and os.path.getmtime(file)
        fingerprint.append([connection and connection.conn_type, fields, modified])
        return connection

    cluster = cluster_for(conn_id, find)
    key = hashlib.sha256(repr(fingerprint).encode()).hexdigest()
    _LAST_LOOKUP[conn_id] = (began, key)
    return _SHARED.setdefault(key, cluster)


def stores_for(conn_id: str) -> Stores:
    """Return the stores of one of our connections, or the one store that a connection to a store names."""
    connection = find_in_task(conn_id)
    if connection is None and conn_id != DEFAULT_CONN_ID:
        raise not_found("model_conn_id", conn_id)
    if connection and connection.conn_type == "aws":
        return Stores(S3Access(_s3(connection)))
    if connection and connection.conn_type == _GOOGLE:
        return Stores(S3Access({}), gcs=GcsAccess(_gcs(connection)))
    if connection and connection.conn_type == "webhdfs":
        from airflow_tfsub.storage.hdfs import AirflowHdfs

        return Stores(S3Access({}), AirflowHdfs(HadoopEndpoint.parse(_webhdfs(connection)), _HDFS_RETRY_SECONDS, ""))
    return cluster_for(conn_id).workspace.stores


def token_in(conn_id: str, find: Callable[[str], Any] | None = None) -> str:
    """Return the password of the connection that a service's `token_conn_id` names."""
    if not (connection := (find or find_in_task)(conn_id)):
        raise not_found("token_conn_id", conn_id)
    return checked_token(connection.password, conn_id)


def find_outside_task(conn_id: str) -> Any:
    """Look a connection up from outside a task, where the SDK's own lookup skips Airflow's database."""
    for backend in airflow_internals.secrets_backends():
        try:
            connection = backend.get_connection(conn_id=conn_id)
        except Exception as error:
            # A database that was never set up holds no connections. Any other fault might hide the one asked for.
            if "no such table" in str(error):
                continue
            raise SpecError(f'conn_id: {type(backend).__name__} could not be asked for "{conn_id}": {error}') from None
        if connection:
            # As in a task, so that the command masks what a task's log does.
            for secret in filter(None, (connection.password, connection.extra_dejson)):
                mask_secret(secret)
            return connection
    return None


def _fields(connection: Any) -> dict[str, Any]:
    standard = {name: getattr(connection, name) for name in ("host", "port", "login", "password")}
    return {**standard, "prefix": connection.schema, **connection.extra_dejson}


def _webhdfs(connection: Any) -> dict[str, Any]:
    """Read a `webhdfs` connection as Airflow's HDFS provider does, except that TLS is verified by default."""
    return {name: value for name, value in _fields(connection).items() if name in _WEBHDFS and value not in (None, "")}


def _s3(connection: Any) -> dict[str, Any]:
    """Return botocore's arguments for an `aws` connection."""
    extra = connection.extra_dejson
    s3_config = extra.get("service_config", {}).get("s3", {})
    given = {name: s3_config.get(name, extra.get(name)) for name in S3_SETTINGS}
    given["sts_endpoint_url"] = extra.get("service_config", {}).get("sts", {}).get("endpoint_url")
    if connection.login:
        given |= {"aws_access_key_id": connection.login, "aws_secret_access_key": connection.password}
    # A connection that is written as a URI has only text.
    given["verify"] = {"true": True, "false": False}.get(str(given["verify"]).lower(), given["verify"])
    return {name: value for name, value in given.items() if value not in (None, "")}


def _gcs(connection: Any) -> dict[str, Any]:
    """Return the settings in a `google_cloud_platform` connection, which may have the prefix of Airflow 2's form."""
    extra = {name.removeprefix(f"extra__{_GOOGLE}__"): value for name, value in connection.extra_dejson.items()}
    return {name: extra[name] for name in GCS_SETTINGS if extra.get(name)}


def find_in_task(conn_id: str) -> Any:
    """Look a connection up from a task or a trigger. Return None if it does not exist."""
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        airflow_internals.require_missing_connection(conn_id)
        return None
