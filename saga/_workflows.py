"""Calls a workflow's function, so that the effects which it calls belong to its saga."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import _blocks, _replay
from ._engine.core.execution import Execution
from ._engine.core.steps import Invoke, Procedure
from ._engine.session import workflows
from ._engine.session.call import Place
from ._engine.session.state import Session
from ._engine.session.workflows import Run
from ._errors import Busy, Unsettled
from ._scope import Scope
from .effects.contract import Contract
from .effects.declare import Effect
from .effects.operation import Operation
from .effects.outcomes import InvalidCall
from .effects.workflow import Workflow
from .stores.errors import StoreError

if TYPE_CHECKING:
    from ._runtime import Runtime

T = TypeVar("T")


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
        with scope.taking_calls(), _replay.unnumbered():
            value = workflow._apply(stored, saga.id)
        return finish(value) if inspect.iscoroutine(value) or asyncio.isfuture(value) else (value,)

    async def finish(work: Awaitable[Any]) -> tuple[Any]:
        with scope.taking_calls(), _replay.numbering_tasks():
            result = await work
        scope.check_all_awaited()  # before the loop's end cancels the tasks that it has left
        return (result,)

    async def start_and_finish() -> Any:
        return await started if inspect.iscoroutine(started := start()) else started

    def block() -> Any:
        started = start_and_finish() if is_async else start()
        if not inspect.iscoroutine(started):
            return started
        with asyncio.Runner(loop_factory=_replay.Loop) as runner:
            return runner.run(started)

    # The tuple keeps the driver from taking a result for unfinished work.
    (result,) = yield Invoke(start, is_async) if awaited else Invoke(block, False if is_async is False else None)
    scope.check_all_awaited()
    return result


class _RunScope(Scope):
    """With `own_loop`, an async function has a loop to itself, which its plain calls may block.

    Its awaited calls still run on the coordinator's loop, where every async tool can keep its clients.
    """

    def __init__(self, run: Run, *, own_loop: bool) -> None:
        super().__init__(cast("Runtime", run.execution.runtime))
        self._run, self._own_loop, self._results = run, own_loop, _replay.Results(run)
        self._entered, self._id = run.session, run.execution.saga.id

    @contextmanager
    def taking_calls(self) -> Iterator[None]:
        block = _blocks.Block(f"saga {self._id!r}", self, sys._getframe())
        try:
            yield
        finally:
            block.leave()

    def check_all_awaited(self) -> None:
        if error := self._never_awaited():
            raise error

    def _contract(self, effect: Effect[..., Any] | str) -> Contract:
        self._run.lacks(effect if isinstance(effect, str) else effect.name)
        return super()._contract(effect)

    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Operation[Any]:
        place = Place(_replay.this_task())
        try:
            with _replay.unnumbered():
                return self._runtime.drivers.run(self._run.call(self._contract(effect), args, kwargs, place))
        finally:
            self._results.replayed(place)

    def _acall(
        self, effect: Any, args: Any, kwargs: Any, wait_for_pending: bool
    ) -> Coroutine[Any, Any, Operation[Any]]:
        place, results = Place(_replay.this_task()), self._results
        procedure = self._run.call(self._contract(effect), args, kwargs, place)

        async def in_its_turn() -> Operation[Any]:
            try:
                with results.asking(), _replay.unnumbered():
                    operation = await self._drive(procedure)
            except Exception:
                await results.turn_of(place)
                raise
            await results.turn_of(place)
            return operation

        async def call() -> Operation[Any]:
            if not _replay.this_task():  # a loop of the function's own making, as with `asyncio.run`
                return await self._drive(procedure)
            try:
                return await in_its_turn()
            except asyncio.CancelledError:
                self._run.cancelled(place, by_a_result=results.are_passing)
                raise
            finally:
                results.replayed(place)

        self._expect_awaited(coroutine := call(), effect.name)
        return coroutine

    def _drive(self, procedure: Procedure[T]) -> Awaitable[T]:
        drivers = self._runtime.drivers
        if not (self._own_loop and self._runtime.shares_its_loop):
            return drivers.arun(procedure)
        ended = asyncio.wrap_future(drivers.threads.on_loop(drivers.arun(procedure)))
        ended.add_done_callback(lambda _: ended.cancelled() or ended.exception())
        return asyncio.shield(ended)


def _enclosing() -> Run | None:
    target = next((block.target for block, _ in _blocks.around() if block.is_open), None)
    return target._run if isinstance(target, _RunScope) else None


def waiting_on(procedure: Procedure[T]) -> Procedure[T]:
    """For another saga that a workflow's function runs or waits for. If that is not finished, the run is put off."""
    if not (run := _enclosing()):
        return procedure

    def or_put_off() -> Procedure[T]:
        try:
            with _replay.unnumbered():
                return (yield from procedure)
        except (Unsettled, Busy, StoreError) as error:
            run.put_off(error)

    return or_put_off()


def refuse_enqueue(name: str) -> None:
    if run := _enclosing():
        raise InvalidCall(
            f"saga {run.execution.saga.id!r}: {name} was not enqueued, since each run of a workflow would do that"
            " again. Enqueue it in a transactional effect, on call.connection"
        )
