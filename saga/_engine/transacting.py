"""Transactional effects: the mutation and its token commit together, so an outcome is never unknown."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

from .._rules.fold import about
from .._rules.planner import moved
from .._rules.resolution import Move
from .._rules.state import Event, Leg
from ..effects.call import Call
from ..effects.outcomes import Denied, Failure, NotSent, Rejected, describe
from ..stores.errors import StoreError
from ..stores.store import dumps
from . import inputs, naming, replies, sending
from .open_transaction import Open
from .ownership import MAIL_POLL, Lost, Run
from .steps import Invoke, Procedure, Query

T = TypeVar("T")


def _transaction(run: Run) -> Open:
    return Open(run.host.store, run.host.lease, run.transactions)


def _intend(run: Run, move: Move) -> list[Leg]:
    """Record the attempts that a move makes, unless it no longer stands."""
    with run.lock:
        if not move.stands(run.saga):
            return []
        legs = [leg for leg in move.leg.group if leg.is_open] or list(move.group or [move.leg])
        for leg in legs:
            intent = about(leg, "sent", atomic=True)
            if len(legs) > 1 and not leg.group:
                intent["group"] = [member.op.n for member in legs]
            run.record(intent)
        move.revision = move.leg.revision
        return legs


def send(run: Run, move: Move) -> Procedure[None]:
    """Make one call, or a group of releases, in a transaction of its own."""
    if not (legs := _intend(run, move)):
        return
    culprit, tx, outcomes = legs[0], _transaction(run), []
    read_only = culprit.op.read_only
    try:
        for culprit in legs:
            yield from naming.take_late_turn(run, culprit)
        culprit = legs[0]
        if not read_only:
            yield from run.secure()
        if not move.stands(run.saga):
            raise NotSent("it was called off")
        yield Query(tx.open)
        for culprit in legs:
            outcomes.append((yield from _attempt(run, tx, culprit)))
        if read_only:
            yield Query(tx.close)
            sending.reply(run, culprit, len(culprit.attempts), outcomes[0], None, tx.results[culprit])
            return
        culprit = legs[0]
        run.values.update(tx.results)
        events = [
            about(leg, "outcome", attempt=len(leg.attempts), **it) for leg, it in zip(legs, outcomes, strict=True)
        ]
        yield from _commit(run, tx, events)
    except (GeneratorExit, Lost, StoreError):
        raise
    except BaseException as error:
        _fail(run, [leg for leg in legs if leg.state != "confirmed"], culprit, error)
        if not isinstance(error, Exception):
            raise
        yield Query(tx.close)
    finally:
        tx.close()


def _attempt(run: Run, tx: Open, leg: Leg) -> Procedure[Event]:
    """Run one function in the transaction. Returns its `done` outcome, or raises a `Failure`."""
    contract, journaled = run.host.contracts[leg.op.effect], Event()
    action, value, error = contract.action(leg.kind), None, None
    if action is None or not contract.transactional:
        raise Denied(f"{contract.name} no longer has a transactional {leg.kind if action is None else 'contract'}")
    try:
        call = yield from inputs.make_call(run, contract, leg, journaled, tx)
    except Exception as raised:
        outcome = sending.unsent(raised)
        raise (Denied if outcome["is"] == "denied" else NotSent)(outcome["reason"]) from raised
    try:
        step = Invoke(sending.bind(contract, action, leg.kind, call), action.function.is_async, leg=leg)
        value = yield from tx.invoke(step, call)
    except Exception as raised:
        error = raised
    outcome, result = replies.of_tool(action, value, error)
    if outcome["is"] == "done" and error is None:
        if trouble := tx.trouble():
            raise _failure(trouble)
        tx.results[leg] = result
        return sending.named(contract, leg, call, outcome, result) | journaled
    if outcome["is"] == "not_sent":
        raise NotSent(outcome["reason"], retry_after=outcome["retry_after"]) from error
    if outcome["is"] == "lost" and (trouble := tx.explain(error)):
        raise _failure(trouble) from error
    reason = outcome.get("reason") or (describe(error) if error else f"a transaction cannot be left {outcome['is']}")
    raise (Denied if outcome["is"] == "denied" else Rejected)(reason) from error


class _Broken(NotSent):
    """The database ended the transaction: a deadlock, a lost connection. A new one may succeed."""


def _failure(error: StoreError) -> Failure:
    return (_Broken if error.transient else Rejected)(error)


def _fail(run: Run, legs: list[Leg], culprit: Leg, error: BaseException) -> None:
    outcome = replies.of_error(error if isinstance(error, Failure) else NotSent(f"it was stopped: {describe(error)}"))
    others = outcome | {"reason": f"it was rolled back with {culprit.op.effect}: {outcome['reason']}"}
    with run.lock:
        for leg in sorted(legs, key=lambda leg: leg is not culprit):
            run.values.pop(leg, None)
            sending.reply(run, leg, len(leg.attempts), outcome if leg is culprit else others, error.__cause__ or error)


def _commit(run: Run, tx: Open, events: list[Event]) -> Procedure[None]:
    """Commit with `events` as the token, and take them in. If it raises and the run goes on, nothing was committed."""
    now, read = run.now(), run.saga.read
    token = [{**event, "t": now} for event in events]
    trouble: BaseException
    try:
        answer = yield Query(partial(tx.commit, run.saga.uid, run.journal.epoch, token))
    except GeneratorExit:
        raise
    except BaseException as interruption:
        trouble = interruption
    else:
        if answer is None:
            run.abandon()
            return run.check()
        if isinstance(answer, int):
            return (yield from _surely(run, run.take_token(answer, token)))
        trouble = _failure(answer)
    found = yield from _surely(run, _look_for(run, tx, token, read))
    if not (found and isinstance(trouble, Failure)):
        raise trouble


def _look_for(run: Run, tx: Open, token: list[Event], after: int) -> Procedure[bool]:
    yield Query(tx.wait_closed)
    run.record({"e": "doubted"})
    yield from run.flush()  # it waits for the row, which a commit on its way holds
    rows = yield Query(partial(run.host.store.mail, run.saga.uid, after))
    yield from run.read_mail()
    return dumps(token) in map(dumps, rows)


def _surely(run: Run, procedure: Procedure[T]) -> Procedure[T]:
    """A run that cannot learn what it has committed must stop. The next owner reads the inbox."""
    try:
        return (yield from procedure)
    except GeneratorExit:
        raise
    except BaseException as error:
        run.abandon(error if isinstance(error, StoreError) else None)
        raise


def dry_run(run: Run, step: Invoke, call: Call) -> Procedure[Any]:
    """Run a preview in a transaction that is rolled back."""
    tx = _transaction(run)
    try:
        yield Query(tx.open)
        return (yield from tx.invoke(step, call))
    finally:
        tx.close()


def send_physically(run: Run, move: Move) -> Procedure[None]:
    """Make a call in the saga's one transaction. It needs no durable intent, since a crash rolls it back."""
    leg = move.leg
    while True:
        with run.lock:
            run.check()
            if not move.stands(run.saga):
                return
            tx = run.physical = run.physical or _transaction(run)
            seen = run.changed.count
            if not tx.taken:
                tx.taken = True
                _intend(run, move)
                break
        yield from run.pause(seen, run.now() + MAIL_POLL)
    try:
        yield Query(tx.open)
        if trouble := (yield Query(tx.mark)):
            raise _Broken(trouble)
        try:
            outcome = yield from _attempt(run, tx, leg)
            if trouble := (yield Query(partial(tx.end_mark, not leg.op.read_only))):
                raise _failure(trouble)
        except Failure as failure:
            if isinstance(failure, _Broken) or (yield Query(partial(tx.end_mark, False))):
                raise _Broken(failure.reason) from failure.__cause__
            _fail(run, [leg], leg, failure)
        else:
            with run.lock:
                run.values[leg] = tx.results.pop(leg)
                run.record(about(leg, "outcome", attempt=len(leg.attempts), **outcome))
    except (GeneratorExit, Lost, StoreError):
        raise
    except BaseException as error:
        _roll_back(run, f"its database transaction ended during {leg.op.effect}: {describe(error)}")
        tx.close()
        if not isinstance(error, Exception):
            raise
    finally:
        tx.taken = False


def _roll_back(run: Run, reason: str) -> None:
    with run.lock:
        if run.saga.state == "open" and not (run.closed or run.journal.fenced):
            run.record({"e": "rolled_back", "reason": reason})


def seal(run: Run, move: Move) -> Procedure[None]:
    """Commit the saga's one transaction, with the decision as its token."""
    with run.lock:
        if not move.stands(run.saga):
            return
        run.record({"e": "sealing"})
        tx = run.physical
    try:
        yield from run.secure()
        if tx is None:
            raise Rejected("it ended with an earlier owner")
        if run.saga.open or run.saga.spoilers or run.saga.disputes or run.saga.doom:
            raise Rejected("late evidence came against the plan")
        yield from _commit(run, tx, [moved("committing")])
    except (GeneratorExit, Lost, StoreError):
        raise
    except BaseException as error:
        _roll_back(run, f"its database transaction did not commit: {describe(error)}")
        if not isinstance(error, Exception):
            raise
    finally:
        if tx:
            tx.close()
