"""Give the script a local folder for each of its paths, and copy in and out where it cannot open the real one."""

from __future__ import annotations

import os
import shutil

from .checkpoint_files import STATE_FILE
from .plan import AgentError, Plan
from .store import FileStore, Store, join, open_store, scheme_of


class Paths:
    def __init__(self, plan: Plan, replica: str, work: str) -> None:
        self._plan = plan
        self._replica = replica
        self._sent: dict[str, tuple[int, float]] = {}
        self.local = {
            name: os.path.join(work, name) if path.staged else FileStore().local_path(path.uri)
            for name, path in plan.paths.items()
        }
        # With a compiled Keras model every worker has to save, and they would overwrite each other.
        if replica != plan.leader and "saved_model_path" in self.local:
            self.local["saved_model_path"] = os.path.join(work, "unused_saved_model")

    def prepare(self) -> None:
        for name, path in self.local.items():
            if name != "input_path" and scheme_of(path) == "file":
                os.makedirs(path, exist_ok=True)
        source = self._plan.paths.get("input_path")
        if source and source.staged:
            self.local["input_path"] = _stage_in(open_store(source.uri), source.uri, self.local["input_path"])

    def send_logs(self) -> None:
        self._send("log_dir")

    def send_results(self) -> None:
        self._send("output_path")
        if self._replica == self._plan.leader:
            self._send("saved_model_path")
            self._send("checkpoint_path")

    def _send(self, name: str) -> None:
        target = self._plan.paths.get(name)
        if not target or not target.staged:
            return
        store = open_store(target.uri)
        # A checkpoint's state file goes last, so that it never names files that are not there yet.
        for file in sorted(FileStore().walk(self.local[name]), key=lambda file: file.name.endswith(STATE_FILE)):
            path = os.path.join(self.local[name], file.name)
            if self._sent.get(path) != (file.size, file.modified):
                store.upload(path, join(target.uri, file.name))
                self._sent[path] = (file.size, file.modified)


def _stage_in(store: Store, uri: str, folder: str) -> str:
    found = store.stat(uri)
    if found is None:
        raise AgentError(f"input_path: {uri} does not exist.")
    os.makedirs(folder, exist_ok=True)
    size = sum(file.size for file in store.walk(uri)) if found.is_folder else found.size
    free = shutil.disk_usage(folder).free
    if size > free:
        raise AgentError(
            f"input_path: {uri} holds {size >> 20:,} MB, and this node has {free >> 20:,} MB free. "
            'Pass less data, or read it in place with staging="direct".'
        )
    if found.is_folder:
        store.download_tree(uri, folder)
        return folder
    store.download(uri, os.path.join(folder, found.name))
    return os.path.join(folder, found.name)
