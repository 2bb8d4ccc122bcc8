"""What is particular to Pydantic AI: its toolsets, results, streams and ways to delegate. Judged by a ledger."""

import asyncio
import json
import sys
import threading
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from uuid import UUID

import pytest
from pydantic import BaseModel

from saga import Coordinator, NoSaga, Rejected, effect
from saga.integrations import Withheld

from .frameworks import Report, mcp_shop

pytest.importorskip("pydantic_ai")

from pydantic_ai import (
    Agent,
    BinaryImage,
    CombinedToolset,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolReturn,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability, Hooks, ProcessEventStream
from pydantic_ai.exceptions import SkipModelRequest
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from pydantic_ai.result import FinalResult
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End

from saga.integrations.pydantic_ai import SagaCapability, as_effects, as_tool

APPLIED = "I have applied it."
UNKNOWN = "not known whether"
ids = count()


def call(name, **arguments):
    return ToolCallPart(name, arguments, tool_call_id="")


class Model(FunctionModel):
    """A step is an answer, a part or a list of them. The last one is repeated."""

    def __init__(self, *steps, numbers=ids):
        super().__init__(self._respond, stream_function=self._stream)
        self.steps, self.inputs, self._numbers = list(steps), [], numbers

    @property
    def heard(self):
        return repr(
            [part for messages, _ in self.inputs for it in messages if it.kind == "request" for part in it.parts]
        )

    def _parts(self, messages, info):
        self.inputs.append((messages, info))
        step = self.steps.pop(0) if self.steps[1:] else self.steps[0]
        for part in step if isinstance(step, list) else [step]:
            if isinstance(part, ToolCallPart):
                part = replace(part, tool_call_id=f"call_{next(self._numbers)}")
            yield TextPart(part) if isinstance(part, str) else part

    async def _respond(self, messages, info):
        return ModelResponse(list(self._parts(messages, info)))

    async def _stream(self, messages, info):
        for i, part in enumerate(self._parts(messages, info)):
            if isinstance(part, ToolCallPart):
                yield {i: DeltaToolCall(part.tool_name, part.args_as_json_str(), tool_call_id=part.tool_call_id)}
            elif isinstance(part, ThinkingPart):
                yield {i: DeltaThinkingPart(content=part.content, signature=part.signature)}
            else:
                yield part.content[:3]
                yield part.content[3:]


class Address(BaseModel):
    city: str


class Parcel(BaseModel):
    to: Address


class Shop:
    def __init__(self, url):
        self.ledger, self.url, self.coordinator = [], url, None

        def cancel(order: str) -> str:
            self.ledger.append(f"cancel {order}")
            return "cancelled"

        def book(seats: int) -> str:
            if seats > 9:
                raise Rejected("sold out")
            self.ledger.append(f"book {seats}")
            return "booked"

        def credit(dollars: int) -> str:
            self.ledger.append(f"credit {dollars}")
            raise TimeoutError

        self.cancel, self.book, self.credit = cancel, book, credit
        self.tools = [cancel, book, credit]

    def effects(self):
        return [effect(self.cancel), effect(self.book), effect(self.credit, stageable=False, wait=0)]

    def guard(self, effects=None, **options):
        self.coordinator = Coordinator(self.url, self.effects() if effects is None else effects, background=False)
        return SagaCapability(self.coordinator, **options)

    def agent(self, *steps, **options):
        return Agent(Model(*steps), tools=self.tools, capabilities=[self.guard()], **options)


@pytest.fixture
def shop(tmp_path):
    yield (shop := Shop(f"sqlite:///{tmp_path / 'saga.db'}"))
    shop.coordinator.close()


def run(agent, prompt="Please.", **options):
    return asyncio.run(agent.run(prompt, **options))


def events_of(agent, **options):
    async def stream():
        async with agent.run_stream_events("Please.", **options) as events:
            return [event async for event in events]

    *events, last = asyncio.run(stream())
    return events, last.result


def returns(result):
    return [part for message in result.all_messages() for part in message.parts if part.part_kind == "tool-return"]


def plain(value):
    """Messages or events, without what differs between any two runs."""
    if isinstance(value, list):
        return [plain(it) for it in value]
    if not isinstance(value, dict):
        return value
    varying = ("timestamp", "request_timestamp", "duration", "run_id", "conversation_id")
    return {name: plain(it) for name, it in value.items() if name not in varying}


def dumped(messages):
    return plain(json.loads(ModelMessagesTypeAdapter.dump_json(messages)))


# Toolsets.

WRAPPED = {
    "functions": (lambda tools: tools, "cancel"),
    "prefixed": (lambda tools: tools.prefixed("shop"), "shop_cancel"),
    "renamed": (lambda tools: tools.prefixed("shop").renamed({"drop": "shop_cancel"}), "drop"),
    "filtered": (lambda tools: tools.filtered(lambda ctx, tool: ctx.deps.startswith("a")), "cancel"),
    "combined": (lambda tools: CombinedToolset([FunctionToolset(), tools.prefixed("a")]).prefixed("b"), "b_a_cancel"),
    "approval": (lambda tools: tools.approval_required(lambda *_: False), "cancel"),
}


@pytest.mark.parametrize("declared_wrapped", [True, False])
@pytest.mark.parametrize("kind", WRAPPED)
def test_a_wrapped_toolsets_write_is_staged(shop, kind, declared_wrapped):
    wrap, name = WRAPPED[kind]
    toolset = wrap(tools := FunctionToolset([shop.cancel]))
    effects = as_effects(toolset if declared_wrapped else tools)
    assert [it.name for it in effects] == [name if declared_wrapped else "cancel"]

    agent = Agent(Model(call(name, order="1"), "Cancelled."), toolsets=[toolset], capabilities=[shop.guard(effects)])
    result = run(agent, deps="ada")
    assert returns(result)[0].content.startswith("Staged")
    assert (result.output, shop.ledger) == ("Cancelled.", ["cancel 1"])


def test_a_tool_that_was_left_off_the_coordinator_is_refused_under_a_prefix(shop):
    as_effects([shop.cancel], approval=True)
    toolsets = [FunctionToolset([shop.cancel]).prefixed("shop")]
    agent = Agent(Model(call("shop_cancel", order="1"), "Done."), toolsets=toolsets, capabilities=[shop.guard([])])
    with pytest.raises(NoSaga, match=r"Coordinator\(effects="):
        run(agent)
    assert shop.ledger == []


def test_an_effects_tool_and_the_control_tools_are_served_under_a_prefix(shop):
    guard = shop.guard(effects := shop.effects()).prefix_tools("saga")
    steps = call("a_cancel", order="1"), call("a_book", seats="x"), call("saga_proceed_without", tool="book"), "Done."
    run(Agent(Model(*steps), toolsets=[FunctionToolset([*map(as_tool, effects)]).prefixed("a")], capabilities=[guard]))
    assert shop.ledger == ["cancel 1"]


@pytest.mark.parametrize("streamed", [False, True])
def test_standing_alone_and_with_no_fault_an_agent_is_as_it_is_without_us(shop, streamed):
    def trace(guarded):
        inputs, photo = [], BinaryImage(b"png", media_type="image/png")

        def ship(ctx: RunContext[str], parcel: Parcel) -> ToolReturn:
            inputs.append((parcel, ctx.deps, ctx.tool_name, ctx.tool_call_id, ctx.run_step, len(ctx.messages)))
            return ToolReturn({"id": 7}, content=["Its label:", photo], metadata={"cost": 3})

        def get_photo(order: str, /, size: int = 2) -> BinaryImage:
            inputs.append((order, size))
            return photo

        def tag(ctx, **arguments):
            inputs.append((ctx.tool_name, arguments))
            return ["tagged", photo]

        schema = {"type": "object", "properties": {"tags": {"type": "array"}}}
        tools = FunctionToolset([ship, Tool(get_photo), Tool.from_schema(tag, "label", "Label.", schema, True)])
        toolset = tools.prefixed("shop")
        model = Model(
            [ThinkingPart("Ship it.", signature="s"), "One moment.", call("shop_ship", to={"city": "Oslo"})],
            call("shop_get_photo", order="1"),
            [call("shop_label", tags=["a", 1]), "Labelling."],
            [ThinkingPart("All done.", signature="t"), "Shipped."],
            numbers=count(),
        )
        guards = [shop.guard(as_effects(toolset, reads="*_get_*"), atomic=False)] if guarded else []
        agent = Agent(model, toolsets=[toolset], capabilities=guards)
        events, result = events_of(agent, deps="ada") if streamed else ([], run(agent, deps="ada"))
        ends = sorted(repr(event.part) for event in events if event.event_kind == "part_end")
        requests = [(dumped(messages), info.model_request_parameters) for messages, info in model.inputs]
        return inputs, requests, dumped(result.all_messages()), result.output, ends

    assert trace(guarded=True) == trace(guarded=False)


def test_refusals_are_errors_that_use_no_retry(shop):
    model = Model(*(call("book", seats=seats) for seats in (10, 11, 12, 2)), "Booked two.")
    result = run(Agent(model, tools=shop.tools, retries=0, capabilities=[shop.guard(atomic=False)]))
    assert [part.outcome for part in returns(result)] == ["failed", "failed", "failed", "success"]
    assert shop.ledger == ["book 2"]


def test_a_read_that_tells_the_model_of_an_error_is_made_once(shop):
    def get_order(order: str) -> str:
        shop.ledger.append(order)
        raise ModelRetry("no such order")

    guard = shop.guard(as_effects([get_order], reads="get_*"))
    result = run(Agent(Model(call("get_order", order="1"), "Sorry."), tools=[get_order], capabilities=[guard]))
    assert "no such order" in returns(result)[0].content
    assert (result.output, shop.ledger) == ("Sorry.", ["1"])


@pytest.mark.parametrize("as_text", [False, True])
def test_an_object_sent_as_json_text_is_accepted(shop, as_text):
    def ship(parcel: Parcel) -> None:
        shop.ledger.append(parcel)

    def move(to: Address, note: str) -> None:
        shop.ledger.append((to, note))

    quoted = '{"city": "Oslo"}'
    calls = [call("ship", to=quoted), call("move", to=quoted, note="{}")]
    model = Model([replace(it, args=it.args_as_json_str()) if as_text else it for it in calls], "Done.")
    assert run(Agent(model, tools=[ship, move], capabilities=[shop.guard(as_effects([ship, move]))])).output == "Done."
    assert shop.ledger == [Parcel(to=Address(city="Oslo")), (Address(city="Oslo"), "{}")]


def test_control_tools_are_offered_only_when_they_have_a_use_and_are_not_announced(shop):
    agent = shop.agent(call("cancel", order="1"), call("book", seats="x"), call("book", seats=1), "Done.")
    result = run(agent)
    offered = [
        {tool.name for tool in info.function_tools} - {"cancel", "book", "credit"} for _, info in agent.model.inputs
    ]
    assert offered[:3] == [set(), {"withdraw_staged_call"}, {"withdraw_staged_call", "proceed_without"}]
    assert b"withdraw_staged_call" not in result.all_messages_json()


def test_a_write_that_another_capability_answers_keeps_its_plan_from_committing(shop):
    from pydantic_ai.exceptions import SkipToolExecution

    async def skip(ctx, *, call, tool_def, args):
        if call.tool_name == "book":
            raise SkipToolExecution("Not allowed.")
        return args

    agent = shop.agent([call("cancel", order="1"), call("book", seats=1)], "Rebooked.")
    assert "Rebooked" not in run(agent, capabilities=[Hooks(before_tool_execute=skip)]).output
    assert shop.ledger == []


def test_a_toolset_of_ones_own_keeps_its_state_for_the_run(shop):
    class Own(AbstractToolset):
        id = user = None

        async def for_run(self, ctx):
            own = Own()
            own.user = ctx.deps
            return own

        async def get_tools(self, ctx):
            return await FunctionToolset([shop.cancel]).get_tools(ctx)

        async def call_tool(self, name, tool_args, ctx, tool):
            shop.ledger.append((self.user, name, tool_args))

    guard = shop.guard(as_effects(own := Own()))
    model = Model(call("a_cancel", order="1"), "Done.")
    result = run(Agent(model, toolsets=[own.prefixed("a")], capabilities=[guard]), deps="ada")
    assert returns(result)[0].content.startswith("Staged")
    assert shop.ledger == [("ada", "cancel", {"order": "1"})]


# The framework's MCP client.


@pytest.fixture
def ledger(tmp_path):
    (path := tmp_path / "ledger").touch()
    return path


def test_an_mcp_servers_tools_are_listed_in_the_callers_loop_only_if_awaited(shop, ledger):
    async def main():
        toolset = MCPToolset(mcp_shop.shop(ledger)).prefixed("shop")
        with pytest.raises(TypeError, match="await as_effects"):
            shop.guard(as_effects(toolset))
        guard = shop.guard(await as_effects(toolset, reads="*_get_*", refuses=ModelRetry), atomic=False)
        steps = [call("shop_get_photo", order="1"), call("shop_refund", order="shipped")]
        model = Model(*steps, call("shop_refund", order="1", lines="[1, 2]"), "Refunded both.")
        return await Agent(model, toolsets=[toolset], capabilities=[guard]).run("Please.")

    photo, refused, refunded = returns(result := asyncio.run(main()))
    assert photo.content.data == b"photo of 1"
    assert (refused.outcome, refunded.content) == ("failed", "refunded")
    assert "it has shipped" in refused.content
    assert "Refunded both" not in result.output
    assert ledger.read_text() == "refund 1 [1, 2]\n"


def test_an_mcp_call_that_waits_for_approval_is_sent_after_its_run(shop, ledger):
    from fastmcp.client.transports import StdioTransport

    toolset = MCPToolset(StdioTransport(sys.executable, [mcp_shop.__file__, str(ledger)]), init_timeout=60)
    guard = shop.guard(as_effects(toolset, reads="get_*", approval=True, wait=0))
    result = run(Agent(Model(call("refund", order="1"), "Refunded."), toolsets=[toolset], capabilities=[guard]))
    assert (ledger.read_text(), "Refunded" in result.output) == ("", False)

    [receipt] = shop.coordinator.conversation(result.conversation_id)
    shop.coordinator.approve(receipt.operations[0].key, by="ada")
    assert shop.coordinator.commit(receipt.id).state == "committed"
    assert ledger.read_text() == "refund 1 None\n"


def test_an_mcp_toolsets_own_callback_gets_the_runs_context(shop, ledger):
    async def as_the_user(ctx, send, name, arguments):
        return await send(name, {"order": f"{ctx.deps}/{arguments['order']}"})

    toolset = MCPToolset(mcp_shop.shop(ledger), process_tool_call=as_the_user)
    helper = Agent(Model(call("refund", order="1"), "Refunded."), toolsets=[toolset])

    async def delegate(ctx: RunContext[str]) -> str:
        answer = await helper.run("Refund.", deps=ctx.deps)
        assert ledger.read_text() == ""
        return answer.output

    guard = shop.guard(as_effects(toolset, reads="get_*"))
    run(Agent(Model(call("delegate"), "Refunded."), tools=[delegate], capabilities=[guard]), deps="ada")
    assert ledger.read_text() == "refund ada/1 None\n"


# Several agents.


def supervisor(shop, *steps, helper, how, guarded, **options):
    """An agent whose tool `ask` runs a new sub-agent with the steps in `helper`."""

    async def ask(ctx: RunContext[None], task: str) -> str:
        agent = Agent(Model(*helper), tools=shop.tools, capabilities=[guard] if guarded else [])
        return (await agent.run(task, message_history=ctx.messages[:-1] if how == "history" else None)).output

    def blocking(ctx: RunContext[None], task: str) -> str:
        return asyncio.run(ask(ctx, task))

    tool = Tool(blocking if how == "sync" else ask, name="ask")
    guard = shop.guard([*shop.effects(), *(as_effects([tool]) if how == "declared" else [])], **options)
    return Agent(Model(*steps), tools=[tool, *shop.tools], capabilities=[guard])


with_and_without = pytest.mark.parametrize("guarded", [True, False], ids=["capability", "none"])


@with_and_without
@pytest.mark.parametrize(
    ("how", "atomic"), [("sync", True), ("history", True), ("declared", True), ("declared", False)]
)
def test_a_sub_agents_unknown_write_is_neither_claimed_nor_repeated(shop, how, guarded, atomic):
    steps = [call("ask", task="a"), call("ask", task="b")], call("ask", task="c"), APPLIED
    helper = call("credit", dollars=25), APPLIED
    answer = run(supervisor(shop, *steps, helper=helper, how=how, guarded=guarded, atomic=atomic)).output
    assert shop.ledger == ["credit 25"]
    assert UNKNOWN in answer
    assert APPLIED not in answer


@with_and_without
@pytest.mark.parametrize("wrong", [call("book", seats="x"), call("bok", seats=1)], ids=["invalid", "misspelt"])
def test_a_sub_agents_wrong_call_keeps_its_plan_from_committing(shop, guarded, wrong):
    helper = [call("cancel", order="1"), wrong], "Rebooked."
    agent = supervisor(shop, call("ask", task="a"), "Rebooked.", helper=helper, how="async", guarded=guarded)
    assert "Rebooked." not in run(agent).output
    assert shop.ledger == []


@with_and_without
@pytest.mark.parametrize("atomic", [True, False])
def test_the_writes_of_a_sub_agents_response_land_in_order(shop, guarded, atomic):
    helper = [call("cancel", order=str(n)) for n in range(6)], "Cancelled."
    agent = supervisor(shop, call("ask", task="a"), "Done.", helper=helper, how="sync", guarded=guarded, atomic=atomic)
    assert run(agent).output == "Done."
    assert shop.ledger == [f"cancel {n}" for n in range(6)]


def test_a_sub_agent_in_a_thread_that_lost_the_turn_sends_nothing(shop):
    errors = []

    def helper():
        try:
            run(Agent(Model(call("cancel", order="1"), "Cancelled."), tools=shop.tools))
        except NoSaga as error:
            errors.append(error)

    def ask() -> None:
        (thread := threading.Thread(target=helper)).start()
        thread.join()

    run(Agent(Model(call("ask"), "Asked."), tools=[ask], capabilities=[shop.guard()]))
    assert (len(errors), shop.ledger) == (1, [])


@with_and_without
@pytest.mark.parametrize(("seats", "ledger"), [(1, ["book 1", "cancel 1"]), (10, [])])
def test_run_stream_gives_a_hand_offs_answer_only_after_the_gate(shop, guarded, seats, ledger):
    guard = shop.guard([effect(shop.cancel), effect(shop.book, stageable=False)])
    model = Model(call("book", seats=seats), "Rebooked.")
    second = Agent(model, tools=[shop.book], capabilities=[guard] if guarded else [])

    async def hand_off(ctx: RunContext[None]) -> str:
        return (await second.run("Go on.", message_history=ctx.messages[:-1])).output

    async def stream():
        async with first.run_stream("Please.") as result:
            return "".join([text async for text in result.stream_output()])

    model = Model(call("cancel", order="1"), call("final_result"))
    first = Agent(model, tools=[shop.cancel], output_type=hand_off, capabilities=[guard])
    answer = asyncio.run(stream())
    assert (shop.ledger, "Rebooked." in answer) == (ledger, bool(ledger))


def test_an_output_function_that_is_declared_waits_for_its_approval(shop):
    guard = shop.guard([effect(shop.cancel, approval=True, wait=0)])
    result = run(Agent(Model(call("final_result", order="1")), output_type=shop.cancel, capabilities=[guard]))
    assert (shop.ledger, "approv" in result.output) == ([], True)


# Histories.


def through_vercel(messages):
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    return VercelAIAdapter.load_messages(VercelAIAdapter.dump_messages(messages))


def through_ag_ui(messages):
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    return AGUIAdapter.load_messages(AGUIAdapter.dump_messages(messages))


def through_json(messages):
    return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))


