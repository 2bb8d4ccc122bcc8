"""The user is shown no answer that the ledger contradicts, and any other answer as the model gave it."""

import gc
import time
import weakref

import pytest

import saga
from saga._agents.turn import TurnState
from saga.integrations import Withheld

from ..frameworks import KINDS, Report, call, together
from . import (
    APPLIED,
    NOT_KNOWN,
    WITHDRAW,
    Statements,
    assert_never_said,
    everywhere,
    in_frameworks,
    on,
    receipts,
    with_structured_answers,
)


@everywhere
def test_a_credit_that_times_out_is_not_repeated_or_claimed(airline, bare):
    script = call("credit", dollars=25), call("credit", dollars=25), APPLIED
    assert (bare.agent().ask(*script).output, bare.ledger) == (APPLIED, ["credit 25"] * 2)

    agent = airline.agent()
    reply = agent.ask(*script)
    assert airline.ledger == ["credit 25"]
    assert f"credit: {NOT_KNOWN}" in reply.output
    assert_never_said("applied it", agent, reply)
    assert NOT_KNOWN in agent.history()


@everywhere
def test_the_model_answers_from_the_real_result_of_a_staged_call(airline):
    def too_early():
        assert airline.ledger == []
        return "Probably booked."

    agent = airline.agent()
    reply = agent.ask(call("book", flight=7), too_early, "It is BK-7.")
    assert (reply.output, airline.ledger) == ("It is BK-7.", ["book 7"])
    assert "BK-7" in agent.prompts[-1]
    assert_never_said("Probably", agent, reply)


@everywhere
def test_the_calls_of_a_clean_turn_share_one_saga_and_its_answer_is_left_alone(airline):
    agent = airline.agent()
    reply = agent.ask(together(call("refund", dollars=5), call("hold", seat="1A")), "Checked in.")
    assert (reply.output, airline.ledger, len(agent.requests)) == ("Checked in.", ["refund 5", "hold 1A"], 2)
    assert [(it.state, len(it.operations)) for it in receipts(agent)] == [("committed", 2)]


@on(*KINDS, modes=["stream"])
def test_text_streams_until_a_write_is_unconfirmed(airline):
    agent = airline.agent()
    reply = agent.ask(call("credit", "One moment.", dollars=25), call("weather", APPLIED, city="Oslo"), APPLIED)
    assert "".join(reply.streamed).startswith("One moment.")
    assert_never_said("applied it", agent, reply)

    reply = agent.ask("Nothing new yet.")
    assert "".join(reply.streamed) == reply.output
    assert reply.streamed[0] in ("Nothing", "Nothing new yet.")
    assert reply.output.startswith("Nothing new yet.\n\n")
    assert NOT_KNOWN in reply.output


@on("langchain", "langgraph", modes=["events"])
@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ([call("refund", dollars=25), APPLIED], APPLIED),
        ([call("book", flight=7), APPLIED, "It is BK-7."], "It is BK-7."),
        ([call("credit", dollars=25), APPLIED], NOT_KNOWN),
    ],
    ids=["clean", "staged", "unknown"],
)
def test_astream_events_shows_the_released_answer_and_no_other(airline, script, shown):
    reply = airline.agent().ask(*script)
    assert "".join(reply.streamed) == reply.output
    assert shown in reply.output
    assert (APPLIED in reply.shown) == (shown == APPLIED)


@on("plain", modes=["stream"])
def test_a_loop_that_streams_its_answer_and_forgets_to_finish_gets_an_error(airline):
    def serve(chat, finish):
        with coordinator.turn(chat, "message-1") as turn:
            turn.invoke("hold", {"seat": chat}, "call_1")
            assert turn.stream("Held.") == "Held."
            if finish:
                turn.finish("Held.")

    coordinator = airline.coordinator()
    serve("1A", finish=True)
    with pytest.raises(saga.SagaError, match="finish"):
        serve("1B", finish=False)
    assert airline.ledger[:2] == ["hold 1A", "hold 1B"]
    assert "release 1A" not in airline.ledger


