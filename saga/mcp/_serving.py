"""The gateway's two transports."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import uvicorn
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .._access import LOOPBACK, has_bearer_token
from ._format import Config
from ._gateway import Gateway

_LARGEST_REQUEST = 17 << 20  # a little over the journal's limit on arguments
_HAND_OVER = 0.1  # for the SDK to start the last request, or to write the last reply


async def _input_lines(gateway: Gateway, stop: asyncio.Event) -> AsyncIterator[str]:
    """The SDK's own reader cannot be stopped by a signal, and at the end of its input it drops unanswered calls."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def read() -> None:
        with (
            suppress(RuntimeError, OSError),
            open(sys.stdin.fileno(), encoding="utf-8-sig", errors="replace", closefd=False) as stream,
        ):
            for line in stream:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(stop.set)

    threading.Thread(target=read, name="saga-stdin", daemon=True).start()
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: lines.put_nowait(None))
    while (line := await lines.get()) is not None:
        yield line
    await asyncio.sleep(_HAND_OVER)
    await gateway.exchanges.drain()
    await asyncio.sleep(_HAND_OVER)


async def over_stdio(gateway: Gateway, stop: asyncio.Event) -> None:
    """While it runs, the SDK sends whatever else is written to stdout to stderr."""
    async with stdio_server(stdin=cast(Any, _input_lines(gateway, stop))) as (incoming, outgoing):
        options = gateway.server.create_initialization_options(NotificationOptions(tools_changed=True))
        await gateway.server.run(incoming, outgoing, options)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        authorization = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] != "lifespan" and not has_bearer_token(authorization, token.encode()):
            refusal = PlainTextResponse("Send the gateway's token as a bearer", 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        await app(scope, receive, send)

    return guard


def application(server: Server[Any], config: Config, host: str, token: str | None) -> ASGIApp:
    """A page in a browser can reach loopback, so Host and Origin are checked with or without a token."""
    hosts = [f"{name}{port}" for name in (*LOOPBACK, f"[{host}]" if ":" in host else host) for port in ("", ":*")]
    security = TransportSecuritySettings(
        allowed_hosts=hosts + [f"{name}{port}" for name in config.allowed_hosts for port in ("", ":*")],
        allowed_origins=[origin.rstrip("/") for origin in config.allowed_origins],
    )
    app = server.streamable_http_app(transport_security=security, max_request_body_size=_LARGEST_REQUEST)
    return _guarded(app, token) if token else app


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again as it ends, before the calls in flight have been waited for


async def over_http(app: ASGIApp, listener: socket.socket, stop: asyncio.Event) -> None:
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=5))
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    stopping.cancel()
