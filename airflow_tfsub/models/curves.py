"""Each of a script's metrics over its steps, thinned out so that any number of them fits in memory."""

import collections
import math
from collections.abc import Iterable

from airflow_tfsub.models.events import scalars
from airflow_tfsub.models.metrics import histories, own_files, shortest_decimal
from airflow_tfsub.remote.fs.store import ReadableStore

MAX_POINTS = 600

Point = tuple[int, float]


class _Curve:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._stride, self._count = 1, 0

    def add(self, step: int, value: float) -> None:
        """Add a point. A step that comes again, after a restart, replaces all points from there on."""
        if self._count % self._stride:
            # The newest point is always there, but only until the next.
            self.points.pop()
        while self.points and self.points[-1][0] >= step:
            self.points.pop()
        self.points.append((step, value))
        self._count += 1
        if len(self.points) == MAX_POINTS - 1 and not self._count % self._stride:
            self.points, self._stride, self._count = self.points[::2], self._stride * 2, 0


def read_curves(
    folders: Iterable[tuple[ReadableStore, str]], since: float = 0, until: float = math.inf
) -> dict[str, list[Point]]:
    """Read the files of a period in the attempts' log folders, given oldest first. Events win over a metrics.json."""
    curves, listed = collections.defaultdict[str, _Curve](_Curve), {}
    for store, uri in folders:
        files = [file for file in own_files(store, uri, since) if file.modified <= until]
        files.sort(key=lambda file: file.modified)
        for scalar in scalars(store, uri, files):
            curves[scalar.name].add(scalar.step, scalar.value)
        listed.update(histories(store, uri, files))
    for name in listed.keys() - curves.keys():
        for step, value in enumerate(listed[name], 1):
            curves[name].add(step, value)
    return {name: [(step, shortest_decimal(value)) for step, value in curves[name].points] for name in sorted(curves)}
