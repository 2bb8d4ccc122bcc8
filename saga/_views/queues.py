"""What waits for a person: the attention queue, with what is known and what may be done, and the approvals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, Generic, TypeVar
from zlib import crc32

from .._admin import verdicts
from .._admin.approvals import approval_of
from .._engine.core.loading import view
from .._engine.core.locks import APPROVALS
from .._rules import masking, status
from .._rules.approvals import lacks
from .._rules.state import Leg, Op, SagaState
from .._rules.transitions import OPEN
from ..effects.contract import SAFE_SHARE
from ..stores import listing, statistics
from ..stores.store import Store, Stored
from . import export, torn, values
from .history import History
from .timeline import step_of

T = TypeVar("T")

_REMAINS = 50  # lines of what is left of a torn saga, on a page with a limit
_OVERDUE = 60.0  # seconds for which due work may wait before the absence of workers is worth a warning


@dataclass(frozen=True)
class Action:
    name: str
    """`resolve`, `retry`, `approve` or `waive`; or `abort`, for a saga as a whole."""
    text: str
    risky: bool = False
    """It may make the effect happen twice."""


@dataclass(frozen=True)
class Concern:
    """One thing that needs a person. Without a `key`, it is about the saga as a whole."""

    problem: str
    known: list[str]
    unknown: str | None = None
    key: str | None = None
    operation: str | None = None
    subject: str | None = None
    state: str | None = None
    seen: str | None = None
    args: dict[str, Any] | None = None
    actions: tuple[Action, ...] = ()


@dataclass(frozen=True)
class Case:
    saga: str
    uid: str
    state: str
    began: datetime
    concerns: list[Concern]
    left_out: int = 0
    answered: tuple[str, ...] = ()
    """What people have said that no worker has acted on yet."""


@dataclass(frozen=True)
class Wanted:
    key: str
    saga: str
    uid: str
    effect: str
    args: dict[str, Any]
    preview: Any
    masked: bool
    """Some of `args` or `preview` is sensitive, and shown as `***`."""
    actor: str | None
    scope: str | None
    by_model: bool
    requested: datetime
    deadline: datetime | None


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    after: str | None
    gaps: tuple[str, ...] = ()
    """What belongs on it, and could not be read."""


def seen(saga: SagaState, leg: Leg) -> str:
    """Changes whenever a verdict that was made on the strength of it should be thought over again."""
    return f"{leg.kind}:{leg.state}:{leg.forgiven}:{crc32(ascii(saga.disputes.get(leg)).encode())}"


def retry_of(saga: SagaState, leg: Leg, now: float) -> Action:
    if leg.state in OPEN and leg.accepted:
        return Action("retry", "Ask its probe again, if it has one. What the service accepted is never sent again.")
    if leg.state == "partial":
        text = "Send it again. The part that has happened may happen twice, unless its tool skips that part."
        return Action("retry", text, risky=True)
    if not leg.in_doubt or leg.state == "failed" or leg.op.read_only:
        return Action("retry", "Send it again, once the cause is fixed. No attempt so far had any effect.")
    unwanted = " Its saga no longer wants it." if saga.backs_out(leg.op) and leg.kind != "undo" else ""
    safe_until = leg.first_sent + leg.key_life * SAFE_SHARE**2  # with room for a worker to get to it
    if leg.key_life and now < safe_until and not unwanted:
        return Action("retry", "Send it again under the same key, which the service still honours.")
    return Action("retry", f"Send it again. If an earlier attempt landed, it may happen twice.{unwanted}", risky=True)


def _actions(saga: SagaState, leg: Leg, now: float) -> Iterator[Action]:
    yield Action("resolve", "Look it up at the service, and record what you find. Nothing is sent for this call.")
    if leg.kind == "do" and leg.state == "failed" and leg.op.approval.needed and lacks(leg.op, now):
        yield Action("approve", "Approve it afresh, with the same arguments. It is then sent.")
    elif verdicts.can_retry(saga, leg) and not saga.privacy.erased:
        yield retry_of(saga, leg, now)
    if leg in saga.disputes:
        yield Action("waive", f"Dismiss the conflicting evidence. It stays {leg.state}.")
    elif leg.kind == "undo":
        yield Action("waive", "Stop trying to undo it. The effect may stay, and the receipt names it as residue.")
    else:
        yield Action("waive", "Go on without it. Whatever it did stays, is never undone, and is named in the receipt.")


def _unknown(saga: SagaState, leg: Leg) -> str | None:
    if leg in saga.disputes:
        return "Which of the two accounts is true."
    if leg.state == "partial":
        return "Whether the rest of it will happen."
    if leg.state in OPEN and (leg.in_doubt or leg.state != "running"):
        return "Whether the service finished it." if leg.accepted else "Whether it happened. It may have."
    return None


def _known(history: History, leg: Leg) -> Iterator[str]:
    saga, op = history.saga, leg.op
    if leg.kind != "do":
        yield f"{op.effect} itself is {op.do.state}."
    if count := len(leg.attempts):
        first = values.stamp(values.moment(leg.first_sent))
        yield f"Tried once, at {first} UTC." if count == 1 else f"Tried {count} times, first at {first} UTC."
    learned = [it for it in history.of[op] if it.leg is leg and (it.event["e"] == "outcome" or it.indirect)]
    call = export.call_of(history, leg)
    steps = (call.acknowledged, call.evidence, *(step_of(saga, mark) for mark in learned[-1:]))
    yield from (text for _, text in sorted({(step.seq, step.text) for step in steps if step}))
    shown = values.of_operation(saga, op)
    if leg.kind == "do" and shown.handle is not None:
        yield f"The service's handle for it is {values.as_text(shown.handle, 200)}."
    if shown.result is not None:
        yield f"The recorded result of {op.effect} is {values.as_text(shown.result, 200)}."
    if shown.writes:
        yield f"It writes {values.clip(', '.join(shown.writes), 200)}."


def concern_of(history: History, leg: Leg, now: float) -> Concern:
    saga = history.saga
    problem = "; ".join(filter(None, (masking.text(saga, saga.disputes.get(leg, "")), saga.flags.get(leg))))
    return Concern(
        problem=f"{problem[0].upper()}{problem[1:]}.",
        known=list(_known(history, leg)),
        unknown=_unknown(saga, leg),
        key=leg.key,
        operation=leg.op.key,
        subject=verdicts.subject(leg),
        state=leg.state,
        seen=seen(saga, leg),
        args=values.of_operation(saga, leg.op).args,
        actions=tuple(_actions(saga, leg, now)),
    )


def case_of(history: History, now: float, most: int | None = None, only: Op | None = None) -> Case:
    saga = history.saga
    legs = [leg for leg in {**saga.disputes, **saga.flags} if only in (None, leg.op)]
    concerns = [concern_of(history, leg, now) for leg in islice(legs, most)]
    left_out = len(legs) - len(concerns)
    if saga.unfit:
        actions = (Action("abort", "Give it up, and undo what it has done."),) if saga.can_abort else ()
        known = ["Nothing is sent until then. Start a worker with the code that began it; it goes on by itself."]
        concerns.insert(
            0, Concern(f"It waits for a worker whose {saga.needs} fits it: {saga.unfit}.", known, actions=actions)
        )
    elif saga.needs:
        known = ["Nothing is sent for this saga until then. Start a worker with that code; it goes on by itself."]
        concerns.insert(0, Concern(f"It waits for a worker that has {saga.needs} registered.", known))
    if saga.torn:
        concerns.append(_torn(saga, most))
    answered = tuple(step_of(saga, mark).text for mark in history.unread)
    return Case(saga.id, saga.uid, saga.state, export.began(saga.uid), concerns, left_out, answered)


def _torn(saga: SagaState, most: int | None) -> Concern:
    left = list(torn.what_is_left(saga))
    shown = left if most is None else left[: max(most, _REMAINS)]
    known = [f"Nothing more is sent for it. Its calls' keys start with {saga.uid}.", *shown]
    known += [f"... and {len(left) - len(shown):,} more, in `saga show --json`."] if len(shown) < len(left) else []
    text = (
        "Settle it at its services first, and then close it. Nothing is sent or undone. Its locks are released, and"
        " its id and business keys are refused from then on."
    )
    return Concern(
        "Part of its history is lost, as after a failover or a restore.",
        known,
        "Which of its calls took effect, and what other calls it made.",
        actions=() if saga.closed else (Action("abort", text),),
    )


def _unreadable(stored: Stored) -> Case:
    concern = Concern(f"It cannot be shown: {stored.unreadable}.", [f"It is {stored.state}, and needs a person."])
    return Case(stored.id, stored.uid, stored.state, export.began(stored.uid), [concern])


def attention(store: Store, after: str | None, limit: int, most: int | None = None) -> Page[Case]:
    """Oldest first. A saga stays until a worker has acted on its verdicts. `most` limits each saga's concerns."""
    page = listing.page(store, listing.Filter(attention=True), after, limit, oldest_first=True)
    found = listing.load(store, [head.uid for head in page.heads])
    cases = [_unreadable(it) if it.unreadable else case_of(History(it), store.now(), most) for it in found]
    return Page(cases, page.after)


