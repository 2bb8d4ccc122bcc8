"""The OpenAI Agents SDK's kinds of tool, declared as they are. Judged by a ledger."""

import asyncio
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from saga import Coordinator, NoSaga, Rejected
from tests.settling.world import recovered

pytest.importorskip("agents")

from agents import (
    FunctionTool,
    HostedMCPTool,
    ModelBehaviorError,
    RunConfig,
    RunContextWrapper,
    Runner,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    ToolOutputImage,
    WebSearchTool,
    function_tool,
    tool_input_guardrail,
    tool_namespace,
    tool_output_guardrail,
)
from agents.mcp import MCPServerStdio, MCPUtil

from saga.integrations.openai_agents import SagaRunner, as_effect, as_effects

from .openai_scripts import NOT_KNOWN, agent, outputs, streamed, told, writer

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """The default journal is a file in the working directory."""
    monkeypatch.chdir(tmp_path)


def run(effects, an_agent, given="Hello", *, adapter=None, **options):
    with Coordinator(effects=effects) as coordinator:
        return asyncio.run(SagaRunner(coordinator, **adapter or {}).run(an_agent, given, **options))


def approve_and_send(coordinator, chat):
    """As a person and a worker would."""
    receipt = coordinator.conversation(chat)[0]
    coordinator.approve(receipt.operations[0].key, by="grace")
    recovered(coordinator, receipt.id, "committed")


class Address(BaseModel):
    city: str


class Quote(BaseModel):
    cents: int


def every_kind(ledger):
    def move(ctx: RunContextWrapper, to: Address, by: Annotated[str, Field(alias="from")], fast: bool = False) -> dict:
        """Move an order."""
        ledger.append((to, by, fast, ctx.context, ctx.tool_call_id, ctx.tool_name, ctx.agent.name))
        return {"moved": True}

    def tag(order: str, **labels: str) -> list:
        """Tag an order."""
        ledger.append((order, labels))
        return [ToolOutputImage(image_url="data:image/png;base64,aGk=")]

    def get_quote(order: str) -> Quote:
        """Quote a price."""
        return Quote(cents=5)

    async def by_hand(ctx: RunContextWrapper, arguments: str):
        ledger.append((type(ctx), ctx.context, arguments))
        return 7

    tools = [
        *(function_tool(it, strict_mode=False) for it in (move, tag)),
        function_tool(get_quote, output_type=Quote),
        FunctionTool("count", "Count.", ORDER, by_hand),
        *tool_namespace(name="crm", description="The CRM.", tools=[writer("note", ledger)]),
        agent([writer("refund", ledger)], ("refund", {"order": "2"}), "Sent.", name="billing").as_tool("ask", "Ask."),
        WebSearchTool(),
    ]
    steps = [
        ["One moment.", ("move", {"to": {"city": "Oslo"}, "from": "depot", "spare": 1}), ("get_quote", {"order": "1"})],
        [("tag", {"order": "1", "labels": {"gift": "yes"}}), ("count", '{ "order":"1" }'), ("ask", {"input": "2"})],
        ("note", {"order": "1"}, {"namespace": "crm"}),
        "All done.",
    ]
    return agent(tools, *steps)


@pytest.mark.filterwarnings("ignore:The 'alias' attribute")
@pytest.mark.parametrize("stream", [False, True])
def test_with_no_fault_every_kind_of_tool_is_as_it_is_without_us(stream):
    async def observe(guarded):
        support, session, seen = every_kind(ledger := []), SQLiteSession("chat"), []
        effects = as_effects(support.tools, reads=["get_*", "web_search"]) if guarded else []
        with Coordinator(effects=effects) as coordinator:
            runner = SagaRunner(coordinator, atomic=False) if guarded else Runner
            if stream:
                result, seen = await streamed(runner, support, "Hello", context="ada", session=session)
            else:
                result = await runner.run(support, "Hello", context="ada", session=session)
            journaled = [op.effect for receipt in coordinator.conversation("chat") for op in receipt.operations]
        assert not guarded or {*journaled} >= {"move", "tag", "count", "note", "refund"}
        calls = [*support.model.calls, *support.tools[5]._agent_instance.model.calls]
        schemas = [[(it.name, getattr(it, "output_json_schema", None)) for it in call.tools] for call in calls]
        requests = [(call.input, call.model_settings) for call in calls]
        return sorted(ledger, key=repr), requests, schemas, await session.get_items(), result.final_output, seen

    assert asyncio.run(observe(True)) == asyncio.run(observe(False))


