"""Jobs and models for the pages to show. A run's `conf` names its folder."""

from airflow.sdk import DAG, Asset, task

from airflow_tfsub import ModelExportOperator, ModelServeOperator, TensorBoardOperator, TFTrainOperator

FOLDER = "{{ dag_run.conf.folder }}"
MARKUP = "<img src=x onerror=alert(1)>"
CRASHING = f"""
echo '{{"loss": [3, 2, 1], "{MARKUP}": [1, 2]}}' > %log_dir%/metrics.json
echo "{MARKUP} $HIDDEN"
until [ -e {FOLDER}/go ] && [ %task_index% = 1 ]; do sleep 0.1; done
exit 3
"""

OTHERS = dict.fromkeys([MARKUP, "auc", "loss", "recall", "val_accuracy", "val_loss"], 1)
UNTIL_WELL = f"""
echo 1 > %checkpoint_path%/epochs.csv
echo '{{"tiny": [8.396e-10, 9e-10], "signed": [-0.0001234, 0.5], "one_epoch": [0.99999]}}' > %log_dir%/metrics.json
until [ -e {FOLDER}/well ]; do
    if [ -e {FOLDER}/go ] && [ %task_index% = 1 ]; then sleep 1; exit 3; fi
    sleep 0.1
done
"""

with DAG("private_cleared", default_args={"retries": 1, "retry_delay": 1}):
    TFTrainOperator(
        task_id="train",
        command=UNTIL_WELL,
        workers=2,
        resources="memory=1G,vcores=2",
        hyperparameters={"rate": 0.01, "layers": [64, 32]},
    )

with DAG("unlaunched", default_args={"job_resources": "memory=1G"}):
    TFTrainOperator(task_id="connection", command="true", conn_id="absent")
    TFTrainOperator(task_id="requirement", command="true", requirements=["./absent-1.0-py3-none-any.whl"])
    ModelServeOperator(task_id="serve", model="no_such_model")

with DAG("unwaited"):
    TFTrainOperator.partial(
        task_id="train",
        command="echo '{\"loss\": [%hyperparameters.loss%]}' > %log_dir%/metrics.json; exit 3",
        log_dir=f"{FOLDER}/logs",
        job_resources="memory=1G",
        wait=False,
    ).expand(hyperparameters=[{"loss": 7}])

with DAG("served_by_hand"):
    ModelServeOperator(task_id="serve", conn_id="a_serving_one", model="by_hand")

with DAG("passing_export"):
    ModelExportOperator(
        task_id="export", conn_id="a_passing_one", model=f"{FOLDER}/files", name="passing", format="files"
    )

with DAG("private_job"):
    TFTrainOperator(
        task_id="train",
        command=CRASHING,
        workers=2,
        resources="memory=1G",
        env={"HIDDEN": "{{ var.value.my_secret }}"},
        max_restarts=1,
        tensorboard={"auth": "token"},
        deferrable=True,
    )

with DAG("private_board"):
    TensorBoardOperator(task_id="board", log_dir=FOLDER, token_conn_id="board_token")

with DAG("private_models", default_args={"conn_id": "elsewhere"}, max_active_tasks=1):
    scores = [{"uri": f"{FOLDER}/model", "metrics": {"accuracy": each, **OTHERS}} for each in (0.97, 0.94996)]
    ModelExportOperator.partial(
        task_id="export",
        name="{{ 'ranker' }}",
        require={"accuracy": ">= 0.95"},
        on_reject="skip",
        outlets=[Asset("own")],
    ).expand(model=scores) >> ModelServeOperator(task_id="serve", model="ranker", trigger_rule="all_done")

with DAG("functions", params={"factor": 2}, default_args={"resources": {"cpus": 1}}):

    @task.tensorflow(resources="memory=1G", deferrable=True, queue="gpus", airflow_queue="light")
    def scaled(number, params=None):
        import os
        import pathlib

        pathlib.Path(os.environ["TFSUB_SAVED_MODEL_PATH"], "weights").write_text("kept")
        return number * params["factor"]

    @task.tensorflow(chief=1, workers=1, resources="memory=1G")
    def total(numbers) -> dict:
        import os

        return {"sum": sum(numbers), "role": os.environ["TFSUB_JOB_NAME"]}

    @task.tensorflow(resources="memory=1G")
    def odd():
        return object()

    total(scaled.expand(number=[1, 2]))
    ModelExportOperator(
        task_id="export", model=scaled.override(task_id="single")(5)["job_result"], name="f", format="files"
    )
    odd()
