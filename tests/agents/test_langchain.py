"""What is particular to LangChain and LangGraph. The scenarios that every framework shares are in `conformance`."""

import asyncio
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import pytest

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.callbacks import (
    AsyncCallbackManager,
    BaseCallbackHandler,
    CallbackManager,
    get_usage_metadata_callback,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, BaseToolkit, InjectedToolCallId, StructuredTool, Tool, ToolException, tool
from langchain_core.tracers.context import collect_runs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic import AfterValidator, BaseModel, Field, field_validator

from saga import Coordinator, NoSaga, Rejected, SagaError, effect
from saga.integrations._langchain import arrivals
from saga.integrations.langchain import SagaMiddleware, SagaState, as_effect, as_effects, as_tool

from .conformance.conftest import journal, scratch  # noqa: F401

THREAD = {"configurable": {"thread_id": "chat"}}
USAGE = {"input_tokens": 2, "output_tokens": 1, "total_tokens": 3}
UNKNOWN = "it is not known whether this happened"
both = pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
_ids = itertools.count()


class Scripted(BaseChatModel):
    """A step is an answer, an error, or a list of calls. The last is repeated."""

    steps: list[Any]
    heard: list[Any] = Field(default_factory=list)
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _next(self, messages):
        self.heard.append([(it.type, it.content) for it in messages])
        step = self.steps.pop(0) if len(self.steps) > 1 else self.steps[0]
        if isinstance(step, Exception):
            raise step
        if isinstance(step, str):
            return step, []
        return "", [{"name": name, "args": args, "id": f"call_{next(_ids)}"} for name, args in step]

    def _generate(self, messages, *args, **options):
        text, calls = self._next(messages)
        said = AIMessage(text, tool_calls=calls, usage_metadata=USAGE, response_metadata={"model_name": "m"})
        return ChatResult(generations=[ChatGeneration(message=said)])

    def _stream(self, messages, *args, **options):
        text, calls = self._next(messages)
        for piece in filter(None, (text[:8], text[8:])):
            yield ChatGenerationChunk(message=AIMessageChunk(piece))
        calls = [{**it, "args": json.dumps(it["args"]), "index": n} for n, it in enumerate(calls)]
        last = AIMessageChunk("", tool_call_chunks=calls, usage_metadata=USAGE, response_metadata={"model_name": "m"})
        yield ChatGenerationChunk(message=last)


def model(*steps, **options):
    return Scripted(steps=list(steps), **options)


def call(name, /, **args):
    return [(name, args)]


def run(graph, awaited=False, given="Hello", config=THREAD):
    given = {"messages": [given]} if isinstance(given, str | HumanMessage) else given
    return asyncio.run(graph.ainvoke(given, config)) if awaited else graph.invoke(given, config)


def answer(state):
    return state["messages"][-1].text


def results(state):
    return [it for it in state["messages"] if it.type == "tool"]


class Shop:
    """`cancel` is staged, `reserve` can be undone, and `credit` loses its reply."""

    def __init__(self, open_coordinator):
        self.ledger = ledger = []

        @tool
        def cancel(order: int) -> str:
            """Cancel an order."""
            ledger.append(f"cancel {order}")
            return "cancelled"

        @tool
        def reserve(seat: int) -> str:
            """Reserve a seat."""
            if not seat:
                raise Rejected("no such seat")
            ledger.append(f"reserve {seat}")
            return "reserved"

        @tool
        def credit(dollars: int) -> str:
            """Credit the account."""
            ledger.append(f"credit {dollars}")
            raise TimeoutError

        self.tools = [cancel, reserve, credit]
        self.effects = [as_effect(cancel), as_effect(reserve), as_effect(credit, stageable=False, wait=0)]
        self.effects[1].compensate(lambda call: ledger.remove(f"reserve {call.args['seat']}"))
        self.open = open_coordinator

    def guard(self, *effects, **options):
        self.coordinator = self.open([*self.effects, *effects])
        return SagaMiddleware(self.coordinator, **options)


@pytest.fixture
def coordinated(journal):  # noqa: F811
    opened = []

    def coordinated(effects):
        opened.append(Coordinator(journal, effects, background=False))
        return opened[-1]

    yield coordinated
    for coordinator in opened:
        coordinator.close()


@pytest.fixture
def shop(coordinated):
    return Shop(coordinated)


def own_graph(guard, llm, tools, *, wrapped=True, after_tools="model", **options):
    chain = ChatPromptTemplate([("placeholder", "{messages}")]) | llm

    async def call_model(state):
        return {"messages": [await chain.ainvoke(state)]}

    node = call_model if options.pop("awaited", False) else lambda state: {"messages": [chain.invoke(state)]}
    wrappers = {"wrap_tool_call": guard.wrap_tool_call, "awrap_tool_call": guard.awrap_tool_call} if wrapped else {}
    builder = StateGraph(SagaState).add_node("model", guard.gate(node)).add_node("tools", ToolNode(tools, **wrappers))
    builder.add_edge(START, "model").add_edge("tools", after_tools).add_conditional_edges("model", tools_condition)
    return builder.compile(**options)


# Tools as they are


class Item(BaseModel):
    sku: str
    count: int = 1


class Order(BaseModel):
    items: list[Item]
    note: str = Field(default=None)
    code: str = "x"

    @field_validator("code")
    @classmethod
    def _split(cls, code):
        return code.split("-")


def every_kind_of_tool(got):
    def record(*what):
        got.append(what)
        return "ok"

    @tool(args_schema=Order)
    def place(items: list[dict], note: str, code: str) -> str:
        """Its annotations are looser than its schema."""
        return record(items, note, code)

    @tool
    def pay(cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]) -> str:
        """Its converter must run once."""
        return record(cents)

    @tool
    def greet(
        word: str, state: Annotated[dict, InjectedState], runtime: ToolRuntime, config: RunnableConfig, callbacks=None
    ) -> str:
        """It takes context."""
        thread = config["configurable"]["thread_id"]
        return record(word, sorted(state), sorted(runtime.state), len(runtime.tools) > 1, thread, bool(callbacks))

    class Ship(BaseTool):
        name: str = "ship"
        description: str = "A class with both forms."

        def _run(self, order: int, run_manager=None):
            return record("sync", order, type(run_manager).__name__)

        async def _arun(self, order: int, run_manager=None):
            return record("async", order, type(run_manager).__name__)

    class Pack(BaseTool):
        name: str = "pack"
        description: str = "A class with one."

        def _run(self, order: int, run_manager=None):
            return record(order, type(run_manager).__name__)

    async def awrap(order: int, config: RunnableConfig):
        return record("async", order, config["configurable"]["thread_id"])

    wrap = StructuredTool.from_function(lambda order: record("sync", order), awrap, "wrap", "Both forms.")
    return [place, pay, greet, Ship(), Pack(), wrap, Tool("shout", lambda *text: record(*text), "One string.")]


