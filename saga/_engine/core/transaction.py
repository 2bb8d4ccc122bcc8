"""A database transaction that transactional effects use through `call.connection`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ..._rules.state import Leg
from ...effects.call import Call
from ...effects.outcomes import NotSent
from ...stores.call_connection import AsyncConnection
from ...stores.transaction import Transaction
from .slots import Slot
from .steps import Invoke, Pause, Procedure, Query, WouldBlock, sleep
from .variables import setting

if TYPE_CHECKING:
    from .execution import Execution

STALL = 60.0  # seconds for which a transaction waits in a queue that does not move, or for a server that is full
_POLL = 1.0


class SagaTransaction(Transaction):
    """Its slot is given back when its connection is: `close` is the one thing that its maker must not forget."""

    taken = False  # calls that share it go one at a time
    left_in_doubt = False  # its caller was interrupted before it knew whether the commit had happened
    slot: Slot | None = None
    _call: Call | None = None  # the latest, which its snapshot shares with its attempt

    def __init__(self, execution: Execution, effect: str | None) -> None:
        """With no `effect`, it is the one transaction of a saga with physical backout."""
        super().__init__(execution.runtime.store, execution.runtime.lease)
        self.results: dict[Leg, Any] = {}  # of its calls so far, which later ones may refer to
        self._execution, self._effect = execution, effect
        self._kept_alive = execution.transactions
        self._kept_alive.append(self)

    @property
    def orphaned(self) -> bool:
        return not self._execution.may_record

    @property
    def is_queued(self) -> bool:
        return self.slot is not None and not self.slot.granted

    def wake(self) -> None:
        self._execution.changed.fire()

    def queue(self, wanted: Callable[[], bool] = lambda: True) -> Procedure[bool]:
        """Wait for a slot. Returns False once it is no longer `wanted`, and raises `NotSent` if the queue is stuck."""
        execution, slots = self._execution, self._execution.runtime.slots
        slot = self.slot = self.slot or slots.request(self, execution.saga.uid, self._effect)
        progress, stalled = slots.progress(slot), 0.0
        while True:
            seen = execution.changed.count
            if self._closing:  # perhaps before it had a slot to give back. Opening it will fail
                self.close()
            if slot.granted or self._closing:
                return True
            execution.check()
            if not wanted():
                return False
            if execution.has_unread or execution.journal.inbox_size > execution.saga.inbox_read:
                yield from execution.flush_and_check_lease()  # which obeys a request to abort
            elif orphan := slots.orphan():
                yield Query(orphan.close, in_transaction=True)
            elif stalled >= STALL:
                raise NotSent(
                    f"it waited for one of this process's {slots.long_limit if slot.long else slots.limit} database"
                    f" transactions, and none has ended for {STALL:g} s. Shorten them, or on PostgreSQL raise the"
                    " coordinator's max_transactions"
                )
            else:
                try:
                    yield Pause(_POLL, execution.changed, seen, slots.shares_thread(slot))
                except WouldBlock as cure:
                    raise NotSent(f"it needs a database transaction, and all are in use. {cure}") from None
                # Whole pauses are counted, since a clock may jump.
                stalled += _POLL if execution.changed.count == seen else 0.0
                if progress != (progress := slots.progress(slot)):
                    stalled = 0.0

    def connect(self) -> Procedure[None]:
        """Take a slot, unless it has one, and open the transaction, unless it is open."""
        yield from self.queue()
        waited, pause = 0.0, 0.05
        while not (yield Query(self.open, in_transaction=True)):
            if waited >= STALL:
                raise NotSent(
                    f"the database has had no connection to spare for {STALL:g} s. Raise its max_connections, or lower"
                    " the coordinator's max_transactions"
                )
            yield sleep(pause)
            self._execution.check()
            waited, pause = waited + pause, min(2 * pause, _POLL)

    def invoke(self, step: Invoke, call: Call) -> Procedure[Any]:
        """Run a function with `call.connection` and `call.session` set, and flush the sessions that it used."""
        assert self.slot
        connection = self.connection
        connection.orm.end_call()
        if call is not self._call:
            self._call = call
            self.begin_call(dict((call._destination or {}).get("schemas", ())))
        wrapper = None if step.is_async is False else AsyncConnection(connection, self.use)
        given: Any = wrapper or connection
        call.connection, call._session = given, connection.orm.session
        flush = partial(self._flush, step.role != "preview" and not (step.leg and step.leg.op.read_only))
        step.fn = partial(self.slot.around, partial(self._and_flush, step.fn, flush))
        if not wrapper:
            step.fn = partial(self.use, step.fn)
        try:
            try:
                value = yield step
            finally:
                call._session = None
                if wrapper:
                    wrapper.release()
            if wrapper and wrapper.unfinished:
                raise RuntimeError("a statement or an enqueue on call.connection or call.session was not awaited")
            if connection.orm.has_changes and not self.trouble():
                raise RuntimeError("work that it returned left changes in a session. Flush the session in that work")
            self.check_started()
        except BaseException:
            connection.orm.forget()
            raise
        return value

    def _and_flush(self, fn: Callable[[], Any], flush: Callable[[Any], None]) -> Any:
        """The flush is part of the function: it has the same context variables, and its error is the function's."""
        orm, wrapper = self.connection.orm, self.connection.awaited_as

        async def awaiting(coroutine: Coroutine[Any, Any, Any]) -> Any:
            with setting(orm.in_call, True):
                value = await coroutine
            if orm and wrapper and not wrapper.unfinished:
                await wrapper.run_sync(lambda _: flush(value))
            return value

        def exhausting(generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
            value = yield from generator
            self.use(partial(flush, value))
            return value

        with setting(orm.in_call, True):
            value = fn()
        if inspect.iscoroutine(value):
            return awaiting(value)
        if inspect.isgenerator(value) and not wrapper:
            return exhausting(value)
        if orm and wrapper:  # a wrapper that ran a loop of its own
            wrapper.wait_for(partial(flush, value))
        elif orm:
            flush(value)
        return value

    def _flush(self, will_commit: bool, result: Any) -> None:
        if not self.trouble():  # which fails the call, and says more than the flush would
            self.connection.orm.flush(result, will_commit=will_commit)

    def close(self) -> None:
        with suppress(ValueError):
            self._kept_alive.remove(self)
        super().close()

    def _closed(self) -> None:
        if self.slot:
            self.slot.slots.release(self.slot)
