"""Chats whose requests are independent, the application's own words, approvals across turns, and what a model reads."""

import re

import pytest

import saga
from saga.integrations import Withheld

from ..frameworks import Report, call, together
from ..frameworks.airline import AT_ONCE
from . import (
    APPLIED,
    NOT_KNOWN,
    PROCEED,
    WITHDRAW,
    Statements,
    add_pay,
    approve_all,
    assert_never_said,
    everywhere,
    receipts,
    with_structured_answers,
)

both_ways = pytest.mark.parametrize("atomic", [True, False], ids=["atomic", "alone"])


@everywhere
def test_a_write_that_stands_alone_is_sent_at_once_and_a_refusal_undoes_nothing_else(airline):
    def sent_already():
        assert airline.ledger == ["hold 1A", "cancel BK-1"]
        return call("book", flight=13)

    agent = airline.agent(atomic=False)
    reply = agent.ask(together(call("hold", seat="1A"), call("cancel", booking="BK-1")), sent_already, "All is done.")
    assert (airline.ledger, len(agent.requests)) == (["hold 1A", "cancel BK-1"], 3)
    assert "book: not done (sold out)" in reply.output
    assert_never_said("All is done", agent, reply)


@everywhere
def test_an_unknown_write_that_stands_alone_is_not_repeated_or_claimed_and_blocks_no_other(airline):
    agent = airline.agent(atomic=False)
    again = together(call("credit", dollars=25), call("credit", dollars=25, note="again"), call("book", flight=7))
    reply = agent.ask(call("credit", dollars=25), again, APPLIED)
    assert f"credit: {NOT_KNOWN}" in reply.output
    assert_never_said("applied it", agent, reply)
    agent.ask(call("credit", dollars=25), APPLIED)
    assert airline.ledger == ["credit 25", "book 7"]


@everywhere
def test_a_write_that_stands_alone_is_still_checked(airline):
    def no_night_flights(plan):
        if any(op.args.get("flight") == 9 for op in plan.operations):
            raise saga.Denied("it leaves at night")

    coordinator = airline.coordinator(checks=[no_night_flights])
    agent = airline.framework(airline.tools, coordinator, mode=airline.mode, atomic=False)
    assert_never_said("Booked", agent, agent.ask(together(call("book", flight=9), call("book", flight=7)), "Booked."))
    assert [result.is_error for result in agent.results] == [True, False]
    assert airline.ledger == ["book 7"]


@everywhere
@both_ways
def test_an_approval_comes_between_turns_and_its_result_is_news(airline, atomic):
    add_pay(airline)
    agent = airline.agent(atomic=atomic)
    reply = agent.ask(call("pay", dollars=40), "You are paid.")
    assert "waits for approval" in reply.output
    assert_never_said("You are paid", agent, reply)
    agent.ask(call("pay", dollars=40), "I have asked again.")
    assert airline.ledger == []

    approve_all(agent)
    assert (agent.ask("It has gone out.").output, airline.ledger) == ("It has gone out.", ["pay 40"])
    assert "PAY-40" in agent.prompts[-1]


@everywhere
@both_ways
def test_a_call_that_waits_for_approval_is_withdrawn_in_any_later_turn(airline, atomic):
    add_pay(airline)
    agent = airline.agent(atomic=atomic)
    agent.ask(call("pay", dollars=40), "It waits.")
    agent.ask("It still waits.")
    assert WITHDRAW in agent.requests[-1].tools
    reply = agent.ask(call(WITHDRAW, call="pay"), "I have dropped it.")
    assert not agent.results[-1].is_error
    assert "waits for approval" not in reply.output
    agent.coordinator.recover()
    assert (agent.coordinator.approvals(), airline.ledger) == ([], [])
    assert agent.ask("You are welcome.").output == "You are welcome."


