"""What one turn knows of its own sagas, and of the others of its chat."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import cast

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import Execution
from .._engine.core.loading import refuse_closed, refuse_erased, refuse_pruned
from .._engine.core.steps import Procedure
from .._engine.session import lifecycle
from .._rules import answer_gate, chats, labels
from .._rules.chats import Spent
from .._rules.events import SagaOptions
from . import conversation, reading
from .conversation import History


class _Past:
    """What a new saga of the turn takes from the chat's others."""

    def __init__(self, spent: list[Spent], others: Iterable[Execution]) -> None:
        self.labels = set[str]().union(*(it.labels for it in spent))
        self.next_number = max((it.next_number for it in spent), default=0)
        self.is_unfinished = False
        self.labels_left: frozenset[str] | None = None  # by those that cannot be read, once that has been asked
        for execution in others:
            self.add(execution, counts=False)

    def add(self, execution: Execution, *, counts: bool = True) -> None:
        self.labels |= labels.met(execution.saga)
        self.next_number = max(self.next_number, chats.next_number(execution.saga))
        self.is_unfinished = self.is_unfinished or (counts and answer_gate.is_unfinished(execution.saga))


class KnownSagas:
    def __init__(self, runtime: BaseRuntime, chat: str, name: str, options: SagaOptions) -> None:
        self.runtime, self.chat, self._name = runtime, chat, conversation.part(name)
        self.options = options
        self.history: History | None = None  # of a chat that has no id, until it has been looked for
        self.ours: list[Execution] = []  # this turn's sagas as last seen, with those of its sub-agents
        self.earlier: list[Execution] = []  # those of other turns, with this actor or none
        self.around: list[Execution] = []  # for a sub-agent's own plan: all those, which the outer gate judges by
        self.foreign: list[Execution] = []  # those of other actors' turns, which this one is told nothing about
        self.lookalikes: list[Execution] = []  # likewise, those of chats that a history with no ids could be of
        self.spent: list[Spent] = []  # the chat's other sagas, of which nothing more can come
        self.version = 0  # counts the changes to these, other than the current saga's and a new one at the end
        self.effects_by_tool: Mapping[str, str] = {}  # the names that the calling model has for effects
        self._outer: KnownSagas | None = None
        self._nested: list[KnownSagas] = []
        self._gaps = False  # some of the chat's sagas cannot be read
        self.loaded = False
        self._past: _Past | None = None  # of all but the last of `own`
        self.lock = threading.Lock()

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
    def last(self) -> Execution | None:
        """The last of `own`."""
        prefix = self.prefix
        for execution in reversed(self.ours):
            if execution.saga.id.removeprefix(prefix).isdecimal():
                return execution
        return None

    @property
    def undecided(self) -> Execution | None:
        return last if (last := self.last) and not last.saga.decided else None

    @property
    def spent_earlier(self) -> list[Spent]:
        """Those of `spent` that would otherwise be in `earlier`."""
        return [] if self._outer else [it for it in self.spent if it.actor in (None, self.options.get("actor"))]

    @property
    def is_nested(self) -> bool:
        return self._outer is not None

    def adopt(self, inner: KnownSagas) -> None:
        """Make a sub-agent's plan a part of this turn. It has the same name if the turn is run again."""
        with self.lock:
            inner.chat, inner._name, inner.history = self.chat, f"{self._name}/in{len(self._nested)}", None
            self._nested.append(inner)
        inherited = {name: it for name, it in self.options.items() if inner.options.get(name) is None}
        inner.options, inner._outer = cast(SagaOptions, {**inner.options, **inherited}), self

    def reload(self) -> Procedure[None]:
        if self.history:
            yield from self._find_by(self.history)
        before = [*self.ours, *self.earlier, *self.around, *self.foreign]
        known = {it.saga.uid: it for it in before if it.runtime is self.runtime}
        found, spent, _, self._gaps = yield from reading.load(self.runtime, self.chat, self.prefix, known)
        prefix = self.prefix
        ours = [execution for execution in found if execution.saga.id.startswith(prefix)]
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
        self.spent, self._past, self.loaded = spent, None, True
        self.version += before != [*self.ours, *self.earlier, *self.around, *self.foreign]

    def _find_by(self, history: History) -> Procedure[None]:
        """A call id shows which chat it is. With none, it may be that of someone else who has said the same."""
        said = history.digests()
        if said:
            self.options["prompts"] = said[-1]
        if history.answered:
            family = yield from reading.load(self.runtime, History.family_of(self.chat), self.prefix)
            found = [
                it
                for it in family.executions
                if it.saga.actor == self.options.get("actor") and it.saga.gate.prompts in (None, *said)
            ]
            known = (it for it in found if not it.saga.gate.call_ids.keys().isdisjoint(history.call_ids))
            if len(named := {chats.prefix_of(it.saga.id) or "" for it in known}) == 1:
                self.chat = named.pop()
            else:
                self.lookalikes = [it for it in found if not it.saga.id.startswith(self.chat)]
        self.history = None

    def may_have_calls(self, chat: str) -> Procedure[bool]:
        """Whether a call was made in another chat."""
        found, spent, more, gaps = yield from reading.load(self.runtime, chat, self.prefix, {})
        return more or gaps or any(it.has_calls for it in spent) or any(chats.has_calls(it.saga) for it in found)

    def _place(self, execution: Execution) -> list[tuple[int, str]]:
        """By number, and those of sub-agents last."""
        return [(len(part), part) if part.isdecimal() else (99, part) for part in execution.saga.id.split("/")[2:]]

    def _others(self) -> _Past:
        if self._past is None:
            self._past, last = _Past(self.spent, self.foreign), self.last
            for execution in (*self.around, *self.everything):
                if execution is not last:
                    self._past.add(execution)
        return self._past

    def _next(self) -> Procedure[tuple[str, SagaOptions]]:
        """The id of the undecided saga, or else of a new one, and the options to begin it with."""
        last, options, past = self.last, self.options.copy(), self._others()
        number = int(last.saga.id.removeprefix(self.prefix)) + last.saga.decided if last else 0
        # Results from the conversation's other sagas are still in the model's context, so their labels carry over.
        shown = past.labels | labels.met(last.saga) if last else set(past.labels)
        if self._outer:
            shown.update(label for it in self._outer.everything for label in labels.met(it.saga))
        if self.undecided is None:
            if past.labels_left is None:
                past.labels_left = yield from conversation.labels_left(self.runtime, self.chat, gaps=self._gaps)
            shown |= past.labels_left
        if shown:
            options["shown"] = sorted(shown)
        if taken := max(past.next_number, chats.next_number(last.saga) if last else 0):
            options["numbered_from"] = taken
        return f"{self.prefix}{number}", options

    def _unload_outer(self) -> None:
        outer = self._outer
        while outer:
            outer.loaded, outer = False, outer._outer

    def _put_last(self, current: Execution) -> None:
        last = self.last
        if last is (self.ours[-1] if self.ours else None) and not (last and last.saga.id == current.saga.id):
            if last and self._past:
                self._past.add(last)
            self.ours.append(current)
        else:
            self.ours = sorted([*(it for it in self.ours if it.saga.id != current.saga.id), current], key=self._place)
            self.version, self._past = self.version + 1, None

    def _replace(self, now: Execution) -> None:
        for known in (self.ours, self.earlier):
            known[:] = [now if it.saga.id == now.saga.id else it for it in known]
        self.version, self._past = self.version + 1, None
