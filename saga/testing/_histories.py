"""What a coordinator's journal says, in the terms of the anomaly checker."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import select

from .._coordinator import Coordinator
from .._internal import open_runtime_of
from .._receipt import receipt_of
from .._rules import fold
from .._rules.state import SagaState
from .._rules.transitions import LANDED, SETTLED
from ..effects.declare import Effect
from ..stores.schema import sagas
from ..stores.store import Stored
from ._anomalies import History

_IDS = select(sagas.c.id).where(~sagas.c.pruned).order_by(sagas.c.uid)


def histories(coordinator: Coordinator, effects: Iterable[Effect[..., Any] | str] | None = None) -> list[History]:
    """Of each saga in its journal. If a ledger covers only some `effects`, name them, or the rest are missing."""
    runtime = open_runtime_of(coordinator)
    names = None if effects is None else {it if isinstance(it, str) else it.name for it in effects}
    for execution in list(runtime.live.values()):
        runtime.writer.flush(execution.journal)
    with runtime.store.connection() as connection:
        ids = list(connection.scalars(_IDS))
    return [_history(stored, names) for stored in map(runtime.store.load, ids) if stored]


def _history(stored: Stored, names: Collection[str] | None) -> History:
    saga, decided, settled = SagaState(stored.id, stored.uid), math.inf, None
    learned: dict[str, float] = {}
    unread = stored.inbox[max((event.get("mail", 0) for event in stored.events), default=0) :]
    for event in (*stored.events, *(event for row in unread for event in row)):
        fold.apply(saga, event)
        if saga.state in ("committing", "committed"):
            decided = min(decided, event["t"])
        settled = (settled or event["t"]) if saga.state in SETTLED else None
        if event.get("op", math.inf) < len(saga.ops) and (op := saga.ops[event["op"]]).do.state in LANDED:
            learned.setdefault(op.key, event["t"])
    receipt = receipt_of(saga)
    dropped = [op for op in saga.ops if op.in_discarded_branch or op.state in ("failed", "discarded")]
    kept = [
        op for op in saga.ops if not (op.read_only or op.in_discarded_branch or op.state in ("failed", "discarded"))
    ]
    flagged = {it.key for it in receipt.operations if it.needs_attention}
    waived = {op.key for op in saga.ops if any(leg.waived for leg in op.legs)}
    return History(
        saga.id,
        saga.state,
        [op.joined or op.key for op in kept if names is None or op.effect in names],
        discarded=[op.key for op in dropped],
        decided=decided,
        settled=settled,
        learned=learned,
        admits={
            "A1": flagged,
            "A2": flagged | waived,
            "A4": flagged | {it.key for it in receipt.residue},
            "A5": {op.key for op in saga.ops if op.irreversible and not op.staged},
            "A8": {it.key for it in receipt.exposed} | {op.key for op in saga.ops if op.undo and not op.void},
        },
    )
