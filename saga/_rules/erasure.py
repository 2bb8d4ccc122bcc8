"""A saga's events without their payloads. They fold to the same states, order and evidence.

A saga that is named is erased whole. One that only holds copies of its values loses the operations that hold them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, assert_never, cast

from ..effects.values import decode
from . import fields, masking
from .events import JournalEvent, KeyOwner, Reply
from .fields import Holds
from .redactor import MASK, Redactor

if TYPE_CHECKING:
    from .state import Op, SagaState

ERASED = "it was erased"
_NAME = "erased:"  # how the new name of a resource or a business key starts
_SHORTEST = 6  # shorter text is too common to be taken for a copy
_COMMON_WORD = re.compile(r"[a-z]+")  # such as a status
_IDENTIFIER = re.compile(r"(?<![\w.+-])(?:[\w.+-]+@[\w-]+(?:\.[\w-]+)+|\+?\d{7,})")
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
        return self._names.setdefault(name, f"{_NAME}{len(self._names) + 1}")

    def _owner(self, owner: KeyOwner) -> KeyOwner:
        outcome = Eraser()(cast(JournalEvent, {"e": "outcome", **owner["outcome"]}))
        return {"request": None, "outcome": cast(Reply, {name: it for name, it in outcome.items() if name != "e"})}


class PartEraser(Eraser):
    """Erases the operations that have these keys, and what the rest of the saga repeats of them in prose and context.

    It must be given the events in order, the history first, since an operation's number is its place among them.
    """

    def __init__(self, saga: SagaState, keys: Collection[str]) -> None:
        super().__init__()
        ops = [op for op in saga.ops if op.key in keys]
        self._keys, self._numbers, self._called = keys, {op.n for op in ops}, 0
        self._resources = {name for op in ops for name in (*op.writes, *op.reads, op.business_key)}
        values = (it for op in ops for it in (*(op.filled or op.args).values(), op.do.value, *op.do.for_model))
        self._echoes = Redactor(*map(decode, values))

    def __call__(self, event: JournalEvent) -> JournalEvent:
        number = self._called if event["e"] == "called" else event.get("op")
        self._called += event["e"] == "called"
        if number in self._numbers or event["e"] == "erased":
            return super().__call__(event)
        kept = ((name, self._kept(holds, value)) for name, holds, value in fields.of(event))
        return cast(JournalEvent, {name: it for name, it in kept if it is not _DROPPED})

    def _kept(self, holds: Holds, value: Any) -> object:
        match holds:
            case Holds.PROSE:
                return value and self._echoes.scrub(value)
            case Holds.RESOURCES:
                return masking.renamed(value, self._rename)
            case Holds.CONTEXT:
                return _DROPPED if _echoes(self._echoes, value) else value
            case Holds.KEY_OWNERS:
                return {key: self._owner(owner) if key in self._keys else owner for key, owner in value.items()}
        return value

    def _rename(self, name: str) -> str:
        return super()._rename(name) if name in self._resources or name.startswith(_NAME) else name


def eraser(saga: SagaState, keys: Collection[str]) -> Eraser:
    """For the operations that have these keys. A saga that has no other is erased whole."""
    return Eraser() if results(saga).keys() <= set(keys) else PartEraser(saga, keys)


def is_erased(saga: SagaState, op: Op) -> bool:
    """Whether this operation is among what was erased of its saga."""
    if not saga.privacy.erased or not (op.business_key or _NAME).startswith(_NAME):
        return False
    return op.do.value in (None, MASK) and all(it == MASK for it in op.args.values())


def erased_keys(saga: SagaState) -> set[str]:
    if saga.pruned is not None:
        return {key for key, owner in saga.pruned.items() if owner["request"] is None}
    return {op.key for op in saga.ops if is_erased(saga, op)}


def results(saga: SagaState) -> dict[str, Any]:
    """Each operation's stored result, by its key. Of a pruned saga, that is those that own a business key."""
    if saga.pruned is not None:
        return {key: _kept_of(owner["outcome"]) for key, owner in saga.pruned.items()}
    return {op.key: _whole(op.do.value, op.do.cut, op.do.for_model) for op in saga.ops}


def _kept_of(outcome: Reply) -> Any:
    return _whole(outcome.get("value"), outcome.get("cut"), (outcome["for_model"],) if "for_model" in outcome else ())


def _whole(value: Any, cut: str | None, for_model: tuple[Any, ...]) -> Any:
    """A result that is cut may lack what its model's part has."""
    return [value, *for_model] if for_model and cut not in (None, ERASED) else value


def telltales(stored: Iterable[Any]) -> set[str]:
    """The strings in these values by which a copy of them is recognised, and the addresses and ids in their text."""
    texts = {it for text in _strings(list(stored)) for it in (text, *_IDENTIFIER.findall(text))}
    return {text for text in texts if len(text) >= _SHORTEST and not _COMMON_WORD.fullmatch(text)}


def holders(saga: SagaState, keys: Collection[str], values: Collection[set[str]]) -> set[str]:
    """`keys`, and the keys of the operations that were given what is being erased, as a ref or as text.

    `values` has the `telltales` of each value. An operation that shows a sensitive value of theirs is among them too,
    since erasing them ends its masking.
    """
    texts = {text.casefold() for it in values for text in it}

    def quotes(stored: Any) -> bool:
        return any(text in it for it in map(str.casefold, _strings(stored)) for text in texts)

    if saga.pruned is not None:  # only results are left, and unrelated ones have words in common
        left = {key: "\0".join(_strings(result)) for key, result in results(saga).items()}
        return {*keys, *(key for it in values if it for key, held in left.items() if all(text in held for text in it))}
    first = min((op.n for op in saga.ops if op.key in keys), default=0)
    found: set[Op] = set()
    for op in saga.ops:
        given = op.n >= first and (quotes(op.filled or op.args) or any(saga.ops[n] in found for n in op.uses))
        if op.key in keys or given:
            found.add(op)
    while marked := [value for op in found for value in _sensitive(op)]:
        sensitive = Redactor(*marked)
        if not (more := {op for op in saga.ops if op not in found and _echoes(sensitive, _payloads(op))}):
            break
        found |= more
    return {op.key for op in found}


def _sensitive(op: Op) -> Iterator[Any]:
    if op.marks:
        yield from (decode(value) for name, value in (op.filled or op.args).items() if name in op.marks.get("args", ()))
        yield from map(decode, (op.do.value, *op.do.for_model)) if op.marks.get("result") else ()


def _payloads(op: Op) -> list[Any]:
    outcomes = (it for leg in op.legs for it in (leg.value, leg.handle, *leg.for_model))
    return [op.filled or op.args, op.preview, op.before, op.business_key, *op.writes, *op.reads, *outcomes]


def _echoes(redactor: Redactor, stored: Any) -> bool:
    return bool(masking.without(redactor, stored) != stored)


def _strings(stored: Any) -> Iterator[str]:
    """Those of a stored value, without the names of its fields and types."""
    if isinstance(stored, str):
        yield stored
    elif isinstance(stored, dict):
        yield from _strings([stored.get("v")] if "$" in stored else list(stored.values()))
    elif isinstance(stored, list):
        for it in stored:
            yield from _strings(it)