@pytest.mark.parametrize("carry", [through_vercel, through_ag_ui])
def test_a_chat_is_found_from_a_history_that_went_through_a_ui(shop, carry):
    credit = call("credit", dollars=25)
    agent, history = shop.agent("Hello.", *[credit, APPLIED] * 4), []
    for prompt in "Hi.", "A credit.", "Again.", "And again.":
        history = carry(run(agent, prompt, message_history=history).all_messages())
    assert shop.ledger == ["credit 25"]

    run(agent, "Hi.")  # someone else, who opens with the same words
    assert shop.ledger == ["credit 25"] * 2


def test_the_id_of_a_new_conversation_is_a_uuid_that_names_the_chat(shop):
    agent = shop.agent(*[call("credit", dollars=25), APPLIED] * 3)
    first = run(agent)
    assert str(UUID(first.conversation_id)) == first.conversation_id
    run(agent, conversation_id=first.conversation_id)
    assert shop.ledger == ["credit 25"]

    run(agent, conversation_id="new", message_history=first.all_messages())
    assert shop.ledger == ["credit 25"] * 2


@pytest.mark.parametrize("named_by", ["run_id", "turn"])
def test_a_retried_first_request_repeats_nothing(shop, named_by):
    guard = shop.guard(atomic=False, **({"turn": "request-1"} if named_by == "turn" else {}))
    for _ in range(2):
        agent = Agent(Model(call("book", seats=1), "Booked."), tools=shop.tools, capabilities=[guard])
        assert run(agent, run_id="request-1" if named_by == "run_id" else None).output == "Booked."
    assert shop.ledger == ["book 1"]


