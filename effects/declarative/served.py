"""An MCP server's reply as expressions see it, which is the same under the gateway and under every framework's client.

Each client makes something else of a reply, and loses a part. So a table works from the reply as the server sent it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ..envelopes import Served

Json = dict[str, Any]

# Beside a name such as `reply`, a scope may have its value in two more forms, under the name with these endings.
WRAPPED = " as sent"  # for `reply.result`
ITEMS = " as a list"  # for `reply[0]` or `reply[?...]`

_KEEPS = "_saga_keeps_reply"  # on the function of an MCP tool: whether its table reads its reply
_wanted: ContextVar[bool] = ContextVar("saga.mcp_reply_wanted", default=False)


def text_of(reply: Json) -> str:
    return "\n".join(block["text"] for block in reply.get("content", ()) if block.get("type") == "text")


def data_of(reply: Json) -> Any:
    """The structured content, or else the text, parsed if it is a JSON object or list."""
    if reply.get("structuredContent") is not None:
        return reply["structuredContent"]
    text = text_of(reply)
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def reply_of(value: Any) -> Json:
    """A reply that holds this value. A person's verdict may give either."""
    content = value.get("content") if isinstance(value, dict) else None
    if isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content):
        return dict(value)
    if isinstance(value, str):
        return {"content": [{"type": "text", "text": value}]}
    return {"content": [{"type": "text", "text": json.dumps(value, default=str)}], "structuredContent": value}


def named(name: str, reply: Json | None) -> Json:
    """A reply in a scope."""
    if reply is None:
        return {name: None}
    return _forms(name, data_of(reply), may_be_items=reply.get("structuredContent") is None)


def before(keep: Any, kept: Any) -> Json:
    """A snapshot of a server's tool in a scope."""
    return _forms("before", kept, may_be_items=True) if is_the_reply(keep) else {"before": kept}


def is_the_reply(template: Any) -> bool:
    return isinstance(template, str) and "".join(template.split()) == "{{reply}}"


def as_sent(scope: Json) -> Any:
    """The reply, in the form from which a later scope can make the others."""
    return scope.get("reply" + WRAPPED, scope["reply"])


def _forms(name: str, data: Any, *, may_be_items: bool) -> Json:
    """A server wraps what is no object as `{"result": ...}`. With no schema, a list is a text for each item."""
    if isinstance(data, dict) and data.keys() == {"result"}:
        return {name: data["result"], name + WRAPPED: data}
    items = _items_in(data) if may_be_items else None
    return {name: data} if items is None else {name: data, name + ITEMS: items}


def _items_in(data: Any) -> list[Any] | None:
    if not isinstance(data, str):
        return [data] if isinstance(data, dict) else None
    items, rest = [], data.lstrip()
    with suppress(ValueError, RecursionError):
        while rest.startswith("{"):
            item, end = json.JSONDecoder().raw_decode(rest)
            items.append(item)
            rest = rest[end:].lstrip()
    return None if rest else items


# The function of a tool that a framework's client calls.


def mark(fn: Callable[..., Any]) -> None:
    """Say that it calls an MCP tool, and ends with `returned`."""
    setattr(fn, _KEEPS, False)


def is_served(fn: Callable[..., Any]) -> bool:
    """LangChain's need no mark, since they return the structured content as an artifact."""
    return hasattr(fn, _KEEPS) or str(getattr(fn, "__module__", "")).startswith("langchain.mcp")


def keep_replies(fn: Callable[..., Any]) -> bool:
    """Have its replies journaled with its results. False if there is no need."""
    if hasattr(fn, _KEEPS):
        setattr(fn, _KEEPS, True)
    return hasattr(fn, _KEEPS)


@contextmanager
def wanting_replies() -> Iterator[None]:
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def returned(fn: Callable[..., Any], output: Any, result: Any) -> Any:
    """The client's output, with the server's `CallToolResult` beside it if a table will read that."""
    if not (_wanted.get() or getattr(fn, _KEEPS)):
        return output
    texts = [{"type": "text", "text": block.text} for block in result.content if block.type == "text"]
    structured = getattr(result, "structured_content" if hasattr(result, "structured_content") else "structuredContent")
    return Served(output, {"content": texts, "structuredContent": structured})


def reply_in(answer: Any) -> Json:
    """The server's reply, from what such a function returned, or from what stands for that."""
    match answer:
        case Served():
            return answer.reply
        case tuple((list() as content, dict() | None as artifact)):
            return {"content": content, "structuredContent": artifact and artifact.get("structured_content")}
    return reply_of(answer)
