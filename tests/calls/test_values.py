"""Values come back equal from the journal, or are refused before anything is sent."""

import enum
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, SecretStr

from saga import Call, InvalidCall, Pending, Rejected, SagaError, Unresolved, effect
from saga._engine.session import requests
from tests.settling.world import until

from .service import BRIEF, QUICK, both_stores, raises, replies, settle, states

MIB = 1 << 20
ODD = "a\0b\ud800c\\u0000"


class Cabin(enum.Enum):
    FIRST = 1


@dataclass
class Money:
    amount: Decimal
    at: datetime


class Ticket(BaseModel):
    seat_id: int = Field(alias="seatId")
    price: Money
    cabin: Cabin
    photo: bytes


class Login(BaseModel):
    password: SecretStr


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


MONEY = Money(Decimal("1.10"), datetime(2024, 1, 1, tzinfo=UTC))
VALUES = [
    (Decimal, Decimal("0.1000000000000000000000000000000010")),
    (datetime, datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))),
    (datetime, datetime(2024, 1, 1, 0, 0, 0, 1)),
    (tuple[date, time, timedelta], (date(2024, 2, 29), time(1, tzinfo=UTC), timedelta(-1, 1, 1))),
    (bytes, bytes(range(256))),
    (int, -(10**400)),
    (int, 2**53 + 1),
    (list[float], [math.nan, math.inf, -0.0, 1e22, 1e300, 5e-324, 1.0]),
    (str, ODD),
    (UUID, UUID(int=7)),
    (Path, Path("/a")),
    (Cabin, Cabin.FIRST),
    (dict[int, frozenset[str]], {1: frozenset("a")}),
    (Ticket, Ticket(seatId=1, price=MONEY, cabin=Cabin.FIRST, photo=b"\xff")),
    (Money | None, MONEY),
    (Any, {"$": "ref", "v": ["x"]}),
    (Any, {"zz": (1, True), ODD: None, "a": {2: b"x"}}),
    (Any, nested(100)),
]


def echo(annotation, seen, name="echo"):
    def do(call: Call, value: annotation) -> annotation:
        seen.append(value)
        return value

    declared = effect(do, name=name)
    declared.compensate(lambda call, result: seen.append((call.args["value"], result)))
    return declared


@both_stores
def test_arguments_and_results_come_back_equal_in_another_coordinator(make):
    seen = []
    effects = [echo(annotation, seen, f"echo{n}") for n, (annotation, _) in enumerate(VALUES)]
    with make(effects).saga("s") as s:
        for declared, (_, value) in zip(effects, VALUES, strict=True):
            declared(value)
        s.suspend(3600)
    seen.clear()
    assert make(effects).abort("s").state == "aborted"
    assert [repr(pair) for pair in reversed(seen)] == [repr((value, value)) for _, value in VALUES]


def loop():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "says"),
    [
        (SecretStr, lambda: "hunter2", "secret"),
        (Any, lambda: {"auth": [SecretStr("hunter2")]}, "secret"),
        (Login, lambda: {"password": "hunter2"}, "secret"),
        (int, lambda: "hunter2", "valid integer"),
        (Any, object, "cannot be journaled"),
        (Any, lambda: MONEY, "annotate it"),
        (Any, lambda: iter([1]), "cannot be journaled"),
        (Any, lambda: nested(101), "100 levels"),
        (Any, lambda: nested(5000), "100 levels"),
        (Any, loop, "cannot be journaled"),
        (str, lambda: "x" * (16 * MIB + 1), "16 MiB"),
        (list[str], lambda: ["é" * MIB] * 9, "16 MiB"),
    ],
)
def test_an_argument_that_cannot_is_refused(make, annotation, value, says):
    declared = echo(annotation, seen := [])
    with make([declared]).saga() as s, pytest.raises(InvalidCall, match=says) as caught:
        declared(value())
    assert seen == s.receipt.operations == []
    assert "hunter2" not in str(caught.value)


