"""Admission, between recording a call and sending or staging it: its business key, its locks and its preview."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from ..._errors import Busy, Conflict
from ..._rules import approvals, isolation
from ..._rules.events import Admitted, GivenUp, JournalEvent, LegEvent
from ..._rules.fold import leg_event
from ..._rules.state import Op
from ..._rules.transitions import FailureKind
from ...effects.call import Call
from ...effects.contract import Contract
from ...effects.outcomes import NotSent, describe
from ..core import stamping
from ..core.execution import INBOX_POLL, Execution
from ..core.locks import Deadlock
from ..core.steps import Invoke, Procedure, Query
from ..core.transaction import SagaTransaction
from . import attempts, business_keys, call_inputs, outcomes, read_tracking, transactional

_PREVIEW_PATIENCE = 600.0  # seconds after an enqueued call is due for which a preview with no answer is tried again


def take_key_and_locks(execution: Execution, op: Op, wait: float) -> Procedure[Admitted]:
    """Take an operation's business key and its locks. Returns the event that admits it."""
    saga, admitted = execution.saga, leg_event(op.do, {"e": "admitted"})
    if names := isolation.reads_to_track(saga, op):
        admitted["reading"] = {name: [] for name in names}
        if execution.runtime.contracts[op.effect].isolated:
            admitted["isolated"] = True
    has_queued = saga.enqueued and saga.isolation.has_lock_rows
    is_free = not has_queued and (yield from _take_if_free(execution, op, admitted))
    if op.business_key is not None and not is_free:
        joined = yield from business_keys.take_or_join(execution, op, wait)
        if saga.isolation.has_lock_rows and execution.locks.declared:
            yield from execution.locks.release_locks()  # a wait that is over must not look like part of a deadlock
        if joined:
            return leg_event(op.do, {"e": "admitted", "joined": joined})
    if not op.discarded and (op.lock_requests or (op.reads and saga.isolation.touches)):
        if not is_free:
            yield from execution.locks.acquire(op, wait)
        with execution.lock:
            if saga.isolation.reads and (reason := isolation.lost_update(saga, op)):
                execution.begin_abort(reason)
    if names and not (is_free or op.discarded):
        admitted["reading"] = yield from read_tracking.begin(execution, names, isolated="isolated" in admitted)
    if op.approval.needed and not op.discarded:
        yield from execution.locks.join([execution.locks.for_approval])
    return admitted


def _take_if_free(execution: Execution, op: Op, admitted: Admitted) -> Procedure[bool]:
    """Take all that a call needs in one write, unless another saga is in the way."""
    keys = {} if op.business_key is None else {(yield from business_keys.digest_for(execution, op)): op.key}
    with execution.lock:
        saga, locks = execution.saga, execution.locks
        requests = isolation.locks_needed(saga, op) - locks.granted
        work = locks.wanting([*requests, *((name, isolation.READ) for name in admitted.get("reading", ()))])
        if op.discarded or not (keys or work.add):
            return not op.discarded
        work.keys, work.foreseen = keys, _foreseen(execution, op, admitted)
        work = locks.attach(work)
    is_free = yield from locks.answer(work)
    with execution.lock:
        if is_free and not op.discarded:
            locks.granted |= requests
    return is_free


def _foreseen(execution: Execution, op: Op, admitted: Admitted) -> list[JournalEvent]:
    """What must be durable next, if nothing is left to decide or to find out once the call has its key and locks."""
    saga, contract = execution.saga, execution.runtime.contracts[op.effect]
    must_ask = op.approval.needed or wants_preview(execution, contract, op) or saga.abort_reason
    is_masked = saga.privacy.redactor and "reading" in admitted
    if must_ask or is_masked or saga.enqueued or (saga.isolation.reads and isolation.lost_update(saga, op)):
        return []
    events: list[JournalEvent] = [admitted.copy()]
    if not op.staged:
        if not attempts.needs_intent(contract, contract.do) or op.uses or contract.snapshot or contract.transactional:
            return []
        events.append(attempts.with_terms(leg_event(op.do, {"e": "sent"}), contract.do))
    for event in events:
        stamping.stamp(execution, event)
    return events


def may_preview(execution: Execution, contract: Contract, op: Op) -> bool:
    """A preview is an outside call too, so it waits for an approval where `confine` keeps the data from its effect."""
    confined = op.open_world and execution.saga.labels.confined & op.inherited
    return contract.preview is not None and not (confined and approvals.lacks(op, execution.now()))


def wants_preview(execution: Execution, contract: Contract, op: Op) -> bool:
    """A call that runs at once needs one only for the checks."""
    return bool(op.staged or execution.saga.checks) and may_preview(execution, contract, op)


def take_preview(
    execution: Execution, contract: Contract, op: Op, filled: dict[str, Any] | None = None
) -> Procedure[Any]:
    """Run an operation's preview, with the arguments `filled` if they are given. Returns its stored form."""
    assert contract.preview
    call = yield from call_inputs.make_call(execution, contract, op.do)
    if filled is not None:
        call.args = contract.parameters.load(filled)
    step = call_inputs.ask(contract.preview, call, timeout=contract.do.timeout, leg=op.do, role="preview")
    if not contract.transactional:
        value = yield from execution.runtime.overdue.invoke(step)
    elif execution.physical:
        value = yield from _dry_run_within(execution, execution.physical, step, call)
    else:
        value = yield from transactional.dry_run(execution, step, call)
    return contract.preview.result.store(contract.preview.result.validate(value))


