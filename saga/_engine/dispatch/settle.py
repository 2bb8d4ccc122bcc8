"""Drives a saga by its planner, for a caller who waits or for a worker who does not."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from typing import TypeVar

from ..._errors import Busy
from ..._receipt import Event
from ..._rules import isolation, masking, status, workflows
from ..._rules.planner import PARALLEL, Agenda
from ..._rules.resolution import Move
from ..._rules.state import Leg
from ..._rules.transitions import SETTLED
from ...effects.outcomes import describe
from ...effects.signatures import Function
from ...stores.clock import Deadline
from ...stores.errors import StoreError
from ..core import django_transactions, routing
from ..core.execution import Execution, LeaseLost
from ..core.steps import Pause, Procedure, Query, Signal, Spawn, WouldBlock
from . import call_inputs, side_by_side
from .perform import perform

T = TypeVar("T")
log = logging.getLogger("saga")

_LISTENER = "its on_event"  # it shares a worker as an effect does, under a name that none can have
_RELEASE_LOCKS_EVERY = 0.1
_QUICK = 0.005  # seconds for which releases are left to themselves, so that quick ones share their writes
LINGER = 0.05  # seconds for which a worker waits on a move, rather than release the lease and claim it again


def settle(execution: Execution, linger: float | None = None, *, discarded_only: bool = False) -> Procedure[None]:
    """Make moves until none is left to wait for. An open call is given its `wait`, or else `linger`."""
    deadlines: dict[Leg, Deadline] = {}
    while True:
        if execution.has_unread or execution.may_have_unread:
            yield from execution.read_inbox()
        with execution.lock:
            agenda = execution.plan()
            if execution.runtime.routes:
                routing.narrow(execution.runtime, agenda)
            if discarded_only:
                agenda.starts = [start for start in agenda.starts if start.leg.op.in_discarded_branch]
                agenda.open = [it for it in agenda.open if it[0].op.in_discarded_branch]
            # Inside Django's `atomic()`, they need this thread's connection.
            if agenda.side_by_side and (not execution.runtime.side_by_side or django_transactions.open_here()):
                del agenda.starts[1:]
            seen = execution.changed.count
            spent = execution.physical if execution.saga.state != "open" else None
            idle = spent or _draining(execution, linger)
            if idle or not agenda.open:
                moves, until = [] if idle else agenda.starts, math.inf
            else:
                moves, until = _due_moves(execution, agenda, deadlines, linger)
            if execution.slot:
                moves = execution.slot.admit(
                    moves, execution.busy, agenda, min(execution.runtime.check_names, default=None)
                )
            tasks = _as_tasks(execution, agenda, moves) if moves else []
            alone = len(tasks) == 1 and not execution.tasks
            for task in tasks:
                for move in task:
                    execution.busy.add(move.leg)
            execution.tasks += len(tasks)
            waiting = (
                execution.tasks
                or until < math.inf
                or (execution.saga.awaiting_admission and not (discarded_only or execution.saga.enqueued))
            )
        if spent:  # its locks must not be held through the undos or the releases
            yield Query(spent.close, in_transaction=True)
            execution.physical = None
            continue
        if tasks:
            yield from _start(execution, tasks, linger, alone=alone, together=agenda.side_by_side and len(tasks) > 1)
        else:
            if not waiting:
                return
            if execution.runtime.on_event and (execution.saga.flags or execution.saga.approvals):
                yield from announce(execution)
            yield from _release_finished_locks(execution)
            on_others = bool(execution.busy and not execution.tasks)  # another caller's call is in flight
            on_others |= any(it.move and it.move.kind in ("await", "watch") for *_, it in agenda.open)
            try:
                yield from execution.pause(seen, min([until, *agenda.alarms]), on_others=on_others)
            except WouldBlock:
                return


def _as_tasks(execution: Execution, agenda: Agenda, moves: list[Move]) -> list[list[Move]]:
    """Undos overlap, and so do some releases. Other moves run one at a time, and so stay on the caller's thread."""
    if execution.saga.backing_out:
        most = PARALLEL if execution.runtime.side_by_side else 1
        return [[move] for move in moves[: max(most - execution.tasks, 0)]]
    if execution.tasks:
        return []
    if agenda.side_by_side and len(releases := [[move] for move in moves if move in agenda.starts]) > 1:
        return releases
    return [moves]


