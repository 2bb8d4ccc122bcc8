"""What is known about one saga. Only `fold.apply` changes it.

These classes have slots, since Python is slow to read an attribute that has a default on its class.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from ..effects.call import uid_of as uid_of
from ..effects.operation import OperationState
from .answer_gate import GateState
from .approvals import ApprovalState
from .branches import BranchState, Losers, changed
from .elapsed import Moment
from .events import AboutLeg, KeyOwner, Marks
from .evidence import Attempt
from .isolation import Isolation, Read
from .labels import Labels
from .masking import Privacy
from .missing_writes import MissingWrites
from .transitions import LANDED, OPEN, FailureKind, LegKind, LegState, SagaPhase

if TYPE_CHECKING:
    from .order import Walk
    from .workflows import WorkflowState


SUFFIX: dict[LegKind, str] = {"do": "", "undo": "-undo", "confirm": "-confirm"}
_NO_APPROVAL = ApprovalState()


@dataclass(slots=True, eq=False, repr=False)
class Leg:
    """One outside call of an operation: `do`, `undo` or `confirm`."""

    op: Op
    kind: LegKind
    attempts: list[Attempt] = field(default_factory=list)
    state: LegState = "staged"
    reason: str | None = None
    raw: bool = False  # its last answer was our reading of a reply or an error, not the application's own word
    failure: FailureKind = "not_sent"  # what the caller is told, if it fails
    revision: int = 0  # counts changes, so that a move planned before one is not made after it
    first_sent: float = 0.0  # moved back if the journal's clock is
    first_moment: Moment | None = None  # when that was, by every clock
    absent_from: float = 0.0  # when to ask again, after an `Absent` that a steady clock showed to be early
    waited_on: frozenset[str] = frozenset()  # the steady clocks that showed so
    changed: float = 0.0  # when an attempt or a probe last ended
    replied: float = 0.0  # when an attempt last ended
    probed: float = 0.0  # when the last probe began
    not_before: float = 0.0  # from `retry_after`
    key_life: float = 0.0  # the least that any open attempt was sent under
    settles_within: float | None = None  # the most that any open attempt was sent under
    accepted: Literal["unverified", "pending"] | None = None
    handle: Any = None
    value: Any = None  # the stored result, or an unverified reply
    cut: str | None = None  # why `value` is not the whole result
    for_model: tuple[Any, ...] = ()  # the stored part of it that a model may see, if that is not all of it
    probes: int = 0  # since the last attempt
    misses: int = 0  # probes in a row that could not settle anything
    forgiven: int = 0  # attempts before a person's last retry
    forced: bool = False  # a person asked for one more attempt, safe or not
    waived: bool = False
    passed_over: bool = False  # it was waived by the rules, and not by a person
    disputed_by: frozenset[str] = frozenset()  # "audit" or "person", until a verdict
    dismissed: bool = False  # a person has waived what an audit found, so it is not audited again
    was_partial: bool = False
    keeps_part: bool = False  # it is being retried after part of it happened, so it cannot end as `failed`
    exceeds_undo: bool = False  # more of it may have landed than its undo takes back
    paused: bool = False  # its tool stopped to ask a person, so it is sent again only by its caller
    group: tuple[Leg, ...] = ()  # the releases that share its database transaction, itself among them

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
        return self.accepted is not None or (bool(self.attempts) and any(attempt.open for attempt in self.attempts))

    @property
    def may_have_landed(self) -> bool:
        return self.state in LANDED or (self.state in OPEN and self.in_doubt)

    @property
    def is_release(self) -> bool:
        return self.kind == "confirm" or (self.kind == "do" and self.op.staged)

    @property
    def irreversible(self) -> bool:
        return self.kind == "confirm" or (self.kind == "do" and self.op.irreversible)


@dataclass(slots=True, eq=False, repr=False)
class Op:
    """One operation."""

    n: int
    key: str
    at: float
    effect: str
    args: dict[str, Any]
    traits: str
    after: list[int]
    read_only: bool = field(init=False)
    undoable: bool = field(init=False)
    open_world: bool = field(init=False)
    irreversible: bool = field(init=False)
    do: Leg = field(init=False)
    staged: bool = False  # it waits, or waited, for the commit
    admitted: bool = True  # False until its business key, its preview and its locks are dealt with
    discarded: bool = False
    withdrawn: bool = False
    withdrawn_at: int = 0  # how many operations the saga had then
    orphaned: bool = False  # discarded because its caller vanished while it awaited admission
    rolled_back: bool = False
    branch: BranchState | None = None
    in_discarded_branch: bool = False
    ahead_of: tuple[int, ...] = ()  # reads with lower numbers, whose results its caller did not have yet
    built_on: tuple[int, ...] = ()  # the latest writes that it found in resources which branches had written
    peeked_by: tuple[Op, ...] = ()  # for each other scope that has read its value, the first write after that
    void_at: int | None = None  # in a saga with branches: how many operations there were when it became void
    written_off: tuple[str, ...] = ()  # the resources whose `in_place` has dropped it
    shared_with: tuple[BranchState | None, ...] = ()  # the other scopes that joined it by its business key
    lock_requests: tuple[tuple[str, str], ...] = ()  # the resources that it must lock, each with a mode
    tracked_reads: tuple[Read, ...] = ()
    labels: frozenset[str] = frozenset()  # on its result
    inherited: frozenset[str] = frozenset()  # from its predecessors in the DAG
    approval: ApprovalState = _NO_APPROVAL
    approved_at: tuple[Moment, float] | None = None  # when it was last approved, and for how many seconds
    told: bool = False  # the caller knows that it failed
    unresolved: bool = False  # the caller left without its final outcome, so an identical call joins it
    by_model: bool = False
    task: str | None = None
    by_worker: bool = False  # a worker's run of a workflow made the call, so no caller waits for it
    subject: tuple[str, ...] = ()  # the arguments that say what a model's write is about
    added: tuple[str, ...] = ()  # those whose values that model did not give
    filters: tuple[str, ...] = ()  # the names of what its agent has that could filter the result
    title: str | None = None
    heard: str | None = None  # its `answer_gate.standing` when a turn last told its model
    uses: tuple[int, ...] = ()
    filled: dict[str, Any] | None = None  # the arguments, once their refs are filled in
    business_key: str | None = None
    joined: str | None = None  # the key of the operation, in another saga, whose result this one shares
    owner_settled: bool = False  # it has heard the last from that saga
    watched: float = 0.0  # when this process last polled that operation; not journaled
    writes: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    commutes: str | None = None
    mutex: bool = False  # its resources only keep other calls from running beside it
    destination: dict[str, Any] | None = None  # which service it is for, as its contract put that
    before: Any = None
    has_before: bool = False
    preview: Any = None
    has_preview: bool = False
    preview_assumed: bool = False  # a check relied on it while a ref was not filled in, so it is compared at release
    named_late: bool = False  # its resources were named from refs that were not filled in
    late_writes: tuple[str, ...] = ()  # those of `writes` that were named from a ref or a result, after the call
    lost_locks: bool = False  # it landed after it had been backed out as failed, so others may have written since
    marks: Marks | None = None  # which of its values are sensitive
    again: bool = False  # it reads anew what an earlier operation read and did not record
    undo: Leg | None = None
    confirm: Leg | None = None

    def __post_init__(self) -> None:
        traits = self.traits
        self.read_only, self.undoable, self.open_world = "r" in traits, "u" in traits, "o" in traits
        self.irreversible = not (self.read_only or "p" in traits) and (not self.undoable or self.open_world)
        self.do = Leg(self, "do")

    @property
    def is_hold(self) -> bool:
        return "h" in self.traits and not self.joined

    @property
    def is_only_reserved(self) -> bool:
        """Whether it is a hold, or has joined one, that is not known to be confirmed."""
        is_final = self.owner_settled if self.joined else self.confirm and self.confirm.state == "confirmed"
        return "h" in self.traits and not is_final

    @property
    def physical(self) -> bool:
        """It runs in the saga's one open transaction."""
        return "p" in self.traits and not self.joined

    @property
    def state(self) -> OperationState:
        if self.rolled_back or (self.undo and self.undo.state == "confirmed"):
            return "compensated"
        if self.do.state == "staged" and not (self.staged or self.joined or self.discarded):
            return "running"  # awaiting admission
        return "discarded" if self.discarded else self.do.state

    @property
    def void(self) -> bool:
        """It has no effect, and will have none."""
        return self.state in ("failed", "discarded", "compensated")

    @property
    def legs(self) -> list[Leg]:
        return [leg for leg in (self.do, self.confirm, self.undo) if leg]

    def leg(self, kind: LegKind) -> Leg:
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

    def __init__(self) -> None:
        self.writers: list[Op] = []
        self.lockers: list[Op] = []  # the writers, less some that `isolation.freed` found to need no lock
        self.readers: list[Op] = []  # the read-only ones, outside discarded branches
        # For `branches.py`, of the writes that are not staged:
        self.held: dict[BranchState, list[Op]] = {}  # by the running branch that has their lock
        self.in_place: dict[str | None, list[Op]] = {}  # by group, in order, from the first that is in a branch
        self.found_before: dict[str, int] = {}  # by group: the last call that was outside it
        self.finders: dict[str | None, list[Op]] = {}  # by group: the kept calls since a branch wrote in some group
        self.cleared: tuple[Op, int] | None = None  # a read, and a number up to which none is by its branch's rival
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


