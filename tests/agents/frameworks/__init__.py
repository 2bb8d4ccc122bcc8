"""Each real framework behind one interface, with its scripted model. A module is imported when a test needs it."""

import importlib
import os
from dataclasses import dataclass, field
from itertools import count

from pydantic import BaseModel

os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
)

KINDS = {
    "langchain": ("with_langchain", "CreateAgent"),
    "langgraph": ("with_langchain", "PlainGraph"),
    "pydantic_ai": ("with_pydantic_ai", "PydanticAI"),
    "openai_agents": ("with_openai_agents", "OpenAIAgents"),
}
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
    """A step of a script. The others are an answer, a `Report`, an exception, or a function that gives a step."""

    calls: list
    text: str = ""


def call(name, saying="", **arguments):
    return Calls([(name, arguments)], saying)


def together(*steps):
    return Calls([one for step in steps for one in step.calls])


@dataclass
class Reply:
    output: object = None
    paused: bytes | None = None  # all that the framework keeps of a paused run
    streamed: list = field(default_factory=list)


class Harness:
    """An agent with these tools. With no coordinator, it is the framework alone."""

    def __init__(self, tools, coordinator=None, *, mode="sync", approve=(), structured=False, direct=(), **options):
        self.tools, self.coordinator, self.mode, self.options = tools, coordinator, mode, options
        self.approve, self.structured, self.direct = approve, structured, direct
        self.script, self.prompts = [], []
        self.build()

    def next_step(self, prompt):
        self.prompts.append(prompt)
        step = self.script.pop(0)
        step = step() if callable(step) else step
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, Calls):
            return step.text, [(name, arguments, f"call_{os.getpid()}_{next(_ids)}") for name, arguments in step.calls]
        return step, []

    def ask(self, *script, user="ada"):
        self.script = list(script)
        return self.run("Hello", user)

    def resume(self, paused, *script, approved=True, user="ada"):
        self.script = list(script)
        return self.go_on(paused, approved, user)


def words(text):
    first, *others = text.split(" ")
    return [first, *(f" {word}" for word in others)] if text else []