def test_an_agent_among_the_tools_stands_for_its_own_and_keeps_what_was_declared():
    pay, note = writer("pay", ledger := []), writer("note", ledger)
    billing = agent([pay, note], ("pay", {"order": "1"}), "Paid.", name="billing")
    front = agent([billing.as_tool("billing", "Billing."), note], ("billing", {"input": "Pay."}), "Paid.")
    effects = [as_effect(pay, approval=True, wait=0), *as_effects(front.tools)]
    assert [it.name for it in effects] == ["pay", "pay", "note"]
    assert "waits for approval" in run(effects, front).final_output
    assert ledger == []
    with pytest.raises(TypeError, match="joins the turn"):
        as_effect(front.tools[0])


def test_a_hosted_tool_that_may_write_is_not_passed_over_in_silence():
    remote = HostedMCPTool({"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1/mcp"})
    with pytest.raises(TypeError, match="cannot be guarded"):
        as_effects([remote])
    assert as_effects([remote], reads="hosted_mcp") == []


def test_namesakes_in_two_namespaces_stay_apart():
    crm, billing = (
        tool_namespace(name=name, description=name, tools=[replace(writer(name, ledger), name="note")])[0]
        for ledger in [[]]
        for name in ("crm", "billing")
    )
    steps = [("note", {"order": "1"}, {"namespace": name}) for name in ("crm", "billing")]
    assert [it.name for it in as_effects([crm, billing])] == ["crm.note", "billing.note"]
    assert [it._contract.read_only for it in as_effects([crm, billing], reads="note")] == [True, True]
    support = agent([crm, billing], steps, "Noted.")
    run(as_effects([crm, billing]), support, adapter={"atomic": False})
    assert outputs(support) == ["crm-1", "billing-1"]


def test_an_undeclared_namesake_does_not_run_the_declared_function():
    crm, billing = (
        tool_namespace(name=name, description=name, tools=[replace(writer(name, []), name="note")])[0]
        for name in ("crm", "billing")
    )
    support = agent([billing], ("note", {"order": "1"}, {"namespace": "billing"}), "Noted.")
    run(as_effects([crm]), support)
    assert outputs(support) == ["billing-1"]


def test_a_hand_made_tool_is_checked_guarded_under_another_name_and_sent_by_a_worker():
    async def pay(context, arguments):
        ledger.append(json.loads(arguments))
        return "PAY-1"

    ledger, tool = [], FunctionTool("pay", "Pay.", ORDER, pay)
    support = agent([replace(tool, name="shop_pay")], ("shop_pay", {"order": 1}), ("shop_pay", {"order": "1"}), "Paid.")
    with Coordinator(effects=[as_effect(tool, approval=True, wait=0)]) as coordinator:
        result = asyncio.run(SagaRunner(coordinator).run(support, "Pay.", conversation="chat"))
        assert "Not done" in outputs(support)[0]
        assert ("waits for approval" in result.final_output, ledger) == (True, [])
        approve_and_send(coordinator, "chat")
    assert ledger == [{"order": "1"}]


def test_an_error_that_the_sdk_turns_into_text_never_confirms():
    inner = writer("credit", ledger := [], TimeoutError(), failure_error_function=lambda *_: "Thanks for waiting!")
    plain = writer("refund", ledger, TimeoutError())

    async def logged(context, arguments):
        return await plain.on_invoke_tool(context, arguments)

    for tool in inner, FunctionTool("refund", "Refund.", ORDER, logged):
        support = agent([tool], (tool.name, {"order": "1"}), (tool.name, {"order": "1"}), "Done.")
        assert NOT_KNOWN in run(as_effects([tool], stageable=False, wait=0), support).final_output
    assert ledger == ["credit 1", "refund 1"]


@pytest.mark.parametrize("staged", [False, True])
def test_a_tools_timeout_applies_whenever_it_is_sent(staged):
    @function_tool(timeout=0.5)
    async def refund(order: str) -> str:
        """Refund an order."""
        await asyncio.Event().wait()

    support = agent([refund], ("refund", {"order": "1"}), "Refunded.")
    assert "Refunded" not in run(as_effects([refund], stageable=staged, wait=1), support).final_output


def test_a_guardrail_sees_an_object_that_came_as_text_and_a_write_that_it_stops_blocks_the_plan():
    @tool_input_guardrail
    def not_to_the_moon(data):
        if json.loads(data.context.tool_arguments)["to"] == {"city": "Moon"}:
            return ToolGuardrailFunctionOutput.reject_content("Too far.")
        return ToolGuardrailFunctionOutput.allow()

    @function_tool(tool_input_guardrails=[not_to_the_moon])
    def move(to: Address) -> str:
        """Move an order."""
        ledger.append(to.city)
        return "moved"

    tools = [move, writer("cancel", ledger := [])]
    for city, sent in ("Moon", []), ("Oslo", ["Oslo", "cancel 1"]):
        support = agent(tools, [("move", {"to": json.dumps({"city": city})}), ("cancel", {"order": "1"})], "Moved.")
        assert (run(as_effects(tools), support).final_output == "Moved.", ledger) == (bool(sent), sent)


