"""Pydantic AI: a capability that makes each turn of an agent a saga."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack, cast

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    ApprovalRequired,
    CallDeferred,
    CallToolsNode,
    DeferredToolRequests,
    FinalResultEvent,
    FunctionToolset,
    ModelMessage,
    ModelRequest,
    ModelRequestNode,
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RetryPromptPart,
    RunContext,
    TextPart,
    TextPartDelta,
    Tool,
    ToolReturnPart,
    ToolsetTool,
    UserError,
    UserPromptNode,
    UserPromptPart,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_graph import End

from .._agents import tool_schemas
from .._coordinator import Coordinator
from ..effects.declare import Effect, EffectOptions, effect
from ._run import AgentRun, Options, Setup, Withheld, aside, outside, schema_of

__all__ = ["SagaCapability", "as_effect", "as_tool"]

KEY = "saga_turn"  # in the metadata of a response, its turn; in that of a request, that it is news or feedback


class _Run(AgentRun):
    live = False  # the text of the model's current response may be streamed
    streamed = False  # that response is a stream
    released = ""  # by the gate, and not yet streamed

    def context_of(self, effect: str, call_id: str) -> RunContext[Any]:
        return replace(cast("RunContext[Any]", self.source), tool_name=effect, tool_call_id=call_id)

    def passes(self, event: AgentStreamEvent) -> bool:
        if isinstance(event, FinalResultEvent):  # at which `run_stream` hands the answer over
            return self.live and not self._state.owes_a_statement
        return self.live or not _is_text(event)


@dataclass(kw_only=True)
class _Release(CallToolsNode[Any, Any]):
    """One more step for a streamed run, whose events are the text that the gate has released. It calls no tool."""

    end: End[Any]

    @classmethod
    def get_node_id(cls) -> str:  # type: ignore[override]
        return CallToolsNode.get_node_id()

    async def run(self, ctx: Any) -> End[Any]:
        return self.end


class SagaCapability(AbstractCapability[Any]):
    """Makes each turn of an agent a saga. A function given as an option receives the `RunContext`."""

    def __init__(self, coordinator: Coordinator, **options: Unpack[Options]) -> None:
        self._setup = Setup(coordinator, options, (ApprovalRequired, CallDeferred))
        self._toolset = FunctionToolset([_tool(control) for control in self._setup.controls])
        self._run: _Run | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy.copy(self)

    def get_toolset(self) -> AbstractToolset[Any]:
        return self._toolset

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Routed(toolset, self)

    def _current(self, ctx: RunContext[Any]) -> _Run:
        if self._run is None:
            raise UserError("SagaCapability must be active from the start of a run, which begins with a prompt")
        self._run.source = ctx
        return self._run

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            if self._run and not isinstance(error, GeneratorExit):
                await self._run.adrive(self._run.fail(error))
            raise
        if run := self._run:
            if isinstance(result.output, DeferredToolRequests):
                await run.adrive(run.pause())
            elif run.unjudged:  # `run_stream` has handed the answer over already, as no write was in question
                await run.adrive(run.refuse(_stopped(result.all_messages(), run.ids[1])))
                answer = await run.adrive(run.judge(result.output, ask_again=False))
                if answer.statement is not None:
                    raise Withheld(answer.statement, None if answer.withheld else result.output)
        return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, UserPromptNode):
            turn = _unfinished_turn(ctx.messages, node) or ctx.run_id
            self._run = _Run(self._setup, ctx, *self._setup.ids(ctx, ctx.conversation_id, turn))
        return node

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """True would make every run stream its model's responses."""
        return False

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterator[AgentStreamEvent]:
        run = self._current(ctx)
        if run.released:
            yield PartStartEvent(index=0, part=TextPart(run.released))
            yield PartEndEvent(index=0, part=TextPart(run.released))
            return
        async for event in stream:
            run.streamed = run.streamed or isinstance(event, PartStartEvent)
            if run.passes(event):
                yield event

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        run = self._current(ctx)
        news = await run.adrive(run.before_model(_stopped(messages, run.ids[1])))
        run.live, run.streamed = not run.holding, False
        return [*messages, _note(news, ctx)] if news else messages

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        run, parts = self._current(ctx), response.parts
        if response.tool_calls and not run.live:
            parts = [part for part in parts if not isinstance(part, TextPart)]
        return replace(response, parts=parts, metadata={**(response.metadata or {}), KEY: run.ids[1]})

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        """The gate. It needs no output retry, and an answer that it stops is taken out of the history."""
        if isinstance(node, _Release):
            self._current(ctx).released = ""
            return result
        ended = isinstance(node, CallToolsNode) and isinstance(result, End)
        if not ended or isinstance(result.data.output, DeferredToolRequests):
            return result
        run, output = self._current(ctx), result.data.output
        at = max(i for i, message in enumerate(ctx.messages) if isinstance(message, ModelResponse))
        try:
            await run.adrive(run.refuse(_stopped(ctx.messages, run.ids[1])))
            answer = await run.adrive(run.judge(output, shown=run.live and run.streamed))
        except Withheld as withheld:
            _unsay(ctx.messages, at, result.data.tool_call_id)
            ctx.messages.append(_said(withheld.statement, ctx))
            raise
        if answer.feedback is not None:
            _unsay(ctx.messages, at, result.data.tool_call_id)
            return ModelRequestNode(_note(aside(answer.feedback), ctx))
        if answer.statement is not None:
            _unsay(ctx.messages, at, result.data.tool_call_id)
            ctx.messages.append(_said(answer.text, ctx))
            result = End(replace(result.data, output=answer.text, tool_name=None, tool_call_id=None))
        if run.streamed and answer.rest:
            run.released = answer.rest
            return _Release(_said(answer.text, ctx), end=result)
        return result


