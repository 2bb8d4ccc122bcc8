"""The answer gate: what a model has not been told, and whether its answer can stand. It reads no prose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ..effects.values import comparable
from . import write_skew
from .events import Called, Gated, Heard, Repeated
from .status import TookEffect, took_effect
from .transitions import OPEN, SETTLED

if TYPE_CHECKING:
    from .state import Leg, Op, SagaState

TURN = "turn:"  # how the ids of a chat's sagas start


class GateState:
    """The answer gate's state for one saga."""

    def __init__(self) -> None:
        self.call_ids: dict[str, list[Op]] = {}  # by the id that a model gave a call
        self.interceptions: list[str] = []  # why the gate stepped in, each time
        self.heard_by: dict[int, str | None] = {}  # by operation: the turn whose model heard how it stands


def repeated(saga: SagaState, leg: Leg, event: Repeated | Called) -> None:
    leg.op.by_model = True
    if event["call_id"] is not None:
        saga.gate.call_ids.setdefault(event["call_id"], []).append(leg.op)


def gated(saga: SagaState, event: Gated) -> None:
    saga.gate.interceptions.append(event["why"])


def heard(saga: SagaState, event: Heard) -> None:
    for n, said in event["ops"]:
        if n < len(saga.ops):
            saga.ops[n].heard, saga.gate.heard_by[n] = said, event.get("by")


def coarsely(state: str) -> str:
    return "open" if state in OPEN else "void" if state in ("failed", "discarded", "compensated") else state


def standing(saga: SagaState, op: Op) -> str:
    """An operation's state, as far as it matters to a conversation. It is `left` if it outlives an abort."""
    match took_effect(saga, op):
        case TookEffect.DOUBTED:
            return "open"
        case TookEffect.NO if saga.state == "committing" and op.do in saga.flags:
            return "open"  # its release failed, and a person may send it again
        case _ if op.state == "confirmed" and saga.backing_out:
            return "left" if saga.state == "aborted" or not op.undoable else "open"
        case TookEffect.UNDO_IN_DOUBT | TookEffect.PARTLY_UNDONE if op.state == "confirmed":
            return "open"
        case TookEffect.HELD if saga.decided:
            return "partial" if saga.state in SETTLED else "open"
    return coarsely(op.state)


def has_no_final_outcome(saga: SagaState, op: Op) -> bool:
    return standing(saga, op) in ("open", "staged")


def is_in_doubt(saga: SagaState, op: Op) -> bool:
    """Whether it may or may not take effect. A confirmed call can be, by its confirm, its undo or later evidence."""
    if op.state == "confirmed":
        return standing(saga, op) == "open" and took_effect(saga, op) is not TookEffect.YES
    return op.state in ("unknown", "running")


def writes(saga: SagaState) -> Iterator[Op]:
    return (op for op in saga.ops if not (op.read_only or op.withdrawn))


def unheard(saga: SagaState, given: Mapping[str, str]) -> list[Op]:
    """The writes whose state changed since the model was last told. `given`, by key, is newer than the journal."""
    last = ((op, given.get(op.key) or op.heard or "void") for op in writes(saga))
    return [op for op, said in last if said != standing(saga, op)]


def is_unfinished(saga: SagaState) -> bool:
    """Whether one of the saga's writes may still happen or be undone, or is only partly done."""
    if saga.state not in SETTLED or saga.needs_attention:
        return any(writes(saga))
    return any(standing(saga, op) in ("open", "partial") for op in writes(saga))


def in_question(saga: SagaState) -> bool:
    """Whether an undecided saga has a write that is not confirmed, or that a failed commit may yet undo."""
    tracked = saga.isolation.reads.values()
    conditional = saga.checks or saga.joins or any(read.rests_on for reads in tracked for read in reads)
    conditional = conditional or write_skew.is_possible(saga)
    if saga.missing.blocking or saga.missing.excused or saga.missing.unsent:
        return True
    return any(conditional or op.is_hold or standing(saga, op) != "confirmed" for op in writes(saga))


def shortfalls(saga: SagaState) -> Iterator[tuple[str, int]]:
    """Each effect that was asked for and is not in place, with the number from which a later call makes up for it."""
    for op in writes(saga):
        if is_lapsed_hold(saga, op) or (op.void and (saga.backing_out or not _asked_again(saga, op))):
            yield op.effect, op.n
    yield from ((effect, write.since) for effect, write in saga.missing.blocking.items())
    yield from saga.missing.excused.items()
    yield from ((effect, 0) for effect in saga.missing.unsent)


def is_lapsed_hold(saga: SagaState, op: Op) -> bool:
    """A hold that an abort could not undo is still there, but will never be confirmed."""
    return saga.backing_out and took_effect(saga, op) is TookEffect.HELD


def is_done(saga: SagaState, op: Op) -> bool:
    return standing(saga, op) in ("confirmed", "left") and not is_lapsed_hold(saga, op)


def _asked_again(saga: SagaState, op: Op) -> bool:
    """Whether a call was dropped before its admission, and a later operation is the same call."""
    later = (it for it in saga.ops[op.n + 1 :] if it.effect == op.effect)
    return op.discarded and not op.admitted and any(comparable(it.args) == comparable(op.args) for it in later)


def not_sent(saga: SagaState) -> list[str]:
    """The effects of refused calls, which a receipt does not list. One is left out if a line there stands for it."""
    failed = {op.effect for op in writes(saga) if op.state == "failed"}
    unfinished = {op.effect for op in writes(saga) if has_no_final_outcome(saga, op)}
    unsent = (effect for effect in saga.missing.unsent if effect not in unfinished)
    names = dict.fromkeys((*saga.missing.blocking, *saga.missing.excused, *unsent))
    return [effect for effect in names if effect not in failed]


def objection(sagas: Sequence[SagaState]) -> str | None:
    """Why an answer over these sagas of one turn needs the receipt's statement.

    `open` and `failed` contradict an answer that says "done". `retried` is a failure that a later call made up for.
    """
    if any(map(is_unfinished, sagas)):
        return "open"
    latest = {
        op.effect: (i, op.n)
        for i, saga in enumerate(sagas)
        for op in writes(saga)
        if op.state == "confirmed" and not is_lapsed_hold(saga, op)
    }
    made_up = [latest.get(name, (-1, 0)) >= (i, n) for i, saga in enumerate(sagas) for name, n in shortfalls(saga)]
    return None if not made_up else "retried" if all(made_up) else "failed"


def unsupported(claims: Iterable[str], sagas: Iterable[SagaState]) -> list[str]:
    """The claims, each an effect's name or an operation's key, that no confirmed call of a settled saga supports."""
    settled = (saga for saga in sagas if saga.state in SETTLED)
    done = [op for saga in settled for op in saga.ops if is_done(saga, op)]
    true = {name for op in done for name in (op.effect, op.key)}
    return [claim for claim in claims if claim not in true]
