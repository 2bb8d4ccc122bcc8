"""The kinds of schedule. Each package here adds one to the plain plans, with its own `World` and `MUTANTS`."""

from functools import cache
from importlib import import_module
from pathlib import Path
from random import Random

from . import mutants, world

NAMES = ["plans", *sorted(it.parent.name for it in Path(__file__).parent.glob("*/__init__.py"))]
_PLAIN_SHARE = 0.5


@cache
def world_of(kind):
    return world.World if kind == "plans" else import_module(f".{kind}", __package__).World


def mutants_of(kind):
    return mutants.MUTANTS if kind == "plans" else import_module(f".{kind}", __package__).MUTANTS


def drawn(seed):
    rng = Random(f"the kind of {seed}")
    return "plans" if rng.random() < _PLAIN_SHARE else rng.choice(NAMES[1:] or NAMES)
