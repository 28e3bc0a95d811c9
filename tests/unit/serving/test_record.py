"""What a service's record keeps from one rollout to the next."""

import pytest

from airflow_tfsub.bundle.runtime import Bundles
from airflow_tfsub.remote.protocol.desired_state import ServingTarget
from airflow_tfsub.serving.record import Rollout, ServiceLaunch, ServiceRecord
from airflow_tfsub.spec.service import ServiceSpec


def after_canary(record, model, version):
    launch = ServiceLaunch(model, "builtin", ServiceSpec.parse({"model": model}), Bundles("agent"), model=model)
    rollout = Rollout(f"{model}-{version}", launch, ServingTarget(version=version), seconds=100)
    return record.replace(rollout=rollout).with_canary_figures({"requests": 10}).succeeded()


@pytest.mark.parametrize(("model", "kept"), [("digits", ["1", "2"]), ("letters", ["2"])])
def test_a_canarys_figures_are_never_shown_for_another_model(model, kept):
    record = after_canary(ServiceRecord(name="service"), "digits", 1)
    assert list(after_canary(record, model, 2).canaries) == kept
