"""One call of an effect, from its arguments to an operation that is confirmed or staged, or to an error."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import Conflict, Diverged
from .._rules import order
from .._rules.fold import about
from .._rules.resolution import Advice, advise, attempt_limit
from .._rules.state import Event, Op
from .._rules.transitions import OPEN
from ..effects import names
from ..effects.contract import Contract
from ..effects.operation import Unresolved
from ..effects.outcomes import Denied, InvalidCall, NoSaga, describe
from ..effects.values import Ref, TooLarge, is_plain
from . import inputs, joining, replies, settling, transacting
from .handles import Handle
from .moves import perform
from .ownership import Doomed, Run
from .session import Session
from .steps import Procedure

MAX_OPERATIONS = 100_000


@dataclass(slots=True)
class Request:
    contract: Contract
    args: dict[str, Any]  # as stored
    uses: tuple[int, ...] = ()
    filled: dict[str, Any] | None = None
    business_key: str | None = None
    writes: list[str] | None = None
    reads: list[str] | None = None


def call(
    session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, patient: bool = True
) -> Procedure[Handle]:
    """Unless `patient`, return as soon as the operation is pending."""
    request = yield from prepare(session, contract, args, kwargs)
    with session.run.lock:
        op = identify(session, request, by_model=False)
        fresh = op is None
        op = op or create(session, request)
    handle = yield from conduct(session, op, fresh=fresh, patient=patient)
    if op.state in ("confirmed", "staged") or (op.state == "pending" and not patient) or op.withdrawn:
        return handle
    if session.replaying and not op.told and (op.staged or (op.state in OPEN and not patient)):
        return handle  # as it did the first time; what its release came to is for the end of the block to say
    raise handle.error()


def invalid(session: Session, effect: str, problem: object) -> InvalidCall:
    return InvalidCall(f"saga {session.run.saga.id!r}: {effect} was not sent: {describe(str(problem))}")


def prepare(
    session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Procedure[Request]:
    """Validate a call, fill in what refs can be, and name its business key and resources."""
    run = session.run
    if session.ended:
        raise NoSaga(f"saga {run.saga.id!r}: its block has ended, so {contract.name} was not sent")
    try:
        given = contract.parameters.bind(args, kwargs)
        unfilled = [name for name, v in given.items() if not is_plain(v) and inputs.find_in(v, (Handle, Ref))]
        used: set[int] = set()
        for name in unfilled:
            given[name] = inputs.replace_in(given[name], (Handle, Ref), lambda it: _as_ref(run, it, used))
        request = Request(contract, contract.parameters.store(given, unfilled), tuple(sorted(used)))
    except ValueError as error:
        raise invalid(session, contract.name, error) from None
    if used:
        yield from _fill_early(session, request)
    if contract.key or contract.writes or contract.reads:
        try:
            values = contract.parameters.load(request.filled or request.args, () if request.filled else unfilled)
            _name(request, values)
        except Exception as error:
            problem = error if type(error) is ValueError else describe(error)
            raise invalid(session, contract.name, f"its key or resources cannot be named: {problem}") from None
    return request


def _as_ref(run: Run, it: Handle | Ref, used: set[int]) -> Ref:
    ref = it if isinstance(it, Ref) else Ref(it.key)
    leg = run.saga.find(ref.key)
    if leg is None:
        raise ValueError("an argument is an operation of another saga; pass its value instead")
    used.add(leg.op.n)
    return ref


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
            raise invalid(session, contract.name, describe(error)) from None


def _name(request: Request, values: dict[str, Any]) -> None:
    contract = request.contract
    request.writes = names.render(contract.writes_known, values)
    request.reads = names.render(contract.reads, values)
    if keys := names.render(contract.key, values):
        if any(inputs.find_in(values.get(field), (Ref,)) for field in contract.key[0].fields):
            raise ValueError("a business key cannot be made from the result of an operation that is not confirmed")
        request.business_key = keys[0]


def identify(session: Session, request: Request, *, by_model: bool) -> Op | None:
    """The operation that a call joins or replays. The caller holds the lock."""
    saga, name = session.run.saga, request.contract.name
    op = session.match(name, request.args, by_model=by_model)
    if op is None and request.business_key is not None:
        op = saga.business_keys.get(request.business_key)
        if op and op.discarded and session.replaying:
            raise Conflict(f"saga {saga.id!r}: {name} was not sent. When it was first called, {op.do.reason}")
        if op is None or op.void:
            return None
        if not joining.same_request(op, name, request.filled or request.args):
            raise joining.conflict(saga, name, op)
        session.matched(op)
    return op


def create(session: Session, request: Request, extra: Event | None = None) -> Op:
    """Record a new operation. The caller holds the lock."""
    run, contract = session.run, request.contract
    saga = run.saga
    if session.replaying:
        raise Diverged(
            f"saga {saga.id!r} is {saga.state}, and has no such call of {contract.name} to replay. Nothing was sent."
            " New work needs a new saga id"
        )
    if saga.decided:
        if saga.backing_out and not session.ended:
            raise Doomed
        run.check()
        raise NoSaga(f"saga {saga.id!r} is already being settled, so {contract.name} was not sent")
    if session.unmatched and not session.adopt(contract.name, request.args):
        session.check_not_diverged(f"a new call of {contract.name}", is_write=not contract.read_only)
    if len(saga.ops) >= MAX_OPERATIONS:
        raise invalid(session, contract.name, f"a saga holds at most {MAX_OPERATIONS:,} operations; split the plan")

    physical = contract.transactional and saga.backout == "physical"
    staged = saga.enqueued or (contract.waits_for_commit and not (contract.read_only or physical))
    after, details = session.seen, extra or {}
    if request.uses or request.writes or request.reads or request.business_key is not None:
        writes, reads = request.writes or [], request.reads or []
        behind = next((saga.ops[n] for n in request.uses if saga.ops[n].state == "staged"), None)
        behind = behind or order.staged_on(saga, writes, contract.commutes)
        if behind and (contract.read_only or contract.stageable is False):
            raise invalid(session, contract.name, f"it cannot be staged, and comes after {behind.effect}, which is")
        staged = staged or behind is not None or (bool(request.uses) and request.filled is None)
        edges = order.resource_edges(saga, writes, reads, contract.commutes)
        after = after | set(request.uses) | {n for n in edges if staged or saga.ops[n].state != "staged"}
        named = {"uses": request.uses, "filled": request.filled, "writes": writes, "reads": reads}
        details |= {key: value for key, value in {**named, "commutes": contract.commutes}.items() if value}
        if request.business_key is not None:
            details["business_key"] = request.business_key
    if staged:
        details["staged"] = True
    contested = (saga.open or saga.entering or saga.spoilers) and (request.writes or contract.irreversible)
    if request.business_key is not None or (contract.preview and not saga.enqueued if staged else contested):
        details["gated"] = True
    event = {"e": "called", "effect": contract.name, "args": request.args, "traits": contract.traits}
    if physical and not staged:
        event["traits"] = contract.traits + "p"
    run.record({**event, "after": sorted(after), **details}, urgent=staged)
    return saga.ops[-1]


def conduct(session: Session, op: Op, *, fresh: bool, patient: bool = True) -> Procedure[Handle]:
    """Take an operation as far as the caller's `wait` allows, and note what the caller is being told."""
    run = session.run
    handle = Handle(run, op)
    if session.replaying:
        return handle
    try:
        if fresh and not op.admitted:
            yield from _admit(run, op)
        yield from pursue(run, op, patient=patient)
        with run.lock:
            _tell(session, handle, patient)
        if run.unflushed:
            yield from run.flush()
        if run.saga.flags and run.host.on_event:
            yield from settling.announce(run)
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


