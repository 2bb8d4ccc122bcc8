"""What passes between workflows and activities: JSON as bytes, which any data converter leaves as it is."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._errors import Aborted, Busy, Conflict, Diverged, Pruned, Unsettled
from .._receipt import Entry, Receipt
from ..effects.operation import Operation, Unresolved
from ..effects.outcomes import Denied, Failure, InvalidCall, NoSaga, NotSent, Rejected, SagaError
from ..effects.values import Encoder, Unstorable, decode
from ..stores.store import dumps

Message = dict[str, Any]

# Names in Temporal's histories, which running workflows depend on.
BEGIN, CALL, DECIDE, WORK, WATCH = "saga.begin", "saga.call", "saga.decide", "saga.work", "saga.watch"
WAIT, EARLIER = "saga.wait", "saga.earlier"
NAMES_PATCH, WAIT_PATCH = "saga-names", "saga-waits"  # histories of release 0.1.0 have neither
GUARD, DISMISS, SETTLEMENT, WAKE = "saga.guard", "dismiss", "saga.settlement", "wake"
PLUGGED_IN = "saga.plugin"  # by this name, workflow code finds out that its worker has the plugin
PLAIN, SEALED = b"staged-saga:json:", b"staged-saga:encrypted:"

# Temporal refuses a payload of 2 MiB, and a codec such as Fernet adds a third.
ROOM = 1024 * 1024  # bytes of arguments in one message, or of one result
SIDE_ROOM = ROOM // 8  # of what travels beside them: a saga's options, a preview, arguments with refs filled in
ANSWER_ROOM = ROOM + 3 * SIDE_ROOM  # any one answer fits

_ERRORS = {
    kind.__name__: kind
    for kind in (Rejected, Denied, NotSent, InvalidCall, NoSaga, Busy, Conflict, Diverged, SagaError)
}


class NotYet(Exception):
    """An activity has no answer until something else happens. Temporal shows this text, and tries it again."""


def pack(message: Message) -> bytes:
    return PLAIN + dumps(message).encode()


def unpack(raw: bytes) -> Message:
    if raw.startswith(SEALED):
        raise SagaError(
            "a saga's message is encrypted, and this worker has no codec. Give every worker the same one, by"
            " Coordinator(codec=) or SagaPlugin(codec=)"
        )
    message: Message = json.loads(raw.removeprefix(PLAIN))
    return message


def size(value: object) -> int:
    return len(dumps(value))


def entry_out(entry: Entry, room: int = ROOM) -> Message:
    """If it does not fit, it goes without its arguments, and then without its result."""
    if room:
        for form in (entry, replace(entry, args={})):
            with suppress(Unstorable):
                if size(fields := _encoded(form)) <= room:
                    return fields
    return _encoded(replace(entry, args={}, result=None, cut=entry.cut or entry.result is not None))


def fitting(messages: Iterable[Message | None], room: int) -> list[Message | None]:
    """Those that fit in `room` together, with None in place of the others."""
    kept: list[Message | None] = []
    for message in messages:
        fits = (taken := size(message)) <= room
        room -= taken if fits else 0
        kept.append(message if fits else None)
    return kept


def _encoded(entry: Entry) -> Message:
    return {name: Encoder().encode(value) for name, value in vars(entry).items()}


def entry_in(fields: Message) -> Entry:
    return Entry(**{name: decode(value) for name, value in fields.items()})


def receipt_out(receipt: Receipt) -> Message:
    """One that is too large loses its largest values, and then the operations that need no mention."""
    entries = [entry_out(entry) for entry in receipt.operations]
    if size(entries) > ROOM:
        entries = [entry_out(entry, ROOM // len(entries)) for entry in receipt.operations]
    named = {"residue": [it.key for it in receipt.residue], "exposed": [it.key for it in receipt.exposed]}
    if size(entries) > ROOM:
        notable = {*named["residue"], *named["exposed"]}
        entries = [it for it in entries if it["key"] in notable or it["needs_attention"]]
    return {**vars(receipt), **named, "operations": entries}


def receipt_in(fields: Message) -> Receipt:
    entries = {entry.key: entry for entry in map(entry_in, fields["operations"])}
    lists = {name: [entries[key] for key in fields[name]] for name in ("residue", "exposed")}
    return Receipt(**{**fields, **lists, "operations": list(entries.values())})


def error_out(error: SagaError) -> Message:
    fields: Message = {"type": type(error).__name__, "message": str(error)}
    if isinstance(error, Aborted | Unsettled):
        fields["receipt"] = receipt_out(error.receipt)
    elif isinstance(error, Pruned):
        fields["pruned"] = [error.id, error.state]
    elif isinstance(error, Failure):
        fields["reason"] = error.reason
    return fields


def error_in(fields: Message, operation: Operation[Any] | None = None) -> SagaError:
    kind, message = fields["type"], fields["message"]
    if "receipt" in fields:
        return (Aborted if kind == "Aborted" else Unsettled)(message, receipt_in(fields["receipt"]))
    if "pruned" in fields:
        return Pruned(*fields["pruned"])
    if kind == "Unresolved" and operation:
        return Unresolved(message, operation)
    error = _ERRORS.get(kind, SagaError)(message)
    if isinstance(error, Failure):
        error.reason, error.operation = fields["reason"], operation
    return error
