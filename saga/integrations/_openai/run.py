"""One run of the SDK as a turn, or as a sub-agent's part in one."""

from __future__ import annotations

import json
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from agents import (
    Agent,
    FunctionTool,
    RunConfig,
    RunResult,
    RunResultStreaming,
    RunState,
    ToolCallOutputItem,
    ToolExecutionConfig,
)
from agents._tool_identity import get_function_tool_lookup_key_for_call, get_function_tool_lookup_key_for_tool
from agents.run_internal.tool_execution import _execute_tool_output_guardrails
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from .._run import AgentRun, Withheld, setting
from . import history, invokers, tools

KEY = "saga_turn"  # in the context's `tool_input`, which a RunState keeps: the conversation and the turn
STAMPS = "saga_stamps"  # beside it, if the conversation has no id of the application's

# Weak, since a staged call keeps its context variables.
_current: ContextVar[weakref.ref[OpenAIRun] | None] = ContextVar("saga.openai_run", default=None)


def current() -> OpenAIRun | None:
    return ref() if (ref := _current.get()) else None


@dataclass
class Ordering(ToolExecutionConfig):
    """A run's own settings, which the SDK reads anew for each response's calls."""

    usual: int | None = None  # the application's limit

    @classmethod
    def of(cls, given: ToolExecutionConfig | None) -> Ordering:
        given = given or ToolExecutionConfig()
        usual = given.usual if isinstance(given, Ordering) else given.max_function_tool_concurrency
        return cls(usual, given.pre_approval_tool_input_guardrails, usual)


