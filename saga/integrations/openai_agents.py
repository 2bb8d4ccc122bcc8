"""The OpenAI Agents SDK: a runner that makes each turn of an agent a saga."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, Unpack

from agents import Agent, FunctionTool, Runner, RunResult, RunResultStreaming
from agents.mcp import MCPServer, MCPServerManager

from .._coordinator import Coordinator
from ..effects.declare import Effect, EffectOptions
from ..effects.refusals import Refuses
from ..effects.toolsets import Contracts, Reads
from ._listing import Effects
from ._openai import family, runner
from ._openai import tools as declaring
from ._openai.runner import Input, Start
from ._run import Options, Setup, schema_of

__all__ = ["SagaRunner", "as_effect", "as_effects", "as_tool"]


class SagaRunner:
    """Use it in place of `Runner`. A function given as an option receives the `RunContextWrapper`.

    Its methods take what those of `Runner` take, and `conversation` and `turn` to name the ids of one run. Any run
    that is begun inside one of its runs, by `as_tool()` or by `Runner` itself, joins that turn.
    """

    def __init__(self, coordinator: Coordinator, **options: Unpack[Options]) -> None:
        self._setup = Setup(coordinator, options)
        runner.install()

    def protect(self, agent: Agent[Any]) -> Agent[Any]:
        """A copy of the agent and of those that it leads to, whose effects go through this runner.

        A run does this itself. Call it for the agent that `RunState.from_string` or `from_json` is given.
        """
        return family.protect(agent, self._setup)

    def _start(self, agent: Agent[Any], input: Input, options: dict[str, Any]) -> Start:
        runner.install()  # the application may have set a default runner since
        return Start(self._setup, agent, input, options)

    async def run(self, agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        return await self._start(agent, input, options).finished(Runner.run)

    def run_sync(self, agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        return runner.Blocking(lambda: self.run(agent, input, **options)).run_sync(agent, input)

    @asynccontextmanager
    async def run_streamed(self, agent: Agent[Any], input: Input, **options: Any) -> AsyncIterator[RunResultStreaming]:
        """Read `stream_events()` to its end inside the block. Leaving it sooner cancels the run and aborts the turn."""
        start = self._start(agent, input, options)
        async with start.turn():
            result = start.streamed(Runner.run_streamed, concludes=False)
            try:
                yield result
            finally:
                if not (complete := result.is_complete):
                    result.cancel()
            if complete:
                await start.run.conclude(result)
            else:
                await start.run.adrive(start.run.cut_off())


def as_effect(tool: FunctionTool, /, **options: Unpack[EffectOptions]) -> Effect[..., Any]:
    """Declare a `FunctionTool` as an effect of the same name. The agent keeps the tool."""
    return declaring.declare_one(tool, options)


def as_effects(
    tools: Iterable[Any] | MCPServer | MCPServerManager | Agent[Any],
    /,
    *,
    reads: Reads = (),
    refuses: Refuses = None,
    contracts: Contracts = None,
    **options: Any,
) -> Effects:
    """`saga.as_effects`, for a list of tools, an MCP server or an agent. Await it if there is a server among them.

    An agent, or one that is used as a tool, stands for its tools and those of the agents that it leads to. Hosted tools
    that change nothing, such as web search, are passed over.
    """
    return declaring.declare(tools, reads, {"refuses": refuses, "contracts": contracts, **options})


def as_tool(effect: Effect[..., Any], /) -> FunctionTool:
    """A tool for an effect that was declared with `@effect`."""
    return declaring.tool_for(schema_of(effect), effect)
