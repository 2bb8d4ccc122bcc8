"""Entering and leaving a saga's block, and deciding a saga from outside one."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._errors import Busy, Conflict, Diverged, NotFound, not_committed
from .._receipt import Receipt, receipt_of
from .._rules.state import Event, SagaState
from .._rules.transitions import SETTLED
from ..effects.outcomes import InvalidCall, SagaError, describe
from ..stores.errors import StoreError
from ..stores.store import Stored
from . import settling
from .host import Host, refuse_erased, refuse_pruned, view
from .ownership import Doomed, Lost, Run
from .session import Session
from .steps import Procedure, Query, Spawn, sleep

T = TypeVar("T")
log = logging.getLogger("saga")

COMMIT_WITHIN = 24 * 3600.0  # unless `commit_later` says otherwise
RESUME_WITHIN = 60.0


def enter(host: Host, id: str | None, options: Event, *, from_the_top: bool) -> Procedure[Session]:
    """Begin a saga, or take over the one that has this id. `options` holds those that the caller gave."""
    if not host.store.ready:
        yield Query(host.store.prepare)
    run = Run.begin(host, id, beginning(host, options))
    try:
        if id is not None:  # an id that we made up cannot be taken, so its row can ride with the first write
            yield from run.flush()
        yield from _take_places(run)
        return Session(run, from_the_top=False)
    except Lost:
        assert id is not None
    except GeneratorExit:
        raise
    except BaseException as error:
        if isinstance(error, Exception) or run.closed or run.journal.fenced:
            run.abandon()
        else:  # others must not wait for it until its lease has run out
            if run.saga.has_places:
                run.doom("its caller was interrupted")
            yield Spawn(settling.work(run), elsewhere=True)
        raise

    def check_scope(saga: SagaState) -> None:
        if options.get("scope") != saga.scope and (from_the_top or "scope" in options):
            raise Conflict(f"saga {id!r} exists in another scope. Ids are shared by all scopes, so put the scope in it")
        if from_the_top and options.get("backout", "compensate") != saga.backout:
            raise Conflict(f"saga {id!r} exists with backout={saga.backout!r}. Run it with that, or use another id")
        if (new := [it for it in options.get("profile", ()) if it not in saga.profile]) and saga.pruned is None:
            raise Conflict(f"saga {id!r} was begun without the profile {new[0]}. Leave that out, or use another id")

    check_scope((yield from look(host, id, even_pruned=True)))
    run = yield from acquire(host, id)
    if run.saga.backing_out:
        if not run.closed:
            yield from guarded(run, settling.conclude(run))
        raise not_committed(run.receipt())
    if not run.closed:
        attended = {"e": "attended", **{key: options[key] for key in ("resume_within",) if key in options}}
        run.record(attended | _checks_of(host))
        if run.saga.has_places and not run.saga.decided:
            yield from guarded(run, run.locks.let_go())  # the last owner may have left while it was waiting
            yield from guarded(run, _take_places(run))
    return Session(run, from_the_top=from_the_top)


def beginning(host: Host, options: Event) -> Event:
    for text in options.get("touches", ()):
        if "{" in text and any(it.is_unfilled(text) for c in host.contracts.values() for it in (*c.writes, *c.reads)):
            raise InvalidCall(f"no saga was begun: touches takes names, and {text!r} is a template. Fill it in")
    return {"e": "begun", "resume_within": RESUME_WITHIN, **options, **_checks_of(host)}


def _checks_of(host: Host) -> Event:
    """They bind the saga in whichever process goes on with it."""
    return {"checks": host.check_names, "confined": sorted(host.confined)} if host.checks else {}


def _take_places(run: Run) -> Procedure[None]:
    if run.saga.touches:
        yield from run.locks.take_touches()


def look(host: Host, id: str, *, even_pruned: bool = False) -> Procedure[SagaState]:
    stored = yield Query(partial(host.store.load, id))
    if stored is None or not stored.events:  # with no events, it was removed while it was being read
        raise no_such_saga(host, id)
    saga = view(stored)
    if not even_pruned:
        refuse_pruned(saga)
    return saga


def no_such_saga(host: Host, id: str) -> NotFound:
    return NotFound(f"the journal at {host.store.name} has no saga {id!r}. Check the id and the database")


def acquire(host: Host, id: str) -> Procedure[Run]:
    """Own a saga, waiting at most one lease for it. A settled one is only looked at."""
    deadline, pause = None, 0.01
    while True:
        stored = yield Query(partial(host.store.load, id))
        if stored is None or not stored.events:
            raise no_such_saga(host, id)
        if stored.state in SETTLED:
            run = Run.onlooker(host, stored)
            refuse_pruned(run.saga)
            refuse_erased(run.saga)
            return run
        now = host.store.now()
        deadline = deadline or now + host.lease
        if claimed := (yield from _claim(host, id)):
            run = Run.take_over(host, claimed)
            if (run.saga.suspended or run.saga.doom) and not run.saga.decided:
                with run.lock:
                    run.plan()  # its timeout holds whether or not a worker was there to see it pass
            return run
        if now >= deadline:
            raise Busy(
                f"saga {id!r} is {stored.state}, and has a live owner. Nothing was sent. Try again when that is done"
            )
        yield sleep(min(pause, deadline - now))
        waited = now - (deadline - host.lease)  # after a restart, every caller is here for most of a lease
        pause = min(2 * pause, max(0.25, waited / 8))


def _claim(host: Host, id: str) -> Procedure[Stored | None]:
    """A claim goes on in its thread when its caller is cancelled. It is then given back, not left to lapse."""
    lock, claimed, wanted = threading.Lock(), None, True

    def claim() -> Stored | None:
        nonlocal claimed
        with lock:
            if wanted:
                claimed = host.store.claim(id, host.lease)
            return claimed

    try:
        result: Stored | None = yield Query(claim)
    except (GeneratorExit, Exception):
        raise
    except BaseException:
        wanted = False
        with suppress(Exception):
            if taken := (yield Query(claim)):
                yield from Run.take_over(host, taken).release()
        raise
    return result


def guarded(run: Run, procedure: Procedure[T]) -> Procedure[T]:
    """Turn the loss of a saga, or of its journal, into an error that says where the saga stands."""
    try:
        return (yield from procedure)
    except Doomed:
        yield from guarded(run, settling.conclude(run))
        raise not_committed(run.receipt()) from None
    except Lost:
        with suppress(StoreError):
            yield from run.host.deliver_late()
        receipt = receipt_of((yield from look(run.host, run.saga.id))) if run.lost else run.receipt()
        raise not_committed(receipt, "this process no longer owns it") from None
    except StoreError as error:
        run.abandon(error)
        raise StoreError(
            f"saga {run.saga.id!r}: {error}. Nothing more was sent. Calls already sent may have happened: when the"
            " database is back, run the saga again under the same id, or leave it to a worker",
            error.transient,
        ) from None


def leave(session: Session, error: BaseException | None) -> Procedure[None]:
    """End the block: commit, abort or suspend. The block's own exception is left to be raised as it was."""
    run = session.run
    session.closed = True
    try:
        yield from guarded(run, _leave(session, error))
    except SagaError as trouble:
        receipt = getattr(trouble, "receipt", None)
        if error is None and not (receipt and receipt.state == "committed" and not session.unmatched):
            raise
        if error is not None and not receipt:
            log.warning("%s", trouble)
    except Exception:
        run.abandon()
        raise
    finally:
        if run.physical:
            run.physical.close()


