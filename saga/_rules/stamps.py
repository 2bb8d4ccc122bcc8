"""The fields that many kinds of event share: when, about which leg, and by whom. They are part of the stored format."""

from typing import Literal, TypedDict

from .transitions import LegState


class Stamp(TypedDict, total=False):
    t: float  # every stored event has it: it is added when the event is recorded or posted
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
