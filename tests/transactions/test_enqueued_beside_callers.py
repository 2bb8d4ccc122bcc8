"""An enqueued call happens once, whatever becomes of callers who make the same call."""

import pytest

from saga import Call
from tests.settling.world import raises, recovered

from .shop import INSERT


def test_the_holder_of_a_resource_makes_the_call_that_is_enqueued_behind_it(make, shop):
    @shop.declare(key="{name}", writes="stock", stageable=False, wait=2)
    def take(call: Call, name: str) -> None:
        call.connection.execute(INSERT, {"name": name})

    coordinator = make(shop.effects)
    with coordinator.saga("holder", touches="stock"):
        with shop.engine.begin() as connection:
            coordinator.saga("enqueued").enqueue(connection, take, "a")
        coordinator.recover()
        take("a")
    recovered(coordinator, "enqueued", "committed")
    assert shop.entries == ["a"]


def test_a_caller_who_runs_its_id_and_is_interrupted_does_not_abort_it(make, shop):
    add, shop.after["a"] = shop.tool(undo=True), raises(KeyboardInterrupt(), times=1)
    coordinator = make(shop.effects)
    with shop.engine.begin() as connection:
        coordinator.saga("order").enqueue(connection, add, "a")
    with pytest.raises(KeyboardInterrupt), coordinator.saga("order"):
        add("a")
    assert coordinator.receipt("order").state in ("committing", "committed")
    recovered(coordinator, "order", "committed")
    assert shop.entries == ["a"]


def test_it_is_flagged_if_the_call_that_it_repeats_was_left_unfinished(make, shop):
    @shop.declare(key="{name}", stageable=False)
    def hold(call: Call, name: str) -> None:
        call.connection.execute(INSERT, {"name": name})

    @hold.confirm()
    def finish(call: Call, result: None) -> None:
        call.connection.execute(INSERT, {"name": "final"})

    coordinator = make(shop.effects)
    with pytest.raises(LookupError), coordinator.saga():
        hold("a")
        raise LookupError
    with shop.engine.begin() as connection:
        (entry,) = coordinator.saga("order").enqueue(connection, hold, "a").operations
    assert recovered(coordinator, "order", "flagged").state == "open"
    coordinator.waive(entry.key, by="ann", why="finished by hand")
    recovered(coordinator, "order", "committed")
    assert shop.entries == ["a"]
