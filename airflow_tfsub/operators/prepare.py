"""The task that prepares data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_tfsub.operators.base import naming, template_fields
from airflow_tfsub.operators.job import COMMON_ARGUMENTS, JobOperator
from airflow_tfsub.spec.job import JobSpec

DEFAULT_RESOURCES = "memory=4G,vcores=1"


class DataPrepOperator(JobOperator):
    """Run one command that writes a data set to `%output_path%`.

    Pass its output as a TFTrainOperator's `input_path`. The arguments are those of TFTrainOperator that are not
    about roles or models; docs/reference.md describes them.
    """

    TRAINING = False
    ARGUMENTS = COMMON_ARGUMENTS
    template_fields = template_fields(*ARGUMENTS)
    ui_color = "#ffe8c2"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with naming(self.task_id):
            self.check(self.early_arguments(self.ARGUMENTS), self.dag_folder)

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> JobSpec:
        resources = DEFAULT_RESOURCES if given["resources"] is None else given["resources"]
        return super().check({**given, "resources": resources}, folder)