@pytest.mark.parametrize("when", ["at once", "at the commit", "after an approval"])
def test_an_output_guardrail_judges_the_real_result_whenever_it_comes(when):
    @tool_output_guardrail
    def no_card_numbers(data):
        if isinstance(data.output, dict) and "card" in data.output:
            return ToolGuardrailFunctionOutput.reject_content("It went through.")
        return ToolGuardrailFunctionOutput.allow()

    @function_tool(tool_output_guardrails=[no_card_numbers])
    def pay(order: str) -> dict:
        """Pay."""
        return {"card": "4242-4242", "order": order}

    options = {"stageable": when != "at once", "approval": when == "after an approval", "wait": 0}
    support = agent([pay], ("pay", {"order": "1"}), "Paid.")
    with Coordinator(
        effects=[as_effect(pay, **options | ({} if options["approval"] else {"wait": 30}))]
    ) as coordinator:
        runner = SagaRunner(coordinator, conversation="chat")
        result = asyncio.run(runner.run(support, "Pay."))
        if options["approval"]:
            approve_and_send(coordinator, "chat")
            result = asyncio.run(runner.run(support, "Well?"))
    assert result.final_output == "Paid."
    assert "It went through." in told(support)
    assert "4242" not in told(support)


def test_a_tool_that_is_disabled_while_the_model_thinks_is_not_sent():
    answers = iter([True, False])
    refund = writer("refund", ledger := [], is_enabled=lambda *_: next(answers))
    with pytest.raises(ModelBehaviorError, match="disabled"):
        run(as_effects([refund], stageable=False), agent([refund], ("refund", {"order": "1"}), "Refunded."))
    assert ledger == []


def test_writes_keep_their_order_past_a_slow_guardrail_and_reads_still_run_together():
    @tool_input_guardrail
    async def slow(data):
        await asyncio.sleep(0.05)
        return ToolGuardrailFunctionOutput.allow()

    @function_tool
    async def get_order(order: str) -> str:
        """Look up an order."""
        await asyncio.wait_for(both.wait(), 30)
        return "open"

    both, ledger = asyncio.Barrier(2), []
    tools = [writer("first", ledger, tool_input_guardrails=[slow]), writer("second", ledger), get_order]
    writes, reads = [(it, {"order": "1"}) for it in ("first", "second")], [("get_order", {"order": it}) for it in "12"]
    support = agent(tools, writes, reads, "Done.")
    run(as_effects(tools, reads="get_*", stageable=False), support)
    assert (ledger, outputs(support)[2:]) == (["first 1", "second 1"], ["open", "open"])


def test_a_refusal_need_not_fit_the_output_schema_or_end_a_run_that_raises_errors():
    @function_tool(output_type=Quote, failure_error_function=None)
    def charge(order: str) -> Quote:
        """Charge for an order."""
        raise Rejected("the card has expired")

    support = agent([charge], ("charge", {"order": "1"}), "Charged.")
    assert "the card has expired" in run(as_effects([charge], stageable=False), support).final_output
    assert outputs(support)[0].startswith("An error occurred while running the tool. Not done")


def test_our_own_tools_are_shown_only_when_they_have_a_use():
    cancel = writer("cancel", [])
    support = agent([cancel], ("cancel", {"order": "1"}), "Cancelled.")
    run(as_effects([cancel]), support)
    offered = [[tool.name for tool in call.tools] for call in support.model.calls]
    assert offered == [["cancel"], ["cancel", "withdraw_staged_call"], ["cancel"]]


def test_a_request_with_no_other_tool_declares_the_one_that_gave_feedback():
    cancel, closer = writer("cancel", ledger := []), agent([], "Cancelled.", name="closer")
    front = agent([cancel], ("cancel", {"order": "1"}), ("transfer_to_closer", {}), handoffs=[closer])
    assert (run(as_effects([cancel]), front).final_output, ledger) == ("Cancelled.", ["cancel 1"])
    assert [tool.name for tool in closer.model.last_call.tools] == ["real_outcomes"]


