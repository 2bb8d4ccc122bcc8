"""What does not fit a process's code is parked for one that it fits. It is never sent changed, and nothing aborts."""

import enum
import itertools
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import (
    AfterValidator,
    AnyUrl,
    BaseModel,
    Field,
    Json,
    RootModel,
    computed_field,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.dataclasses import dataclass as pydantic_dataclass
from typing_extensions import TypedDict

from saga import Call, SagaError, effect

from .versions import both_stores, finish, is_parked, model, record, recording, taking

SECRET = "hunter2"
AMOUNT, CENTS = {"charge": str, "amount": (int | None, None)}, {"charge": str, "cents": (int | None, None)}
REFUND = {"charge": SECRET, "amount": 500}
Old, New = model(**AMOUNT), model(**CENTS)
Refund, Void = model("Refund", **AMOUNT), model("Void", charge=str)
Colour, Fewer = enum.Enum("Colour", {"RED": "red", "BLUE": SECRET}), enum.Enum("Colour", {"RED": "red"})


def typed_dict(**fields):
    return TypedDict("Request", fields, total=False)


def refuse(value):
    raise ValueError(f"{value} is not allowed")


def crash(value):
    raise KeyError(value)


# The old annotation, the new one, the value, and a word of the reason.
MISFITS = {
    **{
        f"renamed, extra={it}": (Old, model(extra=it, **CENTS), REFUND, "amount")
        for it in ("ignore", "allow", "forbid")
    },
    "removed, extra=allow": (model(charge=str, amount=int), model(extra="allow", charge=str), REFUND, "amount"),
    "an extra field": (model(extra="allow", charge=str), Void, REFUND, "dropped"),
    "renamed behind an alias": (Old, model(charge=str, cents=(int, Field(0, alias="amount"))), REFUND, "amount"),
    "a dataclass": (record(**AMOUNT), record(**CENTS), REFUND, "amount"),
    "a pydantic dataclass": (
        pydantic_dataclass(record(**AMOUNT)),
        pydantic_dataclass(record(**CENTS)),
        REFUND,
        "amount",
    ),
    "a TypedDict": (typed_dict(charge=str, amount=int), typed_dict(charge=str, cents=int), REFUND, "amount"),
    "a dict that became a model": (dict, New, REFUND, "amount"),
    "in a list": (list[Old], list[New], [{"charge": "a"}, REFUND], "amount"),
    "in a dict": (dict[str, Old], dict[str, New], {SECRET: REFUND}, "amount"),
    "in a dict by number": (dict[int, tuple[Old]], dict[int, tuple[New]], {1: [REFUND]}, "amount"),
    "in a union": (Old | str, New | str, REFUND, "amount"),
    "in a root model": (RootModel[list[Old]], RootModel[list[New]], [REFUND], "amount"),
    "in a model": (model("Outer", inner=Old), model("Outer", inner=New), {"inner": REFUND}, "inner.amount"),
    "set to its default, as to clear it": (Old, New, {"charge": "c", "amount": None}, "amount"),
    "a removed member": (Refund | Void, Void, Refund(charge="c"), "union"),
    "a required field": (Void, model(charge=str, why=str), {"charge": "c"}, "why"),
    "text as a number": (str, int, "007", "changed"),
    "a number as a truth value": (int, bool, 1, "changed"),
    "a decimal as a float": (Decimal, float, Decimal("0.1"), "changed"),
    "a field's decimal as a float": (model(n=Decimal), model(n=float), {"n": Decimal("0.5")}, "changed"),
    "a moment as a date": (datetime, date, datetime(2031, 1, 1), "changed"),
    "a list as a set": (list[int], set[int], [1, 1], "changed"),
    "a removed enum member": (Colour, Fewer, Colour.BLUE, "enum"),
    "a narrower literal": (str, Literal["red"], SECRET, "literal"),
    "a new limit": (int, Annotated[int, Field(le=100)], 500, "less_than"),
    "a validator that clamps": (int, Annotated[int, AfterValidator(lambda n: min(n, 100))], 500, "changed"),
    "a validator that refuses": (str, Annotated[str, AfterValidator(refuse)], SECRET, "not valid"),
    "a validator that crashes": (str, Annotated[str, AfterValidator(crash)], SECRET, "KeyError"),
}


def stage(make, effects, call):
    with make(effects).saga("s") as s:
        call()
        s.suspend(600)


def assert_parked(receipt, word):
    assert is_parked(receipt), receipt.reason
    assert word in receipt.reason and SECRET not in receipt.reason


@pytest.mark.parametrize("change", MISFITS)
def test_an_argument_that_does_not_fit_waits_for_code_that_it_fits(make, change):
    before, after, value, word = MISFITS[change]
    old, new = taking(before, sent := []), taking(after, sent)
    stage(make, [old], lambda: old("7", value))
    assert_parked(finish(make([new])), word)
    assert sent == []
    assert finish(make([old])).state == "committed"
    assert sent == [old._contract.parameters.shapes["value"].validate(value)]


SIGNATURES = {
    "renamed": lambda charge, cents=None: cents,
    "removed": lambda charge: None,
    "renamed beside **kwargs": lambda charge, cents=None, **rest: cents,
    "a new required one": lambda charge, amount, why: amount,
}


@both_stores
@pytest.mark.parametrize("change", SIGNATURES)
def test_a_signature_that_does_not_fit(make, change):
    old = recording(lambda charge, amount=None: amount, sent := [])
    stage(make, [old], lambda: old(SECRET, 500))
    assert_parked(finish(make([recording(SIGNATURES[change], sent)])), "the argument")
    assert (finish(make([old])).state, sent) == ("committed", [500])


@pytest.mark.parametrize(
    ("before", "after", "kwargs", "expected"),
    [
        (lambda order, language="en": language, lambda order: order, {}, "7"),
        (lambda order, language="en": language, lambda order, tongue="en": tongue, {}, "en"),
        (lambda order, language="en", log=object: language, lambda order, log=object: order, {}, "7"),
        (lambda order, language="en": language, lambda order, **rest: rest, {}, {}),
        (lambda order, **rest: rest, lambda order, language="en", **rest: [language, rest], {"n": 1}, ["en", {"n": 1}]),
    ],
)
def test_a_default_that_one_version_lacks_is_no_misfit(make, before, after, kwargs, expected):
    old = recording(before, sent := [])
    stage(make, [old], lambda: old("7", **kwargs))
    assert (finish(make([recording(after, sent)])).state, sent) == ("committed", [expected])


# The old annotation, the new one, the value, and what is sent.
FITS = {
    **{
        f"a default that it lacks, extra={it}": (
            list[model(charge=str, note=(str, ""), rush=(int, 1))],
            list[kind := model(extra=it, charge=str, rush=(int, 2))],
            [{"charge": "c"}],
            [kind(charge="c", rush=1)],
        )
        for it in ("ignore", "allow", "forbid")
    },
    "a dataclass's default that it lacks": (record(**AMOUNT), kind := record(charge=str), {"charge": "c"}, kind("c")),
    "an added default": (Void, Refund, {"charge": "c"}, Refund(charge="c")),
    "an added default beside extra fields": (
        model(extra="allow", charge=str),
        kind := model(extra="allow", **CENTS),
        REFUND,
        kind(**REFUND),
    ),
    "a new alias": (
        Old,
        kind := model(charge=(str, Field(alias="id")), amount=int),
        REFUND,
        kind(id=SECRET, amount=500),
    ),
    "a model that became a dataclass": (Old, kind := record(**AMOUNT), REFUND, kind(**REFUND)),
    "a wider union": (Void, Void | Colour | None, {"charge": "c"}, Void(charge="c")),
    "a whole number as a float": (int, float, 500, 500.0),
    "an added enum member": (Fewer, Colour, "red", Colour.RED),
    "a limit that it keeps": (int, Annotated[int, Field(le=100)], 5, 5),
}


def as_data(value):
    return [*map(as_data, value)] if type(value) is list else dict(value) if isinstance(value, BaseModel) else value


@pytest.mark.parametrize("change", FITS)
def test_an_argument_that_fits_is_sent(make, change):
    before, after, value, expected = FITS[change]
    old = taking(before, sent := [])
    stage(make, [old], lambda: old("7", value))
    assert finish(make([taking(after, sent)])).state == "committed"
    assert as_data(sent) == as_data([expected])


nonces = itertools.count()


class Busy(BaseModel, extra="allow"):
    email: str = Field(alias="eMail")
    price: Decimal = 0
    tags: set[str] = set()
    token: str = ""
    raw: Json[list[int]] | None = None
    place: Path | AnyUrl | None = None
    domain: str | None = None

    @field_validator("email")
    @classmethod
    def lower(cls, email):
        return email.lower()

    @field_validator("token", mode="before")
    @classmethod
    def unseal(cls, token):
        return token.rpartition(":")[2]

    @field_serializer("token")
    def seal(self, token):
        return f"{next(nonces)}:{token}"

    @model_validator(mode="after")
    def derive(self):
        self.domain = self.email.partition("@")[2]
        return self

    @computed_field
    def size(self) -> int:
        return len(self.tags)


class Money(BaseModel):
    cents: int

    @model_serializer
    def text(self):
        return f"{self.cents} cents"

    @model_validator(mode="before")
    @classmethod
    def parse(cls, given):
        return {"cents": given.split()[0]} if isinstance(given, str) else given


class Point(NamedTuple):
    x: Annotated[int, AfterValidator(abs)]
    at: Void


class Tree(BaseModel):
    name: Annotated[str, AfterValidator(str.strip)] = ""
    children: list["Tree"] = []


@pytest.mark.parametrize(
    "value",
    [
        Busy(eMail="A@b.c", tags={"x", "y"}, token=SECRET, raw="[1]", place=Path("/a"), more=1),
        Money(cents=5),
        Point(1, Void(charge="c")),
        Tree(children=[Tree(name=" a ")]),
    ],
    ids=lambda it: type(it).__name__,
)
@pytest.mark.parametrize("beside_a_ref", [False, True])
def test_unchanged_code_parks_nothing(make, value, beside_a_ref):
    sent, draft = [], effect(lambda: "7", name="draft")
    old, same = (taking(type(value), sent, sensitive=True) for _ in range(2))
    stage(make, [draft, old], lambda: old(draft() if beside_a_ref else "7", value))
    assert (finish(make([draft, same])).state, sent) == ("committed", [value])


class TestRefs:
    @pytest.mark.parametrize(
        ("before", "after", "holding"),
        [
            (Old, New, lambda ref: {"charge": ref, "amount": 500}),
            (Old, model(extra="allow", **CENTS), lambda ref: {"charge": ref, "amount": 500}),
            (list[Old], list[New], lambda ref: [{"charge": "c", "amount": ref}]),
            (Void, model(charge=str, why=str), lambda ref: {"charge": ref}),
            (Old, model(charge=str, amount=(int, Field(0, alias="sum"))), lambda ref: {"charge": ref, "amount": 500}),
            (model(charge=(str, Field("", alias="id"))), model(charge=(str, "")), lambda ref: {"id": ref}),
            (str, int, lambda ref: ref),
            (str, Annotated[str, Field(max_length=1)], lambda ref: ref),
        ],
    )
    def test_an_argument_that_holds_one_is_parked_before_anything_is_sent(self, make, before, after, holding):
        sent = []
        draft, old = effect(lambda: sent.append("draft") or "007", name="draft"), taking(before, sent)
        stage(make, [draft, old], lambda: old("7", holding(draft())))
        assert_parked(finish(make([draft, taking(after, sent)])), "the argument value")
        assert sent == []
        assert (finish(make([draft, old])).state, len(sent)) == ("committed", 2)

    @pytest.mark.parametrize(
        ("before", "after", "holding", "expected"),
        [
            (Void, Void, lambda ref: {"charge": ref, "ignored": 1}, Void(charge="007")),
            (Tree, Tree, lambda ref: {"children": [{"name": ref}]}, Tree(children=[Tree(name="007")])),
            (Void, Refund, lambda ref: {"charge": ref}, Refund(charge="007")),
            (Old, New, lambda ref: {"charge": ref}, New(charge="007")),
            (str, str | int | None, lambda ref: ref, "007"),
            (list[str], Any, lambda ref: [ref], ["007"]),
        ],
    )
    def test_one_that_fits_is_filled_in(self, make, before, after, holding, expected):
        draft, old = effect(lambda: "007", name="draft"), taking(before, sent := [])
        stage(make, [draft, old], lambda: old("7", holding(draft())))
        assert (finish(make([draft, taking(after, sent)])).state, sent) == ("committed", [expected])

    def test_a_result_that_has_lost_the_field(self, make):
        send = taking(Any, sent := [])
        old, new = returning(Old, REFUND, sent), returning(New, REFUND, sent)
        stage(make, [old, send], lambda: send("7", old().ref("amount")))
        assert_parked(finish(make([new, send])), "amount")
        assert (finish(make([old, send])).state, sent) == ("committed", ["charged", 500])


def returning(annotation, value, sent, *, undo=False, confirm=False, snapshot=None, preview=None, **options):
    def charge() -> annotation:
        sent.append("charged")
        return value

    def before(call: Call) -> snapshot:
        return value

    def quote(call: Call) -> preview:
        return value

    declared = effect(charge, **options)
    if undo:
        declared.compensate(lambda call, result: sent.append(("undone", result, call.before)))
    if confirm:
        declared.confirm(lambda call, result: sent.append(("confirmed", result)))
    if snapshot:
        declared.snapshot(before)
    if preview:
        declared.preview(quote)
    return declared


UNDO, HOLD = {"undo": True}, {"undo": True, "confirm": True}


@pytest.mark.parametrize(
    ("how", "before", "after", "word"),
    [
        ("abort", (Old, UNDO), (New, UNDO), "amount of its result"),
        ("commit", (Old, HOLD), (New, HOLD), "amount of its result"),
        ("abort", (Old, UNDO | {"snapshot": Old}), (Old, UNDO | {"snapshot": New}), "amount of its snapshot"),
        ("commit", (Old, {"preview": Old}), (Old, {"preview": New}), "amount of its preview"),
        ("abort", (Old, UNDO), (Old, {}), "no undo"),
        ("commit", (Old, HOLD), (Old, UNDO), "no confirm"),
        ("commit", (Old, {}), (Old, HOLD), "never be confirmed"),
        ("abort", (Old, UNDO), (Old, UNDO | {"snapshot": Old}), "none was taken"),
    ],
)
def test_the_rest_of_what_a_call_stored(make, how, before, after, word):
    sent = []
    old, new = (returning(annotation, REFUND, sent, **parts) for annotation, parts in (before, after))
    stage(make, [old], old)
    so_far = list(sent)
    assert_parked(finish(make([new]), how), word)
    assert sent == so_far
    assert finish(make([old]), how).state == {"commit": "committed", "abort": "aborted"}[how]
    assert len(sent) == len(so_far) + 1 and (sent[-1] == "charged" or sent[-1][1] == Old(**REFUND))


def test_a_result_that_only_an_undo_would_need_does_not_hold_up_the_commit(make):
    old = returning(Old, REFUND, sent := [], undo=True)
    stage(make, [old], old)
    assert finish(make([returning(New, REFUND, sent, undo=True)])).state == "committed"


def test_an_undo_gets_a_result_without_the_default_that_it_lacks(make):
    old = returning(Old, {"charge": "c"}, sent := [], undo=True)
    stage(make, [old], old)
    strict = model(extra="forbid", charge=str)
    assert finish(make([returning(strict, None, sent, undo=True)]), "abort").state == "aborted"
    assert sent == ["charged", ("undone", strict(charge="c"), None)]


def test_a_replay_is_not_handed_a_changed_result(make):
    sent = []
    old, new = (returning(it, REFUND, sent, stageable=False) for it in (Old, New))
    with make([old]).saga("s"):
        old()
    with make([new]).saga("s"), pytest.raises(SagaError, match="amount of it is unknown here"):
        _ = new().value
    assert sent == ["charged"]


def test_a_check_does_not_abort_a_saga_over_a_call_that_it_cannot_read(make):
    def budget(plan):
        return all(op.args["value"].amount <= 500 for op in plan.operations)

    old, new = (taking(it, [], stageable=False) for it in (Old, New))
    with make([old], checks=[budget]).saga("s") as s:
        old("7", REFUND)
        s.suspend(600)
    assert_parked(finish(make([new], checks=[budget])), "amount")
    assert finish(make([old], checks=[budget])).state == "committed"


def test_a_verdict_given_without_the_code_is_converted_as_a_reply_is(make):
    Receipt, sent = model(at=date), []

    @effect(wait=0, stageable=False)
    def charge() -> Receipt:
        raise TimeoutError

    charge.compensate(lambda call, result: sent.append(result))
    with make([charge]).saga("s") as s:
        with pytest.raises(SagaError) as caught:
            charge()
        s.suspend(600)
    make().resolve(caught.value.operation.key, {"at": "2031-01-01", "note": "found"}, by="ana")
    assert (finish(make([charge]), "abort").state, sent) == ("aborted", [Receipt(at=date(2031, 1, 1))])