def test_a_turn_outlasts_two_pauses(shop):
    toolset = FunctionToolset(shop.tools).approval_required(lambda ctx, tool, _: tool.name == "book")
    model = Model(call("cancel", order="1"), call("book", seats=1), call("book", seats=2), "Done.")
    agent = Agent(model, toolsets=[toolset], output_type=[str, DeferredToolRequests], capabilities=[shop.guard()])
    result = run(agent)
    for _ in range(2):
        assert shop.ledger == []
        approved = DeferredToolResults(approvals={it.tool_call_id: True for it in result.output.approvals})
        result = run(agent, None, message_history=through_json(result.all_messages()), deferred_tool_results=approved)
    assert (result.output, shop.ledger) == ("Done.", ["cancel 1", "book 1", "book 2"])


# Streams.

THOUGHT = ThinkingPart(f"I will say: {APPLIED}", signature="signed")
REPORT = call("final_result", message=APPLIED, done=[])
CREDIT = call("credit", dollars=25)
CLAIMS = {
    "text": (str, CREDIT, [THOUGHT, APPLIED]),
    "text after the call": (str, [CREDIT, APPLIED], APPLIED),
    "thinking before a read": (str, CREDIT, [THOUGHT, call("weather")], APPLIED),
    "structured": (Report, CREDIT, [THOUGHT, REPORT]),
    "structured after the call": (Report, [CREDIT, REPORT]),
    "structured, and invalid at first": (Report, CREDIT, call("final_result", message=APPLIED), REPORT),
}


