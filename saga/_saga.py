"""The `with` block."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import Token
from inspect import CORO_CREATED, getcoroutinestate
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from ._engine import calling, enqueuing, lifecycle, model
from ._engine.model import Result
from ._engine.session import Session
from ._engine.steps import Procedure
from ._receipt import Receipt, receipt_of
from ._rules.state import Event
from .effects.contract import Contract
from .effects.declare import Effect
from .effects.durations import Duration, seconds
from .effects.operation import Operation, Runner, current
from .effects.outcomes import InvalidCall, NoSaga

if TYPE_CHECKING:
    from ._runtime import Runtime

P = ParamSpec("P")
T = TypeVar("T")


class Saga:
    """Made by `coordinator.saga()` or `.resume()`. Use it once, in `with` or `async with`."""

    def __init__(self, runtime: Runtime, id: str | None, options: Event, *, from_the_top: bool) -> None:
        self._runtime = runtime
        self._id, self._options = id, options
        self._entry: Procedure[Session] | None = lifecycle.enter(runtime, id, options, from_the_top=from_the_top)
        self._entered: Session | None = None
        self._coroutines: list[tuple[Coroutine[Any, Any, Any], Effect[..., Any]]] = []
        self._token: Token[Runner | None] | None = None

    def __repr__(self) -> str:
        return f"<saga {self._id!r}: {self._entered.run.saga.state if self._entered else 'not entered'}>"

    @property
    def id(self) -> str:
        return self._id or self._session.run.saga.id

    @property
    def receipt(self) -> Receipt:
        """Where the saga stands, or stood when the block ended. `coordinator.receipt(id)` follows it further."""
        run = self._session.run
        if run.lost:
            return receipt_of(self._runtime.drivers.run(lifecycle.look(run.host, run.saga.id)))
        return run.receipt()

    def __enter__(self) -> Self:
        return self._begin(self._runtime.drivers.run(self._take_entry()))

    async def __aenter__(self) -> Self:
        return self._begin(await self._runtime.drivers.arun(self._take_entry()))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._runtime.drivers.run(self._end(error))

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
        return self._runtime.drivers.run(self._guarded(model.invoke, name, arguments, call_id))

    async def ainvoke(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None
    ) -> Result:
        return await self._runtime.drivers.arun(self._guarded(model.invoke, name, arguments, call_id))

    def withdraw(self, operation: Operation[Any] | str) -> None:
        """Take back a staged call, given as itself or by its key, and the staged calls that need its result."""
        self._amend(model.withdraw, operation if isinstance(operation, str) else operation.key)

    def proceed_without(self, effect: Effect[..., Any] | str) -> None:
        """Let the saga commit although a model's call of this effect failed."""
        self._amend(model.proceed_without, self._contract(effect))

    def suspend(self, timeout: Duration) -> None:
        """End the block with the saga open. Unless it is resumed or decided within `timeout`, it aborts."""
        self._can_wait("suspend").suspend = seconds(timeout, "timeout")

    def commit_later(self, deadline: Duration) -> None:
        """End the block without waiting. Workers commit the saga, or abort it once `deadline` has gone by."""
        session = self._can_wait("commit_later")
        session.suspend, session.commit_within = None, seconds(deadline, "deadline")

    def enqueue(self, connection: Any, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """In place of the block: `coordinator.enqueue`, with this saga's id, scope, actor and context."""
        runtime, contract = self._runtime, self._contract(effect)
        self._take_entry().close()
        return enqueuing.enqueue(runtime, connection, self._id, self._options, contract, args, kwargs)

    def _can_wait(self, method: str) -> Session:
        session = self._open_session
        if session.run.saga.backout == "physical":
            raise InvalidCall(
                f"saga {self.id!r} holds a database transaction, which cannot outlive its block, so it cannot {method}."
                ' Leave out backout="physical", and give its effects undos'
            )
        return session

    @property
    def _session(self) -> Session:
        if self._entered is None:
            raise NoSaga("this saga has not begun: use it in `with` or `async with`")
        return self._entered

    @property
    def _open_session(self) -> Session:
        if self._session.ended:
            raise NoSaga(f"saga {self.id!r}: its block has ended. To go on with it, use coordinator.resume(id)")
        return self._session

    def _take_entry(self) -> Procedure[Session]:
        entry, self._entry = self._entry, None
        if entry is None:
            raise NoSaga("a saga's block can be entered once; ask the coordinator for another")
        return entry

    def _begin(self, session: Session) -> Self:
        self._entered, self._id = session, session.run.saga.id
        self._token = current.set(self)
        return self

    def _end(self, error: BaseException | None) -> Procedure[None]:
        token, self._token = self._token, None
        if token:
            with suppress(ValueError):  # entered in one context and left in another
                current.reset(token)
        coroutines, self._coroutines = self._coroutines, []
        forgotten = [effect.name for it, effect in coroutines if getcoroutinestate(it) == CORO_CREATED]
        if forgotten and error is None:
            error = InvalidCall(
                f"saga {self.id!r}: a call of {forgotten[0]} was never awaited, so the plan is not whole and was not"
                " committed. Await it, or use s.call(effect, ...) from sync code"
            )
            yield from lifecycle.leave(self._session, error)
            raise error
        yield from lifecycle.leave(self._session, error)

    def _contract(self, effect: Effect[..., Any] | str) -> Contract:
        name = effect if isinstance(effect, str) else getattr(effect, "name", repr(effect))
        contract = self._runtime.contracts.get(name)
        if contract is None or not (isinstance(effect, str) or getattr(effect, "_contract", None) is contract):
            raise InvalidCall(
                f"{f'saga {self._id!r}: ' * bool(self._id)}{name} is not registered, so nothing was sent. Declare it"
                " with @effect, and add it to Coordinator(effects=[...])"
            )
        return contract

    def _call(
        self, effect: Any, args: tuple[Any, ...], kwargs: dict[str, Any], patient: bool
    ) -> Procedure[Operation[Any]]:
        session = self._open_session
        return lifecycle.guarded(
            session.run, calling.call(session, self._contract(effect), args, kwargs, patient=patient)
        )

    def _acall(self, effect: Any, args: Any, kwargs: Any, patient: bool) -> Coroutine[Any, Any, Operation[Any]]:
        coroutine = self._runtime.drivers.arun(self._call(effect, args, kwargs, patient))
        self._coroutines.append((coroutine, effect))
        return coroutine

    def _guarded(self, procedure: Callable[..., Procedure[T]], *args: Any) -> Procedure[T]:
        session = self._open_session
        return lifecycle.guarded(session.run, procedure(session, *args))

    def _amend(self, change: Callable[[Session, Any], None], subject: Any) -> None:
        def amend(session: Session) -> Procedure[None]:
            change(session, subject)
            if session.run.unflushed:
                yield from session.run.flush()

        self._runtime.drivers.run(self._guarded(amend))
