"""Entering, keeping and discarding a branch, and waiting for what a rival branch holds."""

from __future__ import annotations

from contextlib import suppress

from ..._errors import Busy, Diverged, NotFound, not_sent
from ..._rules import branches
from ..._rules.branches import BranchState
from ..._rules.events import Retraced
from ..._rules.state import Op
from ...effects.outcomes import InvalidCall, NoSaga, SagaError
from ..core.execution import INBOX_POLL, Execution, LeaseLost, SagaAborting
from ..core.steps import Procedure, Spawn, WouldBlock
from ..dispatch import settle
from .state import Session


def enter(outer: Session, name: str) -> Procedure[Session]:
    execution, saga = outer.execution, outer.execution.saga
    if saga.backout == "physical":
        raise InvalidCall(f'saga {saga.id!r} has one transaction, so it has no branches. Leave out backout="physical"')
    with execution.lock:
        branch = outer.recorded_branch(name)
        if branch is None:
            if outer.replaying:
                raise Diverged(f"saga {saga.id!r} has no such branch {name!r} to replay. Nothing was sent")
            outer.check_open(f"the branch {name!r} was not begun")
            execution.record({"e": "branched", "name": name, "parent": outer.branch.n if outer.branch else None})
            branch = saga.branches[-1]
        inner, branch.cut_short = outer.enter(branch), False
        note_retraced(inner)
    if inner.replays_discarded and branch in saga.losers.retraced and execution.owned:
        try:
            yield from execution.flush()
        except BaseException:
            inner.discarded(branch)  # its block will not run
            raise
    return inner


def note_retraced(session: Session) -> None:
    """Journal which discarded branches the caller counts on, so that they still stop the commit after a resume."""
    execution, saga = session.execution, session.execution.saga
    if not saga.has_discarded_branches:
        return
    with execution.lock:
        if saga.decided or not execution.may_record:
            return
        journaled = saga.losers.retraced
        changed = session.unjournaled if session.retraced else journaled
        entered, again = (changed & session.retraced) - journaled, (changed & journaled) - session.retraced
        session.unjournaled.clear()
        if entered or again:
            event: Retraced = {"e": "retraced", "branches": sorted(it.n for it in entered)}
            if again:
                event["again"] = sorted(it.n for it in again)
            execution.record(event, urgent=True)


def named(outer: Session, name: str) -> BranchState:
    """The latest branch of this name in a scope, or of this path below it."""
    saga, here = outer.execution.saga, outer.branch
    for branch in reversed(saga.branches_by_path.get(f"{here.path}/{name}" if here else name, [])):
        if here is None or branch.within(here):
            return branch
    raise NotFound(f"saga {saga.id!r} has no branch {name!r} here. Enter it with `with s.branch(name):`")


def leave(session: Session, error: BaseException | None) -> Procedure[None]:
    """Keep the branch, or back it out. One that a suspension or a divergence cuts short is left to be continued."""
    execution, branch = session.execution, session.branch
    assert branch
    with execution.lock:
        session.leave()
        if error is not None and session.root.suspend is None:
            session.discarded(branch)
        if error is None and branch.state == "active" and not execution.saga.decided:
            # This raises if the saga is no longer ours: a commit will drop the branch, so its caller must be told.
            execution.record({"e": "kept", "branch": branch.n}, urgent=True)
    try:
        if error is None or session.ended or not execution.owned:
            if execution.unflushed and execution.owned:
                yield from execution.flush()
            return
        if session.root.suspend is not None or isinstance(error, Diverged):
            branch.cut_short = True
            return
        yield from discard(session, branch)
        if isinstance(error, Exception):
            return (yield from back_out(execution))
    except (GeneratorExit, Exception):
        raise
    except BaseException:  # the block raises after all, so its caller will not count on the branch
        with suppress(SagaError, LeaseLost):
            _lose(session, branch)
        yield Spawn(back_out(execution))
        raise
    yield Spawn(back_out(execution))  # a cancellation is not held up; the commit or the abort waits


def discard(session: Session, branch: BranchState) -> Procedure[None]:
    _lose(session, branch)
    if session.execution.unflushed and session.execution.owned:
        yield from session.execution.flush()


def _lose(session: Session, branch: BranchState) -> None:
    execution, saga = session.execution, session.execution.saga
    with execution.lock:
        session.discarded(branch)
        if branch.state != "discarded" and not saga.backing_out:
            if session.replaying:
                raise Diverged(f"saga {saga.id!r} is {saga.state}, and had kept its branch {branch.path!r}")
            if session.root.ended:
                raise NoSaga(f"saga {saga.id!r}: its block has ended, so the branch {branch.path!r} was not discarded")
            execution.record({"e": "lost", "branch": branch.n}, urgent=True)
        note_retraced(session)


def back_out(execution: Execution, linger: float | None = None) -> Procedure[None]:
    """Undo what discarded branches did, for as long as each call's `wait` allows. The commit finishes the rest."""
    with suppress(LeaseLost):
        if execution.owned:
            yield from settle.settle(execution, linger, discarded_only=True)
            if execution.saga.isolation.has_lock_rows and execution.saga.state == "open":
                yield from execution.locks.release_freed()


def _awaited_for_undo(session: Session, effect: str, unwanted: Op) -> BranchState | None:
    """The running branch, if any, whose write delays this undo. Raises `Busy` if waiting for it could never end."""
    saga, awaited = session.execution.saga, None
    for user in branches.pinning(saga, unwanted):
        awaited = branches.holder(user)
        if awaited is None or (session.branch and session.branch.within(awaited)):
            assert unwanted.branch
            raise not_sent(
                Busy,
                saga.id,
                effect,
                f"What it needs is held by {unwanted.effect}, of the discarded"
                f" branch {unwanted.branch.path!r}, which cannot be undone while {user.effect} rests on it. Discard the"
                " branch of that too, or abort the saga",
            )
    return awaited


def wait(session: Session, effect: str, other: Op, deadline: float) -> Procedure[None]:
    """Wait a while for an operation of another branch."""
    execution, saga = session.execution, session.execution.saga
    with execution.lock:
        seen, held_by = execution.changed.count, branches.holder(other)
        if held_by is None or other.void:
            return
        awaited = _awaited_for_undo(session, effect, other) if other.in_discarded_branch else held_by
        edge = session.branch, awaited or held_by
        cycle = branches.cycle(execution.branch_waits, *edge) if awaited else None
        execution.branch_waits.append(edge)

    def busy(cure: object) -> Busy:
        how = "not backed out yet" if other.in_discarded_branch else "still running"
        held = f"What it needs is held by {other.effect}, in the branch {held_by.path!r}, which is {how}"
        return not_sent(Busy, saga.id, effect, f"{held}. {cure}")

    try:
        if cycle:
            waits = " waits for ".join(repr(branch.path) for branch in cycle)
            execution.begin_abort(f"its branches were in a deadlock: {waits}")
            raise SagaAborting
        if awaited and not awaited.can_end:
            raise busy("A suspension or a divergence has cut that short, so continue it with coordinator.resume(id)")
        if session.branch and session.branch.state == "kept" and awaited and session.has_yet_to_enter(awaited):
            raise busy("An earlier run ended this branch without the call, and this run has yet to come to that one")
        if execution.now() >= deadline:
            raise busy("Try again once that has ended")
        if other.in_discarded_branch:
            yield from back_out(execution, settle.LINGER)
        yield from execution.pause(seen, min(deadline, execution.now() + INBOX_POLL), on_others=True)
    except WouldBlock as would_block:
        raise busy(would_block) from None
    finally:
        with execution.lock:
            execution.branch_waits.remove(edge)
