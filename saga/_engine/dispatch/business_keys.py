"""Business keys: the first operation owns the key, and a repeat in any saga joins it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial

from ..._errors import Busy, Conflict, not_sent
from ..._rules.events import KeyOwner, Reply
from ..._rules.fold import outcome_event
from ..._rules.state import Op, SagaState, uid_of
from ..._rules.status import TookEffect, took_effect
from ..._rules.transitions import OPEN, SETTLED
from ...effects.values import canonical, comparable
from ..core.execution import Execution
from ..core.loading import view
from ..core.steps import Procedure, Query, sleep


@dataclass(frozen=True)
class _PrunedOwner:
    """What is left of a business key's owner once its saga is pruned."""

    saga_id: str
    request: str | None  # a digest of the effect and its arguments, unless they were erased
    outcome: Reply  # what a joiner learns


def _request(op: Op) -> str:
    return hashlib.sha256(canonical([op.effect, comparable(op.filled or op.args)]).encode()).hexdigest()


def remains(saga: SagaState) -> dict[str, KeyOwner]:
    """All that later repeats need of a settled saga, by the key of each operation that owns a business key."""
    owners = (op for op in saga.ops if op.business_key is not None and not op.joined and not frees_its_key(saga, op))
    return {
        op.key: {"request": None if saga.privacy.erased else _request(op), "outcome": outcome}
        for op in owners
        if (outcome := _mirror(op, (saga, op)))
    }


def same_request(op: Op, effect: str, args: dict[str, object]) -> bool:
    return op.effect == effect and comparable(op.filled or op.args) == comparable(args)


def conflict(saga: SagaState, effect: str, owner: Op) -> Conflict:
    return not_sent(
        Conflict,
        saga.id,
        effect,
        f"Its business key belongs to operation {owner.key}"
        f" ({owner.effect}, {owner.state}), which has other arguments. Repeat those, or use another key",
    )


def _erased(saga: SagaState, effect: str, holder: str, saga_id: str) -> Conflict:
    return not_sent(
        Conflict,
        saga.id,
        effect,
        f"Its business key was used by operation {holder}, of saga"
        f" {saga_id!r}, whose arguments and result have been erased. If this is new work, use another key",
    )


def frees_its_key(saga: SagaState, op: Op) -> bool:
    """A release that failed past the point of no return keeps its key, since a person may retry it."""
    return op.void and not (op.state == "failed" and op.staged and saga.state == "committing" and not op.do.waived)


def _look_up(execution: Execution, key: str) -> Procedure[tuple[SagaState, Op] | _PrunedOwner | None]:
    stored = yield Query(partial(execution.runtime.store.load, uid_of(key), by="uid"))
    saga = view(stored) if stored else None
    if saga and saga.pruned and key in saga.pruned:
        return _PrunedOwner(saga.id, **saga.pruned[key])
    leg = saga.find(key) if saga else None
    return (saga, leg.op) if saga and leg else None


def digest_of(scope: str | None, business_key: str | None) -> str:
    return hashlib.sha256(canonical([scope, business_key]).encode()).hexdigest()


def take_or_join(execution: Execution, op: Op, wait: float) -> Procedure[str | None]:
    """Take the operation's business key, or return the key of the operation to join."""
    store, digest = execution.runtime.store, digest_of(execution.saga.scope, op.business_key)
    yield from execution.flush()  # whoever finds the key taken must find its operation too
    deadline, pause, former = execution.now() + wait, 0.01, None
    while (holder := (yield Query(partial(store.take_key, digest, execution.saga.uid, op.key, former)))) != op.key:
        found = yield from _look_up(execution, holder)
        if isinstance(found, _PrunedOwner):
            if found.request is None:
                raise _erased(execution.saga, op.effect, holder, found.saga_id)
            if found.request != _request(op):
                raise not_sent(
                    Conflict,
                    execution.saga.id,
                    op.effect,
                    f"Its business key belongs to operation {holder},"
                    f" of the pruned saga {found.saga_id!r}, with other arguments. Repeat those, or use another key",
                )
            return str(holder)
        if found is None or frees_its_key(*found):
            former = holder
            continue
        saga, owner = found
        if saga.privacy.erased:
            raise _erased(execution.saga, op.effect, holder, saga.id)
        backing_out = saga.state == "aborting" or (owner.in_discarded_branch and saga.state == "open")
        may_be_freed = backing_out and (owner.undoable or owner.state in OPEN)
        # What was enqueued must be sent, so it does not join an operation that may yet be undone.
        if owner.admitted and not may_be_freed and (saga.state in SETTLED or not execution.saga.enqueued):
            if not same_request(owner, op.effect, op.filled or op.args):
                raise conflict(execution.saga, op.effect, owner)
            return owner.key
        if execution.now() >= deadline:
            raise not_sent(
                Busy,
                execution.saga.id,
                op.effect,
                f"Its business key is held by saga {saga.id!r}, which is {saga.state}. Try again once that has settled",
            )
        with execution.locks.waiting_for(saga.uid):
            if not owner.admitted:  # it may be waiting for what this saga holds
                yield from execution.locks.declare_waits([saga.uid])
            yield sleep(pause)
        pause = min(2 * pause, 0.5)
    return None


def watch(execution: Execution, op: Op) -> Procedure[None]:
    """Bring a joiner up to date with the operation that it joined."""
    assert op.joined
    found = yield from _look_up(execution, op.joined)
    with execution.lock:
        op.watched = execution.now()
        if op in execution.saga.joins and (outcome := _mirror(op, found)):
            execution.record(outcome_event(op.do, {"via": "owner"}, outcome), urgent=True)


def _mirror(op: Op, found: tuple[SagaState, Op] | _PrunedOwner | None) -> Reply | None:
    if isinstance(found, _PrunedOwner):
        return found.outcome
    if found is None:
        return {"is": "rejected", "reason": "the operation that it joined is no longer in the journal"}
    saga, owner = found
    subject = f"the operation that it joined, in saga {saga.id!r},"
    if frees_its_key(saga, owner):
        why = f" ({owner.do.reason})" if owner.do.reason else ""
        return {"is": "rejected", "reason": f"{subject} is {owner.state}{why}"}
    so_far = took_effect(saga, owner)
    if saga.state in SETTLED and so_far not in (TookEffect.YES, TookEffect.DOUBTED):
        # Something of it may be left, so it keeps its key, but nobody is going to finish it.
        return {"is": "partial", "final": True, "reason": f"{subject} was left unfinished, and is {owner.state}"}
    if so_far in (TookEffect.YES, TookEffect.HELD):
        final = saga.state in SETTLED
        if final or op.do.state != "confirmed":
            done: Reply = {"is": "done", "value": owner.do.value, "final": final}
            return done | {"cut": owner.do.cut} if owner.do.cut else done
    elif owner.state != "staged" and op.do.state == "staged":
        return {"is": "pending", "reason": f"{subject} is {owner.state}"}
    return None