class OpenAIRun(AgentRun):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config: RunConfig | None = None
        self.ordering = Ordering()
        self.started = False  # the SDK has begun it, so any other run in its context is a sub-agent's
        self.stamps = False
        self.agent: Agent[Any] | None = None
        self.asking = False  # the next call of a model is the run's own
        self.feedback: str | None = None  # empty once the model has been given it
        self.calls: dict[str, tuple[Any, Agent[Any] | None]] = {}  # by id: those in any of its models' histories
        self._asked: list[str] = []  # the ids of the last response's calls, which a hand-off's filter may take out
        self.expected: dict[str, tuple[str, Any]] = {}  # by id: the last response's, until they reach the turn
        self.cover: str | None = None  # what hooks and streams get in place of an answer that they must not show
        self.covered: list[Any] = []  # the output that has that answer
        self.put_off: list[Callable[[], Awaitable[None]]] = []  # hooks for tools whose output may be the answer
        self.ended_with: Withheld | None = None  # the statement for a run that a tool ended
        self.misuse: Exception | None = None  # of a sub-agent, which the SDK would turn into text for the model

    def as_current(self) -> AbstractContextManager[None]:
        return setting(_current, weakref.ref(self))

    def context_of(self, effect: str, call_id: str) -> ToolContext[Any]:
        unknown = {"type": "function_call", "name": effect, "arguments": "{}"}
        item, agent = self.calls.get(call_id, (unknown, self.agent))
        call = ResponseFunctionToolCall.model_validate({"call_id": call_id, **dict(item)})
        return ToolContext.from_agent_context(self.source, call_id, call, agent, run_config=self.config)

    def recall(self, items: list[Any]) -> None:
        """Calls that came before the user's last message are not this run's, even if that message is a retry."""
        for id, item in history.calls_in(items).items():
            self.calls.setdefault(id, (item, self.agent))
        self.remember([*history.calls_in(history.since_the_user_spoke(items)), *self._asked])

    def resume(self, state: RunState[Any]) -> None:
        self.told = self.unjudged = True  # the input is fixed, so news waits for the gate
        self.agent = state._current_agent
        self.recall([item for response in state._model_responses for item in response.output])
        done = {item.call_id for item in state._generated_items if isinstance(item, ToolCallOutputItem)}
        asked = state._last_processed_response.functions if state._last_processed_response else []
        self._await([(it.tool_call, it.function_tool) for it in asked if it.tool_call.call_id not in done])

    def receive(self, output: list[Any], offered: Iterable[Any], hand_offs: Collection[str]) -> list[Any]:
        """Note a response's calls. Arguments are mended here, so that approvals and guardrails see what is sent."""
        by_key = {get_function_tool_lookup_key_for_tool(it): it for it in offered if isinstance(it, FunctionTool)}
        mended, calls = list(output), []
        for n, item in enumerate(output):
            if item.type == "function_call" and item.name not in (*hand_offs, "json_tool_call"):
                tool = by_key.get(get_function_tool_lookup_key_for_call(item))
                given, effect = invokers.parsed(item.arguments), tool and self.effect_of(tool)
                if given and effect and (repaired := self.setup.repaired(effect, given)) != given:
                    mended[n] = item.model_copy(update={"arguments": json.dumps(repaired, ensure_ascii=False)})
                calls.append((mended[n], tool))
        self._await(calls)
        return mended

    def _await(self, calls: list[tuple[Any, FunctionTool | None]]) -> None:
        """The SDK starts a response's calls all at once, unless it is told to take them in turn."""
        self.expected, self._asked, writes, ordered = {}, [call.call_id for call, _ in calls], False, 0
        for call, tool in calls:
            if tool is None:
                self.expected[call.call_id] = call.name, call.arguments
            elif effect := self.effect_of(tool):
                self.expected[call.call_id] = effect, invokers.parameters_of(tool, call.arguments)
                writes |= effect not in self.setup.contracts or not self.setup.contracts[effect].read_only
                ordered += 1
            else:
                ordered += tool._is_agent_tool
        self.ordering.max_function_tool_concurrency = 1 if writes and ordered > 1 else self.ordering.usual

    def effect_of(self, tool: FunctionTool) -> str | None:
        return None if tool is OUTCOMES else tools.route(self.setup, tool)

    def stopped(self, but: Collection[str | None] = ()) -> list[tuple[str, Any]]:
        return [self.expected.pop(id) for id in list(self.expected) if id not in but]

    async def past_guardrails(self, text: str) -> str:
        """News or feedback, once each result in it has been put to its tool's output guardrails."""
        for effect, call_id, value, words in self.quoted_in(text):
            contract = self.setup.contracts.get(effect)
            if guardrails := contract and tools.output_guardrails.get(contract):
                verdict = await _execute_tool_output_guardrails(
                    func_tool=cast(Any, SimpleNamespace(tool_output_guardrails=guardrails)),
                    tool_context=self.context_of(effect, call_id),
                    agent=cast(Any, self.agent),
                    real_result=value,
                    tool_output_guardrail_results=[],
                )
                text = text.replace(words, f" {verdict.output}") if verdict.is_rejection else text
        return text

    async def catch_up(self) -> None:
        while self.put_off:
            await self.put_off.pop(0)()

    async def conclude(self, result: RunResult | RunResultStreaming) -> None:
        """A pause, or the gate for a run that a limit ended."""
        await self.catch_up()
        if result.interruptions:
            if not self.joined:
                result.context_wrapper.tool_input = {KEY: list(self.ids), STAMPS: self.stamps}
            await self.adrive(self.refuse(self.stopped(but={item.call_id for item in result.interruptions})))
            await self.adrive(self.pause())
        elif self.unjudged:
            await self.adrive(self.refuse(self.stopped()))
            await self.adrive(self.cut_off())
            answer = await self.adrive(self.judge(result.final_output, ask_again=False))
            if answer.statement is not None:
                self.ended_with, result.final_output = Withheld.of(answer, result.final_output), answer.text
        is_shown_by_events = isinstance(result, RunResultStreaming) and not self.joined
        if self.ended_with and (is_shown_by_events or not isinstance(result.final_output, str)):
            raise self.ended_with


async def _outcomes(context: ToolContext[Any], arguments: str) -> str:
    if (run := current()) and run.feedback:
        feedback, run.feedback = run.feedback, ""
        return await run.past_guardrails(feedback)
    return "There is nothing new."


OUTCOMES = FunctionTool(
    "real_outcomes",
    "Gives the real outcomes of earlier calls. The system calls it when there is need.",
    {"type": "object", "properties": {}, "required": [], "additionalProperties": False},
    _outcomes,
)
