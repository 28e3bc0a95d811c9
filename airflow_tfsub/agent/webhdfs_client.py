"""The agent's WebHDFS client, on the standard library alone."""

from __future__ import annotations

import json
import os
import threading
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from .connections import Connections, Span
from .patience import Passing
from .webhdfs import Body, WebHdfs
from .webhdfs_replies import Reply, Standby, checked, content_of

_LOGGING_IN = threading.Lock()


class Client(WebHdfs):
    """`access` holds `urls`, `params` and `headers`, and for TLS `verify` and the client's `certificate`.

    With a `login`, it gets itself a new delegation token whenever it has none that is good.
    """

    def __init__(self, access: dict[str, Any], patience: float) -> None:
        super().__init__(patience)
        self._access = access
        self._active = 0
        self._connections = Connections(access.get("verify", True), access.get("certificate"))

    def _ask(self, method: str, op: str, path: str, params: dict[str, Any]) -> Reply:
        used = self._access["params"]
        try:
            return self._ask_active(method, path, {"op": op, **params, **used})
        except PermissionError as error:
            if not self._can_renew(error, used):
                raise
        with _LOGGING_IN:
            if self._access["params"] is used:
                query = {"op": "GETDELEGATIONTOKEN", **self._access["login"]["params"]}
                answer = json.loads(b"".join(content_of(self._ask_active("GET", "/", query, log_in=True))))
                self._access["params"] = {"delegation": answer["Token"]["urlString"]}
        return self._ask_active(method, path, {"op": op, **params, **self._access["params"]})

    def _can_renew(self, error: PermissionError, params: dict[str, str]) -> bool:
        return "login" in self._access and ("delegation" not in params or "token" in str(error).lower())

    def _ask_active(self, method: str, path: str, params: dict[str, Any], log_in: bool = False) -> Reply:
        urls, first = self._access["urls"], self._active
        query = urlencode(params, quote_via=quote)
        faults: list[Passing] = []
        for step in range(len(urls)):
            number = (first + step) % len(urls)
            try:
                reply = self._request(method, f"{urls[number]}/webhdfs/v1{quote(path)}?{query}", None, log_in)
            except Passing as error:
                faults.append(error)
                continue
            try:
                reply, self._active = checked(reply), number
                return reply
            except Standby as error:
                faults.append(error)
        raise Passing("; ".join(map(str, faults)))

    def _send(self, method: str, url: str, body: Body) -> Reply:
        try:
            return checked(self._request(method, url, body))
        except PermissionError as error:
            if self._can_renew(error, self._access["params"]):
                # It has expired on the way from the NameNode.
                raise Passing(str(error)) from None
            raise

    def _request(self, method: str, url: str, body: Body, log_in: bool = False) -> Reply:
        where = urlsplit(url)
        headers = {"Content-Type": "application/octet-stream"}
        if any(urlsplit(known)[:2] == where[:2] for known in self._access["urls"]):
            headers.update(self._access["headers"])
        if log_in:
            from .spnego import negotiate

            login = self._access["login"]
            headers["Authorization"] = negotiate(login["keytab"], login["principal"], str(where.hostname))
        content = body if body is None or isinstance(body, bytes) else Span(body, 0, os.fstat(body.fileno()).st_size)
        response = self._connections.request(method, url, headers, content)
        return Reply(response.status, response.headers.get("Location"), response.chunks)
