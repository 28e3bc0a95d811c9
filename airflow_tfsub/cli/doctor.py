"""`tfsub doctor`."""

import functools
from argparse import Namespace

from airflow_tfsub.cli.connections import connect, spark_server
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.maintenance.doctor import FAILED, run_checks, run_in_order
from airflow_tfsub.spark.checks import health_checks


def doctor(arguments: Namespace) -> None:
    if server := spark_server(arguments.conn):
        conn_type, run = "spark_connect", functools.partial(run_in_order, health_checks(server))
    else:
        cluster = connect(arguments.conn)
        conn_type, run = cluster.conn_type, functools.partial(run_checks, cluster)
    print(f'Connection "{arguments.conn}", of type {conn_type}:')
    failed = []
    with progress("Checking") as show:
        for result in run(lambda check: show(f"Checking {check}")):
            print(f"{result.outcome:8}{result.check:19} {result.text}", flush=True)
            if result.outcome == FAILED:
                failed.append(result.check)
    if failed:
        raise TfsubError(f"Jobs cannot run on this connection yet. Fix: {', '.join(failed)}.")
