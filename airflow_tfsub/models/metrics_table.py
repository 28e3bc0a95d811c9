"""The table in a task's log that sets a model's metrics beside the served versions'."""

from collections.abc import Mapping, Sequence

from airflow_tfsub.models.metrics import Metrics, format_metric
from airflow_tfsub.models.summary import ModelSummary

METRICS_SHOWN = 40


def side_by_side(
    require: Mapping[str, Sequence[object]], new: ModelSummary, served: Sequence[ModelSummary]
) -> list[str]:
    """Return the table's lines, with the required metrics first. A column that is empty throughout is left out."""
    theirs = [new.metrics_of(each) for each in served]
    others = {name for column in (new.all_metrics, *theirs) for name in column} - set(require)
    names = [*require, *sorted(others, key=lambda name: ("[" in name, name))[:METRICS_SHOWN]]
    columns = [["metric", *names], ["new", *(_shown(new.all_metrics, name) for name in names)]]
    for each, metrics in zip(served, theirs, strict=True):
        columns.append([f"served (version {each.version})", *(_shown(metrics, name) for name in names)])
        columns.append(["new - served (95%)", *_intervals(names, new, each)])
    columns.append(["required", *(", ".join(map(str, require.get(name, ()))) for name in names)])
    columns.append(["measured on", *_origins(names, new, served)])
    # A slice's value is the user's data, and may hold a line break.
    shown = [[" ".join(cell.split()) for cell in column] for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in shown]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*shown, strict=True)]


def _shown(metrics: Metrics, name: str) -> str:
    return format_metric(metrics[name]) if name in metrics else "-"


def _intervals(names: list[str], new: ModelSummary, served: ModelSummary) -> list[str]:
    comparison = new.evaluation and new.evaluation.comparison_with(served.identity)
    named = comparison.by_name() if comparison else {}
    intervals = {name: scores.intervals.get(metric) for name, (metric, scores) in named.items()}
    return [" to ".join(f"{end:+.3g}" for end in intervals.get(name) or ()) for name in names]


def _origins(names: list[str], new: ModelSummary, served: Sequence[ModelSummary]) -> list[str]:
    named = new.evaluation.comparisons[0].by_name() if new.evaluation else {}

    def origin(name: str) -> str:
        if new.evaluation and name in named:
            return f"{named[name][1].rows:,} rows of {new.evaluation.data}"
        models = {"new": new, **{f"version {each.version}": each for each in served}}
        return "; ".join(f"{title}: {each.measured_on(name)}" for title, each in models.items() if name in each.metrics)

    return list(map(origin, names))
