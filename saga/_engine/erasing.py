"""Erasing a settled saga's payloads. Its id, its business keys and the shape of its history stay."""

from __future__ import annotations

from .._errors import Busy
from .._rules import masking
from .._rules.erasure import Eraser
from .._rules.state import SagaState
from .._rules.transitions import SETTLED
from ..effects.outcomes import InvalidCall
from ..stores import rewriting
from ..stores.store import Stored
from ..stores.writer import persist
from .host import Host, view
from .lifecycle import no_such_saga


def erase(host: Host, id: str, by: str, why: str) -> None:
    def change(stored: Stored, logs: rewriting.Logs) -> rewriting.Logs:
        saga = view(stored)
        if saga.state not in SETTLED or saga.needs_attention or saga.open or _losers_left(saga):
            how = f"{saga.state}, and needs a person" if saga.needs_attention else saga.state
            raise InvalidCall(
                f"saga {id!r} is {how}, so its payloads may still be needed. Nothing was erased. Settle it first"
            )
        if stored.held:
            raise Busy(f"saga {id!r} is {saga.state}, and still has an owner. Nothing was erased. Try again shortly")
        without = Eraser()
        past, mail = ([[*map(without, events)] for events in log] for log in logs)
        past[-1].append({"e": "erased", "by": by, "why": masking.text(saga, why), "t": host.store.now()})
        return past, mail

    found = persist(lambda: host.store.load(id))
    if not (found and persist(lambda: rewriting.rewrite(host.store, found.uid, change))):
        raise no_such_saga(host, id)


def _losers_left(saga: SagaState) -> bool:
    """A discarded branch's success can come after the commit, and is then undone."""
    lost = (op for op in saga.ops if op.lost and op.undoable and not (op.void or op.joined))
    return any(not any(leg.waived for leg in op.legs) for op in lost)
