"""The base of the sensors."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout

from airflow_tfsub.errors import TfsubError
from airflow_tfsub.operators.waiting import WaitingOperator

if TYPE_CHECKING:
    from airflow_tfsub.triggers.waiters import Waiter


class WaiterSensor(WaitingOperator, BaseSensorOperator):
    """The base of the sensors, which poll a waiter by poking, by rescheduling or deferred.

    :param poke_interval: Seconds between two polls. With `mode="reschedule"` keep it above a scheduler pass, or Airflow
        may fail the sensor as it queues it again. Default: 10.
    """

    def __init__(self, *, poke_interval: float | timedelta = 10, **kwargs: Any) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)

    def make_waiter(self, context: Context) -> Waiter:
        raise NotImplementedError

    def limits(self) -> dict[str, float]:
        return {**super().limits(), "timeout": self.timeout}

    def poke(self, context: Context) -> PokeReturnValue:
        result = self.poll_waiter()
        return PokeReturnValue(result is not None, result)

    def execute(self, context: Context) -> Any:
        began = time.time()
        with self.showing_errors(context), self._skipping_soft_failures():
            waiter = self.with_retries(lambda: self.make_waiter(context))
            waiter.interval = self.poke_interval
            if self.deferrable:
                return self.wait_for(waiter, context, began)
            with self.waiting_for(waiter, context):
                return super().execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        with self._skipping_soft_failures():
            return super().execute_complete(context, event)

    @contextlib.contextmanager
    def _skipping_soft_failures(self) -> Iterator[None]:
        """Apply `soft_fail` and `never_fail`. Airflow applies them to fewer errors on a resume than on a poke."""
        try:
            yield
        except (TfsubError, AirflowTaskTimeout) as error:
            if self.never_fail or (self.soft_fail and isinstance(error, AirflowTaskTimeout)):
                raise AirflowSkipException(str(error)) from error
            raise
