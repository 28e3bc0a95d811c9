import uuid

from airflow_tfsub.models.export import export_model
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.release import ServiceSpec
from tests.support import eventually


def publish(site, folder):
    return export_model(site.workspace, {"model": str(folder), "name": "m"}, "/", {"run_id": uuid.uuid4().hex})


def begin(site, model, **arguments):
    return Service(site, "m").begin(ServiceSpec.parse({"model": model, **arguments}), "/")


def finish(site, rollout):
    return eventually(lambda: Service(site, "m").poll(rollout.id, rollout.version), 240)


def serve(site, model, **arguments):
    return finish(site, begin(site, model, **arguments))
