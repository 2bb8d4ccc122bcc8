"""Tells a model's answer from a message that only stands in its place, after which the plan may be half made."""

from __future__ import annotations

from collections.abc import Sequence

from langchain_core.messages import AIMessage, BaseMessage

_WHY_IT_ENDED = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_TOO_LONG = {"length", "max_tokens", "model_length", "model_context_window_exceeded", "incomplete"}
_CALL_BLOCKS = {"tool_use", "function_call", "tool_call", "tool_call_chunk", "invalid_tool_call"}


def is_cut_short(said: AIMessage) -> bool:
    """A token limit ended it in a call, or before any word. A stream's half of a call can parse as a whole one."""
    reasons = {str(said.response_metadata.get(key)).lower() for key in _WHY_IT_ENDED}
    has_a_call = said.tool_calls or said.invalid_tool_calls or any(map(_is_a_call, said.content))
    return "malformed_function_call" in reasons or bool(reasons & _TOO_LONG and (has_a_call or not said.text))


def without_calls(said: AIMessage) -> AIMessage:
    return AIMessage(said.text, id=said.id, name=said.name, usage_metadata=said.usage_metadata)


def stands_in(said: AIMessage, made: Sequence[Sequence[BaseMessage]], *, needs_a_model: bool) -> bool:
    """`made` has the messages of each model call for this response, in order, and none for one that failed.

    A node of the application's own may call its model without LangChain, and so does not `need_a_model`.
    """
    messages = [message for call in made for message in call]
    if _has_a_models_marks(said) or (said.id and said.id in {message.id for message in messages}):
        return False
    if not made:
        return needs_a_model
    is_reworded = any(map(_is_an_answer, messages))
    return not made[-1] or (needs_a_model and not is_reworded)


def _has_a_models_marks(said: AIMessage) -> bool:
    """A cache keeps them."""
    names_a_model = {"model", "model_name", "model_provider"} & said.response_metadata.keys()
    return bool(said.usage_metadata or names_a_model or (said.id or "").startswith("lc_run"))


def _is_an_answer(message: BaseMessage) -> bool:
    if not isinstance(message, AIMessage) or message.tool_calls or message.invalid_tool_calls or is_cut_short(message):
        return False
    return bool(message.text) and not any(block["type"] == "refusal" for block in message.content_blocks)


def _is_a_call(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") in _CALL_BLOCKS
