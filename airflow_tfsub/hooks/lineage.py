"""A task's inputs and outputs, by OpenLineage's naming rules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from airflow.providers.openlineage.extractors import OperatorLineage
from openlineage.client.event_v2 import Dataset

from airflow_tfsub.agent import s3, webhdfs
from airflow_tfsub.agent.store import scheme_of
from airflow_tfsub.spec.software import absolute


def lineage_of(inputs: Iterable[Any], outputs: Iterable[Any], folder: str) -> Any:
    def datasets(places: Iterable[Any]) -> list[Any]:
        uris = dict.fromkeys(absolute(str(uri), folder) for uri in map(_uri, places) if uri)
        return [Dataset(*_named(uri)) for uri in uris]

    return OperatorLineage(inputs=datasets(inputs), outputs=datasets(outputs))


def _uri(place: Any) -> Any:
    """Of another task's output, as the next task takes it."""
    return (place.get("uri") or place.get("output_path")) if isinstance(place, Mapping) else place


def _named(uri: str) -> tuple[str, str]:
    """Its namespace and its name."""
    scheme = scheme_of(uri)
    if scheme == "file":
        return scheme, uri
    authority, _, path = uri.partition("://")[2].partition("/")
    if scheme in webhdfs.SCHEMES:
        return f"hdfs://{authority}", f"/{path.strip('/')}"
    return f"{'s3' if scheme in s3.SCHEMES else scheme}://{authority.rpartition('@')[2]}", path.strip("/") or "/"
