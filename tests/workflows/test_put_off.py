"""Workflows that are put off: in a rolling deploy, and behind a long queue."""

import pytest

from saga import Busy, Unsettled, workflow
from saga._engine.session import put_off
from saga._rules import workflows
from saga.stores import needs
from tests.settling.world import until


@pytest.fixture
def deploy(make, world, monkeypatch):
    """Saga `s` waits for a call that `holder` keeps from it. It fits `old`, and has diverged once in `new`."""
    monkeypatch.setattr(workflows, "_FIRST_PAUSE", 0.2)
    monkeypatch.setattr(workflows, "_LONGEST_PAUSE", 0.2)
    charge, pack = world.tool("charge", undo=True), world.tool("pack", undo=True, writes="shelf", wait=0)
    runs = []

    def version(name, *calls):
        @workflow(name="order")
        def order():
            runs.append(name)
            for call in calls:
                call()

        return order

    first = version("old", charge, pack)
    old, new = make(world.effects, workflows=[first]), make(world.effects, workflows=[version("new", pack)])
    with old.saga("holder") as s:
        pack()
        s.suspend(600)
    with pytest.raises((Unsettled, Busy)):
        old.saga("s").run(first)
    until(lambda: "new" in runs, step=new.recover)
    assert old.receipt("s").needs_attention
    return old, new, runs


def is_due(coordinator):
    store = coordinator._runtime.store
    return store.load("s").due <= store.now()


def test_a_process_in_which_it_diverged_leaves_it_to_the_one_that_put_it_off(deploy, world):
    old, new, runs = deploy
    for _ in range(2):
        old.recover()
        until(lambda: is_due(old))
        assert new.recover() == 0
    assert runs.count("new") == 1 and not old.receipt("s").needs_attention
    old.commit("holder")
    until(lambda: old.receipt("s").state == "committed", step=old.recover)
    assert world.of("s") == ["charge", "pack"]


def test_it_is_flagged_again_once_the_process_that_it_fits_has_gone(deploy, monkeypatch):
    old, new, runs = deploy
    old.recover()
    assert not old.receipt("s").needs_attention
    monkeypatch.setattr(needs, "_OVERDUE", 0.0)
    until(lambda: new.receipt("s").needs_attention, step=new.recover)
    assert new.recover() == 0 and runs.count("new") == 2


def test_one_that_is_put_off_behind_a_long_queue_reads_only_the_holder(make, world, engine, monkeypatch):
    pack = world.tool("pack", undo=True, writes="shelf", wait=0)

    @workflow
    def order():
        pack()

    monkeypatch.setattr("saga._worker._RECOVER_LINGER", 0.0)
    coordinator = make([pack], workflows=[order])
    with coordinator.saga("holder") as s:
        pack()
        s.suspend(600)
    with engine.begin() as connection:
        for _ in range(5):
            coordinator.enqueue(connection, pack)
    coordinator.recover()
    read, view = [], put_off.view
    monkeypatch.setattr(put_off, "view", lambda stored: read.append(stored.id) or view(stored))
    with pytest.raises((Unsettled, Busy)):
        coordinator.saga("s").run(order)
    assert read == ["holder"]
