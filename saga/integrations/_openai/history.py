"""What a run's input items say of their chat, and the stamp by which a chat with no id is known again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._run import History, aside

_FIELD = "provider_data"  # the SDK keeps it in `to_input_list()`, and sends it to no provider
_KEY = "saga_conversation"
NO_CALL_YET = ""  # as a stamp: it names no chat, and says that the journal has nothing to look for


def stamped(item: Any, conversation: str) -> Any:
    return item.model_copy(update={_FIELD: {**(getattr(item, _FIELD, None) or {}), _KEY: conversation}})


def stamp_in(items: Sequence[Any]) -> str | None:
    return next(filter(None, map(_stamp, reversed(items))), None)


def _stamp(item: Any) -> str | None:
    data = item.get(_FIELD) if isinstance(item, dict) else None
    stamp = data.get(_KEY) if isinstance(data, dict) else None
    return stamp if isinstance(stamp, str) else None


def unstamped(item: Any) -> Any:
    if _stamp(item) is None:
        return item
    others = {key: value for key, value in item[_FIELD].items() if key != _KEY}
    return item | {_FIELD: others} if others else {key: value for key, value in item.items() if key != _FIELD}


def history_of(items: Sequence[Any]) -> History:
    prompts = (_text(item) for item in items if field(item, "role") == "user")
    said = (item for item in items if field(item, "role") == "assistant" or field(item, "call_id"))
    answered = any(_stamp(item) != NO_CALL_YET for item in said)
    return History([text for text in prompts if not text.startswith(aside(""))], list(calls_in(items)), answered)


def calls_in(items: Sequence[Any]) -> dict[str, Any]:
    return {field(item, "call_id"): item for item in items if field(item, "type") == "function_call"}


def since_the_user_spoke(items: list[Any]) -> list[Any]:
    return items[max((n + 1 for n, item in enumerate(items) if field(item, "role") == "user"), default=0) :]


def with_news(items: list[Any], news: str) -> list[Any]:
    """It comes after the history, and before what the user has just said."""
    at = len(items)
    while at and field(items[at - 1], "role") == "user":
        at -= 1
    return [*items[:at], {"role": "user", "content": news}, *items[at:]]


def field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def _text(message: Any) -> str:
    content = field(message, "content")
    return content if isinstance(content, str) else "".join(field(part, "text") or "" for part in content or ())
