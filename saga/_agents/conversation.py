"""The sagas of a conversation, found by their ids, and the text that describes them to a model and to its user."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure, Query
from .._engine.dispatch.operation_handle import Handle
from .._rules import answer_gate, chats, planner
from .._rules.state import Op, SagaState
from .._rules.transitions import SETTLED
from ..effects.outcomes import SagaError, printable
from ..stores import pruning
from ..stores.errors import LaterEvent
from . import invoke

REMEMBERED = 32  # finished sagas of a conversation that are loaded, the last to change. All the others are too

Changed = list[tuple[Execution, list[Op]]]


class Loaded(NamedTuple):
    executions: list[Execution]
    more: bool  # there may be older ones
    gaps: bool  # some could not be read


def part(name: str) -> str:
    """A name as one segment of a saga's id."""
    text = quote(name, safe="", errors="surrogatepass")
    return text if len(text) <= 72 else f"{text[:39]}+{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def load(runtime: BaseRuntime, prefix: str, needed: str) -> Procedure[Loaded]:
    """Read-only executions of the sagas whose ids start with `prefix`, oldest first.

    An unreadable saga is an error if its id starts with `needed`, or if another process may still act on it: a call
    that was not matched against it could repeat one of its writes.
    """
    found = yield Query(partial(runtime.store.starting_with, prefix, REMEMBERED))
    for stored in found:
        in_use = isinstance(stored.unreadable, LaterEvent) or (stored.unreadable and stored.state not in SETTLED)
        if in_use or (stored.torn and stored.id.startswith(needed)):
            yield Query(partial(runtime.store.load, stored.id))  # raises
    whole = (stored for stored in found if stored.events and not stored.torn)
    executions = [Execution.read_only(runtime, stored) for stored in sorted(whole, key=lambda stored: stored.uid)]
    return Loaded(executions, len(found) >= REMEMBERED, any(stored.torn for stored in found))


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
            lines.append(f"That plan was aborted: {execution.saga.reason}.")
        for op in ops:
            entry = entries[op.n]
            line = f"- {op.effect}({invoke.show(entry.args, 500)}): {entry.text}."
            if answer_gate.has_no_final_outcome(execution.saga, op):
                line += " Do not repeat it, and do not say that it is done."
            elif op.state == "failed" and op.do.raw:  # not in the entry's text, which is for end users
                line += f" Reason: {entry.reason}"
            elif op.state == "confirmed":
                line += f" Result: {invoke.show(_result(execution, op))}"
            lines.append(line)
    return "\n".join(lines)


def _result(execution: Execution, op: Op) -> object:
    try:
        return Handle(execution, op).value
    except SagaError:
        return None


def statement(earlier: Sequence[Execution], ours: Sequence[Execution], unsupported: Iterable[str]) -> str:
    """For a user: each receipt's own text, and when what is open will be checked again."""
    paragraphs = [_about(execution) for execution in ours]
    paragraphs += [f"About an earlier request. {text}" for execution in earlier if (text := _about(execution))]
    writes = (op for execution in (*earlier, *ours) for op in answer_gate.writes(execution.saga))
    stated = {name for op in writes for name in (op.effect, op.key)}
    unstated = dict.fromkeys(printable(claim[:200]) for claim in unsupported if claim not in stated)
    paragraphs.append("\n".join(f"There is no record that this was done: {claim}" for claim in unstated))
    return "\n\n".join(filter(None, paragraphs))


def _about(execution: Execution) -> str:
    saga = execution.saga
    unsent = [f"- {printable(name)}: not sent" for name in answer_gate.not_sent(saga)]
    lines = [str(execution.receipt()), *unsent] if unsent or any(answer_gate.writes(saga)) else []
    if lines and (seconds := _next_check(execution.runtime, saga)) is not None:
        lines.append(f"This will be checked again {_in(seconds)}.")
    return "\n".join(lines)


def _next_check(runtime: BaseRuntime, saga: SagaState) -> float | None:
    now = runtime.store.now()
    if not saga.open:
        return None
    agenda = planner.plan(saga, runtime.contracts, now, (), runtime.check_names)
    times = [advice.move.at for _, _, advice in agenda.open if advice.move]
    if times or any(leg.in_flight for leg in saga.open):
        return min(times, default=now) - now
    return None  # only a webhook or a person can settle it


def _in(seconds: float) -> str:
    unit, size = ("second", 1) if seconds < 90 else ("minute", 60) if seconds < 5400 else ("hour", 3600)
    count = max(math.ceil(seconds / size), 1)
    return f"in about {count} {unit}{'' if count == 1 else 's'}"
