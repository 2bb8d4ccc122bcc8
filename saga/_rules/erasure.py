"""A saga's events without their payloads. They fold to the same states, order and evidence."""

from __future__ import annotations

from typing import Any, assert_never, cast

from . import fields, masking
from .events import JournalEvent, KeyOwner, Reply
from .fields import Holds
from .redactor import MASK

ERASED = "it was erased"
_DROPPED = object()


class Eraser:
    """Erases one saga's events. Resource names become numbers, so calls on the same resource still match."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def __call__(self, event: JournalEvent) -> JournalEvent:
        if event["e"] == "erased":  # the record of an earlier erasure
            return event
        left = {name: it for name, holds, value in fields.of(event) if (it := self._left(holds, value)) is not _DROPPED}
        return cast(JournalEvent, left | {"cut": ERASED} if "value" in left else left)

    def _left(self, holds: Holds, value: Any) -> object:
        match holds:
            case Holds.STRUCTURE:
                return value
            case Holds.PROSE:
                return value and MASK
            case Holds.RESOURCES:
                return masking.renamed(value, self._rename)
            case Holds.ARGUMENTS:
                return dict.fromkeys(value, MASK)
            case Holds.RESULT | Holds.DERIVED | Holds.DIGEST:
                return None if value is None else MASK
            case Holds.CUT:
                return ERASED
            case Holds.MARKS:
                return {}  # there is nothing left to mask
            case Holds.KEY_OWNERS:
                return {key: self._owner(owner) for key, owner in value.items()}
            case Holds.CONTEXT | Holds.UNKNOWN:
                return _DROPPED
        assert_never(holds)

    def _rename(self, name: str) -> str:
        return self._names.setdefault(name, f"erased:{len(self._names) + 1}")

    def _owner(self, owner: KeyOwner) -> KeyOwner:
        outcome = self(cast(JournalEvent, {"e": "outcome", **owner["outcome"]}))
        return {"request": None, "outcome": cast(Reply, {name: it for name, it in outcome.items() if name != "e"})}
