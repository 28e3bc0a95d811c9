"""What the operators that start replicas share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

from airflow_tfsub.operators.base import RENAMED, folder_of, naming, refuse_unknown_arguments, without_templates
from airflow_tfsub.operators.waiting import WaitingOperator
from airflow_tfsub.spec.base import LATER

# Every argument also takes a template or another task's output, hence Any beside the plain types.
Duration = float | timedelta | Any


class LaunchingOperator(WaitingOperator):
    """`resources` and `queue` are the replicas' here. Airflow's own queue is `airflow_queue`."""

    ARGUMENTS: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        *,
        resources: str | Mapping[str, Any] | Any = None,
        requirements: Sequence[str] | str | Any = None,
        environment: str | Any = None,
        python: str | Any = None,
        image: str | Any = None,
        env: Mapping[str, Any] | Any = None,
        startup_timeout: Duration = None,
        wait: bool = True,
        airflow_queue: str | None = None,
        job_resources: Any = None,
        job_queue: Any = None,
        **kwargs: Any,
    ) -> None:
        # `queue` is not in the signature, so that default_args["queue"] stays Airflow's. So does a mapped task's.
        if "queue" in self.ARGUMENTS and not self.from_mapping:
            job_queue = kwargs.pop("queue", job_queue)
        if airflow_queue:
            kwargs["queue"] = airflow_queue
        # default_args["resources"] stays Airflow's too: BaseOperator picks it up by itself.
        is_airflows = resources is None or resources is kwargs["default_args"].get("resources")
        super().__init__(**kwargs)
        self.job_resources = job_resources if is_airflows else resources
        self.job_queue = job_queue
        self.requirements = requirements
        self.environment = environment
        self.python = python
        self.image = image
        self.env = env
        self.startup_timeout = startup_timeout
        self.wait = wait

    @classmethod
    def check(cls, given: Mapping[str, Any], folder: str | None) -> object:
        """Raise SpecError for what is wrong among the values that are known."""
        raise NotImplementedError

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        refuse_unknown_arguments(cls, kwargs, kwargs.get("task_id"))
        ours = {RENAMED.get(name, name) if name in cls.ARGUMENTS else name: value for name, value in kwargs.items()}
        if "airflow_queue" in ours:
            ours["queue"] = ours.pop("airflow_queue")
        partial = super().partial(**ours)
        # Airflow took this from default_args as its own. It reaches us again when the task is expanded.
        partial.kwargs.pop("resources", None)
        given = {name: without_templates(kwargs.get(name, LATER)) for name in cls.ARGUMENTS}
        with naming(partial.kwargs["task_id"]):
            cls.check(given, folder_of(partial.kwargs["dag"]))
        return partial
