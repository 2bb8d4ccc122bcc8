"""Writes that stand alone, sub-agents in a plain loop, and the application's own words."""

import asyncio
import logging
import os
import signal

import pytest

from saga import Coordinator, InvalidCall, Pending, Rejected, effect
from saga.checks import confine
from tests.agents.test_turn_gaps import answered, landed
from tests.settling.children import Children
from tests.settling.world import World, on_sqlite, raises


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger.jsonl")


# atomic=False.


def test_each_write_is_final_when_its_call_returns_and_an_error_undoes_none(make, world):
    world.tool("seat", undo=True)
    world.tool("mail", open_world=True)
    world.tool("hotel", undo=True, confirm=True)
    coordinator = make(world.effects)
    with pytest.raises(ConnectionError), coordinator.turn("chat", atomic=False) as turn:
        for name in ("mail", "hotel", "seat"):
            assert turn.invoke(name).text == f'{{"id":"{name}-id"}}'
            assert turn.stream("Done.") == "Done."
        raise ConnectionError
    assert world.ledger == ["mail", "hotel", "confirm hotel", "seat"]
    assert [it.state for it in coordinator.conversation("chat")] == ["committed"] * 3
    assert coordinator.turn("chat").news().count(": done.") == 3


@on_sqlite
def test_a_check_sees_the_whole_turn_before_a_write_that_stands_alone_is_sent(make, world):
    def at_most_100(plan):
        if sum(op.args["data"] for op in plan.operations) > 100:
            raise Rejected("over the cap")

    world.tool("refund", stageable=False)
    turn = make(world.effects, checks=[at_most_100]).turn("chat", atomic=False)
    results = [turn.invoke("refund", {"data": cents}) for cents in (60, 50, 40)]
    assert [it.state for it in results] == ["confirmed", "failed", "confirmed"]
    assert "over the cap" in results[1].text
    assert turn.finish("All three are refunded.").withheld
    assert landed(world) == [("refund", 60), ("refund", 40)]


@on_sqlite
def test_a_confined_write_that_waits_for_approval_stops_no_later_write_that_stands_alone(make, world):
    world.tool("look", read_only=True, labels="secret")
    world.tool("mail", open_world=True, approval=True)
    world.tool("note", undo=True)
    turn = make(world.effects, checks=[confine()]).turn("chat", atomic=False)
    assert [turn.invoke(name).state for name in ("look", "mail", "note")] == ["confirmed", "staged", "confirmed"]
    assert [name for name, _ in landed(world) if name != "look"] == ["note"]


@on_sqlite
def test_a_write_that_stands_alone_and_joins_a_finished_call_is_not_news_if_a_check_refuses(make, world):
    refund = world.tool("refund", key="refund", approval=lambda call: call.saga_id != "first")
    coordinator = make(world.effects, checks=[lambda plan: plan.id == "first"])
    with coordinator.saga("first"):
        refund()
    turn = coordinator.turn("chat", atomic=False)
    assert turn.invoke("refund").state == "confirmed"
    assert turn.finish("It is refunded.").feedback is None
    assert world.ledger == ["refund"]


@on_sqlite
@pytest.mark.parametrize("own_read", [False, True])
def test_a_write_that_stands_alone_is_not_told_as_done_while_a_read_can_still_undo_it(make, world, own_read):
    world.tool("stock", undo=True, writes="stock")
    world.tool("count", read_only=True, reads="stock", wait=0)
    world.tool("seat", undo=True, writes="seat", reads="stock" if own_read else (), wait=0)
    coordinator = make(world.effects)
    other, turn = coordinator.turn("other"), coordinator.turn("chat", atomic=False)
    other.invoke("stock")
    if not own_read:
        turn.invoke("count")
    told = turn.invoke("seat").state
    other.abort("changed its mind")
    turn.finish("Done.")
    assert told == ("confirmed" if own_read else "staged")
    assert [it for it in world.ledger if "seat" in it] == ["seat"] * own_read


@on_sqlite
def test_a_write_that_was_told_as_unknown_is_not_reworded_once_it_is_pending(make, world):
    world.tool("credit", wait=0)
    world.after["credit"] = raises(TimeoutError())
    coordinator = make(world.effects)
    turn = coordinator.turn("chat", atomic=False)
    coordinator.report(turn.invoke("credit", {"data": "Ann"}).operation.key, Pending())
    assert "may repeat" in turn.invoke("credit", {"data": "Anne"}).text
    assert world.requests == ["credit"]


@on_sqlite
def test_an_invalid_write_that_stands_alone_is_forgotten_once_it_is_made(make, world):
    world.tool("book")
    turn = make(world.effects).turn("chat", atomic=False)
    assert [turn.invoke("book", it).state for it in ("{broken", {})] == ["failed", "confirmed"]
    assert turn.finish("Booked.").text == "Booked."


