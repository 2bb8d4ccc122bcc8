"""The fields that many kinds of event share: when, about which leg, and by whom. They are part of the stored format."""

from typing import Literal, NotRequired, TypedDict

from .transitions import LegState


class ClockReading(TypedDict):
    """What a process's own clocks said as it stamped an event. `elapsed.py` says what follows from it."""

    id: str  # of the steady clock: one boot of one machine
    steady: float
    wall: float
    error: float  # how far `t` may be ahead of the journal's clock
    lease: NotRequired[float]  # in an intent: the length of its owner's lease
    began: NotRequired[float]  # in a probe's outcome: `steady` when the probe was sent


class Stamp(TypedDict, total=False):
    t: float  # every stored event has it: it is added when the event is recorded or posted
    clock: ClockReading  # only where a guarantee rests on the time since
    mail: int  # the row of the inbox that it came from


class AboutLeg(Stamp, total=False):
    op: int  # the operation's number. Every such event has it: `fold.leg_event` adds these two
    leg: Literal["undo", "confirm"]  # absent for the effect's own call


class Signed(Stamp, total=False):
    """A person's name and reason."""

    by: str
    why: str


class Verdict(Signed, total=False):
    seen: LegState  # the state that they saw. If it has changed since, their verdict does not override it
