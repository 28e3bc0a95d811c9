"""Read one connection's requests, and write their answers."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import traceback
import zlib
from http.server import BaseHTTPRequestHandler
from typing import Any

from .errors import RequestError
from .model import Model
from .routes import answer

IDLE_SECONDS = 120
MAX_BODY_BYTES = 64 << 20
# Parsed, a body takes up to thirty times its size. Larger ones than this take turns, and their lists are counted.
LARGE_BYTES, MAX_LISTS = 2 << 20, 5_000_000
_TURN = threading.Lock()
_TOO_LARGE = f"The request has more than {MAX_BODY_BYTES >> 20} MB or {MAX_LISTS:,} lists. Send fewer rows at a time."


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 1 << 16  # headers and body leave in one packet
    timeout = IDLE_SECONDS

    def __init__(self, client: socket.socket, model: Model) -> None:
        self.request, self._model, self.close_connection = client, model, False
        self.setup()

    def close(self) -> None:
        self.finish()

    def has_read_ahead(self) -> bool:
        """Whether the next request has begun, so that no other process could take the connection over."""
        self.connection.settimeout(0)
        try:
            return bool(self.rfile.peek(1))  # type: ignore[attr-defined]
        finally:
            self.connection.settimeout(IDLE_SECONDS)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """For what is not even HTTP."""
        self.close_connection, self.request_version = True, self.protocol_version
        self._send(min(code, 400) if code >= 500 else code, {"error": f"Malformed request: {message or code}"[:500]})
        self._linger()

    def _respond(self) -> None:
        body = None
        try:
            body = self._read_body()
            with _TURN if len(body) > LARGE_BYTES else contextlib.nullcontext():
                content = answer(self._model, self.command, self.path, body)
            self._send(200, content)
        except RequestError as refusal:
            self.close_connection = self.close_connection or body is None
            self._send(refusal.status, {"error": str(refusal)})
            if body is None:
                self._linger()
        except OSError:
            self.close_connection = True
        except Exception as error:
            traceback.print_exc()
            self._send(500, {"error": f"{type(error).__name__}: {str(error)[:500]}"})

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = _respond

    def _read_body(self) -> bytes:
        try:
            if self.headers.get("Transfer-Encoding", "").lower() == "chunked":
                chunks = bytearray()
                while size := int(self.rfile.readline(256).partition(b";")[0], 16):
                    chunks += self._read(size, len(chunks))
                    self.rfile.readline(256)
                self.rfile.readline(256)
                body = bytes(chunks)
            else:
                body = self._read(int(self.headers.get("Content-Length", 0)), 0)
            if self.headers.get("Content-Encoding", "").lower() == "gzip":
                body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
        except (ValueError, zlib.error):
            raise RequestError("Malformed request: its length or encoding is wrong") from None
        if len(body) > MAX_BODY_BYTES or (len(body) > LARGE_BYTES and sum(map(body.count, b"[{")) > MAX_LISTS):
            raise RequestError(_TOO_LARGE, 413)
        return body

    def _read(self, size: int, so_far: int) -> bytes:
        if size < 0:
            raise ValueError(size)
        if so_far + size > MAX_BODY_BYTES:
            raise RequestError(_TOO_LARGE, 413)
        return self.rfile.read(size)

    def _send(self, status: int, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
        self.wfile.flush()

    def _linger(self) -> None:
        """Closing with data unread resets the connection, and a client that is still sending would miss the answer."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(2)
            for _ in range(4096):
                if not self.connection.recv(1 << 20):
                    return

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        # curl waits for this before it sends a large body.
        self.wfile.flush()
        return True

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would grow the log without end."""
