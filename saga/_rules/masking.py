"""What a view may show of a saga that has sensitive values. It needs only the journal.

Reasons are scrubbed as they are folded, of what is known to be sensitive by then. A view passes them through `text`
again, and takes values and the names of resources from here too. All values are in their stored form.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, assert_never, cast

from ..effects.values import decode
from . import fields
from .events import JournalEvent, LegEvent, Marks
from .fields import Holds
from .redactor import MASK, Redactor

if TYPE_CHECKING:
    from .state import Op, SagaState

_SHORTEST_IN_VALUE = 3  # or a sensitive 1 would be found in most ids
_SHORTEST_NUMBER = 8


class Privacy:
    """One saga's sensitive values and names, and whether it was erased."""

    redactor: Redactor | None = None  # it has the saga's sensitive values, if there are any
    erased = False  # its payloads are gone, so nothing can be sent for it

    def __init__(self) -> None:
        self.masked_names: set[str] = set()  # the resources and business keys that are made from sensitive values


def marked(saga: SagaState, op: Op, marks: Marks) -> None:
    """Register what was declared sensitive when an operation was recorded."""
    op.marks = marks
    saga.privacy.redactor = saga.privacy.redactor or Redactor()
    _note_args(saga, op, op.filled or op.args)
    _note_names(saga, marks.get("names", ()))


def note_values(saga: SagaState, stored: list[Any]) -> None:
    """Register sensitive values that belong to no operation."""
    saga.privacy.redactor = saga.privacy.redactor or Redactor()
    saga.privacy.redactor.add([decode(it) for it in stored])


def noted(saga: SagaState, event: JournalEvent) -> JournalEvent:
    """Learn an event's sensitive values, and return it with its prose scrubbed."""
    assert saga.privacy.redactor
    op = _op_of(saga, event)
    if op and op.marks:
        if event["e"] == "sent" or event["e"] == "outcome" or event["e"] == "filled":
            _note_args(saga, op, event.get("filled") or {})
        if (event["e"] == "named" or event["e"] == "outcome") and op.marks.get("new_names"):
            _note_names(saga, event.get("writes", ()))
        if event["e"] == "outcome" and "value" in event and op.marks.get("result"):
            saga.privacy.redactor.add([decode(event["value"]), decode(event.get("for_model"))])
    return scrubbed(saga, event)


def _note_args(saga: SagaState, op: Op, stored: dict[str, Any]) -> None:
    assert saga.privacy.redactor and op.marks
    saga.privacy.redactor.add([decode(stored[it]) for it in op.marks.get("args", ()) if it in stored])


def _note_names(saga: SagaState, names: Any) -> None:
    assert saga.privacy.redactor
    saga.privacy.masked_names.update(names)
    saga.privacy.redactor.add([it.partition(":")[2] or it for it in names])


def _op_of(saga: SagaState, event: JournalEvent) -> Op | None:
    leg = saga.leg_of(cast(LegEvent, event)) if "op" in event else None
    return leg.op if leg else None


def scrubbed(saga: SagaState, event: JournalEvent) -> JournalEvent:
    prose = {field: text(saga, it) for field, holds, it in fields.of(event) if holds is Holds.PROSE and it}
    return cast(JournalEvent, {**event, **prose}) if prose else event


def text(saga: SagaState, words: str) -> str:
    return saga.privacy.redactor.scrub(words) if saga.privacy.redactor else words


def name(saga: SagaState, it: str) -> str:
    """Mask the name of a resource or a business key."""
    return MASK if it in saga.privacy.masked_names else str(value(saga, it))


def value(saga: SagaState, stored: Any) -> Any:
    """Mask the echoes of sensitive values in a value that is not sensitive itself."""
    return without(saga.privacy.redactor, stored) if saga.privacy.redactor else stored


def without(redactor: Redactor, stored: Any) -> Any:
    """A stored value, with a mask for each echo of the redactor's values."""
    if isinstance(stored, bool | None):
        return stored
    if isinstance(stored, str):
        return redactor.scrub(stored, _SHORTEST_IN_VALUE)
    if isinstance(stored, list):
        return [without(redactor, it) for it in stored]
    if isinstance(stored, dict) and "$" not in stored:
        return {
            key if key.isidentifier() else without(redactor, key): without(redactor, it) for key, it in stored.items()
        }
    if isinstance(stored, dict) and stored["$"] in ("dict", "tuple", "set", "frozenset", "noted"):
        return stored | {"v": without(redactor, stored["v"])}
    if isinstance(stored, dict) and stored["$"] in ("ref", "int"):
        return stored
    shown = str(decode(stored))
    return stored if redactor.scrub(shown, _SHORTEST_NUMBER) == shown else MASK


def arguments(saga: SagaState, op: Op, stored: dict[str, Any] | None = None) -> dict[str, Any]:
    """An operation's arguments, with their refs filled in if they have been."""
    hidden = op.marks.get("args", ()) if op.marks else ()
    stored = (op.filled or op.args) if stored is None else stored
    return {key: MASK if key in hidden else value(saga, it) for key, it in stored.items()}


def result(saga: SagaState, op: Op, stored: Any) -> Any:
    """A result or a handle: the effect's own, or its undo's or confirm's."""
    return MASK if op.marks and op.marks.get("result") and stored is not None else value(saga, stored)


def derived(saga: SagaState, op: Op, stored: Any) -> Any:
    """A preview or a snapshot. It may show a sensitive value in any form, or the one that is being replaced."""
    return MASK if op.marks and stored is not None else value(saga, stored)


def renamed(names: Any, rename: Callable[[str], str]) -> Any:
    """A field that holds `RESOURCES`, with each name replaced."""
    if isinstance(names, str):
        return rename(names)
    return {rename(key): it for key, it in names.items()} if isinstance(names, dict) else [*map(rename, names)]


def event(saga: SagaState, event: JournalEvent, op: Op | None = None) -> JournalEvent:
    """A journaled event, fit to show. `saga` is the whole fold. A `called` event does not name its `op`: pass it."""
    if saga.privacy.redactor is None:
        return event
    op = op or _op_of(saga, event)
    return cast(JournalEvent, {field: _shown(saga, op, holds, it) for field, holds, it in fields.of(event)})


def _shown(saga: SagaState, op: Op | None, holds: Holds, stored: Any) -> Any:
    match holds:
        case Holds.STRUCTURE:
            return stored
        case Holds.PROSE:
            return stored and text(saga, stored)
        case Holds.RESOURCES:
            return renamed(stored, partial(name, saga))
        case Holds.ARGUMENTS:
            return arguments(saga, op, stored) if op else dict.fromkeys(stored, MASK)
        case Holds.RESULT:
            return result(saga, op, stored) if op else MASK
        case Holds.DERIVED:
            return derived(saga, op, stored) if op else MASK
        case Holds.CONTEXT | Holds.CUT:
            return value(saga, stored)
        case Holds.DIGEST | Holds.MARKS | Holds.KEY_OWNERS | Holds.UNKNOWN:
            return MASK
    assert_never(holds)
