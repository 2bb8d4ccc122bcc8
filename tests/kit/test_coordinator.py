"""The coordinator for tests: its clock, its faults, its crashes and its pytest plugin."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from saga import Absent, Busy, Call, Pending, Unresolved, Unsettled, effect
from saga._engine.core.telemetry import Telemetry
from saga.testing import Clock, Crash, TestCoordinator

from .shop import Shop, declare

DAY = 86_400


@pytest.fixture
def shop():
    return Shop(Clock())


def slow_check(clock, every):
    ready = clock() + DAY

    @effect(stageable=False, wait=2 * DAY)
    def check() -> str | Pending:
        return Pending()

    @check.probe(every=every)
    def poll(call: Call) -> str | Pending:
        return "passed" if clock() >= ready else Pending()

    return check, ready


@pytest.mark.parametrize(("every", "slack"), [(3600, 0), (1, 0.1 * DAY)])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_caller_waits_a_day(saga_coordinator, is_async, every, slack):
    check, ready = slow_check(clock := Clock(), every)
    coordinator = saga_coordinator([check], clock=clock)

    async def plan():
        async with coordinator.saga() as s:
            return (await s.acall(check)).value

    if is_async:
        assert asyncio.run(plan()) == "passed"
    else:
        with coordinator.saga():
            assert check().value == "passed"
    assert ready <= clock() <= ready + slack


@pytest.mark.parametrize("background", [True, False])
def test_workers_act_as_time_passes(saga_coordinator, shop, background):
    charge, _, _ = declare(shop=shop)
    coordinator = saga_coordinator([charge], background=background)
    with coordinator.saga("order") as s:
        charge(900)
        s.suspend(timedelta(days=7))
    coordinator.advance(timedelta(days=7, seconds=-1))
    assert shop.balance == 900
    asyncio.run(coordinator.aadvance(1))
    assert shop.balance == (0 if background else 900)
    assert (coordinator.recover(), shop.balance) == (not background, 0)


def test_an_open_block_keeps_its_lease(saga_coordinator, shop):
    charge, _, _ = declare(shop=shop)
    coordinator = saga_coordinator([charge])
    with coordinator.saga():
        charge(900)
        coordinator.advance(DAY)
    assert shop.balance == 900


@pytest.mark.parametrize(("fault", "charges"), [("lose_request", 1), ("lose_reply", 3)])
def test_only_a_lost_reply_reaches_the_service(saga_coordinator, shop, fault, charges):
    shop.keys = False
    charge, _, _ = declare(shop=shop)
    coordinator = saga_coordinator([charge])
    getattr(coordinator, fault)(charge, times=2)
    with coordinator.saga():
        charge(900)
    assert len(shop.charges) == charges


def test_a_late_request_lands_when_it_was_told_to_and_is_undone(saga_coordinator, shop):
    charge, _, _ = declare(shop=shop, idempotent=False, settles_within=600)
    coordinator, began = saga_coordinator([charge], clock=shop.clock), shop.clock()
    coordinator.arrive_late(charge, by=500)
    coordinator.lose_reply("charge.probe")
    coordinator.fail("charge.probe")
    with pytest.raises(Unresolved), coordinator.saga("order"):
        charge(900)
    assert not shop.charges
    coordinator.advance(3600)
    assert [at - began for _, _, at in shop.charges] == [500]
    assert (coordinator.receipt("order").state, shop.balance) == ("aborted", 0)


def test_a_failed_undo_waits_for_a_person(saga_coordinator, shop):
    charge, refund, _ = declare(shop=shop)
    coordinator = saga_coordinator([charge])
    coordinator.fail(refund)
    with suppress(LookupError), coordinator.saga("order"):
        paid = charge(900)
        raise LookupError
    coordinator.advance(DAY)
    assert coordinator.receipt("order").needs_attention and shop.balance == 900
    coordinator.retry(paid.key, by="ada")
    coordinator.advance(0)
    assert (coordinator.receipt("order").state, shop.balance) == ("aborted", 0)


def test_a_confirm_and_its_probe_can_be_struck(saga_coordinator):
    final = []

    @effect(idempotent=True)
    def hold() -> None: ...

    @hold.compensate
    def release(call: Call) -> None: ...

    @hold.confirm
    def capture(call: Call) -> None:
        final.append(call.key)

    @capture.probe(settles_within=5)
    def captured(call: Call) -> bool | Absent:
        return call.key in final or Absent()

    coordinator = saga_coordinator([hold])
    coordinator.lose_reply(capture)
    coordinator.lose_request(captured, times=None)
    with pytest.raises(Unsettled), coordinator.saga():
        hold()
    assert len(final) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_crash_leaves_the_journal_as_a_kill_would(saga_coordinator, shop, when):
    charge, _, mail = declare(shop=shop)
    coordinator = saga_coordinator([charge, mail])
    coordinator.crash(**{when: charge})
    with pytest.raises(Crash), coordinator.saga("order"):
        try:
            charge(900)
        except BaseException:
            with pytest.raises(Crash):
                charge(1)
            raise ValueError("the plan's own error") from None
    with pytest.raises(Crash):
        coordinator.advance(1)
    coordinator.restart()
    (receipt,) = coordinator.receipts()
    assert (receipt.state, [op.state for op in receipt.operations]) == ("open", ["running"])
    assert shop.balance == (900 if when == "after" else 0)
    with coordinator.saga("order"):
        charge(900)
    assert shop.balance == 900


def test_two_crashes_strike_one_after_the_other(saga_coordinator, shop):
    charge, _, _ = declare(shop=shop)
    coordinator = saga_coordinator([charge])
    coordinator.crash(after=charge)
    coordinator.crash(after=charge)
    for id in ("first", "second"):
        with pytest.raises(Crash), coordinator.saga(id):
            charge(900)
        coordinator.restart()


def test_the_codec_and_telemetry_are_those_given(shop):
    charge, _, _ = declare(shop=shop)
    sealed, telemetry = [], Mock(Telemetry, _runtimes=set())
    codec = SimpleNamespace(encrypt=lambda data: sealed.append(data) or data[::-1], decrypt=lambda data: data[::-1])
    with TestCoordinator([charge], codec=codec) as coordinator, coordinator.saga():
        charge(900)
    assert b"cents" in b"".join(sealed)
    with TestCoordinator(telemetry=telemetry) as coordinator:
        coordinator.restart()
        assert telemetry._runtimes == {coordinator._runtime}
    assert not telemetry._runtimes


@effect(idempotent=True, stageable=False, writes="seat", wait=DAY)
def book() -> None: ...


def test_a_saga_inside_the_holders_block_gives_up_at_once(saga_coordinator):
    coordinator = saga_coordinator([book])
    with coordinator.saga("first"):
        book()
        with pytest.raises(Busy), coordinator.saga("second"):
            book()


def test_time_does_not_jump_past_a_holder_that_is_running_its_own_code(saga_coordinator):
    coordinator, booked = saga_coordinator([book]), threading.Event()
    began = coordinator.clock()

    def first():
        with coordinator.saga("first"):
            book()
            booked.set()
            time.sleep(0.4)

    (thread := threading.Thread(target=first)).start()
    assert booked.wait(60)
    with coordinator.saga("second"):
        book()
    thread.join()
    assert coordinator.clock() < began + 600


def test_a_worker_frees_what_a_crashed_saga_holds_while_another_waits(saga_coordinator):
    coordinator = saga_coordinator([book])
    coordinator.crash(after=book)
    with pytest.raises(Crash), coordinator.saga("first"):
        book()
    coordinator.restart()
    key = coordinator.receipt("first").operations[0].key
    coordinator.report(key, None)
    with coordinator.saga("second"):
        book()
    assert [it.state for it in coordinator.receipts()] == ["aborted", "committed"]


def test_a_fault_that_cannot_strike_is_refused(shop):
    charge, refund, _ = declare(shop=shop)
    with pytest.raises(AssertionError, match=r"never struck.*charge\.undo#1"), TestCoordinator([charge]) as coordinator:
        with pytest.raises(ValueError, match=r"Name one of: charge, charge\.undo"):
            coordinator.lose_reply("charge.probe")
        with pytest.raises(ValueError, match="times must be"):
            coordinator.lose_reply(charge, times=0)
        coordinator.fail(refund)
    assert not os.path.exists(coordinator.url.removeprefix("sqlite:///"))


USERS_TESTS = """
import sys

def test_loading_the_plugin_imports_nothing():
    assert "pytest_saga" in sys.modules and not {"saga", "sqlalchemy", "pydantic"} & set(sys.modules)

def declare():
    from saga import effect
    return effect(lambda: "pong", name="ping", idempotent=True)

def test_fails(saga_coordinator):
    coordinator = saga_coordinator([ping := declare()])
    coordinator.lose_reply(ping)
    with coordinator.saga():
        ping()
    assert False

def test_forgets_its_call(saga_coordinator):
    saga_coordinator([ping := declare()]).lose_reply(ping)
"""


def test_the_plugin_in_a_users_project(tmp_path):
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "saga"]  # by its entry point, without other plugins
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed, 1 error" in printed
    assert "ping#1 returns 'pong', and the reply is LOST" in printed and "never struck" in printed
