"""Results of which only a part is for a model: a framework's wrappers, images and files, and content blocks.

The rest, such as an artifact, metadata or a state update, is the application's. It is never judged, and never shown to
a model. An image or a file is shown as a placeholder, since only its framework can send it as what it is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

Envelope = Callable[[Any], Any]
"""Gives the model's part of a result of some other shape, and any other value as it is."""

Rendering = Callable[[Any], str | None]
"""Gives the text that a framework makes of a result, or None if that hides nothing. The result itself is judged."""

# Known by name, so that no framework has to be imported.
_KINDS = {
    "pydantic_ai": ("ToolReturn", "TextContent", "BinaryContent", "FileUrl", "UploadedFile", "CachePoint"),
    "langchain_core": ("ToolMessage",),
    "langgraph": ("Command",),
    "agents": ("ToolOutputText", "ToolOutputImage", "ToolOutputFileContent"),
    "saga": ("Served",),
}
_TEXT_FIELDS = {"type", "text", "id", "index", "annotations", "extras", "cache_control"}
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file", "document")
_DATA_FIELDS = ("base64", "data", "file_data")
_MEDIA_FIELDS = {
    *(*_TEXT_FIELDS, *_MEDIA_TYPES, *_DATA_FIELDS, "url", "file_url", "file_id", "filename", "source", "source_type"),
    *("mime_type", "mimeType", "detail", "metadata", "title", "context", "citations", "_meta"),
}
_DEPTH = 20
_SCALARS = (str, int, float, type(None))


@dataclass
class Served:
    """What a framework's MCP client made of a reply, and the reply itself, which a contract file reads."""

    output: Any
    reply: dict[str, Any]


def output_of(value: Any) -> Any:
    """A result as its framework is to get it."""
    return value.output if isinstance(value, Served) else value


class _Placeholder(str):
    """Stands for an image or a file, and says nothing of how the call went."""


class Contents(NamedTuple):
    """What a model is given of one result."""

    pieces: list[Any]
    is_error: bool = False  # the framework's own mark

    @property
    def said(self) -> list[Any]:
        """The pieces that can tell how the call went."""
        return [it for it in self.pieces if not isinstance(it, _Placeholder)]


@lru_cache(1024)
def _kind_of(cls: type) -> str | None:
    known = (it.__name__ for it in cls.__mro__ if it.__name__ in _KINDS.get(str(it.__module__).partition(".")[0], ()))
    return next(known, None)


def _kind(value: Any) -> str | None:
    cls: type = type(value)
    return _kind_of(cls)


def is_a_frameworks(value: Any) -> bool:
    """Whether it is one of the frameworks' own objects, or a list with one."""
    return any(map(_kind, value)) if type(value) in (list, tuple) else _kind(value) is not None


def contents(value: Any) -> Contents | None:
    """None for a plain result."""
    if type(value) in _SCALARS:
        return None
    if isinstance(value, Served):
        return contents(value.output) or Contents([value.output])
    if not (is_a_frameworks(value) or _is_content(value)):
        return None
    errors: list[Any] = []
    pieces = [it for it in _pieces(value, errors, 0) if it is not None]
    return Contents(pieces, bool(errors))


def reply_in(value: Any) -> Any:
    """What the tool would have returned with no wrapper: its text, or else its first value."""
    if (found := contents(value)) is None:
        return value
    said = found.said or found.pieces
    return _as_one(said) if all(isinstance(it, str) for it in said) else said[0]


def rendered(value: Any, rendering: Rendering | None) -> str | None:
    """All that a model may be shown of a result, if its framework would hide some of it."""
    if rendering is None or isinstance(value, BaseException) or contents(value):
        return None
    try:
        return rendering(value)
    except Exception:
        return "[a result that cannot be shown]"


def for_model(value: Any, rendering: Rendering | None = None) -> Any:
    """The model's part of a result. It is the same object if that is all of it."""
    if rendering and (text := rendered(value, rendering)) is not None:
        return text
    if (found := contents(value)) is None:
        return _cleared(value, 0, {})
    return _cleared(_as_one(found.pieces), 0, {})


def steers(value: Any) -> bool:
    """Whether it has a `Command` that does more than answer the call. Only the graph that is running can apply that."""
    if type(value) in (list, tuple):
        return any(steers(it) for it in value if _kind(it))
    if _kind(value) != "Command":
        return False
    return bool(value.goto or value.resume is not None or _update(value).keys() - {"messages"})


def _as_one(pieces: list[Any]) -> Any:
    if not pieces:
        return None
    if all(isinstance(it, str) for it in pieces):
        return "\n".join(map(str.__str__, pieces))
    return pieces[0] if len(pieces) == 1 else [str(it) if isinstance(it, _Placeholder) else it for it in pieces]


