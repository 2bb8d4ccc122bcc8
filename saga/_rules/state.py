"""What is known about one saga. Only `fold.apply` changes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ..effects.call import uid_of as uid_of
from .transitions import LANDED, OPEN

if TYPE_CHECKING:
    from .echoes import Echoes
    from .order import Walk

Event = dict[str, Any]

NOT_RECORDED = "its effect does not record it"  # why a result is cut
SUFFIX = {"do": "", "undo": "-undo", "confirm": "-confirm"}


@dataclass(slots=True)
class Attempt:
    epoch: int
    ended: float | None = None
    open: bool = True  # it may have had an effect
    written_off: bool = False  # closed by inference from a probe, not by its own reply
    atomic: bool = False  # transactional: it leaves its outcome in the inbox, under the fencing token, or does nothing


class Block(NamedTuple):
    """A write that is missing from the plan. It blocks the commit until a later call of its effect succeeds."""

    since: int  # the number of the next operation then
    reason: str
    refused: bool = False  # it never became an operation
    branch: Branch | None = None


@dataclass(slots=True, eq=False)
class Branch:
    n: int
    name: str
    parent: Branch | None
    state: str = "active"  # then "kept" or "lost"; one that was kept can still be lost
    ops: list[Op] = field(default_factory=list)
    children: list[Branch] = field(default_factory=list)

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else self.name

    def within(self, other: Branch) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))


@dataclass(slots=True, eq=False)
class Read:
    """One call's read of one resource. Other sagas' writes to it are named by their keys."""

    op: Op
    name: str
    saw: set[str]  # done before it began
    over: set[str]  # undone before it began, or since settled: there is no waiting for these
    open: bool = True  # until it is known what it may have seen
    rests_on: dict[str, str] = field(default_factory=dict)  # unsettled and perhaps seen, each with its saga's id
    stale: str | None = None  # a saga that has written what it may not have seen
    fault: str | None = None  # it may have seen what was backed out


class Leg:
    """One outside call of an operation: `do`, `undo` or `confirm`. Class attributes are the initial values."""

    state = "staged"
    reason: str | None = None
    failure = "not_sent"  # or "denied" or "rejected": what the caller is told, if it fails
    revision = 0  # counts changes, so that a move planned before one is not made after it
    first_sent = 0.0
    changed = 0.0  # when an attempt or a probe last ended
    replied = 0.0  # when an attempt last ended
    probed = 0.0  # when the last probe began
    not_before = 0.0  # from `retry_after`
    key_life = 0.0  # the least that any open attempt was sent under
    settles_within: float | None = None  # the most that any open attempt was sent under
    accepted: str | None = None  # "claim" or "pending"
    handle: Any = None
    value: Any = None  # the stored result, or the claim under verification
    cut: str | None = None  # why `value` is not the whole result
    probes = 0  # since the last attempt
    misses = 0  # probes in a row that could not settle anything
    forgiven = 0  # attempts before a person's last retry
    forced = False  # a person asked for one more attempt, safe or not
    waived = False
    disputed_by: frozenset[str] = frozenset()  # "audit" or "person", until a verdict
    dismissed = False  # a person has waived what an audit found, so it is not audited again
    was_partial = False
    paused = False  # its tool stopped to ask a person, so it is sent again only by its caller
    group: tuple[Leg, ...] = ()  # the releases that share its database transaction, itself among them

    def __init__(self, op: Op, kind: str) -> None:
        self.op = op
        self.kind = kind
        self.attempts: list[Attempt] = []

    @property
    def key(self) -> str:
        return self.op.key + SUFFIX[self.kind]

    @property
    def is_open(self) -> bool:
        return self.state in OPEN and not self.waived

    @property
    def in_flight(self) -> bool:
        return any(attempt.ended is None for attempt in self.attempts)

    @property
    def in_doubt(self) -> bool:
        return self.accepted is not None or any(attempt.open for attempt in self.attempts)

    @property
    def may_have_landed(self) -> bool:
        return self.state in LANDED or (self.state in OPEN and self.in_doubt)

    @property
    def is_release(self) -> bool:
        return self.kind == "confirm" or (self.kind == "do" and self.op.staged)

    @property
    def irreversible(self) -> bool:
        return self.kind == "confirm" or (self.kind == "do" and self.op.irreversible)


class Op:
    """One operation. Class attributes are the initial values."""

    staged = False  # it waits, or waited, for the commit
    admitted = True  # False until its business key, its preview and its turn are dealt with
    discarded = False
    withdrawn = False
    orphaned = False  # discarded because its caller vanished while it waited for its turn
    rolled_back = False
    branch: Branch | None = None
    lost = False  # its branch was discarded
    built_on: tuple[int, ...] = ()  # writes of other branches, found in its resources or read by its caller
    shared_with: tuple[Branch | None, ...] = ()  # the other scopes that joined it by its business key
    claims: tuple[tuple[str, str], ...] = ()  # the resources that it needs a turn at, each with a mode
    looks: tuple[Read, ...] = ()
    labels: frozenset[str] = frozenset()  # on its result
    inherited: frozenset[str] = frozenset()  # on what it comes after
    needs_approval = False
    approved_by: str | None = None
    approved_until = 0.0
    denied: str | None = None
    told = False  # the caller knows that it failed
    unresolved = False  # the caller left without its final outcome, so an identical call joins it
    by_model = False
    heard: str | None = None  # how it stood when a turn last told its model
    uses: tuple[int, ...] = ()
    filled: dict[str, Any] | None = None  # the arguments, once their refs are filled in
    business_key: str | None = None
    joined: str | None = None  # the key of the operation, in another saga, whose result this one shares
    watched = 0.0  # when this process last looked at that one; not journaled
    writes: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    commutes: str | None = None
    before: Any = None
    has_before = False
    preview: Any = None
    marks: Event | None = None  # which of its values are sensitive
    again = False  # it reads anew what an earlier operation read and did not record
    undo: Leg | None = None
    confirm: Leg | None = None

    def __init__(self, n: int, key: str, event: Event) -> None:
        self.n = n
        self.key = key
        self.at: float = event["t"]
        self.effect: str = event["effect"]
        self.args: dict[str, Any] = event["args"]
        self.traits: str = event["traits"]
        self.after: list[int] = event["after"]
        self.do = Leg(self, "do")

    @property
    def read_only(self) -> bool:
        return "r" in self.traits

    @property
    def undoable(self) -> bool:
        return "u" in self.traits

    @property
    def open_world(self) -> bool:
        return "o" in self.traits

    @property
    def is_hold(self) -> bool:
        return "h" in self.traits and not self.joined

    @property
    def physical(self) -> bool:
        """It runs in the saga's one open transaction."""
        return "p" in self.traits and not self.joined

    @property
    def irreversible(self) -> bool:
        return not (self.read_only or "p" in self.traits) and (not self.undoable or self.open_world)

    @property
    def state(self) -> str:
        if self.rolled_back or (self.undo and self.undo.state == "confirmed"):
            return "compensated"
        if self.do.state == "staged" and not (self.staged or self.joined or self.discarded):
            return "running"  # waiting for its turn
        return "discarded" if self.discarded else self.do.state

    @property
    def void(self) -> bool:
        """It has no effect, and will have none."""
        return self.state in ("failed", "discarded", "compensated")

    @property
    def legs(self) -> list[Leg]:
        return [leg for leg in (self.do, self.confirm, self.undo) if leg]

    def leg(self, kind: str) -> Leg:
        leg: Leg | None = getattr(self, kind)
        if leg is None:
            leg = Leg(self, kind)
            setattr(self, kind, leg)
        return leg

    def conflicts(self, other: Op) -> bool:
        """Whether two writes need an order between them."""
        commute = self.commutes is not None and self.commutes == other.commutes
        return not commute and not set(self.writes).isdisjoint(other.writes)