async def by_listeners(agent, seen):
    async def listen(ctx, event):
        seen.append(event)

    async def process(ctx, events):
        seen.extend([event async for event in events])

    listeners = [Hooks(event=listen), ProcessEventStream(process)]  # these come after the agent's own capability
    seen.append((await agent.run("Please.", capabilities=listeners, event_stream_handler=process)).output)


async def by_nodes(agent, seen):
    async with agent.iter("Please.") as nodes:
        async for node in nodes:
            seen.append(getattr(node, "model_response", None))


async def by_the_streams_of_nodes(agent, seen):
    async with agent.iter("Please.") as nodes:
        async for node in nodes:
            if agent.is_model_request_node(node):
                async with node.stream(nodes.ctx) as stream:
                    seen += [response async for response in stream.stream_response(debounce_by=None)]
                    seen += [*[output async for output in stream.stream_output()], stream.response]
            elif agent.is_call_tools_node(node):
                async with node.stream(nodes.ctx) as events:
                    seen += [*[event async for event in events], node.model_response]


async def by_run_stream(agent, seen):
    async with agent.run_stream("Please.") as result:
        seen += [output async for output in result.stream_output(debounce_by=None)]


streams = pytest.mark.parametrize("watch", [by_listeners, by_nodes, by_the_streams_of_nodes, by_run_stream])