def _release_finished_locks(execution: Execution, *, soon: bool = False) -> Procedure[None]:
    """Past the point of no return, only unfinished operations keep their locks. `soon` leaves it to the next write."""
    if (
        execution.saga.isolation.has_lock_rows
        and isolation.past_return(execution.saga)
        and execution.now() >= execution.locks.released_at + _RELEASE_LOCKS_EVERY
    ):
        yield from execution.locks.release_locks(soon=soon)
        execution.locks.released_at = execution.now()


def _draining(execution: Execution, linger: float | None) -> bool:
    """Only a worker lingers. A caller, such as a tool that runs a saga of its own, is served to the end."""
    return linger is not None and execution.runtime.draining


def _due_moves(
    execution: Execution, agenda: Agenda, deadlines: dict[Leg, Deadline], linger: float | None
) -> tuple[list[Move], float]:
    """The moves to make now, and until when it is worth waiting for another."""
    now, moves, until = execution.now(), list(agenda.starts), math.inf
    overdue: list[Move] = []  # of legs whose own wait is over
    is_held_back = False  # it waits on a leg that has no move, perhaps until one of those is made
    for leg, wait, advice in agenda.open:
        move = advice.move
        if leg in execution.busy and execution.tasks:
            continue
        if leg not in deadlines:
            deadlines[leg] = execution.deadline(wait if linger is None else linger, now)
        deadline = deadlines[leg].at
        if move and move.at <= deadline:
            if move.at <= now:
                moves.append(move)
            else:
                until = min(until, move.at, advice.review_at or math.inf)
        elif linger is None and now < deadline and (leg.in_flight or leg not in execution.saga.flags):
            until = min(until, deadline, advice.review_at or math.inf)
            is_held_back |= move is None and not leg.in_flight
        elif move:
            overdue.append(move)
    if is_held_back:
        moves += [move for move in overdue if move.at <= now]
        until = min([until, *(move.at for move in overdue if move.at > now)])
    elif moves or until < math.inf:  # the loop goes on anyway, and may be waiting for what only these polls can find
        moves += [move for move in overdue if move.kind == "watch" and move.at <= now]
    return moves, until


def _start(
    execution: Execution, tasks: list[list[Move]], linger: float | None, *, alone: bool, together: bool
) -> Procedure[None]:
    all_ended = Signal()
    procedures = [_task(execution, moves, linger, all_ended) for moves in tasks]
    if together:
        yield from side_by_side.start(execution, procedures)
    else:
        for procedure in procedures:
            yield Spawn(procedure, alone)
    if execution.tasks and execution.saga.state == "committing":
        yield Pause(_QUICK, all_ended, 0)


def _task(execution: Execution, moves: list[Move], linger: float | None, all_ended: Signal) -> Procedure[None]:
    try:
        if execution.saga.isolation.has_lock_rows:
            yield from _release_finished_locks(execution, soon=_writes_first(execution, moves[0]))
        for move in moves:
            if not _draining(execution, linger):
                yield from perform(execution, move)
    except Exception as error:
        if execution.owned:
            execution.abandon(None if isinstance(error, LeaseLost) else error)
    finally:
        with execution.lock:
            execution.tasks -= 1
            for move in moves:
                execution.busy.discard(move.leg)
            if not execution.tasks:
                all_ended.fire()
            execution.changed.fire()


def _writes_first(execution: Execution, move: Move) -> bool:
    """Whether a move journals an intent before it calls the effect."""
    return move.kind == "send" and not execution.runtime.contracts[move.leg.op.effect].transactional


def announce(execution: Execution) -> Procedure[None]:
    """Call `on_event` with what is not yet announced. If it raises, all of that stays due."""
    saga, listener = execution.saga, execution.runtime.on_event
    count = len(saga.news)
    if listener is None or saga.announced >= count:
        return
    if execution.slot and not execution.tasks and execution.slot.switch(set(), {_LISTENER}):
        return  # it hangs for many sagas
    receipt = execution.receipt()
    yield from execution.flush()
    true_now = {"attention": receipt.needs_attention, "settled": receipt.state in SETTLED}
    true_now["approval"] = bool(status.awaiting_approval(saga, execution.now()))
    for kind in dict.fromkeys(saga.news[saga.announced : count]):
        if true_now.get(kind, True):
            try:
                yield from execution.with_variables(None, _tell(listener, Event(kind, saga.id, receipt)))
            except Exception as error:
                said = masking.text(saga, describe(error))
                log.warning("saga %r: on_event failed, and will be told again: %s", saga.id, said)
                return
    execution.record({"e": "announced", "count": count})


