"""Enqueued calls that wait for one resource. None looks at the queue by itself, unless a test says so."""

import threading

import pytest
from sqlalchemy import create_engine

from saga import Busy
from saga._engine.core import hand_over
from saga.stores import lock_queue
from tests.settling.world import until


@pytest.fixture(autouse=True)
def no_looks(monkeypatch):
    monkeypatch.setattr(hand_over, "_SHORTEST_REST", 3600.0)
    monkeypatch.setattr(hand_over, "_LONGEST_REST", 3600.0)
    monkeypatch.setattr("saga._worker._RECOVER_LINGER", 0.0)


@pytest.fixture
def line_up(url):
    """Enqueue calls, and have each take its place."""
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))

    def line_up(coordinator, tool, ids):
        for id in ids:
            with engine.begin() as connection:
                coordinator.saga(id).enqueue(connection, tool, id)
            coordinator.recover()

    yield line_up
    engine.dispose()


def hold(coordinator, tool, id="holder"):
    with coordinator.saga(id) as s:
        tool(id)
        s.suspend(600)


def landed(world):
    return [row["saga"] for row in world.rows("landed")]


def waiting(coordinator, id):
    store = coordinator._runtime.store
    return (stored := store.load(id)) and lock_queue.awaited_by(store, [stored.uid])


def test_each_is_claimed_once_to_take_its_place_and_once_in_its_turn(make, world, line_up):
    bump, ids = world.tool("bump", undo=True, writes="x"), [str(n) for n in range(20)]
    coordinator = make([bump])
    hold(coordinator, bump)
    line_up(coordinator, bump, ids)
    coordinator.commit("holder")
    until(coordinator.recover)
    assert landed(world) == ["holder", *ids]
    assert {coordinator._runtime.store.load(id).epoch for id in ids[1:]} == {3}


def test_a_group_that_commutes_is_handed_the_lock_together(make, world, line_up):
    bump = world.tool("bump", undo=True, writes="x")
    add, ids = world.tool("add", undo=True, writes="x", commutes="add"), [str(n) for n in range(20)]
    together = threading.Barrier(len(ids))

    def meet(call):
        together.wait(45)

    world.before["add"] = meet
    coordinator = make(world.effects)
    hold(coordinator, bump)
    line_up(coordinator, bump, ["first"])
    line_up(coordinator, add, ids)
    line_up(coordinator, bump, ["last"])
    coordinator.commit("holder")
    until(coordinator.recover)
    assert (landed(world)[:2], set(landed(world)[2:-1]), landed(world)[-1]) == (["holder", "first"], set(ids), "last")


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_caller_in_the_line_hands_over_too(make, world, line_up, gives_up):
    bump = world.tool("bump", undo=True, writes="x", wait=1 if gives_up else 45)
    coordinator, refused, may_end = make([bump]), [], threading.Event()

    def hold_unawares():
        """It finds the lock free, and keeps its lease, so it hands over to nobody."""
        with coordinator.saga("holder"):
            bump("holder")
            may_end.wait(45)

    def call():
        try:
            with make([bump]).saga("caller"):
                bump("caller")
        except Busy as error:
            refused.append(error)

    (holder := threading.Thread(target=hold_unawares)).start()
    until(lambda: landed(world))
    (caller := threading.Thread(target=call)).start()
    until(lambda: waiting(coordinator, "caller") or refused)
    line_up(coordinator, bump, "ab")
    if gives_up:
        caller.join()
        coordinator.recover()
    may_end.set()
    holder.join()
    caller.join()
    until(lambda: landed(world)[-2:] == ["a", "b"], step=coordinator.recover)
    assert ("caller" in landed(world)) != gives_up


def test_a_hand_over_that_came_during_its_look_is_not_missed(make, world, line_up, monkeypatch):
    bump = world.tool("bump", undo=True, writes="x")
    coordinator, other, rest = make([bump]), make([bump]), hand_over.FarBack.rest
    hold(coordinator, bump)
    line_up(coordinator, bump, "a")

    def overtaken(place, waited):
        other.commit("holder")
        until(other.recover)
        return rest(place, waited)

    monkeypatch.setattr(hand_over.FarBack, "rest", overtaken)
    line_up(coordinator, bump, "b")
    assert landed(world) == ["holder", "a", "b"]


def test_one_that_is_far_back_is_woken_to_give_way_in_a_deadlock(make, world, line_up):
    x, y = (world.tool(name, undo=True, writes=name, wait=45) for name in "xy")
    both = world.tool("both", undo=True, writes=["x", "y"])
    coordinator = make(world.effects)
    hold(coordinator, x)
    line_up(coordinator, x, ["between"])
    line_up(coordinator, both, ["youngest"])
    make(world.effects, background=True)
    with coordinator.resume("holder"):
        y("holder")
    until(lambda: landed(world) == ["holder", "holder", "between", "youngest"])
