"""How a caller becomes the owner of a saga that exists. It waits for another caller, and takes over from a worker."""

from __future__ import annotations

import threading
from functools import partial

from ..._errors import Busy, not_committed
from ..._receipt import receipt_of
from ..._rules.transitions import SETTLED
from ...stores.store import Stored
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution
from ..core.loading import no_such_saga, refuse_erased, refuse_pruned, view
from ..core.steps import Procedure, Query, Spawn, WouldBlock, sleep
from ..dispatch import settle
from . import keeping

_FIRST_PAUSE = 0.01
_TURN_PAUSE = 0.04  # the longest while a turn is about to release its saga
_BRIEF = 0.25  # seconds for which even an event loop waits for a worker, whose pass is mostly shorter than that


def acquire(runtime: BaseRuntime, id: str) -> Procedure[Execution]:
    """Claim a saga. A settled one gets a read-only execution. The caller goes on with `settle.owning`.

    Another caller is given one lease to finish. A worker is ousted as soon as it has no attempt in flight, since the
    next owner would have to take that for one with no reply. A turn with a brief lease is ousted once it is silent,
    and is asked to let go if it keeps writing.
    """
    waited, pause, caller, steady = 0.0, _FIRST_PAUSE, None, runtime.store.clock.machine.steady
    last_write, silent_since, has_asked = None, 0.0, False
    while True:
        began = steady()
        stored = yield Query(partial(runtime.store.load, id))
        if stored is None or not stored.events:
            raise no_such_saga(runtime, id)
        if stored.state in SETTLED:
            execution = Execution.read_only(runtime, stored)
            refuse_pruned(execution.saga)
            refuse_erased(execution.saga)
            return execution
        holder = _holder(stored)
        patience = _time_for_attempts(runtime, stored) if holder == "worker" else None
        if last_write != (stored.epoch, stored.write_no):
            last_write, silent_since = (stored.epoch, stored.write_no), steady()
        is_silent = holder == "turn" and began - silent_since >= keeping.SILENCE
        if kept := runtime.kept.get(stored.uid):
            yield from kept.write_release()
        ousts = is_silent or (holder == "worker" and patience is None)
        if claimed := (yield from _claim(runtime, id, stored if ousts else None)):
            return _take_over(runtime, claimed)
        keeps_writing = holder == "turn" and silent_since >= began and waited > _BRIEF
        if keeps_writing and not has_asked:
            has_asked = yield from runtime.post(stored.uid, [{"e": "wanted", "t": runtime.store.now()}])
        is_in_use = holder == "caller" or keeps_writing
        # A worker's first write can lack its mark, so a caller must be seen twice.
        if waited >= runtime.lease and is_in_use and caller == stored.epoch:
            raise _busy(stored, "Try again when that is done")
        if patience is not None and waited >= runtime.lease + patience:
            raise not_committed(receipt_of(view(stored)), "a worker's call has not returned yet")
        caller = stored.epoch if holder in ("caller", "turn") else None
        pause = min(pause, _TURN_PAUSE) if holder == "turn" else pause
        seconds = pause if waited >= runtime.lease else min(pause, runtime.lease - waited)
        try:
            yield sleep(seconds, on_others=is_in_use or (waited > _BRIEF and holder != "turn"))
        except WouldBlock as cure:
            raise _busy(stored, str(cure)) from cure
        waited += steady() - began
        pause = min(2 * pause, max(0.25, waited / 8))  # after a restart, every caller is here for most of a lease


def _busy(stored: Stored, cure: str) -> Busy:
    return Busy(f"saga {stored.id!r} is {stored.state}, and has a live owner. Nothing was sent. {cure}")


def _holder(stored: Stored) -> str | None:
    """`caller`, `worker`, or `turn` for a brief lease. None if nobody holds it, or its holder has written nothing."""
    unattended, brief = False, None
    for event in reversed(stored.events if stored.held else []):
        unattended = unattended or event["e"] == "unattended"
        if brief is None and event["e"] in ("attended", "begun", "claimed", "commit_requested", "moved"):
            brief = event.get("brief", False)
        if event["e"] in ("claimed", "begun"):
            if event.get("epoch", 1) != stored.epoch:
                return None
            if unattended:
                return "worker"
            return "turn" if brief and all(map(keeping.may_be_cut_short, view(stored).open)) else "caller"
    return None


def _time_for_attempts(runtime: BaseRuntime, stored: Stored) -> float | None:
    """How long to wait for the attempts that the holder has in flight. None if it has none."""
    times = []
    for leg in view(stored).open:
        if any(it.ended is None and it.epoch == stored.epoch for it in leg.attempts):
            contract = runtime.contracts.get(leg.op.effect)
            action = contract.action(leg.kind) if contract else None
            times.append(action.wait + (action.timeout or 0.0) if action else 0.0)
    return max(times, default=None)


def _take_over(runtime: BaseRuntime, claimed: Stored) -> Execution:
    execution = Execution.take_over(runtime, claimed)
    if (execution.saga.suspended or execution.saga.abort_reason) and not execution.saga.decided:
        try:
            with execution.lock:
                execution.plan()  # its timeout holds whether or not a worker was there to see it pass
        except BaseException:
            execution.abandon()
            raise
    return execution


def _claim(runtime: BaseRuntime, id: str, instead_of: Stored | None) -> Procedure[Stored | None]:
    """A claim goes on in its thread if its caller is cancelled. The lease is then released, not left to expire."""
    lock, claimed, wanted = threading.Lock(), None, True

    def claim() -> Stored | None:
        nonlocal claimed
        with lock:
            if wanted:
                claimed = runtime.store.claim(id, runtime.lease, instead_of)
            return claimed

    def give_back() -> Procedure[None]:
        if taken := (yield Query(claim)):
            yield from settle.release(Execution.take_over(runtime, taken))

    try:
        result: Stored | None = yield Query(claim)
    except (GeneratorExit, Exception):
        raise
    except BaseException:
        wanted = False
        yield Spawn(give_back(), elsewhere=True)
        raise
    return result
