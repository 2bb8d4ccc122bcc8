"""LangChain and LangGraph: middleware for `create_agent`, which also wraps a graph's `ToolNode` and model node."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, ForwardRef, NotRequired, Self, TypeVar, Unpack, cast
from uuid import uuid4

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.graph import MessagesState
from langgraph.graph.message import push_message
from langgraph.prebuilt import ToolRuntime
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from .._agents import tool_schemas
from .._coordinator import Coordinator
from .._engine.core.steps import Invoke, Procedure
from ..effects.declare import Effect, EffectOptions, effect
from ..effects.injection import Injected
from ..effects.signatures import signature
from ._run import AgentRun, Options, Setup, aside, log, outside, schema_of, setting

__all__ = ["SagaMiddleware", "SagaState", "as_effect", "as_tool"]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

NAME = "saga"  # of the messages that carry news and feedback to the model
_BYPASSED = (
    "a call of %r did not pass through SagaMiddleware, so it has no guarantee and the gate cannot see it. Give a"
    ' ToolNode wrap_tool_call= and awrap_tool_call=, and refuse a call with a ToolMessage whose status is "error"'
)


class _Slot(dict[str, Any]):
    """Holds a run's turn. To anything that prints or stores the state, it is an empty dict."""

    run: _Run | None = None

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


class _Run(AgentRun):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.expected: dict[str | None, str] = {}  # by id: the model's last calls of effects that `use` has not seen

    def context_of(self, effect: str, call_id: str) -> ToolRuntime[Any, Any]:
        state, runtime, config = self.source
        return ToolRuntime(state, runtime.context, config, runtime.stream_writer, call_id, runtime.store)

    def value_of(self, source: ToolRuntime[Any, Any], name: str, injected: Injected) -> Any:
        match injected.kind:
            case "InjectedState":
                field = injected.marker.field if not isinstance(injected.marker, type) else None
                return source.state[field] if field else source.state
            case "InjectedToolArg":
                raise LookupError(f"nothing here can supply {name}; take it from ToolRuntime or call.deps")
        values = {"RunnableConfig": source.config, "InjectedStore": source.store, "ToolRuntime": source}
        return (values | {"InjectedToolCallId": source.tool_call_id, "BaseRunManager": None})[injected.kind]

    def watch(self, procedure: Procedure[T]) -> Procedure[T]:
        try:
            return (yield from procedure)
        except GeneratorExit:
            raise
        except BaseException as error:
            yield from self.pause() if isinstance(error, GraphBubbleUp) else self.fail(error)
            raise

    def ask(self, state: Any, model: Callable[[list[Any]], Invoke]) -> Procedure[ModelResponse[Any]]:
        """Call the model until it calls a tool or the gate releases its answer. No other answer enters the state."""
        stopped = _stopped(state)
        for name in dict.fromkeys(name for name in self.expected.values() if name not in stopped):
            log.warning(_BYPASSED, name)
        self.expected = {}
        news = yield from self.before_model(stopped)
        notes = [_note(news)] if news else []
        while True:
            config, holding = get_config(), self.holding
            tags = [*config.get("tags", ()), *[TAG_NOSTREAM] * holding]
            with setting(var_child_runnable_config, {**config, "tags": tags}):
                response: ModelResponse[Any] = yield model(notes)
            at = max(i for i, message in enumerate(response.result) if isinstance(message, AIMessage))
            said, output = cast(AIMessage, response.result[at]), response.structured_response
            answered = {message.tool_call_id for message in response.result if isinstance(message, ToolMessage)}
            if any(call["id"] not in answered for call in said.tool_calls) or (said.tool_calls and output is None):
                said = _without_text(said) if holding else said
                self.expected = {it["id"]: it["name"] for it in said.tool_calls if it["name"] in self.setup.contracts}
                if _conversation(config):
                    yield from self.may_pause()
                break
            yield from self.refuse(call["name"] or "" for call in said.invalid_tool_calls)
            answer = yield from self.judge(str(said.text) if output is None else output, shown=not holding)
            if answer.feedback is None:
                if answer.statement is not None:
                    said = AIMessage(answer.text, id=said.id, name=said.name, usage_metadata=said.usage_metadata)
                    if not holding:
                        push_message(AIMessageChunk(content=answer.rest, id=said.id), state_key=None)
                break
            notes = [*notes, _note(aside(answer.feedback))]
        return ModelResponse([*notes, *response.result[:at], said, *response.result[at + 1 :]], output)

    def conclude(self, state: Any) -> Procedure[dict[str, Any] | None]:
        """The gate for a run that a tool or a limit ended."""
        if not self.unjudged:
            return None
        last, output = state["messages"][-1], state.get("structured_response")
        yield from self.refuse(_stopped(state))
        if not (meant := isinstance(last, ToolMessage)):
            yield from self.cut_off()
        answer = yield from self.judge(str(last.text) if output is None else output, ask_again=meant)
        if answer.feedback is not None:
            return {"messages": [_note(aside(answer.feedback))], "jump_to": "model"}
        return None if answer.statement is None else {"messages": [AIMessage(answer.text)]}

    def use(self, request: ToolCallRequest, handler: Callable[..., Any], is_async: bool) -> Procedure[Any]:
        """An effect's tool is swapped for one that calls the turn, so its schema and other middleware still apply."""
        call, tool = request.tool_call, request.tool
        self.expected.pop(call["id"], None)
        if tool is not None and self.setup.handles(call["name"]):
            contract = self.setup.contracts.get(call["name"])
            injected = contract.parameters.injected if contract else {}

            def send(arguments: dict[str, Any]) -> Procedure[str]:
                given = {name: value for name, value in arguments.items() if name not in injected}
                return self.call(call["name"], given, call["id"] or "", request.runtime)

            async def coroutine(**arguments: Any) -> str:
                return await self.adrive(send(arguments))

            stand_in = StructuredTool(
                name=tool.name,
                description=tool.description,
                args_schema=tool.args_schema or tool.get_input_schema(),
                func=lambda **arguments: self.drive(send(arguments)),
                coroutine=coroutine,
                **{name: getattr(tool, name) for name in ("callbacks", "tags", "metadata")},
            )
            request = request.override(tool=stand_in)
        return (yield Invoke(functools.partial(handler, request), is_async))


