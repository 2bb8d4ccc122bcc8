"""Keeping from hooks and streams the answers that the SDK itself must have: a sub-agent's, and a tool's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from agents import Agent, MessageOutputItem, ModelResponse, RawResponsesStreamEvent, RunItemStreamEvent, StreamEvent
from agents.lifecycle import AgentHooksBase, RunHooksBase

from .model import message, with_output
from .run import OpenAIRun, current


class _Screen:
    """Stands for an application's hooks."""

    def __init__(self, hooks: Any) -> None:
        self._hooks = hooks
        for name in dir(type(self)):
            if name.startswith("on_") and name not in vars(_Screen) and name not in vars(type(self)):
                setattr(self, name, getattr(hooks, name))

    def __getattr__(self, name: str) -> Any:
        if name == "_hooks":  # a copy is being made
            raise AttributeError(name)
        return getattr(self._hooks, name)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if (run := current()) and run.covered:
            response = replace(response, output=_in_place_of(run))
        await self._hooks.on_llm_end(context, agent, response)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Any, result: Any) -> None:
        run, hook = current(), partial(self._hooks.on_tool_end, context, agent, tool)
        if run and agent.tool_use_behavior != "run_llm_again" and (run.holding or run.expected):
            run.put_off.append(lambda: hook(run.cover if any(result is it for it in run.covered) else result))
        else:
            await hook(result)


class _RunScreen(_Screen, RunHooksBase[Any, Agent[Any]]):
    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._hooks.on_agent_end(context, agent, _shown(output))


class _AgentScreen(_Screen, AgentHooksBase[Any, Agent[Any]]):
    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._hooks.on_end(context, agent, _shown(output))


def hooks(given: Any) -> Any:
    if isinstance(given, _Screen) or not isinstance(given, RunHooksBase | AgentHooksBase):
        return given
    return _RunScreen(given) if isinstance(given, RunHooksBase) else _AgentScreen(given)


def _shown(output: Any) -> Any:
    return run.cover if (run := current()) and run.cover is not None else output


def _in_place_of(run: OpenAIRun) -> list[Any]:
    return [message(run.cover)] if run.cover else []


def event(run: OpenAIRun, given: StreamEvent) -> StreamEvent | None:
    """What a stream shows for an event, if anything."""
    if isinstance(given, RawResponsesStreamEvent):
        if run.covered and given.data.type == "response.completed" and given.data.response.output == run.covered:
            return replace(given, data=with_output(given.data, _in_place_of(run)))
    elif isinstance(given, RunItemStreamEvent) and _is_covered(run, given.item):
        if isinstance(given.item, MessageOutputItem) and run.cover:
            return replace(given, item=replace(given.item, raw_item=message(run.cover)))
        return None
    return given


def _is_covered(run: OpenAIRun, item: Any) -> bool:
    if item.type == "tool_call_output_item":
        return run.joined and any(item.output is it for it in run.covered)
    return any(type(it) is type(item.raw_item) and it == item.raw_item for it in run.covered)
