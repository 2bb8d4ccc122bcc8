"""Sagas that each read what the next one writes do not all commit, and no other saga is held up for it."""

import threading
from contextlib import suppress
from graphlib import TopologicalSorter
from itertools import permutations
from random import Random

import pytest

from saga import Aborted, Busy, Call, Coordinator, Pending, Unsettled, effect
from saga._engine.core.locks import Locks
from tests.settling.children import Children, exit_code
from tests.settling.world import on_sqlite, recovered, until

from .bank import beside, rows, until_waiting
from .test_resources import bank, hold, make, run

__all__ = ["bank", "make"]


def finish(coordinator, id, *calls):
    """Make the calls in an open saga, commit it, and return its state."""
    with suppress(Aborted, Unsettled), coordinator.resume(id):
        for tool, *args in calls:
            tool(*args)
    return coordinator.receipt(id).state


def closer(bank, **options):
    """A staged write."""
    return bank.tool("close", writes="account:{data}", **{"wait": 0, **options})


def test_the_second_of_two_aborts_and_is_undone(make, bank):
    get, put = bank.tools()
    one, two = make(bank.effects), make(bank.effects)
    hold(one, "first", (get, "b"))
    hold(two, "second", (get, "a"))
    assert finish(one, "first", (put, "a", 0)) == "committed"
    assert finish(two, "second", (put, "b", 0)) == "aborted"
    assert (bank.balance("a"), bank.balance("b")) == (0, 100)
    said = "it read account:a without seeing a write by saga 'first', and it writes account:b"
    assert said in two.receipt("second").reason


@on_sqlite
@pytest.mark.parametrize("first", ["commits", "aborts", "is still committing"])
def test_the_first_to_be_decided_wins(make, bank, first):
    (get, _), close = bank.tools(), closer(bank)
    coordinator = make(bank.effects)
    hold(coordinator, "second", (get, "a"), (close, "b"))
    hold(coordinator, "first", (get, "b"), (close, "a"))
    if first == "is still committing":
        bank.after["close"] = lambda call: Pending()
    receipt = coordinator.abort("first") if first == "aborts" else coordinator.commit("first")
    assert coordinator.commit("second").state == ("committed" if first == "aborts" else "aborted")
    assert [row["data"] for row in bank.rows("landed")] == (["b"] if first == "aborts" else ["a"])
    if first == "is still committing":
        coordinator.report(receipt.operations[-1].key, {})
        recovered(coordinator, "first", "committed")


@pytest.mark.parametrize("size", [3, 4])
def test_only_the_last_of_a_longer_cycle_aborts_in_any_order(make, bank, size):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    orders = [order for order in permutations(range(size)) if order[0] == 0]
    for trial, order in enumerate(orders):
        names = [f"{trial}.{n}" for n in range(size)]
        for n in range(size):
            hold(coordinator, names[n], (get, names[(n + 1) % size]))
        states = [finish(coordinator, names[n], (put, names[n], 0)) for n in order]
        assert states == [*["committed"] * (size - 1), "aborted"], order


@on_sqlite
def test_a_cycle_through_a_saga_that_began_after_another_had_ended(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "slow", (get, "a"))
    run(coordinator, None, (get, "b"), (put, "a", 0))
    run(coordinator, None, (get, "c"), (put, "b", 0))
    assert finish(coordinator, "slow", (put, "c", 0)) == "aborted"


@on_sqlite
def test_a_chain_commits_in_any_order(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    for trial, order in enumerate(permutations(range(3))):
        for n in range(3):
            hold(coordinator, f"{trial}.{n}", (get, f"{trial}.{n + 1}"))
        assert {finish(coordinator, f"{trial}.{n}", (put, f"{trial}.{n}", 0)) for n in order} == {"committed"}


@on_sqlite
@pytest.mark.parametrize("how", ["only reads", "writes what was not read", "saw the write", "reads again", "discards"])
def test_a_saga_in_no_cycle_commits(make, bank, how):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "other", (get, "b"), *[(put, "a", 0)] * (how == "saw the write"))
    hold(coordinator, "ours", (get, "a"))
    assert finish(coordinator, "other", *[(put, "a", 0)] * (how != "saw the write")) == "committed"
    with coordinator.resume("ours") as s:
        if how == "reads again":
            get("a")
        with s.branch("write") as branch:
            if how != "only reads":
                put("c" if how == "writes what was not read" else "b", 0)
        if how == "discards":
            branch.discard()
    assert s.receipt.state == "committed"


@on_sqlite
def test_reading_again_after_the_write_does_not_excuse_it(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "ours", (get, "a"))
    run(coordinator, None, (get, "b"), (put, "a", 0))
    assert finish(coordinator, "ours", (put, "b", 0), (get, "a")) == "aborted"


