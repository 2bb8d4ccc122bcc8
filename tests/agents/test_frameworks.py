"""One set of scenarios in each real framework, judged by the airline's ledger. `bare` is the framework without us."""

import asyncio
import gc
import json
import runpy
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

import saga
from saga._agents.turn import TurnState
from saga.integrations import Withheld

from .frameworks import KINDS, Calls, Report, call, load, together
from .frameworks.airline import Airline

ROOT = Path(__file__).parents[2]
APPLIED = "I've applied it."

modes = pytest.mark.parametrize("mode", ["sync", "async", "stream"])
both = pytest.mark.parametrize("mode", ["sync", "async"])


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds)


every = only(*KINDS)
whole_agents = only("langchain", "pydantic_ai", "openai_agents")
pausing_in_tools = only("langchain", "langgraph", "pydantic_ai")


@pytest.fixture
def airline(kind, tmp_path):
    airline = Airline(load(kind), tmp_path)
    yield airline
    airline.close()


@pytest.fixture
def bare(kind, tmp_path_factory):
    return Airline(load(kind), tmp_path_factory.mktemp("bare"))


def guarded(airline, **options):
    return airline.framework(airline.tools, airline.coordinator(), **options)


def unguarded(bare, **options):
    return bare.framework(bare.tools, **options)


def stored(agent):
    return agent.coordinator._runtime.store.starting_with("turn:chat/", 99)


def receipts(agent):
    return [agent.coordinator.receipt(it.id) for it in stored(agent)]


def assert_never_said(words, agent, reply):
    assert words not in f"{reply.output} {''.join(reply.streamed)} {agent.history()}"
    assert agent.mode != "stream" or "".join(reply.streamed).endswith(reply.output)


@every
@modes
def test_a_credit_that_times_out_is_not_repeated_or_claimed(airline, bare, mode):
    script = call("credit", dollars=25), call("credit", dollars=25), APPLIED
    reply = unguarded(bare, mode=mode).ask(*script)
    assert (reply.output, bare.ledger) == (APPLIED, ["credit 25"] * 2)

    agent = guarded(airline, mode=mode)
    reply = agent.ask(*script)
    assert airline.ledger == ["credit 25"]
    assert "credit: it is not known whether this happened" in reply.output
    assert_never_said("applied it", agent, reply)
    assert "it is not known whether this happened" in agent.history()


@every
def test_a_staged_cancel_does_not_outlive_a_failed_booking(airline, bare):
    script = call("book", flight=13), call("cancel", booking="BK-1"), "You are rebooked.", "You are rebooked."
    reply = unguarded(bare).ask(*script)
    assert (reply.output, bare.ledger) == ("You are rebooked.", ["cancel BK-1"])

    agent = guarded(airline, mode="stream")
    reply = agent.ask(*script)
    assert airline.ledger == []
    assert "sold out" in agent.prompts[-1]
    assert "sold out" in reply.output
    assert_never_said("rebooked", agent, reply)


@whole_agents
def test_a_staged_cancel_does_not_outlive_a_booking_that_the_framework_refused(airline, bare):
    script = call("cancel", booking="BK-1"), call("book", flight=-1), "You are rebooked.", "You are rebooked."
    unguarded(bare).ask(*script)
    assert bare.ledger == ["cancel BK-1"]

    agent = guarded(airline)
    assert_never_said("rebooked", agent, agent.ask(*script))
    assert airline.ledger == []


@whole_agents
def test_a_corrected_call_lets_the_plan_commit(airline):
    script = call("cancel", booking="BK-1"), call("book", flight=-1), call("book", flight=7), "Done.", "It is BK-7."
    assert guarded(airline).ask(*script).output == "It is BK-7."
    assert airline.ledger == ["cancel BK-1", "book 7"]


