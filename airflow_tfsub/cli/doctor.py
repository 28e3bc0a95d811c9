"""`tfsub doctor`."""

from __future__ import annotations

from argparse import Namespace

from airflow_tfsub.cli.connections import connect
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.errors import TfsubError
from airflow_tfsub.upkeep.doctor import FAILED, examine


def doctor(arguments: Namespace) -> None:
    site, failed = connect(arguments.conn), []
    print(f'Connection "{arguments.conn}", of type {site.conn_type}:')
    with progress("Checking") as show:
        for finding in examine(site, lambda check: show(f"Checking {check}")):
            print(f"{finding.outcome:8}{finding.check:14}{finding.text}", flush=True)
            if finding.outcome == FAILED:
                failed.append(finding.check)
    if failed:
        raise TfsubError(f"Jobs cannot run on this connection yet. Mend: {', '.join(failed)}.")