class _WithCaches:
    """It gives `cached_property` a `__dict__`."""


@dataclass(slots=True, eq=False, repr=False)
class SagaState(_WithCaches):
    """Dicts to None are ordered sets."""

    id: str
    uid: str
    state: SagaPhase = "open"
    reason: str | None = None  # why it aborts
    epoch: int = 1
    scope: str | None = None
    actor: str | None = None
    context: Any = None
    resume_within: float = 60.0
    backout: str = "compensate"
    profile: tuple[str, ...] = ()  # the safety profiles that each of its effects must meet
    has_discarded_branches: bool = False
    checks: tuple[str, ...] = ()  # the names of the checks that its callers' coordinators had
    checked: bool = False  # they have passed, under this owner
    abort_reason: str | None = None  # why it must abort, as soon as it can
    enqueued: bool = False  # the application committed it, so no failure aborts it
    alone: bool = False  # it is one write of a turn that is not all-or-nothing
    numbered_from: int = 0  # a model knows an operation by this and its `n`
    in_transaction: Op | None = None  # with physical backout: the first write of the transaction, while that is open
    abandon_at: float | None = None  # while it is open with no caller
    suspended: bool = False
    deadline: float | None = None  # set once the commit is requested
    needs: str | None = None  # while it is parked: the name of the code that an owner lacked
    unfit: str | None = None  # why, if that owner had code of that name
    workflow: WorkflowState | None = None
    not_before: float = 0.0
    destination: dict[str, Any] | None = None  # of its transactional calls, if it is a workflow
    unattended: bool = False  # its owner is a worker
    own_from: int = sys.maxsize  # the first operation that this process recorded; not journaled
    misfits: tuple[object, dict[Op, str]] | None = None  # a cache for `parking.py`
    inbox_read: int = 0  # rows of the inbox that are in the history
    announced: int = 0
    # Set once its history is gone: by key, the operations that own a business key.
    pruned: dict[str, KeyOwner] | None = None
    torn: bool = False  # part of its history is lost, so it has no operations: see `torn.py`
    closed: bool = False  # a person has closed it since
    remains: tuple[Any, ...] = ()  # the events that were left, with None at each gap
    trace: str | None = None  # the W3C traceparent of its first span
    updated: float = 0.0
    walk: Walk | None = None  # the order of release or undo, derived when first needed
    ops: list[Op] = field(default_factory=list)
    effects: set[str] = field(default_factory=set)
    open: dict[Leg, None] = field(default_factory=dict)
    awaiting_admission: dict[Op, None] = field(default_factory=dict)
    deferred: list[Op] = field(default_factory=list)  # staged operations and holds: the work of the commit
    holds: list[Op] = field(default_factory=list)
    joins: dict[Op, None] = field(default_factory=dict)  # joiners whose owner has not committed
    commit_blockers: dict[Op, None] = field(default_factory=dict)  # partial, or failed without the caller knowing
    no_return: dict[Leg, None] = field(default_factory=dict)  # irreversible releases that may have landed
    flags: dict[Leg, str] = field(default_factory=dict)
    disputes: dict[Leg, str] = field(default_factory=dict)
    doubted: set[Leg] = field(default_factory=set)  # disputed, and the last word is that it did not happen
    resources: dict[str, Resource] = field(default_factory=dict)
    business_keys: dict[str, Op] = field(default_factory=dict)
    news: list[str] = field(default_factory=list)
    branches: list[BranchState] = field(default_factory=list)
    approvals: list[Op] = field(default_factory=list)  # the operations that need approval
    isolation: Isolation = field(default_factory=Isolation)
    missing: MissingWrites = field(default_factory=MissingWrites)
    labels: Labels = field(default_factory=Labels)
    gate: GateState = field(default_factory=GateState)
    privacy: Privacy = field(default_factory=Privacy)

    @cached_property
    def decision(self) -> Leg:
        """A placeholder leg for the moves that lead up to the commit decision and belong to no call."""
        return Op(-1, self.uid, self.updated, "", {}, "r", []).do

    @cached_property
    def losers(self) -> Losers:
        return Losers(self)

    @cached_property
    def branches_by_path(self) -> dict[str, list[BranchState]]:
        return {}

    @cached_property
    def numbered(self) -> dict[int, tuple[Op, str]]:
        """By the number that a deterministic caller gave a call: its operation, and a digest of what was asked."""
        return {}

    @cached_property
    def deliveries(self) -> dict[str, int]:
        """The latest attempt at each group of numbered calls that was delivered more than once."""
        return {}

    def reindex(self, op: Op) -> None:
        """Bring what is kept about branches up to date, after a leg of this operation has changed."""
        changed(self, op)

    def backs_out(self, op: Op) -> bool:
        return op.in_discarded_branch or self.backing_out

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

    def leg_of(self, event: AboutLeg) -> Leg | None:
        """None if a former owner reports on an operation that it never got to write."""
        if event["op"] >= len(self.ops):
            return None
        op = self.ops[event["op"]]
        return op.leg(event["leg"]) if "leg" in event else op.do

    def find(self, key: str) -> Leg | None:
        """The outside call that has this key."""
        parts = key.split("-")
        if len(parts) < 3 or not (parts[2].isdecimal() and len(parts[2]) < 9 and int(parts[2]) < len(self.ops)):
            return None
        return next((leg for leg in self.ops[int(parts[2])].legs if leg.key == key), None)
