"""What a procedure can ask its driver to do. The answer is sent back in, or the error thrown in."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ..._rules.state import Leg
from ...effects.call import Call
from ...stores.journal import Journal

if TYPE_CHECKING:
    from .around import Around

T = TypeVar("T")


@dataclass(slots=True)
class Flush:
    """Make a journal durable, or learn that it is fenced out."""

    journal: Journal


@dataclass(slots=True)
class Query:
    """Call the store. It blocks, and is safe to repeat."""

    fn: Callable[[], Any]
    in_transaction: bool = False  # it must not queue behind other queries, which may be waiting for its locks
    # For a caller on an event loop, in place of `fn`: starts the query, and completes the future from any thread.
    start: Callable[[asyncio.Future[Any]], None] | None = None


class Attempt(partial[Any]):
    """A tool, an undo or a confirm, bound to its call."""


@dataclass(slots=True)
class Invoke:
    """Call the user's code, and finish any work that it returns: an awaitable, a future or a generator.

    If the driver stops waiting and cannot stop the code, or the code leaves work going on, it sets `left_running`.
    Once that ends it runs the procedure `late(value, error)`.
    """

    fn: Callable[[], Any]
    is_async: bool | None  # as `Function.is_async`
    timeout: float | None = None
    late: Callable[[Any, BaseException | None], Procedure[None]] | None = None
    left_running: bool = False
    leg: Leg | None = None  # for an outside call: the leg that it is made for
    role: str = ""  # `probe`, `snapshot` or `preview`, unless it is the attempt itself
    context: Context | None = None  # the variables to run it with, if they are not the driver's
    awaited: Any = None  # the returned work that the driver last took up, which is finished if it gives itself
    jobs: set[Future[Any]] = field(default_factory=set)  # what async code has handed to threads and tasks
    around: Around | None = None  # set by the driver, if the coordinator has an `around_call`
    time_limit: BaseException | None = None  # its task's, if that was raised in the code, which may have caught it
    _made_with: Callable[[], Any] | None = None  # `fn`, before anyone wrapped it

    def __post_init__(self) -> None:
        self._made_with = self._made_with or self.fn

    @property
    def call(self) -> Call | None:
        """For an outside call: the `Call` that its function is bound to."""
        fn = self._made_with
        if not (isinstance(fn, Attempt) or (self.leg and isinstance(fn, partial))):
            return None
        return next((it for it in fn.args if isinstance(it, Call)), None)


class Signal:
    """Counts changes to something, and wakes those who wait for the next."""

    __slots__ = ("count", "waiters")

    def __init__(self) -> None:
        self.count = 0
        self.waiters: list[Callable[[], object]] = []

    def fire(self) -> None:
        self.count += 1
        if self.waiters:
            for wake in self.waiters.copy():
                wake()


@dataclass(slots=True)
class Pause:
    """Wait for `seconds`, or until the signal's count is no longer `seen`.

    With `on_others`, it waits for what another caller holds, and may raise `WouldBlock`.
    """

    seconds: float
    signal: Signal
    seen: int
    on_others: bool = False


class WouldBlock(Exception):
    """A blocking caller is on an event loop that drives sagas. Its wait would stop them, and so might never end."""

    def __str__(self) -> str:
        return (
            "Waiting for that would block the event loop. To wait, use the awaited form: `async with`,"
            " `await s.acall(effect, ...)` or `await turn.ainvoke(...)`"
        )


@dataclass(slots=True)
class Spawn:
    """Start another procedure. If it is `alone`, nothing else needs doing meanwhile, so it may run inline.

    With `elsewhere`, it must not depend on this thread or event loop, which may be about to end.
    """

    procedure: Procedure[None]
    alone: bool = False
    elsewhere: bool = False


Step = Flush | Query | Invoke | Pause | Spawn
Procedure = Generator[Step, Any, T]


def sleep(seconds: float, *, on_others: bool = False) -> Pause:
    return Pause(seconds, Signal(), 0, on_others)


def regardless(make: Callable[[], Procedure[None]], *harmless: type[Exception]) -> Procedure[None]:
    """Run a procedure that is safe to repeat. If its caller is interrupted or must not wait, the background does."""

    def again() -> Procedure[None]:
        with suppress(*harmless):
            yield from make()

    try:
        yield from make()
    except GeneratorExit:
        raise
    except Exception as error:
        if not isinstance(error.__cause__, WouldBlock):
            raise
        yield Spawn(again(), elsewhere=True)
    except BaseException:
        yield Spawn(again(), elsewhere=True)
        raise
