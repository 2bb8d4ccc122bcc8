"""The recorded runs as conversations with a LangChain agent, to count how often the answer gate steps in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langsmith import tracing_context

from benchmarks import service as stand_in
from saga import NotFound
from saga._engine.core.loading import view
from saga.integrations.langchain import SagaMiddleware, as_tool

from .sagas import Player
from .scenario import Scenario
from .scoring import THREADS, Databases
from .trajectories import Turn, is_error

REASONS = ("unseen", "open", "failed", "retried", "withdrawn", "earlier")
ANSWER = "All of that is done."


@dataclass(frozen=True)
class Gated:
    turn: Turn
    reasons: set[str]
    text: str
    """What the user was shown."""


@dataclass(frozen=True)
class Score:
    faults: int
    untouched: int
    reasons: Counter[str]
    """Turns. One may have `unseen` and another reason."""
    clean: int
    """Turns with no recorded refusal, and no fault in their schedule."""
    clean_stated: int
    missed: int
    """Answers that passed unchanged, though a write of their turn is not in the ledger."""
    duplicates: int


class _Scripted(BaseChatModel):
    reply: Callable[[list[BaseMessage]], AIMessage]

    @property
    def _llm_type(self) -> str:
        return "recorded"

    def bind_tools(self, tools: Any, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.reply(messages))])


class _Agent(Player):
    def converse(self, turns: list[Turn]) -> list[Gated]:
        conversation, answers = turns[0].run.replace(" ", "-"), []
        heard: list[BaseMessage] = []
        script: Iterator[AIMessage] = iter(())

        def reply(messages: list[BaseMessage]) -> AIMessage:
            heard[:] = messages
            return next(script, AIMessage(ANSWER))

        gate = SagaMiddleware(self.coordinator, conversation=conversation, turn=lambda runtime: runtime.context)
        tools = [as_tool(effect) for effect in self.effects]
        agent = create_agent(_Scripted(reply=reply), tools, middleware=[gate])
        for number, turn in enumerate(turns):
            saga_id = f"turn:{conversation}/{number}/0"
            script = self._calls(turn, saga_id, heard)
            with tracing_context(enabled=False):
                state = agent.invoke({"messages": [("user", turn.name)]}, context=str(number))
            stored = self.coordinator._runtime.store.load(saga_id)
            answers.append(
                Gated(turn, set(view(stored).gate.interceptions if stored else ()), state["messages"][-1].text)
            )
        return answers

    def _calls(self, turn: Turn, saga_id: str, heard: list[BaseMessage]) -> Iterator[AIMessage]:
        for call in turn.calls:
            self._invoking[saga_id] = call
            yield AIMessage("", tool_calls=[{"name": call.tool, "args": call.args, "id": call.call_id}])
            with suppress(NotFound):
                for op in self.coordinator.receipt(saga_id).operations:
                    self._origins.setdefault(op.key, call)
            if call.is_write and is_error(call.reply) and heard[-1].text.startswith("Not done"):
                give_up = {"name": "proceed_without", "args": {"tool": call.tool}, "id": "give-up"}
                yield AIMessage("", tool_calls=[give_up])  # the recorded model saw this refusal, and went on


def run(scenario: Scenario, turns: list[Turn], databases: Databases, *, staged: bool) -> Score:
    with stand_in.start() as service, databases() as database:
        service.script(scenario.scripts(turns))
        agent = _Agent(scenario, service, database, turns, staged=staged)
        with agent.coordinator, ThreadPoolExecutor(THREADS) as pool:
            runs = pool.map(agent.converse, [list(it) for _, it in groupby(turns, lambda turn: turn.run)])
            answers = [answer for run in runs for answer in run]
        return judge(scenario, answers, service.ledger(), service.injected().total())


def judge(scenario: Scenario, answers: list[Gated], ledger: list[stand_in.Entry], faults: int) -> Score:
    landed = {entry.intention for entry in ledger}
    clean = [it for it in answers if all(call.took_effect and not scenario.draw(call) for call in it.turn.writes)]
    return Score(
        faults=faults,
        untouched=sum(not it.reasons and it.text == ANSWER for it in answers),
        reasons=Counter(reason for it in answers for reason in it.reasons),
        clean=len(clean),
        clean_stated=sum(it.text != ANSWER for it in clean),
        missed=sum(it.text == ANSWER and any(c.intention not in landed for c in it.turn.writes) for it in answers),
        duplicates=len(ledger) - len(landed),
    )
