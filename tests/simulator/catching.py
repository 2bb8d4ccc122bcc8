"""Putting a mutant in place, and finding the schedules that catch it."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from . import kinds
from .world import simulate

_SEARCH = 5000


@contextmanager
def broken(kind, name):
    _, owners, attribute, make = kinds.mutants_of(kind)[name]
    replacement = make(getattr(owners[0], attribute))
    with patch.object(owners[0], attribute, replacement), patch.object(owners[-1], attribute, replacement):
        yield


def catching(store, kind, name):
    """The seeds at which a mutant is caught by its own check. It tries the pinned ones, and then counts up from 0."""
    rule = kinds.mutants_of(kind)[name].caught_by
    for seed in dict.fromkeys([*pinned(kind).get(name, ()), *range(_SEARCH)]):
        with broken(kind, name):
            world = simulate(store, seed, until=rule, kind=kinds.world_of(kind))
        if rule in dict(world.violations):
            yield seed


def _pins(kind):
    """For each mutant, schedules that caught it. They shorten the search."""
    return Path(__file__).parent / ("" if kind == "plans" else kind) / "seeds.json"


def pinned(kind):
    return json.loads(_pins(kind).read_text()) if _pins(kind).exists() else {}


def pin(kind, seeds):
    _pins(kind).write_text("{\n" + ",\n".join(f'  "{name}": {found}' for name, found in seeds.items()) + "\n}\n")
