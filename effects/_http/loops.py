"""An `AsyncClient`'s connections work only on the event loop that made them, and a saga may be finished on another.

Passing the request to the client's own loop would hang while that is blocked, and be cut off when it closes.
"""

from __future__ import annotations

import asyncio
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary, ref

import httpx

from ..clients import background_loops

_homes: WeakKeyDictionary[httpx.AsyncClient, ref[asyncio.AbstractEventLoop]] = WeakKeyDictionary()


def for_this_loop(client: httpx.AsyncClient) -> httpx.AsyncClient:
    """The client itself on the application's loop that first used it. Elsewhere, a copy that shares no connection."""
    loop = asyncio.get_running_loop()
    if loop not in background_loops and _homes.setdefault(client, ref(loop))() is loop:
        return client
    apart = copy(client)
    apart._transport = _unpooled(client._transport)
    apart._mounts = {pattern: _unpooled(transport) for pattern, transport in client._mounts.items()}
    return apart


def _unpooled(transport: Any) -> Any:
    """It keeps no connection open, so it need not be closed. One that wraps another is copied with it."""
    if isinstance(transport, httpx.AsyncHTTPTransport):
        pool = copy(transport._pool)
        pool._connections, pool._requests, pool._max_keepalive_connections = [], [], 0
        changed = {"_pool": pool}
    elif isinstance(transport, httpx.AsyncBaseTransport):
        changed = {name: new for name, old in vars(transport).items() if (new := _unpooled(old)) is not old}
    else:
        return transport
    vars(apart := copy(transport)).update(changed)
    return apart if changed else transport
