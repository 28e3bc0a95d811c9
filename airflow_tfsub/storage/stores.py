"""Pick the store for a URI."""

from __future__ import annotations

from airflow_tfsub.agent.store import STORES, Store, open_store, scheme_of
from airflow_tfsub.errors import SpecError


def has_store(uri: str) -> bool:
    return scheme_of(uri) in STORES


def store_for(uri: str, field: str) -> Store:
    """`field` is the argument that the URI came from."""
    if not has_store(uri):
        known = ", ".join(f"{scheme}://" for scheme in STORES)
        raise SpecError(f"{field}: {scheme_of(uri)}:// cannot be read or written from here. Use a path or {known}.")
    return open_store(uri)
