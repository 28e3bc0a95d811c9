"""Train with the values from the trigger form, and release the model once somebody has approved it."""

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Param

from airflow_tfsub import DataPrepOperator, ModelExportOperator, ModelServeOperator, TFTrainOperator

FORM = {
    "cluster": Param("tfsub_default", type="string", title="Cluster", description="A connection's id."),
    "workers": Param(2, type="integer", minimum=1, maximum=16, title="Workers"),
    "resources": Param("memory=2G,vcores=1", type="string", title="Resources", description="For each worker."),
    "epochs": Param(12, type="integer", minimum=1, title="Epochs"),
    "label": Param("by hand", type="string", title="Label", description="Any text. The script prints it."),
}

with DAG("train_on_request", params=FORM, default_args={"conn_id": "{{ params.cluster }}"}, doc_md=__doc__):
    data = DataPrepOperator(
        task_id="prepare",
        code="digits/",
        command="python prepare.py --out %output_path%",
        requirements=["scikit-learn"],
    )
    train = TFTrainOperator(
        task_id="train",
        code="digits/",
        # A list, so that no shell reads what was typed into the form. With %percent%, it holds no placeholder.
        command=[
            *("python", "train.py", "--epochs={{ params.epochs }}"),
            "--label={{ params.label | replace('%', '%percent%') }}",
            *("--data=%input_path%", "--checkpoints=%checkpoint_path%", "--logs=%log_dir%"),
            "--export=%saved_model_path%",
        ],
        requirements=["tensorboard"],
        workers="{{ params.workers }}",
        distribute=True,
        resources="{{ params.resources }}",
        input_path=data.output,
        tensorboard=True,
    )
    approve = ApprovalOperator(
        task_id="approve",
        subject="Release this model?",
        body="It has an accuracy of {{ ti.xcom_pull('train').metrics.accuracy }}.",
    )
    # Only after the approval, since any task can serve a version that has been exported.
    model = ModelExportOperator(task_id="export", model=train.output, name="requested_digits")
    train >> approve >> model
    ModelServeOperator(task_id="serve", model=model.output)
