"""Turn a job's command and its placeholders' values into an argument list."""

from __future__ import annotations

import re
import shutil

PATHS = ("input_path", "output_path", "checkpoint_path", "saved_model_path", "log_dir")
PLACEHOLDERS = (*PATHS, "job_name", "task_index", "num_workers", "ps_hosts", "worker_hosts")
SERVING = ("model_name", "model_version", "model_path", "host", "port")

_PLACEHOLDER = re.compile("%(" + "|".join(PLACEHOLDERS + SERVING) + ")%")
_TOKEN = re.compile(_PLACEHOLDER.pattern + r"|\$\(|.", re.DOTALL)
_PLAIN = re.compile(r"[A-Za-z0-9_@+=:,./-]+")


def variable(placeholder: str) -> str:
    return "TFSUB_" + placeholder.upper()


def fill(text: str, values: dict[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: _value(match, values), text)


def serving_values(name: str, version: int, folder: str, host: str, port: int) -> dict[str, str]:
    return dict(zip(SERVING, (name, str(version), folder, host, str(port))))


def serving_env(env: dict[str, str], values: dict[str, str]) -> dict[str, str]:
    own = {variable(name): value for name, value in values.items()}
    return {**{name: fill(value, values) for name, value in env.items()}, **own}


def arguments(command: str | list[str], values: dict[str, str]) -> list[str]:
    """What to execute. A shell line reads some values from their `variable`s, which the caller must set."""
    if not isinstance(command, str):
        return [fill(argument, values) for argument in command]
    bash = shutil.which("bash")
    # Without these options `python train.py | tee log` and `python train.py; echo done` would hide a crash.
    shell = [bash, "-e", "-o", "pipefail"] if bash else ["/bin/sh", "-e"]
    return [*shell, "-c", _shell_line(command, values)]


def _value(match: re.Match[str], values: dict[str, str]) -> str:
    """In a job, a service's placeholder is plain text."""
    return values.get(match.group(1), match.group() if match.group(1) in SERVING else "")


def _shell_line(line: str, values: dict[str, str]) -> str:
    """Put the values in so that each stays one piece of text, however the author quoted its placeholder."""
    pieces: list[str] = []
    quotes = [""]  # the open quote at each depth of $( )
    escaped = in_comment = False
    for match in _TOKEN.finditer(line):
        token, name, quote = match.group(), match.group(1), quotes[-1]
        starts_word = not escaped and (not pieces or pieces[-1] in (*" \t\n;&|(", "$("))
        in_comment = token != "\n" and (in_comment or (token == "#" and not quote and starts_word))
        if in_comment:
            # An apostrophe in it opens no quote.
            continue
        if name in SERVING and name not in values:
            name = None
        if name:
            value = values.get(name, "")
            # A value that needs quoting is never parsed by the shell at all: it comes from a variable.
            reference = "${" + variable(name) + "}"
            token = {"": f'"{reference}"', '"': reference, "'": f"'\"{reference}\"'"}[quote]
            joins_a_name = re.search(r"\$\w*$", "".join(pieces))
            token = value if _PLAIN.fullmatch(value) and not joins_a_name else token
            if escaped:
                pieces.pop()
        elif escaped:
            pass
        elif token == quote:
            quotes[-1] = ""
        elif token in ("'", '"') and not quote:
            quotes[-1] = token
        elif token in ("$(", "(") and quote != "'" and (token == "$(" or not quote):
            quotes.append("")
        elif token == ")" and not quote and len(quotes) > 1:
            quotes.pop()
        # Joined to its backslash, an escaped space does not end a word.
        pieces.append(pieces.pop() + token if escaped and not name else token)
        escaped = token == "\\" and not escaped and quote != "'"
    return "".join(pieces)
