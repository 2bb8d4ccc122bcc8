"""A saga's state is its events, folded. Live events and replayed ones go through the same `apply`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast, overload

from ..effects.identity import same_arguments
from . import (
    answer_gate,
    approvals,
    branches,
    elapsed,
    evidence,
    isolation,
    labels,
    masking,
    missing_writes,
    order,
    stuck_legs,
    torn,
    workflows,
)
from .events import (
    Admitted,
    Announced,
    Attended,
    Begun,
    CallDetails,
    Called,
    CallerNote,
    Checked,
    Checks,
    Claimed,
    CommitRequested,
    Discarded,
    Erased,
    Filled,
    JournalEvent,
    LegEvent,
    Milestone,
    Moved,
    Named,
    Numbered,
    Origin,
    Outcome,
    Parked,
    Pruned,
    Redelivered,
    Released,
    Reply,
    RolledBack,
    Sent,
    Shared,
    Signed,
    Unattended,
    Verdict,
)
from .state import Leg, Op, SagaState
from .transitions import SAGA, SETTLED, IllegalEvent


def apply(saga: SagaState, event: JournalEvent) -> None:
    saga.updated = event["t"]
    kind = event["e"]
    if "mail" in event:
        saga.inbox_read = event["mail"]
    if "clock" in event:
        elapsed.observe(saga, event)
    if saga.privacy.redactor:
        event = masking.noted(saga, event)
    if handler := OF_A_LEG.get(kind):
        if leg := saga.leg_of(cast(LegEvent, event)):
            handler(saga, leg, event)
    elif kind in OF_THE_SAGA:
        OF_THE_SAGA[kind](saga, event)
    else:
        raise IllegalEvent(f"saga {saga.id!r} has an event of the unknown kind {kind!r}")


def replay(id: str, uid: str, events: Iterable[JournalEvent]) -> SagaState:
    saga = SagaState(id, uid)
    for event in events:
        apply(saga, event)
    return saga


@overload
def leg_event(leg: Leg, event: Sent) -> Sent: ...
@overload
def leg_event(leg: Leg, event: Admitted) -> Admitted: ...
@overload
def leg_event(leg: Leg, event: LegEvent, signed: Signed | None = None) -> LegEvent: ...
def leg_event(leg: Leg, event: Any, signed: Signed | None = None) -> Any:
    """The event, with the fields that say which leg it is about."""
    addressed = {"e": event["e"], "op": leg.op.n, **event}
    if signed:
        addressed.update(signed)
    if leg.kind != "do":
        addressed["leg"] = leg.kind
    return addressed


def outcome_event(leg: Leg, origin: Origin, reply: Reply, verdict: Verdict | None = None) -> Outcome:
    return cast(Outcome, leg_event(leg, cast(Outcome, {"e": "outcome", **origin, **reply}), verdict))


def _begun(saga: SagaState, event: Begun) -> None:
    saga.scope, saga.actor, saga.context = event.get("scope"), event.get("actor"), event.get("context")
    saga.resume_within, saga.destination = event["resume_within"], event.get("destination")
    saga.backout, saga.enqueued = event.get("backout", saga.backout), event.get("enqueued", False)
    saga.profile, saga.trace = tuple(event.get("profile", ())), event.get("trace")
    saga.alone, saga.numbered_from = event.get("alone", False), event.get("numbered_from", 0)
    saga.gate.prompts, saga.not_before = event.get("prompts"), event.get("not_before", 0.0)
    _bound_by_checks(saga, event)
    saga.isolation.touches = frozenset(event.get("touches", ()))
    saga.isolation.exclusive |= saga.isolation.touches
    saga.isolation.has_lock_rows = bool(saga.isolation.touches)
    labels.shown(saga, event)


def _bound_by_checks(saga: SagaState, event: Checks) -> None:
    saga.checks = tuple(dict.fromkeys((*saga.checks, *event.get("checks", ()))))
    saga.labels.confined |= frozenset(event.get("confined", ()))


def _owner_left(saga: SagaState, when: float) -> None:
    """The last owner's lease ended: treat whatever it had in flight as having had no reply."""
    if not saga.enqueued:
        for op in list(saga.awaiting_admission):
            op.orphaned = True
            evidence.discard(saga, op, "its caller left before it was sent")
    for leg in list(saga.open):
        op = leg.op
        op.unresolved = True
        running = [attempt for attempt in leg.attempts if attempt.ended is None]
        for attempt in running:
            attempt.ended = leg.changed = leg.replied = when
            attempt.open = attempt.open and not attempt.atomic
        if op.read_only and not leg.accepted:
            evidence.discard(saga, op, "its caller left before it answered")
        elif running and leg.state in ("running", "unknown"):
            leg.reason = "its owner stopped before a reply was recorded"
            evidence.learn(saga, leg, "no_reply" if leg.in_doubt else "void")
    saga.checked = saga.unattended = False
    if saga.workflow:
        workflows.owner_left(saga.workflow)
    if saga.in_transaction:
        reason = "its database transaction ended with its owner, before the commit was decided"
        _rolled_back(saga, {"e": "rolled_back", "reason": reason})
    if saga.state == "open" and saga.abandon_at is None:
        saga.abandon_at = when + saga.resume_within