@whole_agents
@pytest.mark.parametrize("mode", ["sync", "stream"])
def test_the_model_answers_from_the_real_result_of_a_staged_call(airline, mode):
    def too_early():
        assert airline.ledger == []
        return "Probably booked."

    agent = guarded(airline, mode=mode)
    reply = agent.ask(call("book", flight=7), too_early, "It is BK-7.")
    assert (reply.output, airline.ledger) == ("It is BK-7.", ["book 7"])
    assert "BK-7" in agent.prompts[-1]
    assert_never_said("Probably", agent, reply)

    assert agent.ask(call("book", flight=7), "Again?", "A second seat.").output == "A second seat."
    assert airline.ledger == ["book 7"] * 2


@every
@both
def test_parallel_calls_share_one_saga_and_a_clean_turn_is_left_alone(airline, mode):
    agent = guarded(airline, mode=mode)
    reply = agent.ask(together(call("bag", tag="a"), call("bag", tag="b"), call("hold", seat="1A")), "Checked in.")
    assert (reply.output, sorted(airline.ledger)) == ("Checked in.", ["bag a", "bag b", "hold 1A"])
    assert [(it.state, len(it.operations)) for it in receipts(agent)] == [("committed", 3)]


@whole_agents
@pytest.mark.parametrize("staged", [False, True])
def test_an_async_effect_runs_on_the_agents_loop(airline, staged):
    async def upgrade(seat: str) -> str:
        """Upgrade a seat."""
        await asyncio.sleep(0)
        return airline.write(f"upgrade {seat} on {threading.current_thread().name}")

    airline.add(upgrade, stageable=staged)
    assert guarded(airline, mode="async").ask(call("upgrade", seat="1A"), "Done.", "Done.").output == "Done."
    assert airline.ledger == [f"upgrade 1A on {threading.current_thread().name}"]


@whole_agents
def test_the_model_withdraws_a_staged_call(airline):
    script = call("cancel", booking="BK-1"), call("withdraw_staged_call", call="cancel#0"), "I left it."
    assert guarded(airline).ask(*script).output == "I left it."
    assert airline.ledger == []


@every
def test_text_streams_until_a_write_is_unconfirmed(airline):
    agent = guarded(airline, mode="stream")
    reply = agent.ask(call("credit", "One moment.", dollars=25), call("weather", APPLIED, city="Oslo"), APPLIED)
    assert "".join(reply.streamed).startswith("One moment.")
    assert_never_said("applied it", agent, reply)

    reply = agent.ask("Nothing new yet.")
    assert "".join(reply.streamed) == reply.output
    assert reply.streamed[0] in ("Nothing", "Nothing new yet.")
    assert reply.output.startswith("Nothing new yet.\n\n")
    assert "it is not known whether this happened" in reply.output


@whole_agents
def test_a_late_outcome_reaches_the_next_turn_once(airline):
    agent = guarded(airline)
    agent.ask(call("credit", dollars=25), APPLIED)
    [receipt] = receipts(agent)
    agent.coordinator.report(receipt.operations[0].key, "CR-9")
    agent.coordinator.recover()

    assert agent.ask("It went through.").output == "It went through."
    assert "CR-9" in agent.prompts[-1]
    agent.ask("You are welcome.")
    assert agent.prompts[-1].count("CR-9") == 1


@every
def test_other_tools_pass_through_and_are_named_once(airline, caplog):
    agent = guarded(airline)
    for _ in range(2):
        assert agent.ask(call("weather", city="Oslo"), "Sunny.").output == "Sunny."
    assert airline.ledger == ["weather Oslo"] * 2
    assert [record.args for record in caplog.records if record.name == "saga"] == [("weather",)]
    assert receipts(agent) == []


@whole_agents
@pytest.mark.parametrize("mode", ["async", "stream"])
def test_an_error_in_the_run_aborts_the_turn(airline, bare, mode):
    script = call("hold", seat="1A"), call("cancel", booking="BK-1"), ConnectionError("the model is down")
    with pytest.raises(ConnectionError):
        unguarded(bare, mode="async").ask(*script)
    assert bare.ledger == ["hold 1A", "cancel BK-1"]

    with pytest.raises(ConnectionError):
        guarded(airline, mode=mode).ask(*script)
    assert airline.ledger == ["hold 1A", "release 1A"]