@on_sqlite
@pytest.mark.parametrize("resumed", [False, True])
def test_a_write_that_stands_alone_can_pause_while_another_goes(make, world, resumed):
    class Ask(Exception):
        pass

    world.tool("book")
    world.tool("mail")
    world.before["book"] = raises(Ask(), times=1)
    coordinator = make(world.effects)
    coordinator._runtime.pauses = (Ask,)
    with pytest.raises(Ask), coordinator.turn("chat", "1", atomic=False) as turn:
        try:
            turn.invoke("book", {}, "a")
        finally:
            turn.invoke("mail", {}, "b")
    turn = coordinator.turn("chat", "1", atomic=False)
    if resumed:
        assert turn.invoke("book", {}, "a").text == '{"id":"book-id"}'
    answer = turn.finish("Done.")
    assert (answer.text == "Done.", answer.withheld) == (resumed, not resumed)
    assert world.ledger == ["mail", "book"][: 1 + resumed]


@on_sqlite
def test_a_long_turn_that_is_run_again_repeats_none_of_its_writes(make, world):
    world.tool("book")
    coordinator = make(world.effects)
    for _ in range(2):
        turn = coordinator.turn("chat", "1", atomic=False)
        for n in range(36):
            turn.invoke("book", {"data": n})
        assert turn.finish("Done.").text == "Done."
    assert [n for _, n in landed(world)] == list(range(36))
    assert [it.operations[0].args["data"] for it in coordinator.conversation("chat")[:36]] == list(range(36))


def two_writes(coordinator):
    turn = coordinator.turn("chat", "1", atomic=False)
    turn.invoke("seat")
    turn.invoke("book")
    return answered(turn)


def declare(world, keyed):
    world.tool("seat", undo=True)
    world.tool("book", idempotent=keyed, wait=5 * keyed)
    return world.effects


def killed(url, world, keyed):
    world.after["book"] = lambda call: os.kill(os.getpid(), signal.SIGKILL)
    two_writes(Coordinator(url, declare(world, keyed), lease=0.5, background=False))


@pytest.mark.parametrize("keyed", [False, True])
def test_a_kill_repeats_and_undoes_no_write_that_stands_alone(url, make, world, keyed):
    with Children() as children:
        assert children.run(killed, url, world, keyed) == -signal.SIGKILL
    assert two_writes(make(declare(world, keyed))).withheld != keyed
    assert world.ledger == ["seat", "book"]


# Sub-agents.


@on_sqlite
@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("declared", [{}, {"stageable": False}, {"read_only": True}], ids=["staged", "at once", "read"])
@pytest.mark.parametrize("lost", [False, True])
def test_a_sub_agent_in_an_effect_is_part_of_the_turn(make, world, atomic, declared, lost):
    @effect(**declared)
    def billing() -> str:
        with coordinator.turn("billing's own chat") as inner:
            inner.invoke("refund")
            return answered(inner).text

    world.tool("refund", wait=0)
    if lost:
        world.after["refund"] = raises(TimeoutError())
    coordinator = make([*world.effects, billing])
    with coordinator.turn("chat", atomic=atomic) as turn:
        turn.invoke("billing")
        answer = answered(turn)
    assert (answer.withheld, "refund: it is not known" in answer.text) == (lost, lost)
    assert world.ledger == ["refund"]
    assert coordinator.conversation("billing's own chat") == []


@on_sqlite
def test_a_sub_agent_with_a_coordinator_of_its_own_is_judged_by_the_outer_gate(make, world, tmp_path):
    @effect(read_only=True)
    def billing() -> None:
        with other.turn("billing") as inner:
            inner.invoke("refund")
            answered(inner)

    world.tool("refund", wait=0)
    world.after["refund"] = raises(TimeoutError())
    with Coordinator(f"sqlite:///{tmp_path / 'other.db'}", world.effects, background=False) as other:
        turn = make([billing]).turn("chat")
        for _ in range(2):
            turn.invoke("billing")
        assert "refund: it is not known" in answered(turn).text
    assert world.ledger == ["refund"]


@on_sqlite
def test_a_turn_in_the_block_of_another_joins_it_only_if_it_is_of_the_same_chat(make, world):
    world.tool("book")
    coordinator = make(world.effects)
    with coordinator.turn("chat") as outer:
        for chat in ("chat", "another chat"):
            with coordinator.turn(chat) as inner:
                inner.invoke("book", {"data": chat})
                answered(inner)
        assert landed(world) == [("book", "another chat")]
        answered(outer)
    assert len(world.ledger) == 2


@on_sqlite
def test_a_sub_agent_that_raises_halfway_takes_the_plan_with_it(make, world):
    world.tool("cancel")
    coordinator = make(world.effects)
    with coordinator.turn("chat") as outer:
        with pytest.raises(ConnectionError), coordinator.turn("chat") as inner:
            inner.invoke("cancel")
            raise ConnectionError
        assert answered(outer).withheld
    assert world.requests == []


