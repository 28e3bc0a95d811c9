"""WebHDFS's requests: those that a NameNode answers, and those that it redirects to a DataNode."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import posixpath
import socket
from abc import abstractmethod
from typing import IO, Any, Callable, Iterator, Union, cast
from urllib.parse import urlsplit

from airflow_tfsub.remote.fs.hdfs.failover import NameNodes, Params
from airflow_tfsub.remote.fs.hdfs.replies import Reply, Standby, TokenRefused, content_of
from airflow_tfsub.remote.fs.registry import hdfs_path
from airflow_tfsub.remote.fs.retry import RemoteStore, TransientError
from airflow_tfsub.remote.fs.store import T, join, random_id

Body = Union[bytes, IO[bytes], None]
Reader = Callable[[Iterator[bytes]], T]
# A body of this size is sent before any answer can come.
_SMALL_BYTES = 1 << 14
_DATANODE_HINT = (
    "WebHDFS sends clients to the DataNodes, so their names must resolve here and their web ports be open; "
    "or use HttpFS."
)


def parent_of(uri: str) -> str:
    return "hdfs://" + posixpath.dirname(hdfs_path(uri))


class Transport(RemoteStore):
    """The request layer of a WebHDFS Store, with failover and retries. A subclass brings the HTTP client."""

    def __init__(self, urls: list[str], retry_seconds: float) -> None:
        super().__init__(retry_seconds)
        self._namenodes = NameNodes(urls)

    @abstractmethod
    def _request_at(self, url: str, method: str, op: str, path: str, params: Params) -> Reply:
        """Return one NameNode's reply, `checked`. Redirects are not followed, and a network fault raises Standby."""

    @abstractmethod
    def _send(self, method: str, url: str, body: Body) -> Reply:
        """Return the reply from the URL that a NameNode redirected to, `checked`. A network fault is TransientError."""

    def _request_namenode(self, method: str, op: str, path: str, params: Params) -> Reply:
        return self._namenodes.ask(self._request_at, method, op, path, params)

    def _status(self, uri: str) -> dict[str, Any] | None:
        try:
            return dict(self._call("GET", "GETFILESTATUS", uri)["FileStatus"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _call(self, method: str, op: str, uri: str, **params: Any) -> Any:
        text = self._retry(lambda: b"".join(content_of(self._request_namenode(method, op, hdfs_path(uri), params))))
        try:
            return json.loads(text) if text else None
        except ValueError:
            raise OSError(f"The address given for WebHDFS answers with something else: {text[:100]!r}") from None

    def _with_data(self, method: str, op: str, uri: str, params: Params, body: Callable[[], Body], use: Reader[T]) -> T:
        """Read or write through the DataNode that the NameNode names. One that fails is excluded from the retry."""

        def through_any_datanode() -> T:
            failed: dict[str, TransientError] = {}
            while True:
                excluded = {"excludedatanodes": ",".join(map(_address, failed))} if failed else {}
                try:
                    reply = self._request_namenode(method, op, hdfs_path(uri), {**params, **excluded})
                except TransientError as error:
                    raise next(iter(failed.values()), error) from None
                if not reply.location and method == "GET":
                    # HttpFS sends the data itself.
                    return use(self._check_length(uri, params, content_of(reply)))
                list(reply.chunks)
                if not reply.location:
                    raise OSError(f"WebHDFS named no place to send {uri} to, so it may be another kind of server.")
                datanode = urlsplit(reply.location)
                host, failure = str(datanode.hostname), f"The DataNode {datanode.netloc} failed on {uri}"
                if datanode.hostname in failed:
                    raise failed[host]
                data = body()
                try:
                    return use(content_of(self._send(method, reply.location, data)))
                except Standby:
                    # The DataNode relays the error that it got from a NameNode.
                    self._namenodes.forget_active()
                    raise
                except TokenRefused as error:
                    # The NameNode accepted it a moment ago. It has expired since, or the DataNode asked an observer.
                    failed[host] = TransientError(f"{failure}: {error}")
                except TransientError as error:
                    if _size(data) > _SMALL_BYTES:
                        self._raise_if_refused(uri)
                    failed[host] = TransientError(f"{failure}: {error}. {_DATANODE_HINT}")

        return self._retry(through_any_datanode)

    def _raise_if_refused(self, uri: str) -> None:
        """Raise if a large write broke off for lack of quota or permission, found by writing one byte beside it.

        A DataNode hangs up as soon as it has refused, and a client that is still sending may never see its answer.
        """
        store, probe = cast(Transport, self.without_retries()), join(parent_of(uri), f".{random_id()}.tmp")
        try:
            with contextlib.suppress(TransientError):
                store._with_data("PUT", "CREATE", probe, {}, lambda: b"\0", list)
        finally:
            with contextlib.suppress(OSError):
                store._call("DELETE", "DELETE", probe)

    def _check_length(self, uri: str, params: Params, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield what HttpFS sends, and check its length. When HttpFS fails to read a block, it just ends its reply."""
        status = self._status(uri)
        if status is None:
            raise FileNotFoundError(errno.ENOENT, f"HDFS: File does not exist: {hdfs_path(uri)}")
        missing = min(status["length"] - params.get("offset", 0), params.get("length", status["length"]))
        for chunk in chunks:
            missing -= len(chunk)
            yield chunk
        if missing > 0:
            raise TransientError(f"HttpFS sent only a part of {uri}.")


def _size(body: Body) -> int:
    return len(body or b"") if body is None or isinstance(body, bytes) else os.fstat(body.fileno()).st_size


def _address(host: str) -> str:
    """Resolve a host name, since the NameNode knows a DataNode by its IP address."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        return host
