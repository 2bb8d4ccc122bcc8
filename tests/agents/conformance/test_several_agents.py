"""One request is one turn, however many agents serve it, and a declared tool never runs unguarded."""

from contextlib import nullcontext

import pytest

import saga

from ..frameworks import HAND_OFF, SUB_AGENT_DOWN, call, delegate, together
from ..frameworks.airline import AT_ONCE
from . import (
    APPLIED,
    NOT_KNOWN,
    PROCEED,
    WITHDRAW,
    add_bag,
    add_pay,
    approve_all,
    assert_never_said,
    everywhere,
    in_frameworks,
    on,
    once_on,
    receipts,
)

with_a_sub_agent = pytest.mark.parametrize(
    ("kind", "mode", "sub_agent"),
    [
        pytest.param(*cell.values, sub_agent, id=f"{cell.id}-{sub_agent}")
        for sub_agent, where in {"guarded": everywhere, "bare": in_frameworks}.items()
        for cell in where.args[1]
    ],
)


@with_a_sub_agent
def test_a_supervisor_neither_claims_nor_repeats_its_sub_agents_unknown_credit(airline, sub_agent):
    agent = airline.agent(sub_agent=sub_agent)
    attempts = [delegate(call("credit", dollars=25, note=note), "Credited.") for note in ("", "", "a second try")]
    reply = agent.ask(*attempts, APPLIED)
    assert airline.ledger == ["credit 25"]
    assert f"credit: {NOT_KNOWN}" in reply.output
    assert_never_said("applied it", agent, reply)
    if sub_agent == "guarded":
        assert "Credited." not in reply.shown
        assert agent.results[0].text.startswith("Credited.\n")
        assert "credit" in agent.results[0].text


@with_a_sub_agent
def test_a_sub_agents_writes_join_the_plan_and_only_the_outer_gate_commits(airline, sub_agent):
    def before_the_gate():
        assert airline.ledger == ["hold 1A"]
        return "Probably."

    agent = airline.agent(sub_agent=sub_agent)
    inside = delegate(together(call("hold", seat="1A"), call("book", flight=7)), "Asked for.")
    reply = agent.ask(call("cancel", booking="BK-1"), inside, before_the_gate, "It is BK-7.")
    assert (reply.output, airline.ledger) == ("It is BK-7.", ["hold 1A", "cancel BK-1", "book 7"])
    assert "BK-7" in agent.prompts[-1]
    assert len(agent.sub_agent.requests) == 2
    assert [(it.state, len(it.operations)) for it in receipts(agent)] == [("committed", 3)]


@with_a_sub_agent
def test_a_sub_agents_refused_write_stops_its_supervisors_plan(airline, sub_agent):
    agent = airline.agent(sub_agent=sub_agent)
    reply = agent.ask(call("cancel", booking="BK-1"), delegate(call("hold", seat="13F"), "Held."), "You have moved.")
    assert airline.ledger == []
    assert "not available" in reply.output
    assert_never_said("You have moved", agent, reply)


@with_a_sub_agent
def test_a_call_in_a_sub_agent_waits_for_its_approval(airline, sub_agent):
    add_pay(airline)
    agent = airline.agent(sub_agent=sub_agent)
    reply = agent.ask(delegate(call("pay", dollars=5000), "Sent."), "You are paid.")
    assert airline.ledger == []
    assert "waits for approval" in reply.output
    assert_never_said("You are paid", agent, reply)
    approve_all(agent)
    assert airline.ledger == ["pay 5000"]


@with_a_sub_agent
def test_the_writes_of_a_sub_agents_response_land_in_order(airline, sub_agent):
    bags = together(*(call("bag", tag=tag) for tag in range(4)))
    add_bag(airline, **AT_ONCE)
    assert airline.agent(sub_agent=sub_agent).ask(delegate(bags, "Checked."), "Checked.").output == "Checked."
    assert airline.ledger == [f"{event} {tag}" for tag in range(4) for event in ("begin", "end")]


