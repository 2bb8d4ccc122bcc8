"""Errors, receipts, results and answers in another process."""

import copy
import importlib
import inspect
import json
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from celery import Celery

import saga
from saga import Coordinator, InvalidCall, NotSent, Rejected, Retry, SagaError, Unresolved, effect
from tests.settling.children import CONTEXT

CARD = "4242424242424242"
BACKEND = Celery(backend="cache+memory://", set_as_current=False).backend


def by_celery(error):
    return BACKEND.exception_to_python(json.loads(BACKEND.encode(BACKEND.prepare_exception(error))))


WAYS = [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), by_celery]


@dataclass
class Quote:
    cents: int


@effect(stageable=False, sensitive="card", retry=Retry(attempts=1), wait=0)
def charge(card: str, how: str, amount: Decimal = Decimal(1), on: date | None = None) -> Quote:
    errors = {"rejected": Rejected, "denied": saga.Denied, "not_sent": NotSent, "lost": ConnectionError}
    if how in errors:
        raise errors[how](f"card {card} was not charged")
    return Quote(900)


@effect(read_only=True, sensitive="result")
def look_up() -> str:
    return CARD


@effect(key="mail")
def mail(to: str) -> None:
    if to == "nobody":
        raise Rejected("no such address")


@effect(wait=0)
def fax() -> None:
    raise ConnectionError


EFFECTS = [charge, look_up, mail, fax]


def in_a_saga(coordinator, id, tool, *args):
    with coordinator.saga(id) as s:
        return s.call(tool, *args)


def caught(fn, *args, **kwargs):
    with pytest.raises(SagaError) as raised:
        fn(*args, **kwargs)
    return raised.value


def public(error):
    return {name: value for name, value in vars(error).items() if not name.startswith("_")}


def kinds(base=SagaError):
    return {base}.union(*(kinds(it) for it in base.__subclasses__() if it.__module__.startswith("saga.")))


@pytest.fixture
def errors(make):
    """One of each class: raised by a saga where a few lines can do that, and otherwise made here."""
    for module in ("integrations", "stores.once", "_views.actions", "effects.declarative.reading"):
        importlib.import_module(f"saga.{module}")
    coordinator = make(EFFECTS)
    found = [
        caught(in_a_saga, coordinator, how, charge, CARD, how, Decimal("9.50"), date(2030, 1, 2))
        for how in ("rejected", "denied", "not_sent", "lost")
    ]
    found += [caught(in_a_saga, coordinator, "a", mail, "nobody"), caught(in_a_saga, coordinator, "u", fax)]
    in_a_saga(coordinator, "m", mail, "ada")
    found += [caught(in_a_saga, coordinator, id, mail, to) for id, to in [("m", "bo"), ("c", "bo"), ("i", [])]]
    found += [caught(mail, "ada"), caught(coordinator.receipt, "none")]
    turn = coordinator.turn("chat")
    turn.invoke("charge", {"card": CARD, "how": "lost"})
    answer = turn.finish("Done")
    made = {
        "Pruned": lambda kind: kind("s", "committed"),
        "ConfigError": lambda kind: kind("tools.toml", "one mistake", "another"),
        "Withheld": lambda kind: kind("Not done", {"n": 1}, answer.facts or pytest.fail("there are no facts")),
    }
    found += [NotSent("busy", retry_after=3), saga.StoreError("down", True), Rejected(ValueError(threading.Lock()))]
    for kind in kinds() - set(map(type, found)):
        needs = [it for it in inspect.signature(kind.__init__).parameters.values() if it.default is it.empty]
        plain = ["the message"] * max(1, sum(it.kind is it.POSITIONAL_OR_KEYWORD for it in needs) - 1)
        found.append(made[kind.__name__](kind) if kind.__name__ in made else kind(*plain))
    return found


def test_every_error_arrives_with_its_class_message_and_attributes(errors, subtests):
    assert set(map(type, errors)) >= {it for it in vars(saga).values() if inspect.isclass(it) and it in kinds()}
    for error in errors:
        with subtests.test(type(error).__name__):
            for way in WAYS:
                for arrived in (way(error), way(way(error))):
                    assert (type(arrived), str(arrived), public(arrived)) == (type(error), str(error), public(error))
            assert CARD.encode() not in pickle.dumps(error) and CARD not in repr(error.args)


def test_an_errors_operation_is_as_its_receipt_shows_it(make):
    coordinator = make(EFFECTS)
    error = caught(in_a_saga, coordinator, "s", charge, CARD, "lost", Decimal("9.50"))
    [entry] = coordinator.receipt("s").operations
    for way in WAYS[2:]:
        operation = way(error).operation
        assert operation and operation.args["card"] == "***" and operation.args["amount"] == Decimal("9.50")
        assert (operation.effect, operation.key, operation.state) == ("charge", entry.key, "unknown")
        assert operation.reason == entry.reason
        with pytest.raises(SagaError, match="was unknown, so it has no result"):
            _ = operation.value


def test_an_error_with_only_a_message_has_only_that_in_args():
    assert Rejected("no").args == NotSent("no").args == saga.StoreError("no").args == ("no",)


class Declined(Rejected):
    def __init__(self, code, bank):
        super().__init__(f"{bank} said {code}")
        self.code = code


def test_an_applications_subclass_keeps_its_own_attributes():
    arrived = pickle.loads(pickle.dumps(Declined(51, "the bank")))
    assert (type(arrived), arrived.code, arrived.args) == (Declined, 51, ("the bank said 51",))


def test_results_receipts_and_answers(make):
    coordinator = make(EFFECTS)
    with coordinator.saga() as s:
        result, secret = s.invoke("charge", {"card": CARD, "how": "well"}), look_up()
    turn = coordinator.turn("chat")
    turn.invoke("mail", {"to": "ada"})
    for it in (result, s.receipt, turn.finish("Sent")):
        assert pickle.loads(pickle.dumps(it)) == copy.deepcopy(it) == it
        assert CARD.encode() not in pickle.dumps(it)
    arrived = pickle.loads(pickle.dumps(result.operation))
    assert arrived.value == Quote(900)
    assert CARD.encode() not in pickle.dumps(secret)
    with pytest.raises(SagaError, match="its result was not sent to this process"):
        _ = pickle.loads(pickle.dumps(secret)).value
    with pytest.raises(InvalidCall), coordinator.saga():
        mail(arrived)


def in_another_process(url, how):
    with Coordinator(url, EFFECTS, background=False) as coordinator:
        return in_a_saga(coordinator, how, charge, CARD, how)


def test_through_a_process_pool(url):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        for how, kind in [("rejected", Rejected), ("lost", Unresolved)]:
            error = pool.submit(in_another_process, url, how).exception()
            assert type(error) is kind and error.operation.effect == "charge"
            assert CARD not in f"{error} {error.__cause__}"
        assert pool.submit(in_another_process, url, "well").result().value == Quote(900)
