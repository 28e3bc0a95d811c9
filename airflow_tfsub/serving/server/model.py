"""One loaded version of a model."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DataType
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from .errors import RequestError
from .tensors import read_inputs, write_outputs


class Model:
    def __init__(self, name: str, version: int, folder: str) -> None:
        self.name, self.version = name, version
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
            raise RequestError(f'Serving signature name: "{name}" not found in signature def')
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
            raise RequestError(f"{gist(error)} ({shapes})") from None
        except tf.errors.OpError as error:
            raise RequestError(
                gist(error), 429 if isinstance(error, tf.errors.ResourceExhaustedError) else 500
            ) from None
        return write_outputs({key: tensor.numpy() for key, tensor in outputs.items()}, rows="instances" in request)


def _describe(info: Any) -> dict[str, Any]:
    dims = [{"size": str(dim.size), "name": dim.name} for dim in info.tensor_shape.dim]
    shape = {"dim": dims, "unknown_rank": info.tensor_shape.unknown_rank}
    return {"dtype": DataType.Name(info.dtype), "tensor_shape": shape, "name": info.name}


def gist(error: Exception) -> str:
    """Without the stack that TensorFlow puts in front, which would show clients the server's paths."""
    text = str(getattr(error, "message", error))
    if text.startswith("Graph execution error"):
        text = text.rpartition("\n\n")[2]
    return " ".join(text.split())[:1000]
