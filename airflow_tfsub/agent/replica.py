"""The life of one replica of a job."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import time
from typing import Any

from . import command, libhdfs, meeting, runtime, snapshots
from .base import HEARTBEAT_SECONDS, Agent, Every, Halt
from .files import FileStore
from .mirror import Mirror
from .node import Node
from .plan import ENDED, EXPIRED, MEETING, PEER_FAILED, RELEASED, REPEATED_EXIT, RUNNING, AgentError, Plan
from .process import Command
from .staging import Paths
from .store import in_parallel, join, scheme_of

# The supervisor stops a failed job. Agents do so themselves only after this long, for when nobody is watching.
PEER_FAILURE_SECONDS = 20.0
# Their own time limits are this much later than the supervisor's, for the same reason.
BACKSTOP_SECONDS = 30.0
# A script that has printed a traceback may take this long to exit: TensorFlow first waits for its peers.
DYING_SECONDS = 30.0
# The rest after a snapshot to a remote store, for a script that saves all the time.
REMOTE_SNAPSHOT_SECONDS = 10.0
MANY_AWAITED = 8


class Replica(Agent):
    def __init__(self, node: Node, plan: Plan, role: str, index: int) -> None:
        super().__init__(node, plan, role, index)
        self._paths = Paths(node, plan, self.name, self.work)
        self._began = time.monotonic()
        self._awaited = plan.replicas_of(plan.roles[role].awaits)
        self._release_at: float | None = None
        self._give_up_at: float | None = None
        # The leader looks for a traceback in the logs, so they must not lag behind its snapshots.
        self._peers_timer, self._log_timer = Every(0.25 if plan.shared else 2), Every(0.25 if plan.shared else 1.5)
        self._ended = threading.Event()
        self._copier = threading.Thread(target=self._keep_copying, daemon=True)
        self._snapshots: snapshots.Snapshots | None = None
        self._mirror: Mirror | None = None
        self._followed: str | None = None

    def run(self) -> int:
        # A cluster may start a finished replica again, as YARN does after it loses its application master.
        first = json.dumps(dataclasses.asdict(self.report)).encode()
        if not self.store.create(self.folder.report(self.name), first):
            earlier = self.folder.read_report(self.name)
            print(f"{self.name} has been started before in this attempt, and does not run twice.")
            return 0 if earlier and earlier.ended_well else REPEATED_EXIT
        return super().run()

    def work_until_done(self) -> None:
        where = runtime.prepare(self.plan, self.node, self.work)
        self._paths.prepare()
        with meeting.hold_port(self.node.port) as held:
            self.tell(stage=MEETING, port=held.getsockname()[1])
            seconds = HEARTBEAT_SECONDS * (1 if self.plan.shared else 3)
            threading.Thread(target=self.keep_beating, args=(seconds,), daemon=True).start()
            addresses = self.node.peers or self._meet()
            values = {
                **self._paths.shown(where.cwd),
                "job_name": meeting.name_of(self.role, self.plan.chief_name),
                "task_index": str(self.index),
                "num_workers": str(len(self.plan.trainers)),
                "ps_hosts": ",".join(addresses.get("ps", [])),
                "worker_hosts": ",".join(addresses.get("worker", [])),
            }
            role = self.plan.roles[self.role]
            env = {name: value for name, value in where.env.items() if name != "TF_CONFIG"}
            env.update({name: command.fill(value, values) for name, value in role.env.items()})
            env.update({command.variable(name): values.get(name, "") for name in command.PLACEHOLDERS})
            env.update(TFSUB_ATTEMPT=str(self.plan.attempt), TFSUB_RETURNED=self._paths.returned)
            if self.plan.tf_config:
                env.update(meeting.tensorflow_env(addresses, self.role, self.index, self.plan.chief_name, env))
            if self.plan.libhdfs:
                env.update(libhdfs.variables(env))
            self.check()
            self.command = Command(
                command.arguments(self.node.command or role.command, values), where.cwd, env, self.log
            )
            self.report.stage, self.report.pid, self.report.started_at = RUNNING, self.command.pid, time.time()
            self.beat()
            self._copier.start()
            while self.command.poll() is None:
                self._pause()
            if self._told_to_stop:
                raise self._stopped_for

    def wind_up(self) -> None:
        self._ended.set()
        well = dataclasses.replace(self.report, stage=ENDED).ended_well
        if not well:
            self.store.create(self.folder.failed, self.name.encode())
        # A node removes a killed replica's files at once, and a copy of what is left might pass for whole.
        if self._copier.ident is None or (self._told_to_stop and self.node.hurried and not well):
            return
        if not well:
            self._take_last_snapshot(False)
            with contextlib.suppress(OSError):
                self._mirror_checkpoints()
            self._paths.send_logs()
            return
        if self._mirror:
            # It writes where the results go.
            self._copier.join()
        # Side by side, since the cluster waits for them all. A fault in one does not cut the results short.
        steps = [self._paths.send_results, lambda: self._take_last_snapshot(True), self._send_last_logs]
        in_parallel(lambda step: step(), [*steps, self._try_to_ship_log])
        self._prune_mirror()
        if self._told_to_stop and self.node.hurried:
            raise self._stopped_for

    def _take_last_snapshot(self, well: bool) -> None:
        self._copier.join()
        if self._snapshots:
            with contextlib.suppress(OSError):
                self._snapshots.take(lambda _: False, exited_well=well and not self.store.stat(self.folder.failed))

    def _send_last_logs(self) -> None:
        self._copier.join()
        self._paths.send_logs()

    def _meet(self) -> dict[str, list[str]]:
        """Everyone waits for the leader's word, which also names the one snapshot that all of them resume from."""
        plan, leads = self.plan, self.name == self.plan.leader
        if leads:
            snapshot = plan.snapshots and snapshots.newest(
                self.store, plan.snapshots, range(plan.first_attempt, plan.attempt)
            )
            self._restore(snapshot)
            if snapshot:
                self.say(f"restored the last whole checkpoint of attempt {snapshot.split('/')[-2]}")
            addresses = meeting.gather_addresses(plan, self.folder, self._pause_at_meeting)
            self.store.write_json(self.folder.cluster, {"addresses": addresses, "snapshot": snapshot})
            return addresses
        cluster: dict[str, Any] = meeting.await_cluster(self.folder, self._pause_at_meeting)
        if self._own_checkpoints:
            self._restore(cluster["snapshot"])
        return dict(cluster["addresses"])

    @property
    def _own_checkpoints(self) -> bool:
        return "checkpoint_path" in self.plan.paths and self.plan.paths["checkpoint_path"].staged

    def _restore(self, snapshot: str | None) -> None:
        folder = self._paths.local.get("checkpoint_path")
        if not folder or not self.plan.snapshots or scheme_of(folder) != "file":
            return
        if self._own_checkpoints and not snapshot:
            # The user's own checkpoint_path may hold something to start from.
            uri = self.plan.paths["checkpoint_path"].uri
            self.node.store(uri).download_tree(uri, folder)
            for parent, _, names in os.walk(folder):
                for name in names:
                    os.utime(os.path.join(parent, name), (self.plan.created - 1,) * 2)
        if snapshot or self._own_checkpoints or self.plan.attempt > self.plan.first_attempt:
            note = snapshots.restore(self.store, snapshot, folder, self.plan.created)
            if note:
                self.say(note)
        if self.name == self.plan.leader:
            uri = join(self.plan.snapshots, str(self.plan.attempt))
            self._snapshots = snapshots.Snapshots(self.store, uri, folder, self.plan.created)
            if self._own_checkpoints and self.plan.mirror_checkpoints:
                uri = self.plan.paths["checkpoint_path"].uri
                self._mirror = Mirror(self.node.store(uri), uri, FileStore().walk(folder))

    def _pause_at_meeting(self) -> None:
        """A remote store is asked less and less often."""
        if not self.plan.shared:
            time.sleep(min(2, (time.monotonic() - self._began) / 30))
        self._pause()

    def _pause(self) -> None:
        time.sleep(0.02)
        self.check()
        now, plan = time.monotonic(), self.plan
        limit = plan.lifetime if self.command else plan.startup_timeout
        if limit is not None and now - self._began > limit + BACKSTOP_SECONDS:
            raise Halt(EXPIRED, "The job ran out of time." if self.command else "The other replicas never came.")
        if self.node.expires and time.time() > self.node.expires:
            raise AgentError(
                "Its HDFS delegation token is near the end of its life, and no checkpoint could be kept after that. A "
                "restart gets a new one, so give a job this long max_restarts."
            )
        # Training goes on through a storage fault, and a fault in one of these must not hide the other.
        if self._peers_timer.due():
            with contextlib.suppress(OSError):
                self._look_at_peers(now)
        if self._log_timer.due():
            self._try_to_ship_log()
        if self._give_up_at is not None and now >= self._give_up_at:
            raise Halt(PEER_FAILED)
        if self._release_at is not None and now >= self._release_at:
            waited = plan.roles[self.role].grace
            cut_off = (
                f"Stopped {waited:g} s after training ended (evaluator_grace)." if self.role == "evaluator" else ""
            )
            raise Halt(RELEASED, cut_off)

    def _try_to_ship_log(self) -> None:
        with contextlib.suppress(OSError):
            self.ship_log()

    def _look_at_peers(self, now: float) -> None:
        if self._give_up_at is None and self.hasty.store.stat(self.folder.failed):
            self._give_up_at = now + PEER_FAILURE_SECONDS
        if self.index and len(self._awaited) > MANY_AWAITED and self.command:
            # Only a role's first replica reads all those reports, or the requests would grow with the square.
            first = self.hasty.read_report(f"{self.role}-0")
            if not (first and first.ended_well):
                return
            if first.reason == RELEASED:
                self._awaited, self._release_at = [], now
        while self._awaited and self.command:
            report = self.hasty.read_report(self._awaited[-1])
            if not (report and report.ended_well):
                return
            self._awaited.pop()
            if not self._awaited:
                self._release_at = now + self.plan.roles[self.role].grace

    def _keep_copying(self) -> None:
        logs_timer, wait, complained = Every(10), 0.5, ""
        while not self._ended.wait(wait):
            began, before = time.monotonic(), self._snapshots and self._snapshots.files
            try:
                if self._snapshots:
                    self._snapshots.take(self._lives_on)
                    self._mirror_checkpoints()
                elif self.role == "evaluator" and self._own_checkpoints:
                    self._follow()
                if logs_timer.due():
                    self._paths.send_logs()
            except Exception as error:
                if type(error).__name__ != complained:
                    complained = type(error).__name__
                    self.say(f"could not copy checkpoints or logs, and will keep trying: {error}")
            # Copying takes at most half of the time.
            wait = max(0.5, time.monotonic() - began - snapshots.OUTLIVE_SECONDS)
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
            if not self._told_to_stop:
                self._mirror.prune([*present, *kept])

    def _lives_on(self, seconds: float) -> bool:
        """Any replica may have written the file, so a failure of any counts."""
        if not self._ended.wait(seconds) and any(map(self._ends_in_traceback, self.plan.replicas)):
            self._ended.wait(DYING_SECONDS)
        failed = self._told_to_stop or self.report.reason or (self.command and self.command.exit_code)
        return not failed and not self.store.stat(self.folder.failed)

    def _ends_in_traceback(self, replica: str) -> bool:
        return b"Traceback (most recent call last)" in self.store.tail(self.folder.log(replica), 8192)

    def _follow(self) -> None:
        attempt = self.plan.attempt
        snapshot = self.plan.snapshots and snapshots.newest(
            self.store, self.plan.snapshots, range(attempt, attempt + 1)
        )
        if snapshot and snapshot != self._followed:
            snapshots.follow(self.store, snapshot, self._paths.local["checkpoint_path"])
            self._followed = snapshot
