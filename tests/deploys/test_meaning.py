"""Equal plain data can mean something else after a deploy, and a valid value need not be valid input."""

import enum
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, RootModel, create_model, model_validator

from saga import InvalidCall

from .test_fit import assert_parked, returning, stage
from .versions import finish, model, record, recording, taking

T = TypeVar("T")


def renumbered(base):
    return base("Kind", "partial full"), base("Kind", "credit partial full")


def route(*names):
    return NamedTuple("Route", [(name, str) for name in names])


def with_bare_values(kind):
    return create_model("Request", __config__={"use_enum_values": True}, kinds=list[kind])


Old, New = renumbered(enum.Enum)
OldInt, NewInt = renumbered(enum.IntEnum)
OldFlag, NewFlag = renumbered(enum.Flag)
Text = enum.Enum("Kind", {"partial": "p", "full": "f"})
Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
Moment = Annotated[datetime, BeforeValidator(lambda seconds: datetime.fromtimestamp(seconds, UTC))]
Words = Annotated[list[str], BeforeValidator(lambda text: text.split(","))]
Email, Sms = model("Email", to=str), model("Sms", to=str)
Price = model(cents=Cents)
AMOUNT, CENTS = {"n": int, "amount": (int, 500)}, {"n": int, "cents": (int | None, None)}
LOOSE = {"note": (str, None)}

# The old annotation, the new one, the value, and a word of the reason.
CHANGED = {
    "an enum": (Old, New, Old.full, "enum"),
    "an int enum, deep down": (
        model(a=list[record(b=OldInt)]),
        model(a=list[record(b=NewInt)]),
        {"a": [{"b": 1}]},
        "a.b",
    ),
    "a key": (dict[Old, int], dict[New, int], {Old.full: 1}, "enum"),
    "in a set": (frozenset[Old], frozenset[New], {Old.full}, "enum"),
    "flags": (OldFlag, NewFlag, OldFlag.partial | OldFlag.full, "enum"),
    "bare values": (with_bare_values(Old), with_bare_values(New), {"kinds": [Old.full]}, "kinds"),
    "swapped text": (Text, enum.Enum("Kind", {"partial": "f", "full": "p"}), Text.full, "enum"),
    "a named tuple": (list[route("src", "dst")], list[route("dst", "src")], [("a", "b")], "named tuple"),
    "a model's default, renamed": (model(**AMOUNT), model(**CENTS), {"n": 1}, "amount"),
    "a dataclass's default, renamed": (record(**AMOUNT), record(**CENTS), {"n": 1, "amount": 500}, "amount"),
    "beside a default that is not valid": (model(**AMOUNT, **LOOSE), model(**CENTS, **LOOSE), {"n": 1}, "amount"),
    "scaled, and renamed": (Price, model(pence=(Cents, 0)), {"cents": 5}, "cents"),
    "scaled, with a new limit": (Price, model(cents=Annotated[Cents, Field(lt=9)]), {"cents": 5}, "cents"),
    "scaled, with another type": (model(cents=Cents, to=int), model(cents=Cents, to=str), {"cents": 5, "to": 1}, "to"),
    "scaled, with a required field": (Price, model(cents=Cents, to=str), {"cents": 5}, "to"),
    "a member that is gone": (Email | Sms, Email, Sms(to="1"), "Sms"),
}


@pytest.mark.parametrize("change", CHANGED)
def test_an_argument_or_a_result_that_would_mean_something_else_is_parked(make, change):
    before, after, value, word = CHANGED[change]
    send, charge = taking(before, sent := []), returning(before, value, sent, undo=True)
    stage(make, [send, charge], lambda: (charge(), send("7", value)))
    assert_parked(finish(make([taking(after, sent), charge])), word)
    with make([charge]).saga("t") as s:
        result = charge().value
        s.suspend(600)
    assert_parked(finish(make([returning(after, None, sent, undo=True)]), "abort", "t"), word)
    assert sent == ["charged"] * 2
    assert (finish(make([send, charge])).state, finish(make([charge]), "abort", "t").state) == ("committed", "aborted")
    assert sent[2:] == [result, ("undone", result, None)]


