"""A saga's state is its events, folded. Live events and replayed ones go through the same `apply`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from . import authority, branches, evidence, gate, masking, order, sharing
from .state import Block, Event, Leg, Op, SagaState
from .transitions import OPEN, SAGA, SETTLED


def apply(saga: SagaState, event: Event) -> None:
    saga.updated = event["t"]
    kind = event["e"]
    if "mail" in event:
        saga.read = event["mail"]
    if saga.echoes:
        event = masking.noted(saga, event)
    if kind in _OF_A_LEG:
        if event["op"] < len(saga.ops):  # an owner that lost its lease may speak of what it never got to write
            op = saga.ops[event["op"]]
            _OF_A_LEG[kind](saga, op.leg(event["leg"]) if "leg" in event else op.do, event)
    else:
        _OF_THE_SAGA[kind](saga, event)


def replay(id: str, uid: str, events: Iterable[Event]) -> SagaState:
    saga = SagaState(id, uid)
    for event in events:
        apply(saga, event)
    return saga


def about(leg: Leg, kind: str, **fields: object) -> Event:
    """An event about one leg."""
    event: Event = {"e": kind, "op": leg.op.n, **fields}
    if leg.kind != "do":
        event["leg"] = leg.kind
    return event


def _begun(saga: SagaState, event: Event) -> None:
    saga.scope, saga.actor, saga.context = event.get("scope"), event.get("actor"), event.get("context")
    saga.resume_within = event["resume_within"]
    if len(event) > 3:
        saga.backout, saga.enqueued = event.get("backout", saga.backout), event.get("enqueued", False)
        saga.profile, saga.trace = tuple(event.get("profile", ())), event.get("trace")
        _bound_by_checks(saga, event)
        saga.touches = frozenset(event.get("touches", ()))
        saga.exclusive |= saga.touches
        saga.has_places = bool(saga.touches)
        _shown(saga, event)


def _shown(saga: SagaState, event: Event) -> None:
    if labels := event.get("shown"):
        saga.shown, saga.labelled = saga.shown.union(labels), True


def _bound_by_checks(saga: SagaState, event: Event) -> None:
    saga.checks = tuple(dict.fromkeys((*saga.checks, *event.get("checks", ()))))
    saga.confined |= frozenset(event.get("confined", ()))


def _owner_left(saga: SagaState, when: float) -> None:
    """Whatever the last owner had in flight ended with its lease, with no answer."""
    for op in [] if saga.enqueued else list(saga.entering):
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
            evidence.learn(saga, leg, "lost" if leg.in_doubt else "void")
    saga.checked = False
    if saga.in_transaction:
        _rolled_back(saga, {"reason": "its database transaction ended with its owner, before the commit was decided"})
    if saga.state == "open" and saga.abandon_at is None:
        saga.abandon_at = when + saga.resume_within


def _claimed(saga: SagaState, event: Event) -> None:
    _owner_left(saga, event.get("lapsed") or event["t"])
    saga.epoch = event["epoch"]


def _attended(saga: SagaState, event: Event) -> None:
    saga.abandon_at, saga.suspended = None, False
    saga.resume_within = event.get("resume_within", saga.resume_within)
    _bound_by_checks(saga, event)


def _released(saga: SagaState, event: Event) -> None:
    if "suspend" in event:
        saga.suspended, saga.abandon_at = True, event["t"] + event["suspend"]
    _owner_left(saga, event["t"])


def _called(saga: SagaState, event: Event) -> None:
    n = len(saga.ops)
    op = Op(n, f"{saga.uid}-{saga.epoch}-{n}", event)
    saga.ops.append(op)
    saga.effects.add(op.effect)
    if len(event) > 6:
        _details(saga, op, event)
    if saga.labelled:
        op.inherited = order.labels_after(saga, op.after)
        op.labels |= op.inherited
    if op.is_hold:
        saga.holds.append(op)
    if op.staged or op.is_hold:
        saga.deferred.append(op)
    if op.admitted:
        _admit(saga, op)
    else:
        saga.entering[op] = None


def _details(saga: SagaState, op: Op, event: Event) -> None:
    op.staged, op.admitted = event.get("staged", False), not event.get("gated")
    op.uses, op.filled = tuple(event.get("uses", ())), event.get("filled")
    op.writes, op.reads = tuple(event.get("writes", ())), tuple(event.get("reads", ()))
    op.commutes, op.business_key = event.get("commutes"), event.get("business_key")
    if "branch" in event:
        op.branch = saga.branches[event["branch"]]
        op.branch.ops.append(op)
    if "labels" in event:
        op.labels, saga.labelled = frozenset(event["labels"]), True
    if "approval" in event:
        authority.wanted(saga, op)
    if event.get("sensitive"):
        masking.marked(saga, op, event["sensitive"])
        op.again = "again" in event
    op.built_on = tuple(event.get("built_on", ()))
    order.note_access(saga, op, op.writes, op.reads)
    sharing.note_claims(saga, op, op.writes)
    if op.business_key is not None:
        saga.business_keys[op.business_key] = op
    if "call_id" in event:
        _repeated(saga, op.do, event)


def _admit(saga: SagaState, op: Op) -> None:
    if op.staged or op.joined:
        evidence.unblock(saga, op.do)
    else:
        evidence.become(saga, op.do, "running")


def _admitted(saga: SagaState, leg: Leg, event: Event) -> None:
    op = leg.op
    del saga.entering[op]
    op.admitted, op.preview, op.joined = True, event.get("preview"), event.get("joined")
    if op.joined:
        saga.joins[op] = None
    elif op.needs_approval:
        saga.news.append("approval")
    sharing.reading(saga, op, event.get("reading", {}))
    _shown(saga, event)
    if leg.state == "staged":
        _admit(saga, op)


def _sent(saga: SagaState, leg: Leg, event: Event) -> None:
    evidence.sent(saga, leg, event)
    if leg.op.branch and leg.kind == "do":
        branches.overtakes_reads(saga, leg.op)


def _named(saga: SagaState, leg: Leg, event: Event) -> None:
    new = [name for name in event["writes"] if name not in leg.op.writes]
    leg.op.writes += tuple(new)
    order.note_access(saga, leg.op, new, ())
    sharing.note_claims(saga, leg.op, new)


def _outcome(saga: SagaState, leg: Leg, event: Event) -> None:
    evidence.outcome(saga, leg, event)
    evidence.note_inputs(leg, event)
    if "writes" in event:
        _named(saga, leg, event)
    if event.get("via") == "owner" and (event.get("final") or leg.state == "failed"):
        saga.joins.pop(leg.op, None)


def _discarded(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.op.withdrawn = event.get("withdrawn", False)
    evidence.discard(saga, leg.op, event["reason"])


def _given_up(saga: SagaState, leg: Leg, event: Event) -> None:
    for member in _together(leg):
        member.reason, member.failure = event.get("reason") or member.reason, event.get("failure", member.failure)
        evidence.learn(saga, member, "given_up")


def _together(leg: Leg) -> list[Leg]:
    """Releases that share a transaction fail together, and are tried again together."""
    return [member for member in leg.group or (leg,) if member.state == leg.state and not member.waived]


def _flagged(saga: SagaState, leg: Leg, event: Event) -> None:
    if event["why"] is None:
        saga.flags.pop(leg, None)
        return
    if leg not in saga.flags:
        saga.news.append("attention")
    saga.flags[leg] = event["why"]


def _left(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.op.unresolved = True
    if leg.state == "failed" and not (leg.op.read_only or leg.op.lost):
        leg.op.told, saga.spoilers[leg.op] = False, None


def _told(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.op.unresolved, leg.op.told = False, leg.state == "failed"
    saga.spoilers.pop(leg.op, None)


def _repeated(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.op.by_model = True
    if event["call_id"] is not None:
        saga.call_ids.setdefault(event["call_id"], []).append(leg.op)


def _numbered(saga: SagaState, leg: Leg, event: Event) -> None:
    saga.numbered[event["number"]] = leg.op, event["request"]


def _redelivered(saga: SagaState, event: Event) -> None:
    saga.deliveries[event["delivery"]] = event["attempt"]


def _retried(saga: SagaState, leg: Leg, event: Event) -> None:
    if event["seen"] != leg.state or leg.waived:
        return  # an answer came between the person's look and their verdict
    for member in _together(leg):
        _retry(saga, member)


def _retry(saga: SagaState, leg: Leg) -> None:
    leg.forgiven, leg.probes, leg.misses, leg.not_before = len(leg.attempts), 0, 0, 0.0
    leg.forced = leg.state == "unknown" and not leg.accepted
    if leg.state not in OPEN:
        leg.accepted, leg.failure = None, "not_sent"
        for attempt in leg.attempts:
            attempt.open = False
        saga.walk = None
    saga.flags.pop(leg, None)
    evidence.learn(saga, leg, "retried")


def _waived(saga: SagaState, leg: Leg, event: Event) -> None:
    if leg in saga.disputes:
        leg.dismissed = leg.dismissed or "audit" in leg.disputed_by
        evidence.settle_dispute(saga, leg)
    elif event["seen"] == leg.state:
        leg.waived, saga.walk = True, None
        saga.spoilers.pop(leg.op, None)
        evidence.become(saga, leg, leg.state)


def _disputed(saga: SagaState, leg: Leg, event: Event) -> None:
    audited = event["via"] == "audit"
    text = f"an audit found that {event['reason']}" if audited else f"{event['by']} disputes it: {event['why']}"
    earlier = saga.disputes.get(leg, "")
    evidence.dispute(saga, leg, earlier if text in earlier else f"{earlier}; {text}".lstrip("; "), doubted=audited)
    leg.disputed_by |= {event["via"]}


def _erased(saga: SagaState, event: Event) -> None:
    saga.erased = True


def _refused(saga: SagaState, event: Event) -> None:
    earlier = saga.blocking.get(event["effect"])
    branch = saga.branches[event["branch"]] if event.get("branch") is not None else None
    if not (branch and branch.state == "lost"):
        refused = earlier.refused if earlier else True
        evidence.block(saga, event["effect"], Block(len(saga.ops), event["reason"], refused, branch))


def _shared(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.op.shared_with += (None if event["branch"] is None else saga.branches[event["branch"]],)


def _queued(saga: SagaState, event: Event) -> None:
    saga.has_places = True


def _checked(saga: SagaState, event: Event) -> None:
    saga.checked = True


def _excused(saga: SagaState, event: Event) -> None:
    saga.blocks.pop(event["effect"], None)
    if (block := saga.blocking.pop(event["effect"], None)) and not event.get("corrected"):
        saga.excused[event["effect"]] = block.since


def _gated(saga: SagaState, event: Event) -> None:
    saga.interceptions.append(event["why"])


def _unpaused(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.paused = False


def _commit_requested(saga: SagaState, event: Event) -> None:
    saga.deadline = event["deadline"]
    if saga.branches:
        branches.close(saga)


def _moved(saga: SagaState, event: Event) -> None:
    state = event["to"]
    if state not in SAGA[saga.state] or (state == "aborting" and saga.no_return):
        raise ValueError(f"saga {saga.id!r} cannot go from {saga.state} to {state}")
    saga.state, saga.walk, saga.in_transaction = state, None, None
    if state in SETTLED:
        saga.news.append("settled")
    if state == "aborting":
        saga.reason = event["reason"]
        saga.joins.clear()
        for op in saga.ops:
            evidence.call_off(saga, op, "the saga was aborted")
            if op.physical and op.do.state == "confirmed" and not op.read_only:
                op.rolled_back = True


def _sealing(saga: SagaState, event: Event) -> None:
    """The open transaction is about to commit, with the decision in it. Until its fate is known, nothing aborts."""
    assert saga.in_transaction
    saga.no_return[saga.in_transaction.do] = None


def _rolled_back(saga: SagaState, event: Event) -> None:
    saga.no_return.clear()
    _moved(saga, {"to": "aborting", "reason": event["reason"]})


def _parked(saga: SagaState, event: Event) -> None:
    saga.needs = event["needs"]
    if saga.needs:
        saga.news.append("attention")


def _announced(saga: SagaState, event: Event) -> None:
    saga.announced = event["count"]


def _pruned(saga: SagaState, event: Event) -> None:
    saga.state, saga.scope, saga.pruned = event["state"], event["scope"], event["owners"]


_OF_A_LEG: dict[str, Callable[[SagaState, Leg, Event], None]] = {
    "admitted": _admitted,
    "named": _named,
    "sent": _sent,
    "outcome": _outcome,
    "given_up": _given_up,
    "discarded": _discarded,
    "flagged": _flagged,
    "left": _left,
    "told": _told,
    "repeated": _repeated,
    "numbered": _numbered,
    "retried": _retried,
    "waived": _waived,
    "disputed": _disputed,
    "shared": _shared,
    "unpaused": _unpaused,
    "read": sharing.read,
    "approved": authority.approved,
    "denied": authority.denied,
    "expired": authority.expired,
}
_OF_THE_SAGA: dict[str, Callable[[SagaState, Event], None]] = {
    "begun": _begun,
    "claimed": _claimed,
    "attended": _attended,
    "released": _released,
    "called": _called,
    "redelivered": _redelivered,
    "refused": _refused,
    "excused": _excused,
    "commit_requested": _commit_requested,
    "abort_requested": authority.abort_requested,
    "moved": _moved,
    "queued": _queued,
    "overwritten": sharing.overwritten,
    "branched": branches.branched,
    "kept": branches.kept,
    "lost": branches.lost,
    "checked": _checked,
    "heard": gate.heard,
    "gated": _gated,
    "sealing": _sealing,
    "doubted": lambda saga, event: None,  # the reply to a database commit was lost
    "rolled_back": _rolled_back,
    "parked": _parked,
    "announced": _announced,
    "pruned": _pruned,
    "erased": _erased,
}