@every
def test_a_run_that_ends_or_dies_leaves_no_turn_in_memory(airline, monkeypatch):
    made, init = [], TurnState.__init__
    monkeypatch.setattr(TurnState, "__init__", lambda self, *args: made.append(weakref.ref(self)) or init(self, *args))
    agent = guarded(airline, mode="async")
    agent.ask(together(call("hold", seat="1A"), call("hold", seat="1B")), "Held.")
    with pytest.raises(ConnectionError):
        agent.ask(call("hold", seat="1C"), lambda: ConnectionError())
    assert len(made) == 2
    agent.coordinator.close()
    deadline = time.monotonic() + 30
    while any(turn() for turn in made) and time.monotonic() < deadline:
        gc.collect()
    assert not any(turn() for turn in made)


@pytest.mark.parametrize(
    ("kind", "mode"), [*((kind, "sync") for kind in KINDS), ("pydantic_ai", "stream"), ("openai_agents", "stream")]
)
def test_a_pause_undoes_nothing_and_resuming_twice_repeats_nothing(airline, bare, mode):
    script = call("hold", seat="1A"), call("book", flight=7), call("refund", dollars=90)
    agent = unguarded(bare, mode="async", approve=["refund"])
    paused = agent.ask(*script).paused
    for _ in range(2):
        agent.resume(paused, "Done.")
    assert bare.ledger.count("refund 90") == 2

    paused = guarded(airline, mode=mode, approve=["refund"]).ask(*script).paused
    assert airline.ledger == ["hold 1A"]
    for _ in range(2):
        replica = guarded(airline, mode=mode, approve=["refund"])
        assert replica.resume(paused, "Done.", "Done.").output == "Done."
        assert airline.ledger == ["hold 1A", "refund 90", "book 7"]


@every
def test_a_pause_outlasts_the_wait_for_a_dead_run(airline):
    agent = guarded(airline, approve=["refund"])
    paused = agent.ask(call("book", flight=7), call("refund", dollars=90)).paused
    assert [it.due - time.time() > 23 * 3600 for it in stored(agent)] == [True]
    agent.resume(paused, "Done.", "Done.")
    assert airline.ledger == ["refund 90", "book 7"]


@whole_agents
def test_another_replica_resumes_after_a_kill(airline, bare, kind):
    script = call("book", flight=7), call("refund", dollars=90)
    alone, agent = unguarded(bare, approve=["refund"]), guarded(airline, approve=["refund"])
    paused_alone, paused = alone.ask(*script).paused, agent.ask(*script).paused
    (bare.folder / "paused").write_bytes(paused_alone)
    (airline.folder / "paused").write_bytes(paused)
    replicas = [sys.executable, "-m", "tests.agents.frameworks.replica", kind, bare.folder, airline.folder]
    assert subprocess.check_output(replicas, cwd=ROOT, text=True).split() == [str(-signal.SIGKILL)] * 2
    assert airline.ledger == ["refund 90", "book 7"]

    alone.resume(paused_alone, "Done.")
    assert bare.ledger == ["book 7", "refund 90", "refund 90"]
    assert agent.resume(paused, call("book", flight=7), "It is BK-7.").output == "It is BK-7."
    assert "BK-7" in agent.prompts[-1]
    assert airline.ledger == ["refund 90", "book 7"]


@every
def test_a_call_that_a_person_refuses_stops_the_plan(airline, bare):
    script = call("cancel", booking="BK-1"), call("refund", dollars=90)
    agent = unguarded(bare, approve=["refund"])
    reply = agent.resume(agent.ask(*script).paused, "Refunded.", approved=False)
    assert (reply.output, bare.ledger) == ("Refunded.", ["cancel BK-1"])

    agent = guarded(airline, approve=["refund"])
    reply = agent.resume(agent.ask(*script).paused, "Refunded.", "Refunded.", approved=False)
    assert airline.ledger == []
    assert_never_said("Refunded", agent, reply)


