"""The task that publishes a model."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_tfsub.errors import ModelRejected, SpecError
from airflow_tfsub.integrations import assets, used_connections, xcoms
from airflow_tfsub.integrations.airflow_internals import is_being_expanded, push_xcom_to_database
from airflow_tfsub.jobs.kinds.convert import CONVERT, CONVERT_KERAS
from airflow_tfsub.operators.arguments import Location, Options, Templated, without_templates
from airflow_tfsub.operators.model_job import ModelJobOperator
from airflow_tfsub.spec.base import LATER
from airflow_tfsub.spec.export import SAVED_MODEL, ExportSpec
from airflow_tfsub.spec.job import JobSpec

if TYPE_CHECKING:
    from airflow_tfsub.backends.cluster import ClusterContext
    from airflow_tfsub.storage.stores import Stores


class ModelExportOperator(ModelJobOperator):
    """Take a model through the gate, and publish it as the next version of `name`, in TensorFlow Serving's layout.

    A Keras file, or with `command` anything else, is first converted by a job. The arguments from `legacy_keras` on
    are that job's.

    :param model: A training task's or an evaluation's output, or a path or URI. See
        docs/serving.md#where-the-model-comes-from. Required.
    :param model_conn_id: The connection through which the model is read. Default: that task's, or `conn_id`.
    :param name: The name to publish it under: up to 63 letters, digits, `_`, `.` and `-`, starting with a letter or
        digit. Required.
    :param format: `saved_model`, or `files` for another framework's model. Default: `saved_model`.
    :param require: By metric, one comparison or a list, as in `{"accuracy": [">= 0.9", ">= served - 0.01"]}`. See
        docs/serving.md#the-gate.
    :param service: The service whose version is `served`. Default: all that have the model.
    :param check_signature: Reject a model that would break that version's clients. Default: true.
    :param on_reject: What a rejection does to the task: `fail` or `skip`. Default: `fail`.
    :param keep: How many versions to keep. Default: all.
    :param legacy_keras: Convert with Keras 2. Default: false.
    :param command: Convert the model first, from `%input_path%` to `%saved_model_path%`.
    """

    SPEC = ExportSpec
    EXCLUDED = ("input_path", "inputs", "output_path", "shard_input", "wait")
    ui_color = "#d5e8d4"

    def __init__(
        self,
        *,
        model: Templated[Location] = None,
        model_conn_id: Templated[str] = None,
        name: Templated[str] = None,
        format: Templated[str] = None,
        require: Templated[Options] = None,
        service: Templated[str] = None,
        check_signature: Templated[bool] = None,
        on_reject: Templated[str] = None,
        keep: Templated[int] = None,
        legacy_keras: Templated[bool] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store_arguments(locals())
        self.check_arguments()
        if not is_being_expanded(self):
            self.outlets = assets.with_model(self.outlets, without_templates(name))

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        partial = super().partial(**kwargs)
        name = without_templates(kwargs.get("name", LATER))
        partial.kwargs["outlets"] = assets.with_model(partial.kwargs.get("outlets"), name)
        return partial

    @classmethod
    def parse_arguments(cls, given: Mapping[str, Any], folder: str | None) -> JobSpec:
        """Check the export's own arguments, and return the job that would convert the model."""
        converts = given["command"] is not None and given["model"] is not None
        export, job = cls.split_arguments(given)
        ExportSpec.parse(export | {"model": LATER} if converts else export)
        return CONVERT.parse(job, folder)

    def data_flow(self) -> tuple[Iterable[Any], Iterable[Any]]:
        from airflow_tfsub.release.conversion import source_of

        source = source_of(self.model)
        return [source.get("saved_model_path") if isinstance(source, Mapping) else source], [self._result.get("uri")]

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_tfsub.release import conversion

        began, folder = time.time(), self.dag_folder or "."
        with self.showing_errors(context):
            given, cluster = self.arguments(), self.with_retries(self.cluster)
            cluster.workspace.require("conn_id", "the model repository needs")
            source = self.with_retries(lambda: self.model_source(cluster))

            def needs_conversion() -> bool:
                wants_saved_model = str(given["format"] or SAVED_MODEL) == SAVED_MODEL
                return wants_saved_model and conversion.is_keras(source.store, source.uri)

            if given["command"] is None and not self.with_retries(needs_conversion):
                return self._publish(context, cluster, self.model, source.stores)
            if "evaluation" in source.trained:
                raise SpecError("command: the evaluation has scored this model as it is. Give that task the command.")

            def read_spec() -> tuple[JobSpec, str]:
                input_path = conversion.stage_model(cluster, source, self.origin(context, cluster).prefix)
                return self.parse_arguments({**given, "input_path": input_path}, folder), folder

            kind = CONVERT_KERAS if given["command"] is None else CONVERT
            return self._publish_converted(context, self.run_job(context, cluster, kind, read_spec, began))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        return self._publish_converted(context, super().execute_complete(context, event))

    def _publish_converted(self, context: Context, job: dict[str, Any]) -> dict[str, Any]:
        from airflow_tfsub.release.conversion import converted

        cluster = self.with_retries(self.cluster)
        self.with_retries(lambda: self.delete_model_copy(context, cluster))
        return self._publish(
            context, cluster, self.with_retries(lambda: converted(self.model_source(cluster), job)), None
        )

    def _publish(self, context: Context, cluster: ClusterContext, model: Any, stores: Stores | None) -> dict[str, Any]:
        from airflow_tfsub.release.export import export_model

        given = self.split_arguments(self.arguments())[0]
        given, run = (
            given | {"model": model},
            dataclasses.asdict(self.with_retries(lambda: self.origin(context, cluster))),
        )
        folder, date = self.dag_folder or ".", data_date(context["dag_run"])
        used_connections.remember(self.conn_id, self.dag_id)
        job = (model.get("trained_by") or model.get("job")) if isinstance(model, Mapping) else None
        note = {"format_version": 1, "conn_id": self.conn_id, "name": given["name"], "job": job}
        tracker = self.tracker(cluster)
        mlflow = tracker.choose(self.model.get("mlflow") if isinstance(self.model, Mapping) else None)
        try:
            result = self.with_retries(
                lambda: export_model(cluster, given, folder, run, date, stores, self.emit, mlflow)
            )
        except ModelRejected as error:
            push_xcom_to_database(context["ti"], xcoms.EXPORT_KEY, note)
            context["ti"].xcom_push(xcoms.REJECTION_KEY, error.details)
            if ExportSpec.parse(given).on_reject == "skip":
                raise AirflowSkipException(str(error)) from None
            raise
        push_xcom_to_database(context["ti"], xcoms.EXPORT_KEY, note | {"version": result["version"]})
        self.log.info("Published %(name)s version %(version)s at %(uri)s", result)
        self._result = result
        if mlflow:
            tracker.log_export(result["name"], result["version"])
        assets.announce(context, self.outlets, {**result, "conn_id": self.conn_id})
        return result


def data_date(run: Any) -> datetime:
    """Return the moment up to which a DAG run's data reaches. A model's age follows it.

    With data intervals that is one interval after its logical date, or a daily run would be older than a manual run
    at noon the day before. It is never after the run was due, or a date in the future would make later runs look old.
    """
    start, end = run.data_interval_start, run.data_interval_end
    length = end - start if start and end else timedelta()
    dates = [run.run_after, run.logical_date and run.logical_date + length]
    # A manual run's interval is the last whole one, unless it was given or inferred from an earlier date.
    dates.append(end if end and end + length <= run.run_after else None)
    earliest: datetime = min(filter(None, dates))
    return earliest
