"""A process reads the database's clock a little ahead, and not by the same amount as the next."""

import pytest
from sqlalchemy import NullPool, create_engine

from saga import Coordinator, Unresolved, effect
from saga._views.queues import retry_of
from saga.stores.urls import parse
from tests.calls.service import BRIEF, Later, Service, lost_reply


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
    saga = s._session.run.saga
    [leg] = saga.open
    assert retry_of(saga, leg, leg.first_sent - 0.1).risky
