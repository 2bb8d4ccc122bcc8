"""A repeat reaches its first call across a deploy that adds, removes or changes a default, and no other call does."""

import dataclasses
import enum
import functools
import os
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from typing import Literal, NamedTuple
from uuid import UUID, uuid4

import pytest
from pydantic import Field

from saga import Aborted, Conflict, Diverged, NotFound, Operation, Unresolved, effect
from saga._engine.session import numbered_calls, requests
from saga._internal import runtime_of
from saga.effects import identity
from tests.upgrades.test_released_process import released  # noqa: F401

from .versions import model, record, recording, taking


def plain(**kwargs):
    return lambda sent, **options: (recording(lambda order: order, sent, **options), kwargs)


def with_default(default, annotation=str, **kwargs):
    return lambda sent, **options: (taking(annotation, sent, default, **options), kwargs)


def passing(annotation, value):
    return lambda sent, **options: (taking(annotation, sent, **options), {"value": value})


def nested(line):
    order = model("Order", lines=list[line], by_sku=dict[int, tuple[line | None, ...]], named=dict[str, line])
    return passing(order, {"lines": [{"n": 1}, {"n": 2}], "by_sku": {7: [None, {"n": 3}]}, "named": {"a": {"n": 4}}})


def of(kind, **fields):
    return passing(kind, fields)


N = {"n": int}
AUTO_ID = Field(default_factory=uuid4)
Refund, Void = model("Refund", charge=str, cents=(int | None, None)), model("Void", charge=str)
Cat, Dog = (model(it.title(), kind=(Literal[it], it), name=str) for it in ("cat", "dog"))
Patch = model(n=int, phone=(str | None, None))
Tags = model(n=int, tags=(list[str], Field(default_factory=list)))
Stamped = record(n=int, id=(UUID, dataclasses.field(default_factory=uuid4)))
Before, After = enum.Enum("Kind", "partial full"), enum.Enum("Kind", "credit partial full")
Route, Reversed = (NamedTuple("Route", [(name, str) for name in it]) for it in (("src", "dst"), ("dst", "src")))


def changed_in_place():
    made = Tags(n=1)
    made.tags.append("gift")
    return made