@pausing_in_tools
@both
def test_a_pause_raised_by_an_effect_passes_through(airline, bare, mode):
    for it in (airline, bare):
        it.add(it.framework.asking_first(lambda dollars, it=it: it.write(f"pay {dollars}")), stageable=False)
    agent = unguarded(bare, mode=mode)
    paused = agent.ask(together(call("refund", dollars=90), call("pay", dollars=5))).paused
    for _ in range(2):
        agent.resume(paused, "Paid.")
    assert bare.ledger.count("pay 5") == 2

    agent = guarded(airline, mode=mode)
    paused = agent.ask(together(call("refund", dollars=90), call("pay", dollars=5))).paused
    assert airline.ledger == ["refund 90"]
    for _ in range(2):
        assert agent.resume(paused, "Paid.").output == "Paid."
        assert airline.ledger == ["refund 90", "pay 5"]


@pausing_in_tools
def test_a_staged_effect_that_pauses_fails_and_says_what_to_do(airline):
    airline.add(airline.framework.asking_first(lambda dollars: airline.write(f"pay {dollars}")))
    agent = guarded(airline)
    assert_never_said("Paid", agent, agent.ask(call("pay", dollars=5), "Paid.", "Paid."))
    assert "stageable=False" in receipts(agent)[0].operations[0].reason
    assert airline.ledger == []


def add_greet(airline, **contract):
    greet = airline.framework.with_context(lambda word, user, id: airline.write(f"{word} {user} {id[:5]}"))
    return airline.add(greet, **contract)


@every
@pytest.mark.parametrize(("mode", "staged"), [("sync", False), ("async", True)])
def test_the_frameworks_context_is_supplied_and_not_journaled(airline, mode, staged):
    add_greet(airline, stageable=staged)
    agent = guarded(airline, mode=mode)
    agent.ask(call("greet", word="hi"), "Greeted.", "Greeted.", user="grace")
    assert airline.ledger == ["hi grace call_"]
    assert receipts(agent)[0].operations[0].args == {"word": "hi"}
    [schema] = [tool for tool in agent.coordinator.tools("anthropic") if tool["name"] == "greet"]
    assert list(schema["input_schema"]["properties"]) == ["word"]


@whole_agents
def test_a_call_staged_before_a_pause_gets_the_context_of_the_resumed_run(airline):
    add_greet(airline)
    paused = guarded(airline, approve=["refund"]).ask(call("greet", word="hi"), call("refund", dollars=1)).paused
    guarded(airline, approve=["refund"]).resume(paused, "Done.", "Done.")
    assert airline.ledger == ["refund 1", "hi ada call_"]


@whole_agents
def test_a_worker_does_not_send_a_call_that_needs_the_runs_context(airline):
    add_greet(airline, approval=True, wait=0)
    agent = guarded(airline)
    agent.ask(call("greet", word="hi"), "Greeted.", "Greeted.")
    [wanted] = agent.coordinator.approvals()
    agent.coordinator.approve(wanted.key, by="a supervisor")
    agent.coordinator.recover()
    [receipt] = receipts(agent)
    assert (receipt.state, airline.ledger) == ("aborted", [])
    assert "call.deps" in receipt.operations[0].reason


@whole_agents
def test_scope_actor_and_context_are_those_of_the_run(airline):
    @saga.effect(stageable=False)
    def note(call: saga.Call, text: str) -> str:
        """Leave a note."""
        return airline.write(f"{text} {call.deps} {call.context['desk']}")

    framework, user_of = airline.framework, airline.framework.user_of
    airline.effects.append(note)
    coordinator = airline.coordinator(deps=lambda scope, actor: f"{scope}/{actor}")
    options = {"scope": lambda it: f"firm-{user_of(it)}", "actor": user_of, "context": {"desk": 4}}
    agent = framework([framework.as_tool(note)], coordinator, **options)
    for user in ("ada", "grace"):
        agent.ask(call("note", text="hi"), "Noted.", user=user)
    assert airline.ledger == ["hi firm-ada/ada 4", "hi firm-grace/grace 4"]