@on_sqlite
@pytest.mark.parametrize("other", ["committed", "committing"])
def test_a_read_under_a_lock_counts(make, bank, other):
    (get, put), wire, close = bank.tools(), bank.tool("wire"), closer(bank)
    coordinator = make(bank.effects)
    bank.after["close"] = lambda call: Pending() if other == "committing" else None
    hold(coordinator, "ours", (get, "a"))
    hold(coordinator, "other", (get, "b"), (wire,), (close, "a"), touches="account:b")
    receipt = coordinator.commit("other")
    assert (receipt.state, finish(coordinator, "ours", (put, "b", 0))) == (other, "aborted")
    if other == "committing":
        coordinator.report(receipt.operations[-1].key, {})
        recovered(coordinator, "other", "committed")


@on_sqlite
@pytest.mark.parametrize("kind", ["isolated", "commuting"])
def test_isolated_reads_and_commuting_writes_count(make, bank, kind):
    look = bank.tool("look", read_only=True, reads="account:{data}", isolated=kind == "isolated")
    take = closer(bank, commutes="sums" if kind == "commuting" else None)
    coordinator, (a, b) = make(bank.effects), "aa" if kind == "commuting" else "ab"
    hold(coordinator, "first", (look, a))
    hold(coordinator, "second", (look, b))
    assert (finish(coordinator, "first", (take, b)), finish(coordinator, "second", (take, a))) == (
        "committed",
        "aborted",
    )
    assert bank.ledger.count("close") == 1


@on_sqlite
def test_a_resource_that_is_named_at_release_counts(make, bank):
    (get, put), close = bank.tools(), closer(bank)
    find = bank.tool("find", stageable=True, undo=True)
    coordinator = make(bank.effects)
    hold(coordinator, "ours", (get, "a"))
    run(coordinator, None, (get, "find-id"), (put, "a", 0))
    with pytest.raises(Aborted, match="write skew"), coordinator.resume("ours"):
        close(find().ref("id"))
    assert "close" not in bank.requests


@pytest.mark.parametrize("size", [2, 3])
def test_a_cycle_that_commits_at_once_never_commits_whole(make, bank, size):
    (get, _), close = bank.tools(), closer(bank)
    coordinators, rng = [make(bank.effects) for _ in range(size)], Random(size)

    def go(coordinator, mine, other, barrier, spin):
        with suppress(Aborted), coordinator.saga() as s:
            get(other)
            close(mine)
            barrier.wait(60)
            for _ in range(spin):
                get("elsewhere")
        return s.receipt.state

    for trial in range(12):
        barrier, names = threading.Barrier(size), [f"{trial}.{n}" for n in range(size)]
        ends = [
            beside(go, coordinators[n], names[n], names[n - 1], barrier, rng.choice((0, 0, 1, 2))) for n in range(size)
        ]
        states = [end.result(60) for end in ends]
        assert "aborted" in states and (size > 2 or "committed" in states)


def leave_if_covered(url, bank, me, other):
    get, put = bank.tools()
    with suppress(Aborted), Coordinator(url, bank.effects, background=False).saga():
        get(other)
        bank.note("read", me)
        until(lambda: len(bank.rows("read")) == 2)
        put(me, 0)


def test_two_processes(url, bank):
    with Children() as children:
        processes = [children.start(leave_if_covered, url, bank, *pair) for pair in ("ab", "ba")]
        assert list(map(exit_code, processes)) == [0, 0]
    assert sorted(map(bank.balance, "ab")) == [0, 100]


@on_sqlite
def test_it_costs_one_round_trip_and_only_where_a_read_is_not_locked(make, bank):
    get, put = bank.tools()
    coordinator, asked = make(bank.effects), []
    store = coordinator._runtime.store
    store.write = lambda writes, write=store.write: asked.extend(it for it in writes if it.if_free) or write(writes)

    def cost(*calls):
        asked.clear()
        run(coordinator, None, *calls)
        return len(asked)

    assert cost((put, "a", 1)) == 2  # to lock it, and to unlock it
    assert cost((get, "a"), (put, "a", 1)) == 4  # and the start and the end of the read
    assert cost((get, "b"), (put, "a", 1)) == 5


def test_a_crowd_commits_no_cycle_and_leaves_no_rows(make):
    versions, committed = {name: [] for name in "abcde"}, []

    @effect(read_only=True, reads="{name}")
    def look(name: str) -> int:
        return len(versions[name])

    @effect(writes="{name}")
    def change(call, name: str) -> None:
        versions[name].append(call.saga_id)

    def work(seed):
        rng, coordinator = Random(seed), coordinators[seed % 2]
        for _ in range(15):
            read, written = rng.sample(sorted(versions), 2)
            with suppress(Aborted):
                with coordinator.saga() as s:
                    seen = look(read).value
                    change(written)
                committed.append((s.receipt.id, read, seen))

    coordinators = [make([look, change]) for _ in range(2)]
    for done in [beside(work, seed) for seed in range(6)]:
        done.result(120)
    TopologicalSorter({id: versions[read][seen:] for id, read, seen in committed}).prepare()
    assert len(committed) == sum(map(len, versions.values())) > 0
    assert rows(coordinators[0]) == 0