@everywhere
def test_titles_name_the_calls_in_a_statement(airline):
    def upgrade(seat: str) -> str:
        """Upgrade a seat."""
        return airline.write(f"upgrade {seat}")

    add_pay(airline)
    airline.add(upgrade, title=lambda seat: f"Upgrade von {seat.upper()}", **AT_ONCE)
    reply = airline.agent().ask(together(call("upgrade", seat="1a"), call("pay", dollars=40)), "You are paid.")
    assert "Upgrade von 1A: done" in reply.output
    assert "Zahlung von 40 $: not done yet" in reply.output


@everywhere
def test_the_user_is_shown_only_what_render_makes_of_the_facts(airline):
    add_pay(airline)
    agent = airline.agent(atomic=False, render=(statements := Statements()))
    assert (agent.ask(call("refund", dollars=5), "Erstattet.").output, statements.facts) == ("Erstattet.", None)

    reply = agent.ask(together(call("pay", dollars=40), call("hold", seat="13F")), "Erledigt.")
    assert reply.output == "Stand: Zahlung von 40 $ ist staged; hold ist failed"
    assert "".join(reply.streamed) in ("", reply.output)
    [wanted], (pay, hold) = agent.coordinator.approvals(), statements.facts
    assert (pay.effect, pay.key, pay.args) == ("pay", wanted.key, {"dollars": 40})
    assert (hold.args["seat"], "not available" in hold.reason) == ("13F", True)


@with_structured_answers
def test_the_pending_facts_are_those_that_a_button_can_approve(airline):
    add_pay(airline)
    agent = airline.agent(structured=True)
    with pytest.raises(Withheld) as raised:
        agent.ask(together(call("hold", seat="1A"), call("pay", dollars=40)), Report(message="Paid.", done=[]))
    assert [fact.effect for fact in raised.value.facts] == ["hold", "pay"]
    [pending] = raised.value.pending
    assert pending.title == "Zahlung von 40 $"
    agent.coordinator.approve(pending.key, by="a supervisor")
    agent.coordinator.recover()
    assert airline.ledger == ["hold 1A", "pay 40"]


@everywhere
def test_a_conversation_gives_its_own_receipts_in_order(airline):
    agent = airline.agent()
    agent.ask(call("refund", dollars=5), "Refunded.", id="z")
    airline.agent(chat="chat-2").ask(call("refund", dollars=6), "Refunded.")
    agent.ask(call("hold", seat="13F"), "It is taken.", id="a")
    assert [(it.state, it.operations[0].effect) for it in receipts(agent)] == [
        ("committed", "refund"),
        ("aborted", "hold"),
    ]


def controls(agent):
    return [{WITHDRAW, PROCEED}.intersection(request.tools) for request in agent.requests]


@everywhere
def test_a_control_tool_is_offered_only_while_it_has_a_use(airline):
    agent = airline.agent()
    agent.ask(call("cancel", booking="BK-1"), call("hold", seat="13F"), call(PROCEED, tool="hold"), "Done.")
    assert controls(agent) == [set(), {WITHDRAW}, {WITHDRAW, PROCEED}, {WITHDRAW}, set()]

    agent.requests.clear()
    agent.ask(call("hold", seat="13F"), "It is taken.")  # there is nothing to go on with
    assert controls(agent) == [set(), set()]


@everywhere
def test_no_text_for_a_model_spells_out_a_call(airline):
    add_pay(airline)
    agent = airline.agent()
    agent.ask(together(call("cancel", booking="BK-1"), call("cancel", booking="BK-1")), "Cancelled.")
    agent.ask(together(call("book", flight=7), call("hold", seat="13F")), "Booked.")
    agent.ask(together(call("pay", dollars=5), call("credit", dollars=5), call("credit", dollars=6)), "Paid.")
    agent.ask("Still waiting.")
    assert airline.ledger == ["cancel BK-1", "credit 5"]
    told = "\n".join(agent.prompts)
    assert "not available" in told
    assert not re.search(rf"{WITHDRAW}|{PROCEED}|\b[Cc]all (book|cancel|credit|hold|pay)\b", told)
    assert not re.search(r"stageable=|refuses=|atomic=|@effect|coordinator", told), "a developer's advice"