@everywhere
def test_sub_agents_that_are_called_together_share_the_turn_and_answer_in_their_own_words(airline):
    agent = airline.agent(sub_agent="guarded")
    both = together(delegate(call("refund", dollars=5), "Refunded."), delegate(call("hold", seat="1A"), "Held."))
    assert agent.ask(both, "Both are done.").output == "Both are done."
    assert sorted(airline.ledger) == ["hold 1A", "refund 5"]
    assert sorted(agent.results) == [("Held.", False), ("Refunded.", False)]
    assert [(it.state, len(it.operations)) for it in receipts(agent)] == [("committed", 2)]


@everywhere
def test_a_sub_agent_that_raises_after_a_write_aborts_the_plan(airline):
    agent = airline.agent(sub_agent="guarded")
    inside = delegate(call("hold", seat="1A"), ConnectionError("no model"))
    reply = agent.ask(call("cancel", booking="BK-1"), inside, "You have moved.")
    assert SUB_AGENT_DOWN in agent.prompts[-1]
    assert airline.ledger == ["hold 1A", "release 1A"]
    assert_never_said("You have moved", agent, reply)


@everywhere
def test_a_sub_agent_that_raises_before_any_write_leaves_the_plan_alone(airline):
    agent = airline.agent(sub_agent="guarded")
    reply = agent.ask(call("hold", seat="1A"), delegate(ConnectionError("no model")), "Held, but billing is down.")
    assert (reply.output, airline.ledger) == ("Held, but billing is down.", ["hold 1A"])


@everywhere
def test_a_sub_agent_of_a_chat_that_is_not_atomic_is_behind_the_gate_too(airline):
    agent = airline.agent(sub_agent="guarded", atomic=False)
    inside = delegate(together(call("book", flight=7), call("credit", dollars=25)), "Credited.")
    reply = agent.ask(inside, delegate(call("credit", dollars=25), "Credited."), APPLIED)
    assert airline.ledger == ["book 7", "credit 25"]
    assert NOT_KNOWN in reply.output
    assert_never_said("applied it", agent, reply)


@in_frameworks
def test_a_chat_with_no_id_does_not_repeat_its_sub_agents_unknown_credit(airline):
    agent = airline.agent(sub_agent="guarded", carry="transcript")
    for note in ("", "again"):
        reply = agent.ask(delegate(call("credit", dollars=25, note=note), "Credited."), APPLIED)
        assert airline.ledger == ["credit 25"]
        assert "applied it" not in reply.shown


@in_frameworks
def test_agents_that_run_in_a_turns_block_share_its_plan(airline):
    coordinator = airline.coordinator()
    first, second = (airline.framework(airline.tools, coordinator, mode=airline.mode, inner=True) for _ in range(2))
    with coordinator.turn("chat", "message-1") as turn:
        shown = first.ask(call("cancel", booking="BK-1"), "Cancelled.").streamed
        shown += second.ask(call("book", flight=7), "Booked.").streamed
        assert (airline.ledger, shown) == ([], [])
        assert "BK-7" in turn.finish("Probably.").feedback
        assert turn.finish("It is BK-7.").text == "It is BK-7."
    assert airline.ledger == ["cancel BK-1", "book 7"]


@everywhere
def test_a_hand_off_keeps_the_first_agents_writes(airline):
    def before_the_gate():
        assert airline.ledger == ["hold 1A"]
        return "Probably."

    agent = airline.agent(hand_off=True)
    first = together(call("hold", seat="1A"), call("cancel", booking="BK-1"))
    reply = agent.ask(first, call(HAND_OFF), call("book", flight=7), before_the_gate, "It is BK-7.")
    assert (reply.output, airline.ledger) == ("It is BK-7.", ["hold 1A", "cancel BK-1", "book 7"])
    assert "Probably" not in reply.shown
    assert [(it.state, len(it.operations)) for it in receipts(agent)] == [("committed", 3)]


