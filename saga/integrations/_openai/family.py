"""Copies of an agent and of those that it leads to, whose tools, models and endings go through the current run."""

from __future__ import annotations

import asyncio
import copy
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from agents import (
    Agent,
    FunctionTool,
    FunctionToolResult,
    Handoff,
    Model,
    RunContextWrapper,
    Tool,
    ToolCallOutputItem,
    ToolsToFinalOutputResult,
)
from agents.run_internal.turn_resolution import check_for_final_output_from_tools
from agents.tool_context import ToolContext

from .._run import Setup, Withheld, outside, setting
from . import invokers, mcp, screens, tools
from .invokers import Calling, Intercept, Invoker
from .model import GatedModel
from .run import OUTCOMES, OpenAIRun, current


def protect(agent: Agent[Any], setup: Setup, caller: Agent[Any] | None = None) -> Agent[Any]:
    """`caller`'s family may have a copy already, which is the one that a paused run's state must name."""
    kin = vars(caller).get("_saga_family") if caller else None
    if kin and id(agent) in kin[0].copies:
        agent = kin[0].copy_of(agent)
    family, original = vars(agent).get("_saga_family", (None, agent))
    if family and family.setup.coordinator is setup.coordinator:
        return agent
    return Family(setup).copy_of(original)


def is_protected(agent: Agent[Any]) -> bool:
    return "_saga_family" in vars(agent)


class Family:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._controls = [self._routed(tools.tool_for(control)) for control in setup.controls]

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self.copies:
            return self.copies[id(agent)][1]
        if is_protected(agent):
            return protect(agent, self.setup)
        twin, listed = copy.copy(agent), list(agent.tools)
        self.copies[id(agent)] = agent, twin

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            if [*map(id, listed)] != [*map(id, agent.tools)]:  # a tool or a hook has changed them
                listed[:] = twin.tools[:] = agent.tools
            if not all(map(_is_routed, twin.tools)):
                twin.tools[:] = map(self._routed, twin.tools)
            own = await type(twin).get_all_tools(twin, run_context)
            run = current()
            has_a_use = run is None or run.holding or run.feedback is not None
            # An agent with no tools has other model settings, so it is not given ours for nothing.
            return [*own, *self._controls, OUTCOMES] if own or twin.handoffs or has_a_use else own

        async def get_mcp_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            found = await type(twin).get_mcp_tools(twin, run_context)
            for link in filter(None, map(mcp.Link.of, twin.mcp_servers)):
                link.loop = asyncio.get_running_loop()
            return [*map(self._routed, found)]

        vars(twin).update(get_all_tools=get_all_tools, get_mcp_tools=get_mcp_tools, _saga_family=(self, agent))
        twin.tools = [*map(self._routed, listed)]
        twin.handoffs = [*map(self._hand_off, agent.handoffs)]
        twin.hooks = screens.hooks(agent.hooks)
        if isinstance(agent.model, Model):
            twin.model = GatedModel.of(agent.model)
        if agent.tool_use_behavior != "run_llm_again" and not isinstance(agent.tool_use_behavior, _Ending):
            twin.tool_use_behavior = _Ending(agent)
        return twin

    def _hand_off(self, target: Agent[Any] | Handoff[Any, Any]) -> Any:
        if isinstance(target, Agent):
            return self.copy_of(target)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.copy_of(await target.on_invoke_handoff(context, arguments))

        routed = replace(target, on_invoke_handoff=invoke)
        if known := target._agent_ref and target._agent_ref():
            routed._agent_ref = weakref.ref(self.copy_of(cast("Agent[Any]", known)))
        return routed

    def _routed(self, tool: Tool) -> Tool:
        """It raises for a tool that was declared, and that the coordinator does not have."""
        if not isinstance(tool, FunctionTool):
            self.setup.route(tool.name)
            return tool
        is_declared = bool(tools.route(self.setup, tool))
        if _is_routed(tool):
            return tool
        routed = copy.copy(tool)
        routed.on_invoke_tool = Intercept(routed, routed.on_invoke_tool, partial(_invoke, is_declared))
        if isinstance(tool._agent_instance, Agent):  # a paused sub-agent's state is loaded with it
            routed._agent_instance = self.copy_of(tool._agent_instance)
        return routed


def _is_routed(tool: Tool) -> bool:
    invoker = getattr(tool, "on_invoke_tool", None)
    return not isinstance(tool, FunctionTool) or (isinstance(invoker, Intercept) and invoker.guards is None)


async def _invoke(
    is_declared: bool, tool: FunctionTool, inner: Invoker, context: ToolContext[Any], arguments: str
) -> Any:
    if (run := current()) is None:
        return outside(tool.name, "SagaRunner") if is_declared else await invokers.invoke(inner, context, arguments)
    if (effect := run.effect_of(tool)) is None:
        with run.around_tool():
            output = await invokers.invoke(inner, context, arguments)
        if run.misuse:
            raise run.misuse
        return output
    run.expected.pop(context.tool_call_id, None)
    if (source := mcp.source_of(tool)) and (link := mcp.Link.of(source[0])):
        link.loop = asyncio.get_running_loop()
    with setting(invokers.calling, call := Calling(tool, context)):
        parameters = invokers.parameters_of(tool, arguments)
        return invokers.output_of(await run.adrive(run.call(effect, parameters, context.tool_call_id, context)), call)


@dataclass(eq=False)
class _Ending:
    """The `tool_use_behavior` of an agent whose run a tool may end. The gate comes before that answer goes anywhere."""

    agent: Agent[Any]

    async def __call__(self, context: Any, results: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
        run = current()
        ours = {OUTCOMES.name, *(control.name for control in run.setup.controls)} if run else set()
        results = [it for it in results if it.tool.name not in ours]
        ending = await check_for_final_output_from_tools(self.agent, results, context)
        if run and ending.is_final_output:
            is_text = self.agent.output_type in (None, str)
            output = await _judge(run, str(ending.final_output) if is_text else ending.final_output, ending, results)
            ending = ToolsToFinalOutputResult(is_final_output=True, final_output=output)
        if run:
            await run.catch_up()
        return ending


async def _judge(run: OpenAIRun, output: Any, ending: Any, results: list[FunctionToolResult]) -> Any:
    await run.adrive(run.refuse(run.stopped()))
    is_held = run.holding
    try:
        answer = await run.adrive(run.judge(output, ask_again=False))
    except Withheld as withheld:  # it is raised once the session has the calls
        run.ended_with, is_withheld = withheld, withheld.output is None
    else:
        if run.joined and is_held:
            run.cover, run.covered = answer.statement or "", [ending.final_output]
        if answer.statement is None:
            return output
        run.ended_with, is_withheld, output = Withheld.of(answer, output), answer.withheld, answer.text
    if is_withheld:
        run.cover, run.covered = run.ended_with.statement, [ending.final_output]
        for result in results:
            contract = run.setup.contracts.get(run.effect_of(result.tool) or "")
            is_a_write = contract and not contract.read_only  # its output is a fact, which the model will need
            is_the_answer = result.output is ending.final_output and not is_a_write
            if is_the_answer and isinstance(item := result.run_item, ToolCallOutputItem):
                item.output, item.raw_item = run.cover, cast(Any, item.raw_item) | {"output": run.cover}
    return output
