"""One call of an effect, from its arguments to an operation that is confirmed or staged, or to an error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._rules import masking, order
from .._rules.fold import about
from .._rules.resolution import Advice, advise, attempt_limit
from .._rules.state import NOT_RECORDED, Branch, Event, Op
from .._rules.transitions import OPEN
from ..effects.call import Call
from ..effects.contract import Contract
from ..effects.operation import Unresolved
from ..effects.outcomes import Denied, NotSent, describe
from ..effects.values import TooLarge
from . import admission, branching, inputs, joining, reading, replies, routing, sending, settling, transacting
from .handles import Handle
from .locking import Deadlock
from .moves import perform
from .ownership import Doomed, Run
from .requests import Held, Request, comes_after, create, identify, invalid, name_resources, validate
from .session import Session
from .steps import Invoke, Procedure, Spawn

T = TypeVar("T")


def call(
    session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, patient: bool = True
) -> Procedure[Handle]:
    """Unless `patient`, return as soon as the operation is pending."""
    request = yield from prepare(session, contract, args, kwargs)

    def find_or_create() -> tuple[Op, bool]:
        known = identify(session, request, by_model=False)
        return (known, False) if known else (create(session, request), True)

    op, fresh = yield from in_turn(session, contract, find_or_create)
    return (yield from finish(session, op, fresh=fresh, patient=patient))


def finish(session: Session, op: Op, *, fresh: bool, patient: bool) -> Procedure[Handle]:
    """Take a call's operation as far as it goes, and return it or raise."""
    handle = yield from conduct(session, op, fresh=fresh, patient=patient)
    if op.state in ("confirmed", "staged") or (op.state == "pending" and not patient) or op.withdrawn:
        return handle
    if handle.retraced and op.do.state in ("confirmed", "staged"):
        return handle
    if session.replaying and not op.told and (op.staged or (op.state in OPEN and not patient)):
        return handle  # as it did the first time; what its release came to is for the end of the block to say
    raise handle.error()