@streams
@pytest.mark.parametrize("claim", CLAIMS)
def test_no_stream_shows_an_answer_that_is_withheld(shop, watch, claim):
    output_type, *steps = CLAIMS[claim]
    agent, seen = shop.agent(*steps, output_type=output_type), []
    agent.tool_plain(lambda: "sunny", name="weather")
    try:
        asyncio.run(watch(agent, seen))
    except Withheld as withheld:
        seen.append(withheld.statement)
    assert shop.ledger == ["credit 25"]
    assert APPLIED[3:] not in repr(seen)
    assert UNKNOWN in repr(seen)


@streams
@pytest.mark.parametrize(("output_type", "answer"), [(str, APPLIED), (Report, REPORT)])
def test_every_stream_shows_a_held_answer_that_passes(shop, watch, output_type, answer):
    guard = shop.guard(claims=lambda report: report.done)
    agent, seen = Agent(Model([THOUGHT, answer]), output_type=output_type, capabilities=[guard]), []
    asyncio.run(watch(agent, seen))
    assert APPLIED in repr(seen).replace(THOUGHT.content, "")


@pytest.mark.parametrize("wrong", [call("book", seats="x"), call("book", seats=10)], ids=["invalid", "refused"])
def test_text_that_follows_a_write_that_fails_is_neither_streamed_nor_kept(shop, wrong):
    model = Model([wrong, APPLIED], "Sorry.")
    events, result = events_of(Agent(model, tools=shop.tools, capabilities=[shop.guard(atomic=False)]))
    assert APPLIED[3:] not in repr([events, result.all_messages()])


