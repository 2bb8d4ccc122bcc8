"""A workflow that is put off during a rolling deploy."""

import pytest

from saga import Busy, Unsettled, workflow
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
