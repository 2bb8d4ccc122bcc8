"""Shares a worker among effects, so that a service that hangs holds up only the sagas that need it.

Each pass over a saga has a slot. One that has spent too long in outside calls is *stalled*: it no longer counts against
the worker's concurrency, only against its effects' shares. A saga whose move is beyond that share is set aside, with
the effect in its row's `needs`, and the worker claims such rows only as the effect has room.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable

from ..._rules.planner import Agenda
from ..._rules.resolution import Move
from ..._rules.state import Leg

STALLED_AFTER = 1.0  # seconds
_STALLED_ROOM = 4  # times the concurrency. Shares shrink as stalled passes near it
_LEAST_SHARE = 1 / 8  # of the concurrency


class Slot:
    waits_for: str | None = None  # the effect that had no room for the saga's last moves
    look_again = math.inf  # when the saga has something to do without that effect, such as to abort at its deadline

    def __init__(self, slots: WorkerSlots, due: float, effect: str | None) -> None:
        self._slots = slots
        self.due = due  # it was due by then, and stays so if it is set aside
        self.stalls_at = time.monotonic() + STALLED_AFTER
        self.effects: Collection[str] = (effect,) if effect else ()  # those that it is calling, or was claimed for

    def admit(self, moves: list[Move], busy: Iterable[Leg], agenda: Agenda, check: str | None) -> list[Move]:
        """Those of the due moves that there is room for. `busy` has the legs that are being worked on already.

        A saga's checks share the worker as one effect does, under the name of the first, `check`.
        """

        def calls(move: Move) -> str | None:
            return check if move.kind == "check" else move.calls

        under_way = (leg.op.effect or (check if check in self.effects else None) for leg in busy)
        full = self.switch(set(filter(None, under_way)), set(filter(None, map(calls, moves))))
        self.waits_for = min(full, default=None)
        if not full:
            return moves
        coming = [*agenda.starts, *(advice.move for *_, advice in agenda.open if advice.move)]
        others = [move.at for move in coming if calls(move) not in full]
        reviews = [advice.review_at for *_, advice in agenda.open if advice.review_at is not None]
        self.look_again = min([*agenda.alarms, *others, *reviews], default=math.inf)
        return [move for move in moves if calls(move) not in full]

    def switch(self, under_way: set[str], wanted: set[str]) -> set[str]:
        """From now on it calls these. Returns those of the `wanted` that have no room, and are left out."""
        with self._slots.changed:
            self.effects = under_way
            crowded = self._slots.crowded() if wanted - under_way else {}
            full = {name for name in wanted - under_way if crowded.get(name) == 0}
            self.effects = under_way | (wanted - full)
        return full


class WorkerSlots:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._least = math.ceil(concurrency * _LEAST_SHARE)
        self._taken: dict[Slot, None] = {}  # oldest first
        self.changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._taken)

    def take(self, due: float, effect: str | None) -> Slot:
        with self.changed:
            self._taken[slot := Slot(self, due, effect)] = None
            return slot

    def give_back(self, slot: Slot) -> None:
        with self.changed:
            del self._taken[slot]
            self.changed.notify_all()

    def room(self) -> int:
        """How many more sagas may be claimed."""
        with self.changed:
            stalled = len(self._stalled())
            return max(self._share(stalled) - (len(self._taken) - stalled), 0)

    def crowded(self) -> dict[str, int]:
        """The effects that have stalled passes, each with how many more passes may call it."""
        with self.changed:
            if not (stalled := self._stalled()):
                return {}
            counts, share = Counter(it for slot in self._taken for it in slot.effects), self._share(len(stalled))
            return {effect: max(share - counts[effect], 0) for slot in stalled for effect in slot.effects}

    def _share(self, stalled: int) -> int:
        """How many passes may be active, and how many may call one effect."""
        return max(min((_STALLED_ROOM * self._concurrency - stalled) // 2, self._concurrency), self._least)

    def _stalled(self) -> list[Slot]:
        now, found = time.monotonic(), []
        for slot in self._taken:
            if slot.stalls_at > now:
                break
            if slot.effects:
                found.append(slot)
        return found
