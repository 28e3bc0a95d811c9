"""The task that prepares data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_tfsub.errors import SpecError
from airflow_tfsub.operators.base import naming, template_fields
from airflow_tfsub.operators.job import COMMON_ARGUMENTS, DEFAULT_RESOURCES, JobOperator
from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import is_known
from airflow_tfsub.spec.job import JobSpec


class DataPrepOperator(JobOperator):
    """Run a command that writes a data set to `%output_path%`, once or in several `shards`.

    Pass its output as a TFTrainOperator's `input_path`. The arguments are those of TFTrainOperator that are not
    about roles or models; docs/reference.md describes them.
    """

    TRAINING = False
    ARGUMENTS = (*COMMON_ARGUMENTS, "shards")
    template_fields = template_fields(*ARGUMENTS)
    ui_color = "#ffe8c2"

    def __init__(self, *, shards: int | Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shards = shards
        with naming(self.task_id):
            self.check(self.early_arguments(self.ARGUMENTS), self.dag_folder)

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> JobSpec:
        job = dict(given)
        shards = job.pop("shards")
        if shards is not None and is_known(shards):
            try:
                shards = values.whole(1, values.MAX_REPLICAS)(shards)
            except ValueError as error:
                raise SpecError(f"shards: {error}") from None
            if job["shard_input"] is None and shards > 1 and job["input_path"] is not None:
                job["shard_input"] = job["staging"] != "direct"
        resources = DEFAULT_RESOURCES if job["resources"] is None else job["resources"]
        return super().check({**job, "workers": shards, "resources": resources}, folder)