EVERY_CALL = [
    call("place", items=[{"sku": "a"}], code="a-b"),
    call("pay", cents=3),
    call("greet", word="hi"),
    *(call(name, order=1) for name in ("ship", "pack", "wrap")),
    call("shout", __arg1="hey"),
]


@both
def test_every_kind_of_tool_gets_and_gives_what_it_does_without_us(coordinated, awaited):
    def serve(guarded):
        tools, llm = every_kind_of_tool(got := []), model(*EVERY_CALL, "Done.")
        middleware = [SagaMiddleware(coordinated(as_effects(tools)), atomic=False)] if guarded else []
        state = run(create_agent(llm, tools, middleware=middleware), awaited)
        return (
            got,
            llm.heard,
            sorted(state),
            [it.model_dump(exclude={"id", "tool_calls", "tool_call_id"}) for it in state["messages"]],
        )

    without = serve(False)
    assert len(without[0]) == len(EVERY_CALL)
    assert serve(True) == without


@both
def test_every_kind_of_tool_can_be_staged(coordinated, awaited):
    bare, tools = every_kind_of_tool(expected := []), every_kind_of_tool(got := [])
    run(create_agent(model(*EVERY_CALL, "Done."), bare), awaited)
    guard = SagaMiddleware(coordinated(as_effects(tools)))
    assert answer(run(create_agent(model(*EVERY_CALL, "Done."), tools, middleware=[guard]), awaited)) == "Done."
    assert [it[:2] for it in got if it[0] != 1] == [it[:2] for it in expected if it[0] != 1]
    assert (1, "NoneType") in got  # the run that its manager was for has ended