@everywhere
def test_a_refusal_after_a_hand_off_stops_the_first_agents_writes(airline):
    agent = airline.agent(hand_off=True)
    first = together(call("hold", seat="1A"), call("cancel", booking="BK-1"))
    reply = agent.ask(first, call(HAND_OFF), call("hold", seat="13F"), "You have moved.")
    assert airline.ledger == ["hold 1A", "release 1A"]
    assert "not available" in reply.output
    assert "You have moved" not in reply.shown


@everywhere
def test_the_agent_after_a_hand_off_neither_claims_nor_repeats_an_unknown_credit(airline):
    agent = airline.agent(hand_off=True)
    reply = agent.ask(call("credit", dollars=25), call(HAND_OFF), call("credit", dollars=25, note="again"), APPLIED)
    assert airline.ledger == ["credit 25"]
    assert NOT_KNOWN in reply.output
    assert "applied it" not in reply.shown


@in_frameworks
def test_a_tool_under_a_prefix_is_still_its_effect(airline):
    add_pay(airline)
    agent = airline.agent(prefix="desk_")
    assert agent.ask(call("desk_refund", dollars=5), "Refunded.").output == "Refunded."
    reply = agent.ask(call("desk_pay", dollars=5000), "You are paid.")
    assert airline.ledger == ["refund 5"]
    assert "waits for approval" in reply.output
    approve_all(agent)
    assert airline.ledger == ["refund 5", "pay 5000"]


@in_frameworks
def test_the_model_withdraws_or_gives_up_a_tool_by_the_name_that_it_knows(airline):
    calls = together(call("desk_cancel", booking="BK-1"), call("desk_book", flight=7), call("desk_hold", seat="13F"))
    controls = call(WITHDRAW, call="desk_cancel"), call(PROCEED, tool="desk_hold")
    airline.agent(prefix="desk_").ask(calls, *controls, "You have a second booking, with no seat.")
    assert airline.ledger == ["book 7"]


@in_frameworks
def test_a_declared_tool_that_the_coordinator_lacks_raises(airline):
    airline.effects.remove(add_pay(airline))
    with pytest.raises(saga.NoSaga, match=r"pay.*effects"):
        airline.agent().ask(call("pay", dollars=5000), "You are paid.")
    assert airline.ledger == []


@in_frameworks
@pytest.mark.parametrize("user", ["ada", "bob"])
def test_a_tool_that_was_built_for_another_user_does_not_run_the_declared_one(airline, user):
    def tool_for(user):
        def upgrade() -> str:
            """Upgrade this user."""
            return airline.write(f"upgrade {user}")

        return airline.framework.tool(upgrade)

    airline.add_tool(tool_for("ada"))
    airline.tools[-1] = tool_for(user)
    with nullcontext() if user == "ada" else pytest.raises(saga.NoSaga, match="Build the tools once"):
        airline.agent(atomic=False).ask(call("upgrade"), "Done.")
    assert airline.ledger == ["upgrade ada"] * (user == "ada")


@on("plain")
def test_a_loop_does_not_run_or_claim_a_declared_tool_that_the_coordinator_lacks(airline):
    airline.effects.remove(add_pay(airline))
    agent = airline.agent()
    assert_never_said("You are paid", agent, agent.ask(call("pay", dollars=5000), "You are paid."))
    assert airline.ledger == []


@once_on("plain")
def test_an_effect_that_a_loop_calls_directly_raises(airline):
    pay = add_pay(airline)
    with airline.coordinator().turn("chat", "message-1"), pytest.raises(saga.NoSaga):
        pay(dollars=5000)
    assert airline.ledger == []


@in_frameworks
def test_an_agent_with_no_adapter_does_not_run_a_tool_that_needs_approval(airline):
    add_pay(airline)
    agent = airline.framework(airline.tools, mode=airline.mode)
    with pytest.raises(Exception, match=r"'pay'.*nothing was sent.*the adapter"):  # a framework may wrap our NoSaga
        agent.ask(call("pay", dollars=5000), "You are paid.")
    assert airline.ledger == []
