"""Folds a stored saga as its owner would, and notes what each event changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

from .._engine.core.loading import follow_owners, refuse_pruned
from .._errors import NotFound
from .._rules import fold, torn
from .._rules.branches import BranchState
from .._rules.events import JournalEvent, LegEvent, Outcome, Signed
from .._rules.state import Leg, Op, SagaState, uid_of
from .._rules.transitions import SagaPhase
from ..stores.store import Store, Stored

# Bookkeeping, which tells a person nothing unless it changes a state.
_QUIET = frozenset(
    {"admitted", "announced", "attended", "heard", "left", "numbered", "queued", "read", "redelivered", "released"}
    | {"returned", "sealing", "shared", "told", "unattended", "unpaused", "wanted"}
)


@dataclass(slots=True)
class Mark:
    """One event, as it bore on the saga or on one outside call."""

    seq: int
    event: JournalEvent
    taken_in: bool  # False while it is an inbox row that no owner has read
    saga_state: str
    leg: Leg | None = None
    was: str | None = None
    state: str | None = None
    attempt: int = 0
    reason: str | None = None
    dispute: str | None = None  # the conflict that it raised
    indirect: bool = False  # the event is about something else, and this is what it did to the call
    idle: bool = False  # a verdict that came after the matter was settled

    @property
    def signed(self) -> Signed:
        """The name and the reason of the person whose word it is. Only they give both."""
        return cast(Signed, self.event) if "by" in self.event and "why" in self.event else {}

    @property
    def outcome(self) -> Outcome | None:
        return self.event if self.event["e"] == "outcome" else None


def state_of(leg: Leg) -> str:
    """An operation's own call has the operation's state, but stays as it was after an undo, which is a call too."""
    op = leg.op
    return op.state if leg.kind == "do" and (op.rolled_back or op.state != "compensated") else leg.state


def _in_branch(branch: BranchState) -> Iterator[Op]:
    yield from branch.ops
    for child in branch.children:
        yield from _in_branch(child)


class History:
    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.saga = SagaState(stored.id, stored.uid)
        self.marks: list[Mark] = []
        self.of: dict[Op, list[Mark]] = defaultdict(list)
        self.read_from: dict[Op, list[str]] = {}  # other sagas' unsettled writes, which a read may have seen
        self.unread: list[Mark] = []
        if stored.torn:
            self._take_remains()
            return
        for event in stored.events:
            self._apply(event, True)
        unread = [event for events in stored.inbox[self.saga.inbox_read :] for event in events]
        for event in unread:
            self._apply(event, False)
        follow_owners(self.saga, stored)
        self.unread = [mark for mark in self.marks if not (mark.taken_in or mark.indirect) and mark.signed.get("by")]

    def _take_remains(self) -> None:
        stored, saga = self.stored, self.saga
        saga.torn, saga.remains = True, tuple(stored.remains())
        fold.apply(saga, torn.beginning(saga.remains, max((it["t"] for it in stored.events), default=0.0)))
        saga.state, saga.reason = cast(SagaPhase, stored.state), torn.LOST

    def _apply(self, event: JournalEvent, taken_in: bool) -> None:
        saga, kind, leg = self.saga, event["e"], None
        if "op" in event:
            leg = saga.leg_of(cast(LegEvent, event))
            if leg is None:
                return fold.apply(saga, event)
        others = [(other, state_of(other)) for other in self._within_reach(event, leg) if other is not leg]
        was, dispute, waived = (state_of(leg), saga.disputes.get(leg), leg.waived) if leg else (None, None, False)
        fold.apply(saga, event)
        if kind == "called":
            leg = saga.ops[-1].do
        elif kind == "read" and leg:
            self.read_from[leg.op] = sorted({key for read in leg.op.tracked_reads for key in read.rests_on})
        elif kind == "pruned":
            return
        notable = any(event.get(name) is not None for name in ("suspend", "joined", "preview"))
        if kind not in _QUIET or notable or (leg and state_of(leg) != was):
            mark = self._mark(event, taken_in, leg, was)
            if leg and saga.disputes.get(leg) != dispute:
                mark.dispute = saga.disputes.get(leg)
            if leg and "seen" in event and mark.state == was:
                overtaken = event.get("seen") != was or (waived and kind == "retried")
                mark.idle = overtaken and saga.disputes.get(leg) == dispute
        for other, before in others:
            if state_of(other) != before:
                self._mark(event, taken_in, other, before).indirect = True

    def _within_reach(self, event: JournalEvent, leg: Leg | None) -> Iterable[Leg]:
        """The calls whose state an event can change without naming them."""
        saga, kind = self.saga, event["e"]
        if leg:
            return leg.group
        if event["e"] == "lost":
            return (op.do for op in _in_branch(saga.branches[event["branch"]]))
        owner_left = kind in ("claimed", "released")
        if owner_left and not saga.in_transaction:
            return [*saga.open, *(op.do for op in saga.awaiting_admission)]
        backs_out = kind == "rolled_back" or event.get("to") == "aborting"
        closes_branches = kind == "commit_requested" and saga.branches
        return (op.do for op in saga.ops) if owner_left or backs_out or closes_branches else ()

    def _mark(self, event: JournalEvent, taken_in: bool, leg: Leg | None, was: str | None) -> Mark:
        self.marks.append(mark := Mark(len(self.marks) + 1, event, taken_in, self.saga.state, leg, was))
        if leg:
            mark.state, mark.reason = state_of(leg), leg.reason
            mark.attempt = (mark.outcome and mark.outcome.get("attempt")) or len(leg.attempts)
            self.of[leg.op].append(mark)
        return mark


def find(
    store: Store, name: str, *, by_id: bool = True, even_pruned: bool = False, even_torn: bool = False
) -> tuple[History, Op | None]:
    """A saga by its id or its uid, or an operation by its key."""
    stored, op, load = None, None, partial(store.load, even_torn=even_torn)
    if name.isprintable() and by_id:
        stored = load(name) or (load(name.strip()) if name != name.strip() else None)
    key = "" if stored else name.strip()
    if key and key.isprintable():
        stored = load(uid_of(key), by="uid")
    if stored and (stored.events or stored.torn):
        history = History(stored)
        if not even_pruned:
            refuse_pruned(history.saga)
        if leg := history.saga.find(key):
            op = leg.op
        if op or key in ("", stored.uid) or history.saga.torn:
            return history, op
    raise NotFound(f"the journal at {store.name} has no saga or operation {name[:255]!r}. Check it, and the database")