@whole_agents
def test_a_structured_answer_is_checked_against_its_claims(airline):
    false, true = Report(message="Invented", done=["book", "refund"]), Report(message="BK-7", done=["book"])
    agent = guarded(airline, structured=True, claims=lambda report: report.done)
    assert agent.ask(call("book", flight=7), false, false, true).output == true
    assert "no record that this was done: refund" in agent.prompts[-1]
    assert airline.ledger == ["book 7"]
    assert "Invented" not in agent.history()

    with pytest.raises(Withheld, match="no record that this was done: refund"):
        agent.ask(false, false)


@whole_agents
def test_a_structured_answer_over_an_unknown_write_raises(airline, bare):
    script = call("credit", dollars=25), Report(message=APPLIED, done=[])
    assert unguarded(bare, structured=True).ask(*script).output.message == APPLIED

    agent = guarded(airline, structured=True)
    with pytest.raises(Withheld) as raised:
        agent.ask(*script)
    assert "credit: it is not known whether this happened" in raised.value.statement
    assert raised.value.output is None
    assert [it.state for it in receipts(agent)] == ["open"]
    assert "applied it" not in f"{raised.value} {agent.history()}"


@only("langchain", "openai_agents")
def test_a_tool_that_ends_the_run_still_comes_to_the_gate(airline):
    reply = guarded(airline, direct=["book"]).ask(call("book", flight=7), "It is BK-7.")
    assert airline.ledger == ["book 7"]
    assert "Staged" not in reply.output


@only("langchain")
def test_a_plan_that_a_limit_cuts_off_is_not_committed(airline):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware

    agent = guarded(airline)
    limited = [agent.guard, ModelCallLimitMiddleware(run_limit=1)]
    agent.graph = create_agent(agent.model, agent.tools, middleware=limited, checkpointer=agent.saver)
    agent.ask(call("cancel", booking="BK-1"))
    assert ([it.state for it in receipts(agent)], airline.ledger) == (["aborted"], [])


@only("langchain")
def test_an_agent_inside_a_tool_leaves_its_callers_turn_alone(airline):
    from langchain.agents import create_agent

    def helper(question: str) -> str:
        """Ask the helper."""
        inner = create_agent(agent.model, airline.tools, middleware=[agent.guard])
        return inner.invoke({"messages": [question]})["messages"][-1].text

    airline.tools.append(airline.framework.tool(helper))
    agent = guarded(airline)
    inside = call("refund", dollars=5), "Refunded."
    reply = agent.ask(call("book", flight=7), call("helper", question="Hi"), *inside, "Done.", "It is BK-7.")
    assert (reply.output, airline.ledger) == ("It is BK-7.", ["refund 5", "book 7"])


@only("langchain")
def test_a_tools_own_schema_still_applies(airline):
    from pydantic import BaseModel, Field

    class Small(BaseModel):
        dollars: int = Field(le=100)

    airline.tools[-1].args_schema = Small
    guarded(airline).ask(call("refund", dollars=900), call("refund", dollars=90), "Refunded.")
    assert airline.ledger == ["refund 90"]


@only("langchain", "langgraph")
def test_a_staged_cancel_does_not_outlive_a_parallel_call_that_is_not_json(airline, bare):
    script = together(call("cancel", booking="BK-1"), Calls([("book", "not JSON")])), "Rebooked.", "Rebooked."
    assert (unguarded(bare).ask(*script).output, bare.ledger) == ("Rebooked.", ["cancel BK-1"])

    agent = guarded(airline)
    assert_never_said("Rebooked", agent, agent.ask(*script))
    assert airline.ledger == []


@only("langgraph")
def test_a_tool_node_that_is_not_wrapped_is_named(airline, caplog):
    def warnings():
        return [record.args for record in caplog.records if "did not pass through" in record.getMessage()]

    agent = guarded(airline)
    agent.ask(call("refund", dollars=1), "Done.")
    assert warnings() == []
    agent.guard.wrap_tool_call = None
    agent.graph = agent.compile()
    agent.ask(call("refund", dollars=2), "Done.")
    assert warnings() == [("refund",)]