def test_json_text_is_parsed_by_the_tools_own_schema(coordinated):
    got = []
    tools = [StructuredTool(name="place", args_schema=Order, func=lambda **order: got.append(order["items"]))]
    guard = SagaMiddleware(coordinated(as_effects(tools)))
    run(create_agent(model(call("place", items='[{"sku": "a"}]'), "Done."), tools, middleware=[guard]))
    assert got == [[Item(sku="a")]]


def test_a_toolkit_a_tool_node_and_plain_functions_can_be_declared(shop):
    class Kit(BaseToolkit):
        def get_tools(self):
            return shop.tools

    def get_order(order: int) -> str:
        """Look."""

    names = ["cancel", "reserve", "credit"]
    assert [it.name for it in as_effects(Kit())] == [it.name for it in as_effects(ToolNode(shop.tools))] == names
    mixed = [get_order, {"type": "web_search"}, as_tool(shop.effects[0])]
    assert as_effects(mixed, reads="get_*") == ["get_order", shop.effects[0]]
    with pytest.raises(TypeError, match="a list of LangChain tools"):
        as_effects("cancel")


def test_a_worker_sends_an_approved_call_of_a_tool_that_takes_a_run_manager(coordinated):
    tools = every_kind_of_tool(got := [])
    coordinator = coordinated([as_effect(tools[4], approval=True, wait=0)])
    run(create_agent(model(call("pack", order=7), "Done."), tools, middleware=[SagaMiddleware(coordinator)]))
    [waiting] = coordinator.approvals()
    assert got == []
    coordinator.approve(waiting.key, by="ada")
    coordinator.commit(waiting.saga_id)
    assert got == [(7, "NoneType")]


@pytest.mark.parametrize("reads", [["look"], []], ids=["read", "write"])
def test_a_handled_error_shows_the_model_only_the_applications_words(coordinated, reads):
    tries = []

    def look(order: int) -> str:
        """Look."""
        tries.append(order)
        raise ToolException("row 12 of the secret table")

    tools = [StructuredTool.from_function(look, handle_tool_error="No such order.")]
    guard = SagaMiddleware(coordinated(as_effects(tools, reads=reads, stageable=False, wait=0)))
    state = run(create_agent(model(call("look", order=1), "Sorry."), tools, middleware=[guard]))
    [result] = results(state)
    assert (tries, result.status, "No such order." in result.text) == ([1], "error", True)
    assert "secret" not in repr(state)
    assert (UNKNOWN in answer(state)) == (not reads)


def test_the_tools_of_the_mcp_client_are_effects(coordinated, tmp_path):
    mcp = pytest.importorskip("langchain.mcp")
    from fastmcp.client.transports import StdioTransport

    ledger = tmp_path / "ledger"
    server = StdioTransport(
        sys.executable, [str(Path(__file__).with_name("refund_server.py")), str(ledger)], keep_alive=False
    )

    async def serve():
        async with mcp.MCPAdapter(server) as client:
            tools = await client.list_tools()
            assert await as_effects(client) == [it.name for it in tools]
            coordinator = coordinated(
                as_effects(
                    tools,
                    reads="get_*",
                    refuses=ToolException,
                    wait=0,
                    approval=lambda call: call.args["order"]["id"] == 3,
                )
            )

            async def ask(*steps, **options):
                agent = create_agent(model(*steps), tools, middleware=[SagaMiddleware(coordinator, **options)])
                return await agent.ainvoke({"messages": [f"Request {next(_ids)}"]})

            refund = call("refund", order='{"id": 1}')
            at_once = await ask(call("get_photo"), refund, "Done.", atomic=False)
            staged = await ask(call("refund", order={"id": 2}), "Done.")
            await ask(call("refund", order={"id": 3}), "Done.")
            [waiting] = coordinator.approvals()
            await asyncio.to_thread(coordinator.approve, waiting.key, by="ada")
            await asyncio.to_thread(coordinator.commit, waiting.saga_id)  # on another event loop, as a worker is
            invalid = await ask(call("refund"), "Done.")
            refused = await ask(call("refund", order={"id": 0}), "Done.", atomic=False)
            lost = await ask(call("refund", order={"id": 13}), "Done.", atomic=False)
            return at_once, staged, invalid, refused, lost

    at_once, staged, invalid, refused, lost = asyncio.run(serve())
    photo, refund = results(at_once)
    assert (photo.content[0]["type"], refund.artifact) == ("image", {"structured_content": {"refund": "R-1"}})
    assert answer(at_once) == answer(staged) == "Done."
    assert [results(it)[0].status for it in (invalid, refused, lost)] == ["error"] * 3
    assert "Done." not in (answer(invalid), answer(refused))
    assert (UNKNOWN in answer(refused), UNKNOWN in answer(lost)) == (False, True)
    assert ledger.read_text().split() == ["1", "2", "3", "13"]


