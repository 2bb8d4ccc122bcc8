"""A service that hangs takes a bounded number of threads, and holds up only the sagas that need it."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

from saga import Retry, SagaError, _worker, effect
from saga._engine.core import overdue, worker_slots
from tests.calls.service import both_stores
from tests.settling.world import until

HASTY = Retry(attempts=20, backoff=0.001, max_backoff=0.002)
SLOTS = 4


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(overdue, "_FIRST_PAUSE", 600.0)


def call(coordinator, tool, id=None):
    with suppress(SagaError), coordinator.saga(id) as s:
        tool()
    return s.receipt


@pytest.mark.parametrize("hung", ["tool", "read", "probe", "snapshot"])
def test_one_call_leaves_only_a_few_threads(make, back, no_trials, hung):
    threads = []

    def hang(call=None):
        threads.append(1)
        back.wait()

    def tool() -> None:
        if hung == "probe":
            raise ConnectionError
        hang()

    terms = {"read_only": True} if hung == "read" else {"idempotent": hung == "tool", "stageable": False}
    tool = effect(tool, timeout=0.01, retry=HASTY, wait=0.5, **terms)
    if hung == "snapshot":
        tool.compensate(lambda call, result: None)
    if hung in ("probe", "snapshot"):
        getattr(tool, hung)(hang)
    coordinator = make([tool])
    with coordinator.saga() as s:
        for _ in range(1 if hung in ("read", "snapshot") else 2):  # an open call is joined by its repeat
            with suppress(SagaError):
                tool()
        s.suspend(60)
    assert 1 <= len(threads) <= overdue.PER_CALL


def test_many_sagas_leave_only_so_many_threads_and_the_rest_are_not_sent(make, back, no_trials):
    threads = []

    @effect(stageable=False, timeout=0.005, wait=0)
    def crm() -> None:
        threads.append(1)
        back.wait()

    coordinator = make([crm])
    states = [call(coordinator, crm).operations[0].state for _ in range(overdue.PER_FUNCTION + 8)]
    assert states == ["unknown"] * overdue.PER_FUNCTION + ["failed"] * 8
    until(lambda: len(threads) == overdue.PER_FUNCTION)
    back.set()
    until(lambda: call(coordinator, crm).state == "committed")


@pytest.mark.parametrize("hangs", [True, False])
def test_a_burst_takes_turns_so_that_not_all_of_it_can_hang(make, back, no_trials, monkeypatch, hangs):
    monkeypatch.setattr(overdue, "AT_ONCE", 3)
    monkeypatch.setattr(overdue, "PER_FUNCTION", 1)
    inside, crowds = [], []

    @effect(stageable=False, timeout=0.5 if hangs else 45, wait=0)
    def crm() -> None:
        inside.append(1)
        crowds.append(len(inside))
        back.wait(None if hangs else 0.01)
        inside.pop()

    coordinator = make([crm])

    async def one():
        with suppress(SagaError):
            async with coordinator.saga() as s:
                await s.acall(crm)
        return s.receipt.operations[0].state

    async def burst():
        return Counter(await asyncio.gather(*(one() for _ in range(20))))

    assert asyncio.run(burst()) == ({"unknown": 3, "failed": 17} if hangs else {"confirmed": 20})
    assert max(crowds) <= 3


def test_a_service_is_used_again_though_its_hung_calls_never_return(make, back, monkeypatch):
    monkeypatch.setattr(overdue, "PER_FUNCTION", 2)
    monkeypatch.setattr(overdue, "_FIRST_PAUSE", 0.2)
    sent = []

    @effect(stageable=False, timeout=0.5, wait=0)
    def crm() -> None:
        sent.append(1)
        if len(sent) <= 2:
            back.wait()

    coordinator = make([crm])
    until(lambda: call(coordinator, crm).state == "committed")
    assert [call(coordinator, crm).state for _ in range(3)] == ["committed"] * 3


class Services:
    def __init__(self, make, back, monkeypatch, hung):
        monkeypatch.setattr(worker_slots, "STALLED_AFTER", 0.1)
        monkeypatch.setattr(_worker, "CONCURRENCY", SLOTS)
        self.started, self.done, self.mails = [], [], []

        def service(name):
            def send(n: int) -> None:
                self.started.append(name)
                back.wait()
                self.done.append((name, n))

            return effect(send, name=name)

        self.hung = [service(f"crm{n}") for n in range(hung)]
        self.mail = effect(lambda n: self.mails.append(n), name="mail")
        self.coordinator = make([*self.hung, self.mail])

    def queue(self, tool, count, within=600):
        for n in range(count):
            with self.coordinator.saga(f"{tool.name}-{within}-{n}") as s:
                tool(n)
                s.commit_later(within)

    def start_worker(self):
        runtime = self.coordinator._runtime
        runtime.worker = _worker.Worker(runtime, runtime.drivers, SLOTS)


@both_stores
@pytest.mark.parametrize(("by", "hung"), [("worker", 1), ("worker", 5), ("recover", 2)])
def test_hung_effects_do_not_stop_the_others(make, back, monkeypatch, hung, by):
    services, each, counts = Services(make, back, monkeypatch, hung), 2 * SLOTS, []
    for tool in services.hung:
        services.queue(tool, each)
    services.queue(services.mail, each)
    if by == "worker":
        services.start_worker()
    else:
        threading.Thread(target=lambda: counts.append(services.coordinator.recover())).start()
    until(lambda: len(services.mails) == each)
    assert max(Counter(services.started).values()) <= SLOTS
    assert len(services.started) <= 4 * SLOTS + hung

    back.set()
    until(lambda: len(services.done) == hung * each and (counts or by == "worker"))
    assert len(set(services.done)) == len(services.started) == hung * each
    assert counts == ([] if by == "worker" else [(hung + 1) * each])


def test_a_saga_that_is_set_aside_is_left_alone_and_still_meets_its_deadline(make, back, monkeypatch):
    services = Services(make, back, monkeypatch, 1)
    coordinator, (crm,) = services.coordinator, services.hung
    services.queue(crm, SLOTS)
    services.start_worker()
    until(lambda: len(services.started) == SLOTS)
    time.sleep(0.1)
    services.queue(crm, 1, within=500)
    services.queue(crm, 1, within=1.5)
    until(lambda: coordinator.receipt("crm0-1.5-0").state == "aborted")
    assert len(services.started) == SLOTS
    assert coordinator._runtime.store.load("crm0-500-0").epoch == 2


def test_one_healthy_effect_can_have_every_slot(make, monkeypatch):
    monkeypatch.setattr(_worker, "CONCURRENCY", SLOTS)
    together, met = threading.Barrier(SLOTS), []
    mail = effect(lambda: met.append(together.wait(45)), name="mail")
    coordinator = make([mail])
    for _ in range(3 * SLOTS):
        with coordinator.saga() as s:
            mail()
            s.commit_later(600)
    assert coordinator.recover() == len(met) == 3 * SLOTS


@pytest.mark.parametrize("hook", ["on_event", "checks"])
def test_a_hook_that_hangs_does_not_stop_the_sagas_that_can_do_without_it(make, back, monkeypatch, hook):
    monkeypatch.setattr(worker_slots, "STALLED_AFTER", 0.1)
    mails, calls = [], []
    mail = effect(lambda n: mails.append(n), name="mail")

    def hang(it):
        calls.append(1)
        back.wait()

    hooked, plain = make([mail], **{hook: hang}), make([mail])
    for n in range(8 * SLOTS):
        with (plain if n % 2 else hooked).saga() as s:
            mail(n)
            s.commit_later(600)
    worker = make([mail], **{hook: hang})._runtime
    worker.worker = _worker.Worker(worker, worker.drivers, SLOTS)
    until(lambda: len(mails) >= 4 * SLOTS)
    assert len(calls) <= 2 * SLOTS
    back.set()
    until(lambda: len(mails) == 8 * SLOTS)


def test_threads_that_hang_under_one_async_tool_leave_some_for_the_others(make, back, no_trials):
    async def crm() -> None:
        await asyncio.gather(*(asyncio.to_thread(back.wait) for _ in range(40)))

    async def look() -> int:
        return await asyncio.to_thread(int)

    crm, look = effect(crm, stageable=False, timeout=0.2, wait=0), effect(look, read_only=True, timeout=10)
    with make([crm, look]).saga() as s:
        with suppress(SagaError):
            s.call(crm)
        assert s.call(look).value == 0
        s.suspend(600)
