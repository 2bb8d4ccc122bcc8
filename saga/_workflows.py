"""Calls a workflow's function, so that the effects which it calls belong to its saga."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from . import _blocks
from ._engine.core.execution import Execution
from ._engine.core.steps import Invoke, Procedure
from ._engine.session import workflows
from ._engine.session.state import Session
from ._engine.session.workflows import Run
from ._scope import Scope
from .effects.contract import Contract
from .effects.declare import Effect
from .effects.operation import Operation
from .effects.workflow import Workflow

if TYPE_CHECKING:
    from ._runtime import Runtime


def for_caller(session: Session, workflow: Workflow[..., Any], given: dict[str, Any], awaited: bool) -> Procedure[Any]:
    run = Run(session, concurrent=workflow._function.is_async is not False)
    return workflows.for_caller(run, partial(_body, workflow, given, awaited))


def for_worker(execution: Execution) -> Procedure[None]:
    assert execution.saga.workflow
    workflow = execution.runtime.workflows[execution.saga.workflow.name]
    body = partial(_body, workflow, {}, False)
    running = workflows.for_worker(execution, body, concurrent=workflow._function.is_async is not False)
    return execution.with_variables(None, running)


def _body(workflow: Workflow[..., Any], given: dict[str, Any], awaited: bool, run: Run) -> Procedure[Any]:
    """The first run too gets its arguments from their stored form, so that no later one can differ by that."""
    saga, is_async = run.execution.saga, workflow._function.is_async
    stored = saga.workflow.arguments if saga.workflow and saga.workflow.arguments is not None else given
    scope = _RunScope(run, own_loop=not awaited)

    def start() -> Any:
        with scope.taking_calls():
            value = workflow._apply(stored, saga.id)
        return finish(value) if inspect.iscoroutine(value) or asyncio.isfuture(value) else (value,)

    async def finish(work: Awaitable[Any]) -> tuple[Any]:
        with scope.taking_calls():
            return (await work,)

    async def start_and_finish() -> Any:
        return await started if inspect.iscoroutine(started := start()) else started

    def block() -> Any:
        started = start_and_finish() if is_async else start()
        return asyncio.run(started) if inspect.iscoroutine(started) else started

    # The tuple keeps the driver from taking a result for unfinished work.
    (result,) = yield Invoke(start, is_async) if awaited else Invoke(block, False if is_async is False else None)
    yield from scope._end(None)
    return result


class _RunScope(Scope):
    """With `own_loop`, an async function has a loop to itself, which its plain calls may block.

    Its awaited calls still run on the coordinator's loop, where every async tool can keep its clients.
    """

    def __init__(self, run: Run, *, own_loop: bool) -> None:
        super().__init__(cast("Runtime", run.execution.runtime))
        self._run, self._own_loop = run, own_loop
        self._entered, self._id = run.session, run.execution.saga.id

    @contextmanager
    def taking_calls(self) -> Iterator[None]:
        block = _blocks.Block(f"saga {self._id!r}", self, sys._getframe())
        try:
            yield
        finally:
            block.leave()

    def _leave(self, error: BaseException | None) -> Procedure[None]:
        """The run's owner ends the saga."""
        yield from ()

    def _contract(self, effect: Effect[..., Any] | str) -> Contract:
        self._run.lacks(effect if isinstance(effect, str) else effect.name)
        return super()._contract(effect)

    def _call(
        self, effect: Any, args: tuple[Any, ...], kwargs: dict[str, Any], wait_for_pending: bool
    ) -> Procedure[Operation[Any]]:
        return self._run.call(self._contract(effect), args, kwargs)

    def _acall(
        self, effect: Any, args: Any, kwargs: Any, wait_for_pending: bool
    ) -> Coroutine[Any, Any, Operation[Any]]:
        if not self._own_loop:
            return super()._acall(effect, args, kwargs, wait_for_pending)
        drivers, procedure = self._runtime.drivers, self._call(effect, args, kwargs, wait_for_pending)

        async def relay() -> Operation[Any]:
            ended = asyncio.wrap_future(drivers.threads.on_loop(drivers.arun(procedure)))
            return await asyncio.shield(ended)

        self._coroutines.append((coroutine := relay(), effect))
        return coroutine
