"""Run a Python function on two workers, and use what the chief returns."""

from airflow.sdk import DAG, task

with DAG("fit_a_line", doc_md=__doc__):

    @task.tensorflow(workers=2, resources="memory=2G,vcores=1")
    def fit(slope: float, steps: int = 40) -> dict:
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)

        def learn() -> None:
            x = tf.random.normal([64])
            weight.assign_sub(0.3 * tf.reduce_mean((weight - slope) * x * x))

        step = tf.function(lambda: strategy.run(learn))
        for _ in range(steps):
            step()
        return {"slope": weight.numpy(), "workers": strategy.num_replicas_in_sync}

    @task
    def report(fitted: dict) -> None:
        print(f"{fitted['workers']} workers have found a slope of {fitted['slope']:.3f}.")

    report(fit(3.0))
