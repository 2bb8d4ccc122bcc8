"""Admission, between recording a call and sending or staging it: its business key, its locks and its preview."""

from __future__ import annotations

from contextlib import suppress

from ..._errors import Busy, Conflict
from ..._rules import isolation
from ..._rules.events import Admitted, JournalEvent
from ..._rules.fold import leg_event
from ..._rules.state import Op
from ..._rules.transitions import FailureKind
from ...effects.contract import Contract
from ..core.execution import Execution
from ..core.locks import Deadlock
from ..core.steps import Procedure
from . import business_keys, call_inputs, outcomes, read_tracking, transactional


def take_key_and_locks(execution: Execution, op: Op, wait: float) -> Procedure[Admitted]:
    """Take an operation's business key and its locks. Returns the event that admits it."""
    saga, admitted = execution.saga, leg_event(op.do, {"e": "admitted"})
    if op.business_key is not None:
        joined = yield from business_keys.take_or_join(execution, op, wait)
        if saga.isolation.has_lock_rows and any(mode == isolation.AWAIT for _, mode in execution.locks.granted.copy()):
            yield from execution.locks.release_locks()  # a wait that is over must not look like part of a deadlock
        if joined:
            return admitted | {"joined": joined}
    if op.lock_requests or (op.reads and saga.isolation.touches):
        yield from execution.locks.acquire(op, wait)
        with execution.lock:
            if saga.isolation.reads and (reason := isolation.lost_update(saga, op)):
                execution.begin_abort(reason)
    if (
        not op.discarded
        and (names := isolation.reads_to_track(saga, op))
        and not execution.runtime.contracts[op.effect].isolated
    ):
        admitted["reading"] = yield from read_tracking.begin(execution, names)
    if op.approval.needed and not op.discarded:
        yield from execution.locks.join([execution.locks.for_approval])
    return admitted


def wants_preview(execution: Execution, contract: Contract, op: Op) -> bool:
    """A preview is an outside call too, so it is skipped where `confine` would keep the data from its effect."""
    return bool(op.staged and contract.preview) and not (
        op.open_world and execution.saga.labels.confined & op.inherited
    )


def preview(execution: Execution, contract: Contract, op: Op, admitted: Admitted) -> Procedure[JournalEvent | None]:
    """Add the preview to `admitted`, or return the event that fails the call."""
    assert contract.preview
    if shown := {*contract.labels, *(label for n in op.uses if op.filled for label in execution.saga.ops[n].labels)}:
        admitted["shown"] = sorted(shown)  # an edge would also order later calls behind this one's release
    try:
        call = yield from call_inputs.make_call(execution, contract, op.do)
        step = call_inputs.ask(contract.preview, call, timeout=contract.do.timeout, leg=op.do, role="preview")
        value = (yield from transactional.dry_run(execution, step, call)) if contract.transactional else (yield step)
        admitted["preview"] = contract.preview.result.store(contract.preview.result.validate(value))
    except Exception as error:
        failure, execution.causes[op.do] = outcomes.of_error(error), error
        kind: FailureKind = failure["is"] if failure["is"] == "rejected" or failure["is"] == "denied" else "not_sent"
        reason = failure["reason"] if kind == "rejected" else f"its preview failed: {failure['reason']}"
        return leg_event(op.do, {"e": "given_up", "reason": reason, "failure": kind, "raw": "raw" in failure})
    return None


def admit_enqueued(execution: Execution, op: Op) -> Procedure[None]:
    """One try for an operation that has no caller. It keeps its lock rows between tries, and never aborts."""
    events: list[JournalEvent] = []
    try:
        with suppress(Busy):
            events = [(yield from take_key_and_locks(execution, op, 0.0))]
    except Deadlock:
        yield from execution.locks.release_locks(everything=True)
    except Conflict as error:
        events = [
            leg_event(op.do, {"e": "admitted"}),
            leg_event(op.do, {"e": "given_up", "reason": error._why or str(error)}),
        ]
    with execution.lock:
        op.watched = execution.now()
        if op in execution.saga.awaiting_admission:
            for event in events:
                execution.record(event)
