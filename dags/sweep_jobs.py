"""List the jobs whose tasks are no longer alive, and expired staging files. With `delete`, remove them.

Once its log shows what you expect, make that the default.
"""

from datetime import datetime

from airflow.sdk import DAG, Param

from airflow_tfsub import SweepOperator

with DAG(
    "sweep_jobs",
    schedule="@daily",
    start_date=datetime(2026, 1, 1),
    params={"delete": Param(False, type="boolean")},
    doc_md=__doc__,
):
    SweepOperator(task_id="sweep", conn_id="tfsub_default", delete="{{ params.delete }}")
