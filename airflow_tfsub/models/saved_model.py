"""Check that a folder is a whole SavedModel, and read its signatures, without TensorFlow."""

from __future__ import annotations

import functools
from typing import Any

from airflow_tfsub.agent.store import Source, join
from airflow_tfsub.agent.tensor_bundle import data_files
from airflow_tfsub.errors import ModelError

GRAPH = "saved_model.pb"
_HOW = "Write it with model.export(folder) or tf.saved_model.save(model, folder)."
_OTHERS = 'A checkpoint needs a `command` that converts it, and another framework\'s model format="files".'

# By signature, its "inputs" and "outputs"; by tensor, its "dtype" and "shape".
Signatures = dict[str, dict[str, dict[str, dict[str, Any]]]]


def find_model(store: Source, uri: str) -> str:
    """`uri` itself or, as many scripts add a level, its highest numbered or only subfolder that holds a model."""
    if store.stat(join(uri, GRAPH)):
        return uri
    found = store.stat(uri)
    if found is None:
        raise ModelError(f"model: {uri} does not exist.")
    entries = store.entries(uri) if found.is_folder else []
    inner = [entry.name for entry in entries if entry.is_folder and store.stat(join(uri, entry.name, GRAPH))]
    if inner and all(name.isdecimal() for name in inner):
        return join(uri, max(inner, key=int))
    if len(inner) == 1:
        return join(uri, inner[0])
    if inner:
        raise ModelError(f"model: {uri} holds several SavedModels ({', '.join(inner)}). Pass the path of one.")
    held = f"holds {', '.join(entry.name for entry in entries[:8]) or 'nothing'}" if found.is_folder else "is a file"
    raise ModelError(f"model: {uri} is not a SavedModel: it {held}, and no {GRAPH}. {_HOW} {_OTHERS}")


def check_model(store: Source, uri: str) -> Signatures:
    from google.protobuf.message import DecodeError

    try:
        graphs = _envelope().FromString(store.read(join(uri, GRAPH))).meta_graphs
    except DecodeError:
        graphs = []
    if not graphs:
        raise ModelError(f"model: {join(uri, GRAPH)} is damaged or cut short. Export the model again.")
    graph = next((graph for graph in graphs if "serve" in graph.meta_info_def.tags), None)
    if graph is None:
        raise ModelError(f'model: {uri} has no graph with the tag "serve", which is the one that servers load. {_HOW}')
    signatures = {
        name: {"inputs": _tensors(signature.inputs), "outputs": _tensors(signature.outputs)}
        for name, signature in sorted(graph.signature_def.items())
        if not name.startswith("__")
    }
    if not signatures:
        raise ModelError(
            f"model: {uri} has no signature, so a server could not call it. Use model.export(folder), or pass "
            "signatures= to tf.saved_model.save."
        )
    if graph.HasField("saver_def"):
        _check_variables(store, join(uri, "variables", "variables"))
    for asset in graph.asset_file_def:
        if not store.stat(join(uri, "assets", asset.filename)):
            raise ModelError(f"model: {uri} lacks its asset {asset.filename}. Export the model again.")
    return signatures


def _check_variables(store: Source, prefix: str) -> None:
    cure = "The save did not finish. Under MultiWorkerMirroredStrategy every worker must save a compiled model."
    try:
        needed = data_files(store.read(prefix + ".index"))
    except FileNotFoundError:
        raise ModelError(f"model: {prefix}.index is missing. {cure}") from None
    except ValueError as error:
        raise ModelError(f"model: {prefix}.index: {error}. {cure}") from None
    for suffix, size in needed.items():
        found = store.stat(prefix + suffix)
        if found is None or found.size < size:
            problem = f"has {found.size:,} of {size:,} bytes" if found else "is missing"
            raise ModelError(f"model: {prefix}{suffix} {problem}. {cure}")


def _tensors(infos: Any) -> dict[str, dict[str, Any]]:
    from tensorboard.compat.proto.types_pb2 import DataType

    def shape(info: Any) -> list[int] | None:
        return None if info.tensor_shape.unknown_rank else [dim.size for dim in info.tensor_shape.dim]

    return {name: {"dtype": DataType.Name(info.dtype), "shape": shape(info)} for name, info in sorted(infos.items())}


@functools.cache
def _envelope() -> Any:
    """tensorboard ships the MetaGraphDef message, but not the SavedModel that wraps a list of them as field 2."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

    inner, field = MetaGraphDef.DESCRIPTOR, descriptor_pb2.FieldDescriptorProto
    graphs = field(
        name="meta_graphs",
        number=2,
        label=field.LABEL_REPEATED,
        type=field.TYPE_MESSAGE,
        type_name=f".{inner.full_name}",
    )
    pool = descriptor_pool.Default()
    pool.Add(
        descriptor_pb2.FileDescriptorProto(
            name="airflow_tfsub/saved_model.proto",
            package="airflow_tfsub",
            dependency=[inner.file.name],
            message_type=[descriptor_pb2.DescriptorProto(name="SavedModel", field=[graphs])],
        )
    )
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("airflow_tfsub.SavedModel"))