@dataclass
class _Routed(WrapperToolset[Any]):
    """Swaps only the function of an effect's tool, so that validation, approvals and other wrappers still apply."""

    capability: SagaCapability

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools, setup = await super().get_tools(ctx), self.capability._setup
        return {name: self._swap(name, tool) if setup.handles(name) else tool for name, tool in tools.items()}

    def _swap(self, name: str, tool: Any) -> Any:
        async def send(arguments: dict[str, Any], ctx: RunContext[Any]) -> str:
            run = self.capability._current(ctx)
            return await run.adrive(run.call(name, arguments, ctx.tool_call_id or "", ctx))

        if isinstance(tool, FunctionToolsetTool):
            return replace(tool, call_func=send)
        if hasattr(tool, "source_tool"):
            return replace(tool, source_tool=self._swap(name, tool.source_tool))
        raise UserError(f"the tool {name!r} has an effect's name and is not a function tool. Offer as_tool({name})")


def as_effect(tool: Tool[Any], /, **options: Unpack[EffectOptions]) -> Effect[..., Any]:
    """Declare a `Tool`'s function as an effect of the same name. A function under `@agent.tool` needs only `effect`."""
    if not isinstance(tool, Tool):
        raise TypeError(f"as_effect takes a Tool, not {tool!r:.80}. For a function, use effect(function, ...)")
    return cast("Effect[..., Any]", effect(tool.function, **cast(Any, {"name": tool.name, **options})))


def as_tool(effect: Effect[..., Any], /) -> Tool[Any]:
    """A tool for an effect that was declared with `@effect`."""
    return _tool(schema_of(effect))


def _tool(schema: tool_schemas.Tool) -> Tool[Any]:
    return Tool.from_schema(lambda **_: outside(schema.name, "SagaCapability"), *schema)


def _is_text(event: object) -> bool:
    if isinstance(event, PartStartEvent | PartEndEvent):
        return isinstance(event.part, TextPart)
    return isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta)


def _note(text: str, ctx: RunContext[Any]) -> ModelRequest:
    parts = [UserPromptPart(text)]
    return ModelRequest(parts, run_id=ctx.run_id, conversation_id=ctx.conversation_id, metadata={KEY: None})


def _said(text: str, ctx: RunContext[Any]) -> ModelResponse:
    return ModelResponse([TextPart(text)], run_id=ctx.run_id, conversation_id=ctx.conversation_id)


def _unsay(messages: list[ModelMessage], at: int, output_call: str | None) -> None:
    """Take an answer out of the history. The calls that came with it stay, with their results."""
    kept: list[Any] = []
    for message in messages[at:]:
        parts = [
            part
            for part in message.parts
            if not isinstance(part, TextPart) and getattr(part, "tool_call_id", "") != output_call
        ]
        if any(hasattr(part, "tool_call_id") for part in parts):
            kept.append(replace(cast(Any, message), parts=parts))
    messages[at:] = kept


def _last_response(messages: Sequence[ModelMessage]) -> tuple[ModelResponse | None, list[Any]]:
    """With the parts that follow it, apart from news and feedback."""
    after: list[Any] = []
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message, after
        if KEY not in (message.metadata or {}):
            after += message.parts
    return None, after


def _turn_of(response: ModelResponse) -> str | None:
    """A history that has lost its metadata still has the call's id, which is the same each time it is resumed."""
    turn = (response.metadata or {}).get(KEY) or response.run_id
    return turn or next((call.tool_call_id for call in response.tool_calls), None)


def _unfinished_turn(messages: Sequence[ModelMessage], node: UserPromptNode[Any, Any]) -> str | None:
    response, after = _last_response(messages)
    prompted = node.user_prompt is not None or any(isinstance(part, UserPromptPart) for part in after)
    if response and response.tool_calls and (node.deferred_tool_results is not None or not prompted):
        return _turn_of(response)
    return None


def _stopped(messages: Sequence[ModelMessage], turn: str | None) -> list[str]:
    """The model's last calls that validation, a person or another capability answered."""
    response, after = _last_response(messages)
    if response is None or _turn_of(response) != turn:
        return []
    return [
        part.tool_name or ""
        for part in after
        if isinstance(part, RetryPromptPart) or (isinstance(part, ToolReturnPart) and part.outcome != "success")
    ]