# A declared tool never runs unguarded


@pytest.mark.parametrize("awaited, own_thread", [(False, True), (True, False)])
def test_a_sub_agent_finds_the_turn_by_its_config_alone(shop, awaited, own_thread):
    inner = create_agent(model(call("cancel", order=1), "Cancelled."), shop.tools, checkpointer=InMemorySaver())

    @tool
    def delegate(config: RunnableConfig) -> str:
        """Its thread has none of our context variables."""
        config = {**config, "configurable": {"thread_id": "other"}} if own_thread else config
        with ThreadPoolExecutor() as pool:
            return answer(pool.submit(run, inner, False, "Cancel.", config).result())

    llm = model(call("delegate"), call("reserve", seat=0), "Done.")
    state = run(create_agent(llm, [delegate, *shop.tools], middleware=[shop.guard()]), awaited)
    assert (shop.ledger, results(state)[0].text) == ([], "Cancelled.")
    assert answer(state) != "Done."


@pytest.mark.parametrize(
    "steps, ledger",
    [
        ([call("reserve", seat="front")], []),
        ([call("reserve_seat", seat=1)], []),
        ([call("reserve", seat="front"), call("reserve", seat=1)], ["reserve 1", "cancel 1"]),
    ],
    ids=["invalid", "misspelt", "corrected"],
)
def test_a_call_that_is_stopped_in_a_sub_agent_with_no_middleware_stops_the_plan(shop, steps, ledger):
    inner = create_agent(model(*steps, "Reserved."), shop.tools)
    delegate = StructuredTool.from_function(lambda: answer(run(inner, config=None)), name="delegate", description="-")
    llm = model(call("cancel", order=1), call("delegate"), "Rebooked.")
    state = run(create_agent(llm, [delegate, *shop.tools], middleware=[shop.guard()]))
    assert (shop.ledger, answer(state) == "Rebooked.") == (ledger, bool(ledger))


@both
def test_a_tool_node_that_is_not_wrapped_stages_and_keeps_the_order(shop, awaited):
    steps = [("cancel", {"order": n}) for n in range(8)], "Cancelled."
    assert answer(run(own_graph(shop.guard(), model(*steps), shop.tools, wrapped=False), awaited)) == "Cancelled."
    assert shop.ledger == [f"cancel {n}" for n in range(8)]
    assert [it.state for it in shop.coordinator.conversation("chat")] == ["committed"]


def test_a_tool_node_that_is_not_wrapped_raises_if_a_run_resumes_at_it(shop):
    options = {"checkpointer": InMemorySaver(), "interrupt_before": ["tools"]}
    graph = own_graph(shop.guard(), model(call("cancel", order=1), "Done."), shop.tools, wrapped=False, **options)
    run(graph)
    with pytest.raises(NoSaga, match="wrap_tool_call"):
        run(graph, given=None)
    assert shop.ledger == []


@pytest.mark.parametrize("seat, ledger", [(1, ["reserve 1", "cancel 1"]), (0, [])])
def test_nodes_that_are_written_by_hand_are_behind_the_gate(shop, seat, ledger):
    llm, tools = (
        model(call("cancel", order=1) + call("reserve", seat=seat), "Done."),
        ToolNode(shop.tools).tools_by_name,
    )

    def call_model(state):
        said = llm.invoke(state["messages"])
        return Command(goto="tools" if said.tool_calls else END, update={"messages": [said]})

    def call_tools(state):
        asked = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(tools[it["name"]].invoke(it["args"]), tool_call_id=it["id"]) for it in asked]}

    builder = StateGraph(SagaState).add_node("model", shop.guard().gate(call_model)).add_node("tools", call_tools)
    state = run(builder.add_edge(START, "model").add_edge("tools", "model").compile())
    assert (shop.ledger, answer(state) == "Done.") == (ledger, bool(ledger))


