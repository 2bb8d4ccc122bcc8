"""The sagas of one turn, and owning the last of them.

It is owned only while calls are in flight, and suspended between them. So a pause, an error in the framework or a move
to another replica needs nothing from this process.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any, TypeVar

from .._errors import Aborted, Busy, Unsettled
from .._rules import gate, order
from .._rules.state import Event
from . import conversation, lifecycle
from .host import Host, refuse_erased, refuse_pruned
from .ownership import MAIL_POLL, Run
from .session import Session
from .steps import Pause, Procedure, Signal

T = TypeVar("T")


class Rounds:
    def __init__(self, host: Host, chat: str, name: str, options: Event, idle: float) -> None:
        self.host, self.chat, self.prefix = host, chat, f"{chat}{conversation.part(name)}/"
        self.options, self.idle = options | {"resume_within": idle}, idle
        self.ours: list[Run] = []  # this turn's sagas, as last seen
        self.earlier: list[Run] = []  # those of other turns
        self.looked = False
        self.lock, self._changed = threading.Lock(), Signal()
        self._session: Session | None = None
        self._users, self._switching = 0, False

    @property
    def everything(self) -> list[Run]:
        return [*self.earlier, *self.ours]

    @property
    def undecided(self) -> Run | None:
        return self.ours[-1] if self.ours and not self.ours[-1].saga.decided else None

    def look(self) -> Procedure[None]:
        found = yield from conversation.load(self.host, self.chat, self.prefix)
        if len(found) == conversation.REMEMBERED:  # an old turn that is run again may not be among them
            ours = yield from conversation.load(self.host, self.prefix, self.prefix)
        else:
            ours = [run for run in found if run.saga.id.startswith(self.prefix)]
        for run in ours:
            refuse_pruned(run.saga)
            refuse_erased(run.saga)
        self.ours = sorted(ours, key=self._number)
        self.earlier = [run for run in found if not run.saga.id.startswith(self.prefix)]
        self.looked = True

    def begin(self) -> Procedure[None]:
        """Look, and if this turn is new, end the earlier ones that never came to their gate."""
        yield from self.look()
        if not self.ours:
            left = [run for run in self.earlier if not run.saga.decided]
            yield from self.decide(left, "the conversation went on without its answer")

    def _number(self, run: Run) -> int:
        return int(run.saga.id.removeprefix(self.prefix))

    def _enter(self) -> Procedure[Session]:
        number = self._number(self.ours[-1]) + (self.undecided is None) if self.ours else 0
        shown = {label for run in self.everything for label in order.labels_met(run.saga)}  # the model still has them
        options = self.options | {"shown": sorted(shown)} if shown else self.options
        return lifecycle.enter(self.host, f"{self.prefix}{number}", options, from_the_top=False)

    def exclusively(self, procedure: Procedure[T]) -> Procedure[T]:
        """Run a procedure while no call is in flight."""
        result: T = yield from self._in_turn(procedure, share=False)
        return result

    def hold(self) -> Procedure[Session]:
        """Own the current saga until `let_go`, together with the calls that are in flight."""
        session: Session = yield from self._in_turn(self._own(), share=True)
        return session

    def _in_turn(self, procedure: Procedure[Any], *, share: bool) -> Procedure[Any]:
        while True:
            with self.lock:
                seen = self._changed.count
                if share and self._session and not self._switching:
                    self._users += 1
                    return self._session
                if not (self._switching or self._users):
                    self._switching = True
                    break
            yield Pause(MAIL_POLL, self._changed, seen)
        try:
            return (yield from procedure)
        finally:
            self._switched()

    def _switched(self) -> None:
        with self.lock:
            self._switching = False
            self._changed.fire()

    def _own(self) -> Procedure[Session]:
        others = [run.saga for run in self.everything if run is not self.undecided]
        stale = not self.undecided or any(map(gate.is_unfinished, others))
        while True:
            if stale:
                yield from self.begin()
            stale = True
            with suppress(Aborted, Unsettled):  # it ran out of time meanwhile
                session = yield from self._enter()
                if not session.replaying:
                    self.ours = [*(run for run in self.ours if run.saga.id != session.run.saga.id), session.run]
                    self._session, self._users = session, 1
                    return session
                session.commit_within = 0.0  # another replica has decided it, so only let go
                yield from lifecycle.leave(session, None)

    def let_go(self) -> Procedure[None]:
        with self.lock:
            self._users -= 1
            if self._users or self._session is None:
                return
            session, self._session, self._switching = self._session, None, True
        try:
            session.suspend = self.idle
            with suppress(Aborted, Unsettled):
                if not session.run.closed:
                    yield from lifecycle.leave(session, None)
        finally:
            self._switched()

    def decide(self, runs: list[Run], abort_because: str | None) -> Procedure[None]:
        """Commit or abort these sagas. If another process has one, that carries on."""
        for run in runs:
            with suppress(Aborted, Unsettled, Busy):
                yield from lifecycle.decide(self.host, run.saga.id, abort_because)
        if runs:
            yield from self.look()

    def leave_a_record(self) -> Procedure[None]:
        """Give a turn that made no call an empty saga."""
        with suppress(Aborted, Unsettled):
            yield from lifecycle.leave((yield from self._enter()), None)
        yield from self.look()
