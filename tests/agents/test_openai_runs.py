"""Sub-agents, hand-offs, histories, hooks and streams of the OpenAI Agents SDK. Judged by a ledger."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import pytest
from pydantic import BaseModel

from saga import Coordinator, NoSaga, effect
from saga.integrations import Withheld
from tests.settling.world import recovered

pytest.importorskip("agents")

from agents import (
    Agent,
    GuardrailFunctionOutput,
    ModelSettings,
    RunConfig,
    Runner,
    RunState,
    SQLiteSession,
    Usage,
    UserError,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext
from openai.types.responses import ResponseOutputRefusal, ResponseReasoningItem

from saga.integrations.openai_agents import SagaRunner, as_effect, as_effects

from .openai_scripts import NOT_KNOWN, agent, outputs, streamed, told, watchers, writer

REFUND, CANCEL, ASK = ("refund", {"order": "1"}), ("cancel", {"order": "1"}), ("billing", {"input": "Refund it."})
CLAIM = "Your money is on its way."


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """The default journal is a file in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def runner_for():
    with ExitStack() as stack:
        yield lambda effects, **options: SagaRunner(stack.enter_context(Coordinator(effects=effects)), **options)


@pytest.fixture
def lost(ledger):
    """A refund whose reply never comes."""
    return writer("refund", ledger, TimeoutError())


def at_once(*tools):
    return as_effects(tools, stageable=False, wait=0)


def delegation(how, inner, runner):
    """A tool named `billing` that runs `inner`."""

    async def by_run(input: str) -> str:
        return (await (runner if how == "SagaRunner.run" else Runner).run(inner, input)).final_output

    def by_run_sync(input: str) -> str:
        return Runner.run_sync(inner, input).final_output

    async def by_stream(input: str) -> str:
        return (await streamed(Runner, inner, input))[0].final_output

    if how == "three deep":
        middle = agent([inner.as_tool("billing", "Billing.")], ASK, CLAIM, ASK, CLAIM, name="middle")
        return middle.as_tool("billing", "Billing.", run_config=RunConfig())
    if how == "as_tool":
        return inner.as_tool("billing", "Billing.")
    return function_tool({"run_sync": by_run_sync, "run_streamed": by_stream}.get(how, by_run), name_override="billing")


ways = pytest.mark.parametrize("how", ["as_tool", "three deep", "run", "run_sync", "run_streamed", "SagaRunner.run"])


@ways
def test_a_sub_agents_unknown_write_is_not_claimed_or_repeated(how, ledger, lost, runner_for):
    runner = runner_for([effect(lost.__wrapped__, name="pay_back", stageable=False, wait=0)])
    billing = agent([lost], REFUND, CLAIM, REFUND, CLAIM, name="billing")
    front = agent([delegation(how, billing, runner)], ASK, ASK, CLAIM)
    output = runner.run_sync(front, "Refund it.").final_output
    assert (ledger, CLAIM in output, NOT_KNOWN in output) == (["refund 1"], False, True)
    assert "Outcome unknown" in outputs(front)[0] or how == "three deep"


@ways
def test_a_sub_agents_staged_write_waits_for_the_outermost_gate(how, ledger, runner_for):
    @function_tool
    def look() -> str:
        """Look at the ledger."""
        return f"sent: {ledger}"

    runner = runner_for(as_effects([refund := writer("refund", ledger)]))
    front = agent(
        [delegation(how, agent([refund], REFUND, CLAIM, name="billing"), runner), look], ASK, ("look", {}), CLAIM
    )
    assert (runner.run_sync(front, "Refund it.").final_output, ledger) == (CLAIM, ["refund 1"])
    assert outputs(front)[:2] == [CLAIM, "sent: []"]