def _dry_run_within(execution: Execution, tx: SagaTransaction, step: Invoke, call: Call) -> Procedure[Any]:
    """Run a preview in the saga's one transaction, and roll it back. Another would miss its rows, or wait for them."""
    while True:
        with execution.lock:
            execution.check()
            seen = execution.changed.count
            if not tx.taken:
                tx.taken = True
                break
        yield from execution.pause(seen, execution.now() + INBOX_POLL, on_others=True)
    rolled_back = False
    try:
        yield from tx.connect()
        if trouble := (yield Query(tx.mark, in_transaction=True)):
            raise NotSent(trouble)
        try:
            value = yield from tx.invoke(step, call)
        except Exception:
            rolled_back = not (yield Query(partial(tx.end_mark, False), in_transaction=True))
            raise
        rolled_back = not (yield Query(partial(tx.end_mark, False), in_transaction=True))
        return value
    finally:
        with execution.lock:
            if not rolled_back and execution.saga.state == "open" and execution.may_record:
                execution.record({"e": "rolled_back", "reason": "its database transaction ended during a preview"})
            tx.taken = False
            execution.changed.fire()


def preview(execution: Execution, contract: Contract, op: Op, admitted: Admitted) -> Procedure[GivenUp | None]:
    """Add the preview to `admitted`, or return the event that fails the call."""
    if shown := {*contract.labels, *(label for n in op.uses if op.filled for label in execution.saga.ops[n].labels)}:
        admitted["shown"] = sorted(shown)  # an edge would also order later calls behind this one's release
    try:
        admitted["preview"] = yield from take_preview(execution, contract, op)
    except Exception as error:
        failure, execution.causes[op.do] = outcomes.of_error(error), error
        kind: FailureKind = failure["is"] if failure["is"] == "rejected" or failure["is"] == "denied" else "not_sent"
        reason = failure["reason"] if kind == "rejected" else f"its preview failed: {failure['reason']}"
        return {"e": "given_up", "op": op.n, "reason": reason, "failure": kind, "raw": "raw" in failure}
    return None


def fill(execution: Execution, op: Op) -> Procedure[None]:
    """Fill in a staged operation's refs and preview it anew, so that a person or a check sees what would be sent."""
    contract = execution.runtime.contracts[op.effect]
    event: LegEvent
    try:
        filled = yield from call_inputs.fill(execution, contract, op.args, op.uses)
        event = {"e": "filled", "filled": filled}
        if may_preview(execution, contract, op):
            event["preview"] = yield from take_preview(execution, contract, op, filled)
    except Exception as error:
        event = {"e": "given_up", "reason": describe(error), "failure": "denied", "raw": True}
    with execution.lock:
        if approvals.can_be_filled(execution.saga, op):
            execution.record(leg_event(op.do, event), urgent=True)


def _take_locks_then_key(execution: Execution, op: Op) -> Procedure[Admitted]:
    """An enqueued saga gives way in a deadlock by releasing its locks, and it could not release a key.

    So it never has the key while it waits for a lock, or a lock while it waits for the key.
    """
    if op.business_key is None or not op.lock_requests:
        return (yield from take_key_and_locks(execution, op, 0.0))
    yield from execution.locks.acquire(op, 0.0)
    try:
        admitted = yield from take_key_and_locks(execution, op, 0.0)
    except (Busy, Conflict):
        yield from execution.locks.release_locks(everything=True)
        raise
    if "joined" in admitted:
        yield from execution.locks.release_locks(everything=True)
    return admitted


def admit_enqueued(execution: Execution, op: Op) -> Procedure[None]:
    """One try for an operation that has no caller. It keeps its lock rows between tries, and never aborts."""
    events: list[JournalEvent] = []
    due, execution.locks.far_back = max(op.at, execution.saga.not_before), None
    try:
        with suppress(Busy):
            admitted = yield from _take_locks_then_key(execution, op)
            contract, failure = execution.runtime.contracts[op.effect], None
            if "joined" not in admitted and wants_preview(execution, contract, op):
                failure = yield from preview(execution, contract, op, admitted)
            if failure is None:
                events = [admitted]
            elif failure["failure"] != "not_sent" or execution.now() > due + _PREVIEW_PATIENCE:
                events = [admitted, failure]
    except Deadlock:
        yield from execution.locks.release_locks(everything=True)
    except Conflict as error:
        events = [
            leg_event(op.do, {"e": "admitted"}),
            leg_event(op.do, {"e": "given_up", "reason": error._why or str(error)}),
        ]
    with execution.lock:
        now, place = execution.now(), execution.locks.far_back
        op.watched = now + place.rest(now - due) if place else now  # its next look counts from then
        if op in execution.saga.awaiting_admission:
            for event in events:
                execution.record(event)
