"""`Saga`: the `with` block that begins or resumes a saga, and commits, aborts or suspends it."""

from __future__ import annotations

from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, overload

from . import _blocks, _workflows
from ._engine.core import loading
from ._engine.core.steps import Procedure
from ._engine.session import enqueue, lifecycle
from ._engine.session.state import Session
from ._receipt import Receipt, receipt_of
from ._rules.events import Planned, SagaOptions
from ._rules.redactor import Redactor
from ._scope import Scope
from .effects.declare import Effect
from .effects.durations import Duration, seconds
from .effects.outcomes import InvalidCall, NoSaga, describe
from .effects.workflow import Workflow
from .stores.outbox import AsyncConnection, EitherConnection, SyncConnection

if TYPE_CHECKING:
    from ._runtime import Runtime

    class AwaitableOrNot(Receipt, Awaitable[Receipt]):
        """For a checker, `call.connection` and `call.session` are both sync and async, and so is `enqueue` on them."""


P = ParamSpec("P")
T = TypeVar("T")
Work: TypeAlias = Effect[P, Any] | Workflow[P, Any]


class Saga(Scope):
    """Made by `coordinator.saga()` or `.resume()`. Use it once: in `with` or `async with`, or to run or enqueue."""

    def __init__(self, runtime: Runtime, id: str | None, options: SagaOptions, *, from_the_top: bool) -> None:
        super().__init__(runtime)
        self._id, self._options = id, options
        self._inherited: list[_blocks.Block] = []  # with no id: the open blocks from which its task or thread came
        self._from_the_top, self._used = from_the_top, False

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

    def suspend(self, timeout: Duration) -> None:
        """End the block with the saga open. Unless it is resumed or decided within `timeout`, it aborts."""
        self._can_wait("suspend").suspend = seconds(timeout, "timeout")

    def commit_later(self, deadline: Duration) -> None:
        """End the block without waiting. Workers commit the saga, or abort it once `deadline` has gone by."""
        session = self._can_wait("commit_later")
        session.suspend, session.commit_within = None, seconds(deadline, "deadline")

    @overload
    def run(self, workflow: Workflow[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, workflow: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, workflow: Workflow[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of the block: run a workflow here and now, and return its result once the saga is committed.

        If this process dies or is interrupted, or a call's outcome stays open, a worker finishes it.
        """
        return self._runtime.drivers.run(_workflows.waiting_on(self._run(workflow, args, kwargs, awaited=False)))

    @overload
    async def arun(self, workflow: Workflow[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def arun(self, workflow: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def arun(self, workflow: Workflow[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`run`, awaited. A sync workflow runs on another thread."""
        return await self._runtime.drivers.arun(_workflows.waiting_on(self._run(workflow, args, kwargs, awaited=True)))

    @overload
    def enqueue(  # type: ignore[overload-overlap]
        self,
        connection: EitherConnection,
        work: Work[P],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> AwaitableOrNot: ...
    @overload
    def enqueue(self, connection: SyncConnection, work: Work[P], /, *args: P.args, **kwargs: P.kwargs) -> Receipt: ...
    @overload
    def enqueue(
        self, connection: AsyncConnection, work: Work[P], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, Receipt]: ...
    def enqueue(self, connection: Any, work: Any, /, *args: Any, **kwargs: Any) -> Receipt | Awaitable[Receipt]:
        """In place of the block: `coordinator.enqueue`, with this saga's id and options."""
        return self._enqueue(connection, work, args, kwargs)

    def _enqueue(
        self, connection: Any, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Receipt | Awaitable[Receipt]:
        if isinstance(connection, Effect | Workflow):
            raise TypeError(f"enqueue takes your connection first: enqueue(connection, {connection.name}, ...)")
        _workflows.refuse_enqueue(getattr(work, "name", "it"))
        runtime = self._runtime
        if isinstance(work, Workflow):
            planned = self._planned(work, args, kwargs)
            self._use()
            return enqueue.workflow(runtime, connection, self._id, self._options, planned)
        contract = self._contract(work)
        self._use()
        drive = runtime.drivers.run
        return enqueue.one_call(runtime, drive, connection, self._id, self._options, contract, args, kwargs)

    def _run(
        self, workflow: Workflow[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, awaited: bool
    ) -> Procedure[Any]:
        planned = self._planned(workflow, args, kwargs)
        self._entered = session = yield from self._enter(planned)
        self._id, self._inherited = session.execution.saga.id, []
        return (yield from _workflows.for_caller(session, workflow, planned["arguments"], awaited))

    def _planned(self, workflow: Workflow[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Planned:
        name = getattr(workflow, "name", None) or getattr(workflow, "__name__", f"{workflow!r:.80}")
        refused = f"{f'saga {self._id!r}: ' if self._id else ''}{name} was not begun"
        if self._runtime.workflows.get(name) is not workflow:
            raise InvalidCall(
                f"{refused}. Put @workflow above its other decorators, and add it to Coordinator(workflows=[...])"
            )
        if "backout" in self._options:
            raise InvalidCall(f"{refused}: a database transaction cannot outlive its owner, so leave out backout=")
        contracts = self._runtime.contracts.values()
        sensitive = [it for it in workflow._parameters.shapes if workflow._is_sensitive(it, contracts)]
        try:
            planned: Planned = {"e": "planned", "workflow": name, "arguments": workflow._store(args, kwargs)}
        except ValueError as error:
            said = Redactor(*args, *kwargs.values()).scrub(str(error)) if sensitive else str(error)
            raise InvalidCall(f"{refused}: {describe(said)}") from None
        if sensitive:
            planned["sensitive"] = {"args": sensitive}
        return planned

    def _can_wait(self, method: str) -> Session:
        session = self._open_session.root
        if session.execution.saga.backout == "physical":
            raise InvalidCall(
                f"saga {self.id!r} holds a database transaction, which cannot outlive its block, so it cannot {method}."
                ' Leave out backout="physical", and give its effects undos'
            )
        return session

    def _enter(self, planned: Planned | None = None) -> Procedure[Session]:
        if "not_before" in self._options:
            raise InvalidCall("not_before is for enqueue, and a block or `run` would begin now. Nothing was sent")
        if self._id is None:
            self._inherited = [block for block, _ in _blocks.around() if block.is_open]
            for block in self._inherited:
                if block.entered_here() or planned:
                    raise _nested(block, "Nothing was sent")
        self._use()
        from_the_top = self._from_the_top or planned is not None
        entering = lifecycle.enter(self._runtime, self._id, self._options, from_the_top=from_the_top, planned=planned)
        return _workflows.waiting_on(entering)

    def _use(self) -> None:
        if self._used:
            raise NoSaga("a saga's block can be entered once; ask the coordinator for another")
        self._used = True

    def _leave(self, error: BaseException | None) -> Procedure[None]:
        """Only now is it known whether a task has outlived the block that it was started in."""
        outer, self._inherited = next((block for block in self._inherited if block.is_open), None), []
        if outer and error is None and self._session.suspend is None:
            error = _nested(outer, f"It was aborted, as saga {self._id!r}")
            yield from lifecycle.leave(self._session, error)
            raise error
        yield from _workflows.waiting_on(lifecycle.leave(self._session, error))


def _nested(outer: _blocks.Block, outcome: str) -> InvalidCall:
    join = "use s.branch(name), or no block at all" if outer.target else "make its calls with turn.invoke"
    return InvalidCall(
        f"a saga with no id was opened inside {outer.name}, and would commit even if that aborted. {outcome}. To be"
        f" part of it, {join}. To stand alone, give it an id: coordinator.saga(id)"
    )
