"""Give the script a local folder for each of its paths, and copy in and out where it cannot open the real one."""

from __future__ import annotations

import contextlib
import os
import shutil

from airflow_tfsub.remote.agent.node import Node
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.fs.registry import is_local
from airflow_tfsub.remote.fs.store import Entry, in_parallel, is_data, is_moving, join
from airflow_tfsub.remote.fs.trees import TreeCopy
from airflow_tfsub.remote.protocol.checkpoints.contents import STATE_FILE
from airflow_tfsub.remote.protocol.errors import AgentError, PermanentAgentError
from airflow_tfsub.remote.protocol.layout import WORKER_LOGS_PREFIX, LaunchDir
from airflow_tfsub.remote.protocol.placeholders import is_input
from airflow_tfsub.remote.protocol.plan import PathPlan, Plan
from airflow_tfsub.remote.protocol.shards import split_into_shards


class StagedPaths:
    """One replica's view of the job's paths."""

    def __init__(self, node: Node, plan: Plan, replica: str, work: str) -> None:
        self._node = node
        self._plan = plan
        self._replica = replica
        self._work = work
        self._launch = LaunchDir(node.store(plan.folder), plan.folder)
        self._inputs: dict[str, Entry] = {}  # those that have to be copied, or split
        self._sent: dict[str, tuple[int, float]] = {}
        self.returned = os.path.join(work, "returned.json")
        self.local = {
            name: os.path.join(work, name) if path.staged else FileStore().local_path(path.uri)
            for name, path in plan.paths.items()
        }
        # With a compiled Keras model every worker has to save, and they would overwrite each other.
        if replica != plan.leader and "saved_model_path" in self.local:
            self.local["saved_model_path"] = os.path.join(work, "unused_saved_model")
        self._is_follower = plan.tf_config and replica in plan.trainers[1:]
        if self._is_follower and "log_dir" in self.local:
            # Only the leader's numbers describe the model.
            self.local["log_dir"] = join(self.local["log_dir"], WORKER_LOGS_PREFIX + replica)
        checkpoints = plan.paths.get("checkpoint_path")
        self.has_own_checkpoints = bool(checkpoints and checkpoints.staged)
        # A script that is written for one process writes the same files on every worker, and only the leader's count.
        self._is_replicated = self._is_follower and bool(plan.distribute)
        for name in ("output_path", "checkpoint_path") if self._is_replicated else ():
            if is_local(self.local[name]):
                self.local[name] = os.path.join(work, name)
                self.has_own_checkpoints |= name == "checkpoint_path"

    def prepare(self) -> None:
        """Make the folders that the script writes to, and settle every path's local name. `stage_in` fills them."""
        for name, path in self.local.items():
            if not is_input(name) and is_local(path):
                os.makedirs(path, exist_ok=True)
        for draft in self._plan.paths.values() if self._replica == self._plan.leader else ():
            self._inherit_permissions(draft)
        for name, source in self._plan.paths.items():
            if is_input(name) and (source.staged or (name == "input_path" and self._plan.shard_input)):
                self.local[name] = self._locate_input(name, source)
        if "warm_start_path" not in self.local:
            self.local["warm_start_path"] = os.path.join(self._work, "warm_start_path")
            os.makedirs(self.local["warm_start_path"], exist_ok=True)

    def stage_in(self) -> None:
        """Copy the inputs to this replica's disk."""
        for name, entry in self._inputs.items():
            self._stage_in(name, self._plan.paths[name], entry)

    def for_script(self, cwd: str) -> dict[str, str]:
        """Return the paths as the script gets them."""
        if "chief" not in self._plan.roles or "ps" not in self._plan.roles:
            return self.local
        # ParameterServerStrategy has the workers open the paths that the chief names.
        staged = [name for name, source in self._plan.paths.items() if is_input(name) and source.staged]
        return {**self.local, **{name: os.path.relpath(self.local[name], cwd) for name in staged}}

    def send_logs(self) -> None:
        logs = self._plan.paths.get("log_dir")
        self._send(
            "log_dir", join(logs.uri, WORKER_LOGS_PREFIX + self._replica) if logs and self._is_follower else None
        )
        if self._plan.send_events and not self._is_replicated:
            self._send("checkpoint_path", self._launch.events, "tfevents")

    def send_results(self) -> None:
        leader_paths = ["saved_model_path", "checkpoint_path"] if self._replica == self._plan.leader else []
        in_parallel(self._send, ["output_path", *leader_paths])
        if leader_paths and os.path.exists(self.returned):
            self._launch.store.upload(self.returned, self._launch.returned)

    def _inherit_permissions(self, draft: PathPlan) -> None:
        """Give a draft the permissions of the folder that it will replace, so that it is private from the start."""
        if not draft.replaces:
            return
        store = self._node.store(draft.uri)
        if inherited := store.permissions(draft.replaces):
            store.make_folder(draft.uri)
            # Some volumes allow no change. Whoever publishes tries again.
            with contextlib.suppress(PermissionError):
                store.set_permissions(draft.uri, inherited._replace(mode=inherited.mode | 0o700))

    def _locate_input(self, name: str, source: PathPlan) -> str:
        """Return the local path that an input will have."""
        entry = self._node.store(source.uri).stat(source.uri)
        if entry is None:
            raise AgentError(f"{name}: {source.uri} does not exist.")
        self._inputs[name], folder = entry, os.path.join(self._work, name)
        return folder if entry.is_folder or not source.staged else os.path.join(folder, entry.name)

    def _stage_in(self, name: str, source: PathPlan, entry: Entry) -> None:
        uri, store, folder = source.uri, self._node.store(source.uri), os.path.join(self._work, name)
        os.makedirs(folder, exist_ok=True)
        files = list(store.walk(uri)) if entry.is_folder else [entry]
        files = self._own_share(files) if entry.is_folder and name == "input_path" else files
        if is_moving([file.name for file in files]):
            raise AgentError(f"{name}: {uri} is being replaced just now, and is not whole.")
        if not source.staged:
            for file in files:
                os.makedirs(os.path.dirname(os.path.join(folder, file.name)), exist_ok=True)
                os.symlink(join(FileStore().local_path(uri), file.name), os.path.join(folder, file.name))
            return
        size, free = sum(file.size for file in files), shutil.disk_usage(folder).free
        if size > free:
            raise AgentError(
                f"{name}: this replica's part of {uri} is {size >> 20:,} MB, and its node has {free >> 20:,} MB "
                'free. Split it, as input_path with shard_input=True, or read it in place with staging="direct".'
            )
        if entry.is_folder:
            store.download_tree(uri, folder, files)
        else:
            store.download(uri, os.path.join(folder, entry.name))

    def _own_share(self, files: list[Entry]) -> list[Entry]:
        trainers = self._plan.trainers
        if not self._plan.shard_input or self._replica.startswith("evaluator"):
            return files
        share = (
            split_into_shards(files, len(trainers))[trainers.index(self._replica)] if self._replica in trainers else []
        )
        return share + [file for file in files if not is_data(file.name)]

    def _send(self, name: str, destination: str | None = None, name_part: str = "") -> None:
        target = self._plan.paths.get(name)
        is_private = name == "output_path" and self._is_replicated and target and is_local(target.uri)
        if not target or not (target.staged or is_private):
            return
        folder, uri = self.local[name], destination or target.uri
        store = self._node.store(uri)
        merging = name == "output_path" and self._plan.merge_output

        def send(file: Entry) -> None:
            path = os.path.join(folder, file.name)
            if self._sent.get(join(uri, file.name)) == (file.size, file.modified):
                return
            is_exclusive = merging and is_data(file.name)
            yields_to_leader = name == "output_path" and self._is_replicated
            if not store.upload(path, join(uri, file.name), not (is_exclusive or yields_to_leader)) and is_exclusive:
                hint = "Put %task_index% into their files' names."
                raise PermanentAgentError(f"shards: two of them wrote {file.name}. {hint}")
            self._sent[join(uri, file.name)] = (file.size, file.modified)

        tree = TreeCopy(FileStore(), folder, store, uri) if name in ("output_path", "saved_model_path") else None
        files = tree.files() if tree else [file for file in FileStore().walk(folder) if name_part in file.name]
        # A checkpoint's state file goes last, so that it never names files that are not there yet.
        in_parallel(send, [file for file in files if not file.name.endswith(STATE_FILE)])
        in_parallel(send, [file for file in files if file.name.endswith(STATE_FILE)])
        if tree and files:
            tree.finish()
