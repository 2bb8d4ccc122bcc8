"""Thread pools and a background event loop, for code that cannot run in its caller's thread or loop."""

from __future__ import annotations

import asyncio
import contextvars
import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from .effects.clients import background_loops

T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]

_IDLE_LIFE = 10.0
_LOOP_THREADS = (
    1024  # for `asyncio.to_thread` and name lookups. The default is so few that one hung tool takes them all
)


class NoThread(RuntimeError):
    """A thread could not be started, as at a container's limit on tasks. What it was for has not run, and will not."""


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise NoThread(f"this process cannot start a thread ({str(error) or 'out of memory'})") from None
    return thread


class Threads:
    """Unlike the standard executor's, its threads are daemons, so a hung tool does not hold up the exit.

    Jobs beyond `limit` wait their turn. With no limit, one job never waits for another.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()  # each has a thread on its way to it
        self._backlog: deque[_Job] = deque()  # these have none
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._count = self._idle = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, fn: Callable[[], T]) -> Future[T]:
        """Raises `NoThread` if it cannot be run."""
        job = _job(fn)
        self._give(job)
        return job[0]

    def submit_or_keep(self, fn: Callable[[], T]) -> Future[T]:
        """For work that nobody else would do. If it gets no thread now, it waits for a free one or for `retry`."""
        job = _job(fn)
        self._give_or_keep(job)
        return job[0]

    @property
    def has_kept(self) -> bool:
        return bool(self._backlog)

    def retry(self) -> None:
        for _ in range(len(self._backlog)):
            try:
                job = self._backlog.popleft()
            except IndexError:
                return
            if not self._give_or_keep(job):
                return

    def _give_or_keep(self, job: _Job) -> bool:
        try:
            self._give(job)
        except NoThread:
            self._backlog.append(job)
            return False
        return True

    def _give(self, job: _Job) -> None:
        if self._take_idle():
            return self._jobs.put(job)
        if self._limit == math.inf:
            return self._start(job)
        with self._starting:  # so that no job is left to wait for a thread that then fails to start
            if self._count >= self._limit and self._wait_in_line(job):
                return
            try:
                self._start(job)
            except NoThread:
                if not self._wait_in_line(job):
                    raise

    def _start(self, job: _Job) -> None:
        start_thread("saga-thread", self._serve)
        with self._lock:
            self._count += 1
        self._jobs.put(job)

    def _wait_in_line(self, job: _Job) -> bool:
        """Leave a job to the threads that there are. False if there are none."""
        with self._lock:
            if self._idle:
                self._idle -= 1
                self._jobs.put(job)
            elif self._count:
                self._backlog.append(job)
            return self._count > 0

    def _take_idle(self, *, retire: bool = False) -> bool:
        with self._lock:
            taken = self._idle > 0
            self._idle -= taken
            self._count -= taken and retire
            return taken

    def _serve(self) -> None:
        while True:
            try:
                _fulfil(*self._jobs.get(timeout=_IDLE_LIFE))
            except queue.Empty:
                if self._take_idle(retire=True):
                    return
                continue
            with self._lock:
                try:
                    self._jobs.put(self._backlog.popleft())
                except IndexError:
                    self._idle += 1

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine for a caller that has no loop. It is always the same loop, so clients can be reused."""
        with self._lock:
            loop = self._loop or asyncio.new_event_loop()
            if self._loop is None:
                loop.set_default_executor(ThreadPoolExecutor(_LOOP_THREADS, "saga-loop"))
                try:
                    start_thread("saga-loop", partial(_keep_running, loop))
                except NoThread:
                    loop.close()
                    coroutine.close()
                    raise
                self._loop = loop
                background_loops.add(loop)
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


def _job(fn: Callable[[], T]) -> tuple[Future[T], Callable[[], T]]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future, partial(contextvars.copy_context().run, fn)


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
