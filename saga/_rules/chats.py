"""What a chat's sagas leave behind for its later turns."""

from __future__ import annotations

from collections.abc import Sequence

from . import fold, labels
from .answer_gate import TURN
from .events import JournalEvent

ANY_LABEL = "*"  # stands for every label, where those that a saga met are not known
ALL = 2**31 - 1  # as a limit on the sagas that are loaded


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
