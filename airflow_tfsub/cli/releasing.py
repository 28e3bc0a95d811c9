"""`tfsub models`, `tfsub endpoints`, `tfsub rollback` and `tfsub stop`."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from typing import Any

from airflow_tfsub.agent.store import unique
from airflow_tfsub.cli.connections import connect
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.cli.tables import print_table
from airflow_tfsub.errors import ServiceFailed, SpecError
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.usage import catalogue
from airflow_tfsub.serving.rollouts import roll_back
from airflow_tfsub.serving.service import Service
from airflow_tfsub.spec.values import suggestion
from airflow_tfsub.spec.waits import ServiceChoice
from airflow_tfsub.training.outage import Outage

METRICS_SHOWN = 4


def models(arguments: Namespace) -> None:
    workspace = connect(arguments.conn).workspace
    names = Repository(workspace).names()
    if arguments.name not in (None, *names):
        cure = suggestion(arguments.name, names) if names else "Check --conn."
        raise SpecError(f'There is no model "{arguments.name}" in {workspace.models}. {cure}')
    with progress(f"Reading {workspace.models}"):
        rows = [row for name in names if arguments.name in (None, name) for row in catalogue(workspace, name)]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table("model", [_shown(row) for row in rows])
        for row in filter(lambda row: row["reasons"], rows):
            print(f"\n{row['uri']} was rejected:", *row["reasons"], sep="\n  ")
    else:
        print(f"There are no models in {workspace.models}.")


def endpoints(arguments: Namespace) -> None:
    status = _service(arguments).status()
    if arguments.json:
        print(json.dumps(status, indent=2))
    elif status["endpoints"]:
        print(*status["endpoints"], sep="\n")
    if not status["endpoints"]:
        raise ServiceFailed(f"Service {status['name']} is {status['status']}.")


def rollback(arguments: Namespace) -> None:
    version = ServiceChoice.parse({"name": arguments.name, "version": arguments.version}).version
    service, outage = _service(arguments), Outage()
    rollout = roll_back(service, version, unique())
    print(f"Taking service {service.name} to version {rollout.version}.", file=sys.stderr)
    try:
        with progress("Waiting for every replica to switch"):
            while not outage.ride_out(lambda: service.poll(rollout.id, rollout.version), print):
                time.sleep(service.site.poll_interval)
    except KeyboardInterrupt:
        service.abandon(rollout.id, "`tfsub rollback` was interrupted.")
        raise
    print(f"Service {service.name} serves version {rollout.version}.")


def stop(arguments: Namespace) -> None:
    service = _service(arguments)
    with progress(f"Stopping {service.name}"):
        service.stop()
    print(f"Service {arguments.name} is stopped.")


def _service(arguments: Namespace) -> Service:
    name = ServiceChoice.parse({"name": arguments.name}).name
    return Service(connect(arguments.conn), name)


def _shown(row: dict[str, Any]) -> dict[str, Any]:
    roles = [
        f"{role.replace('_', ' ')} {', '.join(row[role])}"
        for role in ("served_by", "rolling_out_to", "previous_of")
        if row[role]
    ]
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
