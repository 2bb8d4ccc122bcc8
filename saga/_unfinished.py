"""Work that a user's function returned without doing it: awaitables, futures and generators, and how each is ended."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from ._engine.core.steps import Invoke

_PLAIN = frozenset((type(None), bool, int, float, str, dict, list, tuple))


def is_unfinished(step: Invoke, value: Any) -> bool:
    if type(value) in _PLAIN:
        return False
    if isinstance(value, Awaitable):
        # A pool or a client can be awaited too. From `deps`, it is the result.
        return bool(step.leg) or isinstance(value, Coroutine) or not hasattr(value, "__aenter__")
    return isinstance(value, Future | AsyncGenerator) or is_lazy(value)


def is_lazy(value: Any) -> bool:
    """A generator, or the like of `map`. Other iterators, such as files and cursors, are results."""
    if type(value) in _PLAIN:
        return False
    lazy = isinstance(value, Generator) or (
        isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")
    )
    return lazy and not isinstance(value, Awaitable)


def needs_a_loop(value: Any) -> bool:
    """Whether it runs only while it is awaited, so that a timeout can stop it."""
    return isinstance(value, Awaitable | AsyncGenerator) and not (asyncio.isfuture(value) or isinstance(value, Future))


def exhaust(step: Invoke, iterator: Iterator[Any]) -> Any:
    """The list of its items. If it also returns a value, that is the reply, but for a read that has items."""
    items: list[Any] = []
    while True:
        try:
            items.append(next(iterator))
        except StopIteration as stop:
            is_read = step.leg is not None and step.leg.op.read_only
            return items if stop.value is None or (items and is_read) else stop.value


async def to_its_end(value: Awaitable[Any] | AsyncGenerator[Any, None]) -> Any:
    return await value if isinstance(value, Awaitable) else [item async for item in value]


class Stepped:
    """Awaits a step's coroutine with its context variables. A task of its own would change how it is cancelled."""

    def __init__(self, context: Context, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._context, self._coroutine = context, coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        run, coroutine = self._context.run, self._coroutine
        resume: Any = coroutine.send
        answer: Any = None
        while True:
            try:
                request = run(resume, answer)
            except StopIteration as stop:
                return stop.value
            try:
                resume, answer = coroutine.send, (yield request)
            except GeneratorExit:
                run(coroutine.close)
                raise
            except BaseException as error:
                resume, answer = coroutine.throw, error


def watched(theirs: Future[Any] | asyncio.Future[Any]) -> Future[Any]:
    """A future of ours that ends when theirs does. Theirs is never cancelled, as that may not stop its work."""
    ours: Future[Any] = Future()

    def copy(done: Any) -> None:
        if done.cancelled():
            ours.set_exception(RuntimeError("the future that it returned was cancelled"))
        elif (error := done.exception()) is not None:
            ours.set_exception(error)
        else:
            ours.set_result(done.result())

    if theirs.done():
        copy(theirs)
    elif isinstance(theirs, Future):
        theirs.add_done_callback(copy)
    else:
        theirs.get_loop().call_soon_threadsafe(theirs.add_done_callback, copy)
    return ours


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
