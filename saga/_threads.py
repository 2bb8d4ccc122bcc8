"""A thread pool and a background event loop, for code that cannot run in its caller's thread or loop."""

from __future__ import annotations

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_LIFE = 10.0


class Threads:
    """Unlike the standard executor, it has no limit and its threads are daemons: a hung tool blocks nothing."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, fn: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((future, partial(contextvars.copy_context().run, fn)))
        if not self._take_idle():
            threading.Thread(target=self._serve, name="saga-thread", daemon=True).start()
        return future

    def _take_idle(self) -> bool:
        with self._lock:
            taken = self._idle > 0
            self._idle -= taken
            return taken

    def _serve(self) -> None:
        while True:
            try:
                _fulfil(*self._jobs.get(timeout=_IDLE_LIFE))
            except queue.Empty:
                if self._take_idle():
                    return
                continue
            with self._lock:
                self._idle += 1

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine for a caller that has no loop. It is always the same loop, so clients can be reused."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_keep_running, args=[self._loop], name="saga-loop", daemon=True).start()
            loop = self._loop
        future: Future[T] = Future()

        async def relay() -> None:
            try:
                future.set_result(await coroutine)
            except asyncio.CancelledError:
                future.set_exception(RuntimeError("the tool was cancelled"))
            except BaseException as error:
                future.set_exception(error)

        asyncio.run_coroutine_threadsafe(relay(), loop)
        return future

    def close(self) -> None:
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            asyncio.run_coroutine_threadsafe(_stop_when_idle(), loop)


def _fulfil(future: Future[Any], fn: Callable[[], Any]) -> None:
    try:
        value = fn()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(value)


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _stop_when_idle() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)
    asyncio.get_running_loop().stop()
