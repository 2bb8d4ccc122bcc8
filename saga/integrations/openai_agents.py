"""The OpenAI Agents SDK: a runner that makes each turn of an agent a saga."""

from __future__ import annotations

import asyncio
import copy
import inspect
import json
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import copy_context
from dataclasses import replace
from typing import Any, Unpack, cast

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ItemHelpers,
    Model,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    Tool,
    ToolCallOutputItem,
    UserError,
)
from agents.run_config import CallModelData, ModelInputData
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval

from .._agents import tool_schemas
from .._coordinator import Coordinator
from ..effects.declare import Effect, EffectOptions, effect
from ._openai_model import OUTCOMES, GatedModel, GatedProvider, OpenAIRun, current
from ._run import Options, Setup, Withheld, outside, schema_of, setting

__all__ = ["SagaRunner", "as_effect", "as_tool"]

KEY = "saga_turn"  # in the context's `tool_input`, which a RunState keeps: the conversation and the turn
_ON_THE_SERVER = ("conversation_id", "previous_response_id", "auto_previous_response_id")
_thread = threading.local()

Input = str | list[Any] | RunState[Any]


class SagaRunner:
    """Use it in place of `Runner`. A function given as an option receives the `RunContextWrapper`.

    Its methods take what those of `Runner` take, and `conversation` and `turn` to name the ids of one run.
    """

    def __init__(self, coordinator: Coordinator, **options: Unpack[Options]) -> None:
        self._setup = Setup(coordinator, options)
        self._tools = [*(self._route(_tool(control)) for control in self._setup.controls), OUTCOMES]

    def protect(self, agent: Agent[Any]) -> Agent[Any]:
        """A copy of the agent and of those it hands off to, whose effects go through this runner.

        A run does this itself. Call it for the agent that `RunState.from_string` or `from_json` is given.
        """
        return agent if _family(agent) is not None else self._copy(agent, {})

    def _copy(self, agent: Agent[Any], family: dict[int, tuple[Agent[Any], Agent[Any]]]) -> Agent[Any]:
        if id(agent) in family:
            return family[id(agent)][1]
        twin = copy.copy(agent)
        family[id(agent)] = agent, twin

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            return [*map(self._route, await type(twin).get_all_tools(twin, run_context)), *self._tools]

        def hand_off(target: Agent[Any] | Handoff[Any, Any]) -> Any:
            if isinstance(target, Agent):
                return self._copy(target, family)

            async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
                return self._copy(await target.on_invoke_handoff(context, arguments), family)

            routed = replace(target, on_invoke_handoff=invoke)
            if known := target._agent_ref and target._agent_ref():
                routed._agent_ref = weakref.ref(self._copy(cast("Agent[Any]", known), family))
            return routed

        vars(twin).update(get_all_tools=get_all_tools, _saga_family=family)
        twin.handoffs = [hand_off(target) for target in agent.handoffs]
        if isinstance(agent.model, Model):
            twin.model = GatedModel.of(agent.model)
        return twin

    def _route(self, tool: Tool) -> Any:
        if not (self._setup.handles(tool.name) and isinstance(tool, FunctionTool)):
            return tool

        async def invoke(context: ToolContext[Any], arguments: str) -> str:
            run = current.get() or outside(tool.name, "SagaRunner")
            run.expected.pop(context.tool_call_id, None)
            return await run.adrive(run.call(tool.name, arguments, context.tool_call_id, context))

        async def needs_approval(context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
            # The SDK's own test, which asks a person if validation would change what the tool's predicate sees.
            verdict = await evaluate_function_tool_approval(tool, context, json.dumps(arguments), call_id)
            return verdict.outcome != "invoke"

        approval = needs_approval if callable(tool.needs_approval) else tool.needs_approval
        return replace(
            tool, on_invoke_tool=invoke, needs_approval=approval, output_json_schema=None, _output_type_adapter=None
        )

    async def run(self, agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        async with self._turn(agent, input, options) as (run, agent, input):
            with setting(current, run):
                result = await Runner.run(agent, input, **options)
            await _conclude(run, result)
        return result

    def run_sync(self, agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        if not hasattr(_thread, "runner"):  # one loop for all of a thread's runs, as the model's client is bound to it
            _thread.runner = asyncio.Runner()
        return cast(RunResult, _thread.runner.run(self.run(agent, input, **options), context=copy_context()))

    @asynccontextmanager
    async def run_streamed(self, agent: Agent[Any], input: Input, **options: Any) -> AsyncIterator[RunResultStreaming]:
        """Read `stream_events()` to its end inside the block. Leaving it sooner cancels the run and aborts the turn."""
        async with self._turn(agent, input, options) as (run, agent, input):
            with setting(current, run):
                result = Runner.run_streamed(agent, input, **options)
            try:
                yield result
            finally:
                if not (complete := result.is_complete):
                    result.cancel()
            if complete:
                await _conclude(run, result)
            else:
                await run.adrive(run.cut_off())

    @asynccontextmanager
    async def _turn(
        self, agent: Agent[Any], input: Input, options: dict[str, Any]
    ) -> AsyncIterator[tuple[OpenAIRun, Agent[Any], Input]]:
        """Begin or resume the turn, and change `options` to those that `Runner` must be given."""
        if named := [name for name in _ON_THE_SERVER if options.get(name)]:
            raise UserError(f"with {named[0]}, a withheld answer would stay in the server's history. Use a session")
        config = options.get("run_config") or RunConfig()
        config = RunConfig(**config) if isinstance(config, dict) else config
        conversation, turn = options.pop("conversation", None), options.pop("turn", None)
        source = RunContextWrapper(options.get("context"))
        if isinstance(input, RunState):
            agent, saved = input._starting_agent or agent, input._context
            ids = (saved.tool_input or {}).get(KEY) if saved else None
            if _family(agent) is None or saved is None or ids is None:
                raise UserError(
                    "resume a state that a SagaRunner paused, and load it with"
                    " RunState.from_string(runner.protect(agent), text)"
                )
            (conversation, turn), source = ids, saved if source.context is None else source
        agent = self.protect(agent)
        usual = self._setup.ids(source, getattr(options.get("session"), "session_id", None) or config.group_id, turn)
        run = OpenAIRun(self._setup, source, conversation or usual[0], turn or usual[1])
        options["run_config"] = replace(
            config,
            model=GatedModel.of(config.model) if isinstance(config.model, Model) else config.model,
            model_provider=GatedProvider(config.model_provider),
            call_model_input_filter=_before_model(run, _family(agent), config.call_model_input_filter),
        )
        try:
            if isinstance(input, RunState):
                run.resume(input)
            elif news := await run.adrive(run.before_model()):
                input = [{"role": "user", "content": news}, *ItemHelpers.input_to_new_input_list(input)]
            yield run, agent, input
        except (Exception, asyncio.CancelledError, KeyboardInterrupt) as error:
            await run.adrive(run.fail(error))
            raise


def _family(agent: Agent[Any]) -> object:
    return vars(agent).get("_saga_family")


def _before_model(run: OpenAIRun, family: object, theirs: Any) -> Callable[..., Awaitable[ModelInputData]]:
    async def before_model(data: CallModelData[Any]) -> ModelInputData:
        # An agent that is used as a tool inherits the configuration, but its answer is not the turn's.
        run.agent = data.agent if _family(data.agent) is family else None
        if run.agent:
            await run.adrive(run.before_model(run.stopped()))
        result = theirs(data) if theirs else data.model_data
        return cast(ModelInputData, await result if inspect.isawaitable(result) else result)

    return before_model


async def _conclude(run: OpenAIRun, result: RunResult | RunResultStreaming) -> None:
    """A pause, or the gate for a run that a tool or a limit ended."""
    if result.interruptions:
        result.context_wrapper.tool_input = {KEY: list(run.ids)}
        waiting = {item.call_id for item in result.interruptions}
        await run.adrive(run.refuse(run.stopped(but=waiting)))
        await run.adrive(run.pause())
    elif run.unjudged:
        await run.adrive(run.refuse(run.stopped()))
        by_a_tool = result.new_items and isinstance(result.new_items[-1], ToolCallOutputItem)
        if not by_a_tool or result.last_agent.tool_use_behavior == "run_llm_again":
            await run.adrive(run.cut_off())
        answer = await run.adrive(run.judge(result.final_output, ask_again=False))
        if answer.statement is not None and isinstance(result, RunResultStreaming):
            raise Withheld(answer.statement, None if answer.withheld else result.final_output)
        if answer.statement is not None:
            result.final_output = answer.text


def as_effect(tool: FunctionTool, /, **options: Unpack[EffectOptions]) -> Effect[..., Any]:
    """Declare the function under `@function_tool` as an effect of the same name. The agent keeps the tool."""
    if not (isinstance(tool, FunctionTool) and hasattr(tool, "__wrapped__")):
        raise TypeError(f"as_effect takes a tool that @function_tool made, not {tool!r:.80}")
    return cast("Effect[..., Any]", effect(tool.__wrapped__, **cast(Any, {"name": tool.name, **options})))


def as_tool(effect: Effect[..., Any], /) -> FunctionTool:
    """A tool for an effect that was declared with `@effect`."""
    return _tool(schema_of(effect))


def _tool(schema: tool_schemas.Tool) -> FunctionTool:
    async def invoke(context: ToolContext[Any], arguments: str) -> None:
        outside(schema.name, "SagaRunner")

    return FunctionTool(*schema, invoke, strict_json_schema=False)
