"""Load and unload versions as TensorFlow Serving's model config file says, while requests go on."""

from __future__ import annotations

import json
import os
import re
import time
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DataType
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from .errors import Refusal
from .tensors import read_inputs, write_outputs


class Version:
    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, "saved_model.pb"), "rb") as file:
            graphs = SavedModel.FromString(file.read()).meta_graphs
        graph = next(graph for graph in graphs if "serve" in graph.meta_info_def.tags)
        self.signatures: dict[str, Any] = {
            name: {
                "inputs": {key: _describe(info) for key, info in signature.inputs.items()},
                "outputs": {key: _describe(info) for key, info in signature.outputs.items()},
                "method_name": signature.method_name,
                "defaults": {},
            }
            for name, signature in graph.signature_def.items()
        }
        # The signatures hold only weak references to the variables.
        self._model = tf.saved_model.load(folder, tags=list(graph.meta_info_def.tags))

    def predict(self, request: dict[str, Any]) -> dict[str, Any]:
        name = request.get("signature_name") or "serving_default"
        if name not in self._model.signatures:
            raise Refusal(f'Serving signature name: "{name}" not found in signature def')
        wanted = self.signatures[name]["inputs"]
        arrays = read_inputs(request, {key: info["dtype"] for key, info in wanted.items()})
        try:
            outputs = self._model.signatures[name](**{key: tf.constant(array) for key, array in arrays.items()})
        except (TypeError, ValueError, tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            shapes = "; ".join(
                f"{key} has shape {list(arrays[key].shape)} and is declared "
                f"{[int(dim['size']) for dim in info['tensor_shape']['dim']]}"
                for key, info in wanted.items()
            )
            raise Refusal(f"{_gist(error)} ({shapes})") from None
        return write_outputs({key: tensor.numpy() for key, tensor in outputs.items()}, rows="instances" in request)


class Models:
    """One model's versions. Only `follow` writes, and it swaps whole dicts, so readers need no lock."""

    def __init__(self) -> None:
        self.name = ""
        self.loaded: dict[int, Version] = {}
        self.states: dict[int, tuple[str, str]] = {}  # the state, and the error if there was one

    def follow(self, path: str) -> None:
        applied = ""
        wanted: list[int] = []
        while True:
            try:
                with open(path, encoding="utf-8") as file:
                    text = file.read()
            except OSError:
                text = applied
            if text != applied:
                applied, before = text, wanted
                self.name = _quoted(text, "name")
                wanted = [int(version) for version in re.findall(r"versions: (\d+)", text)]
                for version in set(wanted).difference(before):
                    self._load(version, os.path.join(_quoted(text, "base_path"), str(version)))
                for version in set(self.loaded).difference(wanted):
                    self.loaded = {number: model for number, model in self.loaded.items() if number != version}
                    self._set(version, "END")
            time.sleep(0.1)

    def _load(self, version: int, folder: str) -> None:
        self._set(version, "LOADING")
        try:
            self.loaded = {**self.loaded, version: Version(folder)}
        except Exception as error:
            self._set(version, "END", f"{type(error).__name__}: {_gist(error)}")
        else:
            self._set(version, "AVAILABLE")

    def _set(self, version: int, state: str, error: str = "") -> None:
        print(f"{self.name} version {version}: {state} {error}".strip(), flush=True)
        self.states = {**self.states, version: (state, error)}


def _quoted(config: str, key: str) -> str:
    return str(json.loads(re.findall(key + r': ("(?:[^"\\]|\\.)*")', config)[0]))


def _describe(info: Any) -> dict[str, Any]:
    dims = [{"size": str(dim.size), "name": dim.name} for dim in info.tensor_shape.dim]
    shape = {"dim": dims, "unknown_rank": info.tensor_shape.unknown_rank}
    return {"dtype": DataType.Name(info.dtype), "tensor_shape": shape, "name": info.name}


def _gist(error: Exception) -> str:
    """Without the stack that TensorFlow puts in front, which would show clients the server's paths."""
    text = str(getattr(error, "message", error))
    if text.startswith("Graph execution error"):
        text = text.rpartition("\n\n")[2]
    return " ".join(text.split())[:1000]
