"""Makes an interruption, like Ctrl-C, of a task runner's time limit that is an ordinary `Exception`.

Celery and RQ raise theirs from a signal handler, at any point of the task's thread. The engine would take one for a
tool's error, and try again. So while a driver runs, the limit travels as `TimeLimit`, and the driver's caller gets it
as it was. Dramatiq, gevent and gunicorn need none of this, since what they raise is no `Exception`.

A driver converts what a step raises. That misses a limit that our own code, or a library under it, catches on the way.
So the runner's handler is wrapped too, and acts by where the signal `Lands`.
"""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from types import CodeType, FrameType
from typing import Any, TypeVar

from .steps import Invoke, Step

F = TypeVar("F", bound=Callable[..., Any])

_NAMES = frozenset(("SoftTimeLimitExceeded", "JobTimeoutException"))
_SIGNALS = {"billiard.pool": "SIGUSR1", "rq.timeouts": "SIGALRM"}  # by the module that has the handler


class TimeLimit(BaseException):
    def __init__(self, limit: BaseException) -> None:
        super().__init__(type(limit).__name__)
        self.limit = limit


class Lands(Enum):
    IN_THEIR_CODE = auto()  # it is raised as it is, since a tool may want to clean up, and noted on its `step`
    IN_A_STEP = auto()  # it is raised as `TimeLimit`
    BETWEEN_STEPS = auto()  # it is held for the next step, so that no change to a saga's state is left half made


_marked: dict[CodeType, Lands] = {}
held: dict[object, BaseException] = {}  # by task, or else by thread: a limit that its driver has yet to raise


def lands(where: Lands) -> Callable[[F], F]:
    """Mark a function. The innermost one on the stack says where a signal has landed."""

    def mark(fn: F) -> F:
        _marked[fn.__code__] = where
        return fn

    return mark


def _is_a_limit(error: BaseException | None) -> bool:
    return any(kind.__name__ in _NAMES for kind in type(error).__mro__)


def as_interruption(error: BaseException, step: Step | None = None) -> BaseException:
    """A `TimeLimit` if the error is a limit, or came of one. On our own threads, it can only be another task's."""
    if isinstance(error, Exception) and not threading.current_thread().name.startswith("saga-"):
        noted = step.time_limit if isinstance(step, Invoke) else None
        if limit := next(filter(_is_a_limit, (noted, error, error.__cause__)), None):
            return TimeLimit(limit)
    return error


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.get_ident()
    except RuntimeError:
        return threading.get_ident()


def take() -> BaseException | None:
    return held.pop(_caller(), None) if held else None


def raise_held() -> None:
    if limit := take():
        raise TimeLimit(limit)


def behind(error: BaseException) -> BaseException | None:
    """The limit that a driver's caller must get in place of a procedure's error, if there is one."""
    return take() or (error.limit if isinstance(error, TimeLimit) else None)


def hand_to(task: asyncio.Task[Any] | None, error: BaseException | None) -> bool:
    """A task of ours has ended with an error. If that is a limit, it was meant for the task that started it."""
    if not (error and _is_a_limit(error) and task and not task.done()):
        return False
    held[task] = error
    task.add_done_callback(lambda _: held.pop(task, None))
    return True


def watch() -> None:
    """Wrap a runner's handler, if it is installed. Outside a driver, the wrapper changes nothing."""
    for module, name in _SIGNALS.items():
        if module in sys.modules and (number := getattr(signal, name, None)):
            handler = signal.getsignal(number)
            is_theirs = callable(handler) and getattr(handler, "__module__", None) == module
            if is_theirs and threading.current_thread() is threading.main_thread():
                signal.signal(number, partial(_handle, handler))


def _handle(handler: Any, number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except Exception as error:
        while frame and frame.f_code not in _marked:
            frame = frame.f_back
        if frame is None or not _is_a_limit(error):
            raise
        where = _marked[frame.f_code]
        if where is Lands.IN_A_STEP:
            raise TimeLimit(error) from None
        if where is Lands.IN_THEIR_CODE:
            frame.f_locals["step"].time_limit = error
            raise
        held[_caller()] = error
