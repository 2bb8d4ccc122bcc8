"""Reading a Pydantic AI history for its conversation and its turn, and taking a stopped answer out of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    RunContext,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptNode,
    UserPromptPart,
)

from .._run import History, aside

TURN = "saga_turn"  # in the metadata of a response, its turn; in that of a request, that it is news or feedback
CONVERSATION = "saga_conversation"  # in the metadata of a response, if its `conversation_id` is not its turn's
UNKNOWN = History((), (), False)


def history_of(messages: Sequence[ModelMessage], prompt: str | Sequence[Any] | None) -> History:
    prompts = (part.content for message in messages for part in message.parts if isinstance(part, UserPromptPart))
    said = [*prompts, *([prompt] if prompt else [])]
    texts = [it if isinstance(it, str) else "\n".join(part for part in it if isinstance(part, str)) for it in said]
    texts = [text for text in texts if not text.startswith(aside(""))]
    return History(texts, call_ids(messages), any(isinstance(it, ModelResponse) for it in messages))


def conversation_of(ctx: RunContext[Any], history: History, *, is_given: bool, has_a_turn_id: bool) -> str | None:
    """None if the id was only made up, and the history or the turn's id may tell of an earlier run."""
    own = ctx.conversation_id
    responses = [message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)]
    if not _was_made_for(own, ctx.run_id):
        responses = [response for response in responses if response.conversation_id == own]
        if is_made_up(ctx) and not is_given:  # its messages may be a greeting that many users share
            own = None
    elif any(message.conversation_id for message in ctx.messages):  # as with conversation_id="new"
        return own
    elif history.answered or has_a_turn_id:
        own = None
    return next(filter(None, ((response.metadata or {}).get(CONVERSATION) for response in responses)), own)


def is_made_up(ctx: RunContext[Any]) -> bool:
    """Whether the capability supplied the `conversation_id`, to this run or to one in its history."""
    runs = {ctx.run_id, *(message.run_id for message in ctx.messages)}
    return any(_was_made_for(ctx.conversation_id, run_id) for run_id in runs)


def _was_made_for(conversation: str | None, run_id: str | None) -> bool:
    """Its first group is for the first prompt, which the history may have lost."""
    return (conversation or "").partition("-")[2] == UNKNOWN.name(run_id or "").partition("-")[2]


def call_ids(messages: Sequence[ModelMessage]) -> set[str]:
    return {call.tool_call_id for it in messages if isinstance(it, ModelResponse) for call in it.tool_calls}


def calls_since_the_prompt(messages: Sequence[ModelMessage]) -> set[str]:
    """News, feedback and what comes with a tool's result are no prompt."""
    for at, message in reversed(list(enumerate(messages))):
        kinds = {part.part_kind for part in message.parts}
        if "user-prompt" in kinds and "tool-return" not in kinds and TURN not in (message.metadata or {}):
            return call_ids(messages[at:])
    return call_ids(messages)


def unfinished_turn(messages: Sequence[ModelMessage], node: UserPromptNode[Any, Any]) -> str | None:
    """The turn that a run resumes. A history that has lost its ids still has the call's, which does not change."""
    response, after = last_response(messages)
    parts = (part for message in after for part in message.parts)
    prompted = node.user_prompt is not None or any(isinstance(part, UserPromptPart) for part in parts)
    if response and response.tool_calls and (node.deferred_tool_results is not None or not prompted):
        return (response.metadata or {}).get(TURN) or response.run_id or response.tool_calls[0].tool_call_id
    return None


def denied_by_hand(messages: list[ModelMessage], node: UserPromptNode[Any, Any]) -> list[ToolCallPart]:
    """The calls of a resumed turn that its caller has answered with an error, in a request of its own making."""
    response, after = last_response(messages)
    if not (response and unfinished_turn(messages, node)):
        return []
    answered = dict(outcomes([request for request in after if request.run_id is None]))
    return [call for call in response.tool_calls if answered.get(call.tool_call_id) is False]


def last_response(messages: Sequence[ModelMessage]) -> tuple[ModelResponse | None, list[ModelRequest]]:
    """With the requests that follow it, apart from news and feedback."""
    after: list[ModelRequest] = []
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message, after
        if TURN not in (message.metadata or {}):
            after.insert(0, message)
    return None, after


def outcomes(requests: Sequence[ModelRequest]) -> Iterator[tuple[str, bool]]:
    """The id of each call that they answer, and whether it succeeded."""
    for part in (part for request in requests for part in request.parts):
        if isinstance(part, ToolReturnPart | RetryPromptPart):
            yield part.tool_call_id, isinstance(part, ToolReturnPart) and part.outcome == "success"


def note(text: str, ctx: RunContext[Any]) -> ModelRequest:
    parts = [UserPromptPart(text)]
    return ModelRequest(parts, run_id=ctx.run_id, conversation_id=ctx.conversation_id, metadata={TURN: None})


def unsay(ctx: RunContext[Any], output_calls: set[str]) -> None:
    """Take the last answer out of the history. The other calls that came with it stay, with their results."""
    at = max(i for i, message in enumerate(ctx.messages) if isinstance(message, ModelResponse))
    kept: list[ModelMessage] = []
    message: Any
    for message in ctx.messages[at:]:
        parts = [
            part
            for part in message.parts
            if not isinstance(part, TextPart) and getattr(part, "tool_call_id", None) not in output_calls
        ]
        if any(hasattr(part, "tool_call_id") for part in parts):
            message.parts = parts
            kept.append(message)
        else:  # `result.conversation`, and so a conversation store, keeps what is only removed from the list
            ctx._appended_messages.replace(message, None)  # noqa: SLF001
    ctx.messages[at:] = kept
