"""`Saga`: the `with` block that begins or resumes a saga, and commits, aborts or suspends it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from . import _blocks
from ._engine.core import loading
from ._engine.core.steps import Procedure
from ._engine.session import enqueue, lifecycle
from ._engine.session.state import Session
from ._receipt import Receipt, receipt_of
from ._rules.events import SagaOptions
from ._scope import Scope
from .effects.declare import Effect
from .effects.durations import Duration, seconds
from .effects.outcomes import InvalidCall, NoSaga

if TYPE_CHECKING:
    from ._runtime import Runtime

P = ParamSpec("P")
T = TypeVar("T")


class Saga(Scope):
    """Made by `coordinator.saga()` or `.resume()`. Use it once, in `with` or `async with`."""

    def __init__(self, runtime: Runtime, id: str | None, options: SagaOptions, *, from_the_top: bool) -> None:
        super().__init__(runtime)
        self._id, self._options = id, options
        self._inherited: list[_blocks.Block] = []  # with no id: the open blocks from which its task or thread came
        self._entry: Procedure[Session] | None = lifecycle.enter(runtime, id, options, from_the_top=from_the_top)

    def __repr__(self) -> str:
        return f"<saga {self._id!r}: {self._entered.execution.saga.state if self._entered else 'not entered'}>"

    @property
    def id(self) -> str:
        return self._id or self._session.execution.saga.id

    @property
    def receipt(self) -> Receipt:
        """Where the saga stands, or stood when the block ended. `coordinator.receipt(id)` follows it further."""
        execution = self._session.execution
        if execution.lease_lost:
            return receipt_of(self._runtime.drivers.run(loading.read_saga(execution.runtime, execution.saga.id)))
        return execution.receipt()

    def __enter__(self) -> Self:
        return self._begin(self._runtime.drivers.run(self._enter()), sys._getframe())

    async def __aenter__(self) -> Self:
        return self._begin(await self._runtime.drivers.arun(self._enter()), sys._getframe())

    def suspend(self, timeout: Duration) -> None:
        """End the block with the saga open. Unless it is resumed or decided within `timeout`, it aborts."""
        self._can_wait("suspend").suspend = seconds(timeout, "timeout")

    def commit_later(self, deadline: Duration) -> None:
        """End the block without waiting. Workers commit the saga, or abort it once `deadline` has gone by."""
        session = self._can_wait("commit_later")
        session.suspend, session.commit_within = None, seconds(deadline, "deadline")

    def enqueue(self, connection: Any, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """In place of the block: `coordinator.enqueue`, with this saga's id, scope, actor and context."""
        if isinstance(connection, Effect):
            raise TypeError(f"enqueue takes your connection first: enqueue(connection, {connection.name}, ...)")
        runtime, contract = self._runtime, self._contract(effect)
        self._take_entry().close()
        drive = runtime.drivers.run
        return enqueue.enqueue(runtime, drive, connection, self._id, self._options, contract, args, kwargs)

    def _can_wait(self, method: str) -> Session:
        session = self._open_session.root
        if session.execution.saga.backout == "physical":
            raise InvalidCall(
                f"saga {self.id!r} holds a database transaction, which cannot outlive its block, so it cannot {method}."
                ' Leave out backout="physical", and give its effects undos'
            )
        return session

    def _enter(self) -> Procedure[Session]:
        if self._id is None:
            self._inherited = [block for block, _ in _blocks.around() if block.is_open]
            for block in self._inherited:
                if block.entered_here():
                    raise _nested(block, "Nothing was sent")
        return self._take_entry()

    def _take_entry(self) -> Procedure[Session]:
        entry, self._entry = self._entry, None
        if entry is None:
            raise NoSaga("a saga's block can be entered once; ask the coordinator for another")
        return entry

    def _leave(self, error: BaseException | None) -> Procedure[None]:
        """Only now is it known whether a task has outlived the block that it was started in."""
        outer, self._inherited = next((block for block in self._inherited if block.is_open), None), []
        if outer and error is None and self._session.suspend is None:
            error = _nested(outer, f"It was aborted, as saga {self._id!r}")
            yield from lifecycle.leave(self._session, error)
            raise error
        yield from lifecycle.leave(self._session, error)


def _nested(outer: _blocks.Block, outcome: str) -> InvalidCall:
    join = "use s.branch(name), or no block at all" if outer.target else "make its calls with turn.invoke"
    return InvalidCall(
        f"a saga with no id was opened inside {outer.name}, and would commit even if that aborted. {outcome}. To be"
        f" part of it, {join}. To stand alone, give it an id: coordinator.saga(id)"
    )
