"""Pydantic AI: a capability that makes each turn of an agent a saga."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self, Unpack, cast

from pydantic import ValidationError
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
    ModelRequestNode,
    ModelResponse,
    PendingModelResponse,
    RunContext,
    TextPart,
    ToolCallPart,
    ToolDefinition,
    UserError,
    UserPromptNode,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End

from .._coordinator import Coordinator
from ._pydantic import filters, history
from ._pydantic.calls import RoutedToolset, Routes, guard_other_agents, unquoted
from ._pydantic.streams import HeldModel, HeldNode, Hold, ReleaseNode, events_of
from ._pydantic.tools import as_effect, as_effects, as_tool, tool_for
from ._run import AgentRun, History, Options, Reply, Setup, Withheld, aside

__all__ = ["SagaCapability", "as_effect", "as_effects", "as_tool"]

guard_other_agents()

_PAUSES = (ApprovalRequired, CallDeferred)
_PAUSED = (DeferredToolRequests, PendingModelResponse)
_opening: ContextVar[History] = ContextVar("saga.opening", default=history.UNKNOWN)
_given_id: ContextVar[str | None] = ContextVar("saga.given_id", default=None)
_CUT_SHORT = ("length", "content_filter", "error")


class _Run(AgentRun):
    def __init__(self, setup: Setup, ctx: RunContext[Any], node: UserPromptNode[Any, Any]) -> None:
        known = history.history_of(ctx.messages, node.user_prompt)
        is_given, has_a_turn_id = _given_id.get() == ctx.conversation_id, bool(setup.options.get("turn"))
        conversation = history.conversation_of(ctx, known, is_given=is_given, has_a_turn_id=has_a_turn_id)
        resumed = history.unfinished_turn(ctx.messages, node)
        super().__init__(setup, ctx, conversation, resumed or ctx.run_id, known)
        self._found = conversation, resumed
        self.remember(history.calls_since_the_prompt(ctx.messages) if resumed or node.user_prompt is None else ())
        self.denied = history.denied_by_hand(ctx.messages, node)
        self.hold = Hold()
        self.response: ModelResponse | None = None  # the model's last in this run
        self.reached: dict[str, bool] = {}  # the calls of that response that came to the turn. False: it then paused
        self.request: Literal["not sent", "sent", "failed", "answered"] = "answered"  # the last for the model
        self.remarks: list[str] = []  # about results that a filter had to get without them

    def context_of(self, effect: str, call_id: str) -> RunContext[Any]:
        return replace(cast("RunContext[Any]", self.source), tool_name=effect, tool_call_id=call_id)

    def all_is_done(self) -> bool:
        """Whether each write of the last response came to the turn, and none of the turn's is in question."""
        calls = self.response.tool_calls if self.response else []
        writes = (call.tool_call_id for call in calls if call.tool_name in self.hold.writes)
        return all(map(self.reached.get, writes)) and not self.holding

    async def abort_if_cut_short(self, response: ModelResponse | None) -> bool:
        """An answer that the model did not finish, or did not give, does not say that its plan is whole."""
        is_replayed = self.request == "not sent" and response and response.model_name  # as by a cache
        if (self.request == "answered" or is_replayed) and not (response and response.finish_reason in _CUT_SHORT):
            return False
        await self.adrive(self.cut_off())
        return True

    def past_filters(self, text: str) -> str:
        """News or feedback, less its results if the application filters those."""
        if filters.has_one(self.source):
            for *_, words in sorted(self.quoted_in(text), key=lambda quote: -len(quote[-1])):
                text = text.replace(words, "")
        return text

    def stamps(self) -> dict[str, str]:
        """For a response: the ids that a later run could get neither from the response's own nor from the options."""
        (conversation, turn), stamps = self.ids, {}
        calls = self.response.tool_calls if self.response else []
        has_called = self.needs_a_stamp or any(it.tool_name in {*self.hold.writes, *self.hold.reads} for it in calls)
        is_unnamed = conversation != self.source.conversation_id
        if has_called and is_unnamed and (self._history or conversation == self._found[0]):
            stamps[history.CONVERSATION] = conversation
        if turn == self._found[1]:
            stamps[history.TURN] = turn
        return {} if self.joined else stamps


