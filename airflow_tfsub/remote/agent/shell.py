"""Turn a job's command and its placeholders' values into an argument list."""

from __future__ import annotations

import re
import shutil
import subprocess

from airflow_tfsub.remote.protocol.errors import PermanentAgentError
from airflow_tfsub.remote.protocol.placeholders import PERCENT, PLACEHOLDER_PATTERN, PLACEHOLDERS, fill, variable

_TOKEN = re.compile(PLACEHOLDER_PATTERN.pattern + r"|\$\(|.", re.DOTALL)
_PLAIN = re.compile(r"[A-Za-z0-9_@+=:,./-]+")


def arguments(command: str | list[str], values: dict[str, str]) -> list[str]:
    """Return the argv to execute. A shell line reads some values from their `variable`s, which the caller must set."""
    if not isinstance(command, str):
        return [fill(argument, values) for argument in command]
    line, has_pipe = _shell_line(command, values)
    return [*_shell(has_pipe), "-c", line]


def _shell(has_pipe: bool) -> list[str]:
    """Return a shell under which neither `python train.py | tee log` nor `python train.py; echo done` hides a crash."""
    bash = shutil.which("bash")
    strict = [bash or "/bin/sh", "-e", "-o", "pipefail"]
    if bash or subprocess.run([*strict, "-c", ":"], capture_output=True).returncode == 0:
        return strict
    if has_pipe:
        raise PermanentAgentError(
            "command: it has a pipe, in which a crash would pass for success, since there is no bash here and sh has "
            "no pipefail. Add bash to the image or node, or leave the pipe out: the log keeps all output."
        )
    return ["/bin/sh", "-e"]


def _shell_line(line: str, values: dict[str, str]) -> tuple[str, bool]:
    """Return the line with each value put in as one word however it was quoted, and whether the line has a pipe."""
    pieces: list[str] = []
    quotes = [""]  # the open quote at each depth of $( )
    escaped = in_comment = has_pipe = in_backticks = False
    for match in _TOKEN.finditer(line):
        token, name, quote = match.group(), match.group(1), quotes[-1]
        starts_word = not escaped and (not pieces or pieces[-1] in (*" \t\n;&|(", "$("))
        in_comment = token != "\n" and (in_comment or (token == "#" and not quote and starts_word))
        if in_comment:
            # An apostrophe in it opens no quote.
            continue
        token = "%" if name == PERCENT else token
        if name not in PLACEHOLDERS and name not in values:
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
        elif token == "`" and quote != "'":
            in_backticks = not in_backticks
        elif token == "|" and (not quote or in_backticks):
            before, after = line[match.start() - 1 : match.start()], line[match.end() : match.end() + 1]
            has_pipe = has_pipe or (before not in ("|", ">") and after != "|")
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
    return "".join(pieces), has_pipe
