"""Gives events their time, and a reading of the steady clock where `_rules/elapsed.py` needs one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._rules import elapsed
from ..._rules.events import JournalEvent, Origin
from ..._rules.stamps import ClockReading, Stamp
from ...stores.clock import Clock

if TYPE_CHECKING:
    from .execution import Execution


def add_reading(event: Stamp, clock: Clock) -> ClockReading | None:
    """The event has just been given its `t`."""
    machine = clock.machine
    if (id := machine.id) is None:
        return None
    steady, wall, error = round(machine.steady(), 6), round(machine.wall(), 3), round(clock.error(), 4)
    event["clock"] = {"id": id, "steady": steady, "wall": wall, "error": error}
    return event["clock"]


def stamp(execution: Execution, event: JournalEvent) -> None:
    event["t"] = now = execution.now()
    if event["e"] not in elapsed.TIMED:
        return
    began = event.pop("clock", None)
    if elapsed.needs_reading(execution.saga, event) and (reading := add_reading(event, execution.runtime.store.clock)):
        if began:
            reading["began"], reading["error"] = began["steady"], max(began["error"], reading["error"])
        if event["e"] == "sent":
            reading["lease"] = execution.journal.lease
            execution.journal.lease_time(now)  # from here on, the lease is never reckoned on an earlier clock


def begin_probe(execution: Execution) -> Origin:
    origin: Origin = {"via": "probe", "began": execution.now()}
    add_reading(origin, execution.runtime.store.clock)
    return origin


def now_after(execution: Execution, event: Stamp) -> float:
    """The time, leaving out any step back since this process recorded the event."""
    if "clock" not in event:
        return execution.now()
    since = execution.runtime.store.clock.machine.steady() - event["clock"]["steady"]
    return max(execution.now(), event["t"] + since)