class SagaCapability(AbstractCapability[Any]):
    """Makes each turn of an agent a saga. A function given as an option receives the `RunContext`."""

    def __init__(self, coordinator: Coordinator, **options: Unpack[Options]) -> None:
        self._setup = Setup(coordinator, options, _PAUSES)
        self._toolset = FunctionToolset([tool_for(control) for control in self._setup.controls])
        self._run: _Run | None = None
        self._is_streaming = False

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """Nearest to the model and the tools, wherever it is listed, so that no other sees what the gate stops."""
        return CapabilityOrdering(position="innermost", wrapped_by=[AbstractCapability])

    async def _get_default_run_id_for_inputs(self, get_inputs: Callable[[], Any]) -> None:
        """The one hook that has the prompt before the conversation is named."""
        inputs = get_inputs()
        _given_id.set(inputs["conversation_id"])
        _opening.set(history.history_of(inputs["messages"], inputs["prompt"]))

    def get_default_conversation_id(self, run_id: str) -> str:
        """One by which the journal finds the chat even from a history that has lost its ids."""
        opening = _opening.get()
        _opening.set(history.UNKNOWN)
        return opening.name(run_id)

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy.copy(self)
        vars(own).pop("_routes", None)
        return own

    @cached_property
    def _routes(self) -> Routes:
        return Routes(self._setup, self._send)

    def _current(self, ctx: RunContext[Any]) -> _Run:
        if self._run is None:
            raise UserError("SagaCapability must be active from the start of a run, which begins with a prompt")
        self._run.source = ctx
        return self._run

    # The run.

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            if self._run and not isinstance(error, GeneratorExit):
                await self._run.adrive(self._run.fail(error))
            raise
        if run := self._run:
            if isinstance(result.output, _PAUSED):
                await run.adrive(run.pause())
            elif run.unjudged:  # another capability has ended the run
                await self._judge_taken(run, result.output)
        return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, UserPromptNode):
            self._run = _Run(self._setup, ctx, node)
            if ctx.conversation_id and history.is_made_up(ctx):
                ids = {it.conversation_id for it in ctx.messages if isinstance(it, ModelResponse)}
                await self._run.adrive(
                    self._run.take_up(ctx.conversation_id, has_all_of_it=ids == {ctx.conversation_id})
                )
        elif self._run and isinstance(node, ModelRequestNode):
            self._run.request = "not sent"
        return node

    async def on_node_run_error(self, ctx: RunContext[Any], *, node: Any, error: Exception) -> Any:
        if self._run:
            self._run.request = "failed"
        raise error

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        run = self._current(ctx)
        if isinstance(node, ReleaseNode):
            return result
        if isinstance(result, CallToolsNode) and run.response and run.hold.held_in(result.model_response.parts):
            return HeldNode(result, run.hold, run.all_is_done)
        if isinstance(node, CallToolsNode):
            await self._refuse_stopped(run, node, result)
        if not isinstance(result, End) or isinstance(result.data.output, _PAUSED):
            return result
        if isinstance(node, CallToolsNode):
            return await self._gate(run, ctx, node.node if isinstance(node, HeldNode) else node, result)
        await self._judge_taken(run, result.data.output)
        return result

    # The model.

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        run = self._current(ctx)
        denied, run.denied = run.denied, []
        news = await run.adrive(run.before_model(self._as_effects(denied)))
        notes, run.remarks = [*([run.past_filters(news)] if news else []), *run.remarks], []
        return [*messages, history.note("\n".join(notes), ctx)] if notes else messages

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Control tools are hidden only now, since the framework announces to the model a tool that appears later."""
        run, routes, parameters = self._current(ctx), self._routes, request_context.model_request_parameters
        hidden = {control.name for control in self._setup.controls} - run.offered()
        tools = [
            replace(tool, sequential=False) if tool.name in routes.put_in_order else tool
            for tool in parameters.function_tools
            if routes.effects.get(tool.name) not in hidden
        ]
        request_context.model_request_parameters = replace(parameters, function_tools=tools)
        reads = set(filter(routes.is_a_read, routes.effects))
        outputs = {tool.name for tool in parameters.output_tools}
        self._setup.undeclared |= outputs  # a slip in such a name is no write
        run.hold = Hold(
            live=not run.holding,
            may_hand_over=not run.owes_a_statement,
            writes=routes.effects.keys() - reads,
            reads=reads,
            outputs=outputs,
            output_functions={name for name in outputs if _runs_a_function(ctx, name)},
        )
        self._is_streaming, run.request = request_context.streaming, "sent"
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        self._current(ctx).request = "failed"
        raise error

    def get_wrapper_model(self, model: Model) -> Model | None:
        return HeldModel(model, self._run.hold) if self._run and self._is_streaming else None

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        run = self._current(ctx)
        response.parts = run.hold.restored(response.parts)  # in place, as the framework may keep this very object
        if response.tool_calls and not run.hold.live:
            response.parts = [part for part in response.parts if not isinstance(part, TextPart)]
        run.response, run.reached = response, {}
        if run.request == "sent":
            run.request = "answered"
        run.remember(call.tool_call_id for call in response.tool_calls)
        stamps = run.stamps()
        return replace(response, metadata={**(response.metadata or {}), **stamps}) if stamps else response

    # The tools.

    def get_toolset(self) -> AbstractToolset[Any]:
        return self._toolset

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return RoutedToolset(toolset, self._routes)

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        try:
            return await handler(args)
        except ValidationError as error:
            if tool_def.name not in self._routes.effects or (repaired := unquoted(args, error)) is None:
                raise
        return await handler(repaired)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        if tool_def.name in self._routes.effects:
            return await handler(args)
        with self._current(ctx).around_tool():
            return await handler(args)

    async def wrap_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any) -> Any:
        """An output function may hand off to another agent, which then joins the turn."""
        if not output_context.has_function:
            return await handler(output)
        with self._current(ctx).around_tool():
            return await handler(output)

    async def _send(self, effect: str, arguments: dict[str, Any], ctx: RunContext[Any]) -> Reply:
        run, call_id = self._current(ctx), ctx.tool_call_id or ""
        run.reached[call_id] = True
        try:
            reply = await run.adrive(run.call(effect, filters.relayed(arguments, ctx), call_id, ctx))
        except _PAUSES:
            run.reached[call_id] = False
            raise
        if reply.remarks and filters.has_one(ctx):
            reply, remarks = filters.bare(reply)
            run.remarks += [filters.about(ctx, remarks)] if remarks else []
        return reply

    async def _refuse_stopped(self, run: _Run, node: CallToolsNode[Any, Any], result: Any) -> None:
        """Tell the turn of the calls that validation, a person or another capability answered in its place."""
        ended = not isinstance(result, ModelRequestNode)
        answered = dict(history.outcomes(history.last_response(run.source.messages)[1] if ended else [result.request]))
        supplied = node.tool_call_results or {}
        stopped = []
        for call in node.model_response.tool_calls:
            id = call.tool_call_id
            if id not in answered or run.reached.get(id) or supplied.get(id) == "skip":
                continue
            was_deferred = id in run.reached or id in supplied  # so its result may rightly come from elsewhere
            if not (answered[id] and was_deferred):
                stopped.append(call)
        await run.adrive(run.refuse(self._as_effects(stopped)))

    def _as_effects(self, calls: list[ToolCallPart]) -> Iterator[tuple[str, str | Mapping[str, Any] | None]]:
        """Those of declared tools, and of tools that do not exist."""
        assert self._run
        manager = self._run.source.tool_manager
        for call in calls:
            if effect := self._routes.effects.get(call.tool_name):
                yield effect, call.args
            elif not (manager and call.tool_name in (manager.tools or ())):
                yield call.tool_name, call.args

    # The gate.

    async def _gate(self, run: _Run, ctx: RunContext[Any], node: CallToolsNode[Any, Any], end: End[Any]) -> Any:
        """It needs no output retry, and an answer that it stops is taken out of the history."""
        hold, response, final = run.hold, node.model_response, end.data
        output_calls = {call.tool_call_id for call in response.tool_calls if call.tool_name in hold.outputs}
        shown, ask_again = hold.showed_text and not final.tool_name, not await run.abort_if_cut_short(response)
        try:
            answer = await run.adrive(run.judge(final.output, shown=shown, ask_again=ask_again))
        except Withheld as withheld:
            history.unsay(ctx, output_calls)
            ctx.messages.append(_said(withheld.statement, ctx, run))
            raise
        if answer.feedback is not None:
            history.unsay(ctx, output_calls)
            return ModelRequestNode(history.note(aside(run.past_filters(answer.feedback)), ctx))
        events: list[AgentStreamEvent] = []
        if answer.statement is not None:
            history.unsay(ctx, output_calls)
            ctx.messages.append(response := _said(answer.text, ctx, run))
            end = End(replace(final, output=answer.text, tool_name=None, tool_call_id=None))
            if hold.streamed and answer.rest:
                events += events_of(TextPart(answer.rest))
        elif not hold.held_in(response.parts):
            return end
        elif not (run.joined and run.holding):  # a sub-agent's answer has yet to pass the outermost gate
            events += hold.replay(response)
            if events:
                events.append(FinalResultEvent(tool_name=final.tool_name, tool_call_id=final.tool_call_id))
            events += hold.events
        return ReleaseNode(response, events, end)

    async def _judge_taken(self, run: _Run, output: Any) -> None:
        """For an answer that can be neither changed nor asked for again, as when `run_stream` has handed it over."""
        if output is None and not (run.response or run.reached):  # it only compacted a history
            return
        calls = run.response.tool_calls if run.response else []
        await run.adrive(run.refuse(self._as_effects([it for it in calls if it.tool_call_id not in run.reached])))
        await run.abort_if_cut_short(run.response)
        answer = await run.adrive(run.judge(output, ask_again=False))
        if answer.statement is not None and not run.joined:
            raise Withheld.of(answer, output)


def _runs_a_function(ctx: RunContext[Any], output_tool: str) -> bool:
    tool = ctx.tool_manager and (ctx.tool_manager.tools or {}).get(output_tool)
    processor = getattr(tool and tool.toolset, "processors", {}).get(output_tool)
    return getattr(processor, "_function_schema", None) is not None


def _said(text: str, ctx: RunContext[Any], run: _Run) -> ModelResponse:
    ids: dict[str, Any] = {"run_id": ctx.run_id, "conversation_id": ctx.conversation_id}
    return ModelResponse([TextPart(text)], **ids, metadata=run.stamps() or None)