SAME = {
    "an added argument": (plain(), with_default("en")),
    "an added argument, passed at its default": (plain(), with_default("en", value="en")),
    "an added number, passed as another kind": (plain(), with_default(0, Decimal, value=Decimal("0.00"))),
    "an added factory": (plain(), with_default(AUTO_ID, UUID)),
    "an added model": (plain(), with_default(Patch(n=1), Patch)),
    "a factory": (with_default(AUTO_ID, UUID), with_default(AUTO_ID, UUID)),
    "a default that is passed": (with_default("en"), with_default("en", value="en")),
    "a changed default": (with_default("en"), with_default("fr")),
    "a changed default, whose old value is passed": (with_default("en"), with_default("fr", value="en")),
    "an added field": (nested(model(**N)), nested(model(**N, note=(str, "")))),
    "an added field with a factory": (nested(model(**N)), nested(model(**N, id=(UUID, AUTO_ID)))),
    "an added field that is a list": (of(model(**N), n=1), of(Tags, n=1)),
    "an added field that is a model": (
        of(model(**N), n=1),
        of(model(**N, meta=(meta := model("Meta", id=(UUID, AUTO_ID)), Field(default_factory=meta))), n=1),
    ),
    "an added field, set to its default": (of(model(**N), n=1), of(Patch, n=1, phone=None)),
    "a field's changed default": (nested(model(**N, note=(str, "a"))), nested(model(**N, note=(str, "b")))),
    "a field's old default, passed": (of(model(k=(int, 1))), of(model(k=(int, 2)), k=1)),
    "a dataclass's added fields": (
        nested(record(**N)),
        nested(record(**N, note=(str, ""), tags=(list, dataclasses.field(default_factory=list)))),
    ),
    "a dataclass's added field with a factory": (of(record(**N), n=1), passing(Stamped, Stamped(1))),
    "an added dataclass that has a factory": (
        of(record("Outer", **N), n=1),
        of(
            record(
                "Outer",
                **N,
                meta=(
                    meta := record(id=(UUID, dataclasses.field(default_factory=uuid4))),
                    dataclasses.field(default_factory=meta),
                ),
            ),
            n=1,
        ),
    ),
    "a renamed member of a text enum": tuple(passing(enum.Enum("Kind", {it: "x"}), "x") for it in "ab"),
    "a renamed member with an added field": (
        passing(Void | Cat, Void(charge="c")),
        passing((new := model("Cancel", charge=str, why=(str, ""))) | Cat, new(charge="c")),
    ),
}
DIFFERENT = {
    "an added argument that is given": (plain(), with_default("en", value="fr")),
    "a default and another value": (with_default("en"), with_default("en", value="fr")),
    "each default, passed": (with_default("en", value="en"), with_default("fr", value="fr")),
    "the old default, and the new one passed": (with_default("en"), with_default("fr", value="fr")),
    "a factory's value that is given": (with_default(AUTO_ID, UUID), with_default(AUTO_ID, UUID, value=uuid4())),
    "an added field that is given": (of(model(**N), n=1), of(Patch, n=1, phone="1")),
    "a field left out, and cleared": (of(Patch, n=1), of(Patch, n=1, phone=None)),
    "a default that was changed in place": (of(Tags, n=1), passing(Tags, changed_in_place())),
    "members that differ in a default": (
        passing(Void | Refund, Refund(charge="c")),
        passing(Void | Refund, Void(charge="c")),
    ),
    "members that differ in their tags": (passing(Cat, Cat(name="x")), passing(Dog, Dog(name="x"))),
    "members in another order": (
        passing(list[Void | Refund], [Refund(charge="c"), Void(charge="c")]),
        passing(list[Void | Refund], [Void(charge="c"), Refund(charge="c")]),
    ),
    "two values of a dataclass's field with a factory": (passing(Stamped, Stamped(1)), passing(Stamped, Stamped(1))),
    "enum members that have had one number": (passing(Before, Before.partial), passing(After, After.credit)),
    "a named tuple's fields, swapped": (passing(Route, Route("a", "b")), passing(Reversed, Reversed("a", "b"))),
    "a dict's key that is None": (passing(dict, {"a": 1}), passing(dict, {"a": 1, "b": None})),
    "one and true": (passing(int | bool, 1), passing(int | bool, True)),
}


def from_the_top(coordinator, send, kwargs, id="s"):
    with coordinator.saga(id):
        send("7", **kwargs)


def by_key(coordinator, send, kwargs, id="s"):
    with coordinator.saga():
        send("7", **kwargs)


def by_pruned_key(coordinator, send, kwargs, id="s"):
    by_key(coordinator, send, kwargs)
    coordinator.prune(0)


def by_number(coordinator, send, kwargs, id="s"):
    """As Temporal's activity makes a call that its workflow has stored."""
    stored, _ = requests.store_arguments(send._contract, ("7",), kwargs, Operation, str)
    with suppress(NotFound):
        coordinator.receipt(id)
        return _numbered(coordinator, coordinator.resume(id), send, stored)
    return _numbered(coordinator, coordinator.saga(id), send, stored)


def _numbered(coordinator, saga, send, stored):
    with saga as s:
        s.suspend(600)
        call = numbered_calls.run_call(
            s._session, send._contract, requests.Stored(stored), 0, (), wait_for_pending=True
        )
        runtime_of(coordinator).drivers.run(call)


WAYS = [(from_the_top, None), (by_key, "{order}"), (by_pruned_key, "{order}"), (by_number, None)]


