"""An export of a model, and a service for it, as their author describes them."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainValidator

from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import Spec
from airflow_tfsub.spec.resources import Resources, ResourcesField
from airflow_tfsub.spec.software import Seconds, Software, Text

Name = Annotated[str, BeforeValidator(values.name)]
Version = Annotated[int, BeforeValidator(values.whole(1, 2**31))]

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
_THRESHOLD = re.compile(r"\s*(>=|<=|==|>|<)(.+)")


@dataclass(frozen=True)
class Threshold:
    sign: str
    bound: float

    def holds(self, value: float) -> bool:
        return bool(_COMPARISONS[self.sign](value, self.bound))

    def __str__(self) -> str:
        return f"{self.sign} {self.bound:g}"


def _threshold(value: object) -> Threshold:
    match = _THRESHOLD.fullmatch(value) if isinstance(value, str) else None
    if not match:
        raise ValueError(f'{values.shown(value)} is not a comparison. Write, for example, ">= 0.9" or "< 0.2".')
    return Threshold(match.group(1), values.number(match.group(2)))


def _trained_model(value: object) -> str:
    if isinstance(value, Mapping) and "job" in value and not value.get("saved_model_path"):
        raise ValueError(
            f"job {value['job']} has no SavedModel. Its script must export to %saved_model_path%, and after "
            "wait=False pass the sensor's output."
        )
    return values.location("saved_model_path", "uri")(value)


class ExportSpec(Spec):
    REQUIRED = {"model": "a training task's output, or a SavedModel's path", "name": "the name to publish it under"}

    model: Annotated[str, BeforeValidator(_trained_model)] = ""
    name: Name = ""
    require: dict[str, Annotated[Threshold, PlainValidator(_threshold)]] = {}


class ModelChoice(Spec):
    """A version in the repository: an export's result, or a model's name for its newest version."""

    name: Name = ""
    version: Version | None = None
    uri: Text | None = None

    @classmethod
    def expand_shorthand(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            return data if isinstance(data, cls) else {"name": values.name(data)}
        if "name" not in data:
            raise ValueError("needs a ModelExportOperator's output, or the name of an exported model.")
        return {key: data.get(key) for key in cls.model_fields}


class ServiceSpec(Software):
    REQUIRED = {"model": "a ModelExportOperator's output, or the name of an exported model"}

    model: ModelChoice = Field(default_factory=lambda: ModelChoice.model_construct())
    name: Name | None = None
    replicas: Annotated[int, BeforeValidator(values.whole(1, values.MAX_REPLICAS))] = 1
    resources: ResourcesField = Resources(memory_mb=4096)
    server: Annotated[str, BeforeValidator(values.choice("auto", "builtin", "tensorflow_serving"))] = "auto"
    host: Text | None = None
    port: Annotated[int, BeforeValidator(values.whole(1, 65535))] | None = None
    startup_timeout: Seconds | None = None
