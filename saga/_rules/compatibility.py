"""Recognises events that a later release wrote, by the rule at the top of `events.py`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from .events import JournalEvent


@cache
def _choices() -> dict[str, dict[str, tuple[Any, ...]]]:
    """For each kind of event: the values that each of its other `Literal` fields can have."""
    kinds = {}
    for event_type in get_args(JournalEvent):
        hints = get_type_hints(event_type).items()
        fields = {name: get_args(hint) for name, hint in hints if get_origin(hint) is Literal}
        kinds.update(dict.fromkeys(fields.pop("e"), fields))
    return kinds


def first_unknown(events: Iterable[Mapping[str, Any]]) -> str | None:
    """Describes the first event that this release would misread, if there is one."""
    choices = _choices()
    for event in events:
        kind = event["e"]
        if kind not in choices:
            return f"an event of the kind {kind!r:.60}"
        for name, values in choices[kind].items():
            if name in event and event[name] not in values:
                return f"a {kind!r} event whose {name!r} is {event[name]!r:.60}"
    return None
