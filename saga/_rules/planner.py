"""From a saga's state to its next moves. Callers, workers and the simulator all run this one planner."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from types import MappingProxyType

from ..effects.contract import Action, Contract
from . import approvals, isolation, missing_writes, order, parking, refused_releases, status, workflows, write_skew
from .events import JournalEvent, Moved, Parked
from .fold import leg_event
from .resolution import Advice, Move, advise, move, watch
from .state import Leg, Op, SagaState
from .transitions import SagaPhase

PARALLEL = 16  # moves of one saga in flight at once
_PAST_RETURN = "the commit is past the point of no return"
_HOLD_MARGIN = 0.1  # of a hold's life, and at most
_HOLD_MARGIN_MOST = 60.0  # seconds: nearer to its expiry than this, it is not relied on


@dataclass(slots=True)
class Agenda:
    records: list[JournalEvent] = field(default_factory=list)  # journal these, and plan again
    starts: list[Move] = field(default_factory=list)  # releases, undos, checks and seals that can start now
    side_by_side: bool = False  # the starts are releases that may overlap
    open: list[tuple[Leg, float, Advice]] = field(default_factory=list)  # each with its `wait`
    alarms: list[float] = field(default_factory=list)  # deadlines
    run_at: float | None = None  # when a worker is to run the saga's workflow

    def wake(self) -> float | None:
        """When there is next something to do."""
        times = [*self.alarms, *(start.at for start in self.starts)]
        times += [] if self.run_at is None else [self.run_at]
        for _, _, advice in self.open:
            times += [at for at in (advice.move.at if advice.move else None, advice.review_at) if at is not None]
        return min(times, default=None)


def moved(to: SagaPhase, reason: str | None = None) -> Moved:
    return {"e": "moved", "to": to, "reason": reason} if reason else {"e": "moved", "to": to}


def action_of(contracts: Mapping[str, Contract], leg: Leg) -> Action:
    contract = contracts[leg.op.effect]
    return contract.action(leg.kind) or contract.do


def plan(
    saga: SagaState,
    contracts: Mapping[str, Contract],
    now: float,
    busy: Collection[Leg] = (),
    checks: Collection[str] = (),
    known: parking.Workflows = MappingProxyType({}),
) -> Agenda:
    """`busy` holds the legs that the owner is working on now. `checks` and `known` are its checks and its workflows."""
    agenda = Agenda()
    if saga.state == "committed" and not (saga.open or saga.needs or saga.has_discarded_branches):
        return agenda
    if saga.abandon_at is not None and now >= saga.abandon_at and status.stands_alone(saga):
        agenda.records.append({"e": "commit_requested", "deadline": now + saga.resume_within})
        return agenda
    if saga.can_abort and (reason := saga.abort_reason or _reason_to_abort(saga, contracts, now, agenda.alarms)):
        agenda.records.append(moved("aborting", reason))
        return agenda
    parked = parking.reason(saga, contracts, known, checks)
    if parked and parked.why is None and saga.needs not in (None, parked.needs):
        # Two processes that each lack what the other has would hand it to and fro. This way each tries once.
        parked = parking.Parking(parked.needs, f"one process must have both that and {saga.needs!r} registered")
    if (parked or saga.needs) and (parked or (None, None)) != (saga.needs, saga.unfit):
        agenda.records.append(_parked(parked))
    if parked or agenda.records:
        return agenda
    if now < saga.not_before and saga.state == "open":
        agenda.alarms.append(saga.not_before)
        return agenda
    if saga.workflow and not saga.decided:
        agenda.run_at = workflows.next_run(saga)
        if saga.workflow.phase == "due":  # nothing is sent before a run has shown that it does not diverge
            return agenda

    for leg in saga.open:
        action = action_of(contracts, leg)
        advice = Advice() if leg in busy else advise(saga, leg, action, now)
        agenda.open.append((leg, action.wait, advice))
        if advice.record:
            agenda.records.append(advice.record)
    # A call in a discarded branch may succeed after the commit.
    if saga.has_discarded_branches and saga.state in ("open", "committed"):
        saga.walk = saga.walk or order.BranchUndoWalk(saga)
        _undo(saga, saga.walk, busy, agenda)
    if saga.approvals and saga.state == "open":
        fillable = (op for op in saga.approvals if op.do not in busy and approvals.can_be_filled(saga, op))
        agenda.starts += [move(saga, "fill", op.do) for op in fillable]
    if saga.state == "open" and saga.deadline is not None:
        if _ready(saga, contracts, now, busy, agenda):
            _decide(saga, bool(checks), busy, agenda)
    elif saga.state == "committing":
        _release(saga, contracts, busy, agenda)
        if saga.walk and saga.walk.stuck and not (busy or agenda.starts or agenda.records):
            _pass_over_refusals(saga, now, agenda)
    elif saga.state == "aborting":
        saga.walk = saga.walk or order.UndoWalk(saga)
        if saga.walk.finished and not saga.open:
            agenda.records.append(moved("aborted"))
        _undo(saga, saga.walk, busy, agenda)
    return agenda


def _parked(parked: parking.Parking | None) -> Parked:
    if parked and parked.why:
        return {"e": "parked", "needs": parked.needs, "why": parked.why}
    return {"e": "parked", "needs": parked.needs if parked else None}


def _reason_to_abort(saga: SagaState, contracts: Mapping[str, Contract], now: float, alarms: list[float]) -> str | None:
    """Before the point of no return, any failure aborts."""
    if saga.enqueued:
        return None
    if saga.deadline is None:
        if saga.abandon_at is None or saga.workflow:
            return None
        alarms.append(saga.abandon_at)
        return "it was not resumed in time" if now >= saga.abandon_at else None
    for op in saga.commit_blockers:
        return f"{op.effect} {'failed' if op.state == 'failed' else 'was left half done'}: {op.do.reason}"
    for write in missing_writes.holding_back(saga):
        return f"{write.effect} failed, and the plan is not whole without it: {write.reason}"
    for leg, text in saga.disputes.items():
        return f"{leg.op.effect}: {text}"
    if saga.walk and saga.state == "committing":
        for leg in saga.walk.stuck.values():
            return _failure(leg)
    if saga.state == "open":
        if saga.isolation.reads:
            for read in isolation.live_reads(saga):
                if read.fault:
                    return read.fault
        for op in saga.deferred:
            for n in op.uses:
                if (used := saga.ops[n]).void and not op.void:
                    return f"{op.effect} needs the result of {used.effect}, which is {used.state}"
        if saga.approvals:
            for op in _unseen(saga):
                if staged := approvals.filled_at_release(saga, op.uses):
                    return f"{op.effect} was not sent: {approvals.unseen(staged.effect)}"
    for op in saga.holds:
        life = contracts[op.effect].expires_in if op.effect in contracts else None
        if life is not None and op.is_hold and not op.in_discarded_branch and op.state == "confirmed":
            alarms.append(op.do.first_sent + life - min(life * _HOLD_MARGIN, _HOLD_MARGIN_MOST))
            if now >= alarms[-1]:
                return f"the hold made by {op.effect} is too near its expiry"
    alarms.append(saga.deadline)
    return "it could not be committed by its deadline" if now >= saga.deadline else None


def _unseen(saga: SagaState) -> list[Op]:
    """The operations that need approval, and cannot be put before a person until their refs are filled in."""
    return [op for op in saga.approvals if approvals.has_refs(op) and op.state == "staged" and not op.joined]


def _ready(
    saga: SagaState, contracts: Mapping[str, Contract], now: float, busy: Collection[Leg], agenda: Agenda
) -> bool:
    """Whether a requested commit can be decided. It waits for open legs, branch undos, other sagas and approvals."""
    for op in saga.joins:
        if op.do not in saga.open:
            advice = Advice(None if op.do in busy else watch(saga, op.do, now))
            agenda.open.append((op.do, contracts[op.effect].do.wait, advice))
    if saga.enqueued:
        for op in saga.commit_blockers:
            if op.joined and not op.do.waived:  # any other saga would abort, and a joiner has no release to get stuck
                _flag(
                    saga, op.do, "the call that it repeats was left unfinished. Finish it by hand, and waive it", agenda
                )
                return False
        for op in saga.awaiting_admission:
            agenda.open.append((op.do, 0.0, Advice(None if op.do in busy else watch(saga, op.do, now, "admit"))))
    if saga.joins or saga.isolation.reads:
        resting = [*saga.joins, *(read.op for read in isolation.live_reads(saga) if read.rests_on or read.open)]
        if resting:
            advice = Advice(None if saga.decision in busy else watch(saga, saga.decision, now, "await"))
            agenda.open.append((saga.decision, max(_wait(contracts, op) for op in resting), advice))
    if saga.approvals and _waits_for_approvals(saga, contracts, now, agenda):
        return False
    return not (agenda.open or saga.awaiting_admission or (saga.walk and not saga.walk.finished))


def _waits_for_approvals(saga: SagaState, contracts: Mapping[str, Contract], now: float, agenda: Agenda) -> bool:
    awaited = status.awaiting_approval(saga, now)
    for op in awaited:
        agenda.open.append((op.do, _wait(contracts, op), Advice()))
        if op.approval.by is not None:
            agenda.records.append(leg_event(op.do, {"e": "expired"}))
    agenda.alarms += [op.approval.until for op in saga.approvals if op.state == "staged" and op.approval.until > now]
    return bool(awaited or _unseen(saga))


def _wait(contracts: Mapping[str, Contract], op: Op) -> float:
    return contracts[op.effect].do.wait if op.effect in contracts else 0.0


def _decide(saga: SagaState, has_checks: bool, busy: Collection[Leg], agenda: Agenda) -> None:
    if not saga.checked and (has_checks or write_skew.is_possible(saga)):
        agenda.starts += [] if saga.decision in busy else [move(saga, "check", saga.decision)]
    elif saga.in_transaction is None:
        agenda.records.append(moved("committing"))
        if not saga.deferred:
            agenda.records.append(moved("committed"))
    elif saga.in_transaction.do not in busy:
        agenda.starts.append(move(saga, "seal", saga.in_transaction.do))


def _release(saga: SagaState, contracts: Mapping[str, Contract], busy: Collection[Leg], agenda: Agenda) -> None:
    if saga.deferred and saga.walk is None:
        saga.walk = order.ReleaseWalk(saga)
        if saga.walk.stuck and saga.can_abort and not saga.enqueued:
            agenda.records.append(moved("aborting", _failure(next(iter(saga.walk.stuck.values())))))
            return
    walk = saga.walk
    assert walk is None or isinstance(walk, order.ReleaseWalk)
    is_releasing = bool(busy) and any(leg.is_release for leg in busy)
    if walk and walk.together and not is_releasing:
        walk.catch_up()
    if walk is None or walk.finished:
        if not saga.open:
            agenda.records.append(moved("committed"))
        return
    for leg in walk.stuck.values():
        why = "the transaction that enqueued it has committed" if saga.enqueued else _PAST_RETURN
        if not refused_releases.is_one(saga, leg.op):
            _flag(saga, leg, f"it failed, and {why}", agenda)
    rank = walk.next_class
    if saga.open and (walk.stuck or saga.doubted or (rank != order.OPEN_WORLD and isolation.past_return(saga))):
        _hold_back_retries(agenda)
    held_back = rank == order.OPEN_WORLD and (walk.stuck or saga.doubted)
    if rank is None or held_back or is_releasing:
        return
    legs, is_past_return = iter(walk.ready[rank].values()), bool(saga.no_return) and isolation.past_return(saga)
    if rank != order.REVERSIBLE and not is_past_return:
        legs = iter(()) if saga.open else islice(legs, 1)  # one at a time, until one is confirmed
    for first in legs:
        if first.state != "staged" or _would_overtake(saga, first):
            continue
        agenda.starts.append(start := move(saga, "send", first))
        if first.kind == "do" and contracts[first.op.effect].transactional:
            start.group = tuple(takewhile(partial(_shares_transaction, saga, contracts, rank), walk.ahead()))
        elif is_past_return and first.op.writes and len(walk.ready[rank]) > 1:
            together = list(islice(walk.side_by_side(partial(_may_overlap, saga, contracts, first.op)), PARALLEL))
            if len(together) > 1 and together[0] is first:
                agenda.starts += [move(saga, "send", leg) for leg in together[1:]]
                agenda.side_by_side, walk.together = True, [leg.op for leg in together]
        return


def _may_overlap(saga: SagaState, contracts: Mapping[str, Contract], first: Op, leg: Leg) -> bool:
    """A model cannot declare an order, so its calls of other effects wait, in case this one is refused."""
    is_next_step = (first.by_model or leg.op.by_model) and leg.op.effect != first.effect
    return not (is_next_step or contracts[leg.op.effect].transactional or _would_overtake(saga, leg))


def _would_overtake(saga: SagaState, leg: Leg) -> bool:
    """A model's calls of one effect keep their order while an earlier one may yet be sent again."""
    if not leg.op.by_model:
        return False
    earlier = (it for it in saga.open if it.kind == leg.kind and it.op.effect == leg.op.effect and it.op.n < leg.op.n)
    return any(it.state != "pending" and it not in saga.flags for it in earlier)


