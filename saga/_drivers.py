"""The two drivers. Each runs a procedure's steps, one by blocking and one by awaiting; neither knows a rule."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ._engine.core.steps import Flush, Invoke, Pause, Procedure, Query, Spawn
from ._threads import Threads
from .effects.operation import current
from .stores.errors import StoreError
from .stores.writer import Writer, retry_transient

T = TypeVar("T")
log = logging.getLogger("saga")


def _timed_out(step: Invoke) -> TimeoutError:
    return TimeoutError(f"no reply within {step.timeout:g} s")


def _outside_the_saga(fn: Callable[[], T]) -> T:
    """A tool that calls an effect must not make it part of the saga that is running the tool."""
    token = current.set(None)
    try:
        return fn()
    finally:
        current.reset(token)


async def _awaited(step: Invoke, start: Callable[[], Any]) -> Any:
    token = current.set(None)
    try:
        value = start()
        if not inspect.iscoroutine(value):
            return value
        if step.timeout is None:
            return await value
        try:
            async with asyncio.timeout(step.timeout) as limit:
                return await value
        except TimeoutError as error:
            raise (_timed_out(step) if limit.expired() else error) from None
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
            current.reset(token)


class Drivers:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.threads = Threads()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, procedure: Procedure[T]) -> T:
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        while True:
            try:
                step = resume(answer)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                resume, answer = procedure.send, _BLOCKING[type(step)](self, step)
            except BaseException as error:
                resume, answer = procedure.throw, error

    async def arun(self, procedure: Procedure[T]) -> T:
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        while True:
            try:
                step = resume(answer)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                resume, answer = procedure.send, await _AWAITING[type(step)](self, step)
            except BaseException as error:
                resume, answer = procedure.throw, error

    def start(self, procedure: Procedure[None]) -> Future[None]:
        """Run a procedure on another thread."""
        future = self.threads.submit(partial(self.run, procedure))
        future.add_done_callback(_log_failure)
        return future

    def _on_thread(self, step: Invoke) -> Future[Any]:
        def call() -> Any:
            value = _outside_the_saga(step.fn)
            if inspect.iscoroutine(value):
                return self.threads.on_loop(_awaited(step, lambda: value)).result()
            return value

        return self.threads.submit(call)

    def _leave_running(self, step: Invoke, future: Future[Any]) -> None:
        step.left_running = True
        if late := step.late:
            future.add_done_callback(lambda done: self.start(late(*_value_and_error(done))))

    # Blocking.

    def _flush(self, step: Flush) -> None:
        self._writer.flush(step.journal)

    def _query(self, step: Query) -> Any:
        return retry_transient(step.fn)

    def _invoke(self, step: Invoke) -> Any:
        timeout = None
        if step.is_async:
            future = self.threads.on_loop(_awaited(step, step.fn))
        elif step.timeout is None:
            value = _outside_the_saga(step.fn)
            if not inspect.iscoroutine(value):
                return value
            future = self.threads.on_loop(_awaited(step, lambda: value))
        else:
            future, timeout = self._on_thread(step), step.timeout
        try:
            if not wait([future], timeout).done:
                raise _timed_out(step)
        except BaseException:
            self._leave_running(step, future)
            raise
        return future.result()

    def _pause(self, step: Pause) -> None:
        woken = threading.Event()
        step.signal.waiters.append(woken.set)
        try:
            if step.signal.count == step.seen:
                woken.wait(step.seconds)
        finally:
            step.signal.waiters.remove(woken.set)

    def _spawn(self, step: Spawn) -> None:
        if step.alone:
            self.run(step.procedure)
        else:
            self.start(step.procedure)

    # Awaiting.

    def _aflush(self, step: Flush) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        self._writer.submit(step.journal, future)
        return future

    def _aquery(self, step: Query) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self.threads.submit(partial(retry_transient, step.fn)))

    async def _ainvoke(self, step: Invoke) -> Any:
        if step.is_async:
            return await _awaited(step, step.fn)
        future = self._on_thread(step)
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: _wake(ended))
        try:
            await asyncio.wait([ended], timeout=step.timeout)
            if not future.done():
                raise _timed_out(step)
        except BaseException:
            self._leave_running(step, future)
            raise
        value, error = _value_and_error(future)
        if error:
            raise RuntimeError("the tool raised StopIteration") if isinstance(error, StopIteration) else error
        return value

    async def _apause(self, step: Pause) -> None:
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        step.signal.waiters.append(wake := partial(_wake, woken))
        try:
            if step.signal.count == step.seen:
                await asyncio.wait([woken], timeout=step.seconds)
        finally:
            step.signal.waiters.remove(wake)

    async def _aspawn(self, step: Spawn) -> None:
        if step.elsewhere:
            return self._spawn(step)
        self.start_on_loop(step.procedure)  # always a task of its own, so that cancelling the caller does not stop it

    def start_on_loop(self, procedure: Procedure[None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if inspect.getgeneratorstate(procedure) == inspect.GEN_CREATED:  # its loop closed before it began
                self.start(procedure)

        task = asyncio.ensure_future(self.arun(procedure))
        self._tasks.add(task)
        task.add_done_callback(ended)
        task.add_done_callback(_log_failure)


def _value_and_error(future: Future[Any]) -> tuple[Any, BaseException | None]:
    try:
        return future.result(), None
    except BaseException as error:
        return None, error


def _wake(future: asyncio.Future[None]) -> None:
    with suppress(RuntimeError):  # the loop was closed meanwhile
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(None))


def _log_failure(done: Future[None] | asyncio.Future[None]) -> None:
    if error := (None if done.cancelled() else done.exception()):
        exc_info = None if isinstance(error, StoreError) else error
        log.warning("work in the background stopped: %s", error, exc_info=exc_info)


_Handlers = dict[type, Callable[[Drivers, Any], Any]]
_BLOCKING: _Handlers = {
    Flush: Drivers._flush,
    Query: Drivers._query,
    Invoke: Drivers._invoke,
    Pause: Drivers._pause,
    Spawn: Drivers._spawn,
}
_AWAITING: _Handlers = {
    Flush: Drivers._aflush,
    Query: Drivers._aquery,
    Invoke: Drivers._ainvoke,
    Pause: Drivers._apause,
    Spawn: Drivers._aspawn,
}