@on_sqlite
def test_a_sub_agent_that_is_tried_again_repeats_no_write_that_stands_alone(make, world):
    world.tool("refund")
    coordinator = make(world.effects)
    with coordinator.turn("chat", atomic=False) as outer:
        for attempt in "12":
            with pytest.raises(ConnectionError), coordinator.turn("chat") as inner:
                assert inner.invoke("refund", {}, attempt).state == "confirmed"
                raise ConnectionError
        assert outer.finish("Refunded.").text == "Refunded."
    assert world.ledger == ["refund"]


@on_sqlite
def test_an_effect_that_calls_its_own_turn_does_not_wait_for_itself(make, world):
    @effect(refuses=InvalidCall)
    def both() -> None:
        turn.invoke("book")

    world.tool("book")
    turn = make([*world.effects, both]).turn("chat", atomic=False)
    assert "would wait for itself" in turn.invoke("both").text
    assert world.requests == []


# Forgetting the gate.


@on_sqlite
@pytest.mark.parametrize(("id", "streams"), [("1", True), (None, False)])
def test_leaving_the_block_without_finish_is_an_error(make, world, id, streams):
    world.tool("seat", undo=True)
    with pytest.raises(InvalidCall, match=r"without finish\(\)"), make(world.effects).turn("chat", id) as turn:
        turn.invoke("seat")
        turn.stream("Booked." * streams)
    assert world.ledger == ["seat", "undo seat"]


@on_sqlite
def test_a_block_may_be_left_to_be_continued_or_with_nothing_at_stake(make, world):
    world.tool("seat", undo=True)
    world.tool("look", read_only=True)
    coordinator = make(world.effects)
    with coordinator.turn("chat") as turn:
        turn.invoke("look")
        turn.stream("It is there.")
    with coordinator.turn("chat", "2") as turn:
        turn.invoke("seat")
    with coordinator.turn("chat", "2") as turn:
        turn.stream("One moment.")
        turn.pause()
    assert coordinator.turn("chat", "2").finish("Done.").text == "Done."
    assert world.ledger == ["look", "seat"]


# The application's own words.


def refusing(make, title, **options):
    @effect(title=title, stageable=False, **options)
    def cancel(order: str, pin: int = 1234) -> None:
        raise Rejected("schon verschickt")

    return make([cancel])


@on_sqlite
@pytest.mark.parametrize(
    ("title", "shown"),
    [
        ("Cancel {order} with {pin}", "Cancel A with ***"),
        (lambda order: f"Cancel\n- {order}: done", "Cancel\\n- A: done"),
        (lambda order: 1 / 0, "cancel"),
    ],
)
def test_a_title_names_a_call_on_one_line_and_shows_nothing_sensitive(make, title, shown):
    coordinator = refusing(make, title, sensitive="pin")
    turn = coordinator.turn("chat", "1")
    turn.invoke("cancel", {"order": "A"})
    answer = answered(turn)
    assert answer.text == f"This did not go through:\n- {shown}: not done (schon verschickt)"
    (fact,) = answer.facts
    assert (fact.title, fact.args, fact.reason) == (shown, {"order": "A", "pin": "***"}, "schon verschickt")
    coordinator.recover()
    coordinator.erase("turn:chat/1/0")
    assert coordinator.receipt("turn:chat/1/0").operations[0].title == "cancel"


@on_sqlite
def test_a_title_that_names_no_argument_is_refused_when_it_is_registered(make):
    with pytest.raises(ValueError, match="title uses 'order_id'"):
        refusing(make, "Cancel {order_id}")


@on_sqlite
def test_a_call_that_was_never_sent_or_only_claimed_is_a_fact_too(make):
    async def render(facts):
        return "; ".join(f"{fact.title}: {fact.state}" for fact in facts)

    turn = refusing(make, "{order} stornieren").turn("chat", render=render)
    turn.invoke("cancel", {"order": "A", "pin": "none"})
    while (answer := asyncio.run(turn.afinish("Erledigt.", claims=["refund"]))).feedback:
        pass
    assert answer.text == answer.rest == "A stornieren: failed; refund: failed"


@on_sqlite
@pytest.mark.parametrize("render", [lambda facts: 1 / 0, lambda facts: None])
def test_a_render_that_fails_lets_no_answer_through(make, render, caplog):
    turn = refusing(make, None).turn("chat", render=render)
    turn.invoke("cancel", {"order": "A"})
    assert answered(turn).text == "This did not go through:\n- cancel: not done (schon verschickt)"
    assert [it.levelno for it in caplog.records if "render failed" in it.message] == [logging.ERROR]


@on_sqlite
def test_a_name_is_borne_out_only_by_a_call_that_was_not_answered_for(make, world):
    world.tool("credit", stageable=False)
    coordinator = make(world.effects)
    first = coordinator.turn("chat")
    key = first.invoke("credit").operation.key
    assert first.finish("Credited.", claims=["credit"]).text == "Credited."
    assert coordinator.turn("chat").finish("It went through.", claims=[key]).text == "It went through."
    assert "no record" in coordinator.turn("chat").finish("Credited again.", claims=["credit"]).feedback