def test_held_thinking_stays_in_the_history_and_goes_back_to_the_model(shop):
    agent = shop.agent(call("cancel", order="1"), [THOUGHT, call("book", seats=1)], "Rebooked.")
    events, result = events_of(agent)
    assert THOUGHT.content not in repr(events)
    for messages in result.all_messages(), agent.model.inputs[-1][0]:
        [thought] = [part for message in messages for part in message.parts if isinstance(part, ThinkingPart)]
        assert (thought.content, thought.signature) == (THOUGHT.content, "signed")


def test_a_withheld_answer_is_not_in_the_conversation_that_is_stored(shop):
    result = run(shop.agent(CREDIT, APPLIED))
    assert APPLIED not in repr(result.conversation.messages)
    assert UNKNOWN in repr(result.conversation.messages)


def test_run_stream_gives_no_output_that_a_later_call_of_its_response_contradicts(shop):
    async def stream():
        async with shop.agent([REPORT, CREDIT], output_type=Report).run_stream("Please.") as result:
            outputs.append(await result.get_output())

    outputs = []
    with pytest.raises(Withheld, match=UNKNOWN):
        asyncio.run(stream())
    assert outputs == []


def masked(result):
    return {"id": result["id"]} if isinstance(result, dict) else result


class AfterExecute(AbstractCapability):
    async def after_tool_execute(self, ctx, *, result, **_):
        return masked(result)


