"""What the sensors are asked to wait for, and which service a rollback or a stop is about."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator

from airflow_tfsub.errors import SpecError
from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import Spec
from airflow_tfsub.spec.kubernetes import object_name
from airflow_tfsub.spec.software import Seconds, Text, Version


def _name_in(key: str) -> Callable[[object], str]:
    return lambda value: values.name(value.get(key) if isinstance(value, dict) else value)


class DataWait(Spec):
    REQUIRED = {"path": "the path or URI to wait for"}

    path: Annotated[str, BeforeValidator(values.location("output_path", "uri"))] = ""
    marker: Text | None = None


class JobWait(Spec):
    job: Annotated[str, BeforeValidator(_name_in("job"))] = ""
    tfjob: Annotated[Text, AfterValidator(lambda text: "/".join(map(object_name, text.split("/", 1))))] | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        if values.get("job") is None and values.get("tfjob") is None:
            raise SpecError(
                "job: it is missing. Pass the output of a task that has wait=False, a job's name, or tfjob=."
            )
        if values.get("job") is not None and values.get("tfjob") is not None:
            raise SpecError("tfjob: a sensor waits for one thing. Leave out either it or `job`.")
        return super().parse(values)


class ServiceWait(Spec):
    REQUIRED = {"service": "a ModelServeOperator's output, or a service's name"}

    service: Annotated[str, BeforeValidator(_name_in("name"))] = ""
    version: Version | None = None


class ServiceChoice(Spec):
    REQUIRED = {"name": "a service's name, or the output of the task that started it"}

    name: Annotated[str, BeforeValidator(_name_in("name"))] = ""
    version: Version | None = None
    startup_timeout: Seconds | None = None
