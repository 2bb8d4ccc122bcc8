"""Tools as they are: whole toolsets, their arguments and context, and their results."""

import asyncio
import json
import threading

import pytest
from pydantic import BaseModel

import saga

from ..frameworks import KINDS, call, together
from ..frameworks.airline import AT_ONCE
from . import NOT_KNOWN, approve_all, assert_never_said, everywhere, in_frameworks, on, receipts

PRIVATE = "only-for-the-application"


class Address(BaseModel):
    city: str
    floor: int = 0


@everywhere
def test_as_effects_declares_a_whole_toolset(airline, tmp_path):
    class Desk:
        def get_fare(self, ticket: str) -> str:
            """Look a fare up."""
            return airline.write(f"read {ticket}", "40 euros")

        def void(self, ticket: str) -> str:
            """Void a ticket."""
            if ticket == "flown":
                raise ValueError("already flown")
            return airline.write(f"void {ticket}")

        def pay(self, dollars: int) -> str:
            """Pay a claim."""
            return airline.write(f"pay {dollars}")

    (contracts := tmp_path / "desk.toml").write_text("[tools.pay]\napproval = true\n")
    desk, framework = Desk(), airline.framework
    airline.tools = [framework.tool(method) for method in (desk.get_fare, desk.void, desk.pay)]
    airline.effects = framework.as_effects(
        airline.tools, reads=["get_*"], refuses=ValueError, contracts=str(contracts), wait=0
    )
    assert [effect.name for effect in airline.effects] == ["get_fare", "void", "pay"]

    agent = airline.agent()
    reply = agent.ask(call("get_fare", ticket="1"), call("void", ticket="flown"), "It is void.")
    assert (agent.results[0].text, airline.ledger) == ("40 euros", ["read 1"])
    assert "void: not done (already flown)" in reply.output
    assert agent.ask(call("void", ticket="1"), "It is void.").output == "It is void."
    assert "waits for approval" in agent.ask(call("pay", dollars=5), "Paid.").output
    assert airline.ledger == ["read 1", "void 1"]


def add_rich_tools(airline, **contract):
    """Gives one response that calls them all."""
    tools = airline.framework.rich_tools(lambda fare: airline.write(f"quote {fare}", f"{fare} is 40 euros"), PRIVATE)
    for tool in tools:
        airline.add_tool(tool, **contract)
    return together(*(call(tool.name, fare=tool.name) for tool in tools))


@in_frameworks
@pytest.mark.parametrize(
    ("contract", "atomic"), [({"read_only": True}, True), (AT_ONCE, True), ({}, False)], ids=["read", "write", "alone"]
)
def test_a_rich_result_passes_through_for_a_call_that_runs_at_once(airline, bare, contract, atomic):
    calls, _ = add_rich_tools(airline, **contract), add_rich_tools(bare)
    alone, agent = bare.agent(), airline.agent(atomic=atomic)
    assert alone.ask(calls, "40 euros.").output == agent.ask(calls, "40 euros.").output
    assert sorted(airline.ledger) == sorted(bare.ledger)
    assert agent.prompts == alone.prompts
    assert agent.results == alone.results
    assert PRIVATE not in agent.prompts[-1]
    assert agent.history().count(PRIVATE) == alone.history().count(PRIVATE)


@in_frameworks
def test_the_applications_part_of_a_result_reaches_the_model_in_no_feedback_or_replay(airline):
    calls, agent = add_rich_tools(airline), airline.agent()
    assert agent.ask(calls, "Probably.", calls, "40 euros.").output == "40 euros."
    assert sorted(airline.ledger) == sorted(f"quote {name}" for name, _ in calls.calls)
    assert all(agent.prompts[-1].count(f"{name} is 40 euros") == 2 for name, _ in calls.calls)
    assert PRIVATE not in agent.prompts[-1]


@everywhere
def test_a_refusal_is_marked_as_an_error_and_uses_up_no_retries(airline):
    agent = airline.agent(atomic=False)
    refusals = [call("refund", dollars=dollars) for dollars in (2000, 3000, 4000)]
    agent.ask(*refusals, call("refund", dollars=5), "I could refund only $5.")
    assert [result.is_error for result in agent.results] == [True, True, True, False]
    assert "over the limit" in agent.results[0].text
    assert airline.ledger == ["refund 5"]