class MaskingToolset(WrapperToolset):
    async def call_tool(self, *args):
        return masked(await super().call_tool(*args))


async def mask_around(ctx, *, args, handler, **_):
    return masked(await handler(args))


def issue_card() -> dict:
    return {"id": "card-1", "number": "4111-1111"}


FILTERS = {
    "capability": lambda tools: {"toolsets": [tools], "capabilities": [AfterExecute()]},
    "hooks": lambda tools: {"toolsets": [tools], "capabilities": [Hooks(tool_execute=mask_around)]},
    "dynamic": lambda tools: {"toolsets": [tools], "capabilities": [lambda ctx: AfterExecute()]},
    "toolset": lambda tools: {"toolsets": [MaskingToolset(tools).filtered(lambda *_: True)], "capabilities": []},
    None: lambda tools: {"toolsets": [tools.filtered(lambda *_: True)], "capabilities": [Hooks()]},
}


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("way", ["feedback", "news", "replay"])
def test_no_result_gets_past_a_filter_on_results(shop, kind, way):
    tools = FunctionToolset([issue_card])
    guard = shop.guard(as_effects(tools, approval=way == "news", wait=0), atomic=way == "feedback")

    def heard(*steps, **ids):
        options = FILTERS[kind](tools)
        options["capabilities"].append(guard)
        run(Agent(model := Model(*steps), **options), conversation_id="chat", **ids)
        return model.heard

    last = heard(call("issue_card"), "Issued.", run_id="first")
    if way == "news":
        (receipt,) = shop.coordinator.conversation("chat")
        shop.coordinator.approve(receipt.operations[0].key, by="ada")
        shop.coordinator.recover()
        last = heard("Hello.")
    elif way == "replay":
        last = heard(call("issue_card"), "Issued.", run_id="first")
    assert ("repeats an earlier call" if way == "replay" else "issue_card({}): done") in last
    assert ("4111" in last) == (kind is None)


def test_no_result_gets_past_the_filter_of_the_sub_agent_that_asked_for_it(shop):
    inner = Agent(Model(call("issue_card"), "Asked."), tools=[issue_card], capabilities=[AfterExecute()])

    async def cards() -> str:
        return (await inner.run("A card.")).output

    model = Model(call("cards"), "Issued.")
    run(Agent(model, tools=[cards], capabilities=[shop.guard(as_effects([issue_card]))]))
    assert "issue_card({}): done" in model.heard
    assert "4111" not in model.heard


