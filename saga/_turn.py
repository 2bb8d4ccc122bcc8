"""One turn of a chat, for a plain loop or a framework's adapter."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from . import _blocks
from ._agents import nesting, tool_schemas
from ._agents.invoke import Result
from ._agents.nesting import Serving, SubTurn
from ._agents.turn import PAUSE_WITHIN, Answer, TurnState
from ._engine.core.steps import Procedure
from ._engine.core.time_limits import Lands, lands
from ._engine.core.variables import setting
from .effects import injection
from .effects.durations import Duration, seconds
from .effects.outcomes import InvalidCall, describe

if TYPE_CHECKING:
    from ._runtime import Runtime


class Turn:
    """Made by `coordinator.turn()`. Safe to share between threads and tasks. Each `a` method is the awaited form.

    In `with` or `async with`, it aborts the turn if its block raises.
    """

    def __init__(self, runtime: Runtime, state: TurnState | SubTurn, *, has_id: bool = True) -> None:
        self._drivers, self._state, self._has_id = runtime.drivers, state, has_id
        self._block: _blocks.Block | None = None

    def __repr__(self) -> str:
        return f"<turn {self._state.turn.prefix!r}>"

    def tools(self, format: tool_schemas.Format = "openai") -> list[dict[str, Any]]:
        """For the model's next request: the effects, and a tool that amends the plan only while it has a use."""
        turn = self._state.turn
        return tool_schemas.tools(turn.runtime.contracts, format, turn.controls())

    def news(self) -> str | None:
        """Outcomes of earlier turns that the model has not been told. Put them before it, ahead of its first call."""
        return self._drivers.run(self._state.news())

    async def anews(self) -> str | None:
        return await self._drivers.arun(self._state.news())

    def invoke(self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None) -> Result:
        """Run a model's tool call, as `Saga.invoke` does."""
        with self._serving(name), self._supplying():
            return self._drivers.run(self._state.invoke(name, arguments, call_id))

    async def ainvoke(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None
    ) -> Result:
        with self._serving(name), self._supplying():
            return await self._drivers.arun(self._state.invoke(name, arguments, call_id))

    def stream(self, text: str | None) -> str:
        """The part of the model's streamed text that may be shown now. After an unconfirmed write, none may.

        It does no I/O, so it holds everything until `news` or `invoke` has read the journal.
        """
        return self._state.stream(_text(text, "stream"))

    def finish(self, answer: str | None = "", *, claims: Iterable[str] | None = None) -> Answer:
        """The gate: commit, then judge the model's answer. `claims` names the effects that it says were done."""
        with self._supplying():
            return self._drivers.run(self._finish(answer, claims))

    async def afinish(self, answer: str | None = "", *, claims: Iterable[str] | None = None) -> Answer:
        with self._supplying():
            return await self._drivers.arun(self._finish(answer, claims))

    def pause(self, timeout: Duration = PAUSE_WITHIN) -> None:
        """The turn waits for a person. Nothing is undone, unless it is not resumed within `timeout`."""
        self._drivers.run(self._state.pause(seconds(timeout, "timeout")))

    async def apause(self, timeout: Duration = PAUSE_WITHIN) -> None:
        await self._drivers.arun(self._state.pause(seconds(timeout, "timeout")))

    def abort(self, reason: str = "its turn was given up") -> None:
        self._drivers.run(self._state.abort(str(reason) or "aborted"))

    async def aabort(self, reason: str = "its turn was given up") -> None:
        await self._drivers.arun(self._state.abort(str(reason) or "aborted"))

    def __enter__(self) -> Self:
        return self._begin(sys._getframe())

    async def __aenter__(self) -> Self:
        return self._begin(sys._getframe())

    @lands(Lands.BETWEEN_STEPS)
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._drivers.run(self._end(error))

    @lands(Lands.BETWEEN_STEPS)
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._drivers.arun(self._end(error))

    def _serving(self, effect: str) -> AbstractContextManager[None]:
        turn, (outer, running) = self._state.turn, nesting.under_way() or (None, None)
        if outer is turn and running and turn.sagas.is_taken:
            raise InvalidCall(
                f"turn {turn.prefix!r}: {effect} was not sent, as {running} is running it, and would wait for itself."
                " In a tool, make calls through a new coordinator.turn(...), which is then a part of this one"
            )
        return setting(nesting.serving, Serving(weakref.ref(turn), effect))

    def _supplying(self) -> AbstractContextManager[None]:
        """A sub-agent's framework may inject parameters into the calls that it staged."""
        turn = self._state.turn
        return setting(injection.supplier, turn.supply) if turn.suppliers else nullcontext()

    def _finish(self, answer: str | None, claims: Iterable[str] | None) -> Procedure[Answer]:
        judged = yield from self._state.finish(_text(answer, "finish"), claims)
        if judged.feedback is None:
            self._leave_block()
        return judged

    def _begin(self, entering: FrameType) -> Self:
        """The block takes no calls. It is there so that a saga or a turn opened in it can tell."""
        self._block = self._block or _blocks.Block(f"the turn {self._state.turn.prefix!r}", None, entering)
        self._block.turn = self._state.turn
        return self

    def _leave_block(self) -> None:
        block, self._block = self._block, None
        if block:
            block.leave()

    def _end(self, error: BaseException | None) -> Procedure[None]:
        self._leave_block()
        if isinstance(error, self._state.turn.runtime.pauses):
            yield from self._state.pause(PAUSE_WITHIN)
        elif error is not None:
            yield from self._state.abort(f"its turn raised {describe(error)}")
        else:
            yield from self._state.end(has_id=self._has_id)


def in_block() -> TurnState | None:
    """The turn whose `with` block the caller is in."""
    turns = (block.turn for block, certain in _blocks.around() if certain and block.is_open)
    return next((turn for turn in turns if turn and not turn.over), None)


def placed(state: TurnState, *, has_id: bool, any_chat: bool) -> TurnState | SubTurn:
    """A new turn, or its part in the turn under way. In a block, ids that name another turn mean what they say."""
    if found := nesting.under_way():
        return nesting.join(found[0], state, in_effect=found[1] is not None)
    if outer := in_block():
        is_the_same = outer.sagas.chat == state.sagas.chat and (not has_id or outer.prefix == state.prefix)
        if any_chat or (is_the_same and outer.runtime is state.runtime):
            return nesting.join(outer, state, in_effect=False)
    return state


def _text(text: object, method: str) -> str:
    """A provider gives None for a message or a chunk that has no text."""
    if not isinstance(text, str | None):
        raise TypeError(f"{method} takes the model's text, not {type(text).__name__}. The turn is unchanged")
    return text or ""
