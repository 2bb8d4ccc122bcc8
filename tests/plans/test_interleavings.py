"""Rare orders of events, of the kind that the simulator draws, each made to happen on the real drivers."""

import asyncio
import threading
from contextlib import suppress

import pytest

from saga import Aborted, Busy, Call, InvalidCall, Rejected, Retry, effect
from tests.settling.world import Dropped, on_sqlite, until

from .bank import Bank, beside, until_waiting

pytestmark = on_sqlite

SAFE = {"idempotent": True, "undo": {"idempotent": True}}


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "ledger.jsonl")


def test_a_read_of_a_resource_is_durable_before_its_caller_can_act_on_it(make, bank):
    get, _ = bank.tools()
    coordinator = make(bank.effects)
    with coordinator.saga("reader"):
        get("a")
        assert "read" in [event["e"] for event in coordinator._runtime.store.load("reader").events]


def test_a_rivals_fresh_read_does_not_excuse_a_stale_one(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)

    def deposit():
        with coordinator.saga():
            put("a", 150)

    def look(s):
        with s.branch("looks"):
            get("a")

    with pytest.raises(Aborted, match="would overwrite"), coordinator.saga() as s, s.branch("pays"):
        balance = get("a").value
        beside(deposit).result()
        beside(look, s).result()
        put("a", balance - 10)
    assert bank.balance("a") == 150


def test_a_read_that_a_losers_write_overtook_is_not_committed(make, bank):
    _, put = bank.tools()
    asked, written = threading.Event(), threading.Event()

    @effect(read_only=True, reads="account:a")
    def slow_get() -> int:
        asked.set()
        assert written.wait(60)
        return bank.balance("a")

    with pytest.raises(Aborted, match="slow_get used put"), make([*bank.effects, slow_get]).saga() as s:
        reading = beside(s.call, slow_get)
        assert asked.wait(60)
        with suppress(Dropped), s.branch("loser"):
            put("a", 1)
            written.set()
            assert reading.result().value == 1
            raise Dropped


def test_a_read_does_not_hold_up_a_losers_undo(make, bank):
    get, put = bank.tools(wait=600)
    with make(bank.effects).saga() as s:
        with s.branch("first") as first:
            put("a", 1)
        with s.branch("second") as second:
            get("a")
            first.discard()
            assert get("a").value == 100
            second.discard()


def test_a_call_does_not_wait_for_an_undo_that_its_own_branch_holds_up(make, bank):
    get, put = bank.tools(wait=600)
    with make(bank.effects).saga() as s:
        with s.branch("first") as first:
            put("a", 1)
        with pytest.raises(Busy, match="cannot be undone while put rests on it"), s.branch("second"):
            put("a", 2)
            first.discard()
            get("a")
    assert bank.balance("a") == 100


def test_a_loser_that_is_not_undone_yet_is_given_to_no_call(make):
    sent = []

    @effect
    def book(after: str = "") -> str:
        sent.append(after)
        return "booked"

    @book.compensate(retry=Retry(1))
    def cancel(call: Call) -> None:
        raise Rejected("not now")

    with make([book]).saga() as s:
        with s.branch("loser") as loser:
            first = book()
        loser.discard()
        with pytest.raises(InvalidCall, match="whose branch was discarded"):
            book(first)
        s.suspend(60)
    assert sent == [""]


def test_an_irreversible_fallback_goes_while_a_losers_undo_is_on_its_way(make):
    happened = []

    async def main():
        undoing, paid = asyncio.Event(), asyncio.Event()

        @effect
        async def book() -> None: ...

        @book.compensate
        async def cancel(call: Call) -> None:
            undoing.set()
            await paid.wait()
            happened.append("cancel")

        @effect(stageable=False)
        async def pay() -> None:
            happened.append("pay")
            paid.set()

        async with make([book, pay]).saga() as s:
            async with s.branch("loser") as loser:
                await book()
            loser.discard()
            await undoing.wait()
            await pay()

    asyncio.run(main())
    assert happened == ["pay", "cancel"]


def test_a_refused_preview_does_not_put_later_calls_behind_an_open_world_one(make, bank):
    mail, pay = bank.tool("mail", open_world=True, writes="order"), bank.tool("pay")

    @effect(writes="order")
    def upgrade() -> None: ...

    @upgrade.preview
    def quote(call: Call) -> str:
        raise Rejected("sold out")

    with make([*bank.effects, upgrade]).saga():
        mail()
        with suppress(Rejected):
            upgrade()
        pay()
    assert bank.ledger == ["pay", "mail"]


def test_a_commit_goes_on_watching_a_join_whose_own_wait_is_over(make, bank):
    brief = bank.tool("brief", key="brief", wait=0, **SAFE)
    patient = bank.tool("patient", key="patient", wait=600, **SAFE)
    coordinator = make(bank.effects)

    def join():
        with coordinator.saga("joiner"):
            brief()
            patient()

    with coordinator.saga("owner"):
        brief()
        patient()
        joiner = beside(join)
        until_waiting(coordinator, "joiner", "await")
    until(joiner.done)
    joiner.result()
    assert bank.ledger == ["brief", "patient"]
