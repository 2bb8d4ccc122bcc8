"""What a chat's sagas leave behind for its later turns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import answer_gate, fold, labels
from .answer_gate import TURN
from .events import JournalEvent
from .state import SagaState
from .transitions import SETTLED

ANY_LABEL = "*"  # stands for every label, where those that a saga met are not known
ALL = 2**31 - 1  # as a limit on the sagas that are loaded


class Spent(NamedTuple):
    """All that later turns need of a saga whose every write is final and has been answered for. It has no payload."""

    actor: str | None
    labels: frozenset[str]
    next_number: int
    has_calls: bool
    heard_by: frozenset[str | None]  # a turn that heard of it, and is run again, needs all of it
    done: tuple[str, ...]  # the keys of the calls that bear out a claim


def spent(saga: SagaState) -> Spent | None:
    """None if a later turn may yet have to tell of the saga, or to match a call with it."""
    if saga.state not in SETTLED or saga.needs_attention or answer_gate.heard_without_an_answer(saga):
        return None
    done = []
    for op in saga.ops:
        standing = answer_gate.standing(saga, op)
        if op.joined or op.withdrawn:
            return None
        if not op.read_only and (
            standing not in ("confirmed", "left", "void") or answer_gate.last_told(op, {}) != standing
        ):
            return None
        if answer_gate.counts_as_done(saga, op, standing):
            done.append(op.key)
    heard_by = frozenset(saga.gate.heard_by.values())
    return Spent(saga.actor, labels.met(saga), next_number(saga), has_calls(saga), heard_by, tuple(done))


def has_calls(saga: SagaState) -> bool:
    return bool(saga.ops or saga.missing.all)


def next_number(saga: SagaState) -> int:
    """Where later sagas' calls are numbered from, since the model still has the names of this one's staged calls."""
    return saga.numbered_from + len(saga.ops) * bool(saga.deferred)


def prefix_of(saga_id: str) -> str | None:
    """How the ids of its chat's sagas start, if it is in a chat."""
    chat, slash, _ = saga_id.partition("/")
    return chat + slash if slash and chat.startswith(TURN) else None


def turn_of(saga_id: str) -> str:
    """How the ids of its turn's sagas start."""
    return "/".join(saga_id.split("/")[:2]) + "/"


def labels_met(events: Sequence[JournalEvent] | None) -> frozenset[str]:
    """Those of a saga with this history, or with None of one that cannot be read. Release 0.1.0 pruned them away."""
    if events is None or any(event["e"] == "pruned" and "shown" not in event for event in events[:1]):
        return frozenset({ANY_LABEL})
    return labels.met(fold.replay("", "", events))