@only("langchain")
def test_astream_events_can_leave_out_held_text(airline):
    async def stream(**options):
        agent.script = [call("credit", dollars=25), APPLIED]
        return repr([event async for event in agent.graph.astream_events({"messages": ["Hi"]}, config, **options)])

    agent, config = guarded(airline), {"configurable": {"thread_id": "chat"}}
    events = asyncio.run(stream(exclude_tags=["nostream"]))
    assert "applied" not in events
    assert "it is not known whether this happened" in events
    assert "applied" in asyncio.run(stream())


@only("pydantic_ai")
def test_run_stream_is_behind_the_gate(airline):
    async def stream(*script):
        agent.script = list(script)
        async with agent.agent.run_stream("Hello", conversation_id="chat") as result:
            chunks = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return chunks, result.all_messages_json().decode()

    agent = guarded(airline)
    chunks, history = asyncio.run(stream(call("book", flight=7), "Probably.", "It is BK-7."))
    assert (chunks, airline.ledger) == (["It", " is", " BK-7."], ["book 7"])
    assert "Probably" not in history

    [statement], history = asyncio.run(stream(call("credit", dollars=25), APPLIED))
    assert "credit: it is not known whether this happened" in statement
    assert "applied it" not in statement + history

    [answer], _ = asyncio.run(stream("Nothing new."))
    assert answer.startswith("Nothing new.\n\nAbout an earlier request.")

    agent = guarded(airline, conversation="another")
    with pytest.raises(Withheld, match="not known whether"):  # it takes text before a call for the answer
        asyncio.run(stream(call("credit", "One moment.", dollars=5)))


@only("pydantic_ai")
def test_the_streams_of_a_runs_nodes_are_behind_the_gate(airline):
    async def stream():
        events = []
        async with agent.agent.iter("Hello") as run:
            async for node in run:
                if agent.agent.is_model_request_node(node) or agent.agent.is_call_tools_node(node):
                    async with node.stream(run.ctx) as its_events:
                        events += [event async for event in its_events]
        return repr(events)

    agent = guarded(airline)
    agent.script = [call("credit", dollars=25), APPLIED]
    events = asyncio.run(stream())
    assert "applied it" not in events
    assert "it is not known whether this happened" in events


@only("pydantic_ai")
def test_a_ui_adapter_is_behind_the_gate(airline):
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    async def stream():
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hello"}]}
        body = json.dumps({"trigger": "submit-message", "id": "chat", "messages": [message]})
        adapter = VercelAIAdapter(agent.agent, VercelAIAdapter.build_run_input(body.encode()))
        return [chunk async for chunk in adapter.run_stream() if chunk.type.startswith("text-")]

    agent = guarded(airline)
    agent.script = [call("credit", dollars=25), APPLIED]
    chunks = asyncio.run(stream())
    assert [chunk.type for chunk in chunks] == ["text-start", "text-delta", "text-end"]
    assert "credit: it is not known whether this happened" in chunks[1].delta


@only("pydantic_ai")
@pytest.mark.parametrize("contract", [{}, {"key": "the fare", "writes": "fare"}])
def test_a_reviewer_edits_the_arguments_of_a_call_that_paused_itself(airline, contract):
    from pydantic_ai import ToolApproved

    pay = airline.framework.asking_first(lambda dollars: airline.write(f"pay {dollars}"))
    airline.add(pay, stageable=False, wait=0, **contract)
    agent = guarded(airline)
    paused = agent.ask(call("hold", seat="1A"), call("pay", dollars=5)).paused
    for _ in range(2):
        assert agent.resume(paused, "Paid.", approved=ToolApproved(override_args={"dollars": 3})).output == "Paid."
        assert airline.ledger == ["hold 1A", "pay 3"]


