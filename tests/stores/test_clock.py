"""A process reads the database's clock a little ahead, and not by the same amount as the next."""

import pytest
from sqlalchemy import NullPool, create_engine

from saga import Coordinator, Unresolved, effect
from saga._views.queues import retry_of
from saga.stores.clock import Clock, Machine, ServerClock
from saga.stores.journal import Journal
from saga.stores.urls import parse
from tests.calls.service import BRIEF, Later, Service, lost_reply


class StillMachine(Machine):
    at, step = 0.0, 0.0

    def wall(self):
        return 5000 + self.at + self.step

    def steady(self):
        return self.at


@pytest.fixture
def clock():
    return ServerClock(StillMachine())


@pytest.fixture
def read(clock):
    """Give the clock one reading of a database's, which was taken as the reply left. Returns its time."""

    def reading(round_trip, *, offset=1000):
        asked = clock.machine.at
        clock.machine.at += round_trip
        clock.set(clock.machine.at + offset, asked)
        return clock.now()

    return reading


@pytest.mark.parametrize("slow", [0.2, 3])
def test_a_quick_reading_after_a_slow_one_does_not_turn_time_back(read, slow):
    times = [read(slow), *(read(0.01) for _ in range(400))]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(1000 + slow + 4.01, abs=1e-6)


@pytest.mark.parametrize("round_trip", [0.01, 2])
@pytest.mark.parametrize("offset", [400, 1600])
def test_a_step_is_followed_even_over_a_slow_link(read, round_trip, offset):
    read(0.01)
    assert read(round_trip, offset=offset) == pytest.approx(offset + 0.01 + 2 * round_trip)


def test_the_true_time_is_always_within_the_error(clock, read):
    for round_trip in (5, 3, 4, 0.01, 0.2, 6, 0.01):
        assert read(round_trip) - clock.error() - 1e-9 <= 1000 + clock.machine.at <= clock.now()


def test_a_slow_answer_is_asked_for_again(clock):
    delays = [5, 0.01]

    def ask():
        clock.machine.at += delays.pop(0)
        return 1000 + clock.machine.at

    clock.refresh(ask)
    assert clock.now() == pytest.approx(1005.02)


def test_a_step_forward_lapses_leases_only_once_their_owners_could_have_renewed():
    clock = Clock(machine := StillMachine())
    machine.step, found = 600, []
    for machine.at in (1, 30, 31):
        found.append(clock.lapsed_by(30))
    assert found == [5001, 5030, 5631]


def test_a_step_back_does_not_stretch_a_lease():
    clock = Clock(machine := StillMachine())
    journal = Journal("a", "u", 30, until=5030, clock=clock)
    machine.at, machine.step = 20, -600
    assert journal.lease_left(clock.now()) == 10
    assert journal.seal(clock.now()).due == 5050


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
