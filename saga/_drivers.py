"""The two drivers. Each runs a procedure's steps, one by blocking and one by awaiting; neither knows a rule."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar
from weakref import WeakSet

from . import _handed_off
from . import _unfinished as unfinished
from ._engine.core import django_transactions, side_thread, time_limits
from ._engine.core.around import Around
from ._engine.core.base_runtime import BaseRuntime
from ._engine.core.steps import Flush, Invoke, Pause, Procedure, Query, Spawn, Step, WouldBlock
from ._engine.core.time_limits import Lands, lands
from ._threads import NoThread, Threads
from .effects.operation import current
from .effects.outcomes import NotSent
from .stores.errors import StoreError
from .stores.writer import PATIENCE, Writer, retry_transient

T = TypeVar("T")
log = logging.getLogger("saga")

_QUERY_THREADS = 16
_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()  # those on which sagas have been awaited


def _timed_out(step: Invoke) -> TimeoutError:
    return TimeoutError(f"no reply within {step.timeout:g} s")


def _deadline(step: Invoke) -> float | None:
    return None if step.timeout is None else time.monotonic() + step.timeout


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


def _call(step: Invoke, fn: Callable[[], Any]) -> Any:
    """Call the user's code on this thread. A generator is exhausted here too, as it may be tied to the thread."""
    return _call_outside(step, fn) if step.context is None else step.context.run(_call_outside, step, fn)


def _call_outside(step: Invoke, fn: Callable[[], Any]) -> Any:
    """Outside the saga: a tool that calls an effect must not make it part of the saga that runs the tool."""
    token = current.set(None)
    try:
        return step.around.call(partial(_run_code, step, fn)) if step.around else _run_code(step, fn)
    finally:
        current.reset(token)


@lands(Lands.IN_THEIR_CODE)
def _run_code(step: Invoke, fn: Callable[[], Any]) -> Any:
    value = fn()
    return unfinished.exhaust(step, value) if unfinished.is_lazy(value) else value


async def _await(step: Invoke, start: Callable[[], Any], deadline: float | None) -> Any:
    """Call the user's code on this loop, and await what it returns."""
    call = _await_outside(step, start)
    work = call if step.context is None else unfinished.Stepped(step.context, call)
    if deadline is None:
        return await work
    try:
        async with asyncio.timeout(_left(deadline)) as limit:
            return await work
    except TimeoutError as error:
        if limit.expired() and step.around and not step.around.began:
            raise NotSent(f"around_call was not entered within {step.timeout:g} s, so it was not run") from None
        raise (_timed_out(step) if limit.expired() else error) from None


async def _await_outside(step: Invoke, start: Callable[[], Any]) -> Any:
    token = current.set(None)
    try:
        return await (step.around.acall(partial(_await_code, step, start)) if step.around else _await_code(step, start))
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
            current.reset(token)


@lands(Lands.IN_THEIR_CODE)
async def _await_code(step: Invoke, start: Callable[[], Any]) -> Any:
    with _handed_off.Noted(step.jobs) if step.late else nullcontext():
        value = start()
        if type(value) is CoroutineType:
            return await value
        return await unfinished.to_its_end(value) if unfinished.needs_a_loop(value) else value


