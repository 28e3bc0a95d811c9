"""A sensor that polls a watch: by poking, by rescheduling or deferred."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, PokeReturnValue
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout

from airflow_tfsub.errors import TfsubError
from airflow_tfsub.operators.base import no_useless_retries
from airflow_tfsub.operators.waiting import WaitingOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_tfsub.triggers.watches import Watch


class WatchSensor(WaitingOperator, BaseSensorOperator):
    def __init__(self, *, poke_interval: float | timedelta = 10, **kwargs: Any) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)

    def make_watch(self, context: Context) -> Watch:
        raise NotImplementedError

    def limits(self) -> dict[str, float]:
        return {**super().limits(), "timeout": self.timeout}

    def poke(self, context: Context) -> PokeReturnValue:
        result = self.look()
        return PokeReturnValue(result is not None, result)

    def execute(self, context: Context) -> Any:
        began = time.time()
        with no_useless_retries(), self._leniency():
            watch = self.patiently(lambda: self.make_watch(context))
            watch.interval = self.poke_interval
            if self.deferrable:
                return self.wait_for(watch, context, began)
            with self.watching(watch, context):
                return super().execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        with self._leniency():
            return super().execute_complete(context, event)

    @contextlib.contextmanager
    def _leniency(self) -> Iterator[None]:
        """Airflow applies `soft_fail` and `never_fail` to more when it pokes than when it resumes."""
        try:
            yield
        except (TfsubError, AirflowTaskTimeout) as error:
            if self.never_fail or (self.soft_fail and isinstance(error, AirflowTaskTimeout)):
                raise AirflowSkipException(str(error)) from error
            raise