class SagaMiddleware(AgentMiddleware[_AgentState, Any, Any]):
    """Makes each turn of an agent a saga. List it first, so that other middleware's retries happen inside it.

    A function given as an option receives LangGraph's `Runtime`.
    """

    state_schema = _AgentState

    def __init__(self, coordinator: Coordinator, **options: Unpack[Options]) -> None:
        self._setup, self._lock = Setup(coordinator, options, (GraphInterrupt,)), threading.Lock()
        self.tools = [_tool(control) for control in self._setup.controls]

    def _run(self, state: Any) -> _Run:
        slot, runtime, config = state.get("saga_run") if isinstance(state, dict) else None, get_runtime(), get_config()
        if not isinstance(slot, _Slot):
            raise TypeError("the graph's state, and the annotation of its model node, must extend SagaState")
        with self._lock:
            if slot.run is None:
                turn = state.get("saga_turn") or _last_prompt(state["messages"])
                slot.run = _Run(self._setup, runtime, *self._setup.ids(runtime, _conversation(config), turn))
        slot.run.source = state, runtime, config
        return slot.run

    def before_agent(self, state: _AgentState, runtime: Runtime[Any]) -> dict[str, Any]:
        return {"saga_turn": next((message.id for message in state["messages"][-1:]), None) or uuid4().hex}

    def _ask(self, request: ModelRequest[Any], handler: Callable[..., Any], is_async: bool) -> tuple[_Run, Any]:
        def model(notes: list[Any]) -> Invoke:
            return Invoke(lambda: handler(request.override(messages=[*request.messages, *notes])), is_async)

        for tool in request.tools:
            if isinstance(tool, BaseTool):
                self._setup.handles(tool.name)
        run = self._run(request.state)
        return run, run.watch(run.ask(request.state, model))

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
        run = self._run(state)
        return run.drive(run.conclude(state))

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: _AgentState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        run = self._run(state)
        return await run.adrive(run.conclude(state))

    def gate(self, node: F) -> F:
        """Wrap the node of your own graph that calls the model and returns `{"messages": ...}`."""
        is_async = inspect.iscoroutinefunction(node)

        def ask(run: _Run, state: Any, *args: Any, **kwargs: Any) -> Procedure[dict[str, Any]]:
            update: dict[str, Any] = {}

            def respond(returned: Any) -> ModelResponse[Any]:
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

            response = yield from run.watch(run.ask(state, model))
            return update | {"messages": response.result}

        def gated(state: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
            run = self._run(state)
            return run.drive(ask(run, state, *args, **kwargs))

        async def agated(state: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
            run = self._run(state)
            return await run.adrive(ask(run, state, *args, **kwargs))

        return cast(F, functools.wraps(node)(agated if is_async else gated))


def as_effect(tool: BaseTool, /, **options: Unpack[EffectOptions]) -> Effect[..., Any]:
    """Declare an existing tool's function as an effect of the same name. The agent keeps the tool."""
    if not isinstance(tool, BaseTool) or isinstance(tool, Tool):
        raise TypeError(f"as_effect takes a tool with named arguments, such as @tool makes, not {tool!r:.80}")
    fn: Any = (tool.func or tool.coroutine) if isinstance(tool, StructuredTool) else tool._run
    returns = signature(fn).return_annotation
    returns = returns.__forward_arg__ if isinstance(returns, ForwardRef) else returns
    if tool.response_format != "content" or returns in (Command, "Command"):
        raise TypeError(f"{tool.name} returns an artifact or a Command, and an effect can give the model only text")
    return cast("Effect[..., Any]", effect(fn, **cast(Any, {"name": tool.name, **options})))


def as_tool(effect: Effect[..., Any], /) -> BaseTool:
    """A tool for an effect that was declared with `@effect`."""
    return _tool(schema_of(effect))


def _tool(schema: tool_schemas.Tool) -> BaseTool:
    def func(**arguments: Any) -> None:
        outside(schema.name, "SagaMiddleware")

    return StructuredTool(name=schema.name, description=schema.description, args_schema=schema.parameters, func=func)


def _conversation(config: Any) -> str | None:
    """The thread. An agent inside a tool call inherits it, and must not end the turn of the agent that called it."""
    settings = config.get("configurable", {})
    thread, parents = settings.get("thread_id"), settings.get("checkpoint_ns", "").split("|")[:-1]
    calls = [parent.removeprefix("tools:") for parent in parents if parent.startswith("tools:")]
    return None if thread is None else "/".join([str(thread), *calls])


def _note(text: str) -> HumanMessage:
    return HumanMessage(text, name=NAME, id=uuid4().hex)


def _is_prompt(message: BaseMessage) -> bool:
    return isinstance(message, HumanMessage) and message.name != NAME


def _last_prompt(messages: Sequence[BaseMessage]) -> str | None:
    return next((message.id for message in reversed(messages) if _is_prompt(message)), None)


def _stopped(state: Any) -> list[str]:
    """The model's last calls that were not JSON, or that validation, a person or other middleware answered.

    The turn's own answers never say error.
    """
    refused, start = dict[str | None, str | None](), state.get("saga_turn") or _last_prompt(state["messages"])
    for message in reversed(state["messages"]):
        if message.id == start:
            break
        if isinstance(message, AIMessage):
            names = {call["id"]: call["name"] for call in message.tool_calls if call["id"] in refused}
            refused |= names | {call["id"]: call["name"] for call in message.invalid_tool_calls}
            break
        if isinstance(message, ToolMessage) and message.status == "error":
            refused[message.tool_call_id] = message.name
    return [name for name in refused.values() if name]


def _without_text(message: AIMessage) -> AIMessage:
    blocks = [block for block in message.content if isinstance(block, dict) and block.get("type") != "text"]
    return message.model_copy(update={"content": blocks or ""})
