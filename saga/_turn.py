"""One turn of a chat, for a plain loop or a framework's adapter."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from ._agents.invoke import Result
from ._agents.turn import PAUSE_WITHIN, Answer, TurnState
from ._blocks import Block
from ._engine.core.steps import Procedure
from .effects.durations import Duration, seconds
from .effects.outcomes import describe

if TYPE_CHECKING:
    from ._runtime import Runtime


class Turn:
    """Made by `coordinator.turn()`. Safe to share between threads and tasks. Each `a` method is the awaited form.

    In `with` or `async with`, it aborts the turn if its block raises.
    """

    def __init__(self, runtime: Runtime, state: TurnState) -> None:
        self._drivers, self._state = runtime.drivers, state
        self._block: Block | None = None

    def __repr__(self) -> str:
        return f"<turn {self._state.prefix!r}>"

    def news(self) -> str | None:
        """Outcomes of earlier turns that the model has not been told. Put them before it, ahead of its first call."""
        return self._drivers.run(self._state.news())

    async def anews(self) -> str | None:
        return await self._drivers.arun(self._state.news())

    def invoke(self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None) -> Result:
        """Run a model's tool call, as `Saga.invoke` does."""
        return self._drivers.run(self._state.invoke(name, arguments, call_id))

    async def ainvoke(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, call_id: str | None = None
    ) -> Result:
        return await self._drivers.arun(self._state.invoke(name, arguments, call_id))

    def stream(self, text: str | None) -> str:
        """The part of the model's streamed text that may be shown now. After an unconfirmed write, none may.

        It does no I/O, so it holds everything until `news` or `invoke` has read the journal.
        """
        return self._state.stream(_text(text, "stream"))

    def finish(self, answer: str | None = "", *, claims: Iterable[str] | None = None) -> Answer:
        """The gate: commit, then judge the model's answer. `claims` names the effects that it says were done."""
        return self._drivers.run(self._finish(answer, claims))

    async def afinish(self, answer: str | None = "", *, claims: Iterable[str] | None = None) -> Answer:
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._drivers.run(self._end(error))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._drivers.arun(self._end(error))

    def _finish(self, answer: str | None, claims: Iterable[str] | None) -> Procedure[Answer]:
        judged = yield from self._state.finish(_text(answer, "finish"), claims)
        if judged.feedback is None:
            self._leave_block()
        return judged

    def _begin(self, entering: FrameType) -> Self:
        """The block takes no calls. It is there so that a saga opened in it can tell."""
        self._block = self._block or Block(f"the turn {self._state.prefix!r}", None, entering)
        return self

    def _leave_block(self) -> None:
        block, self._block = self._block, None
        if block:
            block.leave()

    def _end(self, error: BaseException | None) -> Procedure[None]:
        self._leave_block()
        if isinstance(error, self._state.runtime.pauses):
            yield from self._state.pause(PAUSE_WITHIN)
        elif error is not None:
            yield from self._state.abort(f"its turn raised {describe(error)}")


def _text(text: object, method: str) -> str:
    """A provider gives None for a message or a chunk that has no text."""
    if not isinstance(text, str | None):
        raise TypeError(f"{method} takes the model's text, not {type(text).__name__}. The turn is unchanged")
    return text or ""
