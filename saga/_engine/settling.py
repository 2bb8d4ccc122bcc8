"""Drives a saga by its planner, for a caller who waits or for a worker who does not."""

from __future__ import annotations

import logging
import math

from .._receipt import Event
from .._rules import authority, masking, sharing
from .._rules.planner import PARALLEL, Plan
from .._rules.resolution import Move
from .._rules.state import Leg
from .._rules.transitions import SETTLED
from ..effects.outcomes import describe
from ..stores.errors import StoreError
from . import inputs, routing
from .moves import perform
from .ownership import Lost, Run
from .steps import Procedure, Query, Spawn

log = logging.getLogger("saga")

_THIN_OUT_EVERY = 0.1
LINGER = 0.05  # seconds for which a worker waits on a move, rather than let go and claim again


def settle(run: Run, linger: float | None = None, *, losers_only: bool = False) -> Procedure[None]:
    """Make moves until none is left to wait for. An open call is given its `wait`, or else `linger`."""
    deadlines: dict[Leg, float] = {}
    while True:
        if run.has_mail or run.may_have_mail:
            yield from run.read_mail()
        with run.lock:
            plan = run.plan()
            if run.host.routes:
                routing.narrow(run.host, plan)
            if losers_only:
                plan.starts = [start for start in plan.starts if start.leg.op.lost]
                plan.open = [it for it in plan.open if it[0].op.lost]
            seen = run.changed.count
            moves, until = ([], math.inf) if _draining(run, linger) else _sort_out(run, plan, deadlines, linger)
            # Undos go side by side. Other moves go in turn, so that they can stay on the caller's thread.
            if run.saga.backing_out:
                tasks = [[move] for move in moves[: max(PARALLEL - run.tasks, 0)]]
            else:
                tasks = [moves] if moves and not run.tasks else []
            alone = len(tasks) == 1 and not run.tasks
            run.busy.update(move.leg for task in tasks for move in task)
            run.tasks += len(tasks)
            waiting = run.tasks or until < math.inf or (run.saga.entering and not (losers_only or run.saga.enqueued))
        if run.physical and run.saga.state != "open":
            tx, run.physical = run.physical, None
            yield Query(tx.close)  # its locks must not be held through the undos or the releases
        for task in tasks:
            yield Spawn(_task(run, task, linger), alone)
        if not tasks:
            if not waiting:
                return
            if run.host.on_event and (run.saga.flags or run.saga.approvals):
                yield from announce(run)
            yield from _thin_out(run)
            yield from run.pause(seen, min([until, *plan.alarms]))


def _thin_out(run: Run) -> Procedure[None]:
    """Past the point of no return, only unfinished operations keep their resources."""
    if run.saga.has_places and sharing.past_return(run.saga) and run.now() >= run.locks.thinned + _THIN_OUT_EVERY:
        yield from run.locks.let_go()
        run.locks.thinned = run.now()


def _draining(run: Run, linger: float | None) -> bool:
    """Only a worker lingers. A caller, such as a tool that runs a saga of its own, is served to the end."""
    return linger is not None and run.host.draining


def _sort_out(run: Run, plan: Plan, deadlines: dict[Leg, float], linger: float | None) -> tuple[list[Move], float]:
    """The moves to make now, and until when it is worth waiting for another."""
    now, moves, until = run.now(), list(plan.starts), math.inf
    looks: list[Move] = []  # at joined operations whose own wait is over
    for leg, wait, advice in plan.open:
        move = advice.move
        if leg in run.busy and run.tasks:
            continue
        deadline = deadlines.setdefault(leg, now + (wait if linger is None else linger))
        if move and move.at <= deadline:
            if move.at <= now:
                moves.append(move)
            else:
                until = min(until, move.at, advice.review_at or math.inf)
        elif linger is None and now < deadline and (leg.in_flight or leg not in run.saga.flags):
            until = min(until, deadline, advice.review_at or math.inf)
        elif move and move.kind == "watch":
            looks.append(move)
    if moves or until < math.inf:  # it stays anyway, perhaps for a gate that only these can open
        moves += [look for look in looks if look.at <= now]
    return moves, until


def _task(run: Run, moves: list[Move], linger: float | None) -> Procedure[None]:
    try:
        yield from _thin_out(run)
        for move in moves:
            if not _draining(run, linger):
                yield from perform(run, move)
    except Exception as error:
        if not run.closed:
            run.abandon(None if isinstance(error, Lost) else error)
    finally:
        with run.lock:
            run.tasks -= 1
            run.busy.difference_update(move.leg for move in moves)
            run.changed.fire()


def announce(run: Run) -> Procedure[None]:
    """Tell `on_event` the news. What it fails to hear stays due."""
    saga, listener = run.saga, run.host.on_event
    count = len(saga.news)
    if listener is None or saga.announced >= count:
        return
    receipt = run.receipt()
    yield from run.flush()
    true_now = {"attention": receipt.needs_attention, "settled": receipt.state in SETTLED}
    true_now["approval"] = bool(authority.awaited(saga, run.now()))
    for kind in dict.fromkeys(saga.news[saga.announced : count]):
        if true_now.get(kind, True):
            try:
                yield inputs.ask(listener, Event(kind, saga.id, receipt))
            except Exception as error:
                said = masking.text(saga, describe(error))
                log.warning("saga %r: on_event failed, and will be told again: %s", saga.id, said)
                return
    run.record({"e": "announced", "count": count})


def work(run: Run, linger: float = LINGER) -> Procedure[None]:
    """A worker's turn at a saga."""
    try:
        yield from settle(run, linger)
        yield from announce(run)
        yield from run.release()
    except Lost:
        log.info("saga %r: another owner took over", run.saga.id)
    except Exception as error:
        run.abandon(error if isinstance(error, StoreError) else None)
        raise
    except BaseException as error:
        if not (isinstance(error, GeneratorExit) or run.closed):
            yield Spawn(work(run), elsewhere=True)
        raise


def conclude(run: Run, *, interrupted: bool = False) -> Procedure[None]:
    """A caller's wait for the commit or the abort, and then the release.

    A first interruption aborts if it still can, and is raised once that is done. Otherwise it detaches the caller.
    """
    interruption: BaseException | None = None
    while True:
        try:
            yield from settle(run)
            yield from announce(run)
            break
        except (GeneratorExit, Exception) as error:
            if interruption and isinstance(error, Exception):
                if not run.closed:
                    run.abandon(error if isinstance(error, StoreError) else None)
                raise interruption from None
            raise
        except BaseException as error:
            interruption = error
            with run.lock:
                if run.closed or run.journal.fenced:
                    raise
                run.doom("its caller was interrupted")
                stay, interrupted = run.saga.backing_out and not interrupted, True
            if run.tasks and not stay:
                yield Spawn(work(run))
                raise
            if not stay:
                break
    try:
        yield from run.release()
    except (Lost, StoreError):
        if interruption is None:
            raise
    if interruption:
        raise interruption