def wanted_in(
    saga: SagaState, now: float, most: int | None = None, only: Op | None = None, *, reveal: bool = False
) -> list[Wanted]:
    def wanted(op: Op) -> Wanted:
        shown = approval_of(saga, op, reveal=reveal)
        ends = saga.deadline or (None if saga.workflow else saga.abandon_at)
        return Wanted(
            key=op.key,
            saga=saga.id,
            uid=saga.uid,
            effect=op.effect,
            args=values.plain(shown.args),
            preview=values.plain(shown.preview),
            masked=shown.masked,
            actor=saga.actor,
            scope=saga.scope,
            by_model=op.by_model,
            requested=values.moment(op.at),
            deadline=values.moment(ends) if ends else None,
        )

    ops = [op for op in status.awaiting_approval(saga, now) if only in (None, op)]
    return [wanted(op) for op in ops[:most]]


def approvals(
    store: Store, after: str | None, limit: int, most: int | None = None, *, reveal: bool = False
) -> Page[Wanted]:
    """Those of the next `limit` sagas that have asked for any, oldest first."""
    uids = listing.in_own_queues(store, APPROVALS, after, limit + 1)
    loaded = listing.load(store, uids[:limit])
    sagas = (view(stored) for stored in loaded if not stored.torn)
    found = [it for saga in sagas for it in wanted_in(saga, store.now(), most, reveal=reveal)]
    hidden = tuple(
        f"the approvals of saga {it.id!r} cannot be shown: {it.unreadable}" for it in loaded if it.unreadable
    )
    return Page(found, uids[limit - 1] if len(uids) > limit else None, hidden)


def neglect(store: Store) -> str | None:
    """A warning, if due work is not being taken. Without a worker, a dead owner's saga never reaches the queue."""
    if (lag := statistics.longest_due(store)) < _OVERDUE:
        return None
    due = values.stamp(values.moment(store.now() - lag))
    return f"No worker has taken work that was due at {due} UTC. Is `saga worker` running?"
