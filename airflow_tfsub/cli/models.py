"""`tfsub models`."""

import collections
import json
import sys
from argparse import Namespace

from airflow_tfsub.cli.connections import connect
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.cli.tables import Row, print_table
from airflow_tfsub.errors import SpecError
from airflow_tfsub.models.metrics import format_metric
from airflow_tfsub.models.repository import Repository
from airflow_tfsub.release.catalogue import Catalogue, CatalogueEntry
from airflow_tfsub.spec.values import suggestion

METRICS_SHOWN = 4
VERSIONS_SHOWN = 20


def models(arguments: Namespace) -> None:
    cluster = connect(arguments.conn)
    workspace, newest = cluster.workspace, None if arguments.all or arguments.json else VERSIONS_SHOWN
    names = Repository(workspace).names()
    if arguments.name not in (None, *names):
        hint = suggestion(arguments.name, names) if names else "Check --conn."
        raise SpecError(f'There is no model "{arguments.name}" in {workspace.models}. {hint}')
    with progress(f"Reading {workspace.models}"):
        catalogue = Catalogue(cluster)
        entries = [each for name in names if arguments.name in (None, name) for each in catalogue.entries(name, newest)]
    for problem in [*catalogue.problems, *(entry.damage for entry in entries if entry.damage)]:
        print(f"tfsub: {problem}", file=sys.stderr)
    if arguments.json:
        print(json.dumps([entry.to_json() for entry in entries], indent=2))
    elif entries:
        _print_entries(entries, newest)
    else:
        print(f"There are no models in {workspace.models}.")


def _print_entries(entries: list[CatalogueEntry], newest: int | None) -> None:
    print_table("model", [_table_row(entry) for entry in entries])
    for entry in entries:
        if entry.manifest and entry.manifest.reasons:
            print(f"\n{entry.uri} was rejected:", *entry.manifest.reasons, sep="\n  ")
    counts = collections.Counter((entry.name, entry.version is None) for entry in entries)
    if newest and max(counts.values()) >= newest:
        print(f"\nThese are each model's newest {newest} versions, and those in use. --all lists every one.")


def _table_row(entry: CatalogueEntry) -> Row:
    facts = entry.to_json()
    run, metrics = facts["run"] or {}, facts["metrics"] or {}
    # Those that the gate has checked come first.
    names = [name for name in dict.fromkeys([*facts["require"], *metrics]) if name in metrics]
    values = [f"{name}={format_metric(metrics[name])}" for name in names[:METRICS_SHOWN]]
    states = ["damaged"] * bool(entry.damage) + ["rejected"] * bool(facts["reasons"])
    return {
        "name": entry.name,
        "version": entry.version,
        "state": "; ".join([*states, *(" ".join(use) for use in entry.uses)]),
        "exported": (facts["exported_at"] or "")[:19],
        "metrics": values + ["..."] * (len(names) > METRICS_SHOWN),
        "origin": f"{run['dag_id']}.{run['task_id']} {run['run_id']}" if run.get("dag_id") else facts["source"],
    }
