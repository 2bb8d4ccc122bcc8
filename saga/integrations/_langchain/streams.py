"""Keeps what a model says from callbacks, and so from every stream, until the gate has passed it.

Streams, `astream_events` and `astream_log` are all callback handlers. As each run starts under a `Hold`, its handlers
are swapped for relays, which keep the events that carry its output. Tracers are left alone, so a trace shows what the
model really said.
"""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.callbacks.manager import ahandle_event, handle_event
from langchain_core.language_models._compat_bridge import message_to_events
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables.config import ensure_config, get_callback_manager_for_config
from langchain_core.tracers._streaming import _V2StreamingCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langchain_core.tracers.core import _TracerCore

from ..._engine.core.steps import Invoke, Procedure
from .graphs import caller
from .tracker import Tracker

# The events that carry output, each with the property by which a handler declines it.
_HELD = {
    "on_llm_new_token": "ignore_llm",
    "on_stream_event": "ignore_llm",
    "on_llm_end": "ignore_llm",
    "on_chain_end": "ignore_chain",
}
_IGNORED_BY = {**_HELD, "on_chat_model_start": "ignore_chat_model"}


class _Event(NamedTuple):
    handler: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Relay:
    """Stands for a handler in one run. It passes for one of the same class, by which a model decides how to stream."""

    def __init__(self, handler: BaseCallbackHandler, events: list[_Event]) -> None:
        self._handler, self._events = handler, events

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._handler.__class__

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._handler, name)
        if name in _HELD:
            return functools.partial(self._keep, name)
        return (lambda run_id, output: output) if name in ("tap_output_iter", "tap_output_aiter") else own

    def _keep(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._events.append(_Event(self._handler, name, args, kwargs))
        # LangGraph streams any message in a node's output whose id it has not seen.
        if name == "on_llm_end" and isinstance(seen := getattr(self._handler, "seen", None), set):
            seen.update(message.id for message in _messages(args[0]))


class Hold(BaseCallbackHandler):
    """Holds the output of the runs that start while it is `current` and `applies()`. `release` must follow."""

    run_inline = raise_error = True

    def __init__(self, applies: Callable[[], bool], *, chains: bool) -> None:
        self._applies, self._chains = applies, chains
        self._events: list[_Event] = []
        self._lock = threading.Lock()
        self._listeners: Sequence[BaseCallbackHandler] = ()  # of the last model call, with the model's own
        self.made: dict[UUID, list[BaseMessage]] = {}  # by each model call, in order; nothing until it has ended well

    def on_chat_model_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        self._listeners, self.made[run_id] = self._relay(), []

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id in self.made:
            self.made[run_id] = _messages(response)

    def on_llm_start(self, *args: Any, **kwargs: Any) -> None:
        self._relay()

    def on_chain_start(self, *args: Any, **kwargs: Any) -> None:
        if self._chains:
            self._relay()

    def _relay(self) -> Sequence[BaseCallbackHandler]:
        """Only the manager that is starting the run has the handlers that were given to the model itself."""
        manager = caller(BaseCallbackManager)
        if manager is None:
            raise RuntimeError("this version of langchain-core hides its callbacks from the gate; upgrade staged-saga")
        listeners = [handler for handler in manager.handlers if _may_show(handler)]
        if self._applies():
            relay: Any = functools.partial(_Relay, events=self._events)
            manager.handlers[:] = [relay(it) if _may_show(it) else it for it in manager.handlers]
        return listeners

    def _take(self) -> list[_Event]:
        with self._lock:
            events = self._events.copy()
            del self._events[: len(events)]
        return events

    def release(self, is_async: bool) -> Procedure[None]:
        """Deliver the events as they were."""
        events = self._take()
        for event in events:
            _unsee(event)
        return _deliver(events, is_async)

    def replace(self, message: AIMessage | None, is_async: bool) -> Procedure[None]:
        """End each run with its token usage and none of its words. The run that made `message` streams that instead."""
        ends = [it for it in self._take() if it.name.endswith("_end")]
        made = {it.kwargs["run_id"]: _messages(it.args[0]) for it in ends if it.name == "on_llm_end"}
        by_id = (run_id for run_id, messages in made.items() if message and message.id in {it.id for it in messages})
        answering: UUID | None = next(by_id, next(reversed(made), None))
        events: list[_Event] = []
        for end in ends:
            if end.name == "on_chain_end":
                events.append(end._replace(args=(message if isinstance(end.args[0], BaseMessage) else None,)))
                continue
            shown = message if end.kwargs["run_id"] == answering else None
            if shown:
                events += _streaming(end.handler, shown, end.kwargs)
            events.append(end._replace(args=(_result(end.args[0], shown),)))
        yield from _deliver(events, is_async)
        if message and message.text and not made:
            yield from self.add(message, is_async)

    def add(self, message: AIMessage, is_async: bool) -> Procedure[None]:
        """Stream words that no model said, as a model's run of their own."""
        manager = get_callback_manager_for_config(ensure_config())
        run = {"run_id": uuid4(), "parent_run_id": manager.parent_run_id, "tags": manager.tags}
        start = {**run, "metadata": manager.metadata, "name": "saga"}
        events: list[_Event] = []
        for handler in self._listeners or filter(_may_show, manager.handlers):
            events.append(_Event(handler, "on_chat_model_start", ({"name": "saga"}, [[]]), start))
            events += _streaming(handler, message, run)
            events.append(_Event(handler, "on_llm_end", (_result(LLMResult(generations=[]), message),), run))
        return _deliver(events, is_async)


current: ContextVar[Hold | None] = ContextVar("saga.langchain.hold", default=None)
register_configure_hook(current, inheritable=False)


def _may_show(handler: BaseCallbackHandler) -> bool:
    if isinstance(handler, Hold | Tracker):
        return False
    return not isinstance(handler, _TracerCore) or hasattr(handler, "tap_output_iter")


def _unsee(event: _Event) -> None:
    if event.name == "on_llm_end" and isinstance(seen := getattr(event.handler, "seen", None), set):
        seen.difference_update(message.id for message in _messages(event.args[0]))


def _messages(result: LLMResult) -> list[BaseMessage]:
    return [it.message for choices in result.generations for it in choices if isinstance(it, ChatGeneration)]


def _result(real: LLMResult, shown: AIMessage | None) -> LLMResult:
    kept = ("id", "usage_metadata", "response_metadata")
    said = _messages(real)
    bare = AIMessage("", **{name: getattr(said[0], name, None) for name in kept}) if said else AIMessage("")
    if shown and said:
        shown = shown.model_copy(update={name: getattr(bare, name) for name in kept[1:]})
    return LLMResult(generations=[[ChatGeneration(message=shown or bare)]], llm_output=real.llm_output)


def _streaming(handler: BaseCallbackHandler, message: AIMessage, run: dict[str, Any]) -> Iterator[_Event]:
    if isinstance(handler, _V2StreamingCallbackHandler):
        for event in message_to_events(message, message_id=message.id):
            yield _Event(handler, "on_stream_event", (event,), run)
        return
    calls: list[Any] = [
        {"name": call["name"], "args": json.dumps(call["args"], default=str), "id": call["id"], "index": index}
        for index, call in enumerate(message.tool_calls)
    ]
    chunk = AIMessageChunk(
        content=message.content,
        id=message.id,
        name=message.name,
        tool_call_chunks=calls,
        usage_metadata=message.usage_metadata,
        response_metadata=message.response_metadata,
        chunk_position="last",
    )
    token = {**run, "token": str(message.text), "chunk": ChatGenerationChunk(message=chunk)}
    yield _Event(handler, "on_llm_new_token", (), token)


def _deliver(events: list[_Event], is_async: bool) -> Procedure[None]:
    def deliver() -> None:
        for handler, name, args, kwargs in events:
            handle_event([handler], name, _IGNORED_BY[name], *args, **kwargs)

    async def adeliver() -> None:
        for handler, name, args, kwargs in events:
            await ahandle_event([handler], name, _IGNORED_BY[name], *args, **kwargs)

    if events:
        yield Invoke(adeliver if is_async else deliver, is_async)
