"""TensorFlow Serving's REST routes: status, metadata and predict."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

from .errors import Refusal
from .models import Models, Version
from .tensors import parse_request

_MODEL = r"/v1/models(?:/(?P<name>[^/:]+))?(?:/versions/(?P<version>\d{1,18})|/labels/(?P<label>[^/:]+))?"
_ROUTES = {
    "GET": re.compile(_MODEL + r"(?:/(?P<verb>metadata))?", re.IGNORECASE),
    "POST": re.compile(_MODEL + r":(?P<verb>predict|classify|regress)", re.IGNORECASE),
}


def answer(models: Models, method: str, path: str, body: bytes) -> dict[str, Any]:
    route = _ROUTES[method].fullmatch(path.partition("?")[0]) if method in _ROUTES else None
    if not route:
        raise Refusal(f"Malformed request: {method} {path}")
    if not route["name"]:
        raise Refusal("Missing model name in request.")
    if route["label"]:
        raise Refusal(f"Unrecognized servable version label: {unquote(route['label'])}")
    name, verb = unquote(route["name"]), (route["verb"] or "status").lower()
    version = int(route["version"]) if route["version"] else None
    if verb == "status":
        return _status(models, name, version)
    number, model = _find(models, name, version)
    if verb == "predict":
        return model.predict(parse_request(body))
    if verb == "metadata":
        return {
            "model_spec": {"name": name, "signature_name": "", "version": str(number)},
            "metadata": {"signature_def": {"signature_def": model.signatures}},
        }
    raise Refusal(f"The built-in server has no :{verb}. Use :predict, or install TensorFlow Serving.", 501)


def _status(models: Models, name: str, version: int | None) -> dict[str, Any]:
    states = models.states if name == models.name else {}
    if version is not None and version not in states:
        raise Refusal(f"Could not find version {version} of model {name}", 404)
    if not states:
        raise Refusal(f"Could not find any versions of model {name}", 404)
    return {
        "model_version_status": [
            {
                "version": str(number),
                "state": state,
                "status": {"error_code": "UNKNOWN" if error else "OK", "error_message": error},
            }
            for number, (state, error) in sorted(states.items(), reverse=True)
            if version in (None, number)
        ]
    }


def _find(models: Models, name: str, version: int | None) -> tuple[int, Version]:
    loaded = models.loaded if name == models.name else {}
    number = max(loaded, default=-1) if version is None else version
    if number not in loaded:
        asked = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        raise Refusal(f"Servable not found for request: {asked}", 404)
    return number, loaded[number]
