"""Business keys: the first operation owns the key, and a repeat in any saga joins it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial

from .._errors import Busy, Conflict
from .._rules.fold import about
from .._rules.state import Event, Op, SagaState, uid_of
from .._rules.transitions import OPEN, SETTLED
from ..effects.values import canonical, comparable
from .host import view
from .ownership import Run
from .steps import Procedure, Query, sleep


@dataclass(frozen=True)
class _Kept:
    """What is left of a business key's owner once its saga is pruned."""

    saga_id: str
    request: str | None  # a digest of the effect and its arguments, unless they were erased
    outcome: Event  # what a joiner learns


def _request(op: Op) -> str:
    return hashlib.sha256(canonical([op.effect, comparable(op.filled or op.args)]).encode()).hexdigest()


def remains(saga: SagaState) -> dict[str, Event]:
    """All that later repeats need of a settled saga, by the key of each operation that owns a business key."""
    owners = (op for op in saga.ops if op.business_key is not None and not op.joined and not frees_its_key(saga, op))
    return {
        op.key: {"request": None if saga.erased else _request(op), "outcome": _mirror(op, (saga, op))} for op in owners
    }


def same_request(op: Op, effect: str, args: dict[str, object]) -> bool:
    return op.effect == effect and comparable(op.filled or op.args) == comparable(args)


def conflict(saga: SagaState, effect: str, owner: Op) -> Conflict:
    return Conflict(
        f"saga {saga.id!r}: {effect} was not sent. Its business key belongs to operation {owner.key}"
        f" ({owner.effect}, {owner.state}), which has other arguments. Repeat those, or use another key"
    )


def _erased(saga: SagaState, effect: str, holder: str, saga_id: str) -> Conflict:
    return Conflict(
        f"saga {saga.id!r}: {effect} was not sent. Its business key was used by operation {holder}, of saga"
        f" {saga_id!r}, whose arguments and result have been erased. If this is new work, use another key"
    )


def frees_its_key(saga: SagaState, op: Op) -> bool:
    """A release that failed past the point of no return keeps its key, since a person may retry it."""
    return op.void and not (op.state == "failed" and op.staged and saga.state == "committing" and not op.do.waived)


def _look_up(run: Run, key: str) -> Procedure[tuple[SagaState, Op] | _Kept | None]:
    stored = yield Query(partial(run.host.store.load, uid_of(key), by="uid"))
    saga = view(stored) if stored else None
    if saga and saga.pruned and key in saga.pruned:
        return _Kept(saga.id, **saga.pruned[key])
    leg = saga.find(key) if saga else None
    return (saga, leg.op) if saga and leg else None


def digest_of(scope: str | None, business_key: str | None) -> str:
    return hashlib.sha256(canonical([scope, business_key]).encode()).hexdigest()


def claim(run: Run, op: Op, wait: float) -> Procedure[str | None]:
    """Take the operation's business key, or return the key of the operation to join."""
    digest = digest_of(run.saga.scope, op.business_key)
    yield from run.flush()  # whoever finds the key taken must find its operation too
    deadline, pause, former = run.now() + wait, 0.01, None
    while (holder := (yield Query(partial(run.host.store.take_key, digest, run.saga.uid, op.key, former)))) != op.key:
        found = yield from _look_up(run, holder)
        if isinstance(found, _Kept):
            if found.request is None:
                raise _erased(run.saga, op.effect, holder, found.saga_id)
            if found.request != _request(op):
                raise Conflict(
                    f"saga {run.saga.id!r}: {op.effect} was not sent. Its business key belongs to operation {holder},"
                    f" of the pruned saga {found.saga_id!r}, with other arguments. Repeat those, or use another key"
                )
            return str(holder)
        if found is None or frees_its_key(*found):
            former = holder
            continue
        saga, owner = found
        if saga.erased:
            raise _erased(run.saga, op.effect, holder, saga.id)
        leaving = (saga.state == "aborting" or (owner.lost and saga.state == "open")) and (
            owner.undoable or owner.state in OPEN
        )
        # What was enqueued must be sent, so it does not rest on an operation that may yet be undone.
        if owner.admitted and not leaving and (saga.state in SETTLED or not run.saga.enqueued):
            if not same_request(owner, op.effect, op.filled or op.args):
                raise conflict(run.saga, op.effect, owner)
            return owner.key
        if run.now() >= deadline:
            raise Busy(
                f"saga {run.saga.id!r}: {op.effect} was not sent. Its business key is held by saga {saga.id!r},"
                f" which is {saga.state}. Try again once that has settled"
            )
        with run.locks.waiting_for(saga.uid):
            if not owner.admitted:  # it may be waiting for what this saga holds
                yield from run.locks.declare_waits([saga.uid])
            yield sleep(pause)
        pause = min(2 * pause, 0.5)
    return None


def watch(run: Run, op: Op) -> Procedure[None]:
    """Bring a joiner up to date with the operation that it joined."""
    assert op.joined
    found = yield from _look_up(run, op.joined)
    with run.lock:
        op.watched = run.now()
        if op in run.saga.joins and (outcome := _mirror(op, found)):
            run.record(about(op.do, "outcome", via="owner", **outcome), urgent=True)


def _mirror(op: Op, found: tuple[SagaState, Op] | _Kept | None) -> Event | None:
    if isinstance(found, _Kept):
        return found.outcome
    if found is None:
        return {"is": "rejected", "reason": "the operation that it joined is no longer in the journal"}
    saga, owner = found
    subject = f"the operation that it joined, in saga {saga.id!r},"
    if frees_its_key(saga, owner):
        why = f" ({owner.do.reason})" if owner.do.reason else ""
        return {"is": "rejected", "reason": f"{subject} is {owner.state}{why}"}
    if _never_whole(saga, owner):
        return {"is": "partial", "final": True, "reason": f"{subject} was left unfinished, and is {owner.state}"}
    if owner.state == "confirmed" and owner.do not in saga.doubted:
        final = saga.state in SETTLED
        if final or op.do.state != "confirmed":
            return {"is": "done", "value": owner.do.value, "final": final} | (
                {"cut": owner.do.cut} if owner.do.cut else {}
            )
    elif owner.state != "staged" and op.do.state == "staged":
        return {"is": "pending", "reason": f"{subject} is {owner.state}"}
    return None


def _never_whole(saga: SagaState, owner: Op) -> bool:
    """Something of it may be left, so it keeps its key, but nobody is going to finish it."""
    if saga.state not in SETTLED:
        return False
    return owner.state != "confirmed" or (owner.is_hold and not (owner.confirm and owner.confirm.state == "confirmed"))
