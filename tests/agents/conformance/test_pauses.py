"""A framework pauses a run for a person, and any replica resumes it."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ..frameworks import call, together
from . import assert_never_said, everywhere, in_frameworks, on, once_on, receipts

ROOT = Path(__file__).parents[3]

pausing_in_tools = on("langchain", "langgraph", "pydantic_ai")


@everywhere
def test_a_pause_undoes_nothing_and_resuming_twice_repeats_nothing(airline, bare):
    script = call("hold", seat="1A"), call("book", flight=7), call("refund", dollars=90)
    agent = bare.agent(approve=["refund"])
    paused = agent.ask(*script).paused
    for _ in range(2):
        agent.resume(paused, "Done.")
    assert bare.ledger.count("refund 90") == 2

    paused = airline.agent(approve=["refund"]).ask(*script).paused
    assert airline.ledger == ["hold 1A"]
    for _ in range(2):
        replica = airline.agent(approve=["refund"])
        assert replica.resume(paused, "Done.").output == "Done."
        assert airline.ledger == ["hold 1A", "refund 90", "book 7"]


@everywhere
def test_a_pause_outlasts_the_wait_for_a_dead_run(airline):
    agent = airline.agent(approve=["refund"])
    paused = agent.ask(call("book", flight=7), call("refund", dollars=90)).paused
    [stored] = agent.coordinator._runtime.store.starting_with("turn:chat/", 99)
    assert stored.due - time.time() > 23 * 3600
    agent.resume(paused, "Done.")
    assert airline.ledger == ["refund 90", "book 7"]


@once_on("langchain", "pydantic_ai", "openai_agents")
def test_another_replica_resumes_after_a_kill(airline, bare, kind):
    script = call("book", flight=7), call("refund", dollars=90)
    alone, agent = bare.agent(approve=["refund"]), airline.agent(approve=["refund"])
    paused_alone, paused = alone.ask(*script).paused, agent.ask(*script).paused
    (bare.folder / "paused").write_bytes(paused_alone)
    (airline.folder / "paused").write_bytes(paused)
    replicas = [sys.executable, "-m", "tests.agents.frameworks.replica", kind, bare.folder, airline.folder, airline.url]
    assert subprocess.check_output(replicas, cwd=ROOT, text=True).split() == [str(-signal.SIGKILL)] * 2
    assert airline.ledger == ["refund 90", "book 7"]

    alone.resume(paused_alone, "Done.")
    assert bare.ledger == ["book 7", "refund 90", "refund 90"]
    assert agent.resume(paused, call("book", flight=7), "It is BK-7.").output == "It is BK-7."
    assert "BK-7" in agent.prompts[-1]
    assert airline.ledger == ["refund 90", "book 7"]


@in_frameworks
def test_a_call_that_a_person_refuses_stops_the_plan(airline, bare):
    script = call("cancel", booking="BK-1"), call("refund", dollars=90)
    agent = bare.agent(approve=["refund"])
    reply = agent.resume(agent.ask(*script).paused, "Refunded.", approved=False)
    assert (reply.output, bare.ledger) == ("Refunded.", ["cancel BK-1"])

    agent = airline.agent(approve=["refund"])
    reply = agent.resume(agent.ask(*script).paused, "Refunded.", approved=False)
    assert airline.ledger == []
    assert_never_said("Refunded", agent, reply)


@pausing_in_tools
def test_a_pause_raised_by_an_effect_passes_through(airline, bare):
    for it in (airline, bare):
        it.add(it.framework.asking_first(lambda dollars, it=it: it.write(f"pay {dollars}")), stageable=False)
    agent = bare.agent()
    paused = agent.ask(together(call("refund", dollars=90), call("pay", dollars=5))).paused
    for _ in range(2):
        agent.resume(paused, "Paid.")
    assert bare.ledger.count("pay 5") == 2

    agent = airline.agent()
    paused = agent.ask(together(call("refund", dollars=90), call("pay", dollars=5))).paused
    assert airline.ledger == ["refund 90"]
    for _ in range(2):
        assert agent.resume(paused, "Paid.").output == "Paid."
        assert airline.ledger == ["refund 90", "pay 5"]


@pausing_in_tools
def test_a_staged_effect_that_pauses_fails_and_says_what_to_do(airline):
    airline.add(airline.framework.asking_first(lambda dollars: airline.write(f"pay {dollars}")))
    agent = airline.agent()
    assert_never_said("Paid", agent, agent.ask(call("pay", dollars=5), "Paid."))
    assert "stageable=False" in receipts(agent)[0].operations[0].reason
    assert airline.ledger == []


@once_on("pydantic_ai")
@pytest.mark.parametrize("contract", [{}, {"key": "the fare", "writes": "fare"}])
def test_a_reviewer_edits_the_arguments_of_a_call_that_paused_itself(airline, contract):
    from pydantic_ai import ToolApproved

    pay = airline.framework.asking_first(lambda dollars: airline.write(f"pay {dollars}"))
    airline.add(pay, stageable=False, wait=0, **contract)
    agent = airline.agent()
    paused = agent.ask(call("hold", seat="1A"), call("pay", dollars=5)).paused
    for _ in range(2):
        assert agent.resume(paused, "Paid.", approved=ToolApproved(override_args={"dollars": 3})).output == "Paid."
        assert airline.ledger == ["hold 1A", "pay 3"]


@once_on("pydantic_ai")
@pytest.mark.parametrize(
    ("then", "ledger"),
    [
        ([], []),
        ([call("proceed_without", tool="pay")], ["cancel 1"]),
        ([call("pay", dollars=9)], ["pay 9", "cancel 1"]),
        ([call("pay", dollars=4)], ["pay 4"]),
    ],
    ids=["answers", "gives it up", "asks again", "asks for another sum"],
)
def test_a_reviewer_denies_a_call_that_paused_itself(airline, then, ledger):
    pay = airline.framework.asking_first(lambda dollars: airline.write(f"pay {dollars}"))
    airline.add(pay, stageable=False)
    agent = airline.agent()
    paused = agent.ask(call("cancel", booking="1"), call("pay", dollars=9)).paused
    reply = agent.resume(paused, *then, "Paid.", approved=False)
    if reply.paused:
        reply = agent.resume(reply.paused, "Paid.")
    assert airline.ledger == ledger
    assert (reply.output == "Paid.") == ("pay 9" in ledger)