def _tell(listener: Function, event: Event) -> Procedure[None]:
    yield call_inputs.ask(listener, event)


def owning(execution: Execution, procedure: Procedure[T]) -> Procedure[T]:
    """Run all that an owner does with a lease. However that stops short, the saga is not left held with no driver.

    After an interruption or `Busy` it is handed to the background. After another error its lease is left to run out.
    Once the saga is unattended, `work` or `release` has it, and this leaves it alone.
    """
    try:
        return (yield from procedure)
    except GeneratorExit:
        if not execution.unattended:
            execution.collected()
        raise
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, Busy):
            if execution.owned and not execution.unattended:
                execution.abandon_after(error)
            raise
        with execution.lock:
            if execution.unattended or not execution.may_record:
                raise
            execution.unattended = True
        try:
            yield Spawn(work(execution)) if execution.tasks else Spawn(release(execution), elsewhere=True)
        except Exception:
            execution.abandon()
        raise


def release(execution: Execution) -> Procedure[None]:
    """Release the lease for a caller who has gone."""
    with suppress(LeaseLost):
        yield from execution.release_lease()


def work(execution: Execution, linger: float = LINGER) -> Procedure[None]:
    """A worker's pass over a saga: make the moves that are due, announce, and release the lease."""
    try:
        execution.unattended = True
        execution.record({"e": "unattended"})
        if execution.saga.workflow:
            yield from _run_workflow(execution)
        yield from settle(execution, linger)
        while execution.saga.workflow and (yield from _run_workflow(execution)):
            yield from settle(execution, linger)
        yield from announce(execution)
        yield from execution.release_lease()
    except LeaseLost:
        log.info("saga %r: another owner took over", execution.saga.id)
    except Exception as error:
        execution.abandon_after(error)
        if not isinstance(error, StoreError):
            raise
        raise type(error)(f"saga {execution.saga.id!r} waits for its next owner: {error}", error.transient) from None
    except GeneratorExit:
        execution.collected()
        raise
    except BaseException:
        if execution.owned:
            yield Spawn(work(execution), elsewhere=True)
        raise


def _run_workflow(execution: Execution) -> Procedure[bool]:
    """Run the saga's workflow, if that is due and this worker can. It shares the worker as an effect does."""
    runtime, workflow, slot = execution.runtime, execution.saga.workflow, execution.slot
    assert workflow
    with execution.lock:
        due = execution.plan().run_at
    if due is None or due > execution.now() or runtime.draining:
        return False
    if workflow.needs and not runtime.serves(workflow.needs):
        return False
    if slot and (full := slot.switch(set(), {workflows.registered_as(workflow.name)})):
        slot.waits_for = min(full)
        return False
    yield from runtime.run_workflow(execution)
    return True


def conclude(execution: Execution, *, interrupted: bool = False) -> Procedure[None]:
    """Wait, as a caller, for the commit or the abort, and then release the lease.

    A first interruption aborts if it still can, and is raised once that is done. Otherwise it detaches the caller.
    """
    return owning(execution, _conclude(execution, interrupted))


def _conclude(execution: Execution, interrupted: bool) -> Procedure[None]:
    try:
        yield from settle(execution)
        if execution.runtime.on_event:
            yield from announce(execution)
    except (GeneratorExit, Exception):
        raise
    except BaseException:
        with suppress(Exception):  # the interruption is the error to raise
            # One who only came to wait must not call off what another was promised.
            if not (execution.found_decided or execution.saga.workflow or status.is_done_alone(execution.saga)):
                execution.begin_abort("its caller was interrupted")
            if execution.saga.backing_out and not interrupted:
                yield from conclude(execution, interrupted=True)
            elif not execution.tasks:
                yield from execution.release_lease()
        raise
    yield from execution.release_lease()
