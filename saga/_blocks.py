"""Which `with` block a piece of code is in.

A context variable is not enough. A generator shares its reader's variables, so a block that spans a `yield` would take
the reader's calls. Such a block, a *stream's*, therefore counts only for code that its generator is running.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Token
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR, CO_ITERABLE_COROUTINE
from types import CodeType, FrameType
from typing import Any, Protocol

from . import _drivers
from ._agents.turn import TurnState
from .effects.operation import Operation, Runner, current
from .effects.outcomes import NoSaga, no_saga

_ENTERING = frozenset(("__enter__", "__aenter__", "enter_context", "enter_async_context"))
# These run a generator as a fixture: the code that runs during its `yield` is meant to be in its block.
_FIXTURE_PACKAGES = frozenset(("_pytest", "pytest_asyncio", "pytest_trio", "behave", "litestar", "dishka"))
_FIXTURE_RUNNERS = frozenset(("_run_tests_and_fixtures",))  # anyio's, whose package also reads streams

_streams: dict[FrameType, Block] = {}  # by a generator's frame: its innermost open block


class Target(Protocol):
    """A saga or a branch."""

    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Operation[Any]: ...

    def _call_async_effect(self, effect: Any, args: Any, kwargs: Any) -> Coroutine[Any, Any, Operation[Any]]: ...

    def _note_use(self, operation: Operation[Any]) -> None: ...

    def _expect_awaited(self, coroutine: Coroutine[Any, Any, Any], name: str) -> None: ...


class Block:
    """An entered block. It is the `Runner` that effects find, and passes each call to the block that the caller is in.

    A turn's block has a `turn` in place of a `target`, and takes no calls.
    """

    __slots__ = ("_entered_at", "_previous", "_stream", "_token", "is_open", "name", "outer", "target", "turn")

    def __init__(self, name: str, target: Target | None, entering: FrameType) -> None:
        self.name, self.target, self.is_open = name, target, True
        self.turn: TurnState | None = None
        self._stream = _stream_of(entering)
        self._entered_at = self._stream.f_lasti if self._stream else 0
        self.outer = next((block for block, _ in around()), None)
        self._previous = _without_ended(current.get())
        self._token: Token[Runner | None] | None = current.set(self)
        if self._stream:
            _streams[self._stream] = self

    def leave(self) -> None:
        """In another context, the variable cannot be reset. The one that entered then skips this block."""
        if not self.is_open:
            return
        if current.get() is self and self.entered_here():
            self._token = None
            current.set(_without_ended(self._previous))
        stream, self._stream, self.is_open = self._stream, None, False
        if stream and _streams.get(stream) is self:
            del _streams[stream]
            if self.outer and self.outer._stream is stream:
                _streams[stream] = self.outer

    def entered_here(self) -> bool:
        """Whether this is the context that entered it, and not a task's or a thread's copy. Only a token can tell."""
        token, held = self._token, current.get()
        if token is None:
            return False
        try:
            current.reset(token)
        except (ValueError, RuntimeError):
            return False
        self._token = current.set(held)
        return True

    def outwards(self) -> Iterator[Block]:
        block: Block | None = self
        while block:
            yield block
            block = block.outer

    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Operation[Any]:
        return self._target_of(effect).call(effect, *args, **kwargs)

    def acall(self, effect: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Operation[Any]]:
        return self._target_of(effect)._call_async_effect(effect, args, kwargs)

    def _note_use(self, operation: Operation[Any]) -> None:
        if target := next((block.target for block, _ in around() if block.target), None):
            target._note_use(operation)

    def _expect_awaited(self, coroutine: Coroutine[Any, Any, Any], name: str) -> None:
        if target := next((block.target for block, certain in around() if certain), None):
            target._expect_awaited(coroutine, name)

    def _target_of(self, effect: Any) -> Target:
        if self.target and self.is_open and not _streams:
            return self.target
        if target := innermost(lambda _: True):
            return target
        raise NoSaga(no_saga(effect.name))


def _without_ended(block: Runner | None) -> Runner | None:
    while isinstance(block, Block) and not block.is_open and block.entered_here():
        block = block._previous
    return block


def innermost(wanted: Callable[[Target], bool]) -> Target | None:
    """The innermost wanted saga or branch that the caller is in. Raises if that cannot be told."""
    for block, certain in around():
        if block.target and wanted(block.target):
            if not certain:
                raise NoSaga(
                    f"{block.name} is open in a generator, and this task or thread may be its reader's, so nothing was"
                    " sent. Say whose call it is: make it through the saga or the branch, as in s.call(effect, ...)"
                )
            return block.target
    return None


def around() -> Iterator[tuple[Block, bool]]:
    """The blocks that the caller is in, innermost first, each with whether that is certain.

    A task or a thread stays in a block that it inherited after that has ended, so that its calls are refused.
    """
    running = _running_stream() if _streams else None
    block = current.get()
    while isinstance(block, Block) and block is not running:
        if running is None or running in block.outwards():  # any other is that of the running stream's reader
            stream = block._stream
            if block.is_open and (stream is None or _hands_over(stream, block.target)):
                yield block, True
            elif block.is_open and stream and block.entered_here():
                if stream.f_back and stream.f_code.co_flags & CO_ASYNC_GENERATOR:  # running, behind a greenlet
                    yield block, True
            elif not block.entered_here():
                yield block, stream is None or not _may_have_yielded(stream.f_code, block._entered_at, stream.f_lasti)
        block = block._previous
    if running:
        yield from ((it, True) for it in running.outwards() if it.is_open)


def _running_stream() -> Block | None:
    """The block of the innermost generator on the stack. Above a driver, the stack is that of a tool's caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals is not vars(_drivers):
        if block := _streams.get(frame):
            return block
        frame = frame.f_back
    return None


