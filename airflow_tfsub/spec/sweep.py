"""What a sweep is asked to do."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator

from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import Spec
from airflow_tfsub.spec.software import Flag


class SweepSpec(Spec):
    delete: Flag = False
    days: Annotated[int, BeforeValidator(values.whole(1, 36_500))] = 30
