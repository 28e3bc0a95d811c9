"""What the sensors are asked to wait for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from pydantic import BeforeValidator

from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import Spec
from airflow_tfsub.spec.release import Version
from airflow_tfsub.spec.software import Text


def _name_in(key: str) -> Callable[[object], str]:
    return lambda value: values.name(value.get(key) if isinstance(value, dict) else value)


class DataWait(Spec):
    REQUIRED = {"path": "the path or URI to wait for"}

    path: Annotated[str, BeforeValidator(values.location("output_path", "uri"))] = ""
    marker: Text | None = None


class JobWait(Spec):
    REQUIRED = {"job": "the output of a task that has wait=False, or a job's name"}

    job: Annotated[str, BeforeValidator(_name_in("job"))] = ""


class ServiceWait(Spec):
    REQUIRED = {"service": "a ModelServeOperator's output, or a service's name"}

    service: Annotated[str, BeforeValidator(_name_in("name"))] = ""
    version: Version | None = None
