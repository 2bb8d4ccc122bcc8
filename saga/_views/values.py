"""The one way by which arguments, results and whatever is made from them get into a view, and how they are written."""

from __future__ import annotations

import base64
import json
import math
from dataclasses import dataclass, is_dataclass
from datetime import UTC, date, datetime, time
from typing import Any

from .._receipt import entry_of
from .._rules import masking
from .._rules.events import JournalEvent
from .._rules.state import Op, SagaState
from ..effects.outcomes import printable
from ..effects.values import Ref, decode

_IN_EVENTS = ("value", "handle", "preview")
_LONGEST_INTEGER = 2000  # bits. Python refuses to write a much longer one in decimal


@dataclass(frozen=True, slots=True)
class Shown:
    args: dict[str, Any]
    result: Any
    preview: Any
    handle: Any
    reason: str | None
    text: str
    writes: list[str]
    reads: list[str]
    business_key: str | None


def of_operation(saga: SagaState, op: Op) -> Shown:
    entry = entry_of(saga, op)
    return Shown(
        args={name: plain(value) for name, value in entry.args.items()},
        result=plain(entry.result),
        preview=plain(decode(masking.derived(saga, op, op.preview))),
        handle=plain(decode(masking.result(saga, op, op.do.handle))),
        reason=entry.reason,
        text=entry.text,
        writes=[masking.name(saga, it) for it in op.writes],
        reads=[masking.name(saga, it) for it in op.reads],
        business_key=None if op.business_key is None else masking.name(saga, op.business_key),
    )


def of_event(event: JournalEvent) -> dict[str, Any]:
    """The values in an event, which must have been through `masking.event`."""
    return {name: plain(decode(value)) for name in _IN_EVENTS if (value := event.get(name)) is not None}


def plain(value: Any) -> Any:
    """A decoded value as strict JSON. What JSON lacks becomes text, and loses no digit."""
    match value:
        case None | bool() | str():
            return value
        case int():
            return value if value.bit_length() <= _LONGEST_INTEGER else hex(value)
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case dict() if all(isinstance(key, str) for key in value):
            return {key: plain(item) for key, item in value.items()}
        case dict():
            return [[plain(key), plain(item)] for key, item in value.items()]
        case list() | tuple():
            return [plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(plain, value), key=json.dumps)
        case bytes():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
        case Ref():
            return {"$ref": str(value)}
    return str(value)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, 253_402_214_400), UTC)  # a deadline can be past the year 9999


def stamp(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S}"


def _field(value: Any) -> Any:
    if is_dataclass(value):
        return vars(value)
    return value.isoformat(timespec="microseconds").replace("+00:00", "Z")


def as_json(view: Any) -> str:
    """One line of printable ASCII."""
    return json.dumps(view, default=_field, allow_nan=False).replace("\x7f", "\\u007f")


def as_text(value: Any, most: int | None = None, indent: int | None = None) -> str:
    """JSON for a person to read: whatever could hide, reorder or fake text is escaped. Past `most`, it says so."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return "\n".join(map(printable, clip(text, most).split("\n")))


def clip(text: str, most: int | None) -> str:
    return text if most is None or len(text) <= most else f"{text[:most]}... ({len(text) - most:,} more characters)"
