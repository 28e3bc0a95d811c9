"""Why a model may not take the place of the one in service. Nothing here touches storage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_tfsub.models.metrics import Metrics
from airflow_tfsub.models.saved_model import Signatures
from airflow_tfsub.spec.export import Threshold
from airflow_tfsub.spec.values import suggestion

Require = Mapping[str, Sequence[Threshold]]
METRICS_SHOWN = 40


@dataclass(frozen=True)
class Served:
    version: int
    metrics: Metrics
    signatures: Signatures


@dataclass(frozen=True)
class Terms:
    """What a version had to meet beside those in service. Another may get there before it does."""

    require: dict[str, list[Threshold]] = field(default_factory=dict)
    check_signature: bool = False
    service: str | None = None
    compared: list[int] = field(default_factory=list)

    def reasons(self, new: Served, served: Sequence[Served]) -> list[str]:
        broken = [reason for each in served if self.check_signature for reason in breaks(new.signatures, each)]
        return [*unmet(self.require, new.metrics, served), *broken]

    def again(self, new: Served, other: Served, service: str) -> list[str]:
        return (
            self.reasons(new, [other]) if other.version not in self.compared and self.service in (None, service) else []
        )


def unmet(require: Require, metrics: Metrics, served: Sequence[Served]) -> Iterator[str]:
    for name, thresholds in require.items():
        value = metrics.get(name)
        if name not in metrics:
            how = "Write TensorBoard events or a metrics.json to %log_dir%, or for a model given by path to its folder."
            yield f'"{name}" was not reported. {suggestion(name, metrics) if metrics else how}'
        elif value is None:
            yield f"{name} is not a number and must be {' and '.join(map(str, thresholds))}."
        else:
            for threshold in thresholds:
                yield from _unmet(name, value, threshold, served)


def _unmet(name: str, value: float, threshold: Threshold, served: Sequence[Served]) -> Iterator[str]:
    if not threshold.relative and not threshold.holds(value):
        yield f"{name} is {value:.10g} and must be {threshold}."
    for other in served if threshold.relative else ():
        theirs = other.metrics.get(name)
        if theirs is None:
            yield (
                f"{name} cannot be compared, since version {other.version}, which is served, has no number for it. "
                "Leave the comparison out until one that has is served."
            )
        elif not threshold.holds(value, theirs):
            yield (
                f"{name} is {value:.10g} and must be {threshold}, which is {threshold.bound(theirs):.10g}: version "
                f"{other.version} has {theirs:.10g}."
            )


def breaks(new: Signatures, served: Served) -> Iterator[str]:
    """What would fail for a client of the served version."""
    for name, old in served.signatures.items():
        problems = list(_breaks(new[name], old)) if name in new else ["it is gone"]
        if problems:
            yield (
                f'The signature "{name}" no longer fits clients of version {served.version}: {"; ".join(problems)}. '
                "If they are ready for that, pass check_signature=False."
            )


def _breaks(new: Mapping[str, Any], old: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(new["inputs"].keys() - old["inputs"].keys()):
        yield f"it needs a further input, {key}"
    if len(old["outputs"]) == 1 and len(new["outputs"]) > 1:
        yield "a lone output comes without its name, and now there are several"
    for side in ("inputs", "outputs"):
        for key, was in old[side].items():
            now, what = new[side].get(key), f"the {side[:-1]} {key}"
            if now is None:
                yield f"{what} is gone"
            elif now["dtype"] != was["dtype"]:
                yield f"{what} was {was['dtype']} and is {now['dtype']}"
            elif not (_covers(now["shape"], was["shape"]) if side == "inputs" else _covers(was["shape"], now["shape"])):
                yield f"{what} had the shape {was['shape']} and has {now['shape']}"


def _covers(wide: list[int] | None, narrow: list[int] | None) -> bool:
    """None is any shape, and -1 any size."""
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(a in (-1, b) for a, b in zip(wide, narrow, strict=True))


def side_by_side(require: Require, metrics: Metrics, served: Sequence[Served]) -> list[str]:
    """A table's lines, with the required metrics first."""
    columns = {"new": metrics, **{f"served (version {each.version})": each.metrics for each in served}}
    others = sorted({name for column in columns.values() for name in column} - set(require))
    rows = [["metric", *columns, "required"]]
    for name in [*require, *others[:METRICS_SHOWN]]:
        cells = (_shown(column, name) for column in columns.values())
        rows.append([name, *cells, ", ".join(map(str, require.get(name, ())))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shown(metrics: Metrics, name: str) -> str:
    value = metrics.get(name)
    return "-" if name not in metrics else "NaN" if value is None else f"{value:.6g}"