class Drivers:
    def __init__(self, writer: Writer, runtime: BaseRuntime | None = None) -> None:
        self._writer, self._runtime = writer, runtime
        self.threads = Threads()
        self._queries = Threads(_QUERY_THREADS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._detached: set[Future[None]] = set()

    @lands(Lands.BETWEEN_STEPS)
    def run(self, procedure: Procedure[T]) -> T:
        time_limits.watch()
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        put_off: list[Procedure[None]] = []  # parallel undos that need this thread's transaction, until it would wait
        try:
            while True:
                step = resume(answer)
                try:
                    resume, answer = procedure.send, None
                    if type(step) is not Spawn:
                        while put_off and type(step) is Pause:
                            self.run(put_off.pop(0))
                        answer = _take(self, step)
                    elif step.alone or step.elsewhere or not django_transactions.open_here():
                        _BLOCKING[Spawn](self, step)
                    else:
                        put_off.append(step.procedure)
                except BaseException as error:
                    resume, answer = procedure.throw, time_limits.as_interruption(error, step)
        except StopIteration as stop:
            if not (limit := time_limits.take()):
                return stop.value  # type: ignore[no-any-return]
        except BaseException as error:
            if not (limit := time_limits.behind(error)):
                raise
        finally:
            for left in put_off:
                self.start(left)
        raise limit

    @lands(Lands.BETWEEN_STEPS)
    async def arun(self, procedure: Procedure[T]) -> T:
        if (loop := unfinished.running_loop()) and loop not in _loops:
            _loops.add(loop)
        time_limits.watch()
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        try:
            while True:
                step = resume(answer)
                try:
                    if time_limits.held and type(step) is not Spawn:
                        time_limits.raise_held()
                    resume, answer = procedure.send, await _AWAITING[type(step)](self, step)
                except BaseException as error:
                    resume, answer = procedure.throw, time_limits.as_interruption(error, step)
        except StopIteration as stop:
            if not (limit := time_limits.take()):
                return stop.value  # type: ignore[no-any-return]
        except BaseException as error:
            if not (limit := time_limits.behind(error)):
                raise
        raise limit

    def start(self, procedure: Procedure[None]) -> Future[None]:
        """Run a procedure on another thread."""
        future = self.threads.submit_or_keep(partial(self.run, procedure))
        future.add_done_callback(_log_failure)
        return future

    def finish_detached(self, within: float) -> None:
        """Wait for what interrupted callers left to the background."""
        wait(self._detached.copy(), within)

    def _surround(self, step: Invoke) -> Around | None:
        if self._runtime and self._runtime.around_call and (call := step.call):
            step.around = Around(self._runtime, step, call, self.threads.on_loop)
        return step.around

    def _begin(self, step: Invoke, deadline: float | None) -> Future[Any]:
        """Start the user's code elsewhere than in this thread."""
        try:
            if step.is_async:
                return self.threads.on_loop(_await(step, step.fn, deadline))
            return self._on_thread(step, step.fn)
        except NoThread as error:
            raise NotSent(str(error)) from None

    def _on_thread(self, step: Invoke, fn: Callable[[], Any]) -> Future[Any]:
        if step.context is None:
            step.context = copy_context()  # so that a coroutine which it returns sees what it has set
        work = partial(_call, step, fn)
        return side_thread.in_transaction(step, work) or self.threads.submit(work)

    def _continued(self, step: Invoke, work: Any, deadline: float | None) -> Future[Any]:
        """Have returned work go on elsewhere than in this thread."""
        if unfinished.needs_a_loop(work):
            return self.threads.on_loop(_await(step, lambda: work, deadline))
        if unfinished.is_lazy(work):
            return self._on_thread(step, lambda: work)
        if asyncio.isfuture(work) and not (work.done() or work.get_loop().is_running()):
            return self.threads.submit(partial(work.get_loop().run_until_complete, work))
        return unfinished.watched(work)

    def _leave_running(self, step: Invoke, future: Future[Any]) -> None:
        step.left_running = True

        def ended(done: Future[Any]) -> None:
            value, error = _value_and_error(done)
            if value is not step.awaited and unfinished.is_unfinished(step, value):
                step.awaited = value
                try:
                    return self._leave_running(step, self._continued(step, value, _deadline(step)))
                except NoThread as failed:
                    value, error = None, failed
            if step.late and not self._outlives(step, value, error):
                self.start(step.late(value, error))

        future.add_done_callback(ended)

    def _outlives(self, step: Invoke, value: Any, error: BaseException | None) -> bool:
        """Whether async code that has ended left work going on. If so, it is taken to end when that does."""
        job = next((it for it in step.jobs.copy() if not it.done()), None) if step.jobs else None
        if job:
            ended: Future[Any] = Future()
            self._leave_running(step, ended)
            job.add_done_callback(lambda _: ended.set_exception(error) if error else ended.set_result(value))
        return job is not None

    # Blocking.

    def _flush(self, step: Flush) -> None:
        self._writer.flush(step.journal)

    def _query(self, step: Query) -> Any:
        return retry_transient(step.fn)

    def _invoke(self, step: Invoke) -> Any:
        if not side_thread.asgiref() or unfinished.running_loop():  # a loop's thread is never `sync_to_async`'s
            return self._run_to_its_end(step)
        with side_thread.beside(step, self.threads.submit):
            return self._run_to_its_end(step)

    def _run_to_its_end(self, step: Invoke) -> Any:
        self._surround(step)
        deadline = _deadline(step)
        if step.is_async:
            value = self._wait(step, self._begin(step, deadline), None)
        elif deadline is None and not (step.is_async is None and unfinished.running_loop()):
            value = _call(step, step.fn)
        else:  # a wrapper that runs a loop of its own cannot do so in this one
            value = self._wait(step, self._begin(step, deadline), deadline)
        while value is not step.awaited and unfinished.is_unfinished(step, value):
            step.awaited, future = value, self._continued(step, value, deadline)
            if asyncio.isfuture(value) and value.get_loop() is unfinished.running_loop() and not future.done():
                self._leave_running(step, future)
                raise RuntimeError("it returned a task of the event loop that this call blocks; use `await s.acall()`")
            value = self._wait(step, future, None if unfinished.needs_a_loop(value) else deadline)
        self._outlives(step, value, None)
        return value

    def _wait(self, step: Invoke, future: Future[Any], deadline: float | None) -> Any:
        try:
            error = future.exception(_left(deadline))
        except TimeoutError:
            self._leave_running(step, future)
            raise _timed_out(step) from None
        except BaseException:
            self._leave_running(step, future)
            raise
        if step.jobs and error:
            self._outlives(step, None, error)
        return future.result()

    def _pause(self, step: Pause) -> None:
        self.threads.retry()
        if step.on_others and unfinished.running_loop() in _loops:
            raise WouldBlock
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
        elif step.elsewhere:
            self._detached.add(future := self.start(step.procedure))
            future.add_done_callback(self._detached.discard)
        else:
            self.start(step.procedure)

    # Awaiting.

    def _aflush(self, step: Flush) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        self._writer.submit(step.journal, future)
        return future

    def _aquery(self, step: Query) -> asyncio.Future[Any]:
        if step.start:
            step.start(future := asyncio.get_running_loop().create_future())
            return future
        gives_up = time.monotonic() + PATIENCE

        def query() -> Any:  # in an outage, the time spent waiting for a thread counts
            return retry_transient(step.fn) if time.monotonic() < gives_up else step.fn()

        try:
            return asyncio.wrap_future((self.threads if step.in_transaction else self._queries).submit(query))
        except NoThread as error:
            raise StoreError(f"the journal cannot be used: {error}", True) from None

    async def _ainvoke(self, step: Invoke) -> Any:
        if around := self._surround(step):
            around.loop = asyncio.get_running_loop()
        deadline = _deadline(step)
        if step.is_async:
            value = await self._await_here(step, step.fn, deadline)
        else:
            value = await self._await_future(step, self._begin(step, deadline), deadline)
        while value is not step.awaited and unfinished.is_unfinished(step, value):
            step.awaited = value
            if unfinished.needs_a_loop(value):
                value = await self._await_here(step, lambda: step.awaited, deadline)
            else:
                value = await self._await_future(step, self._continued(step, value, deadline), deadline)
        self._outlives(step, value, None)
        return value

    async def _await_here(self, step: Invoke, start: Callable[[], Any], deadline: float | None) -> Any:
        try:
            return await _await(step, start, deadline)
        except BaseException as error:
            self._outlives(step, None, error)
            raise

    async def _await_future(self, step: Invoke, future: Future[Any], deadline: float | None) -> Any:
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: _wake(ended))
        try:
            await _woken(ended, _left(deadline))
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
        self.threads.retry()
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        step.signal.waiters.append(wake := partial(_wake, woken))
        try:
            if step.signal.count == step.seen:
                await _woken(woken, step.seconds)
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
            if not (task.cancelled() or time_limits.hand_to(starter, task.exception())):
                _log_failure(task)

        starter, task = asyncio.current_task(), asyncio.ensure_future(self.arun(procedure))
        self._tasks.add(task)
        task.add_done_callback(ended)


@lands(Lands.IN_A_STEP)
def _take(drivers: Drivers, step: Step) -> Any:
    """Any blocking step but `Spawn`, which its procedure counts on to have started."""
    if time_limits.held:
        time_limits.raise_held()
    answer = _BLOCKING[type(step)](drivers, step)
    if time_limits.held and type(step) is Flush:  # an attempt that follows it is then known not to have been sent
        time_limits.raise_held()
    return answer


def _value_and_error(future: Future[Any]) -> tuple[Any, BaseException | None]:
    try:
        return future.result(), None
    except BaseException as error:
        return None, error


def _wake(future: asyncio.Future[None]) -> None:
    with suppress(RuntimeError):  # the loop was closed meanwhile
        future.get_loop().call_soon_threadsafe(_finish, future)


def _finish(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _woken(future: asyncio.Future[None], seconds: float | None) -> None:
    """Wait for `_wake`, or for so long. `asyncio.wait` would take one more pass of the loop."""
    timer = None if seconds is None else future.get_loop().call_later(seconds, _finish, future)
    try:
        await future
    finally:
        if timer:
            timer.cancel()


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
