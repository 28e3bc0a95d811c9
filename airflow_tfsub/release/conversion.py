"""The job that makes a SavedModel of a checkpoint or a Keras file, before it is exported."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow_tfsub.agent.store import Store, join, local_file
from airflow_tfsub.backends.site import Site
from airflow_tfsub.errors import ModelError
from airflow_tfsub.models.saved_model import GRAPH
from airflow_tfsub.release.export import check_publisher, metrics_of
from airflow_tfsub.storage.stores import Stores

# A .weights.h5 file has no model in it.
_KERAS_FILE = r".*(\.keras|(?<!\.weights)\.h5)"
_EXPORT_KERAS = f"""
import os, re, sys, tensorflow as tf
path, out = sys.argv[1:]
if os.path.isdir(path):
    [path] = [os.path.join(path, name) for name in os.listdir(path) if re.fullmatch({_KERAS_FILE!r}, name)]
tf.keras.models.load_model(path, compile=False).export(out)
"""
KERAS_COMMAND = ["python", "-c", _EXPORT_KERAS, "%input_path%", "%saved_model_path%"]


def source_of(model: object) -> object:
    """Of a training task's output, what it has saved, or else its checkpoints."""
    if not isinstance(model, Mapping):
        return model
    return model.get("saved_model_path") or model.get("uri") or model.get("checkpoint_path") or model


def is_keras(store: Store, uri: str) -> bool:
    """A Keras file, or a folder with just one and no SavedModel."""
    found = store.stat(uri)
    entries = store.entries(uri) if found and found.is_folder else [found] if found else []
    if sum(1 for each in entries if not each.is_folder and re.fullmatch(_KERAS_FILE, each.name)) != 1:
        return False
    return not any(file.name.rpartition("/")[2] == GRAPH for file in store.walk(uri))


def copy_folder(site: Site, task: str) -> str:
    return join(site.workspace.conversions, task)


def within_reach(site: Site, stores: Stores | None, uri: str, task: str) -> str:
    """Where the replicas can read it. What lies on another connection, or on this machine, is copied."""
    source = (stores or site.workspace.stores).store(uri, "model")
    if not (found := source.stat(uri)):
        raise ModelError(f"model: {uri} does not exist.")
    if stores is None and site.backend.stages(uri):
        return uri
    store, copy = site.workspace.store, join(copy_folder(site, task), found.name or "model")
    store.delete(copy)
    if found.is_folder:
        store.copy_tree(source, uri, copy)
    else:
        with local_file(source, uri) as path:
            store.upload(path, copy)
    return copy


def converted(model: object, store: Store, uri: str, job: Mapping[str, Any]) -> dict[str, Any]:
    """As a training task's output. Where the conversion reports metrics, they win."""
    trained = dict(model) if isinstance(model, Mapping) else {}
    check_publisher(store, uri, trained)
    if not job["saved_model_path"]:
        raise ModelError("command: it ended well and wrote no model. It must write one to %saved_model_path%.")
    return {
        "job": job["job"],
        "trained_by": trained.get("job"),
        "saved_model_path": job["saved_model_path"],
        "metrics": {**metrics_of(trained, store, uri), **job["metrics"]},
        "code_hash": trained.get("code_hash") or job["code_hash"],
        "inputs": trained.get("inputs") or [uri],
    }
