"""The geometry of a line chart. A template draws it as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from airflow_tfsub.models.metrics import format_metric

# The plot within a picture of 380 by 170. Its left edge depends on the labels.
RIGHT, TOP, BOTTOM = 370, 10, 146
# No character of a label is wider, in the picture's units.
CHARACTER_WIDTH, LABEL_GAP = 7.2, 6
MAX_CHARTS = 24

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One line or set of dots, with what the legend says of it."""

    name: str
    points: Sequence[Point]
    tone: str  # the CSS class that gives its colour
    bold: float | None = None  # the figure beside its name
    is_joined: bool = True


@dataclass(frozen=True)
class Chart:
    """A chart in the picture's coordinates."""

    title: str
    left: float
    lines: list[tuple[Series, list[Point]]]
    levels: list[tuple[float, str]]  # the height and the label of each
    ends: tuple[float, float]  # the least and the greatest x


def chart(title: str, series: Sequence[Series]) -> Chart:
    """Lay out a chart. Values that are not finite are not drawn."""
    finite = [[point for point in each.points if math.isfinite(point[1])] for each in series]
    xs = [x for each in series for x, _ in each.points]
    ys = [y for points in finite for _, y in points] or [0]
    labels = _labels(sorted({min(ys), min(ys) / 2 + max(ys) / 2, max(ys)}))
    left = CHARACTER_WIDTH * max(map(len, labels.values())) + LABEL_GAP
    across, up = _scale(min(xs), max(xs), left, RIGHT), _scale(min(ys), max(ys), BOTTOM, TOP)
    lines = [(each, [(across(x), up(y)) for x, y in points]) for each, points in zip(series, finite, strict=True)]
    return Chart(title, left, lines, [(up(y), label) for y, label in labels.items()], (min(xs), max(xs)))


def _labels(levels: list[float]) -> dict[float, str]:
    """Return each level's label, with as many digits as it takes to tell them apart."""
    choices = ({level: format_metric(level, digits) for level in levels} for digits in range(4, 18))
    return next(labels for labels in choices if len(set(labels.values())) == len(levels))


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    # Halve first, since a diverging loss can get close enough to the largest float to overflow.
    span = high / 2 - low / 2
    return lambda value: round(start + (end - start) * ((value / 2 - low / 2) / span if span else 0.5), 1)
