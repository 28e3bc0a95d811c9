"""Signed requests to S3, with its errors as those that a file system raises."""

from __future__ import annotations

import errno
import hashlib
import hmac
import re
import time
from typing import Any, Callable, NamedTuple
from urllib.parse import quote, urlsplit

from .connections import Connections, Response, Span
from .patience import Passing

_ERRNO = {404: errno.ENOENT, 403: errno.EACCES, 412: errno.EEXIST, 416: errno.ERANGE}
_PASSING = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "ExpiredToken")


class Keys(NamedTuple):
    access: str
    secret: str
    token: str | None = None


class S3Client:
    """`access` may hold `endpoint_url`, `region_name` and `verify`."""

    def __init__(self, access: dict[str, Any], keys: Callable[[], Keys]) -> None:
        self._access, self._keys = access, keys
        self._connections = Connections(access.get("verify", True), proxies=True)
        self._regions: dict[str, str] = {}

    def request(
        self,
        method: str,
        bucket: str,
        key: str,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
        body: bytes | Span | None = None,
    ) -> Response:
        region = self._regions.get(bucket) or self._access.get("region_name") or "us-east-1"
        pairs = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted((query or {}).items()))
        url = f"{self._root(bucket, region)}{key and '/'}{quote(key)}?{pairs}"
        signed = sign(method, url, headers or {}, body, self._keys(), region, time.time())
        response = self._connections.request(method, url, signed, body)
        if response.status < 300:
            return response
        text = b"".join(response.chunks).decode(errors="replace")
        elsewhere = response.headers.get("x-amz-bucket-region") or field(text, "Region")
        # Several threads may learn it at once, and a server that keeps changing its mind is not followed.
        if elsewhere and elsewhere != region and self._regions.setdefault(bucket, elsewhere) == elsewhere:
            return self.request(method, bucket, key, query, headers, body)
        raise error_of(response.status, text, f"s3://{bucket}/{key}")

    def _root(self, bucket: str, region: str) -> str:
        if self._access.get("endpoint_url"):
            return f"{self._access['endpoint_url'].rstrip('/')}/{bucket}"
        host = f"s3.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"
        # Amazon's certificate does not cover a name with dots.
        return f"https://{host}/{bucket}" if "." in bucket else f"https://{bucket}.{host}"


def sign(
    method: str, url: str, headers: dict[str, str], body: bytes | Span | None, keys: Keys, region: str, now: float
) -> dict[str, str]:
    """The headers, with Signature Version 4. The URL must be in its canonical form."""
    where, stamp = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    content = "UNSIGNED-PAYLOAD" if isinstance(body, Span) else hashlib.sha256(body or b"").hexdigest()
    signed = {**headers, "host": where.netloc, "x-amz-content-sha256": content, "x-amz-date": stamp}
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    names, scope = sorted(signed), [stamp[:8], region, "s3", "aws4_request"]
    lines = [method, where.path or "/", where.query, *(f"{name}:{signed[name]}" for name in names), ""]
    digest = hashlib.sha256("\n".join([*lines, ";".join(names), content]).encode()).hexdigest()
    signature = f"AWS4{keys.secret}".encode()
    for part in (*scope, f"AWS4-HMAC-SHA256\n{stamp}\n{'/'.join(scope)}\n{digest}"):
        signature = hmac.digest(signature, part.encode(), "sha256")
    proof = f"Credential={keys.access}/{'/'.join(scope)}, SignedHeaders={';'.join(names)}, Signature={signature.hex()}"
    return {**signed, "authorization": f"AWS4-HMAC-SHA256 {proof}"}


def field(xml: str, name: str) -> str:
    match = re.search(f"<{name}>(.*?)</{name}>", xml, re.DOTALL)
    return match.group(1) if match else ""


def error_of(status: int, text: str, uri: str) -> OSError:
    code = field(text, "Code")
    message = f"{uri}: S3 answered {code or status}. {field(text, 'Message')}".strip()
    if status == 507 or "Quota" in code:
        return OSError(errno.ENOSPC, message)
    if (status >= 500 and status != 501) or status == 429 or code in _PASSING:
        return Passing(message)
    cure = " Check the keys in the connection that `s3_conn_id` names." if status == 403 else ""
    return OSError(_ERRNO.get(status, errno.EIO), message + cure)