def _stream_of(frame: FrameType | None) -> FrameType | None:
    """The generator that holds a block, if one does. It looks past context managers that enter it for their users."""
    stacked = False  # an ExitStack can keep it open after the function that entered it has returned
    while frame:
        if frame.f_code.co_name in _ENTERING:
            stacked = stacked or frame.f_code.co_name.startswith("enter_")
        elif not _is_generator(frame):
            if not stacked or _package(frame) == "asyncio":
                return None
        else:
            driver = frame.f_back
            while driver and _is_generator(driver) and _instructions(driver.f_code)[driver.f_lasti].opname == "SEND":
                if driver.f_code.co_flags & CO_ASYNC_GENERATOR:
                    break
                driver = driver.f_back  # it delegates with `yield from`
            if driver is None or driver.f_code.co_name not in _ENTERING:
                return None if driver and _runs_fixtures(driver) else frame
            frame = driver
        frame = frame.f_back
    return None


def _is_generator(frame: FrameType) -> bool:
    code = frame.f_code
    is_awaited = code.co_flags & CO_ITERABLE_COROUTINE or code.co_name == "__await__"
    return bool(code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)) and not is_awaited


def _runs_fixtures(frame: FrameType) -> bool:
    return _package(frame) in _FIXTURE_PACKAGES or frame.f_code.co_name in _FIXTURE_RUNNERS


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@lru_cache(256)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. An offset within an instruction's inline cache, where a frame may rest, gives that instruction."""
    listed = list(dis.get_instructions(code))
    ends = [*(it.offset for it in listed[1:]), len(code.co_code)]
    return {offset: it for it, end in zip(listed, ends, strict=True) for offset in range(it.offset, end)}


@lru_cache(256)
def _yields(code: CodeType) -> dict[int, str | None]:
    """By offset: each `yield`, with the name of the variable that it yields, if it does. An `await` is not one."""
    listed, found = list(dis.get_instructions(code)), {}
    is_async = code.co_flags & CO_ASYNC_GENERATOR
    for n, it in enumerate(listed):
        if it.opname == "YIELD_VALUE" and not (is_async and listed[n - 1].opname == "SEND"):
            loads = listed[n - 2 if is_async else n - 1]
            name = loads.argval[-1] if isinstance(loads.argval, tuple) and loads.argval else loads.argval
            found[it.offset] = name if "LOAD_FAST" in loads.opname or loads.opname == "LOAD_DEREF" else None
            found[listed[n + 1].offset] = found[it.offset]  # where Python 3.13 and later leave a suspended frame
    return found


def _hands_over(stream: FrameType, target: Target | None) -> bool:
    """Whether the generator has just yielded the saga itself, as a dependency does that a framework steps by hand."""
    name = _yields(stream.f_code).get(stream.f_lasti)
    return target is not None and name is not None and stream.f_locals.get(name) is target


@lru_cache(1024)
def _may_have_yielded(code: CodeType, entered_at: int, now_at: int) -> bool:
    """Whether a `yield` can have run since the block was entered. Until one has, no reader has seen its variables."""
    instructions = _instructions(code)
    first, last = instructions[entered_at], instructions[now_at]
    if not (first.positions and first.positions.lineno and last.positions and last.positions.lineno):
        return True
    start, end = first.positions.lineno, last.positions.end_lineno or last.positions.lineno
    for jump in dis.get_instructions(code):
        # A loop within the block may already have run its later lines.
        if jump.opcode in dis.hasjrel and jump.argval < jump.offset and "NO_INTERRUPT" not in jump.opname:
            head = instructions[jump.argval]
            if entered_at < head.offset <= now_at and _line(head) > start:
                end = max(end, *(_line(instructions[at]) for at in range(head.offset, jump.offset + 1, 2)))
    return end < start or any(start <= _line(instructions[at]) <= end for at in _yields(code))


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0
