"""The placeholders that a command may use, such as %input_path%, and their environment variables."""

from __future__ import annotations

import json
import re

PATHS = ("input_path", "output_path", "checkpoint_path", "saved_model_path", "log_dir")
PLACEHOLDERS = (*PATHS, "warm_start_path", "job_name", "task_index", "num_workers", "ps_hosts", "worker_hosts")
SERVING = ("model_name", "model_version", "model_path", "host", "port")
# Each entry of these arguments has a placeholder too, as in %inputs.train%.
GROUPS, NAME_PATTERN = ("inputs", "hyperparameters"), "[A-Za-z0-9_-]+"
NAMED_PATTERN = rf"(?:{'|'.join(GROUPS)})\.{NAME_PATTERN}"
# It stands for a percent sign, so text in which each is replaced by it holds no other placeholder.
PERCENT = "percent"
PLACEHOLDER_PATTERN = re.compile("%(" + "|".join([*PLACEHOLDERS, *SERVING, NAMED_PATTERN, PERCENT]) + ")%")


def variable(placeholder: str) -> str:
    return "TFSUB_" + re.sub("[.-]", "_", placeholder.upper())


def fill(text: str, values: dict[str, str]) -> str:
    """Replace each placeholder with its value. One that belongs to another kind of command stays as plain text."""
    values = {**values, PERCENT: "%"}
    return PLACEHOLDER_PATTERN.sub(
        lambda match: values.get(match[1], "" if match[1] in PLACEHOLDERS else match[0]), text
    )


def is_input(path: str) -> bool:
    """Tell whether a script only reads the path with this placeholder."""
    return path in ("input_path", "warm_start_path") or path.startswith("inputs.")


def hyperparameter_values(hyperparameters: dict[str, object]) -> dict[str, str]:
    """Return each one's placeholder with its text, which is JSON unless the value is text itself."""
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in hyperparameters.items()}
    return {f"hyperparameters.{name}": text for name, text in texts.items()}


def serving_values(name: str, version: int, folder: str, host: str, port: int) -> dict[str, str]:
    return dict(zip(SERVING, (name, str(version), folder, host, str(port))))


def serving_env(env: dict[str, str], values: dict[str, str]) -> dict[str, str]:
    variables = {variable(name): value for name, value in values.items()}
    return {**{name: fill(value, values) for name, value in env.items()}, **variables}
