"""The Asset that stands for a model's versions, and the event for a new one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias

from airflow_tfsub.spec.base import is_known

if TYPE_CHECKING:
    from airflow.sdk import Context

# For a task whose model's name is known only when it runs.
_ANY_MODEL = AssetAlias("tfsub_models")


def with_model(outlets: Any, name: object) -> list[Any]:
    """A task's outlets, and the one for its model."""
    given = list(outlets) if isinstance(outlets, Iterable) and not isinstance(outlets, str) else [outlets]
    ours = _asset(str(name)) if is_known(name) else _ANY_MODEL
    return [*(each for each in given if each is not None and each != ours), ours]


def announce(context: Context, outlets: Iterable[Any], event: Mapping[str, Any]) -> None:
    """Airflow emits the events if the task succeeds. The user's own assets get the same extra."""
    for outlet in outlets:
        if isinstance(outlet, Asset):
            context["outlet_events"][outlet].extra.update(event)
        elif outlet == _ANY_MODEL:
            context["outlet_events"][outlet].add(_asset(event["name"]), dict(event))


def _asset(name: str) -> Asset:
    return Asset(f"tfsub://models/{name}")
