"""The gate sits around the model, so an answer that it stops reaches no session, hook or stream."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, cast
from uuid import uuid4

from agents import Model, ModelBehaviorError, ModelProvider, ModelResponse, RunConfig
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.run_config import CallModelData, ModelInputData
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
)

from . import history
from .run import OUTCOMES, OpenAIRun, Ordering, current

_FAILURES = ("error", "response.error", "response.failed", "response.incomplete")
_PARAMETERS = list(inspect.signature(Model.get_response).parameters)[1:]


def configure(run: OpenAIRun, config: RunConfig) -> None:
    """Give the run its own settings. Those that a sub-agent inherits are an outer run's."""
    theirs, provider = config.call_model_input_filter, config.model_provider
    run.ordering = Ordering.of(config.tool_execution)
    run.config = replace(
        config,
        model=GatedModel.of(config.model) if isinstance(config.model, Model) else config.model,
        model_provider=provider if isinstance(provider, GatedProvider) else GatedProvider(provider),
        call_model_input_filter=theirs if isinstance(theirs, _BeforeModel) else _BeforeModel(theirs),
        tool_execution=run.ordering,
    )


@dataclass
class _BeforeModel:
    theirs: Any

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        data.model_data.input = [history.unstamped(item) for item in data.model_data.input]
        if run := current():
            run.agent = data.agent
            run.recall(data.model_data.input)
            await run.catch_up()
            await run.adrive(run.before_model(run.stopped()))
        result = self.theirs(data) if self.theirs else data.model_data
        result = await result if inspect.isawaitable(result) else result
        if run:
            run.asking = True
        return cast(ModelInputData, result)


class _Request:
    """One call of the run's model."""

    def __init__(self, run: OpenAIRun, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.run, self.live = run, not run.holding
        self._given = given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        hidden = {control.name for control in run.setup.controls} - run.offered()
        shown = [it for it in given["tools"] if it is not OUTCOMES and it.name not in hidden]
        if not (shown or given["handoffs"]):  # some providers refuse a history with calls in a request with no tools
            called = {history.field(call, "name") for call in history.calls_in(given["input"]).values()}
            shown = [it for it in given["tools"] if it.name in called]
        sent: dict[str, Any] = given | {"tools": shown}
        self.args, self.kwargs = [sent[it] for it in _PARAMETERS[: len(args)]], {it: sent[it] for it in kwargs}
        self.is_whole = True  # none of the model's output was taken out
        self.rest = ""  # what a stream must add
        self._hit_a_limit = False

    async def review(self, output: list[Any], usage: Any) -> list[Any]:
        """What the runner is given for the model's output."""
        self.run.asking = False
        limit = self._given["model_settings"].max_tokens  # over Chat Completions, the SDK gives no other sign
        is_spent = bool(limit and usage and usage.output_tokens >= limit)
        self._hit_a_limit = is_spent or any(getattr(it, "status", None) == "incomplete" for it in output)
        try:
            return await self._review(output)
        except BaseException:
            self.run.asking = True  # a timeout of the model's may have cut the commit short, and the SDK may try again
            raise

    async def _review(self, output: list[Any]) -> list[Any]:
        run = self.run
        answered = {item.call_id for item in output if item.type.endswith("_output") and hasattr(item, "call_id")}
        calls = [item for item in output if getattr(item, "call_id", None) not in (None, *answered)]
        if calls or any(item.type == "mcp_approval_request" for item in output):
            kept = [item for item in output if self.live or item.type != "message"]
            self.is_whole = len(kept) == len(output)
            output = run.receive(kept, self._given["tools"], [it.tool_name for it in self._given["handoffs"]])
            stamped = "function_call" if run.agent and run.agent.tool_use_behavior != "run_llm_again" else None
        else:
            output, stamped = await self._answer(output), "message"
        if not run.stamps or run.covered:
            return output
        stamp = run.ids[0] if run.needs_a_stamp or run.expected else history.NO_CALL_YET
        return [history.stamped(it, stamp) if it.type == stamped else it for it in output]

    async def _answer(self, output: list[Any]) -> list[Any]:
        run, schema = self.run, self._given["output_schema"]
        messages = [item for item in output if item.type == "message"]
        if not messages and any(item.type != "reasoning" for item in output):
            return output  # a hosted tool has run, and the SDK will call the model again
        parts = messages[-1].content if messages else []
        said: Any = "".join(part.text for part in parts if part.type == "output_text")
        if any(part.type == "refusal" for part in parts):
            return output
        if schema is not None and not schema.is_plain_text():
            try:
                said = schema.validate_json(said)
            except ModelBehaviorError:
                return self._covered(output, "")  # the runner raises it
        if self._hit_a_limit:
            await run.adrive(run.cut_off())
        ask_again = not self._hit_a_limit and any(it is OUTCOMES for it in self._given["tools"])
        answer = await run.adrive(run.judge(said, shown=self.live, ask_again=ask_again))
        if answer.feedback is not None:
            run.feedback, self.is_whole, id = answer.feedback, False, f"call_{uuid4().hex[:24]}"
            return [ResponseFunctionToolCall(type="function_call", name=OUTCOMES.name, call_id=id, arguments="{}")]
        if answer.statement is not None:
            output, self.is_whole, self.rest = [message(answer.text)], False, answer.rest
        # A sub-agent's answer goes on to its caller, and the outermost gate has yet to judge what it may claim.
        return self._covered(output, answer.statement or "") if run.joined else output

    def _covered(self, output: list[Any], cover: str) -> list[Any]:
        if not self.live:
            self.run.cover, self.run.covered, self.is_whole, self.rest = cover, output, False, cover
        return output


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
        run = current()
        if run is None or not run.asking:
            return await self._model.get_response(*args, **kwargs)
        request = _Request(run, args, kwargs)
        response = await self._model.get_response(*request.args, **request.kwargs)
        return replace(response, output=await request.review(response.output, response.usage))

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        run = current()
        request = _Request(run, args, kwargs) if run and run.asking else None
        given, named = (request.args, request.kwargs) if request else (list(args), kwargs)
        held, items = list[Any](), list[Any]()
        async with aclosing(cast(Any, self._model.stream_response(*given, **named))) as events:
            async for event in events:
                if event.type == "response.output_item.done":
                    items.append(event.item)
                if request and event.type == "response.completed":
                    output = await request.review(event.response.output or items, event.response.usage)
                    for earlier in held if request.is_whole else ():
                        yield earlier
                    if request.rest:
                        yield _delta(request.rest, event)
                    yield with_output(event, output)
                elif request is None or request.live:
                    yield event
                elif event.type in _FAILURES:
                    yield with_output(event, []) if hasattr(event, "response") else event
                else:
                    held.append(event)


class GatedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        return GatedModel.of(self._provider.get_model(model_name))

    async def aclose(self) -> None:
        await self._provider.aclose()


def message(text: str) -> ResponseOutputMessage:
    content = ResponseOutputText(type="output_text", text=text, annotations=[])
    return ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[content]
    )


def with_output(event: Any, output: list[Any]) -> Any:
    return event.model_copy(update={"response": event.response.model_copy(update={"output": output})})


def _delta(text: str, before: Any) -> ResponseTextDeltaEvent:
    return ResponseTextDeltaEvent(
        type="response.output_text.delta",
        delta=text,
        item_id=FAKE_RESPONSES_ID,
        output_index=0,
        content_index=0,
        logprobs=[],
        sequence_number=before.sequence_number,
    )
