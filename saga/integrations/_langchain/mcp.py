"""What is particular to the tools of `langchain.mcp`. It is not imported, since it needs an extra."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

_MODULE = "langchain.mcp"


def is_a_lost_reply(error: Exception) -> bool:
    """The client raises one class for a server's error and, with a cause, for a call that got no result."""
    return type(error).__module__.startswith(_MODULE) and error.__cause__ is not None


async def on_its_loop(fn: Callable[..., Any], call: Coroutine[Any, Any, Any]) -> Any:
    """Await a call of `fn`. An open session answers only on its own event loop, and a worker has another."""
    loop = _loop_of(fn)
    if loop is None or loop is asyncio.get_running_loop() or not loop.is_running():
        return await call
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, loop))


def target_of(fn: Callable[..., Any]) -> tuple[Any, str] | None:
    """The client and the server's tool that it calls. Each listing makes new functions for them."""
    if not (inspect.isfunction(fn) and fn.__module__.startswith(_MODULE)):
        return None
    bound = inspect.getclosurevars(fn).nonlocals
    return bound.get("client"), getattr(bound.get("tool"), "name", "")


def _loop_of(fn: Callable[..., Any]) -> asyncio.AbstractEventLoop | None:
    client, _ = target_of(fn) or (None, "")
    for member in getattr(client, "clients", {"": client}).values():
        session: asyncio.Task[Any] | None = getattr(getattr(member, "_session_state", None), "session_task", None)
        if session and not session.done():
            return session.get_loop()
    return None
