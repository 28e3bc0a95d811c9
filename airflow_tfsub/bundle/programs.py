"""Pack one of this package's own programs as a zipapp."""

from __future__ import annotations

import marshal
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from airflow_tfsub.bundle.shelf import Shelf, hash_files

_PACKAGE = Path(__file__).parent.parent
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)  # PEP 552's header for bytecode that is not compared with its source


def pack_program(shelf: Shelf, folder: str) -> str:
    """`folder` is a subpackage that has `main.main()` and only relative imports."""
    name = "tfsub_" + folder.rpartition("/")[2]
    modules = {f"{name}/{path.name}": path for path in (_PACKAGE / folder).glob("*.py")}
    files = {member: path.read_bytes() for member, path in modules.items()}
    files["__main__.py"] = f"from {name}.main import main\nraise SystemExit(main())\n".encode()
    uri = shelf.uri(hash_files(files) + ".pyz")
    if shelf.lacks(uri):
        # A zipapp's source is compiled anew at every start. Other versions of Python pass over this bytecode.
        shelf.put_files({**files, **{f"{member}c": _bytecode(path) for member, path in modules.items()}}, uri)
    return uri


def _bytecode(path: Path) -> bytes:
    return MAGIC_NUMBER + _UNCHECKED + marshal.dumps(SourceFileLoader(path.stem, str(path)).get_code(path.stem))