Grown = model(cents=Cents, note=(str, ""))
KEPT = {
    "a member added at the end": (Old, kind := enum.Enum("Kind", "partial full credit"), Old.full, kind.full),
    "a renamed text member": (Text, kind := enum.Enum("Kind", {"whole": "f"}), Text.full, kind.whole),
    "an old name kept as an alias": (Old, kind := enum.Enum("Kind", {"whole": 2, "full": 2}), Old.full, kind.whole),
    "a number that became an enum": (int, New, 1, New.credit),
    "a renamed default that is the same": (model(a=(int, 1)), kind := model(b=(int, 1)), {}, kind()),
    "scaled, with an added default": (Price, Grown, {"cents": 5}, Grown(cents=5)),
    "scaled, with a removed default": (Grown, Price, {"cents": 5}, Price(cents=5)),
}


@pytest.mark.parametrize("change", KEPT)
def test_one_that_means_the_same_is_sent(make, change):
    before, after, value, expected = KEPT[change]
    old = taking(before, sent := [])
    stage(make, [old], lambda: old("7", value))
    assert (finish(make([taking(after, sent)])).state, sent) == ("committed", [expected])


def test_a_default_member_is_not_taken_for_the_one_that_now_has_its_number(make):
    old = taking(Old, sent := [], Old.partial)
    stage(make, [old], lambda: old("7"))
    assert_parked(finish(make([taking(New, sent, New.credit)])), "enum")
    assert sent == []


def with_a_loose_default(cents: int = None):  # noqa: RUF013
    return cents


@pytest.mark.parametrize(
    ("after", "kwargs"),
    [
        (lambda: None, {"amount": 500}),
        (lambda cents=500: cents, {"amount": 500}),
        (lambda cents=None: cents, {}),
        (lambda cents=None, **rest: cents, {}),
        (with_a_loose_default, {}),
    ],
)
def test_a_value_is_not_lost_for_being_the_default(make, after, kwargs):
    old = recording(lambda amount=500: amount, sent := [])
    stage(make, [old], lambda: old(**kwargs))
    assert_parked(finish(make([recording(after, sent)])), "amount")
    assert (finish(make([old])).state, sent) == ("committed", [500])


Note, Memo = (record(name, n=Decimal, note=(str, None)) for name in ("Note", "Memo"))
Elsewhere = create_model("Email", __module__="elsewhere", to=str)
Event = model("Event", at=Moment, tags=Words, price=Price, kind=Old, extra="allow")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Event, Event(at=5, tags="a,b", price={"cents": 5}, kind=2, more=(1,))),
        (dict[str, Email | Sms], {"b": Sms(to="1"), "a": Email(to="1")}),
        (list[Note | Memo], [Memo(Decimal("1.0")), Note(1)]),
        (tuple[Sms | Email, Elsewhere], (Email(to="1"), Elsewhere(to="2"))),
        (RootModel[Cents], RootModel[Cents](5)),
    ],
)
def test_a_value_that_validation_would_not_give_again_comes_back_the_same(make, annotation, value):
    send, charge = taking(annotation, sent := []), returning(annotation, value, sent, undo=True)
    stage(make, [send], lambda: send("7", value))
    with make([charge]).saga("t") as s:
        charge()
        s.suspend(600)
    assert (finish(make([send])).state, finish(make([charge]), "abort", "t").state) == ("committed", "aborted")
    assert sent == ["charged", value, ("undone", value, None)]
    assert repr(sent[1]) == repr(sent[2][1]) == repr(value)


class Box(BaseModel, Generic[T]):
    item: T


class Doubling(BaseModel):
    n: int

    @model_validator(mode="after")
    def double(self):
        self.n *= 2
        return self


@pytest.mark.parametrize(
    ("annotation", "value", "cure"),
    [
        (Box, lambda: Box[Sms](item=Sms(to="1")), r"does not single out Box\[Sms\]"),
        (model(item=Any), lambda: {"item": Sms(to="1")}, "does not single out Sms"),
        (Words, lambda: "a,b", "put them on a model's fields"),
        (tuple[Cents, Sms], lambda: (5, Sms(to="1")), "put them on a model's fields"),
        (Doubling, lambda: Doubling(n=1), "leave a valid value as it is"),
    ],
)
def test_what_cannot_be_rebuilt_or_may_have_been_converted_twice_is_refused(make, annotation, value, cure):
    send = taking(annotation, sent := [])
    with make([send]).saga(), pytest.raises(InvalidCall, match=cure):
        send("7", value())
    assert sent == []