@everywhere
def test_a_late_outcome_reaches_the_next_turn_once(airline):
    agent = airline.agent()
    agent.ask(call("credit", dollars=25), APPLIED)
    [receipt] = receipts(agent)
    agent.coordinator.report(receipt.operations[0].key, "CR-9")
    agent.coordinator.recover()

    assert agent.ask("It went through.").output == "It went through."
    assert "CR-9" in agent.prompts[-1]
    agent.ask("You are welcome.")
    assert agent.prompts[-1].count("CR-9") == 1


@everywhere
def test_done_does_not_pass_after_a_withdrawal(airline):
    agent = airline.agent(render=(statements := Statements()))
    reply = agent.ask(call("cancel", booking="BK-1"), call(WITHDRAW, call="cancel"), "It is cancelled.")
    assert airline.ledger == []
    assert statements.states == [("cancel", "discarded")]
    assert "ist discarded" in reply.output


@everywhere
def test_an_error_in_the_run_aborts_the_turn(airline):
    with pytest.raises(ConnectionError):
        airline.agent().ask(call("hold", seat="1A"), call("cancel", booking="BK-1"), ConnectionError("no model"))
    assert airline.ledger == ["hold 1A", "release 1A"]


@on(*KINDS, modes=["async"])
def test_a_run_that_ends_or_dies_leaves_no_turn_in_memory(airline, monkeypatch):
    def counted(self, *args, **options):
        made.append(weakref.ref(self))
        init(self, *args, **options)

    made, init = [], TurnState.__init__
    monkeypatch.setattr(TurnState, "__init__", counted)
    agent = airline.agent()
    agent.ask(together(call("hold", seat="1A"), call("hold", seat="1B")), "Held.")
    with pytest.raises(ConnectionError):
        agent.ask(call("hold", seat="1C"), lambda: ConnectionError())
    assert len(made) == 2
    agent.coordinator.close()
    deadline = time.monotonic() + 30
    while any(turn() for turn in made) and time.monotonic() < deadline:
        gc.collect()
    assert not any(turn() for turn in made)


@in_frameworks
def test_undeclared_tools_pass_through_and_are_named_once(airline, caplog):
    agent = airline.agent()
    for _ in range(2):
        assert agent.ask(call("weather", city="Oslo"), "Sunny.").output == "Sunny."
    assert airline.ledger == ["weather Oslo"] * 2
    assert [record.args for record in caplog.records if record.name == "saga"] == [("weather",)]
    assert receipts(agent) == []


@with_structured_answers
def test_a_claim_needs_a_call_of_its_own_turn(airline):
    false, true = Report(message="Invented", done=["refund", "hold"]), Report(message="Refunded", done=["refund"])
    agent = airline.agent(structured=True, claims=lambda report: report.done)
    assert agent.ask(call("refund", dollars=5), false, true).output == true
    assert "no record that this was done: hold" in agent.prompts[-1]
    assert "Invented" not in agent.history()

    with pytest.raises(Withheld, match="no record that this was done: refund"):
        agent.ask(Report(message="Refunded another $500", done=["refund"]))
    assert airline.ledger == ["refund 5"]


@with_structured_answers
def test_a_structured_answer_over_an_unknown_write_raises_until_the_news_bears_it_out(airline):
    report = Report(message=APPLIED, done=["credit"])
    agent = airline.agent(structured=True, claims=lambda report: report.done)
    with pytest.raises(Withheld) as raised:
        agent.ask(call("credit", dollars=25), report)
    assert f"credit: {NOT_KNOWN}" in raised.value.statement
    assert raised.value.output is None
    assert [it.state for it in receipts(agent)] == ["open"]
    assert "applied it" not in f"{raised.value} {agent.history()}"

    [fact] = raised.value.facts
    agent.coordinator.report(fact.key, "CR-9")
    agent.coordinator.recover()
    assert (agent.ask(report).output, airline.ledger) == (report, ["credit 25"])


@on("langchain", "openai_agents", modes=["sync", "async"])
def test_a_tool_that_ends_the_run_still_comes_to_the_gate(airline):
    reply = airline.agent(direct=["book"]).ask(call("book", flight=7), "It is BK-7.")
    assert airline.ledger == ["book 7"]
    assert "BK-7" in reply.output or "book: done" in reply.output
