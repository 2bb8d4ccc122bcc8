"""The journal's clock steps, on a host or on a real server, and the service's ledger shows no harm."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest
from sqlalchemy import NullPool, create_engine

from saga import Aborted, Absent, Call, Retry, SagaError, Unresolved, effect
from saga.stores import clock
from saga.stores.urls import parse
from tests.calls.service import BRIEF, LONG, ChangeOfPlan, Later, Service, Slow, lost_reply, lost_request
from tests.settling.world import until

BOUND = 1000  # seconds, which pass only when a test says so
PROBE = {"settles_within": BOUND, "every": 5}

# The server's own clock cannot be set, so its database gets a function that comes before the built-in one.
_SHIFTED = """
CREATE TABLE shift AS SELECT 0::float8 AS seconds;
CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql
    AS 'SELECT pg_catalog.clock_timestamp() + make_interval(secs => seconds) FROM public.shift';
ALTER DATABASE "{}" SET search_path = public, pg_catalog
"""


class Time:
    """True time, which a test can skip through, and the journal's clock, which it can step."""

    def __init__(self, url, monkeypatch):
        self.passed = self.stepped = self.suspended = 0.0
        self._booted = 0
        self._server = create_engine(parse(url), poolclass=NullPool) if url.startswith("postgres") else None
        self._sql(_SHIFTED.format(parse(url).database))
        self._monkeypatch = monkeypatch
        self.new_machine()

    def new_machine(self):
        """For the coordinators that are made from now on."""
        self._booted += 1
        world, number = self, self._booted

        class Machine(clock.Machine):
            id = f"machine {number}"

            def wall(self):
                return time.time() + world.passed + (0 if world._server else world.stepped)

            def steady(self):
                return time.monotonic() + world.passed - world.suspended + number * 1e5

        self._monkeypatch.setattr(clock, "Machine", Machine)

    def passes(self, seconds):
        self.passed += seconds
        self.steps(0)

    def steps(self, seconds):
        self.stepped += seconds
        self._sql(f"UPDATE shift SET seconds = {self.passed + self.stepped}")

    def _sql(self, text):
        if self._server:
            with self._server.begin() as connection:
                connection.exec_driver_sql(text)


@pytest.fixture
def world(url, monkeypatch):
    return Time(url, monkeypatch)


@pytest.fixture
def service():
    return Service()


def live(coordinator):
    return coordinator._runtime.live.copy().values()


def read_the_server_again(coordinator):
    """A process asks its server for the time only every few seconds."""
    store = coordinator._runtime.store
    if isinstance(store.clock, clock.ServerClock):
        asked = store.clock.machine.steady()
        store.clock.set(store._ask_the_time(), asked)


def leave_open(coordinator, book):
    with coordinator.saga("s") as s:
        with pytest.raises(Unresolved):
            book("a")
        s.commit_later(1e6)


def recover(make, effects):
    """As a job that runs once."""
    with make(effects) as job:
        job.recover()
        return job.receipt("s")


@pytest.mark.parametrize("prober", ["the same process", "a new process", "a new machine"])
def test_a_step_forward_does_not_make_absent_count(make, world, service, prober):
    book = service.effect(probe=PROBE, wait=BRIEF)
    service.next("book", on_its_way := Later(TimeoutError()))
    leave_open(first := make([book]), book)
    world.passes(20)
    world.steps(5 * BOUND)
    if prober == "a new machine":
        world.new_machine()
    coordinator, asked = first if prober == "the same process" else make([book]), service.lookups
    until(lambda: service.lookups > asked, step=coordinator.recover)
    on_its_way.land()
    world.passes(20)
    assert (recover(make, [book]).state, service.ledger) == ("committed", ["book a"])


def test_a_step_back_does_not_hold_a_caller_past_its_wait(make, world):
    @effect(stageable=False, wait=1)
    def book() -> None:
        raise TimeoutError

    @book.probe(every=0.05)
    def find(call: Call) -> Absent:
        if not world.stepped:
            world.steps(-BOUND)
            read_the_server_again(coordinator)
        return Absent()

    coordinator, states = make([book]), []

    def call():
        with coordinator.saga() as s:
            with suppress(Unresolved):
                book()
            states.append(s.receipt.operations[0].state)
            s.commit_later(1e6)

    threading.Thread(target=call, daemon=True).start()
    assert until(lambda: states, within=20) == ["unknown"]


def test_a_step_forward_does_not_cut_short_the_wait_for_a_resource(make, world):
    @effect(stageable=False, idempotent=True, writes="room", wait=BOUND)
    def book() -> None: ...

    coordinator = make([book], lease=10 * BOUND)
    store = coordinator._runtime.store

    def second():
        with coordinator.saga("second"):
            book()

    with ThreadPoolExecutor(1) as pool:
        with coordinator.saga("first"):
            book()
            waiter = pool.submit(second)
            until(lambda: any(it.saga.id == "second" and it.locks._waiting for it in live(coordinator)))
            time.sleep(0.3)
            before = store.now()
            world.steps(2 * BOUND)
            read_the_server_again(coordinator)
            assert store.now() > before + BOUND
            assert not wait([waiter], 1.5).done
        waiter.result()


