"""Run a script's first imports while the agent stages its input and meets its peers, and then wait for the agent.

Importing TensorFlow takes seconds, and needs neither. No other line of the script runs before the agent is ready.
"""

from __future__ import annotations

import ast
import atexit
import gc
import json
import os
import sys
import traceback
from typing import Iterator

from .replica import Replica

# The descriptor of a pipe, to which the agent writes the remaining variables once it is ready.
_PIPE = "TFSUB_EARLY_START"
# Importing these reads none of the job's paths, and starts no TensorFlow runtime.
_LIBRARIES = {"tensorflow", "keras", "tf_keras", "numpy", "pandas", "scipy", "sklearn", "pyarrow", "h5py", "absl"}
_LIBRARIES |= {"matplotlib", "PIL", "yaml", "tqdm", "__future__"}
# Python lists its standard library only from 3.10 on.
_LIBRARIES |= set(getattr(sys, "stdlib_module_names", ["argparse", "json", "logging", "os", "pathlib", "sys", "time"]))


def import_and_wait() -> None:
    """Do the script's first imports, and wait until the agent releases this process."""
    with open(int(os.environ.pop(_PIPE)), "rb") as pipe:
        _run_first_statements(sys.argv[0])
        variables = pipe.read()
    if not variables:
        # The agent has given up, or has died.
        os._exit(1)
    os.environ.update(json.loads(variables))
    Replica.current().report(waited=True)


def _run_first_statements(script: str) -> None:
    """Run the statements, of which the script's own run will then find the imports done."""
    folder = os.path.dirname(os.path.realpath(script))
    sys.path.insert(0, folder)
    # A quarter of TensorFlow's import is garbage collection, which finds next to nothing there.
    gc.disable()
    try:
        for path, statement in first_statements(script, folder):
            code = compile(ast.Module([statement], []), os.path.abspath(path), "exec", dont_inherit=True)
            exec(code, {"__name__": "__main__", "os": os})
    except Exception as error:
        # As the script would fail. A second import of a half-imported library would hide the cause.
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.stdout.flush()
        os._exit(1)
    sys.path.remove(folder)
    # Later collections pass over the libraries' objects too, except the last, which runs their finalizers.
    gc.freeze()
    atexit.register(gc.unfreeze)
    gc.enable()


def first_statements(path: str, folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ast.stmt]]:
    """Yield the statements at a file's start that import a known library or set a variable to a constant.

    Each comes with its file, since the first of the script's own modules in `folder` is followed too.
    """
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        # Python itself reports that.
        return
    for statement in statements:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        packages = _packages_imported_by(statement)
        own = [name for name in packages if any(os.path.exists(f"{folder}/{name}{end}") for end in (".py", ""))]
        if own and len(packages) == 1 and own[0] not in above:
            yield from first_statements(f"{folder}/{own[0]}.py", folder, (*above, own[0]))
        if own or not (_LIBRARIES.issuperset(packages) if packages else _sets_variable(statement)):
            return
        yield path, statement


def _packages_imported_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [each.name.partition(".")[0] for each in statement.names]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return [statement.module.partition(".")[0]]
    return []


def _sets_variable(statement: ast.stmt) -> bool:
    """Tell whether a statement has the form `os.environ["NAME"] = "value"`, which may safely run twice."""
    if not (isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)):
        return False
    names = [getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(statement)]
    kinds = (ast.Assign, ast.Subscript, ast.Attribute, ast.Name, ast.Constant, ast.expr_context, ast.Index)
    is_plain = all(isinstance(node, kinds) for node in ast.walk(statement))
    is_item = isinstance(statement.targets[0], ast.Subscript)
    return is_plain and is_item and list(filter(None, names)) == ["environ", "os"]
