"""Give the script a local folder for each of its paths, and copy in and out where it cannot open the real one."""

from __future__ import annotations

import heapq
import os
import shutil
from typing import Iterable

from .checkpoint_files import STATE_FILE
from .files import FileStore
from .node import Node
from .plan import AgentError, Folder, PathPlan, Plan, Unfit
from .store import Entry, in_parallel, is_moving, join, scheme_of


def is_data(name: str) -> bool:
    """Hadoop's tools pass over names such as _SUCCESS and .part-0.crc."""
    return not any(part.startswith((".", "_")) for part in name.split("/"))


def shares(files: Iterable[Entry], count: int) -> list[list[Entry]]:
    """The data files in `count` shares of about one size. Every replica comes to the same ones."""
    parts: list[list[Entry]] = [[] for _ in range(count)]
    loads = [(0, 0, index) for index in range(count)]
    for file in sorted((file for file in files if is_data(file.name)), key=lambda file: (-file.size, file.name)):
        size, number, index = heapq.heappop(loads)
        parts[index].append(file)
        heapq.heappush(loads, (size + file.size, number + 1, index))
    return parts


class Paths:
    def __init__(self, node: Node, plan: Plan, replica: str, work: str) -> None:
        self._node = node
        self._plan = plan
        self._replica = replica
        self._work = work
        self._sent: dict[str, tuple[int, float]] = {}
        self.returned = os.path.join(work, "returned.json")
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
        if source and (source.staged or self._plan.shard_input):
            self.local["input_path"] = self._stage_in(source, os.path.join(self._work, "input_path"))

    def shown(self, cwd: str) -> dict[str, str]:
        """The paths as the script gets them."""
        source, roles = self._plan.paths.get("input_path"), self._plan.roles
        if source and source.staged and "chief" in roles and "ps" in roles:
            # ParameterServerStrategy has the workers open the paths that the chief names.
            return {**self.local, "input_path": os.path.relpath(self.local["input_path"], cwd)}
        return self.local

    def send_logs(self) -> None:
        self._send("log_dir")
        if self._plan.send_events:
            self._send(
                "checkpoint_path", Folder(self._node.store(self._plan.folder), self._plan.folder).events, "tfevents"
            )

    def send_results(self) -> None:
        own = ["saved_model_path", "checkpoint_path"] if self._replica == self._plan.leader else []
        in_parallel(self._send, ["output_path", *own])
        if own and os.path.exists(self.returned):
            folder = Folder(self._node.store(self._plan.folder), self._plan.folder)
            folder.store.upload(self.returned, folder.returned)

    def _stage_in(self, source: PathPlan, folder: str) -> str:
        uri, store = source.uri, self._node.store(source.uri)
        found = store.stat(uri)
        if found is None:
            raise AgentError(f"input_path: {uri} does not exist.")
        os.makedirs(folder, exist_ok=True)
        files = self._own(list(store.walk(uri))) if found.is_folder else [found]
        if is_moving([file.name for file in files]):
            raise AgentError(f"input_path: {uri} is being replaced just now, and is not whole.")
        if not source.staged:
            for file in files:
                os.makedirs(os.path.dirname(os.path.join(folder, file.name)), exist_ok=True)
                os.symlink(join(self.local["input_path"], file.name), os.path.join(folder, file.name))
            return folder
        size, free = sum(file.size for file in files), shutil.disk_usage(folder).free
        if size > free:
            raise AgentError(
                f"input_path: this replica's part of {uri} is {size >> 20:,} MB, and its node has {free >> 20:,} MB "
                'free. Split it with shard_input=True, or read it in place with staging="direct".'
            )
        if found.is_folder:
            store.download_tree(uri, folder, files)
            return folder
        store.download(uri, os.path.join(folder, found.name))
        return os.path.join(folder, found.name)

    def _own(self, files: list[Entry]) -> list[Entry]:
        trainers = self._plan.trainers
        if not self._plan.shard_input or self._replica.startswith("evaluator"):
            return files
        share = shares(files, len(trainers))[trainers.index(self._replica)] if self._replica in trainers else []
        return share + [file for file in files if not is_data(file.name)]

    def _send(self, name: str, elsewhere: str | None = None, named: str = "") -> None:
        target = self._plan.paths.get(name)
        if not target or not target.staged:
            return
        folder, uri = self.local[name], elsewhere or target.uri
        store = self._node.store(uri)
        merging = name == "output_path" and self._plan.merge_output

        def send(file: Entry) -> None:
            path = os.path.join(folder, file.name)
            if self._sent.get(join(uri, file.name)) == (file.size, file.modified):
                return
            if not store.upload(path, join(uri, file.name), replace=not (merging and is_data(file.name))):
                raise Unfit(f"shards: two of them wrote {file.name}. Put %task_index% into their files' names.")
            self._sent[join(uri, file.name)] = (file.size, file.modified)

        files = [file for file in FileStore().walk(folder) if named in file.name]
        # A checkpoint's state file goes last, so that it never names files that are not there yet.
        in_parallel(send, [file for file in files if not file.name.endswith(STATE_FILE)])
        in_parallel(send, [file for file in files if file.name.endswith(STATE_FILE)])
