"""Check a command and its placeholders."""

from __future__ import annotations

import difflib
import re
import shlex

from airflow_tfsub.agent.command import PLACEHOLDERS
from airflow_tfsub.spec import values

Command = str | list[str]

# A lookahead, because in "%a%b%" the middle sign may close one word and open the next.
_BETWEEN_SIGNS = re.compile(r"(?=%([A-Za-z][A-Za-z0-9_-]{3,})%)")
_PYTHON = re.compile(r"python[0-9.]*")


def parse_command(value: object, known: tuple[str, ...] = PLACEHOLDERS) -> Command:
    if isinstance(value, list | tuple):
        arguments = [values.word(argument) for argument in value]
        if not arguments or not arguments[0].strip():
            raise ValueError('is empty. Write, for example, "python train.py".')
        for argument in arguments:
            check_placeholders(argument, known)
        return arguments
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'needs a shell line or a list, such as "python train.py", not {values.shown(value)}.')
    line = values.text(value)
    check_placeholders(line, known)
    return line


def check_placeholders(text: str, known: tuple[str, ...] = PLACEHOLDERS) -> None:
    """Refuse what was meant as a placeholder, and let `date +%Y%m%d` or "%05d_%s" be."""
    rest = re.sub(f"%({'|'.join(known)})%", " ", text)
    for word in _BETWEEN_SIGNS.findall(rest):
        near = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)
        if near:
            raise ValueError(f'"%{word}%" is not a placeholder. Did you mean "%{near[0]}%"?')
        if re.fullmatch(r"[a-z]{3,}(_[a-z]+)*_(path|dir|hosts)", word.lower()):
            listed = ", ".join(f"%{name}%" for name in known)
            raise ValueError(f'"%{word}%" is not a placeholder. Use one of: {listed}.')
    if unclosed := re.search(rf"%({'|'.join(known)})(?![%\w])", rest):
        raise ValueError(f'"{unclosed.group()}" lacks its closing sign. Write "{unclosed.group()}%".')


def uses(command: Command, placeholder: str) -> bool:
    return any(f"%{placeholder}%" in part for part in ([command] if isinstance(command, str) else command))


def script_of(command: Command) -> str | None:
    """The relative path that a command of the plain form `python [-u] script.py ...` runs."""
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        return None
    if not words or not _PYTHON.fullmatch(words[0]):
        return None
    script = next((word for word in words[1:] if word not in ("-u", "-B", "-O")), "")
    return script if re.fullmatch(r"\w[\w./-]*\.py|\./[\w./-]*\.py", script) else None
