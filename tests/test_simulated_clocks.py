"""Sagas keep the promise while the journal's clock steps and processes misread it."""

from collections import Counter

from tests.simulator.catching import broken
from tests.simulator.clocks import World
from tests.simulator.world import scratch_store, simulate
from tests.test_simulator import assert_sound


def test_schedules_with_every_kind_of_clock_fault():
    tally = Counter()
    with scratch_store() as store:
        for seed in range(50):
            world = simulate(store, seed, kind=World)
            assert_sound(world, "clocks")
            tally += world.tally
    journals = ["journal on the host", "journal on a server", "job on a new machine"]
    faults = ["step forward", "step back", "worker started after a step", "reading over a second ahead", "slow tool"]
    assert [name for name in (*journals, *faults, "saga committed", "saga aborted") if not tally[name]] == []


def test_skew_alone_is_enough_to_catch_a_rule_that_ignores_it():
    with scratch_store() as store:
        worlds = (World(store, seed, None, None) for seed in range(20_000))
        seeds = (world.seed for world in worlds if world.has_server and not world.steps)
        with broken("clocks", "machines-agree-on-the-time"):
            seed = next(seed for seed in seeds if simulate(store, seed, kind=World).violations)
        assert_sound(simulate(store, seed, kind=World), "clocks")
