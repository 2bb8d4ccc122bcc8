"""No write is sent twice by accident, none that is meant twice is lost, and they land in the model's order."""

import pytest

from ..frameworks import call, together
from ..frameworks.airline import AT_ONCE
from . import APPLIED, NOT_KNOWN, add_bag, everywhere, in_frameworks


@everywhere
def test_a_later_turn_does_not_repeat_an_unknown_write_in_any_words(airline):
    agent = airline.agent()
    agent.ask(call("credit", dollars=25), APPLIED)
    reply = agent.ask(call("credit", dollars=25), call("credit", dollars=25, note="again"), APPLIED)
    assert airline.ledger == ["credit 25"]
    assert NOT_KNOWN in reply.output


@in_frameworks
@pytest.mark.parametrize("carry", ["history", "transcript", "text"])
def test_a_chat_with_no_id_is_found_from_its_history(airline, carry):
    agent = airline.agent(carry=carry)
    agent.ask(call("credit", dollars=25), APPLIED)
    reply = agent.ask(call("credit", dollars=25, note="again"), APPLIED)
    assert airline.ledger == ["credit 25"]
    assert "applied it" not in reply.shown
    assert ("not settled" if carry == "text" else NOT_KNOWN) in reply.output  # text may be another customer's

    stranger = airline.agent(carry=carry)  # who opens with the same words
    if carry == "history":  # in the others, a second message could be the first customer's
        assert stranger.ask("Hello.").output == "Hello."
    stranger.ask(call("credit", dollars=25), APPLIED)
    assert airline.ledger == ["credit 25"] * 2


@in_frameworks
def test_a_chat_of_text_alone_is_not_held_up_by_one_whose_user_said_something_else(airline):
    for user in ("Ada", "Bob"):
        agent = airline.agent(carry="text")
        agent.ask("Hello.")
        agent.ask(call("credit", dollars=25, note=user), APPLIED, prompt=f"I am {user}.")
    assert airline.ledger == ["credit 25"] * 2


@everywhere
@pytest.mark.parametrize("atomic", [True, False], ids=["atomic", "alone"])
def test_a_message_that_is_sent_again_repeats_nothing_in_any_words(airline, atomic):
    agent = airline.agent(atomic=atomic)
    for note in ("delay", "delay", "for the delay"):
        reply = agent.ask(call("refund", dollars=5, note=note), "Refunded.", id="message-1")
        assert airline.ledger == ["refund 5"], note
        assert reply.output == "Refunded." or note != "delay"
    assert agent.ask(call("refund", dollars=5, note="delay"), "Refunded.", id="message-2").output == "Refunded."
    assert airline.ledger == ["refund 5"] * 2


@everywhere
def test_a_message_that_is_sent_again_after_an_error_may_redo_only_what_was_undone(airline):
    agent, calls = airline.agent(), together(call("refund", dollars=5), call("hold", seat="1A"))
    with pytest.raises(ConnectionError):
        agent.ask(calls, ConnectionError("no model"), id="message-1")
    assert agent.ask(calls, "Done.", id="message-1").output.startswith("Done.")
    assert airline.ledger == ["refund 5", "hold 1A", "release 1A", "hold 1A"]


@everywhere
@pytest.mark.parametrize(("staged", "sent"), [("ABA", "ABA"), ("ABB", "AB")])
def test_a_repeat_joins_its_staged_twin_only_if_no_other_write_came_between(airline, staged, sent):
    def set_meal(passenger: str, meal: str) -> str:
        """Choose a meal."""
        return airline.write(meal)

    airline.add(set_meal, writes="passenger:{passenger}")
    reply = airline.agent().ask(*(call("set_meal", passenger="ada", meal=meal) for meal in staged), "Chosen.")
    assert (reply.output, airline.ledger) == ("Chosen.", list(sent))


@everywhere
@pytest.mark.parametrize("contract", [{}, AT_ONCE], ids=["staged", "at once"])
def test_the_writes_of_one_response_land_one_by_one_in_the_models_order(airline, contract):
    add_bag(airline, **contract)
    assert airline.agent().ask(together(*(call("bag", tag=tag) for tag in range(4))), "Checked.").output == "Checked."
    assert airline.ledger == [f"{event} {tag}" for tag in range(4) for event in ("begin", "end")]


@everywhere
def test_a_call_repeated_in_answer_to_feedback_joins_the_confirmed_one(airline):
    agent = airline.agent()
    again = call("cancel", booking="BK-1")
    reply = agent.ask(again, "On its way.", again, again, "Cancelled.")
    assert (reply.output, airline.ledger) == ("Cancelled.", ["cancel BK-1"])
    assert not agent.results[-1].is_error


@everywhere
def test_a_second_execution_says_that_it_is_one(airline):
    agent = airline.agent()
    assert agent.ask(call("refund", dollars=5), call("refund", dollars=5), "Twice.").output == "Twice."
    first, second = agent.results
    assert (airline.ledger, first.text) == (["refund 5"] * 2, "RF-5")
    assert "RF-5" in second.text
    assert any(word in agent.prompts[-1] for word in ("second", "again"))
