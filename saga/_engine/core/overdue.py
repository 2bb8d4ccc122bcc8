"""Bounds the threads that are left behind by calls that time out, since a thread cannot be stopped."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ..._rules.state import Leg
from ...effects.outcomes import NotSent
from .steps import Invoke, Pause, Procedure, Signal

PER_CALL = 4
PER_FUNCTION = 32
AT_ONCE = 256  # attempts of one blocking function with a timeout, since all of a burst may hang before any times out
MOST = 1024  # for one function, even if it answers other calls
_FIRST_PAUSE = 1.0  # seconds


class _Pile:
    """Calls that are still running. Once it is full, another is let through only after a pause, which doubles."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.size = 0
        self.suspects: set[object] = set()  # those left since a call was last answered in time
        self.pause = _FIRST_PAUSE
        self.last = 0.0  # when one was last left, or let through

    @property
    def full(self) -> bool:
        return len(self.suspects) >= self.room

    def refuses(self, now: float) -> bool:
        return self.size >= MOST or (self.full and 0 <= now - self.last < self.pause)


class Turns:
    """Lets `AT_ONCE` callers in, and the others in the order in which they came."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector may end a turn, from anywhere
        self._inside: set[Signal] = set()
        self._waiting: OrderedDict[Signal, None] = OrderedDict()

    def wait(self, turn: Signal) -> Procedure[None]:
        """However this ends, `end` must follow."""
        with self._lock:
            if len(self._inside) < AT_ONCE:
                return self._inside.add(turn)
            self._waiting[turn] = None
        while not turn.count:
            yield Pause(60.0, turn, 0, on_others=True)

    def end(self, turn: Signal) -> None:
        with self._lock:
            self._waiting.pop(turn, None)
            self._inside.discard(turn)
            if self._waiting and len(self._inside) < AT_ONCE:
                self._inside.add(following := self._waiting.popitem(last=False)[0])
                following.fire()


class Overdue:
    """The calls in this process that nobody waits for any more: by function, and by the leg that they were for."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._lock = threading.Lock()
        self._piles: dict[tuple[str, ...], _Pile] = {}
        self._turns: dict[tuple[str, str], Turns] = {}

    def turns(self, leg: Leg) -> Turns:
        name = leg.op.effect, leg.kind
        return self._turns.get(name) or self._turns.setdefault(name, Turns())

    def admit(self, leg: Leg, role: str = "") -> None:
        """Raise `NotSent` if too many such calls hang already. `role` is as in `Invoke`."""
        if not self._piles or leg.forced:
            return
        with self._lock:
            now, piles = self._now(), self._piles_of(leg, role)
            for pile in piles:
                if pile.refuses(now):
                    raise NotSent(
                        f"{pile.size} earlier calls of it have not returned, and each keeps a thread. Give its client"
                        " a timeout, so that they end"
                    )
            for pile in piles:
                if pile.full:
                    pile.last, pile.pause = now, 2 * pile.pause

    def invoke(self, step: Invoke) -> Procedure[Any]:
        assert step.leg
        self.admit(step.leg, step.role)
        return (yield from self.watch(step))

    def watch(self, step: Invoke) -> Procedure[Any]:
        """Make a call that was admitted, and count it for as long as it is left running."""
        leg, role, then, token, ended, counted = step.leg, step.role, step.late, object(), False, False
        assert leg

        # It must not refer to the step, as that cycle would leave the whole saga to the garbage collector.
        def late(value: Any, error: BaseException | None) -> Procedure[None]:
            nonlocal ended
            with self._lock:
                ended = True
                if counted:
                    self._remove(leg, role, token)
            if then:
                yield from then(value, error)

        step.late = late
        try:
            value = yield step
        except GeneratorExit:
            raise
        except BaseException as error:
            if step.left_running:
                with self._lock:
                    if counted := not ended:
                        self._add(leg, role, token)
            elif self._piles and isinstance(error, Exception):
                self._answered(leg, role)
            raise
        if self._piles:
            self._answered(leg, role)
        return value

    def _answered(self, leg: Leg, role: str) -> None:
        """The function works again, even if its earlier calls never return."""
        with self._lock:
            for pile in self._piles_of(leg, role):
                pile.suspects, pile.pause = set(), _FIRST_PAUSE

    def _piles_of(self, leg: Leg, role: str) -> list[_Pile]:
        return [self._piles[name] for name in _names(leg, role) if name in self._piles]

    def _add(self, leg: Leg, role: str, token: object) -> None:
        for name, room in zip(_names(leg, role), (PER_CALL, PER_FUNCTION), strict=True):
            pile = self._piles.setdefault(name, _Pile(room))
            pile.size, pile.last = pile.size + 1, self._now()
            pile.suspects.add(token)

    def _remove(self, leg: Leg, role: str, token: object) -> None:
        for name in _names(leg, role):
            pile = self._piles[name]
            pile.size -= 1
            pile.suspects.discard(token)
            if not pile.size:
                del self._piles[name]
            elif not pile.full:
                pile.pause = _FIRST_PAUSE


def _names(leg: Leg, role: str) -> tuple[tuple[str, ...], ...]:
    return (leg.key, role), (leg.op.effect, leg.kind, role)
