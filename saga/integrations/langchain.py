"""LangChain and LangGraph: middleware for `create_agent`, which also wraps a graph's `ToolNode` and model node."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NotRequired, Self, TypeVar, Unpack, cast

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.tools import tool as make_tool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from .._agents import tool_schemas
from .._coordinator import Coordinator
from .._engine.core.steps import Invoke, Procedure
from .._internal import contract_of
from ..effects import toolsets
from ..effects.declare import Effect, EffectOptions
from ..effects.refusals import Refuses
from ._langchain import declare, guard, history
from ._langchain.run import Run, begin
from ._listing import Effects, from_server
from ._run import Options, Setup, outside, schema_of

__all__ = ["SagaMiddleware", "SagaState", "as_effect", "as_effects", "as_tool"]

F = TypeVar("F", bound=Callable[..., Any])


class _Slot(dict[str, Any]):
    """Holds a run's turn. To anything that prints or stores the state, it is an empty dict."""

    run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class _PerRun(UntrackedValue[_Slot]):
    """A channel with a new slot in each run of the graph, resumed or not, which goes when the run does."""

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel.value = _Slot()
        return channel

    def update(self, values: Sequence[Any]) -> bool:
        return False


class SagaState(MessagesState):
    """`MessagesState` for a graph of your own that uses `SagaMiddleware`."""

    saga_run: Annotated[dict[str, Any], _PerRun]


class _AgentState(AgentState[Any]):
    saga_run: NotRequired[Annotated[dict[str, Any], _PerRun, PrivateStateAttr]]
    saga_turn: NotRequired[Annotated[str, PrivateStateAttr]]


class SagaMiddleware(AgentMiddleware[_AgentState, Any, Any]):
    """Makes each turn of an agent a saga. List it first, so that other middleware's retries happen inside it.

    A function given as an option receives LangGraph's `Runtime`.
    """

    state_schema = _AgentState

    def __init__(self, coordinator: Coordinator, **options: Unpack[Options]) -> None:
        self._setup, self._lock = Setup(coordinator, options, (GraphInterrupt,)), threading.Lock()
        self.tools = [_tool(control) for control in self._setup.controls]
        for contract in self._setup.contracts.values():
            declare.send_commands_at_once(contract)

    def _run(self, state: Any, *, is_ending: bool = False) -> Run:
        slot, runtime, config = state.get("saga_run") if isinstance(state, dict) else None, get_runtime(), get_config()
        if not isinstance(slot, _Slot):
            raise TypeError("the graph's state, and the annotation of its model node, must extend SagaState")
        with self._lock:
            if slot.run is None:
                slot.run = begin(self._setup, state, runtime, config, is_ending=is_ending)
        slot.run.source = state, runtime, config
        return slot.run

    def before_agent(self, state: _AgentState, runtime: Runtime[Any]) -> dict[str, Any]:
        return {"saga_turn": history.turn_of(state["messages"]) or history.new_id()}

    def offered(self, state: Any) -> list[BaseTool]:
        """Those of `tools` that have a use now, for a gated node to bind to its model."""
        names = self._run(state).offered()
        return [tool for tool in self.tools if tool.name in names]

    def _ask(self, request: ModelRequest[Any], handler: Callable[..., Any], is_async: bool) -> tuple[Run, Any]:
        run = self._run(request.state)

        def model(notes: list[Any]) -> Invoke:
            hidden = {id(tool) for tool in self.tools} - {id(tool) for tool in self.offered(request.state)}
            tools = [tool for tool in request.tools if id(tool) not in hidden]
            asked = request.override(messages=[*request.messages, *notes], tools=tools)
            return Invoke(lambda: handler(asked), is_async)

        def ask() -> Procedure[ModelResponse[Any]]:
            for tool in request.tools:
                if isinstance(tool, BaseTool):
                    run.route(tool)
            return (yield from run.ask(request.state, model, is_async, needs_a_model=True))

        return run, run.watch(ask())

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        run, procedure = self._ask(request, handler, False)
        return run.drive(procedure)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]) -> Any:
        run, procedure = self._ask(request, handler, True)
        return await run.adrive(procedure)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        run = self._run(request.state)
        return run.drive(run.watch(run.use(request, handler, False)))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        run = self._run(request.state)
        return await run.adrive(run.watch(run.use(request, handler, True)))

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: _AgentState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        run = self._run(state, is_ending=True)
        return run.drive(run.conclude(state, False))

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: _AgentState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        run = self._run(state, is_ending=True)
        return await run.adrive(run.conclude(state, True))

    def gate(self, node: F) -> F:
        """Wrap the node of your own graph that calls the model and returns `{"messages": ...}`, or a `Command`."""
        is_async = inspect.iscoroutinefunction(node)

        def ask(run: Run, state: Any, *args: Any, **kwargs: Any) -> Procedure[Any]:
            update: dict[str, Any] = {}
            command: Command[Any] | None = None

            def respond(returned: Any) -> ModelResponse[Any]:
                nonlocal command
                command, returned = (returned, returned.update) if isinstance(returned, Command) else (None, returned)
                if not (isinstance(returned, dict) and "messages" in returned):
                    raise TypeError(f'the model node must return {{"messages": ...}}, not {type(returned).__name__}')
                update.update(returned)
                messages = update["messages"]
                messages = convert_to_messages(messages if isinstance(messages, list) else [messages])
                if not any(isinstance(message, AIMessage) for message in messages):
                    raise TypeError("the model node must return the model's message, as an AIMessage")
                return ModelResponse(messages)

            async def arespond(returned: Awaitable[Any]) -> ModelResponse[Any]:
                return respond(await returned)

            def model(notes: list[Any]) -> Invoke:
                given = {**state, "messages": [*state["messages"], *notes]}
                return Invoke(lambda: (arespond if is_async else respond)(node(given, *args, **kwargs)), is_async)

            response = yield from run.watch(run.ask(state, model, is_async, needs_a_model=False))
            update["messages"] = response.result
            return dataclasses.replace(command, update=update) if command else update

        def gated(state: Any, *args: Any, **kwargs: Any) -> Any:
            run = self._run(state)
            return run.drive(ask(run, state, *args, **kwargs))

        async def agated(state: Any, *args: Any, **kwargs: Any) -> Any:
            run = self._run(state)
            return await run.adrive(ask(run, state, *args, **kwargs))

        return cast(F, functools.wraps(node)(agated if is_async else gated))