def _pass_over_refusals(saga: SagaState, now: float, agenda: Agenda) -> None:
    """If releases wait on a final refusal, the model has the time of one resume to give it up."""
    if not (refused := refused_releases.of(saga)):
        return
    until = max(op.do.changed for op in refused) + saga.resume_within
    if not refused_releases.unsent(saga):
        agenda.records += refused_releases.passing_over(refused)
    elif now < until:
        agenda.alarms.append(until)
    elif dropping := refused_releases.dropping_the_rest(saga):
        agenda.records += dropping
    else:
        for op in refused:
            _flag(saga, op.do, f"it failed, and {_PAST_RETURN}", agenda)


def _hold_back_retries(agenda: Agenda) -> None:
    """An open-world release whose attempts had no effect waits like one not yet sent, unless a person asked for it.

    One that is in doubt may have been seen already, and is still resolved.
    """
    for leg, _, advice in agenda.open:
        unseen = leg.state == "running" and not leg.in_doubt and len(leg.attempts) > leg.forgiven
        if unseen and leg.kind == "do" and leg.op.staged and leg.op.open_world:
            advice.move = None


def _shares_transaction(saga: SagaState, contracts: Mapping[str, Contract], rank: int, leg: Leg) -> bool:
    """Whether a release may go in the transaction of the one before it. A later class waits for what is open."""
    assert saga.walk
    is_next = not saga.open or saga.walk.rank(leg) <= rank
    return is_next and leg.kind == "do" and contracts[leg.op.effect].transactional


def _failure(leg: Leg) -> str:
    subject = f"the confirm of {leg.op.effect}" if leg.kind == "confirm" else leg.op.effect
    return f"{subject} failed: {leg.reason}"


def _undo(saga: SagaState, walk: order.Walk, busy: Collection[Leg], agenda: Agenda) -> None:
    for leg in (leg for leg in walk.stuck.values() if leg.kind == "undo"):
        _flag(saga, leg, "it could not be undone", agenda)
    # An undo is never sent for an effect that the service says it does not have.
    undos = (leg for leg in walk.ready[0].values() if leg.kind == "undo")
    legs = (leg for leg in undos if leg.state == "staged" and leg.op.do not in saga.doubted)
    starting = islice((leg for leg in legs if leg not in busy), max(PARALLEL - len(busy), 0))
    agenda.starts += [move(saga, "send", leg) for leg in starting]


def _flag(saga: SagaState, leg: Leg, why: str, agenda: Agenda) -> None:
    if saga.flags.get(leg) != why:
        agenda.records.append(leg_event(leg, {"e": "flagged", "why": why}))
