import json
import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_tfsub.models import curves
from airflow_tfsub.models.metrics import format_metric
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.ui import charts


def test_a_long_curve_is_thinned_evenly_and_keeps_its_ends(tmp_path):
    (tmp_path / "metrics.json").write_text(json.dumps({"loss": list(range(1, 20_004))}))
    steps = [step for step, _ in curves.read_curves([(FileStore(), str(tmp_path))])["loss"]]
    gaps = {later - earlier for earlier, later in pairwise(steps[:-1])}
    assert (steps[0], steps[-1], len(gaps)) == (1, 20_003, 1)
    assert curves.MAX_POINTS / 2 <= len(steps) <= curves.MAX_POINTS


def test_a_restart_replaces_the_steps_that_come_again():
    curve = curves._Curve()
    for step, value in [(1, 9), (2, 8), (3, 7), (2, 5), (3, 4)]:
        curve.add(step, value)
    assert curve.points == [(1, 9), (2, 5), (3, 4)]


@given(st.lists(st.floats(), min_size=1, max_size=6))
def test_any_values_are_drawn_within_the_plot(values):
    chart = charts.chart("loss", [charts.Series("loss", list(enumerate(values)), "")])
    [(_, points)], labels = chart.lines, [label for _, label in chart.levels]
    assert (len(points), len(set(labels))) == (sum(map(math.isfinite, values)), len(labels))
    assert all(chart.left - 0.1 <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)


@given(st.floats(-1e6, 1e6), st.integers(0, 4))
def test_a_number_is_never_shown_as_a_round_one_that_it_is_not(value, decimals):
    shown, threshold = float(format_metric(value).replace(",", "")), round(value, decimals)
    assert shown == pytest.approx(value, rel=1e-5)
    if len(f"{threshold:.10g}".replace(".", "").strip("-0")) < 6 and value != pytest.approx(threshold, 1e-9, 0):
        assert (shown < threshold) == (value < threshold) != (shown > threshold)
