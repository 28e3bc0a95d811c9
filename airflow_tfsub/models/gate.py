"""The gate: find reasons why a model may not replace the served one. Nothing here touches storage."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_tfsub.models.metrics import Metrics, shortest_decimal
from airflow_tfsub.models.saved_model import Signatures
from airflow_tfsub.models.summary import ModelSummary
from airflow_tfsub.spec.export import Threshold
from airflow_tfsub.spec.values import suggestion

# A metric on every slice, as in auc[*], or on every value of one column, as in auc[country=*].
_EVERY_SLICE = re.compile(r"(?P<start>[^\[]+\[(.+=)?)\*\]")


@dataclass(frozen=True)
class GatePolicy:
    """The conditions that a version had to meet. They are stored, since another version may be served before it."""

    require: dict[str, list[Threshold]] = field(default_factory=dict)
    check_signature: bool = False
    service: str | None = None
    compared: list[int] = field(default_factory=list)

    def conditions(self, new: ModelSummary, served: Sequence[ModelSummary]) -> dict[str, list[Threshold]]:
        """Return `require` with each slice that a `*` stands for. One on which no model has a value is passed over."""
        columns = [new.all_metrics, *map(new.metrics_of, served)]
        conditions: dict[str, list[Threshold]] = {}
        for name, thresholds in self.require.items():
            match = _EVERY_SLICE.fullmatch(name)
            slices = [each for each in new.all_metrics if match and each.startswith(match["start"])]
            defined = [each for each in slices if any(column.get(each) is not None for column in columns)]
            for each in defined or slices or [name]:
                conditions[each] = [*conditions.get(each, ()), *thresholds]
        return conditions

    def reasons(self, new: ModelSummary, served: Sequence[ModelSummary]) -> list[str]:
        compared = [(each, new.metrics_of(each)) for each in served]
        conditions = self.conditions(new, served).items()
        unmet = [reason for name, thresholds in conditions for reason in _unmet(name, thresholds, new, compared)]
        broken = [
            reason for each in served if self.check_signature for reason in signature_breaks(new.signatures, each)
        ]
        return list(dict.fromkeys([*unmet, *broken]))

    def again(self, new: ModelSummary, other: ModelSummary, service: str) -> list[str]:
        """Return the reasons against `new` next to a version that it has not yet been compared with."""
        applies = other.version not in self.compared and self.service in (None, service)
        return self.reasons(new, [other]) if applies else []


def _unmet(
    name: str, thresholds: Sequence[Threshold], new: ModelSummary, served: Sequence[tuple[ModelSummary, Metrics]]
) -> Iterator[str]:
    if name in new.absent_metrics or name not in new.all_metrics:
        yield _why_missing(name, new)
        return
    if (value := new.all_metrics[name]) is None:
        yield f"{name} is not a number and must be {' and '.join(map(str, thresholds))}."
        return
    for threshold in thresholds:
        if not threshold.relative and not threshold.holds(value):
            yield f"{name} is {value:.10g} and must be {threshold}."
        for other, metrics in served if threshold.relative else ():
            if (theirs := metrics.get(name)) is None:
                yield _why_not_compared(name, new, other)
            # A stored version may have a float32's full digits.
            elif not threshold.holds(shortest_decimal(value), shortest_decimal(theirs)):
                yield (
                    f"{name} is {value:.10g} and must be {threshold}, which is {threshold.bound(theirs):.10g}: version "
                    f"{other.version} has {theirs:.10g}{' on the same rows' * new.was_evaluated(name)}."
                )


def _why_missing(name: str, new: ModelSummary) -> str:
    if name in new.absent_metrics:
        return f'"{name}" is not known for this model. {new.absent_metrics[name]}'
    if "[" in name and name.endswith("]"):
        how = "Its metric must be in an evaluation's `metrics`, its column in `slices`, and its value in the data."
        return f'"{name}" was not measured. {how}'
    how = "Write TensorBoard events or a metrics.json to %log_dir%, or for a model given by path to its folder."
    return f'"{name}" was not reported. {suggestion(name, new.metrics) if new.metrics else how}'


def _why_not_compared(name: str, new: ModelSummary, other: ModelSummary) -> str:
    if new.evaluation and new.was_evaluated(name) and not new.evaluation.comparison_with(other.identity):
        return (
            f"Version {other.version} is served, and the evaluation has not scored it on the same rows. Clear the "
            "evaluation's task, which needs the same `name`, `service` and `conn_id` as the export."
        )
    return (
        f"{name} cannot be compared, since version {other.version}, which is served, has no number for it. "
        "Leave the comparison out until one that has is served."
    )


def signature_breaks(new: Signatures, served: ModelSummary) -> Iterator[str]:
    """Yield a reason for each signature that would fail for a client of the served version."""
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
    """Tell whether `wide` accepts every shape that `narrow` does. None is any shape, and -1 any size."""
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(a in (-1, b) for a, b in zip(wide, narrow, strict=True))
