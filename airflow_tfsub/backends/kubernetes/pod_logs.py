"""Follow the output of a launch's pods: each line once, through reconnects, restarts and a pod's deletion."""

from __future__ import annotations

import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from airflow_tfsub.backends.kubernetes.api import POD, Api, Refusal
from airflow_tfsub.backends.kubernetes.pod_status import Pod
from airflow_tfsub.errors import Unavailable
from airflow_tfsub.spec.kubernetes import CONTAINER

# Of a longer line only the start and the end are kept, as of a progress bar that never ends its line.
LONGEST_LINE = 1 << 20
WAITING_LINES, WAITING_BYTES = 20_000, 8 << 20
# A full stream that nobody reads ends after this long, and that of a deleted pod is waited for that long.
IDLE_SECONDS, LAST_LINES_SECONDS = 60, 3
READ_SECONDS = 10
_DONE = "done"
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d) ")
Emit = Callable[[str, bytes], None]


class Place(NamedTuple):
    """A log can be resumed only at a whole second, so the lines that were seen of that second are counted."""

    stamp: str = ""  # the latest, with all nine digits
    seen: int = 0

    def after(self, stamp: str) -> Place:
        if stamp[:19] > self.stamp[:19]:
            return Place(stamp, 1)
        # The two streams of a container may be stamped a little out of order.
        return Place(max(stamp, self.stamp), self.seen + (stamp[:19] == self.stamp[:19]))


class PodLogs:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace = api, namespace
        self._streams: dict[str, _Stream] = {}

    def relay(self, pods: list[Pod], places: dict[str, Any], emit: Emit, to_the_end: bool) -> None:
        """`places` holds a Place for each pod's uid. With `to_the_end`, all that is written so far is passed on."""

        def pass_on(pod: Pod, lines: Iterator[tuple[Place, bytes]]) -> None:
            for place, line in lines:
                emit(pod.replica, line)
                places[pod.uid] = list(place)

        def rest_of(pod: Pod, follow: bool) -> Iterator[tuple[Place, bytes]]:
            return self._lines(pod, Place(*places.get(pod.uid, ())), follow)

        there = {pod.uid for pod in pods}
        deadline = time.monotonic() + (LAST_LINES_SECONDS if to_the_end else 0)
        for uid, stream in list(self._streams.items()):
            pass_on(stream.pod, stream.take(Place(*places.get(uid, ())), 0 if uid in there else deadline))
            if stream.is_spent:
                del self._streams[uid]
        faults: list[Unavailable] = []
        silent: set[str | None] = set()
        for pod in [pod for pod in pods if pod.has_started and places.get(pod.uid) != _DONE]:
            if pod.node in silent:
                continue
            try:
                pass_on(pod, rest_of(pod, follow=False) if to_the_end or pod.is_over else iter(()))
            except Unavailable as error:
                # If the pod has just gone, its stream has what there was. One node must not hold up the others.
                if not (isinstance(error, Refusal) and error.status in (400, 404)):
                    faults.append(error)
                    silent.add(pod.node)
                continue
            if pod.is_over and not pod.is_deleted:
                places[pod.uid] = _DONE
                self._streams.pop(pod.uid, None)
            elif not pod.is_over and pod.uid not in self._streams:
                self._streams[pod.uid] = _Stream(pod, rest_of(pod, follow=True))
        if faults:
            raise faults[0]

    def tail(self, pod: Pod) -> str:
        container = pod.failed_start.get("name", CONTAINER)
        try:
            return self._api.raw("GET", self._path(pod), container=container, tailLines=200).decode(errors="replace")[
                -32_768:
            ]
        except Refusal as refusal:
            if refusal.status not in (400, 404):
                raise
            return ""

    def _path(self, pod: Pod) -> str:
        return POD.path(self._namespace, pod.name, "log")

    def _lines(self, pod: Pod, place: Place, follow: bool) -> Iterator[tuple[Place, bytes]]:
        """Time runs on through a container's restarts, so one place serves them all."""
        restarted = pod.main.get("restartCount") or "terminated" in pod.main.get("lastState", {})
        for more in [*([{"previous": "true"}] if restarted else []), {"follow": str(follow).lower()}]:
            start = place
            since = {"sinceTime": f"{start.stamp[:19]}Z"} if start.stamp else {}
            repeats = start.seen
            with contextlib.suppress(Refusal) if "previous" in more else contextlib.nullcontext():
                pieces = self._api.stream(
                    self._path(pod),
                    None if follow else READ_SECONDS,
                    container=CONTAINER,
                    timestamps="true",
                    **since,
                    **more,
                )
                for stamp, line in _stamped(pieces, whole=pod.has_ended or "previous" in more or follow):
                    if repeats and stamp <= start.stamp:
                        repeats -= 1
                        continue
                    place = place.after(stamp)
                    yield place, line


class _Stream:
    """A thread that reads ahead, so that nothing is lost when the pod is deleted or its log is rotated."""

    def __init__(self, pod: Pod, lines: Iterator[tuple[Place, bytes]]) -> None:
        self.pod = pod
        self._lines: queue.Queue[tuple[Place, bytes]] = queue.Queue(WAITING_LINES)
        self._taken_bytes, self._asked_at = 0, time.monotonic()
        self._thread = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._thread.start()

    @property
    def is_spent(self) -> bool:
        return not self._thread.is_alive() and self._lines.empty()

    def take(self, passed: Place, deadline: float) -> Iterator[tuple[Place, bytes]]:
        """What has come, and until `deadline` what is still to come. Up to `passed` it was read in another way."""
        left, self._asked_at = self._lines.qsize(), time.monotonic()
        while left or (time.monotonic() < deadline and not self.is_spent):
            with contextlib.suppress(queue.Empty):
                place, line = self._lines.get(timeout=0.05)
                left = max(0, left - 1)
                self._taken_bytes += len(line)
                if (place.stamp[:19], place.seen) >= (passed.stamp[:19], passed.seen) and place != passed:
                    yield place, line

    def _read(self, lines: Iterator[tuple[Place, bytes]]) -> None:
        read_bytes = 0
        with contextlib.suppress(Unavailable, queue.Full):
            for place, line in lines:
                while read_bytes - self._taken_bytes > WAITING_BYTES:
                    if time.monotonic() - self._asked_at > IDLE_SECONDS:
                        return
                    time.sleep(0.05)
                self._lines.put((place, line), timeout=IDLE_SECONDS)
                read_bytes += len(line)


def _stamped(pieces: Iterator[bytes], whole: bool) -> Iterator[tuple[str, bytes]]:
    """With `whole`, a last line without its newline is not one that is still being written."""
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        yield from filter(None, map(_parse, lines))
        if len(rest) > LONGEST_LINE:
            rest = rest[: LONGEST_LINE // 4] + b" ... " + rest[-LONGEST_LINE // 4 :]
    if whole and (last := _parse(rest)):
        yield last


def _parse(line: bytes) -> tuple[str, bytes] | None:
    """None for the kubelet's own complaints, which it writes into the stream."""
    match = _STAMP.match(line)
    if not match:
        return None
    moment = datetime.fromisoformat((match[1] + match[3]).decode()).astimezone(UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{(match[2] or b'').decode().ljust(9, '0')}", line[match.end() :]
