"""Install the training support as Python starts, and run the `sitecustomize` that this one has hidden."""

import importlib
import importlib.util
import os
import sys
import types

_FOLDER = os.path.dirname(__file__)

sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _FOLDER]
_is_supported = sys.version_info >= (3, 8) and "TFSUB_TRAINING" in os.environ
if _is_supported:
    sys.modules["tfsub_training"] = types.ModuleType("tfsub_training")
    sys.modules["tfsub_training"].__path__ = [_FOLDER]
    importlib.import_module("tfsub_training.hooks").install()

_ours = sys.modules.pop(__name__)
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault(__name__, _ours)
    if _is_supported and "TFSUB_EARLY_START" in os.environ:
        importlib.import_module("tfsub_training.early_start").import_and_wait()
