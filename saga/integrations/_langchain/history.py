"""What a list of messages says about its conversation, its turn and its calls, and the messages that we add to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    convert_to_messages,
)
from langgraph.types import Command

from .._run import History, aside

NAME = "saga"  # of the messages that carry news and feedback to the model
_STAMP = "saga_conversation"  # in `response_metadata`, which is serialised with a message and not sent to providers
NO_CALL_YET = ""  # as a stamp: it names no chat, and says that the journal has nothing to look for
BY_THE_TURN = "saga_refused"  # likewise, on an error that the turn has recorded already

Messages = Sequence[BaseMessage]


def new_id() -> str:
    return uuid4().hex


def note(text: str) -> HumanMessage:
    return HumanMessage(text, name=NAME, id=new_id())


def is_prompt(message: BaseMessage) -> bool:
    """A history that was kept as text has lost the names of our notes."""
    return isinstance(message, HumanMessage) and message.name != NAME and not message.text.startswith(aside(""))


def opening(messages: Messages) -> int:
    """Where the last turn begins: at the last prompt, or at a system message that follows an answer."""
    for at in reversed(range(len(messages))):
        message, before = messages[at], messages[at - 1] if at else None
        follows_an_answer = isinstance(before, AIMessage) and not before.tool_calls
        if is_prompt(message) or (isinstance(message, SystemMessage) and follows_an_answer):
            return at
    return 0


def turn_of(messages: Messages) -> str | None:
    return messages[opening(messages)].id if messages else None


def stamped(message: AIMessage, conversation: str) -> AIMessage:
    return message.model_copy(update={"response_metadata": {**message.response_metadata, _STAMP: conversation}})


def conversation_of(messages: Messages) -> str | None:
    stamps = (message.response_metadata.get(_STAMP) for message in reversed(messages))
    return next((stamp for stamp in stamps if stamp and isinstance(stamp, str)), None)


def summary(messages: Messages) -> History:
    prompts = [str(message.text) for message in messages if is_prompt(message)]
    stamps = (message.response_metadata.get(_STAMP) for message in messages if isinstance(message, AIMessage))
    return History(prompts, call_ids(messages), any(stamp != NO_CALL_YET for stamp in stamps))


def call_ids(messages: Messages) -> list[str]:
    return [call["id"] for it in messages if isinstance(it, AIMessage) for call in it.tool_calls if call["id"]]


def last_calls(messages: Messages) -> Iterator[tuple[ToolCall, ToolMessage | None]]:
    """The calls of the turn's last response, each with its answer if it has one."""
    answers: dict[str | None, ToolMessage] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answers[message.tool_call_id] = message
        elif isinstance(message, AIMessage):
            yield from ((call, answers.get(call["id"])) for call in message.tool_calls)
            return


def asked_in(state: Any, call_id: str | None) -> dict[str, Any] | None:
    """The arguments that a call of the last response has in the model's history."""
    messages = list(_messages_in(state if isinstance(state, dict | list) else getattr(state, "messages", None)))
    return next((call["args"] for call, _ in last_calls(messages) if call["id"] == call_id), None)


def not_json(message: AIMessage) -> list[tuple[str, Any]]:
    return [(call["name"], call["args"]) for call in message.invalid_tool_calls if call["name"]]


def was_refused(answer: ToolMessage) -> bool:
    """By validation, a person or other middleware."""
    return answer.status == "error" and BY_THE_TURN not in answer.response_metadata


def asked_by_node(outputs: Any) -> list[ToolCall]:
    made = list(_messages_in(outputs))
    return made[-1].tool_calls if made and isinstance(made[-1], AIMessage) else []


def stopped_by_node(inputs: Any, outputs: Any) -> list[tuple[str, Any]]:
    """The calls that a model node found not to be JSON, or that a tool node refused."""
    made = list(_messages_in(outputs))
    if len(made) == 1 and isinstance(made[0], AIMessage):
        return not_json(made[0])
    refused = {it.tool_call_id for it in made if isinstance(it, ToolMessage) and was_refused(it)}
    if not refused or not all(isinstance(it, ToolMessage) for it in made):
        return []
    asked: list[Any] = [call for call, _ in last_calls(list(_messages_in(inputs)))]
    if not asked and isinstance(inputs, list):  # `create_agent` sends each call to a node of its own
        asked = [call for call in inputs if isinstance(call, dict)]
    return [(call["name"], call["args"]) for call in asked if call.get("id") in refused]


def _messages_in(update: Any) -> Iterator[BaseMessage]:
    if isinstance(update, BaseMessage):
        yield update
    elif isinstance(update, Command | dict):
        yield from _messages_in(update.get("messages") if isinstance(update, dict) else update.update)
    elif isinstance(update, list):
        for item in update:
            yield from _messages_in(item)


def ends_with_a_prompt(inputs: Any) -> bool:
    """Of a graph's input. Any calls that follow that prompt in the state are an earlier attempt's."""
    given: Any = inputs.get("messages") if isinstance(inputs, dict) else None
    with suppress(ValueError, TypeError, NotImplementedError, IndexError):
        return is_prompt(convert_to_messages(given[-1:] if isinstance(given, list) else [given])[0])
    return False


def without_text(message: AIMessage) -> AIMessage:
    blocks = [block for block in message.content if isinstance(block, dict) and block.get("type") != "text"]
    return message.model_copy(update={"content": blocks or ""})
