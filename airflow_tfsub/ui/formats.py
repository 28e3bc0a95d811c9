"""Times and values as the pages show them."""

import json
from datetime import UTC, datetime

from markupsafe import Markup


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{seconds:.1f} s" if seconds < 10 else f"{rest} s"
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def moment(when: float | str, tag: str = "span") -> Markup:
    """Return an element with a time in UTC, which the page's script rewrites in the time zone of Airflow's UI."""
    parsed = (datetime.fromisoformat(when) if isinstance(when, str) else datetime.fromtimestamp(when)).astimezone(UTC)
    return Markup('<{0} data-time="{1}">{2} UTC</{0}>').format(tag, parsed.isoformat(), f"{parsed:%Y-%m-%d %H:%M}")


def value(given: object) -> str:
    """Return a hyperparameter as the script got it."""
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
