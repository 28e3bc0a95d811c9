"""What an agent needs to know about the place where it runs."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, field
from typing import Callable

from .files import FileStore
from .plan import Report, Unfit
from .store import Store, scheme_of


@dataclass(frozen=True)
class Node:
    host: str  # as peers reach it
    cache: str | None = None  # a folder that other replicas share, for environments
    logs: str | None = None  # a folder whose files the cluster shows as logs
    stores: dict[str, Store] = field(default_factory=dict)  # by scheme, besides files
    localized: dict[str, str] = field(default_factory=dict)  # where the cluster has put each bundle, by URI
    dns_name: str | None = None
    expires: float | None = None  # when a job must stop, because its credentials are about to
    own_home: bool = False  # other jobs would see what is written to $HOME
    hurried: bool = False  # SIGKILL follows SIGTERM at once
    unfit: str | None = None  # why the replica must not run here
    mounted: dict[str, str] = field(default_factory=dict)  # bundles that the agent puts at their full paths
    port: int = 0  # a job's replica takes it if it is free, and a service's opens it while it is ready
    models: str | None = None  # a folder that a server in another container sees too
    peers: dict[str, list[str]] | None = None  # their addresses by role, where replicas cannot meet in a workspace
    command: list[str] = field(default_factory=list)  # in place of the plan's
    start_folder: str | None = None  # where a command without code starts
    echo: bool = False  # the cluster shows the agent's output, so the log goes there too
    last_words: Callable[[Report], None] | None = None

    @classmethod
    def from_variables(cls) -> Node:
        return cls(os.environ.get("TFSUB_AGENT_HOST") or socket.getfqdn(), os.environ.get("TFSUB_AGENT_CACHE"))

    def store(self, uri: str) -> Store:
        scheme = scheme_of(uri)
        if scheme != "file" and scheme not in self.stores:
            raise Unfit(f"Replicas cannot reach {scheme}:// on this connection, so {uri} cannot be staged.")
        return self.stores.get(scheme) or FileStore()
