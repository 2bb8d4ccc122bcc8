"""Running from the top, resume and suspend, `Busy`, and recovery in the background."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from saga import Aborted, Busy, Conflict, Diverged, NotFound, Rejected

from .world import Dropped, World, on_sqlite, raises, recovered, until


def suspended(coordinator, *tools, id="s", timeout=600):
    with coordinator.saga(id) as s:
        for tool in tools:
            tool()
        s.suspend(timeout)


def test_from_the_top_recorded_calls_get_their_outcomes_and_a_commit_replays(make, world):
    quote, charge, mail = world.tool("quote", read_only=True), world.tool("charge", undo=True), world.tool("mail")
    world.after["quote"] = lambda call: {"price": str(len(world.requests))}
    suspended(make(world.effects), quote, charge, charge)
    for _ in range(2):
        with make(world.effects).saga("s") as s:
            assert quote().value == {"price": "1"}
            assert charge().key != charge().key
            mail()
        assert s.receipt.state == "committed"
        assert world.requests == ["quote", "charge", "charge", "mail"]


@on_sqlite
def test_a_recorded_failure_is_replayed_and_need_not_be_matched(make, world):
    card, cash = world.tool("card", undo=True), world.tool("cash", undo=True)
    world.before["card"] = raises(Rejected("declined"))
    coordinator = make(world.effects)
    for _ in range(2):
        with coordinator.saga("s") as s:
            with pytest.raises(Rejected, match="declined"):
                card()
            s.suspend(600)
    with coordinator.saga("s"):
        cash()
    assert world.requests == ["card", "cash"]


@on_sqlite
@pytest.mark.parametrize("change", ["other arguments", "a new write", "an early commit"])
def test_a_plan_that_diverges_sends_nothing_and_stays_open(make, world, change):
    charge, other, mail = world.tool("charge", undo=True), world.tool("other", undo=True), world.tool("mail")
    look = world.tool("look", read_only=True)
    coordinator = make(world.effects)
    suspended(coordinator, lambda: charge(1), mail)
    with pytest.raises(Diverged, match="charge"), coordinator.saga("s"):
        look()
        {"other arguments": lambda: charge(2), "a new write": other, "an early commit": mail}[change]()
    coordinator.recover()
    assert (coordinator.receipt("s").state, world.requests) == ("open", ["charge", "look"])
    with coordinator.saga("s"):
        charge(1), mail()
    assert world.requests == ["charge", "look", "mail"]


@on_sqlite
def test_a_committed_saga_takes_no_new_work_and_no_abort(make, world):
    charge = world.tool("charge", undo=True)
    coordinator = make(world.effects)
    with coordinator.saga("s"):
        charge(1)
    with pytest.raises(Diverged), coordinator.saga("s"):
        charge(1), charge(2)
    with pytest.raises(Diverged), coordinator.resume("s"):
        charge(1)
    with pytest.raises(Dropped), coordinator.saga("s"):
        charge(1)
        raise Dropped
    assert (coordinator.abort("s").state, world.requests) == ("committed", ["charge"])


@on_sqlite
@pytest.mark.parametrize("entry", ["saga", "resume"])
def test_an_aborted_saga_raises_aborted(make, world, entry):
    charge = world.tool("charge", undo=True)
    coordinator = make(world.effects)
    suspended(coordinator, charge)
    assert coordinator.abort("s", "changed my mind").state == "aborted"
    with pytest.raises(Aborted, match="changed my mind"), getattr(coordinator, entry)("s"):
        charge()
    assert (coordinator.commit("s").state, world.requests) == ("aborted", ["charge", "undo charge"])


@on_sqlite
def test_another_scope_cannot_take_a_saga(make, world):
    charge = world.tool("charge", undo=True)
    coordinator = make(world.effects)
    with coordinator.saga("s", scope="one"):
        charge()
    with pytest.raises(Conflict), coordinator.saga("s", scope="two"):
        charge()
    assert world.requests == ["charge"]


def test_a_heartbeat_keeps_a_blocked_owner_and_others_get_busy(make, world):
    charge = world.tool("charge", undo=True)
    owner, other = make(world.effects, lease=1), make(world.effects, lease=1.2, background=True)

    async def main():
        async with owner.saga("s", resume_within=0) as s:
            await s.acall(charge)
            with pytest.raises(Busy, match="'s'"), other.saga("s"):  # blocks the owner's loop for over a lease
                charge()

    asyncio.run(main())
    assert (other.receipt("s").state, world.requests) == ("committed", ["charge"])


def test_many_callers_of_one_id_make_one_set_of_effects(make, world):
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    coordinators, start = [make(world.effects), make(world.effects)], threading.Barrier(6, timeout=30)

    def order(n):
        start.wait()
        with coordinators[n % 2].saga("s"):
            paid = charge()
            mail(paid.value["id"])
        return paid.key

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(order, range(6)))) == 1
    assert world.requests == ["charge", "mail"]


def test_resume_starts_a_new_id_and_then_continues_it(make, world):
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    with make(world.effects, lease=600).resume("s") as s:
        charge(), mail()
        s.suspend(600)
    assert s.receipt.state == "open"
    with make(world.effects).resume("s"):
        charge()
    assert world.requests == ["charge", "charge", "mail"]


@on_sqlite
def test_after_suspend_even_an_exception_leaves_the_saga_open(make, world):
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    coordinator = make(world.effects)
    with pytest.raises(Dropped), coordinator.saga("s", resume_within=0) as s:
        charge(), mail()
        s.suspend(600)
        raise Dropped
    assert (coordinator.recover(), coordinator.receipt("s").state) == (0, "open")
    assert coordinator.commit("s").state == "committed"
    assert world.requests == ["charge", "mail"]


@on_sqlite
def test_an_abort_after_resume_undoes_the_earlier_blocks_in_reverse(make, world):
    a, b = world.tool("a", undo=True), world.tool("b", undo=True)
    coordinator = make(world.effects)
    suspended(coordinator, a)
    with pytest.raises(Dropped), coordinator.resume("s") as s:
        b()
        raise Dropped
    assert s.receipt.dag.number_of_edges() == 1
    assert world.requests == ["a", "b", "undo b", "undo a"]


def test_the_background_aborts_what_is_not_resumed_in_time_and_says_so(make, world):
    charge, mail, heard = world.tool("charge", undo=True), world.tool("mail"), []
    suspended(make(world.effects), charge, mail, timeout=0.05)
    make(world.effects, background=True, lease=1, on_event=heard.append)
    assert (until(lambda: heard)[0].kind, heard[0].receipt.state) == ("settled", "aborted")
    assert world.requests == ["charge", "undo charge"]


def test_racing_workers_release_each_effect_once(make, world):
    mail = world.tool("mail")
    coordinators, ids = [make(world.effects) for _ in range(3)], [f"s{n}" for n in range(70)]
    for id in ids:
        with coordinators[0].saga(id) as s:
            mail(id)
            s.commit_later(600)
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(lambda coordinator: coordinator.recover(), coordinators)) == len(ids)
    assert sorted(row["data"] for row in world.rows("request")) == sorted(ids)


def test_a_commit_and_an_abort_that_race_agree(make, world):
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    one, two = make(world.effects), make(world.effects)
    with ThreadPoolExecutor(2) as pool:
        for id in "abcd":
            suspended(one, charge, mail, id=id)
            (state,) = {done.result().state for done in [pool.submit(one.commit, id), pool.submit(two.abort, id)]}
            assert world.of(id, "request") == ["charge", {"committed": "mail", "aborted": "undo charge"}[state]]


def test_a_renamed_effect_waits_visibly_and_blocks_no_other_and_an_edited_one_recovers(make, world):
    old, kept = world.tool("old", undo=True), world.tool("kept", undo=True)
    before = make(world.effects)
    suspended(before, old, id="renamed", timeout=0)
    suspended(before, kept, id="edited", timeout=0)

    deployed = World(world.path)
    deployed.tool("new", undo=True), deployed.tool("kept", undo={"idempotent": True}, idempotent=True)
    after = make(deployed.effects)
    recovered(after, "edited", "aborted")
    assert "'old'" in after.receipt("renamed").reason
    assert (after.recover(), world.requests) == (0, ["old", "kept", "undo kept"])
    recovered(before, "renamed", "aborted")
    assert world.of("renamed") == ["old", "undo old"]


@on_sqlite
@pytest.mark.parametrize("method", ["receipt", "commit", "abort"])
def test_an_unknown_id_is_not_found(make, method):
    with pytest.raises(NotFound, match="nothing"):
        getattr(make(), method)("nothing")
