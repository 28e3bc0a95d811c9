"""Watches on the API server. In a triggerer, one for each kind and namespace serves all launches."""

from __future__ import annotations

import json
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from airflow_tfsub.backends.kubernetes.api import Api, Kind, Object
from airflow_tfsub.backends.on_demand import OnDemand

# A watch is renewed this often, which also finds a connection that has gone dead.
WATCH_SECONDS = 30


class Listener:
    """One launch's part of a feed. It listens until it is dropped."""

    def __init__(self, feed: Feed, hear: Callable[[Object], None] | None) -> None:
        self._feed, self.hear = feed, hear
        self.changes = 0

    def pulse(self) -> tuple[int, int] | None:
        """It changes with the launch's objects. None while nothing is heard."""
        self._feed.thread.ask()
        return (self._feed.starts, self.changes) if self._feed.is_live else None


class Feed:
    """A launch's objects are those with its value in `label`, or without a label the one of that name."""

    def __init__(self, api: Api, path: str, label: str | None, only: str | None) -> None:
        self._api, self._path, self._label = api, path, label
        self._selector = f"{label}={only}" if only else label or ""
        self._listeners: dict[str, weakref.WeakSet[Listener]] = {}
        self._lock = threading.Lock()
        self.thread = OnDemand(self._watch)
        self.is_live, self.starts = False, 0

    def listen(self, value: str, hear: Callable[[Object], None] | None) -> Listener:
        listener = Listener(self, hear)
        with self._lock:
            self._listeners.setdefault(value, weakref.WeakSet()).add(listener)
        return listener

    def _watch(self) -> None:
        """It starts from the present. What happened before is unknown, so every pulse changes."""
        self.starts += 1
        # Without a version, Kubernetes 1.34 on an older etcd refuses a watch that asks for bookmarks.
        version = self._api.call("GET", self._path, limit=1)["metadata"]["resourceVersion"]
        try:
            while self.thread.wanted and self._has_listeners():
                began = time.monotonic()
                for event in self._events(version):
                    if event["type"] == "ERROR":
                        return
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._tell(event["object"])
                if time.monotonic() - began < 1:
                    return
        finally:
            self.is_live = False

    def _events(self, version: str) -> Iterator[Object]:
        query = {"labelSelector": self._selector, "resourceVersion": version, "timeoutSeconds": WATCH_SECONDS}
        rest = b""
        for piece in self._api.stream(
            self._path, WATCH_SECONDS + 10, watch="true", allowWatchBookmarks="true", **query
        ):
            self.is_live = True
            *lines, rest = (rest + piece).split(b"\n")
            yield from map(json.loads, lines)

    def _tell(self, found: Object) -> None:
        metadata = found["metadata"]
        value = metadata.get("labels", {}).get(self._label) if self._label else metadata.get("name")
        with self._lock:
            listeners = list(self._listeners.get(value, ()))
        for listener in listeners:
            if listener.hear:
                listener.hear(found)
            listener.changes += 1

    def _has_listeners(self) -> bool:
        with self._lock:
            self._listeners = {value: each for value, each in self._listeners.items() if each}
            return bool(self._listeners)


class Feeds:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._feeds = weakref.WeakValueDictionary[tuple[str, str | None, str | None], Feed]()
        self._lock = threading.Lock()

    def of(self, kind: Kind, namespace: str, label: str | None, only: str | None = None) -> Feed:
        """With `only`, it is about that one launch."""
        key = (kind.path(namespace), label, only)
        with self._lock:
            return self._feeds.setdefault(key, Feed(self._api, *key))
