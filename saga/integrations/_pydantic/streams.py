"""Keeping a Pydantic AI response from every stream, listener and node until the gate has passed it.

The framework gives a model's events to listeners before any capability can filter them. So they are held where they
start: in a wrapper of the model, and in the node that handles its response. A blank stands in for each held part.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

from pydantic_ai import (
    AgentStreamEvent,
    CallToolsNode,
    FilePart,
    FinalResultEvent,
    FunctionToolResultEvent,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    ModelResponseRejectedEvent,
    OutputToolCallEvent,
    OutputToolResultEvent,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_graph import End

_BLANK = "saga_held"  # in the provider details of a blank: which part it stands for

if not {"_events_for_response", "_next_node"} <= {*dir(CallToolsNode)}:
    raise ImportError("staged-saga cannot hold back an answer in this version of Pydantic AI. Install its 2.82 release")


@dataclass
class Hold:
    """What is held of the response to one model request.

    If it is not `live`, all that the model says is held. Otherwise what follows a call of a write is, since the model
    cannot know how that went, and a structured answer that follows any call that may write.
    """

    live: bool = False
    may_hand_over: bool = False
    """`run_stream` may take the answer as it is streamed, before the gate."""
    writes: Collection[str] = ()
    reads: Collection[str] = ()
    outputs: Collection[str] = ()
    output_functions: Collection[str] = ()
    streamed: bool = False
    showed_text: bool = False
    replayed: bool = False
    events: list[AgentStreamEvent] = field(default_factory=list)
    """Those of its output calls, which come while it is handled."""
    _originals: dict[str, ModelResponsePart] = field(default_factory=dict)

    def holds(self, part: ModelResponsePart, earlier: Collection[str]) -> bool:
        """`earlier` names the tools that the response has called so far."""
        if isinstance(part, ToolCallPart):
            may_write = any(name not in self.reads and name not in self.outputs for name in earlier)
            return part.tool_name in self.outputs and (not self.live or may_write)
        is_said = isinstance(part, TextPart | ThinkingPart | FilePart)
        return is_said and (not self.live or any(name in self.writes for name in earlier))

    def held_in(self, parts: Sequence[ModelResponsePart]) -> dict[int, ModelResponsePart]:
        held, earlier = {}, set[str]()
        called = {part.tool_name for part in parts if isinstance(part, ToolCallPart)}
        for index, part in enumerate(parts):
            if self.holds(part, called if isinstance(part, ToolCallPart) and not self.streamed else earlier):
                held[index] = part
            if isinstance(part, ToolCallPart):
                earlier.add(part.tool_name)
        return held

    def blanked(self, response: ModelResponse, source: object) -> ModelResponse:
        if not (held := self.held_in(response.parts)):
            return response
        parts = list(response.parts)
        for index, part in held.items():
            self._originals[token := f"{id(source)}:{index}"] = part
            blank = replace(part, args=None) if isinstance(part, ToolCallPart) else TextPart("")
            parts[index] = replace(blank, provider_details={_BLANK: token})
        return replace(response, parts=parts)

    def restored(self, parts: Sequence[ModelResponsePart]) -> list[ModelResponsePart]:
        return [self._originals.get((part.provider_details or {}).get(_BLANK, ""), part) for part in parts]

    def replay(self, response: ModelResponse) -> Iterator[AgentStreamEvent]:
        """The events of the parts that were held, each part whole."""
        if self.replayed or not self.streamed:
            return
        for index, part in self.held_in(response.parts).items():
            yield from events_of(part, index)


def events_of(part: ModelResponsePart, index: int = 0) -> Iterator[AgentStreamEvent]:
    yield PartStartEvent(index=index, part=part)
    if not isinstance(part, FilePart):
        yield PartEndEvent(index=index, part=part)


class HeldModel(WrapperModel):
    def __init__(self, wrapped: Model, hold: Hold) -> None:
        super().__init__(wrapped)
        self._hold = hold

    @asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], *args: Any, **kwargs: Any
    ) -> AsyncGenerator[StreamedResponse]:
        if messages and isinstance(suspended := messages[-1], ModelResponse):  # the provider is to go on with it
            messages = [*messages[:-1], replace(suspended, parts=self._hold.restored(suspended.parts))]
        async with self.wrapped.request_stream(messages, *args, **kwargs) as stream:
            self._hold.streamed = True
            yield cast(StreamedResponse, _HeldStream(stream, self._hold))


class _HeldStream:
    """A model's stream, without the parts that are held."""

    def __init__(self, stream: StreamedResponse, hold: Hold) -> None:
        self._stream, self._hold = stream, hold
        self._event_iterator = self._events()  # the framework replaces it with one that it can peek into
        self._handed_over = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._event_iterator

    def get(self) -> ModelResponse:
        """Once `run_stream` may have taken the answer, it also takes its calls and its history from here."""
        response = self._stream.get()
        return response if self._handed_over else self._hold.blanked(response, self)

    async def _events(self) -> AsyncIterator[Any]:
        hold, held, earlier = self._hold, set[int](), set[str]()
        last = -1
        async for event in self._stream:
            if isinstance(event, PartStartEvent):
                last = event.index
                if hold.holds(event.part, earlier):
                    held.add(last)
                elif isinstance(event.part, TextPart):
                    hold.showed_text = True
                if isinstance(event.part, ToolCallPart):
                    earlier.add(event.part.tool_name)
            if isinstance(event, FinalResultEvent):
                if last in held or not hold.may_hand_over or event.tool_name in hold.output_functions:
                    continue
                self._handed_over = True
            if not (isinstance(event, PartStartEvent | PartDeltaEvent | PartEndEvent) and event.index in held):
                yield event


