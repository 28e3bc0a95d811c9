"""Stores the latest figure of each benchmark, and draws the table and the chart of docs/benchmarks.md from them.

`python -m benchmarks.figures` draws both again without measuring.
"""

import json
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import ROOT

STORED = ROOT / "benchmarks" / "figures.json"
PAGE, CHART = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "benchmarks.svg"
TABLE = re.compile(r"(?m)^\| Benchmark \|.*\n(?:\|.*\n)+")
# The chart, in pixels. A bar that is as long as its target reaches the line.
ROW, BARS_START, TARGET_WIDTH, WIDTH = 18, 540, 150, 900


class Figure(NamedTuple):
    """One result of a benchmark. Lower is better, and the target is the most that is allowed."""

    value: float
    unit: str
    target: float

    @property
    def missed(self) -> bool:
        return self.value > self.target

    @property
    def text(self) -> str:
        return f"{self.value:,g}" if self.value else "under 0.001"


def store(benchmark: str, figures: list[Figure]) -> None:
    """Replace the stored figures of one benchmark, and draw the docs again."""
    stored = json.loads(STORED.read_text())
    stored[benchmark] = [each._replace(value=round(each.value, 3))._asdict() for each in figures]
    STORED.write_text(json.dumps(stored, indent=1) + "\n")
    write_docs()


def generated() -> dict[Path, str]:
    """Return the page and the chart as they are with the stored figures."""
    rows = [(name, Figure(**each)) for name, figures in json.loads(STORED.read_text()).items() for each in figures]
    return {PAGE: TABLE.sub(_table(rows), PAGE.read_text()), CHART: _chart(rows)}


def write_docs() -> None:
    for path, text in generated().items():
        path.write_text(text)


def _table(rows: list[tuple[str, Figure]]) -> str:
    lines = ["| Benchmark | Figure | Target | |", "| --- | --- | --- | --- |"]
    for name, figure in rows:
        verdict = "**missed**" if figure.missed else "met"
        lines.append(f"| `{name}` | {figure.text} {figure.unit} | {figure.target:,g} | {verdict} |")
    return "\n".join(lines) + "\n"


def _chart(rows: list[tuple[str, Figure]]) -> str:
    height, line = ROW * (len(rows) + 2), BARS_START + TARGET_WIDTH
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-size="11">',
        "<style>text { font-family: sans-serif }</style>",
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{line}" y="{ROW - 4}" text-anchor="middle">target</text>',
    ]
    for number, (name, figure) in enumerate(rows, start=1):
        top, color = ROW * number + 4, "#d55e00" if figure.missed else "#0072b2"
        length = min(round(TARGET_WIDTH * figure.value / figure.target), WIDTH - BARS_START)
        label = escape(f"{name}: {figure.text} {figure.unit}")
        parts.append(f'<text x="{BARS_START - 8}" y="{top + 10}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{BARS_START}" y="{top}" width="{length}" height="{ROW - 6}" fill="{color}"/>')
    parts.append(f'<path d="M{line} {ROW}V{height - ROW // 2}" stroke="black"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    write_docs()