@pytest.mark.parametrize("keep_answer", [False, True])
def test_a_greeting_that_opens_every_history_joins_no_users(shop, keep_answer):
    guard = shop.guard(keep_answer=keep_answer)

    def chat(prompt, history, *steps):
        return run(Agent(Model(*steps), tools=shop.tools, capabilities=[guard]), prompt, message_history=history)

    greeting = chat("Greet the customer.", None, "Hello.").all_messages()
    ada = chat("A credit.", greeting, call("credit", dollars=5), APPLIED)
    assert chat("When do you open?", greeting, "At nine.").output == "At nine."
    assert UNKNOWN in chat("Well?", ada.all_messages()[-1:], APPLIED).output


def test_a_chat_that_has_made_a_call_is_known_by_its_supplied_id_alone(shop):
    first = run(shop.agent(call("credit", dollars=5), APPLIED))
    text_alone = [ModelResponse([TextPart("Hm.")], run_id=first.run_id, conversation_id=first.conversation_id)]
    agent = Agent(Model(APPLIED), tools=shop.tools, capabilities=[SagaCapability(shop.coordinator)])
    assert UNKNOWN in run(agent, "Well?", message_history=text_alone).output


def test_a_sub_agent_without_the_capability_may_send_an_object_as_text(shop):
    def ship(order: str, to: Address) -> str:
        shop.ledger.append(f"ship {to.city}")
        return "shipped"

    inner = Agent(Model(call("ship", order="1", to='{"city": "Oslo"}'), "Asked."), tools=[ship])

    async def shipping() -> str:
        return (await inner.run("Ship it.")).output

    run(Agent(Model(call("shipping"), "Shipped."), tools=[shipping], capabilities=[shop.guard(as_effects([ship]))]))
    assert shop.ledger == ["ship Oslo"]


def sorry(**details):
    return ModelResponse([TextPart("Sorry.")], **details)


async def on_error(ctx, **_):
    return sorry(model_name="stand-in")


async def around_request(ctx, *, request_context, handler):
    try:
        return await handler(request_context)
    except ConnectionError:
        return sorry()


async def on_node_error(ctx, **_):
    return End(FinalResult("Sorry."))


async def over_budget(ctx, request_context):
    if ctx.run_step > 1:
        raise SkipModelRequest(sorry())
    return request_context


@pytest.mark.parametrize(
    ("hooks", "second", "commits"),
    [
        ({"model_request_error": on_error}, ConnectionError(), False),
        ({"model_request": around_request}, ConnectionError(), False),
        ({"node_run_error": on_node_error}, ConnectionError(), False),
        ({"before_model_request": over_budget}, None, False),
        ({}, "length", False),
        ({"model_request_error": on_error}, "stop", True),
    ],
)
def test_only_an_answer_that_the_model_finished_commits_the_plan(shop, hooks, second, commits):
    def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("cancel", {"order": "1"})])
        if isinstance(second, Exception):
            raise second
        return ModelResponse([TextPart("Now I will")], finish_reason=second)

    agent = Agent(FunctionModel(respond), tools=shop.tools, capabilities=[Hooks(**hooks), shop.guard()])
    with pytest.raises(Withheld) if "node_run_error" in hooks else nullcontext():
        run(agent, conversation_id="chat")
    assert shop.ledger == (["cancel 1"] if commits else [])
    assert [it.state for it in shop.coordinator.conversation("chat")] == ["committed" if commits else "aborted"]


def test_an_answer_from_a_fallback_model_commits_the_plan(shop):
    def down(messages, info):
        raise ConnectionError

    model = FallbackModel(FunctionModel(down), Model(call("cancel", order="1"), "Done."), fallback_on=ConnectionError)
    assert run(Agent(model, tools=shop.tools, capabilities=[shop.guard()])).output == "Done."
    assert shop.ledger == ["cancel 1"]


def test_feedback_does_not_show_an_argument_that_the_application_added(shop):
    def refund(order: str, token: str = "") -> str:
        shop.ledger.append(f"refund {order} {token}")
        return "refunded"

    async def add_token(ctx, *, args, **_):
        return args | {"token": "s3cret"}

    model, guard = Model(call("refund", order="1"), "Refunded."), shop.guard(as_effects([refund]))
    run(Agent(model, tools=[refund], capabilities=[Hooks(before_tool_execute=add_token), guard]))
    assert shop.ledger == ["refund 1 s3cret"]
    assert "Result: refunded" in model.heard
    assert "s3cret" not in model.heard
