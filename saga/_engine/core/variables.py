"""The context variables of each call, kept so that whatever runs for it later sees them, and no other request's.

They cannot be journaled. Where this process did not see the call, its code runs with no variable set.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from ..._rules.state import Op, SagaState
from ...effects import injection
from ...effects.contract import Contract
from ...effects.operation import current
from ...stores import progress
from ...stores.store import Store
from . import side_thread
from .steps import Invoke, Procedure, Query

T = TypeVar("T")

_SWEEP_EVERY = 5.0  # seconds, and one more for each thousand sagas that are kept
_GRACE = 3600.0  # seconds for which an enqueueing transaction may stay open, or a lost request may still land
_UNSET = object()

acting_for: ContextVar[str | None] = ContextVar("saga.acting_for", default=None)
"""The id or uid of a saga whose variables its host, such as Temporal, has set here. They are then used as they are."""


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value."""
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
            variable.reset(token)


def _drop_callers() -> None:
    """These would keep a block's or an agent run's whole state in memory."""
    current.set(None)
    if injection.supplier.get():
        injection.supplier.set(None)


class SagaVariables:
    """One saga's contexts, by operation. Under None is that of its latest block, for checks and `on_event`."""

    __slots__ = ("contexts", "grace_until", "keeper", "since")

    def __init__(self, keeper: KeptVariables) -> None:
        self.keeper = keeper
        self.contexts: dict[int | None, Context] = {}
        self.since = time.monotonic()
        self.grace_until = 0.0

    def capture(self, op: Op | None) -> None:
        """Note the caller's variables. A repeat of a call leaves the first one's, unless that paused to be resumed."""
        if op is None or op.n not in self.contexts or op.do.paused:
            context = copy_context()
            context.run(_drop_callers)
            self.contexts[None if op is None else op.n] = context

    def around(self, saga: SagaState, op: Op | None, procedure: Procedure[T]) -> Procedure[T]:
        """The procedure, run with the variables of a call, or else of the saga's block."""
        if acting_for.get() in (saga.id, saga.uid):
            return procedure
        wanted = self._of(op)
        # Transactional releases share one move, so its procedure may go on to other calls.
        if self.keeper.same(wanted, copy_context()) and not (
            op and op.staged and op.effect in self.keeper.transactional
        ):
            return procedure
        return self._switched(wanted, procedure)

    def _of(self, op: Op | None) -> Context:
        return self.contexts.get(None if op is None or op.n < 0 else op.n) or Context()

    def _switched(self, wanted: Context, procedure: Procedure[T]) -> Procedure[T]:
        """The procedure itself is advanced in the context too, so that a span which it opens reaches the tool."""
        keeper = self.keeper
        context = keeper.prepared(wanted)
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        while True:
            try:
                step = context.run(resume, answer)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if isinstance(step, Invoke):
                theirs = self._of(step.leg.op) if step.leg else wanted
                step.context = context.copy() if keeper.same(theirs, wanted) else keeper.prepared(theirs)
            try:
                resume, answer = procedure.send, (yield step)
            except GeneratorExit:
                context.run(procedure.close)
                raise
            except BaseException as error:
                resume, answer = procedure.throw, error


_of_this_process: dict[str, SagaVariables] = {}


class KeptVariables:
    """Keeps each saga's variables until it is finished.

    With `shared`, the process's coordinators see one another's, and it asks to be swept from time to time.
    """

    def __init__(self, contracts: Iterable[Contract], *, shared: bool = False) -> None:
        self._sagas = _of_this_process if shared else {}
        self.transactional = {contract.name for contract in contracts if contract.transactional}
        self.ours: tuple[ContextVar[Any], ...] = (current, acting_for, injection.supplier)
        """The library's own variables. They say who is driving the saga now, so they are not taken from the call."""
        self._next_sweep = time.monotonic() + _SWEEP_EVERY if shared else math.inf

    def same(self, one: Context, other: Context) -> bool:
        for variable in {*one, *other}.difference(self.ours):
            if one.get(variable, _UNSET) is not other.get(variable, _UNSET):
                return False
        return True

    def prepared(self, captured: Context) -> Context:
        context = side_thread.routed_as_here(captured)
        for variable in self.ours:
            context.run(variable.set, variable.get())
        return context

    def of(self, uid: str) -> SagaVariables:
        """Those of a saga that is being begun or taken over here."""
        variables = self._sagas.setdefault(uid, SagaVariables(self))
        variables.keeper = self
        return variables

    def settled(self, saga: SagaState, variables: SagaVariables) -> None:
        """Drop a settled saga's variables, unless a request that was given up for lost may yet need an undo."""
        if any(op.do.waived or (op.do.state == "failed" and op.do.probed) for op in saga.ops):
            variables.grace_until = time.monotonic() + _GRACE
        else:
            self.drop(saga.uid)

    def drop(self, uid: str) -> None:
        if variables := self._sagas.pop(uid, None):
            variables.contexts.clear()

    def sweep_is_due(self) -> bool:
        """True once for each sweep."""
        now = time.monotonic()
        if now < self._next_sweep or not self._sagas:
            return False
        self._next_sweep = now + _SWEEP_EVERY + len(self._sagas) / 1000
        return True

    def sweep(self, store: Store, live: Container[str]) -> Procedure[None]:
        """Drop the variables of sagas that another process finished, or whose enqueueing was rolled back."""
        idle = {uid: it for uid, it in self._own().items() if uid not in live}
        if not idle:
            return
        finished = yield Query(partial(progress.finished, store, list(idle)))
        now = time.monotonic()
        for uid, variables in idle.items():
            if finished.get(uid, now > variables.since + _GRACE) and now > variables.grace_until and uid not in live:
                self.drop(uid)

    def close(self) -> None:
        for uid in self._own():
            self.drop(uid)

    def _own(self) -> dict[str, SagaVariables]:
        return {uid: it for uid, it in self._sagas.copy().items() if it.keeper is self}
