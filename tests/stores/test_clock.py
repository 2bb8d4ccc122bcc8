"""A process reads the database's clock a little ahead, and not by the same amount as the next."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from sqlalchemy import NullPool, create_engine

from saga import Coordinator, Unresolved, effect
from saga._views.queues import retry_of
from saga.stores import postgres
from saga.stores.connect import open_store
from saga.stores.urls import parse
from tests.calls.service import BRIEF, Later, Service, lost_reply


@pytest.fixture
def read(postgres_url, monkeypatch):
    """Give a store one reading of a database's clock, which was taken as the reply left. Returns the store's time."""
    clock = SimpleNamespace(at=0.0, time=time.time)
    clock.monotonic = lambda: clock.at
    monkeypatch.setattr(postgres, "time", clock)

    def reading(round_trip, *, offset=1000):
        asked, clock.at = clock.at, clock.at + round_trip
        store._set_clock(clock.at + offset, asked)
        return store.now()

    with closing(open_store(postgres_url)) as store:
        yield reading


@pytest.mark.parametrize("slow", [0.2, 3])
def test_a_quick_reading_after_a_slow_one_does_not_turn_time_back(read, slow):
    times = [read(slow), *(read(0.01) for _ in range(400))]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(1000 + slow + 4.01, abs=1e-6)


def test_a_clock_that_was_set_back_is_followed(read):
    read(0.01)
    assert read(0.01, offset=400) == pytest.approx(400.03)


def test_work_that_is_due_at_once_is_found_by_a_process_whose_reading_is_earlier(postgres_url, monkeypatch):
    sent = []
    send = effect(name="send", open_world=True)(lambda what: sent.append(what))
    with (
        Coordinator(postgres_url, [send], background=False) as ahead,
        Coordinator(postgres_url, [send], background=False) as worker,
    ):
        now = ahead._runtime.store.now
        monkeypatch.setattr(ahead._runtime.store, "now", lambda: now() + 600)
        with ahead.saga() as s:
            key = send("released").key
            s.commit_later(3600)
        with create_engine(parse(postgres_url), poolclass=NullPool).begin() as connection:
            ahead.enqueue(connection, send, "enqueued")
        worker.recover()
        assert sorted(sent) == ["enqueued", "released"]
        ahead.report(key, None)
        assert worker.recover() == 1


@pytest.mark.parametrize("probe", [None, {"settles_within": 3600}], ids=["no probe", "a probe"])
def test_a_call_without_a_key_is_not_sent_again_when_the_reading_steps_back(make, monkeypatch, probe):
    service = Service()
    book = service.effect(probe=probe, wait=BRIEF)
    service.next("book", in_flight := Later(TimeoutError()))
    coordinator = make([book])
    now = coordinator._runtime.store.now
    monkeypatch.setattr(coordinator._runtime.store, "now", lambda: now() - (5 if service.requests else 0))
    with pytest.raises(Unresolved), coordinator.saga("s"):
        book("a")
    coordinator.recover()
    in_flight.land()
    assert (service.ledger, len(service.requests)) == (["book a"], 1)


def test_retrying_a_call_without_a_key_is_risky_to_a_process_whose_reading_is_earlier(make):
    service = Service()
    book = service.effect(wait=BRIEF)
    service.next("book", lost_reply)
    with make([book]).saga("s") as s:
        with pytest.raises(Unresolved):
            book("a")
        s.commit_later(3600)
    saga = s._session.execution.saga
    [leg] = saga.open
    assert retry_of(saga, leg, leg.first_sent - 0.1).risky
