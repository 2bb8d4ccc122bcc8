"""What an owner logs of the events that it records: ids, keys, effects and states, and never a value or a reason."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from ..._rules.events import Claimed, Disputed, Flagged, Moved, Outcome, Parked
from ..._rules.parking import Parking
from ..._rules.state import Leg, SagaState
from ..._rules.transitions import SETTLED, UNVERIFIED

log = logging.getLogger("saga")


def _about(level: int, saga: SagaState, leg: Leg | None, what: str) -> None:
    if leg:
        where = {"saga_id": saga.id, "effect": leg.op.effect, "key": leg.key}
        log.log(level, "saga %r: %s (%s) %s", saga.id, leg.op.effect, leg.key, what, extra=where)


def _outcome(saga: SagaState, event: Outcome) -> None:
    level = logging.DEBUG if event["is"] in ("done", UNVERIFIED, "pending", "absent") else logging.INFO
    if not (saga.disputes or log.isEnabledFor(level)) or (leg := saga.leg_of(event)) is None:
        return
    what = f"is {leg.state}: its {event.get('via', 'reply')} says {event['is']}"
    if leg in saga.disputes:
        level, what = logging.WARNING, f"{what}; it needs a person"
    _about(level, saga, leg, what)


def _flagged(saga: SagaState, event: Flagged) -> None:
    if event["why"]:  # fixed text from the rules, so it is safe to log
        _about(logging.WARNING, saga, saga.leg_of(event), f"needs a person: {event['why']}")


def _disputed(saga: SagaState, event: Disputed) -> None:
    level, what = (logging.ERROR, "failed an audit") if event["via"] == "audit" else (logging.WARNING, "is disputed")
    _about(level, saga, saga.leg_of(event), f"{what}, and needs a person")


def _moved(saga: SagaState, event: Moved) -> None:
    if saga.state in SETTLED:
        log.info("saga %r is %s", saga.id, saga.state, extra={"saga_id": saga.id})


def _claimed(saga: SagaState, event: Claimed) -> None:
    if "lapsed" in event:
        log.info("saga %r is taken over, as its owner's lease ran out", saga.id, extra={"saga_id": saga.id})


def _parked(saga: SagaState, event: Parked) -> None:
    if saga.needs:
        log.warning("saga %r is parked: %s", saga.id, Parking(saga.needs, saga.unfit), extra={"saga_id": saga.id})


NOTES: dict[str, Callable[[SagaState, Any], None]] = {
    "outcome": _outcome,
    "flagged": _flagged,
    "disputed": _disputed,
    "moved": _moved,
    "claimed": _claimed,
    "parked": _parked,
}
