"""Business keys: the first operation owns the key, and a repeat in any saga joins it."""

from __future__ import annotations

import hashlib
from functools import partial

from ..._errors import Busy, Conflict, held_up, not_sent
from ..._rules.erasure import is_erased
from ..._rules.events import KeyOwner, Reply
from ..._rules.fold import outcome_event
from ..._rules.joiners import frees_its_key, mirror
from ..._rules.state import Op, SagaState, uid_of
from ..._rules.transitions import OPEN, SETTLED
from ...effects.identity import Identity, same_arguments
from ...effects.outcomes import printable
from ...effects.parameters import holding_refs
from ...effects.values import canonical, comparable
from ...stores import joins
from ...stores.store import Stored
from ..core.execution import Execution
from ..core.loading import view
from ..core.lock_waits import is_idle
from ..core.locks import Deadlock
from ..core.steps import Flush, Procedure, Query, WouldBlock, sleep

_GONE: Reply = {"is": "rejected", "reason": "the operation that it joined is no longer in the journal"}
_IF_A_REPEAT = (
    "If this is the same work, repeat the recorded arguments or leave the call out: under any other key it would"
    " happen twice. Separate work needs a key= that tells the two apart"
)


def _identity(op: Op) -> Identity:
    return Identity(op.filled or op.args)


def remains(saga: SagaState) -> dict[str, KeyOwner]:
    """All that later repeats need of a settled saga, by the key of each operation that owns a business key."""
    owners = (op for op in saga.ops if op.business_key is not None and not op.joined and not frees_its_key(saga, op))
    return {
        op.key: {"request": None if is_erased(saga, op) else _identity(op).digest(op.effect), "outcome": outcome}
        for op in owners
        if (outcome := mirror(op, saga, op.key))
    }


def same_request(op: Op, effect: str, args: dict[str, object]) -> bool:
    return op.effect == effect and same_arguments(op.filled or op.args, args)


def conflict(saga: SagaState, effect: str, args: dict[str, object], owner: Op) -> Conflict:
    names = _identity(owner).differences(Identity(args)) if owner.effect == effect else []
    which = f" ({printable(', '.join(names)[:200])})" if names else ""
    return not_sent(
        Conflict,
        saga.id,
        effect,
        f"Its business key belongs to operation {owner.key}"
        f" ({owner.effect}, {owner.state}), which has other arguments{which}. {_IF_A_REPEAT}",
    )


def _erased(saga: SagaState, effect: str, holder: str, saga_id: str) -> Conflict:
    return not_sent(
        Conflict,
        saga.id,
        effect,
        f"Its business key was used by operation {holder}, of saga"
        f" {saga_id!r}, whose arguments and result have been erased. If this is new work, use another key",
    )


def _load(execution: Execution, key: str) -> Procedure[Stored | None]:
    if owner := execution.runtime.live.get(uid_of(key)):
        yield Flush(owner.journal)  # a result may be waiting for its next write
    stored: Stored | None = yield Query(partial(execution.runtime.store.load, uid_of(key), by="uid"))
    return stored if stored and stored.events else None


def _refuse_other_actor(execution: Execution, op: Op, stored: Stored, theirs: SagaState) -> None:
    """A result that was got with one actor's credentials is not for another, whom the service might have refused."""
    first = stored.events[0]
    known = first["e"] != "pruned" or "actor" in first  # release 0.1.0 pruned the actor away
    ours, runtime = execution.saga, execution.runtime
    other_actor = not known or theirs.actor not in (None, ours.actor)
    # With no actor on either side, the context is all that tells two parties apart.
    by_context = ours.actor is None and theirs.context and comparable(theirs.context) != comparable(ours.context)
    other_credentials = (other_actor and runtime.deps_depend_on("actor")) or (
        (other_actor or by_context) and runtime.deps_depend_on("context")
    )
    parameters = runtime.contracts[op.effect].parameters
    if other_credentials and (parameters.takes_call or parameters.injected):
        raise not_sent(
            Conflict,
            execution.saga.id,
            op.effect,
            f"Its business key {'was' if known else 'may have been'} used by another actor, whose result is not shared."
            " If each actor's call is separate work, add an argument that names the actor to its key=",
        )


def digest_of(scope: str | None, business_key: str | None) -> str:
    return hashlib.sha256(canonical([scope, business_key]).encode()).hexdigest()


def take_or_join(execution: Execution, op: Op, wait: float) -> Procedure[str | None]:
    """Take the operation's business key, or return the key of the operation to join."""
    if owner := (yield from _take_or_find(execution, op, wait)):
        yield Query(partial(joins.add, execution.runtime.store, owner, execution.saga.uid))  # before it has a copy
    return owner