def _claimed(saga: SagaState, event: Claimed) -> None:
    _owner_left(saga, event.get("lapsed") or event["t"])
    saga.epoch = event["epoch"]
    if saga.workflow:
        workflows.claimed(saga.workflow)
    if saga.state == "open":  # a report or a verdict may have changed what it joined, so look again before the commit
        joiners = (op for op in saga.ops if op.joined and op.state == "confirmed" and not op.in_discarded_branch)
        saga.joins |= dict.fromkeys(joiners)


def _attended(saga: SagaState, event: Attended) -> None:
    saga.abandon_at, saga.suspended = None, False
    saga.resume_within = event.get("resume_within", saga.resume_within)
    _bound_by_checks(saga, event)


def _unattended(saga: SagaState, event: Unattended) -> None:
    saga.unattended = True


def _released(saga: SagaState, event: Released) -> None:
    if "suspend" in event:
        saga.suspended, saga.abandon_at = True, event["t"] + event["suspend"]
    _owner_left(saga, event["t"])


def _called(saga: SagaState, event: Called) -> None:
    n = len(saga.ops)
    op = Op(
        n, f"{saga.uid}-{saga.epoch}-{n}", event["t"], event["effect"], event["args"], event["traits"], event["after"]
    )
    saga.ops.append(op)
    saga.effects.add(op.effect)
    if saga.unattended:
        op.by_worker = True
    if not CallDetails.__optional_keys__.isdisjoint(event):
        _details(saga, op, event)
    if saga.labels.in_use:
        op.inherited = labels.inherited(saga, op.after)
        op.labels |= op.inherited
    if op.is_hold:
        saga.holds.append(op)
    if op.staged or op.is_hold:
        saga.deferred.append(op)
    if op.admitted:
        _admit(saga, op)
    else:
        saga.awaiting_admission[op] = None


def _details(saga: SagaState, op: Op, event: Called) -> None:
    op.staged, op.admitted = event.get("staged", False), not event.get("gated")
    op.uses, op.filled = tuple(event.get("uses", ())), event.get("filled")
    op.named_late = bool(op.uses) and op.filled is None
    op.writes, op.reads = tuple(event.get("writes", ())), tuple(event.get("reads", ()))
    op.commutes, op.business_key = event.get("commutes"), event.get("business_key")
    op.task = event.get("task")
    op.mutex, op.destination = event.get("mutex", False), event.get("destination")
    if "branch" in event:
        op.branch = saga.branches[event["branch"]]
        op.branch.ops.append(op)
    if "labels" in event:
        op.labels, saga.labels.in_use = frozenset(event["labels"]), True
    if "approval" in event:
        approvals.wanted(saga, op)
    if event.get("sensitive"):
        masking.marked(saga, op, event["sensitive"])
        op.again = "again" in event
    op.built_on, op.ahead_of = tuple(event.get("built_on", ())), tuple(event.get("ahead_of", ()))
    if "peeked" in event:
        branches.peeked(saga, op, event["peeked"])
    if op.writes or op.reads:
        order.note_access(saga, op, op.writes, op.reads)
        isolation.note_lock_requests(saga, op, op.writes)
    if op.business_key is not None:
        saga.business_keys[op.business_key] = op
    if "title" in event:
        op.title = event["title"]
    if "call_id" in event:
        op.subject = tuple(event.get("subject", ()))
        op.added, op.filters = tuple(event.get("added", ())), tuple(event.get("filters", ()))
        answer_gate.repeated(saga, op.do, event)


