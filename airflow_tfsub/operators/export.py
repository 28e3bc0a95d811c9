"""The task that publishes a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_tfsub.operators.base import TfsubOperator, naming, no_useless_retries, template_fields
from airflow_tfsub.spec.release import ExportSpec

if TYPE_CHECKING:
    from airflow.sdk import Context

_ARGUMENTS = ("model", "name", "require")


class ModelExportOperator(TfsubOperator):
    """Check a SavedModel and publish it as the next version of `name`, in TensorFlow Serving's layout.

    :param model: a training task's output, or the path of a SavedModel.
    :param name: the model's name in the workspace's repository.
    :param require: what its metrics must meet, as in ``{"accuracy": ">= 0.9"}``.
    """

    template_fields = template_fields(*_ARGUMENTS)
    ui_color = "#d5e8d4"

    def __init__(
        self, *, model: str | Any = None, name: str | Any = None, require: Mapping[str, Any] | Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.name = name
        self.require = require
        with naming(self.task_id):
            ExportSpec.parse(self.early_arguments(_ARGUMENTS))

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.models.export import export_model

        with no_useless_retries():
            site = self.site()
            run = dataclasses.asdict(self.origin(context, site))
            result = export_model(site.workspace, self.arguments(_ARGUMENTS), self.dag_folder or ".", run)
        self.log.info("Published %(name)s version %(version)s at %(uri)s, with metrics %(metrics)s", result)
        return result
