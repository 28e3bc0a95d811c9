"""The fault matrix's DAGs. A run's `conf` names its connection and its folder, and may set some arguments."""

from datetime import datetime, timedelta

from airflow.sdk import DAG

from airflow_tfsub import (
    ModelExportOperator,
    ModelRollbackOperator,
    ModelServeOperator,
    ServiceStopOperator,
    TFTrainOperator,
)
from tests.clusters.faults import sabotage

# A run's limit counts from its start, and a job must have begun by then, also on a busy machine.
LIMIT = timedelta(seconds=45)
OPEN = ("workers", "max_restarts", "timeout", "stall_timeout", "checkpoint_path", "saved_model_path")
CASE = {"CASE": "{{ dag_run.conf.folder }}"}
JOB = {
    "conn_id": "{{ dag_run.conf.conn }}",
    "code": "code",
    "command": "python job.py",
    "resources": "memory=256M,vcores=0.02",
    "retry_delay": timedelta(seconds=1),
    "pre_execute": sabotage.arm,
    **{name: f"{{{{ dag_run.conf.get('{name}') }}}}" for name in OPEN},
}


def dag(name, **more):
    return DAG(name, render_template_as_native_obj=True, max_active_runs=64, max_active_tasks=64, **more)


for mode in ("blocking", "deferred"):
    job = {**JOB, "task_id": "train", "env": CASE, "deferrable": mode == "deferred"}
    with dag(f"retried_{mode}"):
        TFTrainOperator(**job, retries=1)
    with dag(f"once_{mode}"):
        TFTrainOperator(**job)
    with dag(f"execution_timeout_{mode}"):
        TFTrainOperator(**job, execution_timeout=LIMIT)
    with dag(f"dagrun_timeout_{mode}", dagrun_timeout=LIMIT):
        TFTrainOperator(**job)
    with dag(f"secrets_{mode}"):
        job["env"] = {**CASE, "HIDDEN": "{{ conn.get(dag_run.conf.conn ~ '-database').password }}"}
        job["requirements"] = ["--index-url {{ var.value.get(dag_run.conf.conn) }}", "{{ dag_run.conf.package }}"]
        TFTrainOperator(**job)

with dag("paused"):
    TFTrainOperator(**JOB, task_id="train", env=CASE, deferrable=True)

with dag("backfilled", schedule="@daily", start_date=datetime(2020, 1, 1)):
    mapped = TFTrainOperator.partial(**JOB, task_id="train", deferrable=True)
    mapped.expand(env=[{**CASE, "WHO": f"day{{{{ ds_nodash }}}}{each}"} for each in "ab"])

with dag("d" * 250):
    for each in "ab":
        TFTrainOperator(**JOB, task_id="t" * 249 + each, env={**CASE, "WHO": each})

RELEASE = {"task_id": "release", "conn_id": JOB["conn_id"]}
with dag("export"):
    ModelExportOperator(**RELEASE, model="{{ dag_run.conf.model }}", name="m", format="files")
with dag("serve"):
    server = {name: f"{{{{ dag_run.conf.{name} }}}}" for name in ("code", "command", "health_path")}
    ModelServeOperator(**RELEASE, **server, model="m", resources=JOB["resources"])
with dag("rollback"):
    ModelRollbackOperator(**RELEASE, name="m")
with dag("stop"):
    ServiceStopOperator(**RELEASE, name="m")
