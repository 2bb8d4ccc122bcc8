"""What can be done inside a saga's block, or inside a branch of it."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from inspect import CORO_CREATED, getcoroutinestate
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, Self, TypeVar

from . import _blocks
from ._agents import invoke
from ._agents.invoke import Result
from ._engine.core.steps import Procedure
from ._engine.core.time_limits import Lands, as_interruption, lands
from ._engine.dispatch import detaching  # noqa: F401  # it says how an operation is pickled
from ._engine.dispatch.operation_handle import Handle
from ._engine.session import branches, call, lifecycle
from ._engine.session.state import Session
from ._unfinished import running_loop
from .effects.contract import Contract
from .effects.declare import Effect
from .effects.operation import Operation
from .effects.outcomes import InvalidCall, NoSaga, SagaError

if TYPE_CHECKING:
    from ._runtime import Runtime

P = ParamSpec("P")
T = TypeVar("T")


class Scope:
    """A call made while a branch's block is running belongs to that branch, whichever scope it is made through."""

    _id: str | None
    _has_branches = False

    def __init__(self, runtime: Runtime, outer: Scope | None = None) -> None:
        self._runtime, self._outer = runtime, outer
        self._entered: Session | None = None
        self._coroutines: list[tuple[Coroutine[Any, Any, Any], str]] = []
        self._block: _blocks.Block | None = None

    @lands(Lands.BETWEEN_STEPS)
    def __enter__(self) -> Self:
        entered: list[Session] = []
        try:
            return self._begin(self._runtime.drivers.run(_noting(self._enter(), entered)), sys._getframe())
        except BaseException as error:
            if entered:
                self._runtime.drivers.run(self._end_unused(entered[0], error))
            raise

    async def __aenter__(self) -> Self:
        entered: list[Session] = []
        try:
            return self._begin(await self._runtime.drivers.arun(_noting(self._enter(), entered)), sys._getframe())
        except BaseException as error:
            if entered:
                await self._runtime.drivers.arun(self._end_unused(entered[0], error))
            raise

    @lands(Lands.BETWEEN_STEPS)
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._runtime.drivers.run(self._end(error))

    @lands(Lands.BETWEEN_STEPS)
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._runtime.drivers.arun(self._end(error))

    def call(self, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        """Call an effect, sync or async, from any thread. Returns it confirmed or staged, or raises."""
        return self._runtime.drivers.run(self._call(effect, args, kwargs, True))

    def acall(self, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Operation[T]]:
        """`call`, awaited. A sync effect runs on another thread."""
        return self._acall(effect, args, kwargs, True)

    def start(self, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        """`call`, but it does not wait for `Pending`. The commit does, and aborts if the operation fails."""
        return self._runtime.drivers.run(self._call(effect, args, kwargs, False))

    def astart(self, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Operation[T]]:
        return self._acall(effect, args, kwargs, False)

    def invoke(self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None) -> Result:
        """Run a model's tool call. It does not raise for a tool's trouble: the result's `text` says what is true."""
        return self._runtime.drivers.run(self._guarded(invoke.invoke, name, arguments, call_id))

    async def ainvoke(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None
    ) -> Result:
        return await self._runtime.drivers.arun(self._guarded(invoke.invoke, name, arguments, call_id))

    def withdraw(self, operation: Operation[Any] | str) -> None:
        """Take back a staged call, given as itself or by its key, and the staged calls that need its result."""
        self._runtime.drivers.run(self._withdraw(operation))

    async def awithdraw(self, operation: Operation[Any] | str) -> None:
        await self._runtime.drivers.arun(self._withdraw(operation))

    def proceed_without(self, effect: Effect[..., Any] | str) -> None:
        """Let the saga commit although a model's call of this effect failed."""
        self._runtime.drivers.run(self._proceed_without(effect))

    async def aproceed_without(self, effect: Effect[..., Any] | str) -> None:
        await self._runtime.drivers.arun(self._proceed_without(effect))

    def branch(self, name: str) -> Branch:
        """A nested scope, for `with` or `async with`. Kept if its block ends normally, else backed out alone."""
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 200):
            raise InvalidCall(f"saga {self._id!r}: a branch's name must be 1 to 200 printable characters")
        return Branch(self._innermost, name)

    @property
    def _session(self) -> Session:
        if self._entered is None:
            raise NoSaga(f"this {'branch' if self._outer else 'saga'} has not begun: use it in `with` or `async with`")
        return self._entered

    @property
    def _innermost(self) -> Scope:
        """This scope, or the branch of it that the caller is in."""
        if not self._has_branches:
            return self
        found = _blocks.innermost(self._contains)
        return found if isinstance(found, Scope) else self

    def _contains(self, other: object) -> bool:
        while isinstance(other, Scope) and other is not self:
            other = other._outer
        return other is self

    @property
    def _open_session(self) -> Session:
        session = self._innermost._session
        if session.ended:
            raise NoSaga(f"saga {self._id!r}: its block has ended. To go on with it, use coordinator.resume(id)")
        return session

    def _begin(self, session: Session, entering: FrameType) -> Self:
        self._entered, self._id = session, session.execution.saga.id
        self._block = _blocks.Block(f"saga {self._id!r}", self, entering)
        return self

    def _enter(self) -> Procedure[Session]:
        raise NotImplementedError

    def _leave(self, error: BaseException | None) -> Procedure[None]:
        raise NotImplementedError

    def _end_unused(self, session: Session, error: BaseException) -> Procedure[None]:
        """Its caller was interrupted just as it was entered, so `with` will not end it."""
        self._entered = session
        return self._end(error)

    def _note_use(self, operation: Operation[Any]) -> None:
        session = self._session
        assert isinstance(operation, Handle) and operation.op.branch
        in_own_branch = session.branch and session.branch.within(operation.op.branch)
        if operation.execution is session.execution and not in_own_branch:
            with session.execution.lock:
                if operation.op.labels:
                    session.seen.add(operation.op.n)
                if not operation.op.read_only:
                    session.peeked.add(operation.op.n)

    def _expect_awaited(self, coroutine: Coroutine[Any, Any, Any], name: str) -> None:
        self._coroutines.append((coroutine, name))

    def _never_awaited(self) -> InvalidCall | None:
        coroutines, self._coroutines = self._coroutines, []
        for name in (name for it, name in coroutines if getcoroutinestate(it) == CORO_CREATED):
            return InvalidCall(
                f"saga {self._id!r}: a call of {name} was never awaited, so the plan is not whole and was not"
                " committed. Await it, or use s.call(effect, ...) from sync code"
            )
        return None

    def _end(self, error: BaseException | None) -> Procedure[None]:
        block, self._block = self._block, None
        if block:
            block.leave()
        if (forgotten := self._never_awaited()) and error is None:
            yield from self._leave(forgotten)
            raise forgotten
        yield from self._leave(None if error is None else as_interruption(error))

    def _contract(self, effect: Effect[..., Any] | str) -> Contract:
        name = effect if isinstance(effect, str) else effect.name if hasattr(effect, "name") else repr(effect)
        contract = self._runtime.contracts.get(name)
        if contract is None or not (isinstance(effect, str) or getattr(effect, "_contract", None) is contract):
            prefix = f"saga {self._id!r}: " if self._id else ""
            raise InvalidCall(
                f"{prefix}{name} is not registered, so nothing was sent. Declare it"
                " with @effect, and add it to Coordinator(effects=[...])"
            )
        return contract

    def _call(
        self, effect: Any, args: tuple[Any, ...], kwargs: dict[str, Any], wait_for_pending: bool
    ) -> Procedure[Operation[Any]]:
        session = self._open_session
        procedure = call.call(session, self._contract(effect), args, kwargs, wait_for_pending=wait_for_pending)
        return lifecycle.guarded(session.execution, procedure)

    def _acall(
        self, effect: Any, args: Any, kwargs: Any, wait_for_pending: bool
    ) -> Coroutine[Any, Any, Operation[Any]]:
        coroutine = self._runtime.drivers.arun(self._call(effect, args, kwargs, wait_for_pending))
        self._expect_awaited(coroutine, effect.name)
        return coroutine

    def _call_async_effect(self, effect: Any, args: Any, kwargs: Any) -> Coroutine[Any, Any, Operation[Any]]:
        """A wrapper that may block is awaited in an event loop, and called at once where there is none."""
        if self._contract(effect).do.function.is_async is None and not running_loop():
            return _Made(self.call(effect, *args, **kwargs))
        return self._acall(effect, args, kwargs, True)

    def _guarded(self, procedure: Callable[..., Procedure[T]], *args: Any) -> Procedure[T]:
        session = self._open_session
        return lifecycle.guarded(session.execution, procedure(session, *args))

    def _withdraw(self, operation: Operation[Any] | str) -> Procedure[None]:
        return self._amend(invoke.withdraw, operation if isinstance(operation, str) else operation.key)

    def _proceed_without(self, effect: Effect[..., Any] | str) -> Procedure[None]:
        misspelt = any(
            write.effect == effect and write.meant is not None for write in self._session.execution.saga.missing.all
        )
        return self._amend(invoke.proceed_without, effect if misspelt else self._contract(effect).name)

    def _amend(self, change: Callable[[Session, Any], None], subject: Any) -> Procedure[None]:
        def amend(session: Session) -> Procedure[None]:
            change(session, subject)
            if session.execution.unflushed:
                yield from session.execution.flush()
            if session.execution.saga.isolation.has_lock_rows and session.execution.owned:
                yield from session.execution.locks.release_locks()

        return self._guarded(amend)


class Branch(Scope):
    """Made by `s.branch(name)`."""

    def __init__(self, outer: Scope, name: str) -> None:
        super().__init__(outer._runtime, outer)
        self.name, self._id, self._around = name, outer._id, outer._open_session
        outer._has_branches = True

    def __repr__(self) -> str:
        return f"<branch {self.name!r} of saga {self._id!r}>"

    def discard(self) -> Awaitable[None]:
        """Back the branch out, inside its block or after it. If it was not entered, the latest one of its name.

        Sync code is held until that is done, for each call's `wait` at most. In async code, use `adiscard`.
        """
        drivers, execution = self._runtime.drivers, self._around.execution
        drivers.run(self._discard())
        if running_loop():
            drivers.start_on_loop(branches.back_out(execution))
        else:
            drivers.run(lifecycle.guarded(execution, branches.back_out(execution)))
        return _Later(lambda: drivers.arun(lifecycle.guarded(execution, branches.back_out(execution))))

    async def adiscard(self) -> None:
        drivers, execution = self._runtime.drivers, self._around.execution
        await drivers.arun(self._discard())
        await drivers.arun(lifecycle.guarded(execution, branches.back_out(execution)))

    def _discard(self) -> Procedure[None]:
        session = self._entered or self._around
        branch = session.branch if self._entered else branches.named(session, self.name)
        assert branch
        return lifecycle.guarded(session.execution, branches.discard(session, branch))

    def _enter(self) -> Procedure[Session]:
        if self._entered:
            raise NoSaga(f"saga {self._id!r}: a branch's block can be entered once; ask for another with s.branch()")
        return lifecycle.guarded(self._around.execution, branches.enter(self._around, self.name))

    def _leave(self, error: BaseException | None) -> Procedure[None]:
        try:
            yield from lifecycle.guarded(self._session.execution, branches.leave(self._session, error))
        except SagaError:
            if error is None:
                raise


def _noting(entry: Procedure[Session], entered: list[Session]) -> Procedure[Session]:
    entered.append((yield from entry))
    return entered[0]


class _Made(Handle, Coroutine[Any, Any, Operation[Any]]):
    """The operation of a call that was made at once. Its caller may yet run it as a coroutine, which gives it again."""

    __slots__ = ("_handle",)

    def __init__(self, handle: Operation[Any]) -> None:
        self._handle = handle
        for name in Handle.__slots__:
            setattr(self, name, getattr(handle, name))

    def send(self, value: None) -> NoReturn:
        raise StopIteration(self._handle)

    def throw(self, error: Any, *rest: Any) -> NoReturn:
        raise error

    def close(self) -> None:
        """There is nothing left to run."""

    def __await__(self) -> Generator[Any, None, Operation[Any]]:
        yield from ()
        return self._handle


class _Later:
    """Unlike a coroutine, it need not be awaited."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, None]:
        return self._start().__await__()
