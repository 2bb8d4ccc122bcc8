"""What comes between recording a call and sending or staging it: its turn, its business key, its locks, its preview."""

from __future__ import annotations

from contextlib import suppress

from .._errors import Busy, Conflict
from .._rules import sharing
from .._rules.fold import about
from .._rules.state import Event, Op
from ..effects.contract import Contract
from . import inputs, joining, reading, replies, transacting
from .locking import Deadlock
from .ownership import Run
from .steps import Procedure


def clear(run: Run, op: Op, wait: float) -> Procedure[Event]:
    """Get an operation its business key and its resources. Returns the event that admits it."""
    saga, admitted = run.saga, about(op.do, "admitted")
    if op.business_key is not None:
        joined = yield from joining.claim(run, op, wait)
        if saga.has_places and any(mode == sharing.AWAIT for _, mode in run.locks.granted.copy()):
            yield from run.locks.let_go()  # a wait that is over must not look like part of a deadlock
        if joined:
            return admitted | {"joined": joined}
    if op.claims or (op.reads and saga.touches):
        yield from run.locks.acquire(op, wait)
        with run.lock:
            if saga.reads and (reason := sharing.lost_update(saga, op)):
                run.doom(reason)
    if not op.discarded and (names := sharing.tracked_reads(saga, op)) and not run.host.contracts[op.effect].isolated:
        admitted["reading"] = yield from reading.begin(run, names)
    if op.needs_approval and not op.discarded:
        yield from run.locks.join([run.locks.for_approval])
    return admitted


def wants_preview(run: Run, contract: Contract, op: Op) -> bool:
    """A preview is an outside call too, so it is not given what its effect could not be."""
    return bool(op.staged and contract.preview) and not (op.open_world and run.saga.confined & op.inherited)


def preview(run: Run, contract: Contract, op: Op, admitted: Event) -> Procedure[Event | None]:
    """Add the preview to `admitted`, or return the event that fails the call."""
    assert contract.preview
    if shown := {*contract.labels, *(label for n in op.uses if op.filled for label in run.saga.ops[n].labels)}:
        admitted["shown"] = sorted(shown)  # an edge would also order later calls behind this one's release
    try:
        call = yield from inputs.make_call(run, contract, op.do)
        step = inputs.ask(contract.preview, call, timeout=contract.do.timeout, leg=op.do, role="preview")
        value = (yield from transacting.dry_run(run, step, call)) if contract.transactional else (yield step)
        admitted["preview"] = contract.preview.result.store(contract.preview.result.validate(value))
    except Exception as error:
        failure, run.causes[op.do] = replies.of_error(error), error
        kind = "not_sent" if failure["is"] == "lost" else failure["is"]
        reason = failure["reason"] if kind == "rejected" else f"its preview failed: {failure['reason']}"
        return about(op.do, "given_up", reason=reason, failure=kind)
    return None


def admit_enqueued(run: Run, op: Op) -> Procedure[None]:
    """One try for an operation that has no caller. It keeps its places between tries, and never aborts."""
    events: list[Event] = []
    try:
        with suppress(Busy):
            events = [(yield from clear(run, op, 0.0))]
    except Deadlock:
        yield from run.locks.let_go(of_all=True)
    except Conflict as error:
        events = [about(op.do, "admitted"), about(op.do, "given_up", reason=str(error).partition("not sent. ")[2])]
    with run.lock:
        op.watched = run.now()
        for event in events if op in run.saga.entering else ():
            run.record(event)
