"""Transactional effects: the mutation and its token commit together, so an outcome is never unknown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..._errors import Busy, in_saga
from ..._rules import approvals
from ..._rules.events import Inputs, JournalEvent, Reply
from ..._rules.fold import leg_event, outcome_event
from ..._rules.planner import moved
from ..._rules.resolution import Move
from ..._rules.state import Leg
from ..._rules.transitions import NO_REPLY
from ...effects.call import Call
from ...effects.outcomes import Denied, Failure, NotSent, Rejected, describe, raw
from ...stores.errors import StoreError
from ...stores.fenced_write import InboxRow
from ...stores.store import Store, dumps
from ..core.execution import INBOX_POLL, Execution, LeaseLost
from ..core.steps import Invoke, Procedure, Query, Spawn, WouldBlock
from ..core.transaction import SagaTransaction
from . import attempts, call_inputs, outcomes

T = TypeVar("T")


def destination(store: Store) -> dict[str, Any] | None:
    """The engine's `schema_translate_map`. It is journaled, since another tenant's process may make the call."""
    schemas = store.app_engine.get_execution_options().get("schema_translate_map") if store.app_engine else None
    return {"schemas": [list(pair) for pair in schemas.items()]} if schemas else None


def _record_intent(execution: Execution, move: Move) -> list[Leg]:
    """Record the attempts that a move makes, unless it no longer stands."""
    with execution.lock:
        if not move.stands(execution.saga):
            return []
        legs = [leg for leg in move.leg.group if leg.is_open] or list(move.group or [move.leg])
        for leg in legs:
            intent = leg_event(leg, {"e": "sent", "atomic": True})
            if len(legs) > 1 and not leg.group:
                intent["group"] = [member.op.n for member in legs]
            execution.record(intent)
        move.revision = move.leg.revision
        return legs


def send(execution: Execution, move: Move) -> Procedure[None]:
    """Make one call, or a group of releases, in a transaction of its own."""
    tx = SagaTransaction(execution, move.leg.op.effect)
    try:
        if (yield from _queue(execution, tx, move)) and (legs := _record_intent(execution, move)):
            yield from _send(execution, tx, move, legs)
    finally:
        tx.close()


def _queue(execution: Execution, tx: SagaTransaction, move: Move) -> Procedure[bool]:
    """Wait for a slot, which uses no attempt. False if the move must be planned again."""
    runtime = execution.runtime

    def basis() -> object:
        return runtime.draining, [leg.revision for leg in move.group]

    planned = basis()

    def wanted() -> bool:
        return move.stands(execution.saga) and basis() == planned

    try:
        return (yield from tx.queue(wanted)) and wanted()
    except NotSent as stuck:
        _refuse(execution, move, stuck)
        return False


def _refuse(execution: Execution, move: Move, error: NotSent) -> None:
    if legs := _record_intent(execution, move):
        _fail(execution, legs, legs[0], error)


def _send(execution: Execution, tx: SagaTransaction, move: Move, legs: list[Leg]) -> Procedure[None]:
    culprit = legs[0]
    outcomes: list[Reply] = []
    read_only, disputes = culprit.op.read_only, len(execution.saga.disputes)
    try:
        for culprit in legs:
            yield from attempts.lock_for_attempt(execution, culprit, execution.runtime.contracts[culprit.op.effect].do)
        culprit = legs[0]
        if not read_only:
            yield from execution.flush_and_check_lease()
        if attempts.is_called_off(execution.saga, move, disputes):
            raise NotSent("it was called off")
        tx.lazy = True
        while not outcomes:
            yield from tx.connect()
            try:
                for culprit in legs:
                    op = culprit.op
                    if op.approval.until and culprit.kind == "do" and (lack := approvals.lacks(op, execution.now())):
                        raise Denied(lack)  # it ran out in the queue
                    outcomes.append((yield from _attempt(execution, tx, culprit)))
                if tx.is_unconfirmed and not read_only and (trouble := (yield Query(tx.confirm, in_transaction=True))):
                    raise _failure(trouble)  # it ran no SQL, and the commit must not be the first to find out
            except Failure:
                if not tx.is_stale:  # a connection that had died in its pool costs no attempt
                    raise
                outcomes, tx.results = [], {}
                yield Query(tx.start_over, in_transaction=True)
        if read_only:
            yield Query(tx.close, in_transaction=True)
            attempts.reply(execution, culprit, len(culprit.attempts), outcomes[0], None, tx.results[culprit])
            return
        culprit = legs[0]
        execution.values.update(tx.results)
        replies = zip(legs, outcomes, strict=True)
        events = [outcome_event(leg, {"attempt": len(leg.attempts)}, outcome) for leg, outcome in replies]
        yield from _commit(execution, tx, events, partial(_fail, execution, legs, culprit))
    except (GeneratorExit, LeaseLost, StoreError):
        raise
    except BaseException as error:
        if not tx.left_in_doubt:
            _fail(execution, [leg for leg in legs if leg.state != "confirmed"], culprit, error)
        if not isinstance(error, Exception):
            raise
        yield Query(tx.close, in_transaction=True)


def _attempt(execution: Execution, tx: SagaTransaction, leg: Leg) -> Procedure[Reply]:
    """Run one function in the transaction. Returns its `done` outcome, or raises a `Failure`."""
    contract, journaled = execution.runtime.contracts[leg.op.effect], Inputs()
    action, value, error = contract.action(leg.kind), None, None
    if action is None or not contract.transactional:
        raise Denied(f"{contract.name} no longer has a transactional {leg.kind if action is None else 'contract'}")
    try:
        call = yield from call_inputs.make_call(execution, contract, leg, journaled, tx)
    except Exception as raised:
        outcome = attempts.unsent(raised)
        raise (Denied if outcome["is"] == "denied" else NotSent)(outcome["reason"]) from raised
    try:
        step = Invoke(attempts.bind(contract, action, leg.kind, call), action.function.is_async, leg=leg)
        value = yield from tx.invoke(step, call)
    except Exception as raised:
        error = raised
    outcome, result = outcomes.of_tool(action, value, error, call)
    outcome = attempts.named(contract, leg, call, outcome, result)
    if outcome["is"] == "done" and error is None:
        if trouble := tx.trouble():
            raise _failure(tx.explain(None) or trouble)
        tx.results[leg] = result
        return {**outcome, **journaled}
    if outcome["is"] == "not_sent":
        raise NotSent(outcome["reason"], retry_after=outcome["retry_after"]) from error
    if outcome["is"] == NO_REPLY and (trouble := tx.explain(error)):
        raise _failure(trouble) from error
    reason = outcome.get("reason") or (describe(error) if error else f"a transaction cannot be left {outcome['is']}")
    if outcome["is"] == "denied":
        raise Denied(reason) from error
    is_worded = outcome["is"] == "rejected" and "raw" not in outcome
    raise (Rejected(reason) if is_worded else raw(Rejected(reason))) from error


class _Broken(NotSent):
    """The database ended the transaction: a deadlock, a lost connection. A new one may succeed."""


def _failure(error: StoreError) -> Failure:
    return _Broken(error) if error.transient else raw(Rejected(error))


def _fail(execution: Execution, legs: list[Leg], culprit: Leg, error: BaseException) -> None:
    outcome = outcomes.of_error(error if isinstance(error, Failure) else NotSent(f"it was stopped: {describe(error)}"))
    others = outcome | {"reason": f"it was rolled back with {culprit.op.effect}: {outcome['reason']}"}
    with execution.lock:
        for leg in sorted(legs, key=lambda leg: leg is not culprit):
            execution.values.pop(leg, None)
            reply = outcome if leg is culprit else others
            attempts.reply(execution, leg, len(leg.attempts), reply, error.__cause__ or error)


def _commit(
    execution: Execution, tx: SagaTransaction, events: Sequence[JournalEvent], failed: Callable[[BaseException], None]
) -> Procedure[None]:
    """Commit with `events` as the token, and apply them. On an error that keeps the lease, nothing was committed.

    The exception is `tx.left_in_doubt`: a task in the background then finds out, and calls `failed` if need be.
    """
    now, read, journal = execution.now(), execution.saga.inbox_read, execution.journal
    token = InboxRow(event.copy() for event in events)
    for event in token:
        event["t"] = now
    with execution.lock:
        acknowledged = journal.write_no - journal.in_doubt  # it includes the intent

    def learn_later(interruption: BaseException) -> Procedure[None]:
        try:
            if not (yield from _was_committed(execution, tx, token, read)):
                failed(interruption)
        except BaseException as error:
            if execution.owned:
                execution.abandon_after(error)
            if not isinstance(error, LeaseLost | StoreError):
                raise
        finally:
            with execution.lock:
                execution.tasks -= 1
                execution.changed.fire()

    learn = partial(_learn, execution, tx, learn_later)
    trouble: BaseException
    try:
        answer = yield Query(
            partial(tx.commit, execution.saga.uid, journal.epoch, acknowledged, token), in_transaction=True
        )
    except GeneratorExit:
        raise
    except BaseException as interruption:
        trouble = interruption
    else:
        if answer is None:
            execution.record({"e": "doubted"})
            yield from learn(execution.flush())  # it is refused too, and finds out why
            execution.abandon()
            return execution.check()
        if isinstance(answer, int):
            return (yield from learn(execution.take_token(answer, token)))
        trouble = _failure(answer)
    found = yield from learn(_was_committed(execution, tx, token, read))
    if not (found and isinstance(trouble, Failure)):
        raise trouble


def _was_committed(execution: Execution, tx: SagaTransaction, token: list[JournalEvent], after: int) -> Procedure[bool]:
    yield Query(tx.wait_closed, in_transaction=True)
    if tx.may_commit_late:
        yield Query(tx.void)
    execution.record({"e": "doubted"})
    yield from execution.flush()  # it waits for the saga's row, which a commit in flight has locked
    rows = yield Query(partial(execution.runtime.store.read_inbox, execution.saga.uid, after))
    yield from execution.read_inbox()
    return dumps(token) in map(dumps, rows)


def _learn(
    execution: Execution, tx: SagaTransaction, later: Callable[[BaseException], Procedure[None]], now: Procedure[T]
) -> Procedure[T]:
    """An execution that cannot learn what it has committed must stop. The next owner reads the inbox.

    If only its caller is interrupted, it learns `later`, in a task that the saga waits for.
    """
    try:
        return (yield from now)
    except GeneratorExit:
        raise
    except Exception as error:
        execution.abandon_after(error)
        raise
    except BaseException as interruption:
        with execution.lock:
            tx.left_in_doubt = True
            execution.tasks += 1
        try:
            yield Spawn(later(interruption), elsewhere=True)
        except Exception:
            execution.abandon()
        raise


def dry_run(execution: Execution, step: Invoke, call: Call) -> Procedure[Any]:
    """Run a preview in a transaction that is rolled back."""
    tx = SagaTransaction(execution, step.leg.op.effect if step.leg else "")
    try:
        yield from tx.connect()
        return (yield from tx.invoke(step, call))
    finally:
        tx.close()


def reserve(execution: Execution) -> Procedure[None]:
    """With physical backout: wait for the saga's slot before it takes a lock, which a slot's holder might wait for."""
    saga = execution.saga
    if saga.backout != "physical" or saga.decided:
        return
    tx = execution.physical = SagaTransaction(execution, None)
    try:
        yield from tx.queue(lambda: not saga.decided)
    except BaseException as error:
        execution.physical = None
        tx.close()
        if isinstance(error, NotSent):
            raise in_saga(Busy, saga.id, f"nothing was sent, as {error.reason}") from None
        raise
    assert tx.slot
    tx.slot.enter()


def send_physically(execution: Execution, move: Move) -> Procedure[None]:
    """Make a call in the saga's one transaction. It needs no durable intent, since a crash rolls it back."""
    leg = move.leg
    while True:
        with execution.lock:
            execution.check()
            if not move.stands(execution.saga):
                return
            tx = execution.physical = execution.physical or SagaTransaction(execution, None)
            seen = execution.changed.count
            if not tx.taken:
                tx.taken = True
                _record_intent(execution, move)
                break
        try:
            yield from execution.pause(seen, execution.now() + INBOX_POLL, on_others=True)
        except WouldBlock as cure:
            return _refuse(execution, move, NotSent(f"another call is using the saga's transaction. {cure}"))
    try:
        yield from tx.connect()
        if trouble := (yield Query(tx.mark, in_transaction=True)):
            raise _Broken(trouble)
        try:
            outcome = yield from _attempt(execution, tx, leg)
            if trouble := (yield Query(partial(tx.end_mark, not leg.op.read_only), in_transaction=True)):
                raise _failure(trouble)
        except Failure as failure:
            if isinstance(failure, _Broken) or (yield Query(partial(tx.end_mark, False), in_transaction=True)):
                raise _Broken(failure.reason) from failure.__cause__
            _fail(execution, [leg], leg, failure)
        else:
            with execution.lock:
                execution.values[leg] = tx.results.pop(leg)
                execution.record(outcome_event(leg, {"attempt": len(leg.attempts)}, outcome))
    except (GeneratorExit, LeaseLost, StoreError):
        raise
    except BaseException as error:
        _roll_back(execution, f"its database transaction ended during {leg.op.effect}: {describe(error)}")
        tx.close()
        if not isinstance(error, Exception):
            raise
    finally:
        tx.taken = False


def _roll_back(execution: Execution, reason: str) -> None:
    with execution.lock:
        if execution.saga.state == "open" and execution.may_record:
            execution.record({"e": "rolled_back", "reason": reason})


def seal(execution: Execution, move: Move) -> Procedure[None]:
    """Commit the saga's one transaction, with the decision as its token."""
    with execution.lock:
        if not move.stands(execution.saga):
            return
        execution.record({"e": "sealing"})
        tx = execution.physical

    def failed(error: BaseException) -> None:
        _roll_back(execution, f"its database transaction did not commit: {describe(error)}")

    try:
        yield from execution.flush_and_check_lease()
        if tx is None or not tx.is_open:
            raise Rejected("it ended with an earlier owner")
        saga = execution.saga
        if saga.open or saga.commit_blockers or saga.disputes or saga.abort_reason:
            raise Rejected("late evidence came against the plan")
        yield from _commit(execution, tx, [moved("committing")], failed)
    except (GeneratorExit, LeaseLost, StoreError):
        raise
    except BaseException as error:
        if not (tx and tx.left_in_doubt):
            failed(error)
        if not isinstance(error, Exception):
            raise
    finally:
        if tx:
            tx.close()
