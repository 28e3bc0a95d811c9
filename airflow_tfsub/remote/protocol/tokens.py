"""Check the bearer token of a service's request. Replicas keep only the digests of the tokens that they accept."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import json
import time

TOKEN_FILE = "token.json"
# The URL parameter that opens a TensorBoard in a browser.
TICKET_PARAMETER = "tfsub_ticket"
UNAUTHORIZED = (
    'This service needs the header "Authorization: Bearer TOKEN". `tfsub endpoints --token` prints the token.'
)
_CACHE_SECONDS = 1.0


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def make_ticket(digest: str, seconds: float, purpose: str = TICKET_PARAMETER) -> str:
    """Return a text that stands in for a token, for one purpose and until it expires. It does not reveal the token."""
    expires = str(round(time.time() + seconds))
    return f"{expires}.{_signature(digest, purpose + expires)}"


def _signature(digest: str, text: str) -> str:
    return hmac.new(digest.encode(), text.encode(), "sha256").hexdigest()


class TokenGuard:
    """Checks credentials against a local JSON file, which has each accepted digest with its expiry time or null."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._accepted: dict[str, float | None] = {}
        self._read_at = float("-inf")

    def admits(self, authorization: str) -> bool:
        """Tell whether an Authorization header has an accepted token, as a bearer token or as a browser's password."""
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                scheme, token = "bearer", base64.b64decode(token).decode().partition(":")[2]
        digest = digest_of(token.strip())
        return scheme.lower() == "bearer" and (digest in self._digests(_CACHE_SECONDS) or digest in self._digests(0))

    def ticket_digest(self, ticket: str, purpose: str = TICKET_PARAMETER) -> str | None:
        """Return the accepted digest that has signed an unexpired ticket, or None."""
        expires, _, signature = ticket.partition(".")
        if not (ticket.isascii() and expires.isdigit() and float(expires) > time.time()):
            return None
        signatures = ((digest, _signature(digest, purpose + expires)) for digest in self._digests(0))
        return next((digest for digest, valid in signatures if hmac.compare_digest(valid, signature)), None)

    def _digests(self, max_age: float) -> list[str]:
        if time.monotonic() - self._read_at >= max_age:
            with contextlib.suppress(OSError), open(self.path, "rb") as file:
                self._accepted, self._read_at = json.load(file), time.monotonic()
        return [digest for digest, expires in self._accepted.items() if expires is None or expires > time.time()]
