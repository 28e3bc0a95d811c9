"""Pack one of this package's own programs as a zipapp."""

from __future__ import annotations

from pathlib import Path

from airflow_tfsub.bundle.shelf import Shelf

_PACKAGE = Path(__file__).parent.parent


def pack_program(shelf: Shelf, folder: str) -> str:
    """`folder` is a subpackage that has `main.main()` and only relative imports."""
    name = "tfsub_" + folder.rpartition("/")[2]
    files = {f"{name}/{path.name}": path.read_bytes() for path in (_PACKAGE / folder).glob("*.py")}
    files["__main__.py"] = f"from {name}.main import main\nraise SystemExit(main())\n".encode()
    return shelf.pack(files, ".pyz")
