"""The sagas of one turn, and the lease on the last of them.

The lease is held only while calls are in flight, and the saga is suspended between them. So a pause, an error in the
framework or a move to another replica needs nothing from this process.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import INBOX_POLL, Execution
from .._engine.core.loading import refuse_closed, refuse_erased, refuse_pruned
from .._engine.core.steps import Pause, Procedure, Query, Signal, WouldBlock
from .._engine.dispatch import settle
from .._engine.session import lifecycle
from .._engine.session.state import Session
from .._errors import Aborted, Busy, Unsettled
from .._rules import answer_gate, chats, labels, status
from .._rules.events import SagaOptions
from ..effects.outcomes import SagaError
from . import conversation
from .conversation import History

T = TypeVar("T")


class TurnSagas:
    def __init__(self, runtime: BaseRuntime, chat: str, name: str, options: SagaOptions, idle: float) -> None:
        self.runtime, self.chat, self._name = runtime, chat, conversation.part(name)
        self.options, self.idle = options | {"resume_within": idle}, idle
        self.history: History | None = None  # of a chat that has no id, until it has been looked for
        self.ours: list[Execution] = []  # this turn's sagas as last seen, with those of its sub-agents
        self.earlier: list[Execution] = []  # those of other turns, with this actor or none
        self.around: list[Execution] = []  # for a sub-agent's own plan: all those, which the outer gate judges by
        self.foreign: list[Execution] = []  # those of other actors' turns, which this one is told nothing about
        self.lookalikes: list[Execution] = []  # likewise, those of chats that a history with no ids could be of
        self.effects_by_tool: Mapping[str, str] = {}  # the names that the calling model has for effects
        self._outer: TurnSagas | None = None
        self._nested: list[TurnSagas] = []
        self._gaps = False  # some of the chat's sagas cannot be read
        self.loaded = False
        self.lock, self._changed = threading.Lock(), Signal()
        self._session: Session | None = None
        self._users, self._switching = 0, False

    @property
    def prefix(self) -> str:
        return f"{self.chat}{self._name}/"

    @property
    def atomic(self) -> bool:
        return not self.options.get("alone")

    @property
    def everything(self) -> list[Execution]:
        return [*self.earlier, *self.ours]

    @property
    def own(self) -> list[Execution]:
        """Those of `ours` that are not a sub-agent's."""
        return [it for it in self.ours if it.saga.id.removeprefix(self.prefix).isdecimal()]

    @property
    def amended(self) -> set[str]:
        """The uids of earlier turns' sagas that this turn has withdrawn a call from."""
        withdrawn = ((it.saga, op) for it in self.earlier for op in it.saga.deferred if op.withdrawn)
        return {saga.uid for saga, op in withdrawn if saga.gate.heard_by.get(op.n) == self.prefix}

    @property
    def undecided(self) -> Execution | None:
        return next((it for it in self.own[-1:] if not it.saga.decided), None)

    @property
    def is_nested(self) -> bool:
        return self._outer is not None

    @property
    def is_taken(self) -> bool:
        """Whether the code of an effect that is running now could add no call to the plan."""
        return self._session is None or not self.atomic

    def adopt(self, inner: TurnSagas) -> None:
        """Make a sub-agent's plan a part of this turn. It has the same name if the turn is run again."""
        with self.lock:
            inner.chat, inner._name, inner.history = self.chat, f"{self._name}/in{len(self._nested)}", None
            self._nested.append(inner)
        inherited = {name: it for name, it in self.options.items() if inner.options.get(name) is None}
        inner.options, inner._outer = cast(SagaOptions, {**inner.options, **inherited}), self

    def reload(self) -> Procedure[None]:
        if self.history:
            yield from self._find_by(self.history)
        found, more, self._gaps = yield from conversation.load(self.runtime, self.chat, self.prefix)
        if more:  # an old turn that is run again, or a long one, may not be among them
            ours, _, _ = yield from conversation.load(self.runtime, self.prefix, self.prefix, chats.ALL)
        else:
            ours = [execution for execution in found if execution.saga.id.startswith(self.prefix)]
        for inner in (it for it in self._nested if it.runtime is not self.runtime):  # its journal may be another
            yield from inner.reload()
            ours = [*(it for it in ours if not it.saga.id.startswith(inner.prefix)), *inner.ours]
        for execution in ours:
            if execution.saga.id.removeprefix(self.prefix).isdecimal():
                lifecycle.check_party(self.runtime, execution.saga, self.options)
            refuse_pruned(execution.saga)
            refuse_erased(execution.saga)
            refuse_closed(execution.saga)
        for saga in (it.saga for it in ours if it.saga.backing_out):
            for op in saga.ops:  # that a later turn heard of its abort tells this turn's model nothing
                if op.void and not (saga.gate.heard_by.get(op.n) or self.prefix).startswith(self.prefix):
                    op.heard = "staged"
        self.ours = sorted(ours, key=self._place)
        rest = [execution for execution in found if not execution.saga.id.startswith(self.prefix)]
        same_actor = [it for it in rest if it.saga.actor in (None, self.options.get("actor"))]
        for op in (op for it in same_actor for op in answer_gate.heard_without_an_answer(it.saga)):
            op.heard = None  # in this copy, so that it is news
        self.earlier, self.around = ([], same_actor) if self._outer else (same_actor, [])
        self.foreign = [execution for execution in rest if execution not in same_actor]
        self.loaded = True

    def _find_by(self, history: History) -> Procedure[None]:
        """A call id shows which chat it is. With none, it may be that of someone else who has said the same."""
        said = history.digests()
        if said:
            self.options["prompts"] = said[-1]
        if history.answered:
            found, _, _ = yield from conversation.load(self.runtime, History.family_of(self.chat), self.prefix)
            found = [
                it
                for it in found
                if it.saga.actor == self.options.get("actor") and it.saga.gate.prompts in (None, *said)
            ]
            known = (it for it in found if not it.saga.gate.call_ids.keys().isdisjoint(history.call_ids))
            if len(named := {chats.prefix_of(it.saga.id) or "" for it in known}) == 1:
                self.chat = named.pop()
            else:
                self.lookalikes = [it for it in found if not it.saga.id.startswith(self.chat)]
        self.history = None

    def begin(self) -> Procedure[None]:
        """Load the sagas. If this turn is new, abort those of earlier turns that never reached the answer gate."""
        yield from self.reload()
        if not self.ours:
            left = [execution for execution in self.earlier if not execution.saga.decided]
            done = [execution for execution in left if status.stands_alone(execution.saga)]
            yield from self.decide(done, None)
            yield from self.decide([it for it in left if it not in done], "the conversation went on without its answer")

    def _place(self, execution: Execution) -> list[tuple[int, str]]:
        """By number, and those of sub-agents last."""
        return [(len(part), part) if part.isdecimal() else (99, part) for part in execution.saga.id.split("/")[2:]]

    def _enter(self) -> Procedure[Session]:
        own, options = self.own, self.options.copy()
        number = int(own[-1].saga.id.removeprefix(self.prefix)) + (self.undecided is None) if own else 0
        others = [it.saga for it in (*self.foreign, *self.around, *self.everything)]
        # Results from the conversation's other sagas are still in the model's context, so their labels carry over.
        shown = {label for saga in others for label in labels.met(saga)}
        if self._outer:
            shown.update(label for it in self._outer.everything for label in labels.met(it.saga))
        if self.undecided is None:
            shown |= yield from conversation.labels_left(self.runtime, self.chat, gaps=self._gaps)
        if shown:
            options["shown"] = sorted(shown)
        if taken := max((saga.numbered_from + len(saga.ops) * bool(saga.deferred) for saga in others), default=0):
            options["numbered_from"] = taken  # the model still has the names of their staged calls
        outer = self._outer
        while outer:
            outer.loaded, outer = False, outer._outer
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

    def alone(self, work: Callable[[Session], Procedure[T]]) -> Procedure[T]:
        """Do some work in a saga that is then committed, however the work ends."""

        def run() -> Procedure[T]:
            session = yield from self._take()
            try:
                result = yield from commit(session)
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
        for known in (self.ours, self.earlier):
            known[:] = [now if it.saga.id == id else it for it in known]
        return now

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
        self._session = session = yield from self._take()
        self._users = 1
        return session

    def _take(self) -> Procedure[Session]:
        undecided = self.undecided
        others = [execution.saga for execution in (*self.around, *self.everything) if execution is not undecided]
        is_known = self.loaded and (undecided or (self.ours and not self.atomic))
        stale = not is_known or any(map(answer_gate.is_unfinished, others))
        while True:
            if stale:
                yield from self.begin()
            stale = True
            with suppress(Aborted, Unsettled):  # it ran out of time meanwhile
                session = yield from self._enter()
                current = session.execution
                if session.replaying:
                    session.commit_within = 0.0  # another replica has decided it, so only release the lease
                elif not (current.saga.alone and (current.saga.missing.all or any(answer_gate.writes(current.saga)))):
                    known = (it for it in self.ours if it.saga.id != current.saga.id)
                    self.ours = sorted([*known, current], key=self._place)
                    return session
                yield from lifecycle.leave(session, None)  # a write that stands alone was left uncommitted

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
                yield from lifecycle.decide(execution.runtime, execution.saga.id, abort_because)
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


def _commit(session: Session, error: BaseException | None) -> Procedure[None]:
    """Its call has had its wait, and the gate waits for a person. What a caller who is gone staged is dropped."""
    saga = session.execution.saga
    if error or saga.open or saga.approvals:
        session.commit_within = lifecycle.COMMIT_WITHIN
    unsent = any(op.state == "staged" for op in saga.deferred)
    with suppress(Aborted, Unsettled):
        if session.execution.owned:
            yield from lifecycle.leave(session, error if unsent else None)
