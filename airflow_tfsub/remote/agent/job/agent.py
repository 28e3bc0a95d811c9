"""The agent of one replica of a job."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import socket
import threading
import time

from airflow_tfsub.remote.agent import runtime, shell
from airflow_tfsub.remote.agent.base import Agent, IntervalTimer, StopReplica
from airflow_tfsub.remote.agent.job import libhdfs, rendezvous
from airflow_tfsub.remote.agent.job.checkpoint_mirror import CheckpointMirror
from airflow_tfsub.remote.agent.job.early_start import EarlyStart, can_hold_back, can_start_early
from airflow_tfsub.remote.agent.job.loopback_port import hold_loopback_port
from airflow_tfsub.remote.agent.job.peers import Peers
from airflow_tfsub.remote.agent.job.snapshot_writer import SURVIVAL_SECONDS, SnapshotWriter
from airflow_tfsub.remote.agent.job.staging import StagedPaths
from airflow_tfsub.remote.agent.job.training import TrainingSupport
from airflow_tfsub.remote.agent.job.usage import UsageMeter
from airflow_tfsub.remote.agent.node import Node
from airflow_tfsub.remote.agent.process import SignalSleeper, Subprocess
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.fs.registry import is_local
from airflow_tfsub.remote.fs.store import in_parallel, join
from airflow_tfsub.remote.protocol import report
from airflow_tfsub.remote.protocol.checkpoints import snapshots
from airflow_tfsub.remote.protocol.errors import AgentError, PermanentAgentError, early_exit_message
from airflow_tfsub.remote.protocol.placeholders import PLACEHOLDERS, fill, hyperparameter_values, variable
from airflow_tfsub.remote.protocol.plan import Plan
from airflow_tfsub.remote.protocol.timeouts import TIMEOUTS

# A script that has printed a traceback may take this long to exit: TensorFlow first waits for its peers.
DYING_SECONDS = 30.0
# The pause after a snapshot to a remote store, for a script that saves all the time.
REMOTE_SNAPSHOT_SECONDS = 10.0
# A signal or the command's exit ends a pause at once.
RUNNING_PAUSE_SECONDS = 0.25
_TRACEBACK = b"Traceback (most recent call last)"
_SAVE_FRAME = re.compile(rb"h5py|/saving/|\.save(_weights|_model)?\(")


class JobAgent(Agent):
    """An agent that stages a replica's paths, runs its command once, and copies checkpoints and results out."""

    def __init__(self, node: Node, plan: Plan, role: str, index: int) -> None:
        super().__init__(node, plan, role, index)
        self._paths = StagedPaths(node, plan, self.name, self.work)
        self._began = time.monotonic()
        self._peers = Peers(plan, self.quick_folder, role, index)
        self._sleeper = SignalSleeper()
        # The leader looks for a traceback in the logs, so they must not lag behind its snapshots.
        self._log_timer = IntervalTimer(0.25 if plan.shared else 1.5)
        self._ended = threading.Event()
        self._copier = threading.Thread(target=self._keep_copying, daemon=True)
        self._snapshots: SnapshotWriter | None = None
        self._mirror: CheckpointMirror | None = None
        self._followed: str | None = None
        self._stages_checkpoints = self._paths.has_own_checkpoints
        self._support = TrainingSupport(plan, role, self.name, self.work)
        self._meter: UsageMeter | None = None

    def run(self) -> int:
        # A cluster may start a finished replica again, as YARN does after it loses its application master.
        first = json.dumps(dataclasses.asdict(self.report)).encode()
        if not self.store.create(self.folder.report(self.name), first):
            earlier = self.folder.read_report(self.name)
            print(f"{self.name} has been started before in this attempt, and does not run twice.")
            return 0 if earlier and earlier.succeeded else report.REPEATED_EXIT
        return super().run()

    def work_until_done(self) -> None:
        """Prepare the replica, meet its peers, and run the command to its end."""
        prepared = runtime.prepare(self.plan, self.node, self.work)
        self._paths.prepare()
        with contextlib.ExitStack() as stack:
            early = self._start_early(prepared)
            if early:
                stack.callback(early.abandon)
            self._paths.stage_in()
            held = stack.enter_context(self._hold_port())
            self.update_report(stage=report.RENDEZVOUS, port=held.getsockname()[1])
            seconds = report.HEARTBEAT_SECONDS * (1 if self.plan.shared else 3)
            threading.Thread(target=self.send_heartbeats, args=(seconds,), daemon=True).start()
            argv, env = self._command_line(prepared, self.node.peers or self._rendezvous())
            self.check()
            has_gpus = self.plan.roles[self.role].gpus
            self._meter = UsageMeter(env.get("CUDA_VISIBLE_DEVICES", "") if has_gpus else None)
            self.command = early.release(env) if early else Subprocess(argv, prepared.cwd, env, self.log)
            self.report.stage, self.report.pid, self.report.started_at = report.RUNNING, self.command.pid, time.time()
            self.heartbeat()
            self._copier.start()
            while self.command.poll() is None:
                self._pause(RUNNING_PAUSE_SECONDS)
                self.report.usage = self._meter.sample()
            if self._stop_requested:
                raise self._stop_error
        self.report.versions, failure = self._support.read_evidence(self.command.exit_code, bool(early))
        if failure:
            raise PermanentAgentError(failure)
        if self.role == "ps" and self.command.exit_code == 0:
            self._require_training_to_end()

    def _start_early(self, prepared: runtime.Runtime) -> EarlyStart | None:
        """Start a training script's imports now, if its command allows that."""
        role = self.plan.roles[self.role]
        if not (self.plan.tf_config and can_start_early(self.node.command or role.command, role.env)):
            return None
        if self.plan.environment and not can_hold_back(prepared.python):
            return None
        argv, env = self._command_line(prepared, None)
        return EarlyStart(argv, prepared.cwd, env, self.log)

    def _command_line(
        self, prepared: runtime.Runtime, addresses: dict[str, list[str]] | None
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command's arguments and variables. Before the rendezvous, the peers' `addresses` are None."""
        plan, role = self.plan, self.plan.roles[self.role]
        values = {
            **self._paths.for_script(prepared.cwd),
            **hyperparameter_values(plan.hyperparameters),
            "job_name": rendezvous.name_of(self.role, plan.chief_name),
            "task_index": str(self.index),
            "num_workers": str(len(plan.trainers)),
            **{f"{name}_hosts": ",".join((addresses or {}).get(name, [])) for name in ("ps", "worker")},
        }
        env = {name: value for name, value in prepared.env.items() if name != "TF_CONFIG"}
        env.update({name: fill(value, values) for name, value in role.env.items()})
        env.update({variable(name): values.get(name, "") for name in (*PLACEHOLDERS, *values)})
        env.update(TFSUB_ATTEMPT=str(plan.attempt), TFSUB_RETURNED=self._paths.returned)
        env.update(TFSUB_HYPERPARAMETERS=json.dumps(plan.hyperparameters))
        if plan.tf_config and addresses is not None:
            env.update(rendezvous.tensorflow_env(addresses, self.role, self.index, plan.chief_name, env))
        if plan.tf_config:
            env.update(self._support.variables(env, values.get("log_dir", "")))
        if plan.libhdfs:
            env.update(libhdfs.variables(env))
        return shell.arguments(self.node.command or role.command, values), env

    def _hold_port(self) -> socket.socket:
        if self.plan.tf_config and self.node.host == "127.0.0.1":
            try:
                return hold_loopback_port()
            except OSError as error:
                self.log_line(f"TensorFlow's port is open to other machines, so firewall this one: {error}")
        return rendezvous.hold_port(self.node.port)

    def _require_training_to_end(self) -> None:
        """Fail if the trainers go on without this parameter server, for which they would wait for ever."""
        deadline = time.monotonic() + TIMEOUTS.early_exit
        while self._peers.awaited and not self._peers.have_failed and time.monotonic() < deadline:
            self._pause()
        for replica in self._peers.awaited:
            peer = self.folder.read_report(replica)
            is_running = not peer or (peer.exit_code is None and peer.stage != report.ENDED)
            if is_running and not self.store.is_file(self.folder.failed):
                raise AgentError(early_exit_message(replica))

    def finalize(self) -> None:
        self._ended.set()
        self.report.usage = self._meter.total() if self._meter and self.command else None
        if "ps" in self.plan.roles:
            # A parameter server that has exited must learn that this command has too, before the upload.
            self.heartbeat()
        succeeded = dataclasses.replace(self.report, stage=report.ENDED).succeeded
        if not succeeded:
            self.store.create(self.folder.failed, self.name.encode())
        # A node removes a killed replica's files at once, and a copy of what is left might pass for whole.
        if self._copier.ident is None or (self._stop_requested and self.node.killed_at_once and not succeeded):
            return
        if not succeeded:
            self._take_last_snapshot(False)
            with contextlib.suppress(OSError):
                self._mirror_checkpoints()
            self._paths.send_logs()
            return
        if self._mirror:
            # The copier thread mirrors to where the results go.
            self._copier.join()
        # In parallel, since the cluster waits for them all. A fault in one does not interrupt the results.
        steps = [self._paths.send_results, lambda: self._take_last_snapshot(True), self._send_last_logs]
        in_parallel(lambda step: step(), [*steps, self.try_to_ship_log])
        self._prune_mirror()
        if self._stop_requested and self.node.killed_at_once:
            raise self._stop_error

    def _take_last_snapshot(self, succeeded: bool) -> None:
        self._copier.join()
        if self._snapshots:
            with contextlib.suppress(OSError):
                self._snapshots.take_last(exited_well=succeeded and not self.store.is_file(self.folder.failed))

    def _send_last_logs(self) -> None:
        self._copier.join()
        self._paths.send_logs()

    def _rendezvous(self) -> dict[str, list[str]]:
        """Exchange addresses through the leader, which also names the one snapshot that all replicas resume from."""
        plan = self.plan
        if self.name == plan.leader:
            snapshot = self._newest_snapshot(range(plan.first_attempt, plan.attempt))
            self._restore(snapshot)
            if snapshot:
                self.log_line(f"restored the last whole checkpoint of attempt {snapshot.split('/')[-2]}")
            addresses = rendezvous.gather_addresses(plan, self.folder, self._pause_at_rendezvous)
            self.store.write_json(self.folder.cluster, {"addresses": addresses, "snapshot": snapshot})
            return addresses
        while not (cluster := self.store.read_json(self.folder.cluster)):
            self._pause_at_rendezvous()
        if self._stages_checkpoints:
            self._restore(cluster["snapshot"])
        return dict(cluster["addresses"])

    def _newest_snapshot(self, attempts: range) -> str | None:
        return self.plan.snapshots and snapshots.newest(self.store, self.plan.snapshots, attempts)

    def _restore(self, snapshot: str | None) -> None:
        folder = self._paths.local.get("checkpoint_path")
        if not folder or not self.plan.snapshots or not is_local(folder):
            return
        if self._stages_checkpoints and not snapshot:
            # The user's own checkpoint_path may hold something to start from.
            uri = self.plan.paths["checkpoint_path"].uri
            self.node.store(uri).download_tree(uri, folder)
            for parent, _, names in os.walk(folder):
                for name in names:
                    os.utime(os.path.join(parent, name), (self.plan.created - 1,) * 2)
        if snapshot or self._stages_checkpoints or self.plan.attempt > self.plan.first_attempt:
            message = snapshots.restore(self.store, snapshot, folder, self.plan.created)
            if message:
                self.log_line(message)
        if self.name == self.plan.leader:
            # Snapshots are copies of files that may lie in a private folder.
            self.store.make_private(self.plan.snapshots)
            uri, restored = join(self.plan.snapshots, str(self.plan.attempt)), snapshots.files_of(self.store, snapshot)
            self._snapshots = SnapshotWriter(
                self.store, uri, folder, self.plan.created, restored, self._save_has_failed, self.work
            )
            self._snapshots.take_first()
            if self._stages_checkpoints and self.plan.mirror_checkpoints:
                uri = self.plan.paths["checkpoint_path"].uri
                self._mirror = CheckpointMirror(self.node.store(uri), uri, FileStore().walk(folder))

    def _pause_at_rendezvous(self) -> None:
        """Pause between polls, for longer and longer if the store is remote."""
        if not self.plan.shared:
            time.sleep(min(2, (time.monotonic() - self._began) / 30))
        self._pause()

    def _pause(self, seconds: float = 0.02) -> None:
        self._sleeper.sleep(seconds)
        self.check()
        now, plan = time.monotonic(), self.plan
        limit = plan.lifetime if self.command else plan.startup_timeout
        if limit is not None and now - self._began > limit + TIMEOUTS.agent_timeout_margin:
            message = "The job ran out of time." if self.command else "The other replicas never came."
            raise StopReplica(report.EXPIRED, message)
        if self.node.expires and time.time() > self.node.expires:
            raise AgentError(
                "Its HDFS delegation token is near the end of its life, and no checkpoint could be kept after that. A "
                "restart gets a new one, so give a job this long max_restarts."
            )
        if self._log_timer.due():
            self.try_to_ship_log()
        self._peers.check(is_running=self.command is not None)

    def _keep_copying(self) -> None:
        logs_timer, wait, last_error = IntervalTimer(10), 0.5, ""
        while not self._ended.wait(wait):
            began, before = time.monotonic(), self._snapshots and self._snapshots.files
            try:
                if self._snapshots:
                    self._snapshots.take(self._survives)
                    self._mirror_checkpoints()
                elif self.role == "evaluator" and self._stages_checkpoints:
                    self._follow_leader()
                if logs_timer.due():
                    self._paths.send_logs()
            except Exception as error:
                if type(error).__name__ != last_error:
                    last_error = type(error).__name__
                    self.log_line(f"could not copy checkpoints or logs, and will keep trying: {error}")
            # Copying takes at most half of the time.
            wait = max(0.5, time.monotonic() - began - SURVIVAL_SECONDS)
            if self._snapshots and self._snapshots.is_saving:
                wait = max(0.05, time.monotonic() - began)
            if self._snapshots and self._snapshots.files is not before and not self.plan.shared:
                wait = max(wait, REMOTE_SNAPSHOT_SECONDS)

    def _mirror_checkpoints(self) -> None:
        if self._mirror and self._snapshots and self._snapshots.files:
            self._mirror.follow(self.store, self._snapshots.files)
            self._prune_mirror(*self._snapshots.files)

    def _prune_mirror(self, *kept: str) -> None:
        if self._mirror:
            present = [file.name for file in FileStore().walk(self._paths.local["checkpoint_path"])]
            # After a stop, it may be the node that has deleted them.
            if not self._stop_requested:
                self._mirror.prune([*present, *kept])

    def _survives(self, seconds: float) -> bool:
        """Wait, and tell whether the job has not failed meanwhile. Any replica may write a file, so all count."""
        if not self._ended.wait(seconds) and any(map(self._last_traceback, self.plan.replicas)):
            self._ended.wait(DYING_SECONDS)
        failed = self._stop_requested or self.report.reason or (self.command and self.command.exit_code)
        return not failed and not self.store.is_file(self.folder.failed)

    def _last_traceback(self, replica: str) -> bytes:
        """Return the end of a replica's log from its first traceback on, or nothing if it has none."""
        return b"".join(self.store.tail(self.folder.log(replica), 8192).partition(_TRACEBACK)[1:])

    def _save_has_failed(self) -> bool:
        self.try_to_ship_log()
        return any(_SAVE_FRAME.search(self._last_traceback(replica)) for replica in self.plan.replicas)

    def _follow_leader(self) -> None:
        snapshot = self._newest_snapshot(range(self.plan.attempt, self.plan.attempt + 1))
        if snapshot and snapshot != self._followed:
            snapshots.follow(self.store, snapshot, self._paths.local["checkpoint_path"])
            self._followed = snapshot