def test_sub_agents_run_side_by_side_in_one_plan(ledger, runner_for):
    @function_tool
    async def meet() -> str:
        """Wait for the other."""
        return str(await asyncio.wait_for(both.wait(), 30))

    both, tools = asyncio.Barrier(2), [writer("cancel", ledger), writer("refund", ledger)]
    one = agent([meet, *tools], ("meet", {}), CANCEL, "Cancelled.", name="one")
    two = agent([meet, *tools], ("meet", {}), ("refund", {}), "Refunded.", name="two")
    front = agent(
        [it.as_tool(it.name, "") for it in (one, two)], [(it, {"input": "Go."}) for it in ("one", "two")], CLAIM
    )
    assert CLAIM not in runner_for(as_effects(tools)).run_sync(front, "Both.").final_output
    assert (ledger, outputs(front)[0]) == ([], "Cancelled.")


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("stored", [True, False])
def test_an_approval_two_agents_down_pauses_the_turn(approved, stored, ledger, runner_for):
    cancel, refund = writer("cancel", ledger), writer("refund", ledger, needs_approval=True)
    runner = runner_for(as_effects([cancel, refund]))
    billing = agent([refund], REFUND, CLAIM, name="billing")
    front = agent([cancel, delegation("three deep", billing, runner)], CANCEL, ASK, CLAIM)
    state = runner.run_sync(front, "Cancel and refund.").to_state()
    assert ledger == []
    if stored:
        state = asyncio.run(RunState.from_string(runner.protect(front), state.to_string()))
    (state.approve if approved else state.reject)(*state.get_interruptions())
    output = runner.run_sync(front, state).final_output
    assert (output == CLAIM, ledger) == (approved, ["cancel 1", "refund 1"] * approved)


def test_a_paused_sub_agent_with_its_callers_name_is_resumed_and_its_staged_call_keeps_its_context(ledger, runner_for):
    @function_tool
    def cancel(context: ToolContext, order: str) -> str:
        """Cancel an order."""
        ledger.append((context.context, json.loads(context.tool_arguments), context.agent.instructions))
        return "cancelled"

    tools = [cancel, writer("refund", ledger, needs_approval=True)]
    billing = agent(tools, CANCEL, REFUND, CLAIM, name="billing", instructions="Bill.")
    front = agent([billing.as_tool("billing", "Billing.", on_stream=lambda event: None)], ASK, CLAIM)
    runner, front.name = runner_for(as_effects(front)), "billing"
    saved = runner.run_sync(front, "Cancel and refund.", context={"user": "ada"}).to_state().to_string()
    state = asyncio.run(RunState.from_string(runner.protect(front), saved))
    state.approve(*state.get_interruptions())
    assert runner.run_sync(front, state).final_output == CLAIM
    assert ledger == [({"user": "ada"}, {"order": "1"}, "Bill."), "refund 1"]


def test_a_misspelt_call_that_ends_a_sub_agents_run_blocks_the_plan(ledger, runner_for):
    billing = agent([writer("refund", ledger)], ("refund_order", {"order": "1"}), name="billing")
    front = agent([writer("cancel", ledger), billing.as_tool("billing", "Billing.")], CANCEL, ASK, CLAIM)
    assert CLAIM not in runner_for(as_effects(front)).run_sync(front, "Cancel and refund.").final_output
    assert ledger == []


@pytest.mark.parametrize("how", ["as_tool", "run"])
def test_a_sub_agents_tool_that_was_left_off_the_coordinator_is_an_error(how, ledger, runner_for):
    as_effect(refund := writer("refund", ledger), approval=True)
    runner = runner_for([])
    with pytest.raises((NoSaga, UserError), match="Add it to Coordinator"):
        runner.run_sync(agent([delegation(how, agent([refund], REFUND, CLAIM), runner)], ASK, CLAIM), "Refund it.")
    assert ledger == []


def test_a_sub_agent_in_a_thread_that_lost_its_context_sends_nothing(ledger, runner_for):
    @function_tool(failure_error_function=None)
    def billing(input: str) -> str:
        """Ask billing."""
        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, Runner.run(agent([refund], REFUND, CLAIM), input)).result().final_output

    refund = writer("refund", ledger)
    with pytest.raises(UserError, match="copy_context"):
        runner_for([effect(refund.__wrapped__)]).run_sync(agent([billing], ASK, CLAIM), "Refund it.")
    assert ledger == []