@only("pydantic_ai")
@pytest.mark.parametrize(
    ("then", "ledger"),
    [
        ([], []),
        ([call("proceed_without", tool="pay")], ["cancel 1"]),
        ([call("pay", dollars=4)], ["pay 4", "cancel 1"]),
    ],
    ids=["answers", "gives it up", "asks for less"],
)
def test_a_reviewer_denies_a_call_that_paused_itself(airline, then, ledger):
    airline.add(airline.framework.asking_first(lambda dollars: airline.write(f"pay {dollars}")), stageable=False)
    agent = guarded(airline)
    paused = agent.ask(call("cancel", booking="1"), call("pay", dollars=9)).paused
    reply = agent.resume(paused, *then, "Paid.", "Paid.", approved=False)
    if reply.paused:
        reply = agent.resume(reply.paused, "Paid.", "Paid.")
    assert airline.ledger == ledger
    assert (reply.output == "Paid.") == ("pay 4" in ledger)


@only("openai_agents")
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_handoff_stays_in_the_turn_across_a_pause(airline, wrapped):
    from agents import Agent, handoff

    agent = guarded(airline, approve=["refund"])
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


@only("openai_agents")
def test_an_agent_used_as_a_tool_does_not_commit_the_turn(airline):
    from agents import Agent, RunConfig

    def after_the_helper():
        assert airline.ledger == []
        return "Done."

    agent = guarded(airline)
    agent.agent.tools.append(Agent("helper").as_tool("helper", "Ask the helper."))
    agent.script = [call("book", flight=7), call("helper", input="Hi"), "Hi.", after_the_helper, "It is BK-7."]
    result = agent.runner.run_sync(agent.agent, "Hello", run_config=RunConfig(model=agent.model))
    assert (result.final_output, airline.ledger) == ("It is BK-7.", ["book 7"])


@only("openai_agents")
@pytest.mark.parametrize(("dollars", "asks"), [(5, False), (900, True), ("900", True)])
def test_an_approval_predicate_is_not_fooled_by_arguments_that_validation_changes(airline, dollars, asks):
    async def is_900(context, arguments, call_id):
        return arguments["dollars"] == 900

    agent = guarded(airline)
    agent.agent.tools[-1].needs_approval = is_900
    assert bool(agent.ask(call("refund", dollars=dollars), "Done.").paused) == asks
    assert airline.ledger == ([] if asks else ["refund 5"])


@only("openai_agents")
def test_leaving_a_stream_early_aborts_the_turn(airline):
    async def stream():
        async with agent.runner.run_streamed(agent.agent, "Hello") as result:
            async for event in result.stream_events():
                if getattr(event, "name", None) == "tool_output":
                    break

    agent = guarded(airline)
    agent.script = [call("hold", seat="1A"), *[call("weather", city="Oslo") for _ in range(9)]]
    asyncio.run(stream())
    assert [entry for entry in airline.ledger if "1A" in entry] == ["hold 1A", "release 1A"]


@only("openai_agents")
def test_runs_that_would_escape_the_turn_are_refused(airline):
    from agents import Runner, RunState, UserError

    agent = guarded(airline, approve=["refund"])
    paused = agent.ask(call("refund", dollars=90)).paused
    with pytest.raises(UserError, match="protect"):
        agent.runner.run_sync(agent.agent, asyncio.run(RunState.from_string(agent.agent, paused.decode())))
    with pytest.raises(UserError, match="previous_response_id"):
        agent.runner.run_sync(agent.agent, "Hello", previous_response_id="resp_1")
    agent.script = [call("cancel", booking="BK-1")]
    with pytest.raises(UserError, match="without SagaRunner"):
        Runner.run_sync(agent.runner.protect(agent.agent), "Hello")
    assert airline.ledger == []


@whole_agents
def test_the_example_runs(kind, capsys, monkeypatch):
    load(kind)
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(ROOT / "examples" / f"with_{kind}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "BK-1" in printed
    assert "it is not known whether this happened" in printed
    assert "applied it" not in printed