def prepare(
    session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Procedure[Request]:
    """Validate a call, fill in what refs can be, name its business key and resources, and see if it needs approval."""
    request = validate(session, contract, args, kwargs)
    if session.run.host.routes and not session.replaying:
        _check_route(session, contract)
    if request.uses:
        yield from _fill_early(session, request)
    if contract.key or contract.writes or contract.reads:
        name_resources(session, request)
    if contract.approval and not session.replaying:
        request.needs_approval = yield from _needs_approval(session, request)
    return request


def _check_route(session: Session, contract: Contract) -> None:
    """Any process can stage a call, unless that runs the effect's own code."""
    host, enqueued = session.run.host, session.run.saga.enqueued
    asks = (contract.preview and not enqueued) or not isinstance(contract.approval, bool)
    staged = enqueued or contract.approval or (contract.waits_for_commit and not contract.read_only)
    if not host.serves(contract.name) and (asks or not staged):
        raise invalid(session, contract.name, f"{routing.elsewhere(host, contract.name)}. Call it from a workflow")


def _fill_early(session: Session, request: Request) -> Procedure[None]:
    run, contract = session.run, request.contract
    used = [run.saga.ops[n] for n in request.uses]
    if contract.waits_for_commit or any(op.state == "staged" for op in used):
        if all(op.state in ("confirmed", "staged", *OPEN) for op in used) and any(
            op.state != "confirmed" for op in used
        ):
            return
    elif not session.replaying:
        for op in used:
            yield from pursue(run, op)
            if op.state in OPEN:
                raise Handle(run, op).error()
    try:
        request.filled = yield from inputs.fill(run, contract, request.args, request.uses)
    except Exception as error:
        if not session.replaying:
            raise invalid(session, contract.name, request.scrub(session, describe(error))) from None


def _needs_approval(session: Session, request: Request) -> Procedure[bool]:
    """A predicate that cannot be asked yet, or that breaks, has not said no."""
    run, contract = session.run, request.contract
    if contract.approval is True or (request.uses and request.filled is None):
        return True
    with run.lock:
        labels = order.labels_after(run.saga, comes_after(session, request, staged=True))
    try:
        yield from inputs.surround(run, asked := Call("", request.values(), 0, run.saga.id), labels)
        return (yield from inputs.needs_approval(contract, asked))
    except Exception as error:
        said = request.scrub(session, describe(error))
        replies.log.warning("saga %r: %s needs approval, as its predicate failed: %s", run.saga.id, contract.name, said)
        return True


def in_turn(session: Session, contract: Contract, record: Callable[[], T]) -> Procedure[T]:
    """Run `record` under the lock, once no other branch is in its way."""
    deadline = None
    while True:
        try:
            with session.run.lock:
                return record()
        except Held as held:
            other, deadline = held.op, deadline or session.run.now() + contract.do.wait
        yield from branching.wait(session, contract.name, other, deadline)


def conduct(session: Session, op: Op, *, fresh: bool, patient: bool = True) -> Procedure[Handle]:
    """Take an operation as far as the caller's `wait` allows, and note what the caller is being told."""
    run = session.run
    handle = Handle(run, op)
    if not fresh and op.do.cut == NOT_RECORDED and op.do.state == "confirmed" and op.do not in run.values:
        run.values[op.do] = yield from _read_again(session, op)
    if session.replaying:
        handle.retraced = session.retraces_a_loser
        if handle.retraced and op.labels and not op.staged:
            with run.lock:
                session.saw(op)
        return handle
    try:
        if fresh and not op.admitted:
            yield from _admit(run, op)
        if op.do.paused:
            run.record(about(op.do, "unpaused"))
        yield from pursue(run, op, patient=patient)
        if op.do.paused and op.do in run.causes:
            raise run.causes[op.do]
        if (op.looks or op.claims) and op.state == "confirmed" and run.saga.state == "open":
            yield from _follow_up(run, op)
        with run.lock:
            _tell(session, handle, patient)
        if run.unflushed:
            yield from run.flush()
        if run.host.on_event and (run.saga.flags or op.needs_approval):
            yield from settling.announce(run)
        if run.saga.doom and not run.saga.decided:
            run.doom(run.saga.doom)
        if run.saga.state == "aborting" and not session.ended:
            raise Doomed
    except GeneratorExit:
        raise
    except BaseException:
        with run.lock:
            if not (run.closed or run.journal.fenced or op.discarded):
                _leave(session, op)
        raise
    return handle


def _read_again(session: Session, op: Op) -> Procedure[Any]:
    """The old operation stays the caller's, so that refs to it match the recorded calls."""
    run, contract = session.run, session.run.host.contracts[op.effect]
    if not session.replaying:
        unfilled = [name for name, value in op.args.items() if op.filled and op.filled.get(name) != value]
        request = Request(contract, op.args, op.uses, unfilled, op.filled, reads=list(op.reads))
        again = yield from in_turn(session, contract, lambda: create(session, request, {"again": True}))
        return (yield from finish(session, again, fresh=True, patient=True)).value
    action, value, error = contract.do, None, None  # the plan is closed, so nothing more is journaled
    call = yield from inputs.make_call(run, contract, op.do, {})
    step = Invoke(sending.bind(contract, action, "do", call), action.function.is_async, action.timeout)
    try:
        value = (yield from transacting.dry_run(run, step, call)) if contract.transactional else (yield step)
    except Exception as raised:
        error = raised
    outcome, result = replies.of_tool(action, value, error)
    if outcome["is"] != "done":
        why = masking.text(run.saga, outcome.get("reason") or f"it is {outcome['is']}")
        raise NotSent(f"saga {run.saga.id!r}: {op.effect} is not recorded, and could not be read again: {why}")
    return result


def _follow_up(run: Run, op: Op) -> Procedure[None]:
    """Before the caller has the result: find out what a read saw, and take the resources that a write created."""
    if op.looks and op.looks[0].open:
        yield from reading.end(run, op)
    if run.host.contracts[op.effect].writes_new and not op.joined and (new := set(op.claims) - run.locks.granted):
        yield from run.locks.take_places(new)


def _tell(session: Session, handle: Handle, patient: bool) -> None:
    run, op = session.run, handle.op
    run.check()
    state = op.state
    if session.ended and state == "failed":
        return  # the plan is closed, so nobody can act on it, and it spoils the commit
    if state == "confirmed" or state == "failed":
        if op.joined or not op.staged:  # a preview's refusal puts nothing behind other staged calls
            session.saw(op)
        if op.unresolved or (state == "failed" and not op.told):
            run.record(about(op.do, "told"), urgent=True)
        if op.do.cut and op.do.cut == str(TooLarge()) and op.do in run.values:
            handle.whole = (run.values.pop(op.do),)
    elif state == "pending" and not patient:
        session.saw(op)
    elif state not in ("staged", "discarded"):
        _leave(session, op)


def _leave(session: Session, op: Op) -> None:
    """The caller goes on without the operation's final outcome."""
    if op.state != "staged" and not op.do.paused:
        session.saw(op)
    session.offer(op)
    if not op.unresolved:
        session.run.record(about(op.do, "left"), urgent=True)


def _admit(run: Run, op: Op) -> Procedure[None]:
    """Wait for the operation's turn, take what it needs and run its preview. If that fails, it is discarded."""
    contract, failure = run.host.contracts[op.effect], None
    try:
        if not op.staged:
            yield from _await_turn(run, op, run.now() + contract.do.wait)
        admitted = yield from admission.clear(run, op, contract.do.wait)
        if "joined" not in admitted and admission.wants_preview(run, contract, op):
            previewing, telemetry = admission.preview(run, contract, op, admitted), run.host.telemetry
            failure = yield from telemetry._traced(run, previewing) if telemetry else previewing
    except Deadlock as deadlock:
        return run.doom(str(deadlock))
    except GeneratorExit:
        raise
    except BaseException as error:
        with run.lock:
            if run.closed or op.discarded:
                raise
            run.record(about(op.do, "discarded", reason=f"it was never sent: {describe(error)}"))
            # `Unresolved` tells a caller that the commit will wait, and after the block nobody hears anything.
            if not op.read_only and (isinstance(error, Unresolved) or run.saga.decided):
                run.record(refused(op.effect, op.do.reason, op.branch))
        if run.saga.has_places and isinstance(error, Exception):
            yield from run.locks.let_go()
        elif run.saga.has_places:
            yield Spawn(branching.back_out(run, 0.0))  # a cancellation is not held up
        raise
    with run.lock:
        if op.discarded:
            return
        run.record(admitted, urgent=op.staged)
        if failure:
            run.record(failure, urgent=True)
    if op.joined:
        yield from joining.watch(run, op)


def refused(effect: str, reason: str | None, branch: Branch | None) -> Event:
    return {"e": "refused", "effect": effect, "reason": reason, "branch": branch and branch.n}


def _await_turn(run: Run, op: Op, deadline: float) -> Procedure[None]:
    while not op.discarded:
        with run.lock:
            other = order.in_the_way(run.saga, op.after, op)
        if other is None:
            return
        if other.state == "failed":
            raise Denied(
                f"saga {run.saga.id!r}: {op.effect} was not sent. It cannot be taken back, and comes after"
                f" {other.effect} ({other.key}), which turned out to have failed: {other.do.reason}"
            )
        yield from pursue(run, other, deadline=deadline)
        if other.state in (*OPEN, "partial") or other in run.saga.entering:
            error = Handle(run, other).error()
            error.args = (f"{error}. {op.effect} comes after it, and was not sent: call it again",)
            raise error


def pursue(run: Run, op: Op, *, patient: bool = True, deadline: float | None = None) -> Procedure[None]:
    """Send and resolve an operation until it is no longer open, or the caller has waited long enough."""
    leg, saga = op.do, run.saga
    if run.host.routes and not run.host.serves(op.effect):
        return
    action = run.host.contracts[op.effect].do
    last_attempt = len(leg.attempts) + attempt_limit(leg, action.retry)
    if leg in saga.flags:
        yield from run.read_mail()  # a report or a verdict may have settled it
    while True:
        with run.lock:
            if not (leg in saga.open or op in saga.entering) or leg.paused or (leg.state == "pending" and not patient):
                return
            run.check()
            now, seen = run.now(), run.changed.count
            advice = Advice() if leg in run.busy or not op.admitted else advise(saga, leg, action, now)
            if advice.record:
                run.record(advice.record, urgent=True)
                continue
            move = advice.move
            if deadline is None and (leg.attempts or move is None or move.kind != "send"):
                deadline = now + action.wait
            in_time = move is not None and (deadline is None or move.at <= deadline)
            if move and move.kind == "send" and (not in_time or len(leg.attempts) >= last_attempt):
                if not leg.in_doubt:  # it is known to have had no effect, and its caller will not wait for more
                    run.record(about(leg, "given_up"), urgent=True)
                    continue
                if len(leg.attempts) >= last_attempt:
                    return
            go = move is not None and in_time and move.at <= now
            if go:
                run.busy.add(leg)
        if move and go:
            yield from perform(run, move)
            continue
        assert deadline is not None
        if now >= deadline or (not leg.in_flight and (advice.hopeless or (leg in saga.flags and not in_time))):
            return
        yield from run.pause(seen, min(move.at if move else deadline, advice.review_at or deadline, deadline))
