"""The task that publishes a model."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException

from airflow_tfsub.errors import ModelRejected, SpecError
from airflow_tfsub.hooks import assets, display
from airflow_tfsub.operators.base import naming, no_useless_retries, template_fields, without_templates
from airflow_tfsub.operators.job import COMMON_ARGUMENTS, DEFAULT_RESOURCES, JobOperator
from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import LATER
from airflow_tfsub.spec.export import SAVED_MODEL, ExportSpec
from airflow_tfsub.spec.job import JobSpec
from airflow_tfsub.spec.software import absolute

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.backends.site import Site
    from airflow_tfsub.storage.stores import Stores

_OWN = ("model", "model_conn_id", "name", "format", "require", "service", "check_signature", "on_reject", "keep")
_NOT_OURS = ("input_path", "output_path", "shard_input", "wait")


class ModelExportOperator(JobOperator):
    """Take a model through the gate, and publish it as the next version of `name`, in TensorFlow Serving's layout.

    `model` is a training task's output or a URI. `require` holds what its metrics must meet, as in
    ``{"accuracy": [">= 0.9", ">= served - 0.01"]}``. A Keras file, or with `command` anything else, is first converted
    by a job. docs/reference.md describes every argument.
    """

    TRAINING = False
    ARGUMENTS = (*_OWN, "legacy_keras", *(name for name in COMMON_ARGUMENTS if name not in _NOT_OURS))
    template_fields = template_fields(*ARGUMENTS)
    ui_color = "#d5e8d4"

    def __init__(
        self,
        *,
        model: str | Any = None,
        model_conn_id: str | Any = None,
        name: str | Any = None,
        format: str | Any = None,
        require: Mapping[str, Any] | Any = None,
        service: str | Any = None,
        check_signature: bool | Any = None,
        on_reject: str | Any = None,
        keep: int | Any = None,
        legacy_keras: bool | Any = None,
        **kwargs: Any,
    ) -> None:
        if other := next((each for each in _NOT_OURS if each in kwargs), None):
            raise SpecError(
                f'Task "{kwargs.get("task_id")}": ModelExportOperator has no argument "{other}". Leave it out.'
            )
        # Nor may default_args bring them in.
        super().__init__(**kwargs, input_path=None, output_path=None, shard_input=None, wait=True)
        self.model = model
        self.model_conn_id = model_conn_id
        self.name = name
        self.format = format
        self.require = require
        self.service = service
        self.check_signature = check_signature
        self.on_reject = on_reject
        self.keep = keep
        self.legacy_keras = legacy_keras
        given = self.early_arguments(self.ARGUMENTS)
        with naming(self.task_id):
            self.check(given, self.dag_folder)
        if not self.from_mapping:
            self.outlets = assets.with_model(self.outlets, given["name"])

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        partial = super().partial(**kwargs)
        name = without_templates(kwargs.get("name", LATER))
        partial.kwargs["outlets"] = assets.with_model(partial.kwargs.get("outlets"), name)
        return partial

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> JobSpec:
        """The export's own arguments, and then the job that would convert the model."""
        converts = given["command"] is not None and given["model"] is not None
        ExportSpec.parse({name: given[name] for name in _OWN} | ({"model": LATER} if converts else {}))
        job = {name: value for name, value in given.items() if name not in _OWN}
        job = {"input_path": LATER, **job, "resources": job["resources"] or DEFAULT_RESOURCES}
        return super().check({**job, "command": LATER if job["command"] is None else job["command"]}, folder)

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        from airflow_tfsub.release.conversion import source_of

        source = source_of(self.model)
        return [source.get("saved_model_path") if isinstance(source, Mapping) else source], [self._result.get("uri")]

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.release import conversion

        began, folder = time.time(), self.dag_folder or "."
        with no_useless_retries():
            given, site = self.arguments(self.ARGUMENTS), self.site()
            site.workspace.require("conn_id", "the model repository needs")
            uri, stores = self._source()
            store, wanted = (stores or site.workspace.stores).store(uri, "model"), str(self.format or SAVED_MODEL)
            if self.command is None and not (wanted == SAVED_MODEL and conversion.is_keras(store, uri)):
                return self._publish(context, site, self.model, stores)

            def read_spec() -> tuple[JobSpec, str]:
                input_path = conversion.within_reach(site, stores, uri, self.origin(context, site).prefix)
                command = self.command or conversion.KERAS_COMMAND
                return self.check({**given, "command": command, "input_path": input_path}, folder), folder

            return self._publish_converted(context, self.run_job(context, site, read_spec, began))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        return self._publish_converted(context, super().execute_complete(context, event))

    def _source(self) -> tuple[str, Stores | None]:
        """The model's URI, and its connection's stores if that is not this task's."""
        from airflow_tfsub.hooks.connections import stores_for
        from airflow_tfsub.release.conversion import source_of

        try:
            uri = values.location("saved_model_path")(source_of(self.model))
        except ValueError as error:
            raise SpecError(f"model: {error} After wait=False pass the sensor's output.") from None
        conn_id = self.model_conn_id or (self.model.get("conn_id") if isinstance(self.model, Mapping) else None)
        return absolute(uri, self.dag_folder or "."), None if conn_id in (None, self.conn_id) else stores_for(conn_id)

    def _publish_converted(self, context: Context, job: dict[str, Any]) -> dict[str, Any]:
        from airflow_tfsub.release import conversion

        site, (uri, stores) = self.site(), self._source()
        site.workspace.store.delete(conversion.copy_folder(site, self.origin(context, site).prefix))
        model = conversion.converted(self.model, (stores or site.workspace.stores).store(uri, "model"), uri, job)
        return self._publish(context, site, model, None)

    def _publish(self, context: Context, site: Site, model: Any, stores: Stores | None) -> dict[str, Any]:
        from airflow_tfsub.release.export import export_model

        given, run = self.arguments(_OWN) | {"model": model}, dataclasses.asdict(self.origin(context, site))
        folder, due = self.dag_folder or ".", context["dag_run"].run_after
        display.leave(context["ti"], display.MODELS_KEY, self.conn_id)
        try:
            result = export_model(site, given, folder, run, due, stores, self.emit)
        except ModelRejected as error:
            if ExportSpec.parse(given).on_reject == "skip":
                raise AirflowSkipException(str(error)) from None
            raise
        self.log.info("Published %(name)s version %(version)s at %(uri)s", result)
        self._result = result
        assets.announce(context, self.outlets, {**result, "conn_id": self.conn_id})
        return result
