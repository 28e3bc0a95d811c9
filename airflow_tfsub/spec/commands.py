"""Check a command and its placeholders."""

import difflib
import re
import shlex

from airflow_tfsub.remote.protocol.placeholders import (
    GROUPS,
    NAME_PATTERN,
    NAMED_PATTERN,
    PERCENT,
    PLACEHOLDER_PATTERN,
    PLACEHOLDERS,
)
from airflow_tfsub.spec import values

Command = str | list[str]

# A lookahead, because in "%a%b%" the middle % may close one word and open the next.
_BETWEEN_PERCENTS = re.compile(r"(?=%([A-Za-z][A-Za-z0-9_-]{3,})%)")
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
    """Reject misspelt placeholders, but accept other uses of %, such as `date +%Y%m%d` or "%05d_%s"."""
    rest = re.sub(f"%({'|'.join(known)}|{NAMED_PATTERN}|{PERCENT})%", " ", text)
    for group, name in re.findall(rf"%([A-Za-z_]+)\.({NAME_PATTERN})%", rest):
        if near := difflib.get_close_matches(group.lower(), GROUPS, n=1, cutoff=0.7):
            raise ValueError(f'"%{group}.{name}%" is not a placeholder. Did you mean "%{near[0]}.{name}%"?')
    for word in _BETWEEN_PERCENTS.findall(rest):
        near = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)
        if near:
            raise ValueError(f'"%{word}%" is not a placeholder. Did you mean "%{near[0]}%"?')
        if re.fullmatch(r"[a-z]{3,}(_[a-z]+)*_(path|dir|hosts)", word.lower()):
            listed = ", ".join(f"%{name}%" for name in known)
            raise ValueError(f'"%{word}%" is not a placeholder. Use one of: {listed}.')
    if unclosed := re.search(rf"%({'|'.join(known)}|{NAMED_PATTERN})(?![%\w])", rest):
        raise ValueError(f'"{unclosed.group()}" lacks its closing sign. Write "{unclosed.group()}%".')


def uses(command: Command, placeholder: str) -> bool:
    parts = [command] if isinstance(command, str) else command
    return any(placeholder in PLACEHOLDER_PATTERN.findall(part) for part in parts)


def named_placeholders(command: Command) -> list[list[str]]:
    """Return the group and the name of each placeholder such as %inputs.train%."""
    parts = [command] if isinstance(command, str) else command
    return [name.split(".") for part in parts for name in PLACEHOLDER_PATTERN.findall(part) if "." in name]


def script_of(command: Command) -> str | None:
    """Return the script's relative path, if the command has the plain form `python [-u] script.py ...`."""
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        return None
    if not words or not _PYTHON.fullmatch(words[0]):
        return None
    script = next((word for word in words[1:] if word not in ("-u", "-B", "-O")), "")
    return script if re.fullmatch(r"\w[\w./-]*\.py|\./[\w./-]*\.py", script) else None
