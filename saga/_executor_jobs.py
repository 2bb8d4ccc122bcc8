"""Notes what an async attempt hands to threads. A cancel cannot stop those, so the attempt lasts as long as they do.

asyncio has no hook for this, and under `gather` or `wait_for` the job is not what the attempt awaits. So the loop's
`run_in_executor`, which `to_thread` uses too, is wrapped. The wrapper passes every call on unchanged.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

Jobs = set[Future[Any]]

_attempts: ContextVar[tuple[Jobs, ...]] = ContextVar("saga.jobs", default=())  # a tool may run a saga of its own
_wrapped: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


@contextmanager
def noted_in(jobs: Jobs) -> Iterator[None]:
    """Keep in `jobs` the unfinished jobs that this task starts meanwhile, or the tasks that it creates."""
    if (loop := asyncio.get_running_loop()) not in _wrapped:
        _wrapped.add(loop)
        _wrap(loop)
    token = _attempts.set((*_attempts.get(), jobs))
    try:
        yield
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
            _attempts.reset(token)


def _wrap(loop: Any) -> None:
    original = loop.run_in_executor

    def run_in_executor(*args: Any, **kwargs: Any) -> Any:
        future = original(*args, **kwargs)
        if (attempts := _attempts.get()) and (job := _job_behind(future)):
            for jobs in attempts:
                jobs.add(job)
                job.add_done_callback(jobs.discard)
        return future

    loop.run_in_executor = run_in_executor


def _job_behind(future: Any) -> Future[Any] | None:
    """asyncio keeps the executor's job only in the callback that passes a cancellation on."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__module__", None) == "asyncio.futures":
            cells = (cell.cell_contents for cell in callback.__closure__ or ())
            return next((it for it in cells if isinstance(it, Future)), None)
    return None