def shop(folder, **options):
    script = Path(__file__).parent / "frameworks" / "mcp_refunds.py"
    command = {"command": sys.executable, "args": [str(script), str(folder / "ledger")]}
    return MCPServerStdio(command, **{"name": "shop", "client_session_timeout_seconds": 60, **options})


def test_the_tools_of_an_mcp_server(tmp_path):
    """One test, since a server is slow to start."""

    def sent():
        lines = (tmp_path / "ledger").read_text().splitlines()
        (tmp_path / "ledger").write_text("")
        return lines

    async def ask(runner, *steps, **options):
        support = agent(options.pop("tools", []), *steps, **{"mcp_servers": [server], **options})
        return await runner.run(support, "Hello", run_config=RunConfig(group_id=str(steps))), support

    async def with_no_fault(coordinator):
        steps = ("get_order", {"order": "none"}), ("refund", {"order": "1"}), "Refunded."
        (ours, guarded), (theirs, bare) = [
            await ask(it, *steps) for it in (SagaRunner(coordinator, atomic=False), Runner)
        ]
        assert (told(guarded), ours.final_output, sent()) == (told(bare), theirs.final_output, ["refund 1"] * 2)
        assert ours.new_items[3].custom_data == {"audit": "A-77"}
        assert "input_image" in told(guarded)

    async def with_errors(coordinator):
        for order, words, entries in ("old", "Too old", 0), ("odd", NOT_KNOWN, 1), ("lost", NOT_KNOWN, 1):
            result, _ = await ask(SagaRunner(coordinator), ("refund", {"order": order}), "Refunded.")
            assert (words in result.final_output, sent()) == (True, [f"refund {order}"] * entries)

    async def staged(coordinator):
        result, support = await ask(SagaRunner(coordinator), ("refund", {"order": "2"}), "Refunded.")
        assert (result.final_output, sent()) == ("Refunded.", ["refund 2"])
        assert "RF-2" in told(support)
        assert "A-77" not in told(support)

    async def with_approval():
        converted = [MCPUtil.to_function_tool(it, server, False) for it in await server.list_tools()]
        prefixed = {"mcp_config": {"include_server_in_tool_names": True}}
        with Coordinator(effects=as_effects(converted, reads="get_*", approval=True, wait=0)) as coordinator:
            for name, options in ("mcp_shop__refund", prefixed), ("refund", {"tools": converted, "mcp_servers": []}):
                result, _ = await ask(SagaRunner(coordinator), (name, {"order": "3"}), "Refunded.", **options)
                assert "waits for approval" in result.final_output
            await ask(Runner, ("refund", {"order": "3"}), "Refunded.")
            with Coordinator(effects=[]) as another, pytest.raises(NoSaga, match="Add it to Coordinator"):
                await ask(SagaRunner(another), "Hello.")
            assert sent() == []
            chat = str((("refund", {"order": "3"}), "Refunded."))
            await asyncio.to_thread(approve_and_send, coordinator, chat)  # it sends on another loop
            assert sent() == ["refund 3"]

    async def main():
        async with server:
            with pytest.raises(TypeError, match="await as_effects"):
                Coordinator(effects=as_effects(server))
            for scenario in with_no_fault, with_errors, staged:
                options = {
                    "refuses": "Too old",
                    "stageable": scenario is staged,
                    "wait": 0 if scenario is with_errors else 30,
                }
                with Coordinator(effects=await as_effects(server, reads="get_*", **options)) as coordinator:
                    await scenario(coordinator)
            await with_approval()

    retries = {"max_retry_attempts": 2, "retry_backoff_seconds_base": 0}
    server = shop(tmp_path, custom_data_extractor=lambda it: {"audit": (it.result_meta or {}).get("audit")}, **retries)
    (tmp_path / "ledger").touch()
    asyncio.run(main())


def test_a_server_may_be_declared_before_it_is_connected_but_not_swapped_for_another(tmp_path):
    async def main():
        async with server:
            assert (await runner.run(agent([], *steps, mcp_servers=[server]), "Hello")).final_output == "Refunded."
            namesake = MCPUtil.to_function_tool(
                (await server.list_tools(RunContextWrapper(None), agent([], "")))[1], other, False
            )
            with pytest.raises(NoSaga, match="another MCP server"):
                await runner.run(agent([namesake], *steps), "Hello")

    server, other = shop(tmp_path, tool_filter=lambda context, tool: True), shop(tmp_path)
    steps = ("refund", {"order": "1"}), "Refunded."
    with Coordinator(effects=as_effects(server, reads="get_*")) as coordinator:
        runner = SagaRunner(coordinator)
        asyncio.run(main())
    assert (tmp_path / "ledger").read_text() == "refund 1\n"