def _tell(session: Session, handle: Handle, patient: bool) -> None:
    run, op = session.run, handle.op
    run.check()
    state = op.state
    if session.ended and state == "failed":
        return  # the plan is closed, so nobody can act on it, and it spoils the commit
    if state == "confirmed" or state == "failed":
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
    if op.state != "staged":
        session.saw(op)
    session.offer(op)
    if not op.unresolved:
        session.run.record(about(op.do, "left"), urgent=True)


def _admit(run: Run, op: Op) -> Procedure[None]:
    """Wait for the operation's turn, take its business key and run its preview. If that fails, it is discarded."""
    contract = run.host.contracts[op.effect]
    admitted, failure = about(op.do, "admitted"), None
    try:
        if not op.staged:
            yield from _await_turn(run, op, run.now() + contract.do.wait)
        if op.business_key is not None and (joined := (yield from joining.claim(run, op, contract.do.wait))):
            admitted["joined"] = joined
        elif op.staged and contract.preview:
            try:
                tool_call = yield from inputs.make_call(run, contract, op.do)
                step = inputs.ask(contract.preview, tool_call, timeout=contract.do.timeout)
                preview = (
                    (yield from transacting.dry_run(run, step, tool_call)) if contract.transactional else (yield step)
                )
                admitted["preview"] = contract.preview.result.store(contract.preview.result.validate(preview))
            except Exception as error:
                failure, run.causes[op.do] = replies.of_error(error), error
    except GeneratorExit:
        raise
    except BaseException as error:
        with run.lock:
            if not (run.closed or op.discarded):
                run.record(about(op.do, "discarded", reason=f"it was never sent: {describe(error)}"))
                # `Unresolved` tells a caller that the commit will wait, and after the block nobody hears anything.
                if not op.read_only and (isinstance(error, Unresolved) or run.saga.decided):
                    run.record({"e": "refused", "effect": op.effect, "reason": op.do.reason})
        raise
    with run.lock:
        if op.discarded:
            return
        run.record(admitted, urgent=op.staged)
        if failure:
            kind = "not_sent" if failure["is"] == "lost" else failure["is"]
            reason = failure["reason"] if kind == "rejected" else f"its preview failed: {failure['reason']}"
            run.record(about(op.do, "given_up", reason=reason, failure=kind), urgent=True)
    if op.joined:
        yield from joining.watch(run, op)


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
        if other.state in (*OPEN, "partial"):
            error = Handle(run, other).error()
            error.args = (f"{error}. {op.effect} comes after it, and was not sent: call it again",)
            raise error


def pursue(run: Run, op: Op, *, patient: bool = True, deadline: float | None = None) -> Procedure[None]:
    """Send and resolve an operation until it is no longer open, or the caller has waited long enough."""
    leg, saga = op.do, run.saga
    action = run.host.contracts[op.effect].do
    last_attempt = len(leg.attempts) + attempt_limit(leg, action.retry)
    if leg in saga.flags:
        yield from run.read_mail()  # a report or a verdict may have settled it
    while True:
        with run.lock:
            if not (leg in saga.open or op in saga.entering) or (leg.state == "pending" and not patient):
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
