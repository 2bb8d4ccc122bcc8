"""The sagas of a conversation, found by their ids, and the text that describes them to a model."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import quote

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import Execution
from .._engine.core.loading import read_saga
from .._engine.core.steps import Procedure, Query
from .._engine.dispatch.operation_handle import Handle
from .._receipt import Receipt, receipt_of
from .._rules import answer_gate, chats
from .._rules.state import Op
from ..effects.outcomes import SagaError
from ..stores import pruning
from . import invoke, relay

Changed = list[tuple[Execution, list[Op]]]


class History(NamedTuple):
    """What is known of a chat that has no id, from the messages that were passed in."""

    prompts: Sequence[str]  # all that the user has said, ending with this request
    call_ids: Collection[str]
    answered: bool  # the model has spoken in it

    def name(self, turn: str) -> str:
        """An id for the chat, in the form of a UUID. Chats that open with the same words share its first group."""
        first, rest = _digest("".join(self.prompts[:1])), _digest(turn)
        return f"{first[:8]}-{rest[:4]}-8{rest[4:7]}-a{rest[7:10]}-{rest[10:22]}"

    def digests(self) -> list[str]:
        """For each prompt, one of it and all before it."""
        return [it[:16] for it in accumulate(self.prompts, lambda so_far, text: _digest(so_far + text), initial="")][1:]

    @staticmethod
    def in_prefix(chat: str) -> str:
        """The id, from how the ids of the chat's sagas start."""
        return chat[-37:-1]

    @staticmethod
    def family_of(chat: str) -> str:
        """How the ids of the sagas of all chats that open like this one start."""
        return chat[:-28]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def prefix(name: str, scope: str | None) -> str:
    """How the ids of a chat's sagas start."""
    return answer_gate.TURN + ":".join(map(part, filter(None, (scope, name)))) + "/"


def part(name: str) -> str:
    """A name as one segment of a saga's id."""
    text = quote(name, safe="", errors="surrogatepass")
    return text if len(text) <= 72 else f"{text[:39]}+{_digest(text)[:32]}"


def labels_left(runtime: BaseRuntime, prefix: str, *, gaps: bool) -> Procedure[frozenset[str]]:
    """The labels that a chat met in sagas that cannot be loaded. Where they are not known, that is all of them."""
    every = runtime.confined.union(*(contract.labels for contract in runtime.contracts.values()))
    if not every:
        return every
    forgotten, oldest_pruned = yield Query(partial(pruning.left_to_chat, runtime.store, prefix))
    left = chats.labels_met(oldest_pruned).union(forgotten)
    return left - {chats.ANY_LABEL} | every if gaps or chats.ANY_LABEL in left else left


def news(changed: Changed) -> str:
    """For a model: how these writes stand."""
    lines = ["These are the real outcomes of earlier calls. They replace what you were told about them."]
    for execution, ops in changed:
        entries = execution.receipt().operations
        if execution.saga.backing_out:
            reason = relay.filtered(str(execution.saga.reason), *execution.saga.ops)
            lines.append(f"That plan was aborted{f': {reason}' if reason else ''}.")
        for op in ops:
            entry = entries[op.n]
            line = f"- {op.effect}({invoke.show(relay.arguments_for_model(execution.saga, op), 500)}): {entry.text}."
            if answer_gate.has_no_final_outcome(execution.saga, op):
                line += " Do not repeat it, and do not say that it is done."
            elif op.state == "failed" and op.do.raw:  # not in the entry's text, which is for end users
                line += relay.filtered(f" Reason: {entry.reason}", op) or ""
            elif op.state == "confirmed":
                words = relay.filtered(invoke.show(_result(execution, op)), op)
                line += f" {invoke.NOT_SHOWN}" if words is None else f" Result: {words}"
            lines.append(line)
    return "\n".join(lines)


def quoted(executions: list[Execution], text: str) -> list[tuple[str, str, object, str]]:
    """The results that news or feedback quotes: each one's effect, call id and value, and the words for it."""
    found = []
    for execution in executions:
        for op in (op for op in execution.saga.ops if op.state == "confirmed" and f"- {op.effect}(" in text):
            if (words := _quoting(value := _result(execution, op))) in text:
                ids = (id for id, ops in execution.saga.gate.call_ids.items() if op in ops)
                found.append((op.effect, next(ids, ""), value, words))
    return found


def _quoting(result: object) -> str:
    return f" Result: {invoke.show(result)}"


def _result(execution: Execution, op: Op) -> object:
    try:
        return Handle(execution, op).for_model
    except SagaError:
        return None


def receipts(runtime: BaseRuntime, chat: str) -> Procedure[list[Receipt]]:
    for kept in runtime.kept.copy().values():
        if kept.id.startswith(chat):
            yield from kept.write_release()
    found = yield Query(partial(runtime.store.starting_with, chat, chats.ALL))
    ids = [stored.id for stored in sorted(found, key=lambda stored: stored.uid)]
    receipts = []
    for id in ids:
        receipts.append(receipt_of((yield from read_saga(runtime, id, even_pruned=True))))
    return receipts
