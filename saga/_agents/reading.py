"""Reads a chat's sagas for one of its turns, in one round trip unless some have changed since this process saw them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import Execution, Ownership
from .._engine.core.steps import Procedure, Query
from .._engine.session.keeping import is_written
from .._rules import chats
from .._rules.chats import Spent
from .._rules.transitions import SETTLED
from ..stores.errors import LaterEvent
from ..stores.heads import Ask, Head
from ..stores.stored import Stored

REMEMBERED = 32  # finished sagas of a conversation that are looked at, the last to change. All the others are too
_CHATS = 2048  # whose spent sagas a process remembers
_ROOM = 8  # for unfinished sagas that the turn does not know of yet

_spent: WeakKeyDictionary[BaseRuntime, OrderedDict[str, dict[tuple[object, ...], Spent]]] = WeakKeyDictionary()


class Loaded(NamedTuple):
    executions: list[Execution]  # oldest first
    spent: list[Spent]  # in place of other turns' sagas that this one has no more to do with
    more: bool  # there may be older ones
    gaps: bool  # some could not be read


def load(
    runtime: BaseRuntime, prefix: str, turn: str, known: Mapping[str, Execution] | None = None
) -> Procedure[Loaded]:
    """The sagas whose ids start with `prefix`. With `known`, which has the turn's copies by uid, few are read.

    An unreadable saga is an error if its id starts with `turn`, or if another process may still act on it: a call
    that was not matched against it could repeat one of its writes.
    """
    cache = _spent[runtime] if runtime in _spent else _spent.setdefault(runtime, OrderedDict())
    copies, remembered = known or {}, {} if known is None else cache.get(prefix, {})

    def is_spent(head: Head, spent: Spent | None) -> bool:
        return not (spent is None or head.uid in copies or turn in spent.heard_by or head.id.startswith(turn))

    heads, more = yield from _heads(runtime, prefix, turn, len(copies) + _ROOM)
    if waiting := [runtime.kept.get(it.uid) for it in heads if it.state not in SETTLED and it.uid in runtime.kept]:
        for kept in filter(None, waiting):  # another object in this process has made a call a moment ago
            yield from kept.write_release()
        heads, more = yield from _heads(runtime, prefix, turn, len(copies) + _ROOM)
    new = [it for it in heads if not (is_spent(it, remembered.get(it[:-1])) or _is_current(copies.get(it.uid), it))]
    found: list[Stored] = (yield Query(partial(runtime.store.load_heads, new))) if new else []
    for stored in found:
        in_use = isinstance(stored.unreadable, LaterEvent) or (stored.unreadable and stored.state not in SETTLED)
        if in_use or (stored.torn and stored.id.startswith(turn)):
            yield Query(partial(runtime.store.load, stored.id))  # raises

    fresh = {it.uid: _read_only(runtime, it) if it.events and not it.torn else None for it in found}
    executions, left_out, now = [], [], dict[tuple[object, ...], Spent]()
    for head in heads:
        spent = remembered.get(head[:-1])
        execution = fresh[head.uid] if head.uid in fresh else copies.get(head.uid)
        if execution and known is not None and not spent and head.state in SETTLED:
            spent = chats.spent(execution.saga)
        if spent:
            now[head[:-1]] = spent
        if spent and is_spent(head, spent):
            left_out.append(spent)
        elif execution:
            executions.append(execution)
    if now:
        cache.pop(prefix, None)
        cache[prefix] = now
        if len(cache) > _CHATS:
            with suppress(KeyError):
                cache.popitem(last=False)
    executions.sort(key=lambda it: it.saga.uid)
    return Loaded(executions, left_out, more, any(it.torn for it in found))


def _heads(runtime: BaseRuntime, chat: str, turn: str, room: int) -> Procedure[tuple[list[Head], bool]]:
    """Those of the turn, all that are not at rest, and the `REMEMBERED` others. Also whether there may be more."""
    while True:
        heads = yield from runtime.read_heads(Ask(chat, turn, room + REMEMBERED))
        needed = next((n for n, head in enumerate(heads) if head.optional), len(heads))
        if needed <= room or len(heads) < room + REMEMBERED:
            return heads[: needed + REMEMBERED], len(heads) >= needed + REMEMBERED
        room = 4 * needed


def _read_only(runtime: BaseRuntime, stored: Stored) -> Execution:
    execution = Execution.read_only(runtime, stored)
    journal = execution.journal
    journal.epoch, journal.write_no, journal.inbox_read = stored.epoch, stored.write_no, stored.mail
    return execution


def _is_current(execution: Execution | None, head: Head) -> bool:
    """Whether reading the saga again would give what this copy has."""
    if execution is None:
        return False
    saga, journal = execution.saga, execution.journal
    if (journal.epoch, journal.write_no, journal.inbox_read) != (head.epoch, head.write_no, head.mail):
        return False
    if saga.business_keys and any(op.joined for op in saga.ops):  # it follows another saga
        return False
    was_written = execution.ownership is Ownership.RELEASED and is_written(journal) and not saga.privacy.redactor
    return was_written or execution.ownership is Ownership.READ_ONLY