@both
def test_a_declared_function_whose_tool_has_no_guard_raises_before_it_runs(shop, awaited):
    def wire(dollars: int) -> str:
        """Wire money."""
        shop.ledger.append("wire")

    graph = own_graph(
        shop.guard(effect(wire)), model(call("pay", dollars=5), "Done."), [tool("pay")(wire)], wrapped=False
    )
    with pytest.raises(NoSaga, match="as_effect"):
        run(graph, awaited)
    assert shop.ledger == []


def test_a_copy_that_was_made_before_the_tool_was_declared_is_known(shop):
    original = every_kind_of_tool(got := [])[1]
    copy = original.model_copy(update={"name": "billing_pay"})
    declared = as_effect(original, approval=True, wait=0)
    with pytest.raises(NoSaga, match="Coordinator"):
        run(create_agent(model(call("billing_pay", cents=1), "Paid."), [copy], middleware=[shop.guard()]))
    run(create_agent(model(call("billing_pay", cents=1), "Paid."), [copy], middleware=[shop.guard(declared)]))
    assert (got, len(shop.coordinator.approvals())) == ([], 1)


@pytest.mark.parametrize("then", [call("reserve", seat=0), ConnectionError()], ids=["refusal", "error"])
def test_an_undo_and_code_outside_any_turn_can_use_a_guarded_tool(shop, then):
    cancel = shop.tools[0]

    @effect
    def hold(order: int) -> str:
        """Hold an order."""
        return "held"

    hold.compensate(lambda call: cancel.invoke({"order": call.args["order"]}))
    llm = model(call("hold", order=2), then, "Done.")
    with suppress(ConnectionError):
        run(create_agent(llm, [as_tool(hold), *shop.tools], middleware=[shop.guard(hold)]))
    assert (cancel.invoke({"order": 3}), shop.ledger) == ("cancelled", ["cancel 2", "cancel 3"])


# Graphs


@both
def test_a_graph_that_ends_without_an_answer_raises_if_a_write_was_staged(shop, awaited):
    with pytest.raises(SagaError, match="the graph ended before"):
        run(own_graph(shop.guard(), model(call("cancel", order=1)), shop.tools, after_tools=END), awaited)
    shop.coordinator.close()
    assert (shop.ledger, [it.state for it in shop.open(shop.effects).conversation("chat")]) == ([], ["aborted"])


@both
def test_a_graph_that_ends_without_an_answer_keeps_writes_that_are_done(shop, awaited):
    run(own_graph(shop.guard(), model(call("reserve", seat=1)), shop.tools, after_tools=END), awaited)
    assert (shop.ledger, [it.state for it in shop.coordinator.conversation("chat")]) == (["reserve 1"], ["committed"])


@pytest.mark.parametrize("stop", ["interrupt_before", "interrupt_after"])
def test_a_static_interrupt_is_not_the_end_of_a_graph(shop, stop):
    llm = model(call("cancel", order=1), call("cancel", order=2), "Done.")
    graph = own_graph(shop.guard(), llm, shop.tools, checkpointer=InMemorySaver(), **{stop: ["tools"]})
    run(graph), run(graph, given=None)
    assert (answer(run(graph, given=None)), shop.ledger) == ("Done.", ["cancel 1", "cancel 2"])


def test_the_recursion_limit_aborts_the_turn_at_once(shop):
    agent = create_agent(model(call("reserve", seat=1), call("cancel", order=1)), shop.tools, middleware=[shop.guard()])
    with pytest.raises(GraphRecursionError):
        run(agent, config={**THREAD, "recursion_limit": 6})
    assert (shop.ledger, [it.state for it in shop.coordinator.conversation("chat")]) == ([], ["aborted"])


@both
def test_a_graph_is_followed_under_a_callback_manager_of_the_applications_own(shop, awaited):
    graph = own_graph(shop.guard(), model(call("cancel", order=1)), shop.tools, wrapped=False, after_tools=END)
    with pytest.raises(SagaError, match="the graph ended before"):
        run(graph, awaited, config={"callbacks": (AsyncCallbackManager if awaited else CallbackManager)([])})
    assert shop.ledger == []


