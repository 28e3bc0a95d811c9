"""What the operators that start a service share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_tfsub.operators.launching import LaunchingOperator

if TYPE_CHECKING:
    from airflow_tfsub.serving.record import Rollout
    from airflow_tfsub.triggers.watches import Watch

COMMON_ARGUMENTS = (
    *("name", "host", "port", "dns_name", "ingress", "queue", "yarn", "kubernetes"),
    *("resources", "requirements", "environment", "python", "image", "env", "startup_timeout"),
)


class HostingOperator(LaunchingOperator):
    ui_color = "#dae8fc"

    def __init__(
        self,
        *,
        name: str | Any = None,
        host: str | Any = None,
        port: int | Any = None,
        dns_name: str | Any = None,
        ingress: str | Mapping[str, Any] | Any = None,
        yarn: Mapping[str, Any] | Any = None,
        kubernetes: Mapping[str, Any] | Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.host = host
        self.port = port
        self.dns_name = dns_name
        self.ingress = ingress
        self.yarn = yarn
        self.kubernetes = kubernetes


def watch_of(conn_id: str, service: str, rollout: Rollout, wait: bool = True) -> Watch:
    from airflow_tfsub.triggers.watches import ServiceWatch

    return ServiceWatch(
        conn_id=conn_id,
        service=service,
        version=rollout.version,
        rollout=rollout.id,
        owns_rollout=True,
        until_submitted=not wait,
    )
