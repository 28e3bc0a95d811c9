"""A TCP proxy in front of a real server. It counts requests, and can go down, slow or half-open."""

import collections
import contextlib
import re
import select
import socket
import ssl
import threading
import time
from urllib.parse import urlsplit

SLOW_SECONDS = 8
_REQUEST = re.compile(rb"(?:GET|HEAD|PUT|POST|PATCH|DELETE) \S+(?= HTTP/1)")


class TcpProxy:
    """Its clients speak plain HTTP. With `authority`, it speaks TLS to the server.

    For replicas to reach it, `host` is this machine's address in the test cluster's own network.
    """

    def __init__(self, upstream, authority=None, host="127.0.0.1"):
        self._upstream = urlsplit(upstream)
        self._tls = authority and ssl.create_default_context(cafile=authority)
        self._listener = socket.create_server((host, 0), backlog=1024)
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        self.requests = collections.Counter()
        self.trouble = None  # "down", "slow" or "half-open"
        self.troubled = 0  # how many connections have met it
        self.trouble_from = None  # a pattern for the request with which a trouble begins, and that trouble
        self.lose_reply_to = None  # a pattern for a request's method and path, until it has been met
        self._closed = False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        address = (self._upstream.hostname, self._upstream.port)
        with contextlib.suppress(OSError), client, socket.create_connection(address) as plain:
            for each in (client, plain):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(plain, server_hostname=address[0]) if self._tls else plain as server:
                self._pass(client, server)

    def _pass(self, client, server):
        loses, poll = False, select.poll()
        for each in (client, server):
            poll.register(each, select.POLLIN)
        while not self._closed:
            ready = dict(poll.poll(1000))
            if self.trouble in ("down", "half-open"):
                self.troubled += 1
                # A half-open connection stays so when the trouble is over, until its client gives up.
                swallows = self.trouble == "half-open"
                while swallows and client.recv(1 << 16):
                    pass
                return
            if client.fileno() in ready:
                if not (data := client.recv(1 << 20)):
                    return
                if request := _REQUEST.match(data):
                    loses = self._note(request[0].decode())
                if request and self.trouble in ("down", "half-open"):
                    # It has begun with this request, which does not arrive.
                    continue
                server.sendall(data)
            if server.fileno() in ready and (data := _available(server)) is not None:
                if loses or not data:
                    return
                client.sendall(data)

    def _note(self, request):
        """Whether its reply is to be lost."""
        self.requests[request.partition("?")[0]] += 1
        if (awaited := self.trouble_from) and re.match(awaited[0], request):
            self.trouble, self.trouble_from = awaited[1], None
        if self.trouble == "slow":
            self.troubled += 1
            time.sleep(SLOW_SECONDS)
        loses = self.lose_reply_to and re.match(self.lose_reply_to, request)
        if loses:
            self.lose_reply_to = None
        return loses


def _available(server):
    """None if only TLS itself had something to say."""
    server.setblocking(False)
    try:
        return server.recv(1 << 20)
    except ssl.SSLWantReadError:
        return None
    finally:
        server.setblocking(True)