@both_stores
def test_an_argument_at_the_limit_is_sent_whole(make):
    measure = effect(lambda text: len(text), name="measure")
    with make([measure]).saga("s") as s:
        measure("x" * 16 * MIB)
        s.suspend(3600)
    assert make([measure]).commit("s").operations[0].result == 16 * MIB


def test_one_operation_too_many_is_refused_and_the_rest_commit(make, service, monkeypatch):
    assert requests.MAX_OPERATIONS == 100_000
    monkeypatch.setattr(requests, "MAX_OPERATIONS", 2)
    book = service.effect()
    with make([book]).saga():
        book("a")
        book("b")
        with pytest.raises(InvalidCall, match="at most 2 operations"):
            book("c")
    assert service.ledger == ["book a", "book b"]


def test_changing_an_argument_afterwards_changes_nothing_that_is_sent(make):
    sent, items = [], ["a"]

    @effect(idempotent=True, retry=QUICK)
    def send(items: list[str]) -> None:
        sent.append(items.pop())
        if len(sent) == 1:
            raise ConnectionError

    with make([send]).saga():
        send(items)
        items.append("b")
    assert sent == ["a", "a"]


@both_stores
def test_nul_and_lone_surrogates_in_errors_and_handles_are_recorded(make, service):
    book = service.effect(wait=BRIEF)
    service.next("book", raises(Rejected(ODD)), raises(OSError(ODD)), replies(Pending(ODD)))
    with make([book]).saga("s", scope=ODD, actor=ODD, context={ODD: ODD}) as s:
        for n, error in enumerate((Rejected, Unresolved, Unresolved)):
            with pytest.raises(error):
                book(f"{ODD}{n}")
        s.suspend(0)
    worker = make([book])
    until(lambda: worker.receipt("s").state == "aborting", step=worker.recover)
    receipt = worker.receipt("s")
    assert (states(receipt), len(service.requests)) == (["failed", "unknown", "pending"], 3)
    assert rb"a\x00b\ud800c" in str(receipt).encode()


def test_a_models_text_can_always_be_encoded(make):
    with make([echo(Any, [])]).saga() as s:
        for value in (ODD, [ODD], b"\xff", math.nan):
            result = s.invoke("echo", {"value": value})
            assert result.state == "confirmed" and result.text.encode()
        assert s.invoke("echo", {ODD: 1}).text.encode()
        s.proceed_without("echo")


class TestAResultTooLargeToKeep:
    BIG = "x" * 20_000_000

    @both_stores
    def test_it_runs_once_and_is_marked_as_cut(self, make, service):
        book = service.effect()
        service.next("book", lambda land: land() and self.BIG)
        with make([book]).saga("s"):
            assert len(book("a").value) == len(self.BIG)
        with make([book]).saga("s") as s, pytest.raises(SagaError, match="cut"):
            _ = book("a").value
        (entry,) = s.receipt.operations
        assert (entry.state, entry.cut, len(entry.result) < MIB, len(service.requests)) == ("confirmed", True, True, 1)

    def test_a_model_is_told_that_it_is_cut(self, make):
        with make([effect(lambda: self.BIG, name="dump", read_only=True)]).saga() as s:
            text = s.invoke("dump").text
        assert len(text) < MIB and "[cut" in text

    @pytest.mark.parametrize("probe", [True, False])
    @pytest.mark.parametrize("result", [BIG, object()], ids=["large", "unstorable"])
    def test_its_undo_asks_the_probe_or_is_flagged(self, make, probe, result):
        given = []
        dump = effect(lambda: result, name="dump")
        dump.compensate(lambda call, result: given.append(result))
        if probe:
            dump.probe(lambda call: result)
        with make([dump]).saga("s") as s:
            dump()
            s.suspend(3600)
        worker = make([dump])
        receipt = worker.abort("s")
        if probe:
            assert (settle(worker, "s").state, given == [result]) == ("aborted", True)
        else:
            assert (receipt.state, receipt.needs_attention, len(given)) == ("aborting", True, 0)