def _pieces(value: Any, errors: list[Any], depth: int) -> Iterator[Any]:
    """The tool messages that are marked as errors are added to `errors`."""
    inner: list[Any] = []
    kind = _kind(value)
    if depth > _DEPTH:
        return
    if kind == "Served":
        inner = [value.output]
    elif kind == "ToolReturn":
        inner = [value.return_value, *(value.content if isinstance(value.content, list | tuple) else [value.content])]
    elif kind in ("ToolMessage", "Command"):
        message = _answer_in(value) if kind == "Command" else value
        errors += [message] if _field(message, "status") == "error" else []
        content = _field(message, "content")
        inner = content if isinstance(content, list) else [content]
    elif kind in ("TextContent", "ToolOutputText"):
        yield value.content if kind == "TextContent" else value.text
    elif kind:
        yield None if kind == "CachePoint" else _placeholder(kind, value)
    elif type(value) in (list, tuple) and (is_a_frameworks(value) or _is_content(value)):
        inner = list(value)
    elif _is_text(value):
        yield value["text"]
    else:
        yield _block_placeholder(value) if _is_inline(value) else value
    for item in inner:
        yield from _pieces(item, errors, depth + 1)


def _cleared(value: Any, depth: int, seen: dict[int, tuple[Any, Any]]) -> Any:
    """Plain data with the model's part in place of each wrapper, image and file in it. Shared parts are walked once."""
    if isinstance(value, _SCALARS) or depth > _DEPTH:
        return value
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value  # for a part that holds itself
    cleared = value
    if _kind(value) or _is_inline(value):
        cleared = _cleared(_as_one([it for it in _pieces(value, [], depth) if it is not None]), depth + 1, seen)
    elif isinstance(value, (dict, list, tuple)):
        items = list(value.values() if isinstance(value, dict) else value)
        parts = [item if type(item) in _SCALARS else _cleared(item, depth + 1, seen) for item in items]
        if any(map(operator.is_not, parts, items)):
            cleared = dict(zip(value, parts, strict=True)) if isinstance(value, dict) else parts
    seen[id(value)] = value, cleared
    return cleared


# LangGraph's commands.


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _update(command: Any) -> Mapping[str, Any]:
    """An update is a mapping, its items, an instance of the state's class, or the messages alone."""
    update = command.update
    if isinstance(update, list | tuple):
        are_items = all(isinstance(it, tuple) and len(it) == 2 and isinstance(it[0], str) for it in update)
        return dict(update) if are_items else {"messages": update}
    return update if isinstance(update, Mapping) else getattr(update, "__dict__", {})


def _answer_in(command: Any) -> Any:
    """The tool message for this call. A hand-off passes on the whole history, with the answers to earlier calls."""
    messages = _update(command).get("messages")
    for message in reversed(messages if isinstance(messages, list | tuple) else [messages]):
        if "tool" in (_field(message, "type"), _field(message, "role")):
            return message
        if _field(message, "tool_calls"):
            break
    return None


# Content blocks. They are plain dicts, so one that has any other field is taken for a record.


def _is_text(value: Any) -> bool:
    is_typed = type(value) is dict and _type(value) == "text" and isinstance(value.get("text"), str)
    return is_typed and value.keys() <= _TEXT_FIELDS


def _is_media(value: Any) -> bool:
    return type(value) is dict and value.keys() <= _MEDIA_FIELDS and _type(value) in _MEDIA_TYPES


def _type(block: dict[Any, Any]) -> str | None:
    return kind if isinstance(kind := block.get("type"), str) else None


def _is_inline(value: Any) -> bool:
    """Whether it is a block with the bytes of an image or a file. One with only an address can be shown as it is."""
    if not _is_media(value):
        return False
    fields = [*value.items(), *(item for it in value.values() if type(it) is dict for item in it.items())]
    return any(isinstance(it, str | bytes) and (name in _DATA_FIELDS or _is_a_data_url(it)) for name, it in fields)


def _is_a_data_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("data:")


def _is_content(value: Any) -> bool:
    """Whether it is a block or a list of blocks. Text with an id that LangChain did not make up is a record."""
    items = value if type(value) in (list, tuple) else [value] if type(value) is dict and "type" in value else ()
    if not items:
        return False
    if not all(isinstance(it, str) or _is_text(it) or _is_media(it) for it in items):
        return False
    texts = [it for it in items if _is_text(it)]
    return any(map(_is_inline, items)) or (bool(texts) and all(str(it.get("id", "lc_"))[:3] == "lc_" for it in texts))


def _block_placeholder(block: dict[str, Any]) -> _Placeholder:
    what = block["type"].removeprefix("input_").removesuffix("_url")
    return _described(what, block.get("filename"), block.get("mime_type") or block.get("mimeType"))


def _placeholder(kind: str, value: Any) -> _Placeholder:
    media_type = value.media_type if kind == "BinaryContent" else None
    is_an_image = "Image" in type(value).__name__ or str(media_type).startswith("image/")
    places = (getattr(value, name, None) for name in ("filename", "url", "image_url", "file_url", "file_id"))
    return _described("image" if is_an_image else "file", *places, media_type)


def _described(what: str, *details: Any) -> _Placeholder:
    known = ", ".join(it[:200] for it in details if it and isinstance(it, str) and not _is_a_data_url(it))
    return _Placeholder(f"[{what}: {known}]" if known else f"[{what}]")