def repeats(make, versions):
    """For each way of repeating a call and each order of the versions: what was sent, and whether it was refused."""
    for n, (first, second) in enumerate([versions, versions[::-1]]):
        for way, key in WAYS:
            sent, refused = [], False
            for version in (first, second):
                send, kwargs = version(sent, key=key and f"{n}:{way.__name__}:{key}", stageable=False)
                coordinator = make([send])
                try:
                    way(coordinator, send, kwargs, f"{n}:{way.__name__}")
                except (Conflict, Diverged, Aborted):
                    refused = True
                coordinator.close()
            yield way.__name__, len(sent), refused


@pytest.mark.parametrize("change", SAME)
def test_a_repeat_is_known_by_both_versions(make, change):
    assert set(repeats(make, SAME[change])) == {(way.__name__, 1, False) for way, _ in WAYS}


@pytest.mark.parametrize("change", DIFFERENT)
def test_another_call_is_refused_by_both_versions(make, change):
    assert set(repeats(make, DIFFERENT[change])) == {(way.__name__, 1, True) for way, _ in WAYS}


def test_a_retry_sends_a_staged_call_with_the_default_that_it_was_stored_with(make):
    sent = []
    with make([old := taking(str, sent, "en")]).saga("s") as s:
        old("7")
        s.suspend(600)
    with make([new := taking(str, sent, "fr")]).saga("s"):
        new("7")
    assert sent == ["en"]


def test_a_decorated_tool_gets_the_default_that_its_call_was_stored_with(make):
    def decorated(default):
        def send(order, language=default):
            return language

        return recording(functools.wraps(send)(lambda *args, **kwargs: send(*args, **kwargs)), sent)

    sent = []
    with make([old := decorated("en")]).saga("s") as s:
        old("7")
        s.suspend(600)
    make([decorated("fr")]).commit("s")
    assert sent == ["en"]


def test_a_call_with_a_ref_keeps_its_defaults_once_it_is_filled_in(make):
    sent, draft = [], effect(lambda: "7", name="draft", stageable=False)
    for default in ("en", "fr"):
        with make([draft, send := taking(str, sent, default, key="order:{order}")]).saga():
            send(draft())
    assert sent == ["en"]


def test_an_approval_holds_for_a_retry_after_a_deploy(make):
    sent = []
    first = make([old := recording(lambda order: order, sent, approval=True)])
    with first.saga("s") as s:
        key = old("7").key
        s.suspend(600)
    first.approve(key, by="ana")
    with make([new := recording(lambda order, language="en": order, sent, approval=True)]).saga("s") as s:
        new("7")
    assert (sent, s.receipt.state) == (["7"], "committed")


@pytest.mark.parametrize("arguments", [{"order": "7"}, {"order": "7", "language": "en"}])
def test_a_model_that_starts_its_turn_again_after_a_deploy_repeats_nothing(make, arguments):
    sent = []
    for n, (fn, given) in enumerate(
        [(lambda order: order, {"order": "7"}), (lambda order, language="en": order, arguments)]
    ):
        with make([recording(fn, sent)]).turn("chat", "turn") as turn:
            said = turn.invoke("send", given, f"call-{n}")
            turn.finish("It is sent.")
    assert sent == ["7"] and said.state == "confirmed"


def test_two_calls_whose_keys_come_from_a_factory_are_not_one(make):
    Payment, sent = model(id=(UUID, AUTO_ID)), []

    @effect(key="pay:{payment.id}", stageable=False, wait=0)
    def pay(payment: Payment) -> None:
        sent.append(payment.id)
        raise TimeoutError

    pay.compensate(lambda call, result: None)
    first, second = Payment(), Payment()
    with make([pay]).saga() as s:
        for payment in (first, first, second):
            with suppress(Unresolved):
                pay(payment)
        s.suspend(600)
    assert sent == [first.id, second.id]


