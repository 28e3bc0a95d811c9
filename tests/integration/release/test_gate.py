import json
import math
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_tfsub.errors import ModelRejected, ModelSuperseded, SpecError
from airflow_tfsub.models import gate
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.models.summary import ModelSummary
from airflow_tfsub.release.export import export_model
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.targets import request_for
from airflow_tfsub.spec.export import ExportSpec
from tests.harness.serving import OWN_COMMAND, begin, events, finish, publish, publish_factor, serve


def thresholds(text):
    return ExportSpec.parse({"model": "m", "name": "m", "require": {"a": text}}).require


def signature(inputs, outputs=None):
    sides = {"inputs": inputs, "outputs": outputs or {"y": [-1]}}
    tensors = {
        side: {key: {"dtype": "DT_FLOAT", "shape": shape} for key, shape in each.items()}
        for side, each in sides.items()
    }
    return {"serving_default": tensors}


@pytest.mark.parametrize(
    ("text", "new", "served", "passes"),
    [
        (">= served", 0.9, 0.9, True),
        ("> served", 0.9, 0.9, False),
        (">= served", 0.975, 0.9750000238418579, True),
        (">= served - 0.01", 0.9, 0.91, True),
        (">=SERVED-1e-2", 0.899, 0.91, False),
        ("<= served + 5%", 2.1, 2, True),
        ("<= served + 5 %", 2.11, 2, False),
        (">= served - 10%", -2.2, -2, True),
        (">= 0.95, >= served", 0.9, 0.5, False),
        ([">= 0.5", ">= served"], 0.9, 0.95, False),
        (">= served - 1", None, 0.5, False),
        (">= served - 1", 0.5, None, False),
    ],
)
def test_a_comparison_with_the_served_version(text, new, served, passes):
    ours, theirs = ModelSummary(2, {"a": new}, {}), ModelSummary(1, {"a": served}, {})
    assert (not gate.GatePolicy(thresholds(text)).reasons(ours, [theirs])) == passes


@given(st.text("<>= served+-%.0123456789enaif,", max_size=24))
def test_any_text_is_refused_or_means_what_it_prints(text):
    try:
        parsed = thresholds(text)["a"]
    except SpecError:
        return
    assert all(math.isfinite(each.amount) for each in parsed)
    assert list(map(str, thresholds(list(map(str, parsed)))["a"])) == list(map(str, parsed))


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (signature({"x": [-1, -1]}, {"y": [4]}), None),
        (signature({"x": None}), None),
        (signature({"x": [-1, 3]}), "the input x had the shape [-1, 2] and has [-1, 3]"),
        (signature({"x": [8, 2]}), "the input x had the shape"),
        (signature({"z": [-1, 2]}), "it needs a further input, z; the input x is gone"),
        (signature({"x": [-1, 2]}, {"y": [-1, 1]}), "the output y had the shape [-1] and has [-1, 1]"),
        (signature({"x": [-1, 2]}, {"y": [-1], "z": [-1]}), "a lone output comes without its name"),
        (json.loads(json.dumps(signature({"x": [-1, 2]})).replace("FLOAT", "HALF")), "was DT_FLOAT and is DT_HALF"),
        ({}, "it is gone"),
    ],
)
def test_a_signature_must_take_all_that_it_took_and_give_what_it_gave(new, problem):
    found = list(gate.signature_breaks(new, ModelSummary(1, {}, signature({"x": [-1, 2]}))))
    assert (problem in found[0]) if problem else not found


def test_a_request_is_made_up_from_the_signature():
    assert request_for(signature({"a": [-1, 2], "b": [], "c": None}))["inputs"] == {"a": [[1, 1]], "b": 1, "c": [1]}
    with pytest.raises(SpecError, match="sample: no request can be made up for x"):
        request_for(signature({"x": [-1, 9999, 9999]}))


def test_a_worse_model_is_kept_with_its_reasons_where_no_server_looks(cluster, made, real_server):
    require, lines = {"accuracy": [">= 0.5", ">= served - 0.01"]}, []
    serve(cluster, publish(cluster, made / "double", metrics={"accuracy": 0.9, "loss": 1}, require=require))
    publish(cluster, made / "double", metrics={"accuracy": 0.1})

    worse = {"model": {"uri": str(made / "triple"), "metrics": {"accuracy": 0.88}}, "name": "m", "require": require}
    reason = "accuracy is 0.88 and must be >= served - 0.01, which is 0.89: version 1 has 0.9."
    for _ in range(2):
        with pytest.raises(ModelRejected, match=reason):
            export_model(cluster, worse, "/", {}, emit=lines.append)
    own = "its script's own data"
    assert [re.split("  +", line) for line in lines[:3]] == [
        ["metric", "new", "served (version 1)", "required", "measured on"],
        ["accuracy", "0.88", "0.9", ">= 0.5, >= served - 0.01", f"new: {own}; version 1: {own}"],
        ["loss", "-", "1", f"version 1: {own}"],
    ]
    repository = Repository(cluster.workspace)
    [rejected] = repository.rejected("m")
    assert (rejected.reasons, repository.versions("m")) == ([reason], [1, 2])
    assert Path(repository.rejected_uri(rejected), "saved_model.pb").exists()

    with pytest.raises(
        ModelRejected, match='"serving_default" no longer fits clients of version 1: it needs a further'
    ):
        publish(cluster, made / "other_signature", keep=1)
    assert len(repository.rejected("m")) == 1
    assert publish(cluster, made / "other_signature", check_signature=False)["version"] == 3
    with pytest.raises(SpecError, match=r'service: "mm" does not serve m. Did you mean "m"'):
        publish(cluster, made / "double", service="mm")


def test_a_retry_is_not_compared_with_itself(cluster, made, real_server):
    better = {"model": {"uri": str(made / "double"), "metrics": {"a": 1}}, "name": "m", "require": {"a": "> served"}}
    serve(cluster, export_model(cluster, better, "/", {}))
    assert export_model(cluster, better, "/", {})["version"] == 1


def test_a_version_is_compared_with_one_that_is_coming_one_that_came_since_and_one_that_was_stopped(cluster):
    def export(accuracy, **more):
        return publish_factor(cluster, 2, metrics={"a": accuracy}, require={"a": ">= served"}, **more)

    serve(cluster, export(0.5), **OWN_COMMAND)
    better, later = export(0.9), export(0.6)
    rollout = begin(cluster, better, **OWN_COMMAND)
    with pytest.raises(ModelRejected, match=r"version 2 has 0.9"):
        export(0.7)
    finish(cluster, rollout)
    with pytest.raises(ModelSuperseded, match=r"has come since version 3 passed the gate. a is 0.6"):
        begin(cluster, later, **OWN_COMMAND)
    ServiceController(cluster, "m").stop()
    with pytest.raises(ModelRejected, match=r"version 2 has 0.9"):
        export(0.7, keep=1)
    assert Repository(cluster.workspace).versions("m") == [1, 2, 3]


def test_metrics_count_as_they_were_meant_wherever_they_come_from(cluster, made, tmp_path):
    shutil.copytree(made / "double", tmp_path / "out" / "1")
    (tmp_path / "out" / "events.out.tfevents.1").write_bytes(events(tmp_path, 0.9))
    first = publish(cluster, tmp_path / "out", require={"loss": ">= 0.9"})
    assert first["metrics"] == publish(cluster, first["uri"])["metrics"] == {"loss": 0.9}
    with pytest.raises(ModelRejected, match="a is not a number"):
        publish(cluster, made / "double", metrics={"a": math.inf, "note": "text"}, require={"a": ">= 0.9"})
