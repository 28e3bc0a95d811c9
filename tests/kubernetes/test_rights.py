"""Refusals by RBAC, by a webhook and for a missing CRD. Every other test runs under the documented Role."""

import pytest

from airflow_tfsub import errors
from tests.clusters.kube import RBAC, documented_rules
from tests.kubernetes.support import start, tfjob
from tests.support import ailments, eventually

pytestmark = pytest.mark.kubernetes


def test_each_documented_right_is_needed_and_is_named_before_anything_starts(jobs, kube):
    rules = documented_rules()
    for rule in rules:
        for verb in rule["verbs"]:
            fewer = [{**each, "verbs": [v for v in each["verbs"] if (each, v) != (rule, verb)]} for each in rules]
            kube.admin.patch(kube.path(f"{RBAC}/v1", "Role", "airflow-1"), {"rules": [r for r in fewer if r["verbs"]]})
            eventually(lambda rule=rule, verb=verb: not kube.may({**rule, "verbs": [verb]}))
            resource = rule["resources"][0] + (".kubeflow.org" if rule["apiGroups"][0] else "")
            with pytest.raises(
                errors.SpecError, match=f'^RBAC: the connection may not {verb} {resource} in namespace "test-'
            ):
                jobs.run(command="true")
    assert not kube.all("kubeflow.org/v1", "TFJob")


def test_a_refusal_by_the_webhook_is_not_one_by_rbac(jobs, kube):
    with pytest.raises(errors.SpecError, match=r"^An admission webhook or policy refused TFJob own-.*managedBy"):
        start(jobs, tfjob(kube, {"Worker": (1, "true")}, policy={"managedBy": "nobody"})).wait()
    other = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "rates"}}
    with pytest.raises(errors.SpecError, match=r'^RBAC: the connection may not patch configmaps in namespace "test-'):
        start(jobs, other, tfjob(kube, {"Worker": (1, "true")})).wait()


def test_records_in_the_cluster_need_their_rights(kube):
    with pytest.raises(PermissionError, match=r"Without a workspace.* may not list secrets"):
        kube.open(workspace=None).run(command="true")


def test_a_missing_crd_names_both_ways_out(kube):
    """The relay asks the real server for a group that it lacks."""

    def without_tfjobs(call, forward):
        call.target = call.target.replace("/kubeflow.org/", "/absent.kubeflow.org/")
        return forward(call)

    with pytest.raises(
        errors.SpecError, match=r'Install Kubeflow\'s training operator, or set "controller": "indexed-jobs"'
    ):
        kube.through(without_tfjobs).run(command="true")
    assert "Install Kubeflow's training operator" in ailments(kube.through(without_tfjobs).site)["CRD"]
    kube.grant(documented_rules("Indexed Jobs"))
    assert kube.through(without_tfjobs, controller="indexed-jobs").run(command="echo ran").said("worker-0") == ["ran"]
