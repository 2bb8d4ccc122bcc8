"""An operation or a ref is never taken for its value, and still serves as an object in its own right."""

import copy
import dataclasses
import html
import json
import logging
from collections import OrderedDict, namedtuple
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote, urlencode

import pytest
from pydantic import BaseModel

from saga import Aborted, InvalidCall, Rejected, Unresolved, effect

FALSE = [False, None, 0, "", [], {}]


class Shop:
    def __init__(self, make, **options):
        self.sent = []
        self.read = effect(lambda value: value, name="read", read_only=True)
        self.invoice = effect(lambda: {"number": "INV-1"}, name="invoice", open_world=True)
        self.mail = effect(lambda body: self.sent.append(body), name="mail")
        self.refuse = effect(self._refuse, name="refuse", stageable=False)
        self.saga = make([self.read, self.invoice, self.mail, self.refuse], **options).saga

    def _refuse(self):
        raise Rejected("no")


@pytest.fixture
def shop(make):
    return Shop(make)


@pytest.mark.parametrize("value", FALSE)
def test_a_false_result_takes_neither_branch(shop, run, value):
    async def plan(call):
        shop.sent.append("yes" if await call(shop.read, value) else "no")

    with pytest.raises(InvalidCall, match=r"read .* cannot be tested for truth\. Use its \.value"):
        run(shop.saga(), plan)
    assert shop.sent == []


def test_a_true_result_is_true(shop):
    with shop.saga():
        if shop.read(True):
            shop.mail("eligible")
        if not shop.read("blocked"):
            shop.mail("not blocked")
    assert shop.sent == ["eligible"]


@pytest.mark.parametrize("value", FALSE)
def test_the_operation_of_a_result_is_true_whatever_its_value(shop, value):
    with shop.saga() as s:
        assert s.invoke("read", {"value": value}).operation
        assert s.invoke("invoice").operation


def test_the_operation_of_an_error_is_true_and_is_the_callers(shop):
    with shop.saga():
        with pytest.raises(Rejected) as failed:
            shop.refuse()
        staged = shop.invoice()
        with pytest.raises(Unresolved) as early:
            _ = staged.value
        assert failed.value.operation and early.value.operation
        assert early.value.operation in {staged}
    assert early.value.operation.value == {"number": "INV-1"}


def test_comparing_with_a_value_compares_the_result(shop):
    with shop.saga():
        status = shop.read("paid")
        assert (status == "paid", status != "paid", status == "open", status != "open") == (True, False, False, True)
        assert status in ("open", "paid") and status in {"open", "paid"} and status not in {"open"}
        assert {"paid": 1}.get(status) == 1
        match status:
            case "paid":
                shop.mail("receipt")
    assert shop.sent == ["receipt"]


USES = {
    "truth": bool,
    "==": lambda it: it == "INV-1",
    "!=": lambda it: it != "INV-1",
    "in a list": lambda it: it in ["INV-1"],
    "<": lambda it: it < 5,
    "reflected": lambda it: 5 < it,  # noqa: SIM300
    "contains": lambda it: "number" in it,
    "+": lambda it: "Invoice " + it,
}


@pytest.mark.parametrize("use", USES)
def test_what_has_no_value_yet_says_so(shop, use):
    with shop.saga():
        staged = shop.invoice()
        for stand_in in (staged, staged.ref("number")):
            with pytest.raises(InvalidCall, match=r"\.value"):
                USES[use](stand_in)


def test_operations_are_objects_too(shop, caplog):
    with shop.saga():
        one, two, staged = shop.read("a"), shop.read("b"), shop.invoice()
        names = {one: "one", two: "two", staged: "staged"}
        assert one != two and one != staged and [None, one, staged, two].index(two) == 3
        assert staged.ref("number") == copy.deepcopy(staged.ref("number")) != staged.ref()
        logging.getLogger("app").warning("%s", staged)
        logging.getLogger("app").warning(f"{one} {staged.ref('number')}")
        messages = caplog.messages
        shop.mail(staged.key)
    assert [names[it] for it in (one, two, staged)] == ["one", "two", "staged"]
    assert messages == [
        "<operation invoice: staged>",
        f"<operation read: confirmed> <ref {staged.key}.number>",
    ]
    assert shop.sent == [staged.key]


