"""The gate for the OpenAI Agents SDK. It sits around the model, so an answer that it stops reaches no session."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, cast
from uuid import uuid4

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    RunState,
    ToolCallOutputItem,
)
from agents.tool_context import ToolContext
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
)

from .._engine.core.steps import Procedure
from ._run import AgentRun

_NO_ID = "__fake_id__"  # the SDK leaves this id out of what it sends to a provider
_FAILURES = ("error", "response.error", "response.failed", "response.incomplete")


class OpenAIRun(AgentRun):
    agent: Agent[Any] | None = None  # whose model is being called, if its answer would be the turn's
    feedback = ""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.expected: dict[str, str] = {}  # by call id: the model's last calls that have not reached the turn

    def context_of(self, effect: str, call_id: str) -> ToolContext[Any]:
        return ToolContext(self.source.context, self.source.usage, effect, call_id, "{}", agent=self.agent)

    def resume(self, state: RunState[Any]) -> None:
        self.told = self.unjudged = True  # the input is fixed, so news waits for the gate
        done = {item.call_id for item in state._generated_items if isinstance(item, ToolCallOutputItem)}
        waiting = (item for item in state.get_interruptions() if item.call_id not in done)
        self.expected = {item.call_id or "": item.name or "" for item in waiting}

    def stopped(self, but: Collection[str | None] = ()) -> list[str]:
        return [self.expected.pop(id) for id in list(self.expected) if id not in but]

    def review(self, output: list[Any], schema: Any, live: bool) -> Procedure[tuple[list[Any], str]]:
        """What the runner is given for the model's output, and the text that a stream must add for it."""
        answered = {item.call_id for item in output if item.type.endswith("_output") and hasattr(item, "call_id")}
        calls = [item for item in output if getattr(item, "call_id", None) not in (None, *answered)]
        if calls or any(item.type == "mcp_approval_request" for item in output):
            self.expected = {call.call_id: call.name for call in calls if call.type == "function_call"}
            return [item for item in output if live or item.type != "message"], ""
        messages = [item for item in output if item.type == "message"]
        parts = messages[-1].content if messages else []
        said: Any = "".join(part.text for part in parts if part.type == "output_text")
        if any(part.type == "refusal" for part in parts):
            return output, ""
        if schema is not None and not schema.is_plain_text():
            try:
                said = schema.validate_json(said)
            except ModelBehaviorError:
                return output, ""  # the runner raises it
        behavior = self.agent and self.agent.tool_use_behavior
        ask_again = behavior == "run_llm_again" or isinstance(behavior, dict)  # else the feedback might end the run
        answer = yield from self.judge(said, shown=live, ask_again=ask_again)
        if answer.feedback is not None:
            self.feedback, id = answer.feedback, f"call_{uuid4().hex[:24]}"
            return [ResponseFunctionToolCall(type="function_call", name=OUTCOMES.name, call_id=id, arguments="{}")], ""
        if answer.statement is None:
            return output, ""
        content = ResponseOutputText(type="output_text", text=answer.text, annotations=[])
        message = ResponseOutputMessage(
            id=_NO_ID, type="message", role="assistant", status="completed", content=[content]
        )
        return [message], answer.rest


current: ContextVar[OpenAIRun | None] = ContextVar("saga.openai_run", default=None)


async def _outcomes(context: ToolContext[Any], arguments: str) -> str:
    run = current.get()
    feedback = run.feedback if run else ""
    if run:
        run.feedback = ""
    return feedback or "There is nothing new."


OUTCOMES = FunctionTool(
    "real_outcomes",
    "Called for you when you answer, if calls have turned out otherwise than you were told. Never call it yourself.",
    {"type": "object", "properties": {}, "required": [], "additionalProperties": False},
    _outcomes,
)


class GatedModel(Model):
    def __init__(self, model: Model) -> None:
        self._model = model
        for name in vars(Model).keys() - vars(GatedModel).keys():
            if callable(getattr(Model, name)) and not name.startswith("__"):
                setattr(self, name, getattr(model, name))

    @classmethod
    def of(cls, model: Model) -> Model:
        return model if isinstance(model, cls) else cls(model)

    def __getattr__(self, name: str) -> Any:
        if name == "_model":  # a copy is being made
            raise AttributeError(name)
        return getattr(self._model, name)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        run = current.get()
        if run is None or run.agent is None:
            return await self._model.get_response(*args, **kwargs)
        live = not run.holding
        response = await self._model.get_response(*args, **kwargs)
        output, _ = await run.adrive(run.review(response.output, _schema(args, kwargs), live))
        return replace(response, output=output)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        run = current.get()
        run = run if run and run.agent else None
        live, held, items = run is None or not run.holding, list[Any](), list[Any]()
        async with aclosing(cast(Any, self._model.stream_response(*args, **kwargs))) as events:
            async for event in events:
                if event.type == "response.output_item.done":
                    items.append(event.item)
                if run and event.type == "response.completed":
                    said = event.response.output or items
                    output, rest = await run.adrive(run.review(said, _schema(args, kwargs), live))
                    if output == said:
                        for earlier in held:
                            yield earlier
                    elif rest:
                        yield _delta(rest, event)
                    yield event.model_copy(update={"response": event.response.model_copy(update={"output": output})})
                elif live or event.type in _FAILURES:
                    yield event
                else:
                    held.append(event)


class GatedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        return GatedModel.of(self._provider.get_model(model_name))

    async def aclose(self) -> None:
        await self._provider.aclose()


def _schema(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[4] if len(args) > 4 else kwargs.get("output_schema")


def _delta(text: str, before: Any) -> ResponseTextDeltaEvent:
    return ResponseTextDeltaEvent(
        type="response.output_text.delta",
        delta=text,
        item_id=_NO_ID,
        output_index=0,
        content_index=0,
        logprobs=[],
        sequence_number=before.sequence_number,
    )