def test_a_step_forward_does_not_end_an_abort_while_the_call_can_land(make, world, service):
    book = service.effect(probe=PROBE, wait=BRIEF)
    service.next("book", on_its_way := Later(TimeoutError()))
    with suppress(ChangeOfPlan, SagaError), make([book]).saga("s"):
        with pytest.raises(Unresolved):
            book("a")
        raise ChangeOfPlan
    world.steps(5 * BOUND)
    assert recover(make, [book]).state == "aborting"
    on_its_way.land()
    world.passes(20)
    assert (recover(make, [book]).state, service.ledger) == ("aborted", ["book a", "unbook a"])


@pytest.mark.parametrize(("between", "runs"), [("nothing", 1), ("a suspend", 2), ("a restart", 2), ("new machines", 3)])
def test_jobs_settle_a_lost_request_with_no_person(make, world, service, between, runs):
    book = service.effect(probe=PROBE, wait=BRIEF)
    service.next("book", lost_request)
    leave_open(make([book]), book)
    states = []
    for run in range(runs):
        world.passes(BOUND + 20)
        if between == "a suspend" and not run:
            world.suspended += BOUND
        if between == "new machines" or (between == "a restart" and not run):
            world.new_machine()
        states.append(recover(make, [book]).state)
    assert (states.index("committed") + 1, service.ledger) == (runs, ["book a"])


def start_slow_call(coordinator, book, service):
    def call():
        with suppress(SagaError), coordinator.saga("s") as s:
            with suppress(Unresolved):
                book("a")
            s.commit_later(1e6)

    service.next("book", slow := Slow())
    (caller := threading.Thread(target=call)).start()
    assert slow.arrived.wait(LONG)
    return slow, caller


def test_a_worker_that_sees_a_step_leaves_a_live_lease_alone(make, world, service, monkeypatch):
    book = service.effect(probe=PROBE)
    owner, worker = make([book], lease=600), make([book], lease=600)
    worker.recover()
    monkeypatch.setattr(owner._runtime, "ensure_heartbeat", lambda: None)  # the worker looks before it has renewed
    slow, caller = start_slow_call(owner, book, service)
    world.passes(20)
    world.steps(5 * BOUND)
    claimed = worker.recover() + worker.recover()
    slow.finish()
    caller.join()
    assert claimed == 0


def test_a_lease_that_only_looks_lapsed_does_not_end_its_attempt(make, world, service, monkeypatch):
    book = service.effect(probe={"settles_within": 10, "every": 5})
    owner = make([book], lease=600)
    monkeypatch.setattr(owner._runtime, "ensure_heartbeat", lambda: None)
    slow, caller = start_slow_call(owner, book, service)
    world.steps(5 * BOUND)
    for _ in range(3):
        with make([book]) as job, suppress(SagaError):
            job.recover()
        world.passes(100)
    state = make([book]).receipt("s").state
    slow.finish()
    caller.join()
    assert service.lookups >= 3
    assert (state, len(service.requests)) == ("aborting", 1)


@pytest.mark.parametrize("fault", ["a step back", "a suspend"])
def test_a_key_that_has_expired_is_not_used_again(make, world, service, fault):
    book = service.effect(idempotent=BOUND, wait=BRIEF, retry=Retry(backoff=10))
    service.next("book", lost_reply)
    leave_open(make([book]), book)
    world.passes(BOUND + 100)
    service.records.clear()
    if fault == "a suspend":
        world.suspended += BOUND
    else:
        world.steps(-BOUND)
        if world._server:
            world.new_machine()
    assert (recover(make, [book]).needs_attention, service.ledger) == (True, ["book a"])


def test_a_key_that_is_alive_is_still_used_after_a_step_back(make, world, service):
    book = service.effect(idempotent=BOUND, wait=BRIEF, retry=Retry(backoff=10))
    service.next("book", lost_reply)
    leave_open(make([book]), book)
    world.passes(600)
    world.steps(-500)
    assert (recover(make, [book]).state, service.ledger) == ("committed", ["book a"])


@pytest.mark.parametrize(("passed", "ledger"), [(BOUND - 100, ["book a"]), (BOUND + 100, [])])
def test_a_step_back_does_not_prolong_an_approval(make, world, service, passed, ledger):
    book = service.effect(approval=True)
    coordinator = make([book])
    with coordinator.saga("s") as s:
        key = book("a").key
        s.commit_later(1e6)
    coordinator.approve(key, by="ada", expires_in=BOUND)
    world.passes(passed)
    world.steps(-800)
    recover(make, [book])
    assert service.ledger == ledger


def test_a_step_back_does_not_prolong_a_hold(make, world):
    confirmed = []
    hold = effect(lambda: "held", name="hold", idempotent=True)
    hold.compensate(lambda call, result: None)
    hold.confirm(expires_in=BOUND)(lambda call, result: confirmed.append(result))
    with pytest.raises(Aborted, match="expiry"), make([hold], lease=1e4).saga():
        hold()
        world.passes(BOUND + 1)
        world.steps(-800)
    assert confirmed == []


def test_a_process_that_takes_over_from_itself_reports_its_running_attempt(make, world, service, monkeypatch):
    book = service.effect(probe=PROBE)
    owner = make([book], lease=600)
    slow, caller = start_slow_call(owner, book, service)
    monkeypatch.setattr(owner._runtime.writer, "submit", lambda journal: None)  # its lease is not renewed
    world.passes(700)
    until(lambda: service.lookups, step=owner.recover)
    try:
        until(lambda: "still_running" in str(owner._runtime.store.load("s")))
    finally:
        slow.finish()
        caller.join()
