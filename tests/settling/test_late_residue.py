"""A request that lands later than its probe's bound may leave something behind. The receipt names it."""

from contextlib import suppress

import pytest

from saga import Partial, Rejected, Unresolved
from saga._receipt import receipt_of
from saga._rules import fold

from .world import on_sqlite, raises, recovered, until


def residue(receipt):
    return [entry.effect for entry in receipt.residue]


@pytest.mark.parametrize("undone_first", [False, True])
def test_a_keyless_call_that_landed_twice_and_was_undone_once_is_residue(undone_first):
    events = [
        {"e": "called", "effect": "pay", "args": {}, "traits": "u", "after": []},
        {"e": "sent", "op": 0, "settles_within": 0.5},
        {"e": "claimed", "epoch": 2},
        {"e": "outcome", "op": 0, "via": "probe", "began": 4, "is": "absent"},
        {"e": "sent", "op": 0, "settles_within": 0.5},
        {"e": "outcome", "op": 0, "attempt": 2, "is": "done"},
    ]
    abort = [
        {"e": "moved", "to": "aborting", "reason": "called off"},
        {"e": "sent", "op": 0, "leg": "undo"},
        {"e": "outcome", "op": 0, "leg": "undo", "attempt": 1, "is": "done"},
        {"e": "moved", "to": "aborted"},
    ]
    late = [{"e": "outcome", "op": 0, "attempt": 1, "epoch": 1, "is": "done"}]

    def receipt(*events):
        return receipt_of(fold.replay("s", "u", [{**event, "t": t} for t, event in enumerate(events)]))

    twice = receipt(*events, *(abort + late if undone_first else late + abort))
    assert (twice.state, twice.needs_attention, residue(twice)) == ("aborted", True, ["pay"])
    assert "some of it may be left" in str(twice)
    assert residue(receipt(*events, *abort)) == []


def test_two_false_successes_that_the_probe_refutes_are_no_residue():
    events = [
        {"e": "called", "effect": "pay", "args": {}, "traits": "", "after": []},
        {"e": "sent", "op": 0, "settles_within": 0.5},
        {"e": "claimed", "epoch": 2},
        {"e": "outcome", "op": 0, "via": "probe", "began": 4, "is": "absent"},
        {"e": "sent", "op": 0, "settles_within": 0.5},
        {"e": "outcome", "op": 0, "attempt": 2, "is": "claimed"},
        {"e": "outcome", "op": 0, "attempt": 1, "epoch": 1, "is": "claimed"},
        {"e": "outcome", "op": 0, "via": "probe", "began": 7, "is": "absent"},
        {"e": "moved", "to": "aborting", "reason": "pay failed"},
        {"e": "moved", "to": "aborted"},
    ]
    receipt = receipt_of(fold.replay("s", "u", [{**event, "t": t} for t, event in enumerate(events)]))
    assert (receipt.operations[0].state, residue(receipt)) == ("failed", [])


@on_sqlite
def test_so_is_the_rest_of_a_partial_call_that_landed_after_its_undo(make, world):
    pay = world.tool("pay", undo=True)
    world.after["pay"] = lambda call: Partial({"id": "half"})
    coordinator = make([pay])
    with pytest.raises(Unresolved), coordinator.saga("s") as s:
        pay()
    assert (s.receipt.state, residue(s.receipt)) == ("aborted", [])
    coordinator.report(s.receipt.operations[0].key, {"id": "whole"})
    assert residue(recovered(coordinator, "s", "flagged")) == ["pay"]


@on_sqlite
@pytest.mark.parametrize("undo_fails", [False, True])
def test_a_losers_call_that_lands_after_the_commit_is_residue_until_it_is_undone(make, world, undo_fails):
    book = world.tool("book", undo=True, probe=True, wait=0.01)
    world.before["book"] = raises(TimeoutError())
    if undo_fails:
        world.before["undo book"] = raises(Rejected("too late"))
    coordinator = make([book])
    with coordinator.saga("s") as s:
        with suppress(Unresolved), s.branch("loser"):
            book()
        s.commit_later(600)
    key = recovered(coordinator, "s", "committed").operations[0].key
    world.note("landed", "book", key)
    coordinator.report(key, {"id": "late"})
    until(lambda: "undo book" in world.requests, step=coordinator.recover)
    receipt = coordinator.receipt("s")
    assert (receipt.state, residue(receipt)) == ("committed", ["book"] if undo_fails else [])
    assert world.ledger == (["book"] if undo_fails else ["book", "undo book"])
