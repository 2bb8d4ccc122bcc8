"""Transactional effects, physical backout and `enqueue` keep the promise in the simulator, on our stand-in server."""

import sqlite3
from collections import Counter

import pytest

from tests.simulator.transactions import World
from tests.simulator.transactions.database import WEIGHTS, Connection
from tests.simulator.transactions.table import ADD_ROW
from tests.simulator.world import scratch_store, simulate

from .test_simulator import assert_sound

DRAWN = [
    *WEIGHTS,
    *("crash", "freeze", "interrupt", "interrupt again", "failed write", "lost commit reply", "outage"),
    *(f"transactional {how}" for how in ("at once", "released", "physical", "undo", "confirm")),
    *(f"application {ending}" for ending in ("commits", "rolls back", "rolls back to a savepoint", "dies")),
    "commit of a group",
    "physical commit",
    "physical calls side by side",
    "call rolled back with its saga",
    "use of a row that is not committed",
    "wait for a commit on its way",
    "wait for a slot",
    "transaction of a frozen process timed out",
    "enqueue in a transactional call",
    "enqueue of an id that exists",
    "enqueue waits for another",
    "journal waits for an application's transaction",
    "lost reply",
    "saga committed",
    "saga aborted",
    "saga left for a person",
]


@pytest.fixture(scope="module")
def store():
    with scratch_store() as store:
        yield store


@pytest.fixture(scope="module")
def worlds(store):
    """40 schedules, and more while something has yet to occur, since a change to the engine shifts them all."""
    worlds, tally = [], Counter()
    while len(worlds) < 40 or (len(worlds) < 300 and not all(tally[name] for name in DRAWN)):
        worlds.append(simulate(store, len(worlds), kind=World))
        tally += worlds[-1].tally
    return worlds


def test_random_schedules_keep_the_promise_and_draw_everything(worlds):
    for world in worlds:
        assert_sound(world, "transactions")
    assert [name for name in DRAWN if not any(world.tally[name] for world in worlds)] == []


@pytest.mark.parametrize("shows", ["commit of a group", "physical commit", "application commits"])
def test_crashes_spread_over_a_whole_schedule(store, worlds, shows):
    shortest = min((world for world in worlds if world.tally[shows]), key=lambda world: world.points)
    for crash_at in range(1, shortest.points + 1, shortest.points // 25 + 1):
        world = simulate(store, shortest.seed, crash_at, kind=World)
        assert_sound(world, "transactions")
        assert world.tally["crash"] or world.tally["overdue arrival"]


def test_the_stand_in_hides_what_is_not_committed_and_locks_a_sagas_row(store):
    world = simulate(store, 0, kind=World)
    database, lock = world.database, "UPDATE saga_sagas SET mail = mail"
    database.client, world.on_commit = world.desk, lambda: None
    one, other = Connection(database), Connection(database)

    def keys(connection):
        return connection.run("SELECT key FROM app_rows WHERE key LIKE 'test%'", ())[0]

    for connection in (one, other):
        connection.run("BEGIN", ())
    one.run(ADD_ROW, ("test kept", None))
    one.run("SAVEPOINT part", ())
    one.run(ADD_ROW, ("test dropped", None))
    one.run(lock, ())
    assert (keys(one), keys(other)) == ([("test kept",), ("test dropped",)], [])
    with pytest.raises(sqlite3.OperationalError, match="lock timeout"):
        other.run(lock, ())
    one.run("ROLLBACK TO part", ())
    other.run(lock, ())
    one.commit()
    assert keys(other) == [("test kept",)]
