"""The base of the operators that start a service."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_tfsub.operators.arguments import Options, Templated
from airflow_tfsub.operators.launching import LaunchingOperator

if TYPE_CHECKING:
    from airflow_tfsub.serving.record import Rollout
    from airflow_tfsub.spec.service import StandingServiceSpec
    from airflow_tfsub.triggers.waiters import Waiter


class ServiceOperator(LaunchingOperator):
    """The base of the tasks that start a service.

    :param name: The service's name. URLs hold the model's. Default: the model's, or `tensorboard`.
    :param host: The address to bind. Default: `127.0.0.1`, and on a cluster `0.0.0.0`.
    :param port: The HTTP port. See docs/serving.md#addresses. Default: a free one, but 8501 or 6006 on Kubernetes or
        with a `dns_name`.
    :param dns_name: The service's name in the cluster's DNS: up to 63 lower-case letters, digits and `-`. Default:
        none, and on Kubernetes from `name`.
    :param ingress: On Kubernetes, a host, or a dict with `host`, `class_name`, `tls_secret` and `annotations`.
    :param auth: `token` or `none`. See docs/serving.md#tokens. Default: `token`, but `none` on a loopback address.
    :param token_conn_id: A connection whose password is the token. Default: a token is generated.
    """

    ui_color = "#dae8fc"

    def __init__(
        self,
        *,
        name: Templated[str] = None,
        host: Templated[str] = None,
        port: Templated[int] = None,
        dns_name: Templated[str] = None,
        ingress: Templated[Options] = None,
        auth: Templated[str] = None,
        token_conn_id: Templated[str] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())


def connection_token(spec: StandingServiceSpec) -> str | None:
    """Return the token in the connection that the task names, if it names one."""
    from airflow_tfsub.integrations.connections import token_in

    return token_in(spec.token_conn_id) if spec.token_conn_id else None


def waiter_of(
    conn_id: str, service: str, rollout: Rollout, wait: bool = True, runs: dict[str, str] | None = None
) -> Waiter:
    from airflow_tfsub.triggers.waiters import ServiceWaiter

    return ServiceWaiter(
        conn_id=conn_id,
        service=service,
        version=rollout.version,
        rollout=rollout.id,
        owns_rollout=True,
        until_submitted=not wait,
        model=rollout.replicas.model or None,
        runs=runs or {},
    )
