"""The lease on the last of a turn's sagas, which its calls share.

The saga is suspended between calls, so a pause, an error in the framework or a move to another replica needs nothing
from this process. While nobody else touches it, it is [kept](../_engine/session/keeping.py) and not read again.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import INBOX_POLL, Execution, Ownership
from .._engine.core.steps import Flush, Pause, Procedure, Query, Signal, WouldBlock
from .._engine.dispatch import settle
from .._engine.session import keeping, lifecycle
from .._engine.session.keeping import Kept, Ousted, Trial
from .._engine.session.state import Session
from .._errors import Aborted, Busy, Unsettled
from .._rules import answer_gate, status
from .._rules.events import SagaOptions
from .._rules.transitions import SETTLED
from ..effects.outcomes import SagaError
from .known_sagas import KnownSagas

T = TypeVar("T")


class TurnSagas(KnownSagas):
    def __init__(self, runtime: BaseRuntime, chat: str, name: str, options: SagaOptions, idle: float) -> None:
        super().__init__(runtime, chat, name, options | {"resume_within": idle})
        self.idle = idle
        self._changed = Signal()
        self._session: Session | None = None
        self._users, self._switching = 0, False
        self._kept: Kept | None = None
        self.trial: Trial | None = None  # while a call goes on from memory, and no other can join it
        self._process = os.getpid()

    @property
    def is_taken(self) -> bool:
        """Whether the code of an effect that is running now could add no call to the plan."""
        return self._session is None or not self.atomic

    def let_go(self) -> Procedure[None]:
        """Leave nothing unwritten that whoever reads the saga next would miss."""
        if self._kept:
            yield from self._kept.write_release()
        if (last := self.last) and not (keeping.is_written(last.journal) or last.journal.fenced):
            yield Flush(last.journal)

    def reload(self) -> Procedure[None]:
        yield from self.let_go()
        yield from super().reload()
        if self._kept and self._kept.execution is not self.undecided:
            self._kept = None

    def begin(self) -> Procedure[None]:
        """Load the sagas. If this turn is new, abort those of earlier turns that never reached the answer gate."""
        yield from self.reload()
        if not self.ours:
            left = [execution for execution in self.earlier if not execution.saga.decided]
            done = [execution for execution in left if status.stands_alone(execution.saga)]
            yield from self.decide(done, None)
            yield from self.decide([it for it in left if it not in done], "the conversation went on without its answer")

    def _enter(self) -> Procedure[Session]:
        self._unload_outer()
        id, options = yield from self._next()
        return (yield from lifecycle.enter(self.runtime, id, options, from_the_top=False))

    def exclusively(self, procedure: Procedure[T]) -> Procedure[T]:
        """Run a procedure while no call is in flight."""
        yield from self._wait(share=False)
        try:
            return (yield from procedure)
        finally:
            self._switched()

    def holding(self, work: Callable[[Session], Procedure[T]]) -> Procedure[T]:
        """Own the current saga for some work, together with the calls that are in flight. The last one suspends it.

        The work is begun again if it went on from memory, and that was out of date.
        """
        session, trial, may_try = self._take_up() or (yield from self._wait(share=True)), None, True
        while True:
            if session is None:
                session = yield from self._own(may_try=may_try)
                if trial := self.trial:
                    trial.then(self._switched)
                else:
                    self._switched()
            try:
                result = yield from self._tried(trial, work(session))
            except Ousted:
                session, may_try, self._session, self._users = None, False, None, 0
                continue
            except GeneratorExit:
                session.execution.collected()
                raise
            except BaseException as error:
                yield from self._release_hold(error)
                raise
            if not self._set_down(session):
                yield from self._release_hold(None)
            return result

    def _take_up(self) -> Session | None:
        """The way in for a call that follows another at once."""
        with self.lock:
            kept = self._kept
            if kept and not (self._switching or self._users or self._outer or self._is_stale()) and kept.take_up():
                self._session, self._users = kept.session, 1
                return kept.session
            return None

    def _set_down(self, session: Session) -> bool:
        """The way out for the last call in flight, if its release can wait."""
        with self.lock:
            kept = self._kept if self._users == 1 and self._session is session and not self._switching else None
            if not (kept and kept.wait(self.idle)):
                return False
            self._session, self._users = None, 0
            self._changed.fire()
            return True

    def _tried(self, trial: Trial | None, procedure: Procedure[T]) -> Procedure[T]:
        return procedure if trial is None else self._on_trial(trial, procedure)

    def _on_trial(self, trial: Trial, procedure: Procedure[T]) -> Procedure[T]:
        try:
            return (yield from trial.run(procedure))
        finally:
            if not trial.passed:
                self.loaded = False

    def durably(self, session: Session, procedure: Procedure[T]) -> Procedure[T]:
        """What a model is told of, such as a withdrawal, is in the journal first. The lease may be lost at any time."""

        def run() -> Procedure[T]:
            result = yield from procedure
            if session.execution.unflushed:
                with self.lock:  # if no other call is in flight, the release goes in the same write
                    kept = self._kept if self._users == 1 and self._session is session else None
                    if kept and kept.suspend(self.idle):
                        self._session = None
                yield from kept.flush() if kept else session.execution.flush()
            return result

        return lifecycle.guarded(session.execution, run())

    def alone(self, work: Callable[[Session], Procedure[T]]) -> Procedure[T]:
        """Do some work in a saga that is then committed, however the work ends."""

        def run(may_try: bool = True) -> Procedure[T]:
            session = yield from self._take(may_try=may_try)
            self._kept = None
            try:
                result = yield from self._tried(self.trial, commit(session))
            except Ousted:
                return (yield from run(may_try=False))
            except BaseException:
                self.loaded = False  # an abort that it began here may have lost to another process's commit
                raise
            if session.execution.lease_lost:  # what it made of the commit may not be what the journal has
                yield from self.reload()
            return result

        def commit(session: Session) -> Procedure[T]:
            try:
                result = yield from work(session)
            except GeneratorExit:
                session.execution.collected()
                raise
            except BaseException as error:
                with suppress(SagaError):
                    yield from _commit(session, error)
                raise
            yield from _commit(session, None)
            return result

        return self.exclusively(run())

    def commit_kept(self) -> Procedure[str | None]:
        """Commit the saga without reading it, if it is kept and none before it is unsettled. Returns its uid if so."""
        if not self._kept or any(it.saga.state not in SETTLED for it in self.own[:-1]):
            return None
        session, self._kept = (yield from self._go_on()), None
        if session is None:
            return None
        execution, saga = session.execution, session.execution.saga

        def commit() -> Procedure[None]:
            if self.trial and saga.isolation.has_lock_rows and (saga.deferred or saga.isolation.reads or saga.checks):
                yield from lifecycle.guarded(execution, settle.owning(execution, execution.flush()))  # to use its locks
            yield from lifecycle.decide_owned(execution, None)

        try:
            yield from _if_free(self._tried(self.trial, commit()))
        except Ousted:
            return None
        finally:
            self.trial = None
        return None if execution.lease_lost else saga.uid

    def amend(self, execution: Execution, change: Callable[[Execution], None]) -> Procedure[Execution]:
        """Change a closed saga, and take it as far as it then goes without a person. Returns it as it now is."""

        def run(owned: Execution) -> Procedure[None]:
            with owned.lock:
                change(owned)
            waits = status.awaiting_approval(owned.saga, owned.now())
            yield from owned.release_lease() if waits else settle.conclude(owned)

        runtime, id = execution.runtime, execution.saga.id
        with suppress(Aborted, Unsettled, Busy):
            owned = yield from lifecycle.acquire(runtime, id)
            if owned.owned:
                yield from lifecycle.guarded(owned, settle.owning(owned, run(owned)))
        now = Execution.read_only(runtime, (yield Query(partial(runtime.store.load, id))))
        self._replace(now)
        return now

    def suspend_again(self, *, at_once: bool) -> Procedure[None]:
        """Give the saga, if there is one, `idle` from now."""

        def suspend(session: Session) -> Procedure[None]:
            session.execution.record({"e": "attended"}, urgent=True)
            yield from ()

        if self.undecided and (at_once or not (self._kept and self._kept.linger(self.idle))):
            with suppress(Aborted, Unsettled):
                yield from self.holding(lambda session: self.durably(session, suspend(session)))

    def _wait(self, *, share: bool) -> Procedure[Session | None]:
        """Join the calls in flight; or, with None, wait until there are none, and keep others out until `_switched`."""
        if self._process != os.getpid():
            self._after_fork()
        while True:
            with self.lock:
                seen = self._changed.count
                if share and self._session and not self._switching:
                    self._users += 1
                    return self._session
                if not (self._switching or self._users):
                    self._switching = True
                    return None
            try:
                yield Pause(INBOX_POLL, self._changed, seen, on_others=True)
            except WouldBlock as cure:
                raise Busy(f"turn {self.prefix!r} has a call in flight, and is unchanged. {cure}") from cure

    def _after_fork(self) -> None:
        """The parent may write under the same epoch, so a child must claim what it wants to change."""
        for execution in self.everything:
            if execution.ownership is Ownership.RELEASED:
                execution.disown_after_fork()
        self._process, self._kept, self.loaded = os.getpid(), None, False

    def _switched(self) -> None:
        with self.lock:
            self._switching, self.trial = False, None
            self._changed.fire()

    def _own(self, *, may_try: bool) -> Procedure[Session]:
        try:
            self._session = session = yield from self._take(may_try=may_try)
        except BaseException:
            self._switched()
            raise
        self._users = 1
        return session

    def _is_stale(self) -> bool:
        """Whether a call must read the chat first."""
        if not self.loaded or self._others().is_unfinished:
            return True
        last = self._kept.execution if self._kept else self.last
        if last is None:  # another turn may have acted since this one's news
            return True
        return last.saga.decided and (self.atomic or answer_gate.is_unfinished(last.saga))

    def _take(self, *, may_try: bool) -> Procedure[Session]:
        """With `may_try`, it may go on from memory. It then sets `trial`, unless it still has the lease."""
        self.trial = None
        if self._is_stale():
            yield from self.begin()
        if may_try and (session := (yield from self._go_on())):
            return session
        self._kept = None
        if may_try and self.undecided is None:
            return (yield from self._begin_unwritten())
        while True:
            with suppress(Aborted, Unsettled):  # it ran out of time meanwhile
                session = yield from self._enter()
                current = session.execution
                if session.replaying:
                    session.commit_within = 0.0  # another replica has decided it, so only release the lease
                elif not (current.saga.alone and (current.saga.missing.all or any(answer_gate.writes(current.saga)))):
                    self._make_current(Kept(session))
                    return session
                yield from lifecycle.leave(session, None)  # a write that stands alone was left uncommitted
            yield from self.begin()

    def _go_on(self) -> Procedure[Session | None]:
        kept = self._kept
        if kept is None:
            return None
        self._unload_outer()
        if not kept.take_up():
            yield from kept.write_release()
            self.trial = kept.take_back()
            if self.trial is None:
                return None
        return kept.session

    def _begin_unwritten(self) -> Procedure[Session]:
        """A new saga's first write has its first call in it, and is refused if the id is taken."""
        self._unload_outer()
        id, options = yield from self._next()
        kept, self.trial = Kept.begin(self.runtime, id, lifecycle.beginning(self.runtime, options))
        self._make_current(kept)
        return kept.session

    def _make_current(self, kept: Kept) -> None:
        self._kept = kept
        self._put_last(kept.execution)

    def _release_hold(self, error: BaseException | None) -> Procedure[None]:
        with self.lock:
            self._users -= 1
            if error and self._kept:
                self._kept.is_spoilt = True
            if self._users:
                return
            session, self._session, self._switching = self._session, None, True
        try:
            if session and session.execution.owned:
                yield from self._suspend(session, error)
        except (Aborted, Unsettled):
            pass
        finally:
            self._switched()

    def _suspend(self, session: Session, error: BaseException | None) -> Procedure[None]:
        if self._kept and self._kept.suspend(self.idle):
            return lifecycle.guarded(session.execution, self._kept.flush())
        self._kept, session.suspend = None, self.idle
        return lifecycle.leave(session, error)

    def decide(self, executions: list[Execution], abort_because: str | None) -> Procedure[None]:
        """Commit or abort these sagas. One that another process owns is left to that process."""
        for execution in executions:
            yield from _if_free(lifecycle.decide(execution.runtime, execution.saga.id, abort_because))
        if executions:
            yield from self.reload()

    def leave_a_record(self) -> Procedure[None]:
        """Give a turn that made no call an empty saga."""
        with suppress(Aborted, Unsettled):
            yield from lifecycle.leave((yield from self._enter()), None)
        yield from self.reload()


def _if_free(deciding: Procedure[object]) -> Procedure[None]:
    try:
        yield from deciding
    except (Aborted, Unsettled, Busy) as error:
        if isinstance(error.__cause__, WouldBlock):
            raise


def _commit(session: Session, error: BaseException | None) -> Procedure[None]:
    """Its call has had its wait, and the gate waits for a person. What a caller who is gone staged is dropped."""
    saga = session.execution.saga
    if error or saga.open or saga.approvals:
        session.commit_within = lifecycle.COMMIT_WITHIN
    unsent = any(op.state == "staged" for op in saga.deferred)
    with suppress(Aborted, Unsettled):
        if session.execution.owned:
            yield from lifecycle.leave(session, error if unsent else None)