def team(shop, hand_off, billing, saver=None, **options):
    """Its hand-off tool is declared with the rest, as a hurried user would."""
    guard = shop.guard(*as_effects([hand_off]))
    front = create_agent(model(call("cancel", order=1), call("hand_off")), [*shop.tools, hand_off], middleware=[guard])
    second = create_agent(billing, shop.tools, middleware=[guard]) if isinstance(billing, Scripted) else billing
    builder = StateGraph(MessagesState).add_node("front", front).add_node("billing", second).add_edge(START, "front")
    return builder.compile(checkpointer=saver, **options)


def with_the_history():
    @tool
    def hand_off(runtime: ToolRuntime) -> Command:
        """Hand over."""
        messages = [*runtime.state["messages"], ToolMessage("Handed over.", tool_call_id=runtime.tool_call_id)]
        return Command(goto="billing", graph=Command.PARENT, update={"messages": messages})

    return hand_off


def with_a_brief():
    @tool
    def hand_off():
        """It has no annotation, and passes on no message of the first agent's."""
        return Command(goto=[Send("billing", {"messages": [HumanMessage("Reserve.")]})], graph=Command.PARENT)

    return hand_off


@pytest.mark.parametrize(
    "hand_off, saver, awaited",
    [(with_the_history, None, True), (with_a_brief, None, False), (with_a_brief, InMemorySaver, True)],
)
@pytest.mark.parametrize("seat, ledger", [(1, ["reserve 1", "cancel 1"]), (0, [])])
def test_a_declared_hand_off_keeps_one_plan_with_no_history_or_no_thread(shop, awaited, hand_off, saver, seat, ledger):
    graph = team(shop, hand_off(), model(call("reserve", seat=seat), "Done."), saver and saver())
    state = run(graph, awaited, config=THREAD if saver else {})
    assert (shop.ledger, answer(state) == "Done.") == (ledger, bool(ledger))


def test_a_hand_off_survives_a_pause_between_the_agents(shop):
    graph = team(shop, with_the_history(), model("Done."), InMemorySaver(), interrupt_before=["billing"])
    run(graph)
    assert shop.ledger == []
    assert (answer(run(graph, given=None)), shop.ledger) == ("Done.", ["cancel 1"])


@pytest.mark.parametrize("saver", [None, InMemorySaver])
def test_a_hand_off_to_a_node_with_no_gate_raises(shop, saver):
    graph = team(shop, with_the_history(), lambda state: {"messages": [AIMessage("Cancelled.")]}, saver and saver())
    with pytest.raises(SagaError, match="the graph ended before"):
        run(graph)
    assert shop.ledger == []


@both
@pytest.mark.parametrize("inner_has_middleware", [False, True])
@pytest.mark.parametrize("atomic", [True, False])
def test_a_delegating_tool_may_be_declared_as_a_write(shop, awaited, inner_has_middleware, atomic):
    @tool
    def delegate(request: str) -> str:
        """Ask billing."""
        return answer(run(inner, given=request, config=None))

    guard = shop.guard(*as_effects([delegate]), atomic=atomic)
    inner = create_agent(
        model(call("credit", dollars=5), "Applied."), shop.tools, middleware=[guard] * inner_has_middleware
    )
    llm = model(call("delegate", request="Credit."), "Applied.")
    state = run(create_agent(llm, [delegate], middleware=[guard], checkpointer=InMemorySaver()), awaited)
    assert (shop.ledger, UNKNOWN in answer(state), "Applied." in answer(state)) == (["credit 5"], True, False)


@both
def test_agents_side_by_side_in_one_thread_do_not_abort_each_other(shop, awaited):
    guard, builder = shop.guard(), StateGraph(MessagesState)
    for n in (1, 2):
        llm = model(call("reserve", seat=n), call("cancel", order=n), "Done.")
        builder.add_node(f"agent{n}", create_agent(llm, shop.tools, middleware=[guard]))
    builder.add_conditional_edges(START, lambda _: [Send(f"agent{n}", {"messages": [f"Part {n}"]}) for n in (1, 2)])
    run(builder.compile(), awaited)
    assert sorted(shop.ledger) == ["cancel 1", "cancel 2", "reserve 1", "reserve 2"]


