"""A fallback after a call whose reply was lost, judged by what the services recorded."""

from contextlib import nullcontext, suppress

import pytest

from saga import Unresolved, Unsettled

from .world import raises, recovered


def book_with_a_fallback(coordinator, air, rail, mail, *, branch):
    with suppress(Unsettled), coordinator.saga("s") as s:
        try:
            with s.branch("air") if branch else nullcontext():
                air()
        except Unresolved:
            rail()
        mail()


@pytest.mark.parametrize(
    ("branch", "landed", "ledger"),
    [
        (True, True, ["air", "rail", "undo air", "mail"]),
        (True, False, ["rail", "mail"]),
        (False, True, ["air", "rail", "mail"]),
    ],
)
def test_a_branch_leaves_one_booking_whatever_became_of_the_first(make, world, branch, landed, ledger):
    air = world.tool("air", undo=True, probe=True, wait=0.05)
    rail, mail = world.tool("rail", undo=True), world.tool("mail", open_world=True)
    (world.after if landed else world.before)["air"] = raises(TimeoutError())
    world.before["probe air"] = raises(ConnectionError())
    coordinator = make(world.effects)
    book_with_a_fallback(coordinator, air, rail, mail, branch=branch)
    assert "mail" not in world.requests
    del world.before["probe air"]
    assert not recovered(coordinator, "s", "committed").residue
    assert world.ledger == ledger


def test_a_first_call_with_no_undo_is_named_as_residue(make, world):
    air = world.tool("air", stageable=False, probe=True, wait=0.05)
    rail, mail = world.tool("rail"), world.tool("mail", open_world=True)
    world.after["air"], world.before["probe air"] = raises(TimeoutError()), raises(ConnectionError())
    coordinator = make(world.effects)
    book_with_a_fallback(coordinator, air, rail, mail, branch=True)
    del world.before["probe air"]
    assert [op.effect for op in recovered(coordinator, "s", "committed").residue] == ["air"]
    assert world.ledger == ["air", "rail", "mail"]