def _leave(session: Session, error: BaseException | None) -> Procedure[None]:
    run, saga = session.run, session.run.saga
    onlooker = session.replaying and run.closed and not run.lost
    suspending = session.suspend is not None and not saga.decided
    diverged = error if isinstance(error, Diverged) else None
    if error is None and not suspending and (session.unmatched or session.retraced):
        try:
            session.check_not_diverged("its commit")
        except Diverged as found:
            diverged = found
    if onlooker:
        pass
    elif suspending or diverged:
        yield from run.release(session.suspend)
    elif error is not None:
        if not session.replaying:
            run.doom(f"its plan raised {describe(error)}")
        if saga.backing_out:
            yield from settling.conclude(run, interrupted=not isinstance(error, Exception))
        else:
            yield from run.release()
    else:
        request_commit(run, session.commit_within)
        if session.commit_within is not None:
            return (yield from run.release())
        yield from settling.conclude(run)
        if saga.state != "committed":
            raise not_committed(run.receipt())
    if diverged and error is None:
        raise diverged


def request_commit(run: Run, within: float | None) -> None:
    with run.lock:
        if not run.saga.decided:
            run.record({"e": "commit_requested", "deadline": run.now() + (COMMIT_WITHIN if within is None else within)})


def decide(host: Host, id: str, abort_because: str | None) -> Procedure[Receipt]:
    """Commit a saga that no block is in, or abort it. One that is already decided keeps its course."""
    run = yield from acquire(host, id)
    if not run.closed:
        if abort_because is None:
            request_commit(run, None)
        else:
            run.doom(abort_because)
        yield from guarded(run, settling.conclude(run))
    return run.receipt()