class Resource:
    """The latest calls on one resource. Those in `current` share a `mode`, and need no order among themselves."""

    __slots__ = ("by_branch", "current", "mode", "previous", "readers", "staged", "writers")

    def __init__(self) -> None:
        self.writers: list[Op] = []
        self.by_branch: dict[Branch, list[Op]] = {}  # those of them that are in one
        self.readers: list[Op] = []  # the read-only ones
        self.previous: list[int] = []
        self.current: list[int] = []
        self.mode: tuple[str, str | None] | None = None
        self.staged: dict[str | None, dict[Op, None]] = {}  # by group: writes that wait for the commit

    def unstage(self, op: Op) -> None:
        if (group := self.staged.get(op.commutes)) is not None:
            group.pop(op, None)
            if not group:
                del self.staged[op.commutes]

    def shares(self, mode: tuple[str, str | None]) -> bool:
        return mode == self.mode and mode != ("write", None)


class SagaState:
    """Class attributes are the initial values. Dicts to None are ordered sets."""

    state = "open"
    reason: str | None = None  # why it aborts
    epoch = 1
    scope: str | None = None
    actor: str | None = None
    context: Any = None
    resume_within = 60.0
    backout = "compensate"
    profile: tuple[str, ...] = ()  # those that each of its effects must earn
    touches: frozenset[str] = frozenset()
    has_places = False  # it may have rows in the queues
    has_losers = False
    labelled = False
    shown: frozenset[str] = frozenset()  # labels that its caller has met outside the DAG, as in a preview
    checks: tuple[str, ...] = ()  # the names of those that its callers' coordinators had
    confined: frozenset[str] = frozenset()  # the labels that those keep from open-world effects
    checked = False  # they have passed, under this owner
    doom: str | None = None  # why it must abort, as soon as it can
    enqueued = False  # the application committed it, so no failure aborts it
    in_transaction: Op | None = None  # with physical backout: the first write of the transaction, while that is open
    abandon_at: float | None = None  # while it is open with no caller
    suspended = False
    deadline: float | None = None  # set once the commit is requested
    needs: str | None = None  # an effect that the last owner had not registered
    read = 0  # rows of the inbox that are in the history
    announced = 0
    pruned: dict[str, Event] | None = None  # once its history is gone: by key, the operations that own a business key
    erased = False  # its payloads are gone, so nothing can be sent for it
    echoes: Echoes | None = None  # its sensitive values, if it has any
    trace: str | None = None  # the W3C traceparent of its first span
    updated = 0.0
    walk: Walk | None = None  # the order of release or undo, derived when first needed

    def __init__(self, id: str, uid: str) -> None:
        self.id = id
        self.uid = uid
        self.ops: list[Op] = []
        self.effects: set[str] = set()
        self.open: dict[Leg, None] = {}
        self.entering: dict[Op, None] = {}  # not admitted yet
        self.deferred: list[Op] = []  # staged operations and holds: the work of the commit
        self.holds: list[Op] = []
        self.joins: dict[Op, None] = {}  # joiners whose owner has not committed
        self.spoilers: dict[Op, None] = {}  # partial, or failed without the caller knowing
        self.no_return: dict[Leg, None] = {}  # irreversible releases that may have landed
        self.flags: dict[Leg, str] = {}
        self.disputes: dict[Leg, str] = {}
        self.doubted: set[Leg] = set()  # disputed, and the last word is that it did not happen
        self.resources: dict[str, Resource] = {}
        self.business_keys: dict[str, Op] = {}
        self.call_ids: dict[str, list[Op]] = {}
        self.blocking: dict[str, Block] = {}  # by effect
        self.blocks: dict[str, list[Block]] = {}  # all that were not excused: a loser may have hidden one
        self.excused: dict[str, int] = {}  # the effects that no longer block, each with its block's `since`
        self.interceptions: list[str] = []  # why the gate stepped in, each time
        self.news: list[str] = []
        self.branches: list[Branch] = []
        self.exclusive: set[str] = set()  # the resources that it has asked to have alone
        self.reads: dict[str, list[Read]] = {}
        self.approvals: list[Op] = []

    @cached_property
    def masked_names(self) -> set[str]:
        """The resources and business keys that are made from sensitive values."""
        return set()

    @cached_property
    def gate(self) -> Leg:
        """Stands for the decision, in the moves that lead up to it and are about no one call."""
        return Op(-1, self.uid, {"t": self.updated, "effect": "", "args": {}, "traits": "r", "after": []}).do

    @cached_property
    def numbered(self) -> dict[int, tuple[Op, str]]:
        """By the number that a deterministic caller gave a call: its operation, and a digest of what was asked."""
        return {}

    @cached_property
    def deliveries(self) -> dict[str, int]:
        """The latest attempt at each group of numbered calls that was delivered more than once."""
        return {}

    def backs_out(self, op: Op) -> bool:
        return op.lost or self.backing_out

    @property
    def needs_attention(self) -> bool:
        return bool(self.flags or self.disputes or self.needs)

    @property
    def backing_out(self) -> bool:
        return self.state in ("aborting", "aborted")

    @property
    def decided(self) -> bool:
        """Whether the plan is closed to new calls."""
        return self.state != "open" or self.deadline is not None

    @property
    def can_abort(self) -> bool:
        return self.state in ("open", "committing") and not self.no_return

    def find(self, key: str) -> Leg | None:
        """The outside call that has this key."""
        parts = key.split("-")
        if len(parts) < 3 or not (parts[2].isdecimal() and len(parts[2]) < 9 and int(parts[2]) < len(self.ops)):
            return None
        return next((leg for leg in self.ops[int(parts[2])].legs if leg.key == key), None)
