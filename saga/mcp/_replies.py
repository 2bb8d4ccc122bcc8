"""What a client is shown: the tools' schemas, and replies that fit them."""

from __future__ import annotations

from typing import Any

from .._receipt import Receipt
from ..effects.declarative.tool import offered_schema
from ..effects.schemas import misfit
from . import _tools
from ._catalog import HANDLE, Entry
from ._format import META_KEY
from ._upstream import Json

SAGA_KEY = "staged-saga/saga"

HANDLE_SCHEMA = {"type": "string", "description": "The handle that saga_begin gave."}
_NOTICE = {
    "type": "object",
    "description": "In place of the tool's own result, when the call is staged or its reply was lost.",
    "properties": {
        "saga": {
            "type": "object",
            "properties": {"state": {"enum": ["staged", "confirmed"]}, "text": {"type": "string"}},
            "required": ["state", "text"],
        }
    },
    "required": ["saga"],
}


def listed(name: str, entry: Entry, *, plans: bool, modern: bool) -> Json:
    tool = {key: value for key, value in entry.tool.items() if key not in ("execution", "outputSchema", "_meta")}
    schema = offered_schema(entry.tool, entry.contract)
    if plans:
        handle = HANDLE_SCHEMA | {"description": "To make this call part of a plan, the handle that saga_begin gave."}
        schema["properties"] = schema.get("properties", {}) | {HANDLE: handle}
    output = entry.tool.get("outputSchema")
    if output and (modern or output.get("type") == "object"):
        tool["outputSchema"] = _widened(output) if _may_be_notice(entry, plans) else output
    if meta := {key: value for key, value in entry.tool.get("_meta", {}).items() if key != META_KEY}:
        tool["_meta"] = meta
    return tool | {"name": name, "inputSchema": schema}


def _may_be_notice(entry: Entry, plans: bool) -> bool:
    return not entry.contract.read_only and (plans or entry.contract.probe is not None)


def _widened(schema: Json) -> Json:
    own = {key: value for key, value in schema.items() if key != "$schema"}
    outer = {key: schema[key] for key in schema.keys() & {"$schema"}}
    if schema.get("type") == "object":
        outer["type"] = "object"
    return outer | {"anyOf": [own if "$id" in own else _moved(own), _NOTICE]}


def _moved(node: Any) -> Any:
    """The same schema as the first of an `anyOf`, where its references to itself start further down."""
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, dict):
        return node
    ref, moved = node.get("$ref"), {key: _moved(value) for key, value in node.items()}
    is_local = isinstance(ref, str) and (ref == "#" or ref.startswith("#/"))
    return moved | {"$ref": f"#/anyOf/0{node['$ref'][1:]}"} if is_local else moved


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def refusal(text: str) -> Json:
    return {"content": [_text(text)], "isError": True}


def done(entry: Entry, value: Any, note: str, *, plans: bool) -> Json:
    """The server's own reply, and after it what else the client must know."""
    reply = _tools.reply_of("Done. Its result could not be kept." if value is None else value)
    schema = entry.tool.get("outputSchema")
    if schema and _may_be_notice(entry, plans) and misfit(reply.get("structuredContent"), schema):
        reply["structuredContent"] = {"saga": {"state": "confirmed", "text": _tools.text_of(reply)}}
    return with_note(reply, note)


def with_note(reply: Json, note: str) -> Json:
    return reply | {"content": [*reply["content"], _text(note)]} if note else reply


def staged(text: str) -> Json:
    return {"content": [_text(text)], "structuredContent": {"saga": {"state": "staged", "text": text}}}


def stamped(reply: Json, id: str, state: str) -> Json:
    """Name the saga, which leads to the audit trail, and the state of the call."""
    return reply | {"_meta": reply.get("_meta", {}) | {SAGA_KEY: {"id": id, "state": state}}}


def account(receipt: Receipt) -> str:
    return f"{receipt}\nWhy: {receipt.reason}" if receipt.reason else str(receipt)
