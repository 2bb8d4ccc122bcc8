"""Equal arguments give one business key and one resource, whichever version of the code names them."""

import dataclasses
import enum
from contextlib import suppress
from decimal import Decimal

import pytest
from pydantic import BaseModel

from saga import Busy, Conflict, effect
from saga.effects import names
from tests.settling.world import on_sqlite

pytestmark = on_sqlite


class Kind(str, enum.Enum):  # noqa: UP042 (a StrEnum formats as its value already)
    FULL = "full"


class Before(BaseModel):
    charge: str


class After(Before):
    note: str = ""


Record = dataclasses.make_dataclass("Record", [("charge", str)])
Larger = dataclasses.make_dataclass("Record", [("charge", str), ("note", str, "")])
EQUAL = [
    ("full", Kind.FULL),
    (5, 5.0),
    (Decimal("5.50"), Decimal("5.5")),
    (Before(charge="c"), After(charge="c")),
    (Record("c"), Larger("c")),
]


def paying(sent, value, **options):
    def pay(what):
        sent.append(what)

    pay.__annotations__["what"] = type(value)
    return effect(pay, stageable=False, wait=0, **options)


def attempt(make, sent, value, **options):
    pay = paying(sent, value, **options)
    with make([pay]).saga():
        pay(value)


@pytest.mark.parametrize("values", EQUAL + [pair[::-1] for pair in EQUAL], ids=repr)
def test_a_repeat_under_a_business_key_is_never_sent(make, values):
    sent = []
    attempt(make, sent, values[0], key="pay:{what}")
    with suppress(Conflict):  # a whole number and a float are one key, and are not the same argument
        attempt(make, sent, values[1], key="pay:{what}")
    assert len(sent) == 1


def test_other_values_have_other_keys(make):
    sent, values = [], [5.0, 50.0, 0.5, 0.05, Decimal("1.50E+10"), Decimal("1.5E+100"), After(charge="c", note="x")]
    for value in [*values, After(charge="c")]:
        attempt(make, sent, value, key="pay:{what}")
    assert len(sent) == 8


@pytest.mark.parametrize(("old", "new"), EQUAL, ids=repr)
def test_a_resource_is_held_against_both(make, old, new):
    sent = []
    first = paying(sent, old, writes="account:{what}")
    with make([first]).saga("holder") as s:
        first(old)
        s.suspend(600)
    with pytest.raises(Busy):
        attempt(make, sent, new, writes="account:{what}")
    assert len(sent) == 1


@pytest.mark.parametrize("value", [Kind.FULL, 5.0, Before(charge="c")], ids=repr)
def test_a_key_as_the_first_release_spelt_it_still_stops_a_repeat(make, monkeypatch, value):
    sent = []
    with monkeypatch.context() as released:
        released.setattr(names, "_STEADY", names._FORMATTER)
        attempt(make, sent, value, key="pay:{what}")
    attempt(make, sent, value, key="pay:{what}")
    assert len(sent) == 1
