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
import time
from _thread import start_new_thread
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any, TypeVar

from .steps import Invoke, Step

F = TypeVar("F", bound=Callable[..., Any])

_NAMES = frozenset(("SoftTimeLimitExceeded", "JobTimeoutException"))
_SIGNALS = {"billiard.pool": "SIGUSR1", "rq.timeouts": "SIGALRM"}  # by the module that has the handler
_BLOCKED_AFTER = 0.1  # seconds


class TimeLimit(BaseException):
    def __init__(self, limit: BaseException) -> None:
        super().__init__(type(limit).__name__)
        self.limit = limit


class Lands(Enum):
    IN_THEIR_CODE = auto()  # it is raised as it is, since a tool may want to clean up, and noted on its `step`
    IN_A_STEP = auto()  # it is raised as `TimeLimit` once the step ends, or proves to be blocked
    BETWEEN_STEPS = auto()  # it is held for the next step


_marked: dict[CodeType, Lands] = {}
held: dict[object, BaseException] = {}  # by task, or else by thread: a limit that its driver has yet to raise
_reminding = threading.RLock()  # so that no reminder is sent once its limit has been taken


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
    if not held:
        return None
    with _reminding:
        return held.pop(_caller(), None)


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
    _hold(task, error)
    return True


def _hold(caller: object, limit: BaseException) -> None:
    held[caller] = limit
    if isinstance(caller, asyncio.Task):
        caller.add_done_callback(lambda _: held.pop(caller, None))


def watch() -> None:
    """Wrap a runner's handler, if it is installed. Outside this library, the wrapper changes nothing."""
    if sys.modules.keys().isdisjoint(_SIGNALS):
        return
    for module, name in _SIGNALS.items():
        if module in sys.modules and (number := getattr(signal, name, None)):
            handler = signal.getsignal(number)
            is_theirs = callable(handler) and getattr(handler, "__module__", None) == module
            if is_theirs and threading.current_thread() is threading.main_thread():
                signal.signal(number, _Handler(handler))


class _Handler:
    """An exception at any point of our code could leave a change half made, or a lock of the pool's held for good.

    So it is held until the step ends. If that takes a while, the step is blocked, where it is safe to interrupt, and
    the signal is sent again as a reminder.
    """

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._is_a_reminder = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        marked = frame
        while marked and marked.f_code not in _marked:
            marked = marked.f_back
        where = _marked[marked.f_code] if marked else Lands.IN_THEIR_CODE
        reminder, self._is_a_reminder = self._is_a_reminder, False
        if reminder:
            limit = None if where is Lands.BETWEEN_STEPS else held.pop(_caller(), None)
        else:
            limit = self._raised_by_theirs(number, frame)
        if limit is None:
            return
        if where is Lands.IN_THEIR_CODE:
            if marked:
                marked.f_locals["step"].time_limit = limit
            raise limit
        if reminder:
            raise TimeLimit(limit)
        _hold(caller := _caller(), limit)
        with suppress(RuntimeError):  # with no thread to be had, it waits for the step
            start_new_thread(self._remind, (number, threading.get_ident(), caller))  # unlike `Thread`, takes no lock

    def _raised_by_theirs(self, number: int, frame: FrameType | None) -> BaseException | None:
        try:
            self._theirs(number, frame)
        except Exception as error:
            if _is_a_limit(error):
                return error
            raise
        return None

    def _remind(self, number: int, thread: int, caller: object) -> None:
        while True:
            time.sleep(_BLOCKED_AFTER)
            with _reminding:
                if caller not in held or not isinstance(signal.getsignal(number), _Handler):
                    return
                self._is_a_reminder = True
                signal.pthread_kill(thread, number)