def _admit(saga: SagaState, op: Op) -> None:
    if op.staged or op.joined:
        saga.missing.make_up(op)
    else:
        evidence.become(saga, op.do, "running")


def _admitted(saga: SagaState, leg: Leg, event: Admitted) -> None:
    op = leg.op
    del saga.awaiting_admission[op]
    op.admitted, op.joined = True, event.get("joined")
    op.preview, op.has_preview = event.get("preview"), "preview" in event
    if op.joined:
        saga.joins[op] = None
    elif op.approval.needed:
        saga.news.append("approval")
    isolation.read_began(saga, op, event.get("reading", {}), isolated="isolated" in event)
    labels.shown(saga, event)
    if leg.state == "staged":
        _admit(saga, op)


def _filled(saga: SagaState, leg: Leg, event: Filled) -> None:
    op = leg.op
    op.filled, op.preview, op.has_preview = event["filled"], event.get("preview"), "preview" in event
    approvals.filled(saga, op)


def _sent(saga: SagaState, leg: Leg, event: Sent) -> None:
    evidence.sent(saga, leg, event)
    if leg.op.branch and leg.kind == "do":
        branches.overtakes_reads(saga, leg.op)


def _named(saga: SagaState, leg: Leg, event: Named | Outcome) -> None:
    new = [name for name in event["writes"] if name not in leg.op.writes]
    leg.op.writes += tuple(new)
    leg.op.late_writes += tuple(new)
    order.note_access(saga, leg.op, new, ())
    isolation.note_lock_requests(saga, leg.op, new)


def _outcome(saga: SagaState, leg: Leg, event: Outcome) -> None:
    if leg.kind == "do" and leg.state == "failed" and (saga.state == "aborted" or leg.op.in_discarded_branch):
        leg.op.lost_locks = True
    evidence.outcome(saga, leg, event)
    evidence.note_inputs(leg, event)
    if "writes" in event:
        _named(saga, leg, event)
    if event.get("via") == "owner" and (event.get("final") or leg.state == "failed"):
        saga.joins.pop(leg.op, None)
        leg.op.owner_settled = True


def _discarded(saga: SagaState, leg: Leg, event: Discarded) -> None:
    leg.op.withdrawn = event.get("withdrawn", False)
    evidence.discard(saga, leg.op, event["reason"])
    if leg.op.withdrawn:
        leg.op.withdrawn_at = len(saga.ops)
        saga.gate.withdrawals += 1
        missing_writes.recount(saga)


def _left(saga: SagaState, leg: Leg, event: CallerNote) -> None:
    leg.op.unresolved = True
    if leg.state == "failed" and not (leg.op.read_only or leg.op.in_discarded_branch):
        leg.op.told, saga.commit_blockers[leg.op] = False, None


def _told(saga: SagaState, leg: Leg, event: CallerNote) -> None:
    leg.op.unresolved, leg.op.told = False, leg.state == "failed"
    saga.commit_blockers.pop(leg.op, None)


def _numbered(saga: SagaState, leg: Leg, event: Numbered) -> None:
    saga.numbered[event["number"]] = leg.op, event["request"]


def _redelivered(saga: SagaState, event: Redelivered) -> None:
    saga.deliveries[event["delivery"]] = event["attempt"]


def _erased(saga: SagaState, event: Erased) -> None:
    saga.privacy.erased = True


def _shared(saga: SagaState, leg: Leg, event: Shared) -> None:
    leg.op.shared_with += (None if event["branch"] is None else saga.branches[event["branch"]],)


def _queued(saga: SagaState, event: Milestone) -> None:
    saga.isolation.has_lock_rows = True


def _checked(saga: SagaState, event: Checked) -> None:
    saga.checked = True
    for n in event.get("assumed", ()):
        saga.ops[n].preview_assumed = True


def _unpaused(saga: SagaState, leg: Leg, event: CallerNote) -> None:
    leg.paused = False


def _commit_requested(saga: SagaState, event: CommitRequested) -> None:
    saga.deadline = event["deadline"]
    if saga.branches:
        branches.close(saga)
    for op in saga.ops:
        if op.unresolved and op.discarded and _is_still_counted_on(saga, op):
            saga.abort_reason = saga.abort_reason or f"a caller went on counting on {op.effect}, but {op.do.reason}"


