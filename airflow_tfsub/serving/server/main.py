"""The zipapp's entry: `python server.pyz DESCRIPTOR CONFIG`, where the descriptor is a listening socket."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
import threading
import traceback
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .errors import Refusal
from .models import Models
from .routes import answer

MAX_BODY_BYTES = 64 << 20
_TOO_LARGE = f"The request is larger than {MAX_BODY_BYTES >> 20} MB. Send fewer rows at a time."


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 1 << 16  # headers and body leave in one packet
    timeout = 120
    models = Models()

    def _respond(self) -> None:
        body = None
        try:
            body = self._read_body()
            self._send(200, answer(self.models, self.command, self.path, body))
        except Refusal as refusal:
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
                body = b""
                while size := int(self.rfile.readline(256).partition(b";")[0], 16):
                    body += self._read(size, len(body))
                    self.rfile.readline(256)
                self.rfile.readline(256)
            else:
                body = self._read(int(self.headers.get("Content-Length", 0)), 0)
            if self.headers.get("Content-Encoding", "").lower() == "gzip":
                body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
        except (ValueError, zlib.error):
            raise Refusal("Malformed request: its length or encoding is wrong") from None
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(_TOO_LARGE, 413)
        return body

    def _read(self, size: int, so_far: int) -> bytes:
        if size < 0:
            raise ValueError(size)
        if so_far + size > MAX_BODY_BYTES:
            raise Refusal(_TOO_LARGE, 413)
        return self.rfile.read(size)

    def _send(self, status: int, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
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


def main() -> int:
    descriptor, config = sys.argv[1:]
    server = ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = socket.socket(fileno=int(descriptor))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    Handler.models.follow(config)
    return 1
