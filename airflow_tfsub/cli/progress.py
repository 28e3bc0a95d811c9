"""Show in a terminal that long work goes on. Where output is piped, nothing is added."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(text: str) -> Iterator[Callable[[str], object]]:
    """A line with a spinner and the time so far, below all that is printed. It yields what changes its text."""
    if not sys.stderr.isatty():
        yield str
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as line:
        task = line.add_task(text)
        yield lambda text: line.update(task, description=text)