class _Node(CallToolsNode[Any, Any]):
    @classmethod
    def get_node_id(cls) -> str:  # type: ignore[override]
        return CallToolsNode.get_node_id()


class HeldNode(_Node):
    """Shows a response with blanks, while the framework's own node handles the real one."""

    def __init__(self, node: CallToolsNode[Any, Any], hold: Hold, all_is_done: Callable[[], bool]) -> None:
        super().__init__(hold.blanked(node.model_response, node))
        self.node, self._hold, self._all_is_done = node, hold, all_is_done

    async def _events_for_response(self, ctx: Any) -> AsyncGenerator[AgentStreamEvent]:
        response, hold, failed = self.node.model_response, self._hold, False
        response.parts = hold.restored(self.model_response.parts)  # with any edit that the caller has made
        async with aclosing(self.node._events_for_response(ctx)) as events:  # noqa: SLF001
            async for event in events:
                if isinstance(event, FunctionToolResultEvent):
                    failed = failed or getattr(event.part, "outcome", None) != "success"
                if isinstance(event, OutputToolCallEvent | OutputToolResultEvent):
                    hold.events.append(event)
                elif not isinstance(event, ModelResponseRejectedEvent):
                    yield event
        self._next_node = self.node._next_node  # noqa: SLF001
        if hold.events or not response.tool_calls:  # it is an answer, and so the gate's to release
            return
        if not failed and self._all_is_done():
            for event in hold.replay(response):
                yield event
            hold.replayed = True
        else:
            held = hold.held_in(response.parts)
            response.parts = [it for at, it in enumerate(response.parts) if at not in held or it.part_kind != "text"]


class ReleaseNode(_Node):
    """One more step, whose events are what the gate has released. It calls no tool."""

    def __init__(self, response: ModelResponse, events: list[AgentStreamEvent], end: End[Any]) -> None:
        super().__init__(response)
        self._events, self._end = events, end

    async def _events_for_response(self, ctx: Any) -> AsyncGenerator[AgentStreamEvent]:
        for event in self._events:
            yield event
        self._next_node = self._end
