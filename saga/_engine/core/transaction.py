"""A database transaction that transactional effects use through `call.connection`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ..._rules.state import Leg
from ...effects.call import Call
from ...effects.outcomes import NotSent
from ...stores.transaction import AsyncConnection, Transaction
from .slots import Slot
from .steps import Invoke, Pause, Procedure, Query, WouldBlock, sleep

if TYPE_CHECKING:
    from .execution import Execution

STALL = 60.0  # seconds for which a transaction waits in a queue that does not move, or for a server that is full
_POLL = 1.0


class SagaTransaction(Transaction):
    """Its slot is given back when its connection is: `close` is the one thing that its maker must not forget."""

    taken = False  # calls that share it go one at a time
    left_in_doubt = False  # its caller was interrupted before it knew whether the commit had happened
    slot: Slot | None = None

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
        """Run a function with `call.connection` set."""
        assert self.slot
        step.fn = partial(self.slot.around, step.fn)
        if step.is_async is False:
            call.connection, step.fn = self.connection, partial(self.use, step.fn)
            return (yield step)
        call.connection = connection = AsyncConnection(self)
        try:
            value = yield step
        finally:
            connection.thread.shutdown(wait=False)
        if connection.unfinished:
            raise RuntimeError("a statement on call.connection was not awaited")
        return value

    def close(self) -> None:
        with suppress(ValueError):
            self._kept_alive.remove(self)
        super().close()

    def _closed(self) -> None:
        if self.slot:
            self.slot.slots.release(self.slot)
