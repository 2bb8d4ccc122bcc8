"""A turn keeps its saga in memory between calls, and leaves it free for whoever asks.

Between calls the saga is suspended and released, like any that waits to be resumed. The next call does not claim it
and read it again. It goes on from memory, and its first write takes the lease back under the same epoch. The journal
refuses that write if anyone has claimed the saga or posted to it meanwhile: see `Trial`.

The release rides in the write that ends a call. If the call needs no such write, the release waits a moment, since the
next call may follow at once. To cover that moment the lease is marked `brief`, and a caller may take it from an owner
that has gone silent: see `claiming.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..._rules.events import Begun, JournalEvent
from ..._rules.resolution import can_be_found_again
from ..._rules.state import Leg
from ..._rules.transitions import SETTLED
from ...stores.errors import StoreError
from ...stores.journal import Journal
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution, Ownership, _current_task
from ..core.steps import Flush, Procedure, Spawn
from .state import Session

T = TypeVar("T")

BRIEF = 0.25  # seconds without a write, after which an owner ends a brief lease, or makes it an ordinary one
SILENCE = 1.0  # seconds without a write, after which a caller may take a brief lease


def may_be_cut_short(leg: Leg) -> bool:
    """Whether nothing rests on when an attempt ended, so that its lease need not be waited out."""
    return can_be_found_again(leg) and leg.settles_within is None


def is_written(journal: Journal) -> bool:
    return journal.durable >= journal.appended


class Ousted(Exception):
    """A trial has failed. Nothing was sent, and nobody was answered."""


class Trial:
    """An owner works from memory, and only its next write will show whether the saga is still as it remembers."""

    def __init__(self, execution: Execution, durable: int) -> None:
        self.execution = execution
        self.undo: Callable[[], None] | None = None  # takes back what the work has noted outside the saga
        self._durable = durable
        self._waiting: list[Callable[[], None]] = []

    @property
    def passed(self) -> bool:
        return self.execution.journal.durable > self._durable

    def then(self, callback: Callable[[], None]) -> None:
        if self.passed:
            callback()
        else:
            self._waiting.append(callback)

    def run(self, procedure: Procedure[T]) -> Procedure[T]:
        """Put a flush before the procedure's first other step, and before its end. Raises `Ousted` if that is refused.

        What it spawns must begin with a flush of its own. After an interruption, a refusal is only a lost lease.
        """
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        is_open = True
        while True:
            try:
                step = resume(answer)
            except StopIteration as stop:
                if is_open:
                    yield from self._judge(procedure)
                return stop.value  # type: ignore[no-any-return]
            try:
                if is_open and type(step) is not Spawn:
                    yield from self._judge(procedure)
                    is_open, answer = False, None if type(step) is Flush else (yield step)
                else:
                    answer = yield step
                resume = procedure.send
            except (GeneratorExit, Ousted):
                procedure.close()
                raise
            except BaseException as error:
                is_open, resume, answer = False, procedure.throw, error

    def _judge(self, procedure: Procedure[Any]) -> Procedure[None]:
        try:
            yield Flush(self.execution.journal)
        except StoreError as error:
            self.execution.abandon(error)
            raise
        if not self.passed:
            procedure.close()
            self.execution.abandon()
            if not self._durable:
                self.execution.runtime.variables.drop(self.execution.saga.uid)
            if self.undo:
                self.undo()
            raise Ousted
        while self._waiting:
            self._waiting.pop(0)()


class Kept:
    """A session that may outlive its calls. It does while its saga is quiet: it waits for nothing but the next call."""

    def __init__(self, session: Session) -> None:
        self.session, self.execution, self.id = session, session.execution, session.execution.saga.id
        self.is_spoilt = False  # a call has raised, so a new session would differ from this one
        self._steady = self.execution.runtime.store.clock.machine.steady
        self._is_brief = self._has_released = False
        self._idle_since: float | None = None  # while its release waits
        self._suspend = 0.0
        saga = self.execution.saga
        self._ops, self._withdrawals = len(saga.ops), saga.gate.withdrawals  # when it was last found quiet
        self._writes, self._wrote_after, self._looked = 0, 0.0, 0.0

    @classmethod
    def begin(cls, runtime: BaseRuntime, id: str, begun: Begun) -> tuple[Kept, Trial]:
        """Begin a saga in memory. Its first write takes the id."""
        if runtime.release_after and not begun.get("alone"):
            begun["brief"] = True
        execution = Execution.begin(runtime, id, begun)
        execution.variables.capture(None)
        kept = cls(Session(execution, from_the_top=False))
        if begun.get("brief"):
            kept._make_brief()
        return kept, Trial(execution, 0)

    def _make_brief(self) -> None:
        self._is_brief = True
        self._wrote_after = self._looked = self._steady()
        self.execution.runtime.kept[self.execution.saga.uid] = self

    def suspend(self, seconds: float) -> bool:
        """No call is in flight. Put the release in the next write, and return True, unless the saga is not quiet."""
        with self.execution.lock:
            if not self._is_quiet():
                return False
            self._ops, self.execution.task = len(self.execution.saga.ops), None
            self._release(seconds)
            return True

    def wait(self, seconds: float) -> bool:
        """As `suspend`, but the release waits for the heartbeat. False if it must not."""
        execution = self.execution
        saga = execution.saga
        with execution.lock:
            if not self._is_brief or execution.unflushed or saga.gate.wanted or execution.runtime.lacks_heartbeat:
                return False
            for op in saga.ops[self._ops :]:
                if not may_be_cut_short(op.do):
                    return False
            if not (self._is_quiet() and self._is_recent(now := self._steady())):
                return False
            self._ops, self._suspend, self._idle_since, execution.task = len(saga.ops), seconds, now, None
            return True

    def _is_quiet(self) -> bool:
        execution = self.execution
        saga, runtime = execution.saga, execution.runtime
        for op in saga.ops[self._ops :]:
            if op.joined or op.unresolved or op.discarded or (saga.alone and not op.read_only):
                return False
        return execution.may_record and not (
            self.is_spoilt
            or saga.decided
            or saga.abort_reason
            or saga.open
            or saga.awaiting_admission
            or saga.needs_attention
            or saga.approvals
            or saga.joins
            or saga.branches
            or saga.gate.withdrawals != self._withdrawals  # it may have locks to give up
            or (saga.alone and saga.missing.all)
            or (runtime.on_event and saga.announced < len(saga.news))
            or runtime.routes
            or execution.has_unread
            or execution.unattended
            or execution.tasks
        )

    def _is_recent(self, now: float) -> bool:
        """Whether the last write is so recent that nobody can have taken the saga."""
        journal = self.execution.journal
        if journal.durable != self._writes:
            self._writes, self._wrote_after = journal.durable, self._looked
        self._looked = now
        return now - self._wrote_after < min(BRIEF, journal.lease / 4)

    def _release(self, suspend: float) -> None:
        """It keeps its locks, and is next due when it times out."""
        execution, self._idle_since, self._is_brief = self.execution, None, False
        if execution.may_record:
            execution.record({"e": "released", "suspend": suspend})
            execution.journal.release_lease(execution.saga.abandon_at, None)
            execution.ownership, self._has_released = Ownership.RELEASED, True

    def release(self) -> None:
        """If its release is waiting, put it in the next write."""
        with self.execution.lock:
            if self._idle_since is not None:
                self._release(self._suspend - (self._steady() - self._idle_since))

    def write_release(self) -> Procedure[None]:
        """Unless a call is in flight, the journal then has the saga as suspended, or has refused that."""
        self.release()
        execution = self.execution
        if execution.ownership is Ownership.RELEASED and not is_written(execution.journal):
            yield Flush(execution.journal)
            self._tidy()

    def flush(self) -> Procedure[None]:
        yield from self.execution.flush()
        self._tidy()

    def _tidy(self) -> None:
        """Once its release is written or refused, the heartbeat has no more to do with it."""
        execution = self.execution
        runtime, saga = execution.runtime, execution.saga
        with execution.lock:
            if execution.journal.fenced:
                execution.abandon()
            elif execution.ownership is not Ownership.RELEASED or not is_written(execution.journal):
                return
            execution.forget()
            if runtime.kept.get(saga.uid) is self:
                del runtime.kept[saga.uid]
        if not (saga.decided or execution.lease_lost):
            runtime.wake_worker(0.0 if execution.journal.inbox_size > saga.inbox_read else saga.abandon_at or 0.0)

    def tick(self) -> bool:
        """One heartbeat. Returns whether what is unwritten may wait for the next call."""
        execution = self.execution
        with execution.lock:
            if execution.may_record:  # the last heartbeat may have seen it released, just before it was taken back
                execution.runtime.live.setdefault(execution.saga.uid, execution)
            if self._idle_since is not None:
                now = self._steady()
                if now - self._idle_since < execution.runtime.release_after and self._is_recent(now):
                    return True
                self.release()
            elif execution.may_record and self._is_brief and not execution.saga.decided:
                if self._steady() - self._looked >= BRIEF:
                    self._is_brief = False
                    execution.record({"e": "attended"})
                return False
        self._tidy()
        return False

    def linger(self, suspend: float) -> bool:
        """Change the timeout of a release that is still waiting. False if there is none."""
        with self.execution.lock:
            self._suspend = suspend
            return self._idle_since is not None

    def take_up(self) -> bool:
        """Go on under a lease that has not been released, if that is certain to hold."""
        execution = self.execution
        with execution.lock:
            if self._idle_since is None or execution.has_unread or not execution.may_record:
                return False
            now = self._steady()
            if now - self._idle_since >= self._suspend or not self._is_recent(now):
                return False
            self._idle_since = None
        self._attend()
        return True

    def take_back(self) -> Trial | None:
        """Go on with a saga whose release is written, unless it is known to have changed or timed out."""
        execution = self.execution
        runtime, saga, journal = execution.runtime, execution.saga, execution.journal
        with execution.lock:
            if not (self._has_released and _is_at_rest(execution) and execution.now() < (saga.abandon_at or 0.0)):
                return None
            if runtime.live.setdefault(saga.uid, execution) is not execution:
                return None
            journal.held, journal.inbox_checked, execution.ownership = True, execution.now(), Ownership.OWNED
            trial, self._has_released = Trial(execution, journal.durable), False
            if runtime.release_after:
                self._make_brief()
            execution.record({"e": "attended", "brief": True} if self._is_brief else {"e": "attended"})
        runtime.ensure_heartbeat()
        self._attend()
        return trial

    def _attend(self) -> None:
        self.execution.variables.capture(None)
        self.execution.task = _current_task()


def _is_at_rest(execution: Execution) -> bool:
    """Whether it has released its saga, and knows of nothing that has happened to it since."""
    journal = execution.journal
    is_released = execution.ownership is Ownership.RELEASED and is_written(journal) and not journal.fenced
    return is_released and not execution.has_unread and journal.inbox_size <= execution.saga.inbox_read


def add(additions: Sequence[tuple[Execution, list[JournalEvent]]]) -> Procedure[None]:
    """Journal events that need no lease. They are posted, unless this process has just settled their saga."""
    written = []
    for execution, events in additions:
        with execution.lock:
            if _is_at_rest(execution) and execution.saga.state in SETTLED and execution.journal.due is None:
                execution.ownership = Ownership.OWNED
                for event in events:
                    execution.record(event)
                execution.journal.release_lease(None, None)
                execution.ownership = Ownership.RELEASED
                written.append(execution)
    for execution in written[1:]:
        execution.runtime.start_flush(execution.journal)
    for execution in written:
        if not is_written(execution.journal):
            yield Flush(execution.journal)
    done = {execution for execution in written if is_written(execution.journal)}
    for execution, events in additions:
        if execution not in done:
            yield from execution.runtime.post(execution.saga.uid, events)
