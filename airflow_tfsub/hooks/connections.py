"""Open the site that a connection id names."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowNotFoundException, ErrorType

from airflow_tfsub.backends.site import DEFAULT_CONN_ID, KUBERNETES, LOCAL, Site, open_site
from airflow_tfsub.errors import SpecError, Unavailable
from airflow_tfsub.hooks.kubernetes import with_credentials
from airflow_tfsub.spec.http import Endpoint
from airflow_tfsub.spec.settings import Settings
from airflow_tfsub.storage.s3 import S3Access
from airflow_tfsub.storage.stores import Stores

_HDFS_PATIENCE_SECONDS = 30.0
_WEBHDFS = ("host", "port", "prefix", "login", "password", "use_ssl", "verify", "cert", "key", "headers", "cookies")
_S3 = (
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "profile_name"),
    *("endpoint_url", "region_name", "verify"),
)
_SHARED, _SHARING = weakref.WeakValueDictionary[str, Site](), threading.Lock()


def read_settings() -> Settings:
    try:
        return Settings.parse({name: conf.get("tfsub", name, fallback="") or None for name in Settings.model_fields})
    except SpecError as error:
        raise SpecError(f"[tfsub] {error}") from None


def site_for(conn_id: str, find: Callable[[str], Any] | None = None) -> Site:
    """`find` returns None for a connection that does not exist."""
    settings, find = read_settings(), find or _find_in_task
    connection = find(conn_id)
    if connection is None and conn_id != DEFAULT_CONN_ID:
        raise SpecError(f'conn_id: Airflow has no connection "{conn_id}". Create it, or leave conn_id out to run here.')
    if connection is None:
        return open_site(LOCAL, {}, settings, conn_id)
    try:
        options = _fields(connection)
        for field, read in {"webhdfs": _webhdfs, "s3": _s3}.items():
            if other_id := options.pop(f"{field}_conn_id", None):
                if not (other := find(other_id)):
                    raise SpecError(f'{field}_conn_id: Airflow has no connection "{other_id}". Create it.')
                options[f"{field}_connection"] = read(other)
        if connection.conn_type == KUBERNETES:
            options = with_credentials(options, lambda: find(conn_id))
        return open_site(connection.conn_type, options, settings, conn_id)
    except SpecError as error:
        raise SpecError(f'Connection "{conn_id}": {error}') from None


def shared_site_for(conn_id: str) -> Site:
    """For one of a triggerer's many waiters. They share their clients for as long as the connection stays the same."""
    read: list[object] = [conn_id]

    def find(name: str) -> Any:
        connection = _find_in_task(name)
        fields = _fields(connection) if connection else {}
        file = os.path.expanduser(fields.get("kube_config_path") or "")
        read.append([connection and connection.conn_type, fields, os.path.isfile(file) and os.path.getmtime(file)])
        return connection

    own = site_for(conn_id, find)
    key = hashlib.sha256(repr(read).encode()).hexdigest()
    with _SHARING:
        first = _SHARED.setdefault(key, own)
    return dataclasses.replace(first, backend=first.backend.one_of_many(), shared_with=first)


def stores_for(conn_id: str) -> Stores:
    """Those of one of our connections, or the one store that an `aws` or a `webhdfs` connection names."""
    connection = _find_in_task(conn_id)
    if connection is None and conn_id != DEFAULT_CONN_ID:
        raise SpecError(f'model_conn_id: Airflow has no connection "{conn_id}". Create it.')
    if connection and connection.conn_type == "aws":
        return Stores(S3Access(_s3(connection)))
    if connection and connection.conn_type == "webhdfs":
        from airflow_tfsub.storage.hdfs import Hdfs

        return Stores(S3Access({}), Hdfs(Endpoint.parse(_webhdfs(connection)), _HDFS_PATIENCE_SECONDS, ""))
    return site_for(conn_id).workspace.stores


def find_outside_task(conn_id: str) -> Any:
    """Outside a task, the SDK's own lookup skips Airflow's database."""
    from airflow.configuration import ensure_secrets_loaded

    for backend in ensure_secrets_loaded():
        try:
            connection = backend.get_connection(conn_id=conn_id)
        except Exception as error:
            # A database that was never set up holds no connections. Any other fault might hide the one asked for.
            if "no such table" in str(error):
                continue
            raise SpecError(f'conn_id: {type(backend).__name__} could not be asked for "{conn_id}": {error}') from None
        if connection:
            return connection
    return None


def _fields(connection: Any) -> dict[str, Any]:
    own = {name: getattr(connection, name) for name in ("host", "port", "login", "password")}
    return {**own, "prefix": connection.schema, **connection.extra_dejson}


def _webhdfs(connection: Any) -> dict[str, Any]:
    """As apache-airflow-providers-apache-hdfs reads it, except that TLS is verified unless it says otherwise."""
    return {name: value for name, value in _fields(connection).items() if name in _WEBHDFS and value not in (None, "")}


def _s3(connection: Any) -> dict[str, Any]:
    """botocore's arguments, from an `aws` connection."""
    extra = connection.extra_dejson
    if extra.get("role_arn"):
        raise SpecError("s3_conn_id: its role_arn cannot be assumed here. Give keys, a profile or the machine a role.")
    own = extra.get("service_config", {}).get("s3", {})
    given = {name: own.get(name, extra.get(name)) for name in _S3}
    if connection.login:
        given |= {"aws_access_key_id": connection.login, "aws_secret_access_key": connection.password}
    # A connection that is written as a URI has only text.
    given["verify"] = {"true": True, "false": False}.get(str(given["verify"]).lower(), given["verify"])
    return {name: value for name, value in given.items() if value not in (None, "")}


def _find_in_task(conn_id: str) -> Any:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        _make_sure_missing(conn_id)
        return None


def _make_sure_missing(conn_id: str) -> None:
    """Airflow says "not found" also when its API server did not answer. A cluster's job would then run here."""
    from airflow.sdk.execution_time.comms import GetConnection

    from airflow_tfsub.hooks import supervisor

    if not supervisor.is_there():
        return
    if getattr(supervisor.ask(GetConnection(conn_id=conn_id)), "error", None) != ErrorType.CONNECTION_NOT_FOUND:
        raise Unavailable(f'Airflow\'s API server did not say whether there is a connection "{conn_id}".')