def test_an_agent_that_a_plain_loop_runs_joins_its_turn(ledger, lost):
    with Coordinator(effects=at_once(lost)) as coordinator, coordinator.turn("chat") as turn:
        asyncio.run(Runner.run(agent([lost], REFUND, REFUND, CLAIM), "Refund it."))
        assert (turn.finish(CLAIM).withheld, ledger) == (True, ["refund 1"])


def test_a_run_outside_any_turn_is_left_alone(ledger, runner_for):
    runner_for(as_effects([refund := writer("refund", ledger)]))
    support = agent([refund], REFUND, CLAIM)
    result = asyncio.run(Runner.run(support, "Refund it."))
    assert (result.last_agent is support, result.final_output, ledger) == (True, CLAIM, ["refund 1"])


class Verdict(BaseModel):
    fine: bool


def test_the_agents_of_guardrails_neither_end_the_turn_nor_meet_its_gate(ledger, lost, runner_for):
    async def check(context, agent_, text):
        verdicts.append((await Runner.run(agent([], '{"fine": true}', output_type=Verdict), "Fine?")).final_output)
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    verdicts, guardrails = (
        [],
        {"input_guardrails": [input_guardrail(check)], "output_guardrails": [output_guardrail(check)]},
    )
    options = {"conversation": "chat", "actor": lambda it: it.context["user"], "claims": lambda report: report.done}
    runner, support = runner_for(at_once(lost), **options), agent([lost], REFUND, CLAIM, **guardrails)
    assert NOT_KNOWN in runner.run_sync(support, "Refund it.", context={"user": "ada"}).final_output
    assert (verdicts, ledger) == ([Verdict(fine=True)] * 2, ["refund 1"])


@pytest.mark.parametrize("options", [{"input_filter": remove_all_tools}, {"nest_handoff_history": True}])
def test_a_hand_off_that_hides_the_calls_stays_in_the_turn(options, ledger, lost, runner_for):
    cancel, billing = writer("cancel", ledger), agent([lost], ("refund", {"order": "one"}), CLAIM, name="billing")
    front = agent([cancel, lost], REFUND, ("transfer_to_billing", {}), handoffs=[handoff(billing, **options)])
    runner = runner_for(at_once(lost, cancel))
    result = runner.run_sync(front, "Refund it.")
    assert (NOT_KNOWN in result.final_output, ledger) == (True, ["refund 1"])

    again = [*result.to_input_list(mode="normalized"), {"role": "user", "content": "Again."}]
    assert NOT_KNOWN in runner.run_sync(front, again).final_output
    assert "saga_conversation" not in told(front) + told(billing)


CARRIERS = {
    "through JSON": lambda items: json.loads(json.dumps(items)),
    "trimmed": lambda items: items[-1:],
    "without stamps": lambda items: [{k: v for k, v in it.items() if k != "provider_data"} for it in items],
    "text only": lambda items: [items[0], {"role": "assistant", "content": items[-1]["content"][0]["text"]}],
}


@pytest.mark.parametrize(("carry", "stream"), [*((it, False) for it in CARRIERS), ("trimmed", True)])
def test_a_chat_with_no_id_does_not_repeat_its_sub_agents_unknown_write(carry, stream, ledger, lost, runner_for):
    billing = agent([lost], REFUND, CLAIM, REFUND, CLAIM, name="billing")
    runner, front = runner_for(at_once(lost)), agent([billing.as_tool("billing", "Billing.")], ASK, CLAIM, ASK, CLAIM)
    first = asyncio.run(streamed(runner, front, "Refund it."))[0] if stream else runner.run_sync(front, "Refund it.")
    items = CARRIERS[carry](first.to_input_list())
    result = runner.run_sync(front, [*items, {"role": "user", "content": "Try again."}])
    assert (ledger, CLAIM in result.final_output) == (["refund 1"], False)
    assert "saga_conversation" not in told(front)


