"""Ways to run an agent that only one framework has."""

import asyncio
import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from saga.integrations import Withheld

from ..frameworks import call, load
from . import APPLIED, once_on, receipts

ROOT = Path(__file__).parents[3]


@once_on("langchain")
def test_a_plan_that_a_limit_cuts_off_is_not_committed(airline):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware

    agent = airline.agent()
    limited = [agent.guard, ModelCallLimitMiddleware(run_limit=1)]
    agent.graph = create_agent(agent.model, agent.tools, middleware=limited, checkpointer=agent.saver)
    agent.ask(call("cancel", booking="BK-1"))
    assert ([it.state for it in receipts(agent)], airline.ledger) == (["aborted"], [])


@once_on("langchain")
def test_a_tools_own_schema_still_applies(airline):
    from pydantic import BaseModel, Field

    class Small(BaseModel):
        dollars: int = Field(le=100)

    airline.tools[-1] = airline.tools[-1].model_copy(update={"args_schema": Small})
    airline.agent().ask(call("refund", dollars=900), call("refund", dollars=90), "Refunded.")
    assert airline.ledger == ["refund 90"]


@once_on("pydantic_ai")
def test_run_stream_is_behind_the_gate(airline):
    async def stream(*script):
        agent.script = list(script)
        async with agent.agent.run_stream("Hello", conversation_id="chat") as result:
            chunks = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return chunks, result.all_messages_json().decode()

    agent = airline.agent()
    chunks, history = asyncio.run(stream(call("book", flight=7), "Probably.", "It is BK-7."))
    assert (chunks, airline.ledger) == (["It", " is", " BK-7."], ["book 7"])
    assert "Probably" not in history

    [statement], history = asyncio.run(stream(call("credit", dollars=25), APPLIED))
    assert "credit: it is not known whether this happened" in statement
    assert "applied it" not in statement + history

    [answer], _ = asyncio.run(stream("Nothing new."))
    assert answer.startswith("Nothing new.\n\nAbout an earlier request.")

    agent = airline.agent(conversation="another")
    with pytest.raises(Withheld, match="not known whether"):  # it takes text before a call for the answer
        asyncio.run(stream(call("credit", "One moment.", dollars=5)))


@once_on("pydantic_ai")
def test_the_streams_of_a_runs_nodes_are_behind_the_gate(airline):
    async def stream():
        events = []
        async with agent.agent.iter("Hello") as run:
            async for node in run:
                if agent.agent.is_model_request_node(node) or agent.agent.is_call_tools_node(node):
                    async with node.stream(run.ctx) as its_events:
                        events += [event async for event in its_events]
        return repr(events)

    agent = airline.agent()
    agent.script = [call("credit", dollars=25), APPLIED]
    events = asyncio.run(stream())
    assert "applied it" not in events
    assert "it is not known whether this happened" in events


@once_on("pydantic_ai")
def test_a_ui_adapter_is_behind_the_gate(airline):
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    async def stream():
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hello"}]}
        body = json.dumps({"trigger": "submit-message", "id": "chat", "messages": [message]})
        adapter = VercelAIAdapter(agent.agent, VercelAIAdapter.build_run_input(body.encode()))
        return [chunk async for chunk in adapter.run_stream() if chunk.type.startswith("text-")]

    agent = airline.agent()
    agent.script = [call("credit", dollars=25), APPLIED]
    chunks = asyncio.run(stream())
    assert [chunk.type for chunk in chunks] == ["text-start", "text-delta", "text-end"]
    assert "credit: it is not known whether this happened" in chunks[1].delta


@once_on("openai_agents")
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_handoff_stays_in_the_turn_across_a_pause(airline, wrapped):
    from agents import Agent, handoff

    agent = airline.agent(approve=["refund"])
    build = agent.build

    def with_triage():
        build()
        agent.agent = Agent("triage", model=agent.model, handoffs=[handoff(agent.agent) if wrapped else agent.agent])

    agent.build = with_triage
    agent.build()
    paused = agent.ask(call("transfer_to_support"), call("book", flight=7), call("refund", dollars=90)).paused
    assert airline.ledger == []
    assert agent.resume(paused, "Probably.", "It is BK-7.").output == "It is BK-7."
    assert airline.ledger == ["refund 90", "book 7"]


@once_on("openai_agents")
def test_an_agent_used_as_a_tool_does_not_commit_the_turn(airline):
    from agents import Agent, RunConfig

    def after_the_helper():
        assert airline.ledger == []
        return "Done."

    agent = airline.agent()
    agent.agent.tools.append(Agent("helper").as_tool("helper", "Ask the helper."))
    agent.script = [call("book", flight=7), call("helper", input="Hi"), "Hi.", after_the_helper, "It is BK-7."]
    result = agent.runner.run_sync(agent.agent, "Hello", run_config=RunConfig(model=agent.model))
    assert (result.final_output, airline.ledger) == ("It is BK-7.", ["book 7"])


@once_on("openai_agents")
@pytest.mark.parametrize(("dollars", "asks"), [(5, False), (900, True), ("900", True)])
def test_an_approval_predicate_is_not_fooled_by_arguments_that_validation_changes(airline, dollars, asks):
    async def is_900(context, arguments, call_id):
        return arguments["dollars"] == 900

    agent = airline.agent()
    agent.agent.tools[-1] = replace(agent.agent.tools[-1], needs_approval=is_900)
    assert bool(agent.ask(call("refund", dollars=dollars, note=""), "Done.").paused) == asks
    assert airline.ledger == ([] if asks else ["refund 5"])


@once_on("openai_agents")
def test_leaving_a_stream_early_aborts_the_turn(airline):
    async def stream():
        async with agent.runner.run_streamed(agent.agent, "Hello") as result:
            async for event in result.stream_events():
                if getattr(event, "name", None) == "tool_output":
                    break

    agent = airline.agent()
    agent.script = [call("hold", seat="1A"), *[call("weather", city="Oslo") for _ in range(9)]]
    asyncio.run(stream())
    assert [entry for entry in airline.ledger if "1A" in entry] == ["hold 1A", "release 1A"]


@once_on("openai_agents")
def test_runs_that_would_escape_the_turn_are_refused(airline):
    from agents import Runner, RunState, UserError

    agent = airline.agent(approve=["refund"])
    paused = agent.ask(call("refund", dollars=90)).paused
    with pytest.raises(UserError, match="protect"):
        agent.runner.run_sync(agent.agent, asyncio.run(RunState.from_string(agent.agent, paused.decode())))
    with pytest.raises(UserError, match="previous_response_id"):
        agent.runner.run_sync(agent.agent, "Hello", previous_response_id="resp_1")
    agent.script = [call("cancel", booking="BK-1")]
    with pytest.raises(UserError, match="without SagaRunner"):
        Runner.run_sync(agent.runner.protect(agent.agent), "Hello")
    assert airline.ledger == []


@pytest.mark.parametrize("kind", ["langchain", "pydantic_ai", "openai_agents"])
def test_the_example_runs(kind, capsys, monkeypatch):
    load(kind)
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(ROOT / "examples" / f"with_{kind}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "BK-1" in printed
    assert "it is not known whether this happened" in printed
    assert "applied it" not in printed