@pytest.mark.parametrize(("way", "key"), WAYS)
def test_a_refusal_warns_against_a_duplicate(make, way, key):
    send = taking(str, [], "en", key=key, stageable=False)
    way(make([send]), send, {})
    with pytest.raises((Conflict, Diverged), match="would happen twice") as caught:
        way(make([send]), send, {"value": "hunter2"})
    assert "hunter2" not in str(caught.value)
    assert way in (by_pruned_key, by_number) or "value)" in str(caught.value)


@pytest.mark.parametrize(("way", "key"), WAYS[:2])
def test_a_refusal_over_a_dataclasss_factory_names_the_cure(make, way, key):
    send = taking(Stamped, [], key=key, stageable=False)
    way(make([send]), send, {"value": (first := Stamped(1))})
    with pytest.raises((Conflict, Diverged), match="default_factory: pass that field"):
        way(make([send]), send, {"value": Stamped(1)})
    with pytest.raises((Conflict, Diverged)) as caught:
        way(make([send]), send, {"value": Stamped(2, first.id)})
    assert "default_factory" not in str(caught.value)


def test_a_call_is_not_compared_with_each_recorded_one(make, monkeypatch):
    compared, matches = [], identity.Identity.matches
    monkeypatch.setattr(identity.Identity, "matches", lambda *pair: compared.append(1) or matches(*pair))
    send = taking(Patch | None, sent := [], None)
    for numbers in (range(100), range(99, -1, -1)):
        with make([send]).saga("s"):
            for n in numbers:
                send("7", Patch(n=n))
    assert len(sent) == len(compared) == 100


FIRST_RELEASE = """
import sys
from pydantic import BaseModel
from saga import Coordinator, Unresolved, effect

class Line(BaseModel):
    n: int
    price: float = 0

@effect(key="order:{order}")
def send(order: str, lines: list[Line], language: str = "en", copies: int = 1) -> None: ...

@effect(wait=0)
def book() -> Line:
    raise TimeoutError

@effect
def ship(line: Line) -> None: ...

book.compensate(lambda call, result: None)
draft = effect(lambda: None, name="draft")

with Coordinator(sys.argv[1], effects=[send, book, draft, ship], background=False) as coordinator:
    with coordinator.saga("resolved") as s:
        try:
            book()
        except Unresolved as error:
            key = error.operation.key
        s.suspend(600)
    Coordinator(sys.argv[1], background=False).resolve(key, {"n": "2", "note": "found"}, by="ana")
    with coordinator.saga("with a ref") as s:
        ship(draft())
        s.suspend(600)
    for order in ("pruned", "live", "staged"):
        with coordinator.saga(order) as s:
            send(order, [Line(n=1)])
            if order == "staged":
                s.suspend(600)
        if order == "pruned":
            coordinator.prune(0)
"""


def test_what_the_first_release_stored_matches_and_fits_code_that_has_gained_defaults(released, url, make):  # noqa: F811
    env = os.environ | {"PYTHONPATH": str(released)}
    subprocess.run([sys.executable, "-c", FIRST_RELEASE, url], cwd=released, env=env, check=True)
    Line, sent = model(n=int, note=(str, ""), price=(Decimal | float, 0)), []

    @effect(key="order:{order}")
    def send(order: str, lines: list[Line], cc: str = "", language: str = "en", copies: int = 1, rush: bool = False):
        sent.append(order)

    @effect
    def book() -> Line: ...

    @effect
    def ship(line: Line) -> None:
        sent.append(line.n)

    book.compensate(lambda call, result: sent.append(result.n))
    coordinator = make([send, book, ship, effect(lambda: {"n": 3}, name="draft")])
    assert (coordinator.abort("resolved").state, coordinator.commit("with a ref").state) == ("aborted", "committed")
    for order in ("pruned", "live"):
        with coordinator.saga():
            send(order, [Line(n=1)])
        with pytest.raises(Conflict), coordinator.saga():
            send(order, [Line(n=1)], copies=2)
    for order in ("live", "staged"):
        with coordinator.saga(order):
            send(order, [Line(n=1)])
    assert sent == [2, 3, "staged"]
