"""The answer gate: what a model has not been told, and whether its answer can stand. It reads no prose."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from .events import Called, Gated, Heard, Repeated, Wanted
from .refused_releases import TURN as TURN
from .status import TookEffect, took_effect
from .transitions import OPEN, SETTLED

if TYPE_CHECKING:
    from .staged_by_model import Batch
    from .state import Leg, Op, SagaState

SENT_BACK = frozenset({"unseen", "claim"})  # reasons for which the gate gives the model feedback


class GateState:
    """The answer gate's state for one saga."""

    prompts: str | None = None  # a digest of what the user had said, if the chat has no id
    paused = False  # its turn waits for a person, so whoever continues it has the model's history
    paused_at = 0  # how many operations that history has
    last_staged: Op | None = None  # the staged call that a model last asked for
    withdrawals = 0
    batched = 0  # how many of the saga's deferred operations are in `batches`
    wanted = False  # another caller has had to wait for it

    def __init__(self) -> None:
        self.call_ids: dict[str, list[Op]] = {}  # by the id that a model gave a call
        self.batches: dict[str, Batch] = {}  # by effect: a cache for `staged_by_model.py`
        self.interceptions: list[str] = []  # why the gate stepped in, each time
        self.heard_by: dict[int, str | None] = {}  # by operation: the turn whose model heard how it stands


def repeated(saga: SagaState, leg: Leg, event: Repeated | Called) -> None:
    leg.op.by_model = True
    if leg.op.staged:
        saga.gate.last_staged = leg.op
    if event["e"] == "repeated":
        saga.missing.asked_again(leg.op)
    if event["call_id"] is not None:
        saga.gate.call_ids.setdefault(event["call_id"], []).append(leg.op)


def gated(saga: SagaState, event: Gated) -> None:
    saga.gate.interceptions.append(event["why"])


def wanted(saga: SagaState, event: Wanted) -> None:
    saga.gate.wanted = True


def heard(saga: SagaState, event: Heard) -> None:
    saga.gate.paused = event.get("paused", saga.gate.paused)
    if "paused" in event:
        saga.gate.paused_at = len(saga.ops) if event["paused"] else 0
    for n, said in event["ops"]:
        if n < len(saga.ops):
            saga.ops[n].heard, saga.gate.heard_by[n] = said, event.get("by")


def coarsely(state: str) -> str:
    return "open" if state in OPEN else "void" if state in ("failed", "discarded", "compensated") else state


def standing(saga: SagaState, op: Op) -> str:
    """An operation's state, as far as it matters to a conversation. It is `left` if it outlives an abort."""
    if saga.state == "committed" and not (saga.doubted or op.undo or "h" in op.traits):
        return coarsely(op.state)
    match took_effect(saga, op):
        case TookEffect.DOUBTED:
            return "open"
        case TookEffect.NO if saga.state == "committing" and op.do in saga.flags:
            return "open"  # its release failed, and a person may send it again
        case TookEffect.YES if saga.alone and op.owner_settled:
            pass  # it joined what is done for good, and has no plan to fall with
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
    return [op for op in writes(saga) if last_told(op, given) != standing(saga, op)]


def last_told(op: Op, given: Mapping[str, str]) -> str:
    return given.get(op.key) or op.heard or _at_worst(op)


def _at_worst(op: Op) -> str:
    """The record that a model was told "done" is lost with the lease, if that goes while the call is out."""
    return "confirmed" if op.state == "compensated" else "void"


def heard_without_an_answer(saga: SagaState) -> list[Op]:
    """Writes that stand alone, of a turn that has not answered or paused since. Its history may never be kept."""
    return [op for op in writes(saga) if op.heard and not saga.gate.heard_by.get(op.n)] if saga.alone else []


def is_unfinished(saga: SagaState) -> bool:
    """Whether one of the saga's writes may still happen or be undone, or is only partly done."""
    if saga.state not in SETTLED or saga.needs_attention:
        return any(writes(saga))
    return any(standing(saga, op) in ("open", "partial") for op in writes(saga))


def is_lapsed_hold(saga: SagaState, op: Op) -> bool:
    """A hold that an abort could not undo is still there, but will never be confirmed."""
    return saga.backing_out and took_effect(saga, op) is TookEffect.HELD


def is_done(saga: SagaState, op: Op) -> bool:
    return counts_as_done(saga, op, standing(saga, op))


def counts_as_done(saga: SagaState, op: Op, standing: str) -> bool:
    return standing == "confirmed" or (standing == "left" and not is_lapsed_hold(saga, op))


def unsupported(
    claims: Sequence[str], sagas: Iterable[SagaState], is_new: Callable[[SagaState, Op], bool]
) -> list[str]:
    """The claims that no confirmed call of a settled saga supports.

    A key names one call. An effect's name stands only for a call that `is_new`, and not one that was answered for.
    """
    if not claims:
        return []
    done = [(saga, op) for saga in sagas if saga.state in SETTLED for op in saga.ops if is_done(saga, op)]
    true = {op.key for _, op in done} | {op.effect for saga, op in done if is_new(saga, op)}
    return [claim for claim in claims if claim not in true]
