"""What an HTTP status or a failed connection proves. It knows httpx and requests by shape, and imports neither."""

from __future__ import annotations

import socket
from typing import Any
from urllib.parse import urlsplit

from .outcomes import Denied, Failure, NotSent, Refusal, Rejected, Unknown, raw
from .retry_after import retry_after

_NO_CONNECTION = {
    "ConnectError", "ConnectTimeout", "PoolTimeout", "NewConnectionError", "ConnectTimeoutError",
    "ClientConnectorError",
}  # fmt: skip


def classify(reply: object) -> Exception | None:
    """For an effect that makes one write with httpx or requests, and raises for its status or returns the response."""
    response: Any = getattr(reply, "response", None) if isinstance(reply, BaseException) else reply
    request = _request_of(reply) or _request_of(response)
    code = getattr(response, "status_code", None)
    verdict: Exception
    if request and never_connected(reply):
        verdict = NotSent(f"{urlsplit(str(request.url)).hostname} could not be reached")
    elif isinstance(code, int) and code >= 400 and not getattr(response, "history", None):  # else it was acted on
        verdict = of_status(response, first=True)
    else:
        return None
    if isinstance(verdict, Failure):
        verdict._of_a_read = getattr(request, "method", None) in ("GET", "HEAD")
    return verdict


def of_status(response: Any, *, first: bool) -> Exception:
    """For a response that is not a success."""
    code, wait, said = response.status_code, retry_after(response.headers), account(response)
    if code in (425, 429):
        return NotSent(said, retry_after=wait)
    if code in (401, 403, 407):
        return Denied(said)
    if code in (307, 308):
        return Denied(f"{said}. Redirects are not followed: correct the base_url or the path")
    if not 400 <= code < 500 or code in (408, 499):  # timeout middleware answers 408 after the handler has begun
        return Unknown(said, retry_after=wait)
    if response.headers.get("Idempotent-Replayed", "").lower() == "true":
        return raw(Rejected(said))
    if code == 409 and (wait is not None or not first):
        return Unknown(said, retry_after=wait)  # a request with this key is still running
    return raw(Refusal(said))  # it may come before the key is looked at, or because an earlier attempt worked


def account(response: Any) -> str:
    """The path and the query are left out, as is the body of a refused login: each may hold a credential."""
    code, request = response.status_code, _request_of(response)
    url = urlsplit(str(request.url) if request else "")
    line = f"{request.method} to {url.hostname} got {code}" if request else f"it got {code}"
    content = vars(response).get("_content")
    if not content or code in (401, 403, 407) or 300 <= code < 400:
        return line
    text = response.text[:2000].replace(url.path, "/***") if len(url.path) > 1 else response.text
    return f"{line}: {' '.join(text[:300].split())}"


def _request_of(it: object) -> Any:
    try:
        return getattr(it, "request", None)
    except RuntimeError:  # httpx raises it if there is none
        return None


def never_connected(error: object) -> bool:
    while isinstance(error, BaseException):
        if isinstance(error, ConnectionRefusedError | socket.gaierror) or type(error).__name__ in _NO_CONNECTION:
            return True
        error = error.__cause__ or getattr(error, "reason", None) or next(iter(error.args), None)
    return False