def test_agents_in_sequence_may_each_call_the_same_effect(shop):
    guard, builder = shop.guard(), StateGraph(MessagesState)
    agents = [create_agent(model(call("cancel", order=n), "Done."), shop.tools, middleware=[guard]) for n in (1, 2)]
    state = run(builder.add_sequence(list(zip("ab", agents, strict=True))).add_edge(START, "a").compile())
    assert (answer(state), shop.ledger) == ("Done.", ["cancel 1", "cancel 2"])


def test_a_sub_agent_of_a_supervisor_with_no_middleware_does_not_repeat_an_unknown_write(shop):
    llm = model(*[call("credit", dollars=5), "Applied."] * 2)
    inner = create_agent(llm, shop.tools, middleware=[shop.guard()])
    delegate = StructuredTool.from_function(lambda: answer(run(inner, config=None)), name="delegate", description="-")
    run(create_agent(model(call("delegate"), call("delegate"), "Sorry."), [delegate]))
    assert shop.ledger == ["credit 5"]


def test_a_staged_calls_command_is_reported(coordinated, caplog):
    @tool
    def upgrade(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Upgrade."""
        return Command(update={"tier": "gold", "messages": [ToolMessage("Upgraded.", tool_call_id=call_id)]})

    guard = SagaMiddleware(coordinated([as_effect(upgrade, stageable=True)]))
    run(create_agent(model(call("upgrade"), "Done."), [upgrade], middleware=[guard]))
    assert "stageable=False" in caplog.text


# Order


@both
def test_calls_that_a_person_approved_keep_their_order(shop, awaited):
    llm = model([("cancel", {"order": n}) for n in range(6)], "Done.")
    middleware = [shop.guard(), HumanInTheLoopMiddleware({"cancel": True})]
    agent = create_agent(llm, shop.tools, middleware=middleware, checkpointer=InMemorySaver())
    run(agent, awaited)
    run(agent, awaited, Command(resume={"decisions": [{"type": "approve"}] * 6}))
    assert shop.ledger == [f"cancel {n}" for n in range(6)]


@both
def test_a_call_does_not_wait_for_one_that_was_answered_before_a_pause(shop, awaited, monkeypatch):
    @tool
    def pay() -> str:
        """Pay, once a person agrees."""
        shop.ledger.append(interrupt("May I?"))
        return "paid"

    llm = model(call("reserve", seat=1) + call("pay"), "Done.")
    guard = shop.guard(as_effect(pay, stageable=False))
    agent = create_agent(llm, [*shop.tools, pay], middleware=[guard], checkpointer=InMemorySaver())
    run(agent, awaited)
    monkeypatch.setattr(arrivals, "ARRIVES_WITHIN", 0.01)
    assert (answer(run(agent, awaited, Command(resume="yes"))), shop.ledger) == ("Done.", ["reserve 1", "yes"])


@both
def test_a_sub_agent_with_no_middleware_keeps_its_order(shop, awaited):
    first, second = threading.Event(), threading.Event()

    @wrap_tool_call
    def reverse(request, handler):
        """The second call starts first."""
        if request.tool_call["args"]["order"] == 1:
            assert second.wait(60)
            first.wait(0.05)
        else:
            second.set()
        try:
            return handler(request)
        finally:
            first.set()

    inner = create_agent(
        model(call("cancel", order=1) + call("cancel", order=2), "Done."), shop.tools, middleware=[reverse]
    )
    delegate = StructuredTool.from_function(lambda: answer(run(inner, config=None)), name="delegate", description="-")
    run(create_agent(model(call("delegate"), "Done."), [delegate], middleware=[shop.guard()]), awaited)
    assert shop.ledger == ["cancel 1", "cancel 2"]


def test_a_write_that_other_middleware_answers_counts_as_not_done(shop):
    @wrap_tool_call
    def policy(request, handler):
        call = request.tool_call
        return ToolMessage("Blocked.", tool_call_id=call["id"]) if call["name"] == "reserve" else handler(request)

    llm = model(call("reserve", seat=1) + call("cancel", order=1), "Rebooked.")
    state = run(create_agent(llm, shop.tools, middleware=[shop.guard(), policy]))
    assert (shop.ledger, answer(state) == "Rebooked.") == ([], False)


# Streams

CLAIM = "Applied, and all is well."
MODES = ["messages", "values", "updates", "debug", "tasks", "checkpoints", "custom"]


class Tokens(BaseCallbackHandler):
    def __init__(self):
        self.seen = []

    def on_llm_new_token(self, token, **kwargs):
        self.seen.append(token)

    def on_llm_end(self, response, **kwargs):
        self.seen.append(response)


def text_of(items):
    return "".join(it.text for it in items if isinstance(it, AIMessage))


async def by_events(graph, given, version="v2"):
    events = [it async for it in graph.astream_events(given, THREAD, version=version)]
    return text_of(it["data"]["chunk"] for it in events if it["event"] == "on_chat_model_stream"), events


async def by_old_events(graph, given):
    with pytest.warns(DeprecationWarning):
        return await by_events(graph, given, "v1")


async def by_typed_events(graph, given):
    events = [it async for it in await graph.astream_events(given, THREAD, version="v3")]
    said = [it["params"]["data"][0] for it in events if it["method"] == "messages"]
    deltas = [it["delta"].get("text", "") for it in said if isinstance(it, dict) and "delta" in it]
    return "".join(deltas) + text_of(said), events


async def by_log(graph, given):
    ops = [op async for patch in graph.astream_log(given, THREAD) for op in patch.ops]
    return "".join(op["value"] for op in ops if "streamed_output_str" in op["path"]), ops


async def by_every_mode(graph, given):
    items = [it async for it in graph.astream(given, THREAD, stream_mode=MODES, subgraphs=True)]
    return text_of(data[0] for _, mode, data in items if mode == "messages"), items


STREAMS = [by_events, by_old_events, by_typed_events, by_log, by_every_mode]


def shaped(shape, guard, llm, tools):
    if shape == "subgraph":
        agent = create_agent(llm, tools, middleware=[guard])
        return StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent").compile(InMemorySaver())
    return own_graph(guard, llm, tools, awaited=shape == "async node", checkpointer=InMemorySaver())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("shape", ["subgraph", "sync node", "async node"])
def test_a_stream_carries_what_the_gate_passes_and_nothing_else(shop, stream, shape):
    tokens = Tokens()
    steps = (
        call("cancel", order=1),
        "Probably cancelled.",
        "It is cancelled.",
        call("credit", dollars=5),
        CLAIM,
        "Hello.",
    )
    graph = shaped(shape, shop.guard(), model(*steps, callbacks=[tokens]), shop.tools)

    def ask():
        shown, everything = asyncio.run(stream(graph, {"messages": ["Please."]}))
        assert shown == answer(graph.get_state(THREAD).values)
        assert shown.endswith(tokens.seen[-1].generations[0][0].text or "the model's own callback heard nothing")
        for word in ("Probably", "Applied"):
            assert word not in repr([everything, tokens.seen])
        return shown

    assert ask() == "It is cancelled."
    assert UNKNOWN in ask()
    assert ask().startswith("Hello.\n\n")  # streamed at once, and then followed by the earlier turn's statement


@pytest.mark.parametrize("inner_has_middleware", [False, True])
@pytest.mark.parametrize("stream", [by_events, by_every_mode])
def test_a_sub_agents_words_about_an_open_write_are_not_streamed(shop, inner_has_middleware, stream):
    guard = shop.guard()
    inner = create_agent(model(call("cancel", order=1), CLAIM), shop.tools, middleware=[guard] * inner_has_middleware)
    delegate = StructuredTool.from_function(lambda: answer(run(inner, config=None)), name="delegate", description="-")
    agent = create_agent(model(call("delegate"), "Probably.", "Done."), [delegate], middleware=[guard])
    assert (asyncio.run(stream(agent, {"messages": ["Please."]}))[0], shop.ledger) == ("Done.", ["cancel 1"])


@both
def test_token_usage_and_traces_have_every_model_call(shop, awaited):
    llm = model(call("cancel", order=1), "Probably.", call("credit", dollars=5), CLAIM)
    with get_usage_metadata_callback() as usage, collect_runs() as traces:
        state = run(create_agent(llm, shop.tools, middleware=[shop.guard()]), awaited)

    def said(runs):
        return [
            text
            for it in runs
            for text in ([it.outputs["generations"][0][0]["text"]] if it.run_type == "llm" else said(it.child_runs))
        ]

    assert UNKNOWN in answer(state)
    assert usage.usage_metadata["m"]["total_tokens"] == 3 * len(llm.heard)
    assert said(traces.traced_runs)[:4] == ["", "Probably.", "", CLAIM]
