"""The sagas of one turn, and the lease on the last of them.

The lease is held only while calls are in flight, and the saga is suspended between them. So a pause, an error in the
framework or a move to another replica needs nothing from this process.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import INBOX_POLL, Execution
from .._engine.core.loading import refuse_closed, refuse_erased, refuse_pruned
from .._engine.core.steps import Pause, Procedure, Signal, WouldBlock
from .._engine.session import lifecycle
from .._engine.session.state import Session
from .._errors import Aborted, Busy, Unsettled
from .._rules import answer_gate, labels
from .._rules.events import SagaOptions
from . import conversation

T = TypeVar("T")


class TurnSagas:
    def __init__(self, runtime: BaseRuntime, chat: str, name: str, options: SagaOptions, idle: float) -> None:
        self.runtime, self.chat, self.prefix = runtime, chat, f"{chat}{conversation.part(name)}/"
        self.options, self.idle = options | {"resume_within": idle}, idle
        self.ours: list[Execution] = []  # this turn's sagas, as last seen
        self.earlier: list[Execution] = []  # those of other turns, with this actor or none
        self.foreign: list[Execution] = []  # those of other actors' turns, which this one is told nothing about
        self._gaps = False  # some of the chat's sagas cannot be read
        self.loaded = False
        self.lock, self._changed = threading.Lock(), Signal()
        self._session: Session | None = None
        self._users, self._switching = 0, False

    @property
    def everything(self) -> list[Execution]:
        return [*self.earlier, *self.ours]

    @property
    def undecided(self) -> Execution | None:
        return self.ours[-1] if self.ours and not self.ours[-1].saga.decided else None

    def reload(self) -> Procedure[None]:
        found, more, self._gaps = yield from conversation.load(self.runtime, self.chat, self.prefix)
        if more:  # an old turn that is run again may not be among them
            ours, _, _ = yield from conversation.load(self.runtime, self.prefix, self.prefix)
        else:
            ours = [execution for execution in found if execution.saga.id.startswith(self.prefix)]
        actor = self.options.get("actor")
        for execution in ours:
            lifecycle.check_party(self.runtime, execution.saga, self.options)
            refuse_pruned(execution.saga)
            refuse_erased(execution.saga)
            refuse_closed(execution.saga)
        self.ours = sorted(ours, key=self._number)
        rest = [execution for execution in found if not execution.saga.id.startswith(self.prefix)]
        self.earlier = [execution for execution in rest if execution.saga.actor in (None, actor)]
        self.foreign = [execution for execution in rest if execution.saga.actor not in (None, actor)]
        self.loaded = True

    def begin(self) -> Procedure[None]:
        """Load the sagas. If this turn is new, abort those of earlier turns that never reached the answer gate."""
        yield from self.reload()
        if not self.ours:
            left = [execution for execution in self.earlier if not execution.saga.decided]
            yield from self.decide(left, "the conversation went on without its answer")

    def _number(self, execution: Execution) -> int:
        return int(execution.saga.id.removeprefix(self.prefix))

    def _enter(self) -> Procedure[Session]:
        number = self._number(self.ours[-1]) + (self.undecided is None) if self.ours else 0
        # Results from the conversation's other sagas are still in the model's context, so their labels carry over.
        shown = {label for execution in (*self.foreign, *self.everything) for label in labels.met(execution.saga)}
        if self.undecided is None:
            shown |= yield from conversation.labels_left(self.runtime, self.chat, gaps=self._gaps)
        options = self.options | {"shown": sorted(shown)} if shown else self.options
        return (yield from lifecycle.enter(self.runtime, f"{self.prefix}{number}", options, from_the_top=False))

    def exclusively(self, procedure: Procedure[T]) -> Procedure[T]:
        """Run a procedure while no call is in flight."""
        result: T = yield from self._when_free(procedure, share=False)
        return result

    def holding(self, work: Callable[[Session], Procedure[T]]) -> Procedure[T]:
        """Own the current saga for some work, together with the calls that are in flight. The last one suspends it."""
        session: Session = yield from self._when_free(self._own(), share=True)
        try:
            result = yield from work(session)
        except GeneratorExit:
            session.execution.collected()
            raise
        except BaseException as error:
            yield from self._release_hold(error)
            raise
        yield from self._release_hold(None)
        return result

    def suspend_again(self) -> Procedure[None]:
        """Give the saga, if there is one, `idle` from now."""
        if self.undecided:
            yield from self._when_free(self._own(), share=True)
            yield from self._release_hold(None)

    def _when_free(self, procedure: Procedure[Any], *, share: bool) -> Procedure[Any]:
        while True:
            with self.lock:
                seen = self._changed.count
                if share and self._session and not self._switching:
                    self._users += 1
                    return self._session
                if not (self._switching or self._users):
                    self._switching = True
                    break
            try:
                yield Pause(INBOX_POLL, self._changed, seen, on_others=True)
            except WouldBlock as cure:
                raise Busy(f"turn {self.prefix!r} has a call in flight, and is unchanged. {cure}") from cure
        try:
            return (yield from procedure)
        finally:
            self._switched()

    def _switched(self) -> None:
        with self.lock:
            self._switching = False
            self._changed.fire()

    def _own(self) -> Procedure[Session]:
        others = [execution.saga for execution in self.everything if execution is not self.undecided]
        stale = not self.undecided or any(map(answer_gate.is_unfinished, others))
        while True:
            if stale:
                yield from self.begin()
            stale = True
            with suppress(Aborted, Unsettled):  # it ran out of time meanwhile
                session = yield from self._enter()
                if not session.replaying:
                    current = session.execution
                    self.ours = [*(it for it in self.ours if it.saga.id != current.saga.id), current]
                    self._session, self._users = session, 1
                    return session
                session.commit_within = 0.0  # another replica has decided it, so only release the lease
                yield from lifecycle.leave(session, None)

    def _release_hold(self, error: BaseException | None) -> Procedure[None]:
        with self.lock:
            self._users -= 1
            if self._users or self._session is None:
                return
            session, self._session, self._switching = self._session, None, True
        try:
            session.suspend = self.idle
            with suppress(Aborted, Unsettled):
                if session.execution.owned:
                    yield from lifecycle.leave(session, error)
        finally:
            self._switched()

    def decide(self, executions: list[Execution], abort_because: str | None) -> Procedure[None]:
        """Commit or abort these sagas. One that another process owns is left to that process."""
        for execution in executions:
            try:
                yield from lifecycle.decide(self.runtime, execution.saga.id, abort_because)
            except (Aborted, Unsettled, Busy) as error:
                if isinstance(error.__cause__, WouldBlock):
                    raise
        if executions:
            yield from self.reload()

    def leave_a_record(self) -> Procedure[None]:
        """Give a turn that made no call an empty saga."""
        with suppress(Aborted, Unsettled):
            yield from lifecycle.leave((yield from self._enter()), None)
        yield from self.reload()
