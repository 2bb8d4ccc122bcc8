"""An attempt that nobody waits for any more is still an attempt, for as long as its thread runs."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest

from saga import Absent, Call, Coordinator, Retry, SagaError, effect
from saga._engine.core import running
from saga._rules import fold
from tests.calls.service import both_stores
from tests.settling.children import Children
from tests.settling.world import until

LEASE = 1.0
QUICK = Retry(backoff=0.01, max_backoff=0.05)


class Bank:
    """It has no keys. Its first request is held up in the client until `back` is set."""

    def __init__(self, back, **options):
        self.started, self.landed, self.probes = [], [], []

        @effect(retry=QUICK, **options)
        def wire(call: Call) -> str:
            self.started.append(call.key)
            if back and len(self.started) == 1:
                back.wait()
            self.landed.append(call.key)
            return "ok"

        @wire.probe(settles_within=0.05, every=0.1)
        def find(call: Call) -> str | Absent:
            self.probes.append(time.monotonic())
            return "ok" if call.key in self.landed else Absent()

        self.wire = wire

    def is_probed_for(self, seconds):
        until(lambda: len(self.landed) or (self.probes and self.probes[-1] - self.probes[0] > seconds))


def lands_once(bank, worker, back):
    bank.is_probed_for(1.5 * LEASE)
    assert len(bank.started) == 1
    back.set()
    until(lambda: worker.receipt("s").state == "committed")
    assert len(bank.landed) == 1


@both_stores
def test_absent_does_not_count_while_a_timed_out_release_runs(make, back):
    bank = Bank(back, timeout=0.05)
    sender = make([bank.wire], lease=LEASE)
    with sender.saga("s") as s:
        bank.wire()
        s.commit_later(600)
    sender.recover()
    sender.close()
    bank.probes.clear()
    lands_once(bank, make([bank.wire], lease=LEASE, background=True), back)


def test_absent_does_not_count_while_a_cancelled_call_runs(make, back):
    bank = Bank(back, stageable=False)
    coordinator = make([bank.wire], lease=LEASE, background=True)

    async def cancel_it():
        async with coordinator.saga("s") as s:
            call = asyncio.ensure_future(s.acall(bank.wire))
            await asyncio.to_thread(until, lambda: bank.started)
            call.cancel()
            await asyncio.wait([call])
            s.commit_later(600)

    asyncio.run(cancel_it())
    lands_once(bank, coordinator, back)


def test_absent_does_not_count_while_a_call_runs_whose_owner_was_ousted(make, back):
    bank = Bank(back, stageable=False)
    caller, other = make([bank.wire], lease=LEASE), make([bank.wire], lease=LEASE)

    def call():
        with suppress(SagaError), caller.saga("s"):
            bank.wire()

    (thread := threading.Thread(target=call)).start()
    store = other._runtime.store
    until(lambda: bank.started)
    until(lambda: store.claim("s", 0.01, store.load("s")))
    until(lambda: store.load("s").inbox)
    make([bank.wire], lease=LEASE, background=True)
    bank.is_probed_for(1.5 * LEASE)
    assert other.receipt("s").operations[0].state == "unknown"
    back.set()
    thread.join()
    until(lambda: other.receipt("s").operations[0].state == "confirmed")
    assert len(bank.landed) == 1


def test_absent_does_not_count_if_the_first_word_of_a_running_attempt_came_during_the_probe(make):
    sent = []

    @effect(stageable=False, retry=QUICK, wait=0)
    def wire(call: Call) -> str:
        sent.append(call.attempt)
        raise ConnectionError

    @wire.probe(settles_within=0.2)
    def find(call: Call) -> str | Absent:
        if resumed:
            running = {"e": "outcome", "op": 0, "attempt": 1, "epoch": 1, "is": "lost", "still_running": 600.0}
            store.post(store.load("s").uid, [{**running, "t": store.now()}])
        return Absent()

    coordinator, resumed = make([wire]), False
    store = coordinator._runtime.store
    with coordinator.saga("s") as s:
        with suppress(SagaError):
            wire()
        s.commit_later(600)
    time.sleep(0.3)
    resumed = True
    coordinator.recover()
    assert (sent, coordinator.receipt("s").operations[0].state) == ([1], "unknown")


def hang_for_ever(url):
    bank = Bank(threading.Event(), timeout=0.05)
    with (coordinator := Coordinator(url, [bank.wire], lease=LEASE, background=False)).saga("s") as s:
        bank.wire()
        s.commit_later(600)
    coordinator.recover()
    time.sleep(600)


def test_another_process_sends_it_again_only_once_the_first_has_died(make, url):
    bank = Bank(None)
    store = make()._runtime.store
    with Children() as children:
        child = children.start(hang_for_ever, url)
        until(lambda: (it := store.load("s")) and any(event.get("still_running") for event in it.events))
        worker = make([bank.wire], lease=LEASE, background=True)
        bank.is_probed_for(1.5 * running.SHORTEST)
        assert not bank.started
        child.kill()
    until(lambda: worker.receipt("s").state == "committed")
    assert len(bank.landed) == 1


@pytest.mark.parametrize("wait", [0, 60])
def test_an_undo_does_not_overtake_an_attempt_that_still_runs(make, back, wait):
    seats, log, started = set(), [], []

    @effect(idempotent=True, timeout=0.3, retry=QUICK)
    def take() -> None:
        started.append(1)
        if len(started) == 1:
            back.wait()
        seats.add("1A")
        log.append("take")

    @take.compensate(idempotent=True, wait=wait)
    def give_back(call, result) -> None:
        seats.clear()
        log.append("give back")

    coordinator = make([take], lease=LEASE, background=True)
    with suppress(LookupError), coordinator.saga("s"):
        take()
        if wait:
            threading.Timer(0.5, back.set).start()
        raise LookupError
    if not wait:
        assert coordinator.receipt("s").needs_attention
        coordinator.recover()
        assert log.count("give back") == 0
        back.set()
    until(lambda: coordinator.receipt("s").state == "aborted" and len(log) > len(started))
    assert (log[-1], seats, coordinator.receipt("s").needs_attention) == ("give back", set(), False)


def test_an_undo_does_not_wait_for_a_lone_attempt_that_has_landed(make, back):
    seats = set()

    @effect(timeout=0.05, retry=QUICK)
    def take() -> str:
        seats.add("1A")
        back.wait()
        return "1A"

    take.probe(lambda call: "1A" if seats else Absent())
    take.compensate(lambda call, result: seats.clear())
    with suppress(LookupError), make([take]).saga("s") as s:
        take()
        raise LookupError
    assert (s.receipt.state, seats) == ("aborted", set())


def test_saying_again_that_it_runs_puts_off_no_resend_or_probe():
    said = {"e": "outcome", "op": 0, "attempt": 1, "is": "lost", "still_running": 30.0}
    events = [
        {"e": "begun", "resume_within": 60.0, "t": 1.0},
        {"e": "called", "effect": "wire", "args": {}, "traits": "", "after": [], "t": 1.0},
        {"e": "sent", "op": 0, "t": 1.0},
        {**said, "t": 2.0},
        {**said, "t": 12.0},
    ]
    leg = fold.replay("s", "u", events).ops[0].do
    assert (leg.replied, leg.changed, leg.attempts[0].runs_until) == (2.0, 2.0, 42.0)