class Letter(BaseModel):
    text: Any


@dataclasses.dataclass
class Note:
    text: Any


TEXTS = {
    "f-string": lambda it: f"Invoice {it}.",
    "repr": lambda it: f"{[it]!r}",
    "%": lambda it: "Invoice %s" % it,  # noqa: UP031
    "json": lambda it: json.dumps({"n": it}, default=str),
    "template": lambda it: Template("$n").substitute(n=it).upper(),
    "html": lambda it: html.escape(str(it)),
    "url": lambda it: f"https://shop.test/{quote(str(it))}",
    "form": lambda it: urlencode({"n": it}).encode(),
    "path": lambda it: Path(f"/invoices/{it}"),
    "deep": lambda it: {"a": [Letter(text=Note({str(it)}))]},
    "key": lambda it: {str(it): 1},
}
HOLDERS = {
    "model": lambda it: Letter(text=[it]),
    "dataclass": Note,
    "set": lambda it: {it},
    "key": lambda it: {it: 1},
    "OrderedDict": lambda it: OrderedDict(n=it),
    "namedtuple": namedtuple("Row", "n"),
    "also in the open": lambda it: [shared := [it], Note(shared), shared],
}


@pytest.mark.parametrize("body", [*TEXTS.values(), *HOLDERS.values()], ids=[*TEXTS, *HOLDERS])
def test_neither_is_sent_as_text_or_as_itself(shop, body):
    with shop.saga():
        for stand_in in (shop.read("INV-1"), shop.invoice(), shop.invoice().ref("number")):
            with pytest.raises(InvalidCall, match=r"\.value"):
                shop.mail(body(stand_in))
    assert shop.sent == []


def test_a_ref_in_a_dumped_model_or_dataclass_is_filled_in(shop):
    with shop.saga():
        number = shop.invoice().ref("number")
        shop.mail([Letter(text=number).model_dump(), dataclasses.asdict(Note(number))])
    assert shop.sent == [[{"text": "INV-1"}] * 2]


def test_text_that_only_looks_like_an_operation_is_sent(shop):
    text = "<operation overlord: confirmed> <ref name=a>"
    with shop.saga():
        repr([shop.read(1), shop.read(1).ref()])
        shop.mail(text)
    assert shop.sent == [text]


def test_resources_are_still_named_from_refs(make):
    invoice = effect(lambda: "INV-1", name="invoice", open_world=True)
    pay = effect(lambda number: number, name="pay", writes=lambda number: f"invoice:{number}" if number else None)
    with make([invoice, pay]).saga():
        paid = pay(invoice())
    assert paid.value == "INV-1"


@pytest.mark.parametrize(
    "check",
    [
        lambda plan: plan.operations[2].args["body"] != "INV-1",
        lambda plan: plan.operations[2].args["body"] not in {"INV-1"},
        lambda plan: bool(plan.operations[0]),
    ],
    ids=["a ref", "a ref in a set", "a read that gave False"],
)
def test_a_check_cannot_pass_on_a_stand_in(make, check):
    shop = Shop(make, checks=[check])
    with pytest.raises(Aborted), shop.saga():
        shop.read(False)
        shop.mail(shop.invoice().ref("number"))
    assert shop.sent == []


def test_a_check_can_ask_whether_the_plan_has_a_write(make):
    shop = Shop(make, checks=[lambda plan: bool(next((op for op in plan.operations if op.effect == "invoice"), None))])
    with shop.saga() as s:
        shop.invoice()
    assert s.receipt.state == "committed"