@on_sqlite
def test_a_commuting_write_counts_after_an_exclusive_one_was_discarded(make, bank):
    (get, put), add = bank.tools(), closer(bank, commutes="sums")
    coordinator = make(bank.effects)
    hold(coordinator, "ours", (get, "a"))
    run(coordinator, None, (get, "a"), (add, "a"))
    with pytest.raises(Aborted, match="write skew"), coordinator.resume("ours") as s:
        with s.branch("overwrite") as branch:
            get("a"), put("a", 0)
            branch.discard()
        add("a")
    assert bank.ledger.count("close") == 1


@on_sqlite
def test_what_a_saga_touches_counts_as_read_though_no_call_shows_it(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "ours", (get, "a"))
    run(coordinator, None, (put, "a", 0), touches="account:b")
    assert finish(coordinator, "ours", (put, "b", 0)) == "aborted"


@on_sqlite
def test_the_search_ends_if_the_saga_aborts_meanwhile(make, monkeypatch):
    look = effect(lambda: 0, name="look", read_only=True, reads=["x", "y"])
    add = effect(lambda: None, name="add", open_world=True, writes=["x", "y"], commutes="add")
    coordinator, real, searches = make([look, add]), Locks.join, []

    def join(locks, rows, **options):
        if options.get("also"):
            searches.append(rows)
            assert len(searches) < 20
            with locks.execution.lock:  # as when its deadline passes
                locks.execution.begin_abort("it is too late")
                locks.execution.plan()
        return real(locks, rows, **options)

    def rival():
        with coordinator.saga("rival"):
            look()
            add()

    with pytest.raises(Aborted, match="too late"), coordinator.saga("reader"):
        look()
        beside(rival).result(60)
        add()
        monkeypatch.setattr(Locks, "join", join)
    assert len(searches) == 1


@on_sqlite
@pytest.mark.parametrize(("theirs", "sent"), [("y", True), ("z", False)])
def test_after_the_decision_only_a_resource_that_is_named_late_can_close_a_cycle(make, bank, theirs, sent):
    (get, put), close, ready, noted = bank.tools(), closer(bank), [], []

    @effect(wait=0)
    def choose() -> str:
        return Pending()

    @choose.probe(every=0.01)
    def chosen(call: Call) -> str:
        return ready[0] if ready else Pending()

    @effect(writes=("account:notes", "account:{account}"), wait=0)
    def note(account: str) -> None:
        noted.append(account)

    coordinator = make([*bank.effects, choose, note])
    with pytest.raises(Unsettled), coordinator.saga("ours"):
        get("x"), close("y"), note(choose())
    run(coordinator, None, (get, theirs), (put, "x", 0))
    ready.append("z")
    recovered(coordinator, "ours", "committed" if sent else "flagged")
    assert noted == ["z"] * sent
    if not sent:
        coordinator.waive(coordinator.receipt("ours").operations[-1].key, by="operator", why="write skew")
        recovered(coordinator, "ours", "committed")


@on_sqlite
def test_a_write_that_a_rerun_makes_before_a_recorded_read_does_not_excuse_that_read(make, bank):
    (get, put), add = bank.tools(), closer(bank, commutes="sums")
    coordinator = make(bank.effects)
    hold(coordinator, "ours", (get, "a"))
    run(coordinator, None, (get, "a"), (add, "a"))
    with pytest.raises(Aborted, match="write skew"):
        run(coordinator, "ours", (put, "a", 0), (get, "a"))
    assert bank.balance("a") == 100


@on_sqlite
def test_a_row_that_was_handed_on_is_not_taken_for_the_lock_on_what_a_saga_touches(make, bank):
    get, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 1))
    hold(coordinator, "ours", (get, "b"), touches="account:a")
    run(coordinator, None, (put, "b", 0), touches="account:a")
    with pytest.raises(Busy, match="held by saga 'holder'"):
        finish(coordinator, "ours", (put, "a", 2))
    assert bank.balance("a") == 1
    assert finish(coordinator, "holder") == "committed"


@on_sqlite
def test_a_write_that_still_waits_for_its_lock_does_not_excuse_a_read_beside_it(make, bank):
    (get, put), close, add = bank.tools(), closer(bank), bank.tool("add", writes="account:{data}", commutes="sums")
    coordinator = make(bank.effects)
    hold(coordinator, "other", (get, "a"), (close, "a"))

    def write():
        with s.branch("write"):
            put("a", 0)

    with pytest.raises(Aborted, match="write skew"), coordinator.saga("ours") as s:
        writing = beside(write)
        until_waiting(coordinator, "ours")
        with s.branch("read"):
            get("a")
            assert beside(coordinator.commit, "other").result(60).state == "committed"
            writing.result(60)
            add("a")
    assert bank.balance("a") == 100
