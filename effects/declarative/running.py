"""Running a table's calls, which are written once as a coroutine, on plain and async tools alike.

Plain tools are called on the thread that the coordinator chose, with no event loop, as a hand-written undo would be.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from ..call import Call
from ..signatures import Function
from .tool import Work

_on_a_loop: ContextVar[bool] = ContextVar("saga.on_a_loop", default=True)


class _Begun:
    """A coroutine that has been started, which `await` would refuse."""

    def __init__(self, work: Coroutine[Any, Any, Any]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._work.__await__()


def function(work: Work, *, is_async: bool) -> Callable[[Call], Any]:
    async def awaited(call: Call) -> Any:
        return await work(call)

    def plain(call: Call) -> Any:
        coroutine, token = work(call), _on_a_loop.set(False)
        try:
            coroutine.send(None)
        except StopIteration as end:
            return end.value
        finally:
            _on_a_loop.reset(token)
        return _Begun(coroutine)  # a plain tool returned an awaitable, so the coordinator awaits the rest

    return awaited if is_async else plain


async def call(tool: Function, start: Callable[[], Any]) -> Any:
    """Call a tool, and run to its end any work that it returns."""
    value = start() if tool.is_async else await _blocking(start)
    while isinstance(value, Generator | Future | AsyncGenerator) or inspect.isawaitable(value):
        work = value
        if isinstance(work, Generator):
            value = await _blocking(lambda work=work: _exhausted(work))  # type: ignore[misc]
        elif isinstance(work, Future):
            value = await _blocking(work.result)
        else:
            await asyncio.sleep(0)  # which ends `plain`, if that is running this
            value = await work if isinstance(work, Awaitable) else [item async for item in work]
        if value is work:  # a client's response may give itself
            break
    return value


async def _blocking(fn: Callable[[], Any]) -> Any:
    return await asyncio.to_thread(fn) if _on_a_loop.get() else fn()


def _exhausted(generator: Generator[Any, None, Any]) -> Any:
    """What it returns, or else the list of its items."""
    items = []
    while True:
        try:
            items.append(next(generator))
        except StopIteration as end:
            return items if end.value is None else end.value