def test_news_comes_between_a_history_and_the_new_message(ledger, lost):
    with Coordinator(effects=at_once(lost)) as coordinator:
        runner, support = SagaRunner(coordinator), agent([lost], REFUND, CLAIM)
        items = runner.run_sync(support, "Refund it.").to_input_list()
        [receipt] = coordinator.conversation(items[-1]["provider_data"]["saga_conversation"])
        coordinator.report(receipt.operations[0].key, "RF-9")
        recovered(coordinator, receipt.id, "committed")
        assert runner.run_sync(support, [*items, {"role": "user", "content": "Well?"}]).final_output == CLAIM
    news, prompt = support.model.last_call.input[-2:]
    assert ("RF-9" in news["content"], prompt["content"]) == (True, "Well?")


def test_the_last_agent_of_a_result_can_serve_another_coordinator(ledger, runner_for):
    refund = writer("refund", ledger)
    last = runner_for(at_once(refund)).run_sync(agent([refund], "Hello.", REFUND, CLAIM), "Hello.").last_agent
    careful = runner_for(as_effects([refund], approval=True, wait=0))
    assert "waits for approval" in careful.run_sync(last, "Refund it.").final_output
    assert ledger == []


def test_no_hook_or_event_shows_a_withheld_answer_or_its_reasoning(lost, runner_for):
    thought = ResponseReasoningItem(id="r", type="reasoning", summary=[{"type": "summary_text", "text": CLAIM}])
    for_the_run, its_own = watchers(seen := [])
    support = agent([lost], REFUND, [thought, CLAIM], hooks=its_own)
    _, events = asyncio.run(streamed(runner_for(at_once(lost)), support, "Refund it.", hooks=for_the_run))
    assert CLAIM not in str([seen, events])
    assert [NOT_KNOWN in it for it in seen if it.startswith("end")] == [True, True]


@pytest.mark.parametrize("fault", [True, False])
def test_a_sub_agents_stream_and_hooks_show_its_answer_only_if_its_writes_are_done(fault, ledger, lost, runner_for):
    def on_stream(event):
        events.append(
            repr(getattr(getattr(event["event"], "item", None), "raw_item", getattr(event["event"], "data", "")))
        )

    @output_guardrail
    def check(context, agent_, output):
        checked.append(output)
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    refund, events, checked = lost if fault else writer("refund", ledger), [], []
    for_the_run, its_own = watchers(seen := [])
    billing = agent([refund], REFUND, CLAIM, name="billing", hooks=its_own, output_guardrails=[check])
    front = agent([billing.as_tool("billing", "Billing.", on_stream=on_stream, hooks=for_the_run)], ASK, "Done.")
    runner_for(at_once(refund)).run_sync(front, "Refund it.")
    assert [CLAIM in str(it) for it in (events, seen, checked, outputs(front))] == [not fault, not fault, True, True]
    assert ("Outcome unknown" in events[-1]) == fault


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_a_tool_gives_meets_the_gate_before_any_hook_event_or_session(stream, lost, runner_for):
    for_the_run, its_own = watchers(seen := [])
    sign_off, session = function_tool(lambda: CLAIM, name_override="sign_off"), SQLiteSession("chat")
    ending = {"tool_use_behavior": {"stop_at_tool_names": ["sign_off"]}, "hooks": its_own}
    runner, support = runner_for(at_once(lost)), agent([lost, sign_off], [("sign_off", {}), REFUND], **ending)

    async def read():
        async with runner.run_streamed(support, "Refund it.", hooks=for_the_run, session=session) as result:
            seen.extend([repr(it.item.raw_item) async for it in result.stream_events() if hasattr(it, "item")])

    if stream:
        with pytest.raises(Withheld, match=NOT_KNOWN):
            asyncio.run(read())
    else:
        assert NOT_KNOWN in runner.run_sync(support, "Refund it.", hooks=for_the_run, session=session).final_output
    assert CLAIM not in str([seen, asyncio.run(session.get_items())])
    assert sum(it.startswith("tool") for it in seen) == 4