@everywhere
def test_an_object_or_a_list_sent_as_json_text_is_accepted_and_text_stays_text(airline):
    def deliver(address: Address, bags: list[int], note: str) -> str:
        """Deliver bags."""
        return airline.write(f"{address!r} {bags!r} {note!r}")

    airline.add(deliver, **AT_ONCE)
    step = call("deliver", address=json.dumps({"city": "Oslo"}), bags="[1, 2]", note='{"a": 1}')
    assert airline.agent().ask(step, "On their way.").output == "On their way."
    assert airline.ledger == ["""Address(city='Oslo', floor=0) [1, 2] '{"a": 1}'"""]


@everywhere
def test_an_error_that_was_not_named_as_a_refusal_is_unknown(airline):
    def upgrade(seat: str) -> str:
        """Upgrade a seat."""
        airline.write(f"upgrade {seat}")
        raise ValueError("the reply was garbled")

    airline.add(upgrade, **AT_ONCE)
    agent = airline.agent()
    reply = agent.ask(call("upgrade", seat="1A"), "Upgraded.")
    assert airline.ledger == ["upgrade 1A"]
    assert f"upgrade: {NOT_KNOWN}" in reply.output
    assert_never_said("Upgraded", agent, reply)


@on(*KINDS, modes=["async"])
@pytest.mark.parametrize("staged", [False, True])
def test_an_async_effect_runs_on_the_agents_loop(airline, staged):
    async def upgrade(seat: str) -> str:
        """Upgrade a seat."""
        await asyncio.sleep(0)
        return airline.write(f"upgrade {seat} on {threading.current_thread().name}")

    airline.add(upgrade, stageable=staged)
    assert airline.agent().ask(call("upgrade", seat="1A"), "Done.").output == "Done."
    assert airline.ledger == [f"upgrade 1A on {threading.current_thread().name}"]


def add_greet(airline, **contract):
    greet = airline.framework.with_context(lambda word, user, id: airline.write(f"{word} {user} {id[:5]}"))
    return airline.add(greet, **contract)


@in_frameworks
@pytest.mark.parametrize("staged", [False, True])
def test_the_frameworks_context_is_supplied_and_not_journaled(airline, staged):
    add_greet(airline, stageable=staged)
    agent = airline.agent()
    agent.ask(call("greet", word="hi"), "Greeted.", user="grace")
    assert airline.ledger == ["hi grace call_"]
    assert receipts(agent)[0].operations[0].args == {"word": "hi"}
    [schema] = [tool for tool in agent.coordinator.tools("anthropic") if tool["name"] == "greet"]
    assert list(schema["input_schema"]["properties"]) == ["word"]


@in_frameworks
def test_a_call_staged_before_a_pause_gets_the_context_of_the_resumed_run(airline):
    add_greet(airline)
    paused = airline.agent(approve=["refund"]).ask(call("greet", word="hi"), call("refund", dollars=1)).paused
    airline.agent(approve=["refund"]).resume(paused, "Done.")
    assert airline.ledger == ["refund 1", "hi ada call_"]


@in_frameworks
def test_a_worker_does_not_send_a_call_that_needs_the_runs_context(airline):
    add_greet(airline, approval=True, wait=0)
    agent = airline.agent()
    agent.ask(call("greet", word="hi"), "Greeted.")
    approve_all(agent)
    [receipt] = receipts(agent)
    assert (receipt.state, airline.ledger) == ("aborted", [])
    assert "call.deps" in receipt.operations[0].reason


@everywhere
def test_scope_actor_and_context_are_those_of_the_run(airline):
    @saga.effect(stageable=False)
    def note(call: saga.Call, text: str) -> str:
        """Leave a note."""
        return airline.write(f"{text} {call.deps} {call.context['desk']}")

    framework, user_of = airline.framework, airline.framework.user_of
    airline.effects.append(note)
    coordinator = airline.coordinator(deps=lambda scope, actor: f"{scope}/{actor}")
    options = {"scope": lambda it: f"firm-{user_of(it)}", "actor": user_of, "context": {"desk": 4}}
    agent = framework([framework.as_tool(note)], coordinator, mode=airline.mode, **options)
    for user in ("ada", "grace"):
        agent.ask(call("note", text=f"for {user}"), "Noted.", user=user)
    assert airline.ledger == ["for ada firm-ada/ada 4", "for grace firm-grace/grace 4"]
    [receipt] = coordinator.conversation("chat", scope="firm-ada")
    assert (receipt.operations[0].args, coordinator.conversation("chat")) == ({"text": "for ada"}, [])
