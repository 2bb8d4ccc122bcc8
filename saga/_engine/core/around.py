"""`Coordinator(around_call=)`: the application's context manager, held while its code runs for a call.

The manager has no say in the outcome. If it cannot be entered, the code does not run. Whatever it does on exit, the
code's own reply or error stands.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from ...effects.call import Call, uid_of
from ...effects.outcomes import NotSent, Unknown, describe
from ...effects.signatures import signature
from .base_runtime import BaseRuntime, log
from .steps import Invoke
from .time_limits import TimeLimit, as_interruption

OnLoop = Callable[[Coroutine[Any, Any, None]], Future[None]]

_CURE = "Decorate a generator with @contextmanager or @asynccontextmanager"


def check_around_call(fn: Any) -> None:
    if fn is None:
        return
    try:
        signature(fn).bind(None)
    except (TypeError, ValueError):
        raise TypeError(f"around_call must be a function from a call to a context manager, not {fn!r:.80}") from None
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"around_call would return no context manager. {_CURE}")


class Around:
    """For one step. Work that its function returns, and that goes on in another thread or task, has a new manager."""

    began = False  # the step's own code has been started
    loop: asyncio.AbstractEventLoop | None = None  # that of the step's driver, if it awaits

    def __init__(self, runtime: BaseRuntime, step: Invoke, call: Call, on_loop: OnLoop) -> None:
        assert runtime.around_call
        self._make = partial(runtime.around_call, call)
        self._runtime, self._step, self._key, self._on_loop = runtime, step, call.key, on_loop

    def call(self, work: Callable[[], Any]) -> Any:
        """Run blocking code on this thread."""
        stack, context = ExitStack(), None
        try:
            manager = self._manager()
            if isinstance(manager, AbstractContextManager):
                stack.enter_context(manager)
            else:
                context = stack.enter_context(_HeldOnLoop(manager, self.loop, self._on_loop))
        except Exception as error:
            raise self._not_entered(error) from error
        try:
            self._begin()
            value = work() if context is None else context.run(work)
        except BaseException as error:
            self._exit(stack, error)
            raise
        self._exit(stack, None)
        return value

    async def acall(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run async code in this task."""
        stack = AsyncExitStack()
        try:
            manager = self._manager()
            if isinstance(manager, AbstractAsyncContextManager):
                await stack.enter_async_context(manager)
            else:
                stack.enter_context(manager)
        except Exception as error:
            raise self._not_entered(error) from error
        cancels = _cancels()
        try:
            self._begin()
            value = await work()
        except BaseException as error:
            took_it = await self._aexit(stack, error)
            if took_it and isinstance(error, asyncio.CancelledError) and _cancels() <= cancels:
                raise TimeoutError("around_call stopped it") from None  # as `asyncio.timeout` does
            raise
        await self._aexit(stack, None)
        return value

    def _manager(self) -> Any:
        manager = self._make()
        if not isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
            if isinstance(manager, Coroutine):
                manager.close()
            raise TypeError(f"it returned {type(manager).__name__}, which is no context manager. {_CURE}")
        return manager

    def _begin(self) -> None:
        """A request that set out after its timeout could land later than its key or `settles_within` allows for."""
        if self._step.left_running and not self.began:
            raise NotSent("its caller had stopped waiting by the time that around_call was entered")
        self.began = True

    def _not_entered(self, error: Exception) -> BaseException:
        if isinstance(limit := as_interruption(error), TimeLimit):
            return limit
        if self.began:
            return Unknown(f"around_call failed before the work that it returned was run: {describe(error)}")
        retry_after = error.retry_after if isinstance(error, NotSent) else None
        return NotSent(f"around_call failed, so it was not run: {describe(error)}", retry_after=retry_after)

    def _exit(self, stack: ExitStack, error: BaseException | None) -> None:
        try:
            stack.__exit__(*_details(error))
        except Exception as raised:
            self._failed_on_exit(raised, error)

    async def _aexit(self, stack: AsyncExitStack, error: BaseException | None) -> bool:
        """Returns whether the manager swallowed the error, or raised another."""
        try:
            return bool(await stack.__aexit__(*_details(error)))
        except Exception as raised:
            self._failed_on_exit(raised, error)
            return True

    def _failed_on_exit(self, raised: Exception, error: BaseException | None) -> None:
        if raised is error:
            return
        if isinstance(limit := as_interruption(raised), TimeLimit):
            raise limit
        execution = self._runtime.live.get(uid_of(self._key))
        # Its words may quote a sensitive result that the saga has not seen, and so cannot mask.
        said = describe(raised) if execution and not execution.saga.privacy.redactor else type(raised).__name__
        log.warning("around_call failed on exit from %s, whose own outcome stands: %s", self._key, said)


class _HeldOnLoop:
    """An async manager around blocking code: a task holds it, and the code gets the variables that it has set."""

    def __init__(
        self, manager: AbstractAsyncContextManager[Any], loop: asyncio.AbstractEventLoop | None, otherwise: OnLoop
    ) -> None:
        self._manager, self._loop = manager, loop
        self._start = partial(asyncio.run_coroutine_threadsafe, loop=loop) if loop else otherwise
        self._entered: Future[Context] = Future()
        self._ended: Future[BaseException | None] = Future()
        self._ended.set_running_or_notify_cancel()

    async def _hold(self) -> None:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._manager)
            self._entered.set_result(copy_context())
            await stack.__aexit__(*_details(await asyncio.wrap_future(self._ended)))

    def __enter__(self) -> Context:
        self._holding = self._start(self._hold())
        try:
            self._wait_for(self._entered, self._holding)
            if not self._entered.done():
                self._holding.result()
        except BaseException as error:
            self._ended.set_result(error)
            raise
        return self._entered.result()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set_result(error)
        self._wait_for(self._holding)
        self._holding.result()

    def _wait_for(self, *futures: Future[Any]) -> None:
        while not wait(futures, 0.5, "FIRST_COMPLETED").done:
            if self._loop and not self._loop.is_running():
                raise RuntimeError("its event loop has stopped")


def _details(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def _cancels() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0
