"""The simulator finds no fault in the real rules, finds each one that is put there, and repeats itself exactly."""

import os
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from tests.simulator import kinds
from tests.simulator.__main__ import main
from tests.simulator.catching import catching
from tests.simulator.contracts import VARIANTS, draw_spec
from tests.simulator.faults import WEIGHTS
from tests.simulator.world import scratch_store, simulate


@pytest.fixture(scope="module")
def store():
    with scratch_store() as store:
        yield store


def assert_sound(world, kind="plans"):
    crash = f" --crash-at {world.crash_at}" if world.crash_at else ""
    replay = f"python -m tests.simulator --schedules 1 --trace --kind {kind} --seed {world.seed}{crash}"
    assert not world.violations, replay


def test_random_schedules_keep_the_promise_through_every_kind_of_fault(store):
    tally = Counter()
    for seed in range(140):
        world = simulate(store, seed)
        assert_sound(world)
        tally += world.tally
    endings = ["saga committed", "saga aborted", "saga left for a person", "resolve", "retry", "waive", "resumed"]
    sharing = ["abort for a deadlock", "abort for a read of what was backed out", "update of what was read", "busy"]
    branches = ["race", "branch discarded later", "branch entered again", "crash between calls", "approval"]
    others = ["interrupt again", "interrupt at the database", "releases side by side"]
    assert [name for name in (*WEIGHTS, *endings, *sharing, *branches, *others) if not tally[name]] == []


@pytest.mark.parametrize("seed", [0, 2])
def test_a_crash_at_each_write_and_call(store, seed):
    points = simulate(store, seed).points
    assert points > 4
    for crash_at in range(1, points + 1):
        world = simulate(store, seed, crash_at)
        assert_sound(world)
        assert world.tally["crash"] or world.tally["overdue arrival"]


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in kinds.NAMES for name in kinds.mutants_of(kind)])
def test_a_rule_broken_on_purpose_is_caught(store, kind, name):
    """If this grows slow, the pinned seeds are out of date: python -m tests.simulator --find-seeds"""
    seed = next(catching(store, kind, name), None)
    assert seed is not None, f"no schedule broke {kinds.mutants_of(kind)[name].caught_by}"
    assert_sound(simulate(store, seed, kind=kinds.world_of(kind)), kind)


def test_every_mix_of_properties_is_drawn():
    drawn = {
        (s.stageable, bool(s.undo), bool(s.do.key_life), s.open_world, bool(s.confirm), s.keyed, bool(s.do.probe))
        for s in map(draw_spec, range(VARIANTS))
    }
    assert drawn == set(product((None, True, False), *[(False, True)] * 6))


@pytest.mark.parametrize("kind", kinds.NAMES)
def test_a_seed_gives_the_same_run_in_another_process(store, kind):
    command = [sys.executable, "-m", "tests.simulator", "--kind", kind, "--seed", "40", "--schedules", "3", "--trace"]
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    traces = {seed: simulate(store, seed, kind=kinds.world_of(kind)).trace for seed in reversed(range(40, 43))}
    lines = [line for seed in sorted(traces) for line in traces[seed]]
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[: len(lines)] == lines
    assert traces[40] != traces[41]


def test_the_command_fails_and_names_the_seed(capsys):
    assert main(["--schedules", "10", "--seed", "100", "--mutant", "nothing-is-staged"]) == 1
    assert capsys.readouterr().out.startswith("seed 10")
