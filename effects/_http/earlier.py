"""What a client had already sent when it gave its last error or response.

A connection that fails may be that of a hook, a redirect, a token refresh or a retry, after the write has landed.
Clients do not say so in the error, but its traceback still holds their earlier responses. This knows httpx, httpx2 and
requests by their classes' names, and imports none of them.
"""

from __future__ import annotations

import re
import socket
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

READS = ("GET", "HEAD", "OPTIONS")

_CLIENTS = {"httpx", "httpx2", "httpcore", "httpcore2", "requests", "urllib3"}
_NO_CONNECTION = {
    "ConnectError", "ConnectTimeout", "PoolTimeout", "NewConnectionError", "ConnectTimeoutError",
    "ClientConnectorError",
}  # fmt: skip


def is_turned_away(code: int) -> bool:
    """Whether a status shows that its own request was not carried out.

    Timeout middleware answers 408 or 499 after the handler has begun, and a framework may find that it must answer 406
    only as it renders the handler's result.
    """
    return code in (307, 308) or (400 <= code < 500 and code not in (406, 408, 499))


def never_connected(error: object) -> bool:
    """Whether the request that raised this error had no connection. Others may have gone before it."""
    while isinstance(error, BaseException):
        if isinstance(error, ConnectionRefusedError | socket.gaierror) or type(error).__name__ in _NO_CONNECTION:
            return True
        if _is_a_refused_tunnel(error):
            return True
        error = error.__cause__ or getattr(error, "reason", None) or next(iter(error.args), None)
    return False


def _is_a_refused_tunnel(error: BaseException) -> bool:
    """The `ProxyError` of requests can also come after the request has gone out."""
    if type(error) is OSError:
        return str(error).startswith("Tunnel connection failed")
    return type(error).__name__ == "ProxyError" and type(error).__module__.startswith(("httpx", "httpcore"))


def is_an_oauth_grant(request: Any) -> bool:
    """Whether it asks for an access token, by the field that every such request has."""
    fields = getattr(request, "__dict__", {})
    body = fields.get("_content") or fields.get("body")
    body = body.encode(errors="replace") if isinstance(body, str) else body
    return isinstance(body, bytes) and bool(re.search(rb'(?:^|&)grant_type=|^\{[^{]*"grant_type"', body[:8192]))


def request_of(it: object) -> Any:
    try:
        return getattr(it, "request", None)
    except RuntimeError:  # httpx raises it if there is none
        return None


def writes_before(reply: object) -> Iterator[Any]:
    """The requests behind an error or a response that may have had an effect, with None for one that is not known."""
    for item in held_by(reply):
        yield from (request for request in _writes_in(item) if getattr(request, "method", None) not in READS)
    if came_through(reply, "_send_request_body"):
        yield None  # it is the error of what the body was being read from


def held_by(reply: object) -> Iterator[Any]:
    """An error, the variables in its traceback from the outermost frame in, and the errors that led to it."""
    frames = _frames(reply)
    held = [reply, *(value for frame in frames for value in list(frame.f_locals.values()))]
    link = reply
    while isinstance(link, BaseException) and (link := link.__context__) and link.__traceback__:
        if link.__traceback__.tb_frame in frames:  # else the saga's caller was handling it
            held.append(link)
    for value in held:
        yield from value if type(value) is list else [value]


def came_through(error: object, function: str) -> bool:
    return any(frame.f_code.co_name == function for frame in _frames(error))


def under_way(error: object) -> list[Any]:
    """The requests that httpx had handed to a transport when the error was raised."""
    return [frame.f_locals.get("request") for frame in _frames(error) if frame.f_code.co_name == "_send_single_request"]


def has_custom_transport(error: object) -> bool:
    """Whether an error came through a transport that is not httpx's own, which may have tried more than once."""
    names = "handle_request", "handle_async_request"
    return any(frame.f_code.co_name in names and _package(frame) not in _CLIENTS for frame in _frames(error))


def _writes_in(it: Any) -> Iterator[Any]:
    """Nothing is asked of an object of another class, since a tool's variable may be a proxy or a lazy query."""
    kinds = {kind.__name__ for kind in type(it).__mro__ if str(kind.__module__).partition(".")[0] in _CLIENTS}
    if "Response" in kinds and isinstance(getattr(it, "status_code", None), int):
        for response in (*it.history, it):
            if not is_turned_away(response.status_code):
                yield request_of(response)
            yield from _writes_in(getattr(getattr(response, "raw", None), "retries", None))
    elif "Retry" in kinds:  # urllib3's, under requests
        for tried in it.history:
            if not (never_connected(tried.error) or is_turned_away(tried.status or 0)):
                yield tried
    elif not kinds.isdisjoint(("HTTPError", "RequestException")) and request_of(it):
        if (response := getattr(it, "response", None)) is not None:
            yield from _writes_in(response)
        elif not never_connected(it):
            yield it.request


def _frames(error: object) -> list[FrameType]:
    traceback = error.__traceback__ if isinstance(error, BaseException) else None
    return [frame for frame, _ in walk_tb(traceback) if _package(frame) != "saga"]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
