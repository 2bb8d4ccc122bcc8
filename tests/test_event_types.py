"""`events.py` is the stored format, so it must agree with the fold, with `fields.py` and with what is stored."""

from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest

from saga._rules import events, fields, fold, masking
from saga._views import listing
from tests.journals import restore
from tests.simulator.world import scratch_store, simulate

TYPES = {kind: it for it in get_args(events.JournalEvent) for kind in get_args(get_type_hints(it)["e"])}


def fits(value, hint):
    origin, parts = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        hints = get_type_hints(hint)
        named = isinstance(value, dict) and hint.__required_keys__ <= value.keys() <= hints.keys()
        return named and all(fits(it, hints[name]) for name, it in value.items())
    if origin in (Union, UnionType):
        return any(fits(value, it) for it in parts)
    if origin is Literal:
        return value in parts
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(fits(it, parts[1]) for it in value.values())
    if origin in (list, Sequence):
        return isinstance(value, list) and all(fits(it, parts[0]) for it in value)
    if origin is tuple:
        return len(value) == len(parts) and all(map(fits, value, parts))
    return hint is Any or isinstance(value, int | float if hint is float else hint)


def misfits(store):
    found = [mark.event for history in listing.histories(store, listing.Search()) for mark in history.marks]
    assert found
    return [event for event in found if not ("t" in event and fits(event, TYPES[event["e"]]))]


def test_each_kind_has_a_handler_that_takes_its_type():
    handlers = fold.OF_A_LEG | fold.OF_THE_SAGA
    assert handlers.keys() == TYPES.keys()
    assert {TYPES[kind] for kind in fold.OF_A_LEG} == set(get_args(events.LegEvent))
    for kind, handler in handlers.items():
        taken = eval(handler.__annotations__["event"], vars(events))
        assert TYPES[kind] in (get_args(taken) or [taken]), kind


def test_each_field_says_what_it_can_hold():
    assert {name for it in TYPES.values() for name in get_type_hints(it)} == fields.FIELDS.keys()


def test_an_unlisted_field_is_masked():
    called = {"e": "called", "t": 0, "effect": "pay", "args": {"card": "4111 1111"}, "traits": "", "after": []}
    saga = fold.replay("s", "s", [called | {"sensitive": {"args": ["card"]}}])
    assert masking.event(saga, {"e": "told", "op": 0, "t": 0, "newer": "in another form"})["newer"] == "***"


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_pinned_events_have_their_types(url, make):
    restore(url)
    assert misfits(make()._runtime.store) == []


def test_simulated_events_have_their_types():
    with scratch_store() as store:
        for seed in range(25):
            simulate(store, seed)
            assert misfits(store) == [], seed