def _released_spelling(execution: Execution, op: Op) -> Procedure[str | None]:
    """Release 0.1.0 put the text of an enum, a model or `5.0` into a key. Returns that key, if a call still owns it."""
    contract, saga = execution.runtime.contracts[op.effect], execution.saga
    if not (contract.key and contract.key[0].is_template):
        return None
    shapes = (contract.parameters.shapes.get(name) for name in contract.key[0].fields)
    if all(shape and shape.annotation in (str, int) for shape in shapes):  # they are spelt as they were
        return None
    stored = op.filled or op.args
    (key,) = contract.key[0].render(contract.parameters.for_names(stored, holding_refs(stored)))
    if key == op.business_key:
        return None
    if (owner := saga.business_keys.get(key)) and not owner.void:
        raise conflict(saga, op.effect, stored, owner)
    is_owned = yield Query(partial(execution.runtime.store.has_key, digest_of(saga.scope, key)))
    return key if is_owned else None


def digest_for(execution: Execution, op: Op) -> Procedure[str]:
    return digest_of(execution.saga.scope, (yield from _released_spelling(execution, op)) or op.business_key)


def _take_or_find(execution: Execution, op: Op, wait: float) -> Procedure[str | None]:
    store, digest = execution.runtime.store, (yield from digest_for(execution, op))
    yield from execution.flush()  # whoever finds the key taken must find its operation too
    deadline, pause, former = execution.deadline(wait), 0.01, None
    while (holder := (yield Query(partial(store.take_key, digest, execution.saga.uid, op.key, former)))) != op.key:
        ours = execution.saga.find(holder)  # as when a discarded branch had the key
        if ours and frees_its_key(execution.saga, ours.op):
            yield from execution.flush()
            former = holder
            continue
        if not (stored := (yield from _load(execution, holder))):
            former = holder
            continue
        saga = view(stored)
        if saga.closed:
            raise not_sent(
                Conflict,
                execution.saga.id,
                op.effect,
                f"Its business key was used by saga {saga.id!r}, which lost part of its history, so that call may have"
                " happened. Look it up at its service, and if it is still needed, use another key",
            )
        if saga.pruned and holder in saga.pruned:
            _refuse_other_actor(execution, op, stored, saga)
            if (request := saga.pruned[holder]["request"]) is None:
                raise _erased(execution.saga, op.effect, holder, saga.id)
            if not _identity(op).has_digest(op.effect, request):
                raise not_sent(
                    Conflict,
                    execution.saga.id,
                    op.effect,
                    f"Its business key belongs to operation {holder},"
                    f" of the pruned saga {saga.id!r}, with other arguments. {_IF_A_REPEAT}",
                )
            return str(holder)
        if (leg := saga.find(holder)) is None or frees_its_key(saga, owner := leg.op):
            former = holder
            continue
        if is_erased(saga, owner):
            raise _erased(execution.saga, op.effect, holder, saga.id)
        backing_out = saga.state == "aborting" or (owner.in_discarded_branch and saga.state == "open")
        may_be_freed = backing_out and (owner.undoable or owner.state in OPEN)
        # What was enqueued must be sent, so it does not join an operation that may yet be undone.
        if owner.admitted and not may_be_freed and (saga.state in SETTLED or not execution.saga.enqueued):
            _refuse_other_actor(execution, op, stored, saga)
            if not same_request(owner, op.effect, op.filled or op.args):
                raise conflict(execution.saga, op.effect, op.filled or op.args, owner)
            return owner.key
        held = f"Its business key is held by saga {saga.id!r}, which is {saga.state}"
        if saga.needs_attention and is_idle(stored, deadline.at):
            raise held_up(execution.saga.id, op.effect, held)
        if execution.now() >= deadline.at:
            raise not_sent(Busy, execution.saga.id, op.effect, f"{held}. Try again once that has settled")
        with execution.locks.waiting_for(saga.uid):
            if not owner.admitted:  # it may be waiting for what this saga holds
                yield from execution.locks.declare_waits([saga.uid])
            try:
                yield sleep(pause, on_others=True)
            except WouldBlock as cure:
                raise not_sent(Busy, execution.saga.id, op.effect, f"{held}. {cure}") from None
        if op.discarded:
            break
        pause = min(2 * pause, 0.5)
    return None


def watch(execution: Execution, op: Op) -> Procedure[None]:
    """Bring a joiner up to date with the operation that it joined."""
    assert op.joined
    stored = yield from _load(execution, op.joined)
    theirs = view(stored) if stored else None
    with execution.lock:
        op.watched = execution.now()
        if op in execution.saga.joins and (outcome := mirror(op, theirs, op.joined) if theirs else _GONE):
            execution.record(outcome_event(op.do, {"via": "owner"}, outcome), urgent=True)
    saga = execution.saga
    if saga.workflow and saga.workflow.phase != "running" and saga.isolation.has_lock_rows and not saga.decided:
        yield from _wait_between_runs(execution, op)


def _wait_between_runs(execution: Execution, op: Op) -> Procedure[None]:
    """No caller is there to say that the saga waits for the owner, which may be waiting for one of its locks."""
    assert op.joined
    locks, owner = execution.locks, uid_of(op.joined)
    if op.do not in execution.saga.open:
        del locks.awaiting[owner]
        return
    locks.awaiting[owner] = 1
    try:
        yield from locks.declare_waits([owner])
    except Deadlock as deadlock:
        execution.begin_abort(str(deadlock))