def _is_still_counted_on(saga: SagaState, op: Op) -> bool:
    """Whether a write that one caller left, and that then failed its admission, has not been made again since."""
    if op.admitted or op.read_only or op.withdrawn or op.in_discarded_branch:
        return False
    kept = (it for it in saga.ops[op.n + 1 :] if not (it.discarded or it.in_discarded_branch))
    alike = (it for it in kept if (it.effect, it.business_key) == (op.effect, op.business_key))
    return not any(op.business_key is not None or same_arguments(it.args, op.args) for it in alike)


def _moved(saga: SagaState, event: Moved) -> None:
    state = event["to"]
    if state not in SAGA[saga.state] or (state == "aborting" and saga.no_return):
        raise IllegalEvent(f"saga {saga.id!r} cannot go from {saga.state} to {state}")
    saga.state, saga.walk, saga.in_transaction = state, None, None
    saga.joins.clear()
    if state in SETTLED:
        saga.news.append("settled")
    if state == "aborting":
        saga.reason = event["reason"]
        for op in saga.ops:
            evidence.call_off(saga, op, "the saga was aborted")
            if op.physical and op.do.state == "confirmed" and not op.read_only:
                op.rolled_back = True


def _sealing(saga: SagaState, event: Milestone) -> None:
    """The open transaction is about to commit, with the decision in it. Until its fate is known, nothing aborts."""
    assert saga.in_transaction
    saga.no_return[saga.in_transaction.do] = None


def _doubted(saga: SagaState, event: Milestone) -> None:
    """No change of state. Writing the event makes the owner wait for a database commit that is still in flight."""


def _rolled_back(saga: SagaState, event: RolledBack) -> None:
    saga.no_return.clear()
    _moved(saga, {"e": "moved", "to": "aborting", "reason": event["reason"]})


def _parked(saga: SagaState, event: Parked) -> None:
    saga.needs, saga.unfit = event["needs"], event.get("why")
    if saga.needs:
        saga.news.append("attention")


def _announced(saga: SagaState, event: Announced) -> None:
    saga.announced = event["count"]


def _pruned(saga: SagaState, event: Pruned) -> None:
    saga.state, saga.scope, saga.pruned = event["state"], event["scope"], event["owners"]
    saga.actor = event.get("actor")
    saga.torn = saga.closed = "closed" in event
    labels.shown(saga, event)


# Each handler takes the type of its kind.
OF_A_LEG: dict[str, Callable[[SagaState, Leg, Any], None]] = {
    "admitted": _admitted,
    "filled": _filled,
    "named": _named,
    "sent": _sent,
    "outcome": _outcome,
    "given_up": stuck_legs.given_up,
    "discarded": _discarded,
    "flagged": stuck_legs.flagged,
    "left": _left,
    "told": _told,
    "repeated": answer_gate.repeated,
    "numbered": _numbered,
    "retried": stuck_legs.retried,
    "waived": stuck_legs.waived,
    "returned": workflows.returned,
    "passed_over": stuck_legs.passed_over,
    "disputed": stuck_legs.disputed,
    "shared": _shared,
    "unpaused": _unpaused,
    "read": isolation.read_ended,
    "approved": approvals.approved,
    "denied": approvals.denied,
    "expired": approvals.expired,
}
OF_THE_SAGA: dict[str, Callable[[SagaState, Any], None]] = {
    "begun": _begun,
    "claimed": _claimed,
    "attended": _attended,
    "unattended": _unattended,
    "released": _released,
    "called": _called,
    "redelivered": _redelivered,
    "refused": missing_writes.refused,
    "excused": missing_writes.excused,
    "commit_requested": _commit_requested,
    "abort_requested": approvals.abort_requested,
    "moved": _moved,
    "queued": _queued,
    "overwritten": isolation.overwritten,
    "branched": branches.branched,
    "kept": branches.kept,
    "lost": branches.discarded,
    "retraced": branches.retraced,
    "checked": _checked,
    "heard": answer_gate.heard,
    "gated": answer_gate.gated,
    "wanted": answer_gate.wanted,
    "sealing": _sealing,
    "doubted": _doubted,
    "rolled_back": _rolled_back,
    "parked": _parked,
    "planned": workflows.planned,
    "started": workflows.started,
    "stopped": workflows.stopped,
    "announced": _announced,
    "closed": torn.closed,
    "pruned": _pruned,
    "erased": _erased,
}
