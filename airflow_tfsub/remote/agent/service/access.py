"""Decide whether the proxy lets a request through, and log a browser in."""

from __future__ import annotations

import re
from email.message import Message
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode

from airflow_tfsub.remote.protocol.tokens import TICKET_PARAMETER, UNAUTHORIZED, TokenGuard, make_ticket

SESSION_SECONDS = 12 * 3600
# A cookie is signed for another purpose than a link, or it could be swapped for a new one without end.
_SESSION = "session"
_COOKIE = re.compile(r"(?:^|;)\s*tfsub-\w+=([\w.]+)")
_LOG_IN = "Open this TensorBoard by its link in Airflow, or give `tfsub endpoints NAME --token` as the password."


class ProxyReply(NamedTuple):
    """A response of the proxy's own."""

    status: int
    message: str
    headers: tuple[tuple[str, str], ...] = ()


def check_access(guard: TokenGuard, path: str, headers: Message, for_browsers: bool) -> ProxyReply | None:
    """Return the response that a request gets in place of the server's, or None if it may pass."""
    if not for_browsers:
        challenge = ProxyReply(401, UNAUTHORIZED, (("WWW-Authenticate", "Bearer"),))
        return None if guard.admits(headers.get("Authorization", "")) else challenge
    query = parse_qs(path.partition("?")[2])
    for ticket in query.pop(TICKET_PARAMETER, [])[:1]:
        if digest := guard.ticket_digest(ticket):
            # Browsers share cookies between the ports of a host, so each service has a name of its own.
            name, session = f"tfsub-{digest[:12]}", make_ticket(digest, SESSION_SECONDS, _SESSION)
            cookie = f"{name}={session}; Max-Age={SESSION_SECONDS}; Path=/; HttpOnly; SameSite=Lax"
            location = f"./?{urlencode(query, doseq=True)}" if query else "./"
            return ProxyReply(303, "Logged in.", (("Location", location), ("Set-Cookie", cookie)))
    sessions = _COOKIE.findall(headers.get("Cookie", ""))
    if guard.admits(headers.get("Authorization", "")) or any(guard.ticket_digest(each, _SESSION) for each in sessions):
        return None
    return ProxyReply(401, _LOG_IN, (("WWW-Authenticate", 'Basic realm="TensorBoard"'),))