def test_feedback_does_not_end_a_run_that_stops_on_its_first_tool(ledger, runner_for):
    cancel = writer("cancel", ledger)
    closer = agent([replace(cancel)], "Probably.", "Cancelled.", name="closer", tool_use_behavior="stop_on_first_tool")
    front = agent([cancel], CANCEL, ("transfer_to_closer", {}), handoffs=[closer])
    assert (runner_for(as_effects([cancel])).run_sync(front, "Cancel.").final_output, ledger) == (
        "Cancelled.",
        ["cancel 1"],
    )


@pytest.mark.parametrize("keep_answer", [False, True])
def test_a_greeting_that_opens_every_history_joins_no_users(runner_for, lost, keep_answer):
    runner = runner_for(at_once(lost), keep_answer=keep_answer)

    def chat(history, prompt, *steps):
        return asyncio.run(runner.run(agent([lost], *steps), [*history, {"role": "user", "content": prompt}]))

    greeting = chat([], "Greet the customer.", "Hello.").to_input_list()
    ada = chat(greeting, "A refund.", REFUND, CLAIM)
    assert chat(greeting, "When do you open?", "At nine.").final_output == "At nine."
    assert NOT_KNOWN in chat(ada.to_input_list()[-1:], "Well?", CLAIM).final_output


@pytest.mark.parametrize("how", ["incomplete", "max_tokens", "refusal", None])
def test_only_an_answer_that_the_model_finished_commits_the_plan(runner_for, ledger, how):
    cancel, answer = writer("cancel", ledger), assistant_message("Now I will")
    answer.status = "incomplete" if how == "incomplete" else "completed"
    if how == "refusal":
        answer.content = [ResponseOutputRefusal(type="refusal", refusal="No.")]
    last = ModelStep([answer], Usage(output_tokens=50 if how == "max_tokens" else 49))
    model = ScriptedModel([[function_call(*CANCEL, call_id="1")], last, last])
    support = Agent("support", model=model, tools=[cancel], model_settings=ModelSettings(max_tokens=50))
    runner = runner_for(as_effects([cancel]))
    asyncio.run(runner.run(support, "Move it.", error_handlers={"model_refusal": lambda _: "Sorry."}))
    assert ledger == ([] if how else ["cancel 1"])


@dataclass
class Scored:
    id: int
    risk: str = field(repr=False)
    error: str | None = field(default=None, repr=False)


@dataclass
class Worded:
    risk: str
    error: str | None = None

    def __str__(self):
        return "refund 7"


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("result", [Scored(7, "HIDDEN"), Worded("HIDDEN"), {"made": [Scored(7, "HIDDEN")]}])
def test_feedback_and_a_replay_elsewhere_show_a_result_as_the_sdk_does(runner_for, result, by_hand):
    def refund(order: str):
        return result

    for _ in ("feedback", "replay"):
        tool = function_tool(refund)
        support = agent([tool], REFUND, CLAIM)
        runner = runner_for([effect(refund)] if by_hand else as_effects([tool]))
        asyncio.run(runner.run(support, "A refund.", conversation="chat", turn="1"))
        assert str(result) in told(support)
        assert "HIDDEN" not in told(support)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({}, NOT_KNOWN),
        ({"refuses": lambda reply: reply.error}, "not done"),
        ({"contracts": {"tools": {"refund": {"error_if": "{{ reply.error }}", "no_effect": ["HIDDEN"]}}}}, "not done"),
    ],
)
def test_a_field_that_the_sdk_hides_is_judged_and_is_in_no_reason(runner_for, options, verdict):
    @function_tool
    def refund(order: str):
        return Worded("HIDDEN", error="HIDDEN fraud")

    support = agent([refund], REFUND, CLAIM)
    answer = asyncio.run(runner_for(as_effects([refund], wait=0, **options), atomic=False).run(support, "A refund."))
    assert verdict in answer.final_output
    assert "HIDDEN" not in told(support) + answer.final_output
