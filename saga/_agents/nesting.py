"""One request is one turn: a sub-agent joins the turn under way, and only the outermost gate commits."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from contextvars import ContextVar
from typing import NamedTuple

from .._engine.core.steps import Procedure
from .arguments import Arguments
from .invoke import Result
from .turn import Answer, TurnState


class Serving(NamedTuple):
    """A turn, as code that it calls knows it. The reference is weak, since a staged call keeps its variables."""

    turn: weakref.ref[TurnState]
    effect: str | None  # the one whose function is running. None in a tool that is not declared


serving: ContextVar[Serving | None] = ContextVar("saga.serving", default=None)


def under_way() -> tuple[TurnState, str | None] | None:
    """The turn whose tool the caller is in, unless it has answered, and that tool's effect."""
    found = serving.get()
    turn = found.turn() if found else None
    return (turn, found.effect) if found and turn and not turn.over else None


def join(outer: TurnState, inner: TurnState, *, in_effect: bool) -> TurnState | SubTurn:
    """What stands for the turn `inner`, which was begun during `outer`.

    It has a plan of its own if it cannot share the outer one: that is closed, is a write that stands alone and is
    running it, or is for another coordinator or party. The outer gate judges by that plan too.
    """
    ours, theirs = inner.sagas, outer.sagas
    parties = ("scope", "actor", *(["context"] if inner.runtime.deps_depend_on("context") else []))
    differs = any(ours.options.get(it) not in (None, theirs.options.get(it)) for it in parties)
    if inner.runtime is outer.runtime and not differs and not (in_effect and theirs.is_taken):
        return SubTurn(outer, in_effect=in_effect)
    theirs.adopt(ours)
    return inner


def part_in(outer: TurnState, *, in_effect: bool) -> TurnState | SubTurn:
    """For one call by an agent that has no gate. If it cannot share the plan, it stands alone."""
    inner = TurnState(outer.runtime, outer.sagas.chat, "", {"alone": True}, outer.sagas.idle, keep_answer=False)
    return join(outer, inner, in_effect=in_effect)


class SubTurn:
    """A sub-agent's part in a turn. It has the methods of `TurnState` that a turn's user calls."""

    def __init__(self, turn: TurnState, *, in_effect: bool) -> None:
        self.turn, self._in_effect = turn, in_effect
        self._wrote = False
        self._keys: list[str] = []  # of its writes
        self._unfinished: list[tuple[str, Result]] = []  # its writes that failed or are open

    def news(self) -> Procedure[str | None]:
        """They are for the model that answers the user."""
        yield from ()
        return None

    def invoke(self, name: str, arguments: Arguments, call_id: str | None) -> Procedure[Result]:
        contract = self.turn.runtime.contracts.get(name) if isinstance(name, str) else None
        if not contract or contract.read_only:
            return (yield from self.turn.invoke(name, arguments, call_id))
        self._wrote = True
        result = yield from self.turn.invoke(name, arguments, call_id)
        self._keys += [result.operation.key] if result.operation is not None else []
        if result.state not in ("confirmed", "staged"):
            self._unfinished.append((name, result))
        return result

    def refuse(self, name: str, arguments: Arguments, reason: str, others: Collection[str] = ()) -> Procedure[None]:
        return self.turn.refuse(name, arguments, reason, others)

    def stream(self, text: str) -> str:
        return "" if self.turn.holding else text

    def finish(self, text: str, claims: Iterable[str] | None, *, ask_again: bool = True) -> Procedure[Answer]:
        """The answer goes to another model, with what that one could not otherwise know."""
        if self.turn.over:  # it was left running, and nobody else will commit its calls
            return (yield from self.turn.finish(text, claims, ask_again=ask_again))
        lines = dict.fromkeys(f"- {name}: {result.text}" for name, result in self._unfinished)
        if not lines:
            return Answer(text)
        facts = "\n".join(["These calls for this request did not succeed:", *lines])
        return Answer(f"{text}\n\n{facts}".lstrip(), statement=facts)

    def abort(self, reason: str) -> Procedure[None]:
        """Its part of the plan may be half made, and whoever called it may go on."""
        if not self.turn.sagas.atomic:
            self.turn.start_again(self._keys)
        elif self._wrote:
            yield from self.turn.ask_to_abort(reason, in_effect=self._in_effect)
            if not self._in_effect:  # which is a call in flight
                yield from self.turn.finish_aborting()

    def pause(self, timeout: float) -> Procedure[None]:
        """The outermost agent pauses the turn, if the pause reaches it."""
        return self.linger(timeout)

    def linger(self, timeout: float) -> Procedure[None]:
        if not self._in_effect:
            yield from self.turn.linger(timeout)

    def end(self, *, has_id: bool) -> Procedure[None]:
        yield from ()
