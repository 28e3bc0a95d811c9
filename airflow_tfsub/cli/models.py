"""`tfsub models`."""

import collections
import json
from argparse import Namespace

from airflow_tfsub.cli.connections import connect
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.cli.tables import Row, print_table
from airflow_tfsub.errors import SpecError
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.usage import catalogue
from airflow_tfsub.spec.values import suggestion

METRICS_SHOWN = 4
VERSIONS_SHOWN = 20


def models(arguments: Namespace) -> None:
    workspace = connect(arguments.conn).workspace
    names = Repository(workspace).names()
    if arguments.name not in (None, *names):
        hint = suggestion(arguments.name, names) if names else "Check --conn."
        raise SpecError(f'There is no model "{arguments.name}" in {workspace.models}. {hint}')
    with progress(f"Reading {workspace.models}"):
        newest = None if arguments.all or arguments.json else VERSIONS_SHOWN
        rows = [row for name in names if arguments.name in (None, name) for row in catalogue(workspace, name, newest)]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table("model", [_table_row(row) for row in rows])
        for row in filter(lambda row: row["reasons"], rows):
            print(f"\n{row['uri']} was rejected:", *row["reasons"], sep="\n  ")
        counts = collections.Counter((row["name"], row["version"] is None) for row in rows)
        if newest and max(counts.values()) >= newest:
            print(f"\nThese are each model's newest {newest} versions, and those in use. --all lists every one.")
    else:
        print(f"There are no models in {workspace.models}.")


def _table_row(row: Row) -> Row:
    uses = ("served_by", "rolling_out_to", "previous_of")
    roles = [f"{use.replace('_', ' ')} {', '.join(row[use])}" for use in uses if row[use]]
    run, metrics = row["run"] or {}, list((row["metrics"] or {}).items())
    values = [f"{name}={'NaN' if value is None else f'{value:.4g}'}" for name, value in metrics[:METRICS_SHOWN]]
    return {
        "name": row["name"],
        "version": row["version"],
        "state": "rejected" if row["reasons"] else "; ".join(roles),
        "exported": (row["exported_at"] or "")[:19],
        "metrics": values + ["..."] * (len(metrics) > METRICS_SHOWN),
        "origin": f"{run['dag_id']}.{run['task_id']} {run['run_id']}" if run.get("dag_id") else row["source"],
    }
