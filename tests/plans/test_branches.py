"""Branches, judged by what the outside service recorded."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from saga import (
    Aborted,
    Busy,
    Conflict,
    Coordinator,
    Diverged,
    InvalidCall,
    NoSaga,
    NotFound,
    Rejected,
    SagaError,
    Unresolved,
    Unsettled,
    effect,
)
from tests.settling.children import Children
from tests.settling.world import Dropped, on_sqlite, raises, recovered, until

from .bank import Bank, beside, rows, soon

SAFE = {"idempotent": True, "undo": {"idempotent": True}}


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "ledger.jsonl")


def travel(bank):
    return [*(bank.tool(name, **SAFE) for name in ("flight", "train", "hotel")), bank.tool("mail", open_world=True)]


def test_a_branch_that_raises_is_backed_out_alone_before_the_fallback(make, bank):
    flight, train, hotel, mail = travel(bank)
    with make(bank.effects).saga() as s:
        hotel()
        with suppress(Dropped), s.branch("air"):
            flight()
            mail("by air")
            raise Dropped
        with s.branch("rail"):
            train()
            mail("by rail")
    assert bank.ledger == ["hotel", "flight", "undo flight", "train", "mail"]
    assert bank.rows("landed")[-1]["data"] == "by rail"
    assert [(op.branch, op.state) for op in s.receipt.operations] == [
        (None, "confirmed"),
        ("air", "compensated"),
        ("air", "discarded"),
        ("rail", "confirmed"),
        ("rail", "confirmed"),
    ]


@on_sqlite
@pytest.mark.parametrize(("loser", "undone"), [("inner", ["train"]), ("outer", ["hotel", "train", "flight"])])
def test_a_discard_takes_nested_branches_with_it_and_no_others(make, bank, loser, undone):
    flight, train, hotel, _ = travel(bank)
    with make(bank.effects).saga() as s:
        with s.branch("outer") as outer:
            flight()
            with s.branch("inner") as inner:
                train()
            hotel()
        {"inner": inner, "outer": outer}[loser].discard()
        assert bank.ledger[3:] == [f"undo {name}" for name in undone]
    assert len(bank.ledger) == 3 + len(undone)
    assert s.receipt.operations[1].branch == "outer/inner"


@on_sqlite
def test_a_branch_discarded_inside_its_block_sends_no_more(make, bank):
    flight, train, *_ = travel(bank)
    with make(bank.effects).saga() as s:
        with s.branch("air") as air:
            flight()
            air.discard()
            air.discard()
            with pytest.raises(NoSaga, match="'air' was discarded"):
                train()
        with s.branch("rail") as rail:
            train()
        with pytest.raises(NoSaga, match="'rail' has ended"):
            rail.call(train)
        with pytest.raises(InvalidCall, match="name"):
            s.branch("")
    with pytest.raises(NoSaga, match="was not discarded"):
        rail.discard()
    assert bank.ledger == ["flight", "undo flight", "train"]


@on_sqlite
def test_an_abort_undoes_kept_branches_and_no_loser_twice(make, bank):
    flight, train, *_ = travel(bank)
    with pytest.raises(Dropped), make(bank.effects).saga() as s:
        with s.branch("air") as air:
            flight()
        with s.branch("rail"):
            train()
        air.discard()
        raise Dropped
    assert bank.requests == ["flight", "train", "undo flight", "undo train"]


@on_sqlite
def test_after_a_resume_a_branch_is_discarded_by_name(make, bank):
    flight, train, hotel, mail = travel(bank)
    with make(bank.effects).saga("trip") as s:
        with s.branch("air"):
            flight()
            mail()
        with s.branch("rail"):
            train()
            with s.branch("stay"):
                hotel()
        s.suspend(60)
    with make(bank.effects).resume("trip") as s:
        with pytest.raises(NotFound, match="no branch 'stay'"):
            s.branch("stay").discard()
        s.branch("air").discard()
        s.branch("rail/stay").discard()
    assert bank.ledger == ["flight", "train", "hotel", "undo flight", "undo hotel"]


@on_sqlite
@pytest.mark.parametrize("continued", [True, False])
def test_a_branch_cut_short_by_a_suspension_is_a_loser_unless_it_is_continued(make, bank, continued):
    flight, _, hotel, _ = travel(bank)
    coordinator = make(bank.effects)
    with suppress(Dropped), coordinator.saga("trip") as s, s.branch("air"):
        flight()
        s.suspend(60)
        raise Dropped
    with coordinator.resume("trip") as s, s.branch("air" if continued else "other"):
        hotel()
    assert bank.ledger == ["flight", "hotel", *["undo flight"] * (not continued)]


def test_branches_on_threads_run_side_by_side(make, bank):
    flight, train, hotel, _ = travel(bank)
    together = threading.Barrier(3, timeout=30)

    def meet(call):
        together.wait()

    bank.before = dict.fromkeys(("flight", "train", "hotel"), meet)

    def attempt(tool):
        with s.branch(tool.name) as branch:
            tool()
        return branch

    with make(bank.effects).saga() as s:
        _, *losers = (it.result(60) for it in [beside(attempt, tool) for tool in (train, flight, hotel)])
        for undo in [beside(loser.discard) for loser in losers]:
            undo.result(60)
    assert sorted(bank.ledger) == ["flight", "hotel", "train", "undo flight", "undo hotel"]


@on_sqlite
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_race_cancels_a_loser_whose_call_is_in_flight(make, bank, side):
    flight, train, _, mail = travel(bank)
    arrived, answer = threading.Event(), threading.Event()

    def stall(call):
        arrived.set()
        answer.wait(30)

    getattr(bank, side)["flight"] = stall

    async def attempt(s, tool):
        async with s.branch(tool.name):
            await s.acall(mail, tool.name)
            await s.acall(tool)

    async def race():
        async with make(bank.effects).saga() as s:
            slow = asyncio.create_task(attempt(s, flight))
            await soon(arrived.is_set)
            await attempt(s, train)
            slow.cancel()
            with pytest.raises(asyncio.CancelledError):
                await slow
            asyncio.get_running_loop().call_later(0.05, answer.set)

    asyncio.run(race())
    assert sorted(bank.ledger[:2]) == ["flight", "train"] and bank.ledger[2:] == ["undo flight", "mail"]
    assert bank.rows("landed")[-1]["data"] == "train"


@on_sqlite
@pytest.mark.parametrize("awaited", [True, False])
def test_in_async_code_a_discard_may_be_awaited(make, bank, awaited):
    flight, *_, mail = travel(bank)

    async def plan():
        async with make(bank.effects).saga() as s:
            async with s.branch("air") as air:
                await s.acall(flight)
            undone = air.discard()
            if awaited:
                await undone
                assert bank.ledger == ["flight", "undo flight"]
            await s.acall(mail)

    asyncio.run(plan())
    assert bank.requests == ["flight", "undo flight", "mail"]


@on_sqlite
def test_cancelling_the_saga_undoes_every_branch(make, bank):
    flight, train, hotel, _ = travel(bank)
    coordinator = make(bank.effects)

    async def attempt(s, tool):
        async with s.branch(tool.name):
            await s.acall(tool)
            await asyncio.Event().wait()

    async def plan():
        async with coordinator.saga("trip") as s:
            await s.acall(hotel)
            await asyncio.gather(attempt(s, flight), attempt(s, train))

    async def cancel():
        task = asyncio.create_task(plan())
        await soon(lambda: len(bank.ledger) == 3)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert coordinator.receipt("trip").state == "aborted"
    assert sorted(bank.ledger[3:5]) == ["undo flight", "undo train"] and bank.ledger[5:] == ["undo hotel"]


@on_sqlite
def test_a_branch_that_is_unfinished_at_the_commit_is_a_loser(make, bank):
    flight, train, _, mail = travel(bank)
    committed = threading.Event()

    def dawdle():
        with s.branch("air"):
            mail("by air")
            flight()
            committed.wait(30)
            train()

    with make(bank.effects).saga() as s:
        straggler = beside(dawdle)
        until(lambda: bank.ledger)
    committed.set()
    assert isinstance(straggler.exception(60), NoSaga)
    assert (s.receipt.state, bank.ledger) == ("committed", ["flight", "undo flight"])


@on_sqlite
@pytest.mark.parametrize("kept", [True, False])
def test_a_rival_waits_for_what_a_branch_has_written(make, bank, kept):
    _, put = bank.tools()
    coordinator = make(bank.effects)

    async def rival(s):
        async with s.branch("second"):
            await s.acall(put, "b", 2)
            await s.acall(put, "a", 2)

    async def plan():
        async with coordinator.saga() as s:
            started = asyncio.Event()

            async def later():
                await started.wait()
                await rival(s)

            second = asyncio.create_task(later())
            with suppress(Dropped):
                async with s.branch("first"):
                    await s.acall(put, "a", 1)
                    started.set()
                    await soon(lambda: s._session.execution.branch_waits)
                    assert bank.balance("a") == 1
                    if not kept:
                        raise Dropped
            await second

    asyncio.run(plan())
    assert bank.ledger == ["put a", "put b", *["undo put a"] * (not kept), "put a"]
    assert (bank.balance("a"), rows(coordinator)) == (2, 0)


@on_sqlite
def test_a_rival_that_waits_too_long_gets_busy(make, bank):
    _, put = bank.tools(wait=0.05)

    def rival():
        with s.branch("second"):
            put("a", 2)

    with make(bank.effects).saga() as s, s.branch("first"):
        put("a", 1)
        error = beside(rival).exception(60)
        with s.branch("child"):
            put("a", 3)
    assert isinstance(error, Busy) and "in the branch 'first', which is still running" in str(error)
    assert [row["data"] for row in bank.rows("landed")] == [1, 3]


@on_sqlite
def test_a_deadlock_of_branches_aborts_the_saga(make, bank):
    _, put = bank.tools()
    coordinator, both = make(bank.effects), threading.Barrier(2, timeout=30)

    def cross(first, second):
        with s.branch(first):
            put(first, 1)
            both.wait()
            put(second, 2)

    with pytest.raises(Aborted, match=r"deadlock: '(a|b)' waits for '.' waits for '\1'"), coordinator.saga() as s:
        errors = [it.exception(60) for it in [beside(cross, *"ab"), beside(cross, *"ba")]]
    assert [type(error) for error in errors] == [Aborted, Aborted]
    assert sorted(bank.ledger) == ["put a", "put b", "undo put a", "undo put b"]
    assert rows(coordinator) == 0


@on_sqlite
def test_a_branch_does_not_overwrite_what_a_rival_wrote_after_its_read(make, bank):
    get, put = bank.tools()

    def rival():
        with s.branch("second"):
            put("a", get("a").value - 20)

    with make(bank.effects).saga() as s:
        with s.branch("first"):
            balance = get("a").value
            beside(rival).result(60)
            with pytest.raises(Conflict, match="account:a, which the branch 'second' changed after get read it"):
                put("a", balance - 10)
            put("a", get("a").value - 10)
        balance = get("a").value
        with s.branch("third"):
            put("a", balance - 1)
        put("a", balance - 2)
    assert [row["data"] for row in bank.rows("landed")] == [80, 70, 69, 68]


@on_sqlite
def test_a_call_stops_waiting_for_a_business_key_once_its_branch_is_discarded(make):
    @effect(idempotent=True, key="seat", wait=600)
    def book() -> None: ...

    @book.compensate
    def cancel(call) -> None:
        raise Rejected("not allowed")

    def loser():
        with suppress(SagaError), s.branch("loser"):
            book()

    coordinator = make([book])
    with suppress(LookupError), coordinator.saga():
        book()
        raise LookupError
    with coordinator.saga() as s:
        waiting = beside(loser)
        until(lambda: s.receipt.operations)
        s.branch("loser").discard()
        waiting.result(30)
    assert [op.state for op in s.receipt.operations] == ["discarded"]


@on_sqlite
def test_a_branch_with_a_stale_read_may_join_a_write_that_a_rival_made_from_a_fresh_one(make):
    stock = {"seats": 10}

    @effect(read_only=True, reads="seats")
    def count() -> int:
        return stock["seats"]

    @effect(idempotent=True, stageable=False, writes="seats", key="set {seats}")
    def set_to(seats: int) -> None:
        stock["seats"] = seats

    def rival():
        with s.branch("second"):
            set_to(8)
            set_to(count().value + 1)

    with make([count, set_to]).saga() as s, s.branch("first"):
        stale = count().value
        beside(rival).result(60)
        set_to(stale - 1)
        with pytest.raises(Conflict):
            set_to(stale - 3)
    assert stock == {"seats": 9}


@on_sqlite
@pytest.mark.parametrize("user", ["saga", "branch"])
@pytest.mark.parametrize("use", ["operation", "ref", "value", "id", "write", "read"])
def test_what_is_kept_must_not_have_used_a_loser(make, bank, use, user):
    get, put = bank.tools()
    flight, _, hotel, mail = travel(bank)
    bank.after["flight"] = lambda call: {"id": "PNR42", "seat": "aisle"}
    with pytest.raises(Aborted, match="of the branch 'air', which was discarded"), make(bank.effects).saga() as s:
        with s.branch("air") as air:
            booked = flight()
            id = booked.value["id"]
            put("a", 1)
        with s.branch("stay") if user == "branch" else nullcontext():
            {
                "operation": lambda: hotel(booked),
                "ref": lambda: hotel(booked.ref("seat")),
                "value": lambda: hotel(booked.value["seat"]),
                "id": lambda: hotel(f"for {id}."),
                "write": lambda: put("a", 2),
                "read": lambda: get("a"),
            }[use]()
        air.discard()
        mail()
    done = [name for name in bank.ledger if not name.startswith("undo")]
    assert sorted(bank.ledger[len(done) :]) == sorted(f"undo {name}" for name in done)
    assert bank.balance("a") == 100
    assert "hotel" not in done or bank.ledger.index("undo hotel") < bank.ledger.index("undo flight")


@on_sqlite
def test_a_losers_id_that_is_used_after_the_discard_aborts(make, bank):
    flight, *_, mail = travel(bank)
    bank.after["flight"] = lambda call: {"id": "PNR42"}
    with pytest.raises(Aborted, match="mail used flight"), make(bank.effects).saga() as s:
        with s.branch("air") as air:
            id = (booked := flight()).value["id"]
        air.discard()
        with pytest.raises(Unresolved, match="undone"):
            _ = booked.value
        mail({"text": f"Your booking is {id}"})
    assert bank.ledger == ["flight", "undo flight"]


@on_sqlite
def test_what_merely_came_after_a_loser_is_kept(make, bank):
    get, put = bank.tools()
    flight, train, hotel, _ = travel(bank)
    bank.after["flight"] = lambda call: {"id": "PNR42", "for": "user7"}
    with make(bank.effects).saga() as s:
        with s.branch("air") as air:
            offer = flight("user7")
            put("a", 1)
        hotel("user7")
        assert offer.value  # looking, in order to choose
        air.discard()
        train("user7")
        put("a", get("a").value - 5)
    assert bank.ledger == ["flight", "put a", "hotel", "undo put a", "undo flight", "train", "put a"]
    assert bank.balance("a") == 95


@on_sqlite
def test_a_loser_may_use_a_loser(make, bank):
    flight, _, hotel, _ = travel(bank)
    with make(bank.effects).saga() as s:
        with s.branch("air") as air:
            booked = flight()
        with s.branch("stay") as stay:
            hotel(booked)
        air.discard()
        stay.discard()
    assert bank.ledger == ["flight", "hotel", "undo hotel", "undo flight"]


@on_sqlite
def test_the_receipt_names_what_a_loser_left(make, bank):
    wire = bank.tool("wire", stageable=False)
    post = bank.tool("post", open_world=True, stageable=False, undo=True)
    with make(bank.effects).saga() as s, s.branch("loser") as loser:
        wire()
        post()
        loser.discard()
    assert (s.receipt.state, bank.ledger) == ("committed", ["wire", "post", "undo post"])
    assert [[op.effect for op in ops] for ops in (s.receipt.residue, s.receipt.exposed)] == [["wire"], ["post"]]


@on_sqlite
@pytest.mark.parametrize("verdict", ["retry", "waive"])
def test_a_loser_whose_undo_fails_holds_the_commit(make, bank, verdict):
    flight, *_, mail = travel(bank)
    bank.before["undo flight"] = raises(Rejected("no refunds"), times=1)
    coordinator = make(bank.effects)
    with pytest.raises(Unsettled, match="no refunds"), coordinator.saga("trip") as s:
        with s.branch("air") as air:
            booked = flight()
        air.discard()
        mail()
    coordinator.recover()
    assert (coordinator.receipt("trip").needs_attention, bank.ledger) == (True, ["flight"])
    getattr(coordinator, verdict)(booked.key, by="ops")
    receipt = recovered(coordinator, "trip", "committed")
    assert bank.ledger == ["flight", *["undo flight"] * (verdict == "retry"), "mail"]
    assert [op.effect for op in receipt.residue] == ["flight"] * (verdict == "waive")


@on_sqlite
def test_a_losers_unknown_call_holds_the_commit_and_is_not_undone_on_a_guess(make, bank):
    flight, mail = bank.tool("flight", undo=True, wait=0.05), bank.tool("mail", open_world=True)
    bank.after["flight"] = raises(TimeoutError())
    coordinator = make(bank.effects)
    with pytest.raises(Unsettled), coordinator.saga("trip") as s:
        with pytest.raises(Unresolved) as caught, s.branch("air"):
            flight()
        mail()
    assert bank.requests == ["flight"]
    coordinator.report(caught.value.operation.key, {"id": "flight-id"})
    recovered(coordinator, "trip", "committed")
    assert bank.requests == ["flight", "undo flight", "mail"]


@on_sqlite
def test_a_losers_hold_is_released_and_its_expiry_no_longer_matters(make, bank):
    brief = bank.tool("brief", confirm={"expires_in": 0.001}, **SAFE)
    room = bank.tool("room", confirm=True, **SAFE)
    with make(bank.effects).saga() as s:
        with s.branch("a") as loser:
            brief()
        with s.branch("b"):
            room()
        loser.discard()
    assert bank.ledger == ["brief", "room", "undo brief", "confirm room"]


def test_a_loser_frees_its_business_key(make, bank):
    pay = bank.tool("pay", key="order-1", **SAFE)
    with make(bank.effects).saga() as s:
        with suppress(Dropped), s.branch("card"):
            pay("card")
            raise Dropped
        with s.branch("cash"):
            pay("cash")
    assert bank.ledger == ["pay", "undo pay", "pay"]
    assert len({row["key"] for row in bank.rows("landed")}) == 3


@on_sqlite
@pytest.mark.parametrize("loser", ["owner", "joiner"])
def test_branches_share_an_operation_by_its_business_key(make, bank, loser):
    pay = bank.tool("pay", key="order-1", **SAFE)
    with suppress(Aborted), make(bank.effects).saga() as s:
        for name in ("owner", "joiner"):
            with s.branch(name):
                pay("card")
                with pytest.raises(Conflict):
                    pay("cash")
        s.branch(loser).discard()
    expected = {"owner": ("aborted", ["pay", "undo pay"]), "joiner": ("committed", ["pay"])}
    assert (s.receipt.state, bank.ledger) == expected[loser]


def test_another_saga_that_joined_a_loser_aborts(make, bank):
    pay = bank.tool("pay", key="order-1", **SAFE)
    coordinator = make(bank.effects)
    with coordinator.saga() as s, s.branch("card") as card:
        pay()
        with coordinator.saga("joiner") as joiner:
            pay()
            joiner.commit_later(60)
        card.discard()
    recovered(coordinator, "joiner", "aborted")
    assert bank.ledger == ["pay", "undo pay"]


@on_sqlite
def test_a_models_failed_write_blocks_the_commit_only_if_its_branch_is_kept(make, bank):
    travel(bank)
    bank.before["flight"] = raises(Rejected("sold out"))
    coordinator = make(bank.effects)
    with coordinator.saga() as s:
        with s.branch("air") as air:
            assert s.invoke("hotel", {}, "call-1").state == "confirmed"
            assert s.invoke("flight", {}).state == air.invoke("train", {"wrong": 1}).state == "failed"
        air.discard()
        with s.branch("rail"):
            assert "repeats" not in s.invoke("hotel", {}, "call-1").text
    assert bank.ledger == ["hotel", "undo hotel", "hotel"]
    with pytest.raises(Aborted, match="sold out"), coordinator.saga() as s, s.branch("air"):
        s.invoke("flight", {})


@on_sqlite
@pytest.mark.parametrize("how", ["rejected", "invalid"])
def test_a_loser_neither_makes_up_for_a_failed_write_nor_excuses_it(make, bank, how):
    travel(bank)
    with pytest.raises(Aborted, match="flight failed"), make(bank.effects).saga() as s:
        s.invoke("mail", {})
        bank.before["flight"] = raises(Rejected("sold out"), times=1)
        s.invoke("flight", {"data": 1})
        with s.branch("again") as again:
            s.invoke("flight", {"data": 2} if how == "rejected" else {"wrong": 2})
        again.discard()
    assert "mail" not in bank.ledger


def choose(s, tools):
    """A plan that loses a branch in each way, and keeps one."""
    flight, train, hotel, mail = tools
    with suppress(Dropped), s.branch("air"):
        if flight().value["id"]:
            raise Dropped
    with s.branch("stay") as stay:
        hotel()
        mail("stay")
    with s.branch("rail"):
        mail(train().value["id"])
    stay.discard()


CHOSEN = ["flight", "undo flight", "hotel", "train", "undo hotel", "mail"]


@on_sqlite
def test_a_committed_saga_replays_through_kept_and_lost_branches(make, bank):
    tools = travel(bank)
    for _ in range(2):
        with make(tools).saga("trip") as s:
            choose(s, tools)
        assert (s.receipt.state, bank.requests) == ("committed", CHOSEN)


@on_sqlite
def test_run_from_the_top_a_loser_cannot_be_kept(make, bank):
    flight, train, *_ = travel(bank)
    coordinator = make(bank.effects)
    with coordinator.saga("trip") as s:
        with s.branch("air") as air:
            flight()
        air.discard()
        s.suspend(60)
    for rest in (lambda: None, train):
        with pytest.raises(Diverged, match="discarding the branch 'air' again"), coordinator.saga("trip") as s:
            with s.branch("air"):
                flight()
            rest()
    assert (coordinator.receipt("trip").state, bank.requests) == ("open", ["flight", "undo flight"])


def killed_choosing(url, bank, side, request, resume_within):
    getattr(bank, side)[request] = lambda call: os.kill(os.getpid(), signal.SIGKILL)
    tools = travel(bank)
    coordinator = Coordinator(url, tools, lease=1, background=False)
    with coordinator.saga(f"{side} {request} {resume_within}", resume_within=resume_within) as s:
        choose(s, tools)


def test_killed_at_every_request_a_plan_is_finished_from_the_top_or_leaves_nothing(make, url, bank):
    points = [(side, request, 60) for request in CHOSEN[:-1] for side in ("before", "after")]
    points += [("after", request, 0) for request in CHOSEN[:-1]]
    with Children() as children:
        for point in points:
            assert children.run(killed_choosing, url, bank, *point) == -signal.SIGKILL
    tools = travel(bank)
    coordinator = make(tools)
    for side, request, resume_within in points:
        id = f"{side} {request} {resume_within}"
        if resume_within:
            with coordinator.saga(id) as s:
                choose(s, tools)
            assert (id, sorted(bank.of(id)), bank.of(id)[-1]) == (id, sorted(CHOSEN), "mail")
        else:
            recovered(coordinator, id, "aborted")
            done = [name for name in CHOSEN[: CHOSEN.index(request) + 1] if not name.startswith("undo")]
            assert (id, sorted(bank.of(id))) == (id, sorted([*done, *(f"undo {name}" for name in done)]))


def test_the_race_example_keeps_one_booking(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "race.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-2:] == ["Seats held: ['rail']", "Mail sent: ['You go by rail']"]


@on_sqlite
def test_a_branch_that_had_ended_does_not_wait_for_one_that_the_rerun_has_yet_to_enter(make, world):
    book = world.tool("book", undo=True, idempotent=True, writes="room", wait=20)
    coordinator = make(world.effects)
    with coordinator.saga("s") as s:
        with s.branch("first"), suppress(InvalidCall):
            book(nonsense=1)
        with suppress(Dropped), s.branch("second"):
            book(2)
            s.suspend(60)
            raise Dropped
    with coordinator.saga("s") as s:
        with s.branch("first"), pytest.raises(Busy, match="has yet to come to that one"):
            book(1)
        with s.branch("second"):
            book(2)
    assert (s.receipt.state, world.ledger) == ("committed", ["book"])


@on_sqlite
def test_a_branch_that_ends_after_the_lease_is_lost_does_not_pass_for_kept(make, bank):
    flight, *_ = travel(bank)
    coordinator, counted_on = make(bank.effects), []
    with pytest.raises(Unsettled, match="no longer owns it"), coordinator.saga("trip") as s:
        with s.branch("air"):
            flight()
            s._session.execution.abandon()
        counted_on.append("air")
    assert counted_on == []


@on_sqlite
def test_a_branch_that_ends_after_its_saga_was_suspended_does_not_pass_for_kept(make, bank):
    flight, *_ = travel(bank)
    coordinator, booked, suspended = make(bank.effects), asyncio.Event(), asyncio.Event()

    async def fly(s):
        async with s.branch("air"):
            await s.acall(flight)
            booked.set()
            await suspended.wait()

    async def plan():
        async with coordinator.saga("trip") as s:
            flying = asyncio.create_task(fly(s))
            await booked.wait()
            s.suspend(60)
        suspended.set()
        with pytest.raises(Unsettled, match="no longer owns it"):
            await flying

    asyncio.run(plan())
    assert (coordinator.commit("trip").state, bank.ledger) == ("committed", ["flight", "undo flight"])
