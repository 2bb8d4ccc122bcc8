"""Scripted models and ways to run them, for the tests of what is particular to the OpenAI Agents SDK."""

import json
from itertools import count

from agents import Agent, AgentHooks, RunHooks, Runner, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from . import frameworks  # noqa: F401  it turns tracing off

NOT_KNOWN = "not known whether this happened"


def scripted(name, *steps):
    """A step is an answer, a call as `(name, arguments)`, or a list of calls and output items. The last is repeated."""
    steps, ids = list(steps), count()

    def item(part):
        if isinstance(part, str):
            return assistant_message(part)
        return (
            function_call(*part[:2], call_id=f"{name}-{next(ids)}", **dict(*part[2:]))
            if isinstance(part, tuple)
            else part
        )

    def respond(call):
        step = steps.pop(0) if len(steps) > 1 else steps[0]
        if isinstance(step, Exception):
            raise step
        return ModelStep([*map(item, step if isinstance(step, list) else [step])])

    return ScriptedModel([ModelStep.respond(respond)] * 30)


def agent(tools, *steps, name="support", **options):
    return Agent(name, model=scripted(name, *steps), tools=list(tools), **options)


def told(an_agent):
    """All that its model was last sent."""
    return json.dumps(an_agent.model.last_call.input)


def outputs(an_agent):
    return [item["output"] for item in an_agent.model.last_call.input if item.get("type") == "function_call_output"]


def writer(name, ledger, error=None, **options):
    def write(order: str) -> str:
        """Change an order."""
        ledger.append(f"{name} {order}")
        if error:
            raise error
        return f"{name}-{order}"

    return function_tool(write, name_override=name, **options)


async def streamed(runner, an_agent, given, **options):
    """The result, and the text of every event."""

    async def read(result):
        parts = ("data", "item")
        events = [getattr(it, name) async for it in result.stream_events() for name in parts if hasattr(it, name)]
        return result, [repr(getattr(it, "raw_item", it)) for it in events]

    if runner is Runner:
        return await read(Runner.run_streamed(an_agent, given, **options))
    async with runner.run_streamed(an_agent, given, **options) as result:
        return await read(result)


def watchers(seen):
    """Hooks for a run and for an agent, which note all that they are shown."""

    class Watcher:
        async def on_llm_end(self, context, agent, response):
            seen.append(f"model {response.output}")

        async def on_tool_end(self, context, agent, tool, result):
            seen.append(f"tool {result}")

        async def on_end(self, context, agent, output):
            seen.append(f"end {output}")

        on_agent_end = on_end

    return type("Run", (Watcher, RunHooks.__origin__), {})(), type("Own", (Watcher, AgentHooks.__origin__), {})()
