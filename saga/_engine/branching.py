"""Entering, keeping and discarding a branch, and waiting for what a rival branch holds."""

from __future__ import annotations

from contextlib import suppress

from .._errors import Busy, Diverged, NotFound
from .._rules import branches
from .._rules.state import Branch, Op
from ..effects.outcomes import InvalidCall, NoSaga
from . import settling
from .ownership import MAIL_POLL, Doomed, Lost, Run
from .session import Session
from .steps import Procedure, Spawn


def enter(outer: Session, name: str) -> Procedure[Session]:
    run, saga = outer.run, outer.run.saga
    if saga.backout == "physical":
        raise InvalidCall(f'saga {saga.id!r} has one transaction, so it has no branches. Leave out backout="physical"')
    with run.lock:
        branch = outer.recorded_branch(name)
        if branch is None:
            if outer.replaying:
                raise Diverged(f"saga {saga.id!r} has no such branch {name!r} to replay. Nothing was sent")
            outer.check_open(f"the branch {name!r} was not begun")
            run.record({"e": "branched", "name": name, "parent": outer.branch and outer.branch.n})
            branch = saga.branches[-1]
        return outer.enter(branch)
    yield


def named(outer: Session, name: str) -> Branch:
    """The latest branch of this name in a scope, or of this path below it."""
    saga, here = outer.run.saga, outer.branch
    for branch in reversed(saga.branches):
        if (branch.within(here) and branch.path == f"{here.path}/{name}") if here else branch.path == name:
            return branch
    raise NotFound(f"saga {saga.id!r} has no branch {name!r} here. Enter it with `with s.branch(name):`")


def leave(session: Session, error: BaseException | None) -> Procedure[None]:
    """Keep the branch, or back it out. One that a suspension or a divergence cuts short is left to be continued."""
    run, branch = session.run, session.branch
    assert branch
    with run.lock:
        session.leave()
        if error is not None:
            session.discarded(branch)
        if error is None and branch.state == "active" and not (run.saga.decided or run.closed):
            run.record({"e": "kept", "branch": branch.n}, urgent=True)
    if error is None or session.ended or run.closed:
        if run.unflushed and not run.closed:
            yield from run.flush()
    elif session.root.suspend is None and not isinstance(error, Diverged):
        yield from discard(session, branch)
        if isinstance(error, Exception):
            yield from back_out(run)
        else:
            yield Spawn(back_out(run))  # a cancellation is not held up; the commit or the abort waits


def discard(session: Session, branch: Branch) -> Procedure[None]:
    run, saga = session.run, session.run.saga
    with run.lock:
        session.discarded(branch)
        if branch.state == "lost" or saga.backing_out:
            return
        if session.replaying:
            raise Diverged(f"saga {saga.id!r} is {saga.state}, and had kept its branch {branch.path!r}")
        if session.root.ended:
            raise NoSaga(f"saga {saga.id!r}: its block has ended, so the branch {branch.path!r} was not discarded")
        run.record({"e": "lost", "branch": branch.n}, urgent=True)
    yield from run.flush()


def back_out(run: Run, linger: float | None = None) -> Procedure[None]:
    """Undo what losers did, for as long as each call's `wait` allows. The commit finishes the rest."""
    with suppress(Lost):
        if not run.closed:
            yield from settling.settle(run, linger, losers_only=True)
            if run.saga.has_places and run.saga.state == "open":
                yield from run.locks.let_go()


def _awaited_for_loser(session: Session, effect: str, loser: Op) -> Branch | None:
    """The running branch, if any, whose write rests on a loser. One that this call is holding up is not waited for."""
    saga, awaited = session.run.saga, None
    for user in branches.pinning(saga, loser):
        awaited = branches.holder(user)
        if awaited is None or (session.branch and session.branch.within(awaited)):
            assert loser.branch
            raise Busy(
                f"saga {saga.id!r}: {effect} was not sent. What it needs is held by {loser.effect}, of the discarded"
                f" branch {loser.branch.path!r}, which cannot be undone while {user.effect} rests on it. Discard the"
                " branch of that too, or abort the saga"
            )
    return awaited


def wait(session: Session, effect: str, other: Op, deadline: float) -> Procedure[None]:
    """Wait a while for an operation of another branch."""
    run, saga = session.run, session.run.saga
    with run.lock:
        seen, held_by = run.changed.count, branches.holder(other)
        if held_by is None or other.void:
            return
        awaited = _awaited_for_loser(session, effect, other) if other.lost else held_by
        edge = session.branch, awaited or held_by
        cycle = branches.cycle(run.branch_waits, *edge) if awaited else None
        run.branch_waits.append(edge)
    try:
        if cycle:
            run.doom(f"its branches were in a deadlock: {' waits for '.join(repr(it.path) for it in cycle)}")
            raise Doomed
        if run.now() >= deadline:
            raise Busy(
                f"saga {saga.id!r}: {effect} was not sent. What it needs is held by {other.effect}, in the branch"
                f" {held_by.path!r}, which is {'not backed out yet' if other.lost else 'still running'}. Try again"
                " once that has ended"
            )
        if other.lost:
            yield from back_out(run, settling.LINGER)
        yield from run.pause(seen, min(deadline, run.now() + MAIL_POLL))
    finally:
        with run.lock:
            run.branch_waits.remove(edge)