def as_effect(tool: BaseTool, /, **options: Unpack[EffectOptions]) -> Effect[..., Any]:
    """Declare an existing tool's function as an effect of the same name. The agent keeps the tool, which is guarded."""
    if not isinstance(tool, BaseTool):
        raise TypeError(f"as_effect takes a LangChain tool, such as @tool makes, not {tool!r:.80}")
    source = _source(tool)
    if isinstance(source.fn, Effect):
        raise TypeError(f"the tool {tool.name!r} was made from an effect, so give the coordinator that effect")
    return _guarded(tool, toolsets.declare_one(source, **options))


def as_effects(
    tools: Any,
    /,
    *,
    reads: toolsets.Reads = (),
    refuses: Refuses = None,
    contracts: toolsets.Contracts = None,
    **options: Any,
) -> Effects:
    """`saga.as_effects` for what an agent is given: a list of tools, a toolkit, a `ToolNode` or an `MCPAdapter`.

    In async code, await the result if a server has to list the tools.
    """

    def declare_all(listed: Any) -> list[Effect[..., Any]]:
        found = list(_tools_in(listed))
        made = toolsets.declare(map(_source, found), reads=reads, refuses=refuses, contracts=contracts, **options)
        by_name = {effect.name: effect for effect in made}
        for tool in found:
            if isinstance(tool, BaseTool) and tool.name in by_name and any(guard.own_functions(tool)):
                _guarded(tool, by_name[tool.name])
        return made

    lister = getattr(tools, "list_tools", None) or getattr(tools, "get_tools", None)
    if not inspect.iscoroutinefunction(lister):
        return Effects(declare_all(tools))

    async def from_its_server() -> list[Effect[..., Any]]:
        return declare_all(await lister())

    return from_server(from_its_server)


def _tools_in(tools: Any) -> Iterator[BaseTool | Effect[..., Any]]:
    """A provider's built-in tool, which is a dict, never runs here."""
    if isinstance(tools, BaseTool | Effect):
        yield tools
    elif isinstance(tools, ToolNode):
        yield from tools.tools_by_name.values()
    elif hasattr(tools, "get_tools"):
        yield from _tools_in(tools.get_tools())
    elif inspect.isroutine(tools):
        yield make_tool(tools)
    elif isinstance(tools, Iterable) and not isinstance(tools, str | dict):
        for tool in tools:
            if not isinstance(tool, dict):
                yield from _tools_in(tool)
    else:
        raise TypeError(f"as_effects takes a list of LangChain tools, or a toolkit, not {tools!r:.80}")


def _source(tool: BaseTool | Effect[..., Any]) -> toolsets.Source:
    if isinstance(tool, Effect):
        return toolsets.Source(tool.name, cast(Any, tool))
    found, functions = guard.guard_of(tool), guard.own_functions(tool)
    if found and found.effect and not any(functions):
        return toolsets.Source(found.effect.name, cast(Any, found.effect))
    return declare.source_of(tool, *functions)


def _guarded(tool: BaseTool, effect: Effect[..., Any]) -> Effect[..., Any]:
    declare.complete(contract_of(effect), tool)
    guard.install(tool, effect)
    return effect


def as_tool(effect: Effect[..., Any], /) -> BaseTool:
    """A tool for an effect that was declared with `@effect`."""
    tool = _tool(schema_of(effect))
    guard.install(tool, effect, has_a_function=False)
    return tool


def _tool(schema: tool_schemas.Tool) -> BaseTool:
    def func(**arguments: Any) -> None:
        outside(schema.name, "SagaMiddleware")

    return StructuredTool(name=schema.name, description=schema.description, args_schema=schema.parameters, func=func)
