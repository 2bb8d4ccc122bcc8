"""What a view may show of a saga that has sensitive values. It needs only the journal.

Reasons are scrubbed as they are folded, of what is known to be sensitive by then. A view passes them through `text`
again, and takes values and the names of resources from here too. All values are in their stored form.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..effects.values import decode
from .echoes import MASK, Echoes
from .state import Event, Op, SagaState

_SHORTEST_IN_VALUE = 3  # or a sensitive 1 would be found in most ids
_SHORTEST_NUMBER = 8


def marked(saga: SagaState, op: Op, marks: Event) -> None:
    """Take in what was declared sensitive when an operation was recorded."""
    op.marks = marks
    saga.echoes = saga.echoes or Echoes()
    _note_args(saga, op, op.filled or op.args)
    _note_names(saga, marks.get("names", ()))


def noted(saga: SagaState, event: Event) -> Event:
    """Learn an event's sensitive values, and return it with its reason scrubbed."""
    assert saga.echoes
    op = _op_of(saga, event)
    if op and op.marks:
        _note_args(saga, op, event.get("filled") or {})
        _note_names(saga, event.get("writes", ()) if op.marks.get("new_names") else ())
        if "value" in event and op.marks.get("result"):
            saga.echoes.add(decode(event["value"]))
    return scrubbed(saga, event)


def _note_args(saga: SagaState, op: Op, stored: dict[str, Any]) -> None:
    assert saga.echoes and op.marks
    saga.echoes.add([decode(stored[it]) for it in op.marks.get("args", ()) if it in stored])


def _note_names(saga: SagaState, names: Any) -> None:
    assert saga.echoes
    saga.masked_names.update(names)
    saga.echoes.add([it.partition(":")[2] or it for it in names])


def _op_of(saga: SagaState, event: Event) -> Op | None:
    return saga.ops[event["op"]] if event.get("op", len(saga.ops)) < len(saga.ops) else None


def prose(event: Event) -> list[str]:
    """The fields that hold the words of a tool, an application or a person. A flag's `why` is our own."""
    return [it for it in (("reason", "why") if "by" in event else ("reason",)) if event.get(it)]


def scrubbed(saga: SagaState, event: Event) -> Event:
    fields = prose(event)
    return event | {it: text(saga, event[it]) for it in fields} if fields else event


def text(saga: SagaState, words: str) -> str:
    return saga.echoes.scrub(words) if saga.echoes else words


def name(saga: SagaState, it: str) -> str:
    """A resource or a business key."""
    return MASK if it in saga.masked_names else str(value(saga, it))


def value(saga: SagaState, stored: Any) -> Any:
    """One that is not sensitive itself, less what it repeats of those that are."""
    if saga.echoes is None or isinstance(stored, bool | None):
        return stored
    if isinstance(stored, str):
        return saga.echoes.scrub(stored, _SHORTEST_IN_VALUE)
    if isinstance(stored, list):
        return [value(saga, it) for it in stored]
    if isinstance(stored, dict) and "$" not in stored:
        return {key if key.isidentifier() else value(saga, key): value(saga, it) for key, it in stored.items()}
    if isinstance(stored, dict) and stored["$"] in ("dict", "tuple", "set", "frozenset"):
        return stored | {"v": value(saga, stored["v"])}
    if isinstance(stored, dict) and stored["$"] in ("ref", "int"):
        return stored
    shown = str(decode(stored))
    return stored if saga.echoes.scrub(shown, _SHORTEST_NUMBER) == shown else MASK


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


def renamed(event: Event, rename: Callable[[str], str]) -> Event:
    """The fields of an event that name resources or a business key, with each name replaced."""
    changes: Event = {it: rename(event[it]) for it in ("business_key", "resource") if event.get(it) is not None}
    changes |= {it: [*map(rename, event[it])] for it in ("writes", "reads", "touches") if it in event}
    for it in ("reading", "seen"):
        if isinstance(event.get(it), dict):
            changes[it] = {rename(key): item for key, item in event[it].items()}
    if "names" in event.get("sensitive", ()):
        changes["sensitive"] = event["sensitive"] | {"names": [*map(rename, event["sensitive"]["names"])]}
    return changes


def event(saga: SagaState, event: Event, op: Op | None = None) -> Event:
    """A journaled event, fit to show. `saga` is the whole fold. A `called` event does not name its `op`: pass it."""
    if saga.echoes is None:
        return event
    op = op or _op_of(saga, event)
    shown = scrubbed(saga, event) | renamed(event, lambda it: name(saga, it))
    for field in shown.keys() & {"args", "filled"}:
        shown[field] = arguments(saga, op, event[field]) if op else dict.fromkeys(event[field], MASK)
    for fields, mask in ((("value", "handle"), result), (("preview", "before"), derived)):
        shown |= {it: mask(saga, op, event[it]) if op else MASK for it in fields if it in event}
    shown |= {it: value(saga, event[it]) for it in ("context", "cut") if it in event}
    shown.pop("request", None)  # a digest of the arguments confirms a guess at them
    return shown
