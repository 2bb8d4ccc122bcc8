"""Notes the work that an async call hands to threads and tasks. A cancel may not stop it, so the call lasts as long.

asyncio has no hook for this, and under `gather` or `shield` the work is not what the call awaits. So the loop's
`run_in_executor`, which `to_thread` uses too, and its `create_task` are wrapped. Every call is passed on unchanged.
"""

from __future__ import annotations

import asyncio
from _thread import start_new_thread
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakSet, finalize, ref


class Noted:
    """While it is entered, `jobs` has a future for each unfinished piece of work that this task hands off."""

    __slots__ = ("_token", "jobs", "tasks")

    def __init__(self, jobs: set[Future[Any]]) -> None:
        self.jobs = jobs
        self.tasks: set[ref[Any]] = set()  # its own, and those that one of these waits for

    def __enter__(self) -> None:
        loop: Any = asyncio.get_running_loop()
        if loop not in _wrapped:
            _wrapped.add(loop)
            loop.run_in_executor = partial(_run_in_executor, loop.run_in_executor)
            loop.create_task = partial(_create_task, loop, loop.create_task)
        if task := asyncio.current_task(loop):
            self.tasks.add(ref(task))
        self._token = _calls.set((*_calls.get(), self))

    def __exit__(self, *error: object) -> None:
        token = self._token
        del self._token  # a task that the call started keeps this object, and must not keep the caller's variables
        with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
            _calls.reset(token)

    def add(self, job: Future[Any]) -> None:
        self.jobs.add(job)
        job.add_done_callback(self.jobs.discard)


_calls: ContextVar[tuple[Noted, ...]] = ContextVar("saga.calls", default=())  # a tool may run a saga of its own
_wrapped: WeakSet[Any] = WeakSet()


def _run_in_executor(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    future = original(*args, **kwargs)
    if (calls := _calls.get()) and (job := _job_behind(future)):
        for call in calls:
            call.add(job)
    return future


def _job_behind(future: Any) -> Future[Any] | None:
    """asyncio keeps the executor's job only in the callback that passes a cancellation on."""
    for callback in _callbacks_of_asyncio(future):
        cells = (cell.cell_contents for cell in callback.__closure__ or ())
        return next((it for it in cells if isinstance(it, Future)), None)
    return None


def _create_task(loop: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    calls = [call for call in _calls.get() if (task := asyncio.current_task(loop)) and ref(task) in call.tasks]
    if not calls:
        return original(*args, **kwargs)
    created: list[Any] = []
    loop.call_soon(_note_if_awaited, created, calls)  # after its creator has suspended, and before its first step
    created.append(original(*args, **kwargs))
    return created[0]


def _note_if_awaited(created: list[Any], calls: list[Noted]) -> None:
    """A task that nothing waits for, such as the worker of a pool that the call opened, is no part of the call."""
    for task in created:
        if any(_callbacks_of_asyncio(task)):
            job = _end_of(task)
            for call in calls:
                call.tasks.add(ref(task, call.tasks.discard))
                call.add(job)


def _end_of(task: asyncio.Task[Any]) -> Future[None]:
    """Its loop may be closed first, and the task collected. The collector runs anywhere, so it must take no lock."""
    job: Future[None] = Future()
    collected = finalize(task, start_new_thread, job.set_result, (None,))
    collected.atexit = False
    task.add_done_callback(lambda _: job.set_result(None) if collected.detach() else None)
    return job


def _callbacks_of_asyncio(future: Any) -> Iterator[Any]:
    callbacks = (getattr(it, "func", it) for it, _ in getattr(future, "_callbacks", None) or ())
    return (it for it in callbacks if (getattr(it, "__module__", None) or "").startswith("asyncio."))
