"""A plain loop and each real framework behind one interface, with a scripted model. Each is imported when needed."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pydantic import BaseModel

os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
)

KINDS = {
    "plain": ("with_plain_loop", "PlainLoop"),
    "langchain": ("with_langchain", "CreateAgent"),
    "langgraph": ("with_langchain", "PlainGraph"),
    "pydantic_ai": ("with_pydantic_ai", "PydanticAI"),
    "openai_agents": ("with_openai_agents", "OpenAIAgents"),
}
MODES = ("sync", "async", "stream")
SUB_AGENT, HAND_OFF = "billing", "transfer_to_billing"
SUB_AGENT_DOWN = "The billing agent is down."
_ids = count()


def load(kind):
    module, name = KINDS[kind]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


class Report(BaseModel):
    """A structured answer."""

    message: str
    done: list[str]


@dataclass
class Calls:
    """A step of a script. The others are an answer, a `Report`, an exception, or a function that gives a step.

    An answer that ends a script is given again each time the model is asked again.
    """

    calls: list
    text: str = ""
    tasks: dict = field(default_factory=dict)  # the sub-agent's script for each request that these calls make of it


@dataclass
class Reading:
    """A step that is a function of the `Request`."""

    respond: Callable


def call(name, saying="", **arguments):
    return Calls([(name, arguments)], saying)


def together(*steps):
    tasks = {request: script for step in steps for request, script in step.tasks.items()}
    return Calls([one for step in steps for one in step.calls], tasks=tasks)


def delegate(*script):
    """Call the sub-agent, whose model follows this script."""
    request = f"<task {next(_ids)}>"
    return Calls([(SUB_AGENT, {"request": request})], tasks={request: script})


class ToolResult(NamedTuple):
    text: str
    is_error: bool


class Request(NamedTuple):
    """What a model is sent: all of its text, the schemas of its tools by name, and the results of the calls so far."""

    prompt: str
    tools: dict
    results: list


@dataclass
class Reply:
    output: object = None
    paused: bytes | None = None  # all that the framework keeps of a paused run
    streamed: list = field(default_factory=list)

    @property
    def shown(self):
        """All that the user has seen."""
        return f"{''.join(self.streamed)}\n{self.output}"


class Harness:
    """An agent with these tools. With no coordinator, it is the framework alone. Other options go to the adapter."""

    def __init__(
        self,
        tools,
        coordinator=None,
        *,
        mode="sync",
        chat="chat",
        carry="id",  # with no id: the framework's "history", a provider's "transcript", or the user's "text"
        approve=(),  # tools for which the framework pauses
        direct=(),  # tools that end the run
        structured=False,
        prefix="",  # of every tool's name
        sub_agent=None,  # "guarded" or "bare": whether it has the adapter. It has the same tools
        hand_off=False,  # to a second agent with the same tools, which goes on with the same script
        inner=False,  # this is a sub-agent
        **options,
    ):
        self.tools, self.coordinator, self.mode, self.options = list(tools), coordinator, mode, options
        self.chat, self.carry, self.prefix, self.hand_off, self.inner = chat, carry, prefix, hand_off, inner
        self.approve, self.structured, self.direct = approve, structured, direct
        self.script, self.tasks, self.requests, self.sub_agent = [], {}, [], None
        if sub_agent:
            its_coordinator = coordinator if sub_agent == "guarded" else None
            self.sub_agent = type(self)(tools, its_coordinator, mode=mode, chat=chat, inner=True, **options)
            self.tools.append(self.sub_agent.as_sub_agent(sub_agent))
        self.build()

    @property
    def prompts(self):
        return [request.prompt for request in self.requests]

    @property
    def results(self):
        return self.requests[-1].results

    def next_step(self, request):
        self.requests.append(request)
        assert len(self.requests) < 60, "the run does not end"
        script = next((script for task, script in self.tasks.items() if task in request.prompt), self.script)
        step = script[0]
        if len(script) > 1 or isinstance(step, Calls):
            del script[0]
        step = step.respond(request) if isinstance(step, Reading) else step() if callable(step) else step
        if isinstance(step, BaseException):
            raise step
        if not isinstance(step, Calls):
            return step, []
        for task, its_script in step.tasks.items():
            self.sub_agent.tasks[task] = list(its_script)
        return step.text, [(name, arguments, f"call_{os.getpid()}_{next(_ids)}") for name, arguments in step.calls]

    def ask(self, *script, user="ada", id=None, prompt="Hello"):
        """Send a message. `id` is the one that the user's client gave it."""
        self.script = list(script)
        return self._checked(self.run(prompt, user, id))

    def resume(self, paused, *script, approved=True, user="ada"):
        self.script = list(script)
        return self._checked(self.go_on(paused, approved, user))

    def _checked(self, reply):
        if self.mode == "stream" and isinstance(reply.output, str) and not (self.direct or self.inner):
            assert "".join(reply.streamed).endswith(reply.output), f"the stream does not end with the answer: {reply}"
        return reply

    def as_sub_agent(self, how):
        """A tool that asks this agent. As such tools often do, it reports an outage instead of raising."""

        def billing(request: str) -> str:
            """Ask the billing agent."""
            try:
                return self.consult(request)
            except ConnectionError:
                return SUB_AGENT_DOWN

        async def abilling(request: str) -> str:
            """Ask the billing agent."""
            try:
                return await self.aconsult(request)
            except ConnectionError:
                return SUB_AGENT_DOWN

        abilling.__name__ = SUB_AGENT
        return self.tool(abilling if self.is_async else billing)


def words(text):
    first, *others = text.split(" ")
    return [first, *(f" {word}" for word in others)] if text else []
