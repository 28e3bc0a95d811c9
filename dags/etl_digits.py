"""Wait for the day's partition of CSV files, prepare it and train on it. A day without new rows is skipped.

The Variable `digits_source` names the folder that holds the partitions, such as `hdfs:///data/digits`.
"""

from datetime import datetime, timedelta

from airflow.sdk import DAG, task

from airflow_tfsub import DataPrepOperator, DataSensor, ModelExportOperator, TFTrainOperator

DAY = "{{ (dag_run.logical_date or dag_run.run_after) | ds }}"

with DAG(
    "etl_digits", schedule="@daily", start_date=datetime(2026, 1, 1), default_args={"deferrable": True}, doc_md=__doc__
):
    partition = DataSensor(
        task_id="partition",
        path=f"{{{{ var.value.get('digits_source', 'incoming') }}}}/{DAY}",
        marker="_SUCCESS",
        # If none has come by then, the run is skipped.
        timeout=timedelta(hours=6),
        soft_fail=True,
    )
    data = DataPrepOperator(
        task_id="prepare",
        code="digits/",
        command="python from_csv.py --source %input_path% --out %output_path% --logs %log_dir%",
        requirements=["numpy"],
        input_path=partition.output,
    )

    @task.short_circuit
    def has_rows(prepared: dict) -> bool:
        return prepared["metrics"]["rows"] > 0

    train = TFTrainOperator(
        task_id="train",
        code="digits/",
        command=(
            "python train.py --data %input_path% --checkpoints %checkpoint_path% --logs %log_dir% "
            "--export %saved_model_path%"
        ),
        requirements=["tensorboard"],
        resources="memory=2G,vcores=1",
        input_path=data.output,
    )
    has_rows(data.output) >> train
    ModelExportOperator(task_id="export", model=train.output, name="daily_digits", require={"accuracy": ">= 0.9"})
